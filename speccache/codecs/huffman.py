"""Sections under a Huffman code alone, as Zstandard frames without matches (RFC 8878).

The library cannot be told to seek no matches. In bytes of low entropy it finds many by chance,
which takes most of its time, saves nothing and slows the decoder. So these loops write the frame.
"""

import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import sections
from speccache.codecs.compiling import INTEGER, array, kernel, subroutine
from speccache.format.hashing import Bytes, as_bytes

Array = NDArray[Any]
u64 = np.uint64

# The magic number, a window of one block, and the content's size.
_FRAME = struct.Struct("<6sI")
_FRAME_START = b"\x28\xb5\x2f\xfd\x80\x38"
_BLOCK_BYTES, _MOST_BITS = 1 << 17, 11
# Under this size, building the tables takes longer than the library's search.
_LEAST_BYTES = 1 << 15
# A block's headers and its code's description take less than this.
_MOST_OVERHEAD = 256
# Frequencies are estimated from about this many bytes, in short runs.
_SAMPLE, _RUN = 1 << 14, 32
# The others are scanned for rare values in pieces of this size.
_SCAN = 512
# Bytes of this many values are not scanned.
_LEAST_WIDE = 128

# A code is described by its weights, which are under an FSE code of 64 states. With these shares
# of the states, the weights of any code fit in the 127 bytes that they may take.
_SHARES = (16, 12, 8, 8, 8, 4, 2, 2, 1, 1, 1, 1)


def _describe_shares() -> NDArray[np.uint8]:
    bits, count, left = 1, 4, sum(_SHARES) + 1
    for share in _SHARES:
        size, value = left.bit_length(), share + 1
        short = (1 << size) - 1 - left
        bits |= (value + short if value >> (size - 1) else value) << count
        count, left = count + size - (value < short), left - share
    return np.frombuffer(bits.to_bytes(-(-count // 8), "little"), np.uint8)


def _transitions() -> NDArray[np.int64]:
    """For a weight and the state that is to follow: the state, and its bits and their number."""
    weights = np.empty(64, np.int64)
    weights[np.arange(64) * 43 % 64] = np.repeat(np.arange(len(_SHARES)), _SHARES)
    table = np.empty((len(_SHARES), 64, 3), np.int64)
    for weight, share in enumerate(_SHARES):
        for rank, state in enumerate(np.flatnonzero(weights == weight).tolist(), share):
            count = 7 - rank.bit_length()
            for bits in range(1 << count):
                table[weight, (rank << count) - 64 + bits] = state, bits, count
    return table


_SHARES_DESCRIPTION, _TRANSITIONS = _describe_shares(), _transitions()


def pack(groups: Sequence[Array]) -> Bytes:
    """Return a section, as `sections.pack` does."""
    return b"".join(pieces(groups))


def pieces(groups: Sequence[Array]) -> list[Bytes]:
    """Return a section of these arrays, to be joined. Each gets a Huffman code of its own."""
    size = sum(group.nbytes for group in groups)
    # A small group's code takes little time, and its runs would save few bytes.
    large = [16 * group.nbytes > size for group in groups if group.size]
    if size < _LEAST_BYTES * max(1, sum(large)):
        return [sections.pack(groups)]
    plain = [as_bytes(group) for group in groups if group.size]
    symbols = [np.frombuffer(group, np.uint8) for group in plain]
    counts = np.zeros((len(plain), 256), np.int64)
    estimates, has_runs = zip(*map(_sample, symbols, counts), strict=True)
    # A Huffman code spends at least a bit on a byte, so matches do better on long runs.
    if any(itertools.compress(has_runs, large)):
        return [sections.pack(groups)]
    if not sections.is_worth_packing(size, sum(estimates)):
        return sections.with_size(plain)
    frame: list[Bytes] = [_FRAME.pack(_FRAME_START, size)]
    for number, data in enumerate(symbols, 1):
        # A block's streams are written before it is known whether they are shorter.
        out = np.empty(len(data) * 3 // 2 + _MOST_OVERHEAD, np.uint8)
        frame.append(out[: _write_blocks(data, counts[number - 1], number == len(plain), out)].data)
    packed = sum(map(len, frame))
    return sections.with_size(frame if sections.is_worth_packing(size, packed) else plain)


@kernel(array("uint8"), array("int64", writable=True))
def _sample(data: Array, counts: Array) -> tuple[int, bool]:
    """Count some bytes. Estimate the size of all under their code, and whether half are equal."""
    # A stride of an odd number of runs meets every channel.
    for start in range(0, len(data), _RUN * (len(data) // _SAMPLE | 1)):
        for at in range(u64(start), u64(min(start + _RUN, len(data)))):
            counts[data[at]] += 1
    total = most = bits = 0
    for count in counts:
        total, most = total + count, max(most, count)
    for count in counts:
        # In integers, so that every machine decides alike: a logarithm, linear between octaves.
        ratio = np.float32(total / max(count, 1)).view(np.int32) - (127 << 23)
        bits += count * (ratio >> 15)
    return int(bits // total * len(data) >> 11), 2 * most >= total


@subroutine
def _pair(data: Array, at: Any) -> Any:
    return np.uint16(data[at] | data[at + u64(1)] << 8)


@subroutine
def _put(out: Array, at: Any, value: Any, size: int) -> None:
    for n in range(size):
        out[u64(at) + u64(n)] = u64(value) >> u64(8 * n)


@subroutine
def _has_any(piece: Array, marks: Array) -> bool:
    """Look up eight bytes at a time, with no branch between them. A short piece may have one."""
    if len(piece) < _SCAN:
        return True
    for at in range(0, _SCAN, 8):
        found = np.uint8(0)
        for n in range(8):
            found |= marks[piece[u64(at + n)]]
        if found:
            return True
    return False


@subroutine
def _find_rare(data: Array, counts: Array) -> None:
    """Give a count to every byte that occurs. Few lie outside the run around the commonest."""
    low: Any = np.int64(0)
    span = seen = sampled = np.int64(0)
    for symbol in range(256):
        low = np.int64(symbol) if counts[symbol] > counts[low] else low
        seen, sampled = seen + (counts[symbol] > 0), sampled + counts[symbol]
    # A description needs three values. A wide, flat code loses little by having all of them.
    is_wide = seen >= _LEAST_WIDE and 8 * counts[low] < sampled and len(data) > 4 * _SAMPLE
    for symbol in range(256 if is_wide else 3 if seen < 3 else 0):
        counts[symbol] = max(counts[symbol], 1)
    if is_wide:
        return
    while span < 255 and counts[low - 1 & 255]:
        low, span = low - 1, span + 1
    while span < 255 and counts[low + span + 1 & 255]:
        span += 1
    unseen = np.empty(256, np.uint8)
    for symbol in range(256):
        unseen[symbol] = not counts[symbol]
    for start in range(0, len(data), _SCAN):
        piece, furthest = data[start : start + _SCAN], np.uint8(0)
        for n in range(len(piece)):
            furthest = max(furthest, np.uint8(piece[n] - low))
        if furthest > span and _has_any(piece, unseen):
            for byte in piece:
                if unseen[byte]:
                    counts[byte], unseen[byte] = 1, 0


@subroutine
def _code_lengths(counts: Array, lengths: Array) -> int:
    """Build Huffman trees, with the rarest counts raised until one is shallow enough."""
    # The leaves, by rising count. Raising the rarest keeps their order.
    keys, leaves = np.empty(256, np.int64), 0
    for symbol in range(256):
        lengths[symbol], key, at = 0, counts[symbol] << 8 | symbol, leaves
        if counts[symbol]:
            while at and keys[at - 1] > key:
                keys[at], at = keys[at - 1], at - 1
            keys[at], leaves = key, leaves + 1
    sizes, parents = np.empty(512, np.int64), np.empty(512, np.int64)
    least, longest, root = 1, _MOST_BITS + 1, 2 * leaves - 2
    while longest > _MOST_BITS:
        for n in range(leaves):
            sizes[n] = max(keys[n] >> 8, least)
        # Inner nodes arise in the order of their sizes too, so the least is first in either queue.
        leaf, inner = 0, leaves
        for parent in range(leaves, root + 1):
            sizes[parent] = 0
            for _ in range(2):
                if leaf < leaves and (inner == parent or sizes[leaf] <= sizes[inner]):
                    child, leaf = leaf, leaf + 1
                else:
                    child, inner = inner, inner + 1
                sizes[parent], parents[child] = sizes[parent] + sizes[child], parent
        least = max(least + 1 + (least >> 2), sizes[root] >> _MOST_BITS + 1)
        # From here on, `sizes` holds depths.
        sizes[root] = longest = 0
        for node in range(root - 1, -1, -1):
            sizes[node] = sizes[parents[node]] + 1
            longest = max(longest, sizes[node])
    for n in range(leaves):
        lengths[keys[n] & 255] = sizes[n]
    return longest


@subroutine
def _describe(lengths: Array, longest: int, out: Array, start: int) -> int:
    """Write the weights under their FSE code, backwards, in two interleaved states."""
    at: Any = start + 1
    for byte in _SHARES_DESCRIPTION:
        out[at], at = byte, at + 1
    bits = count = np.int64(0)
    states = np.zeros(2, np.int64)
    # The weight of the last value with a code follows from the others.
    last = 255
    while not lengths[last]:
        last -= 1
    for symbol in range(last - 1, -1, -1):
        weight = longest + 1 - lengths[symbol] if lengths[symbol] else 0
        move = _TRANSITIONS[weight, states[symbol & 1]]
        states[symbol & 1] = move[0]
        if symbol < last - 2:
            bits, count = bits | move[1] << count, count + move[2]
        out[at] = bits
        at, bits, count = at + (count >> 3), bits >> (count & 8), count & 7
    _put(out, at, bits | (states[1] | states[0] << 6 | 1 << 12) << count, 3)
    at += (count + 20) >> 3
    out[start] = at - start - 1
    return int(at)


@subroutine
def _four(data: Array, at: int, pairs: Array) -> tuple[Any, Any]:
    """Return the codes of four bytes, the last one's lowest, and their length."""
    late, early = u64(pairs[_pair(data, u64(at + 2))]), u64(pairs[_pair(data, u64(at))])
    return late >> u64(8) | early >> u64(8) << (late & u64(63)), (late + early) & u64(255)


@subroutine
def _flush(out: Array, at: Any, bits: Any, count: Any) -> tuple[Any, Any, Any]:
    _put(out, at, bits, 8)
    return at + (count >> u64(3)), bits >> (count & u64(56)), count & u64(7)


@subroutine
def _write_stream(data: Array, codes: Array, pairs: Array, out: Array, start: int) -> int:
    """Write codes from the last to the first. A table's entry is a code, then a byte of length."""
    at, bits, count, whole = u64(start), u64(0), u64(0), len(data) // 8
    for n in range(len(data) - 1, 8 * whole - 1, -1):
        entry = u64(codes[data[n]])
        at, bits, count = _flush(
            out, at, bits | entry >> u64(8) << count, count + (entry & u64(255))
        )
    for n in range(whole - 1, -1, -1):
        late, late_count = _four(data, 8 * n + 4, pairs)
        early, early_count = _four(data, 8 * n, pairs)
        bits, count = bits | late << count, count + late_count
        if count + early_count > u64(63):
            at, bits, count = _flush(out, at, bits, count)
        at, bits, count = _flush(out, at, bits | early << count, count + early_count)
    out[at] = bits | u64(1) << count
    return int(np.int64(at) + 1)


@kernel(array("uint8"), array("int64", writable=True), INTEGER, array("uint8", writable=True))
def _write_blocks(data: Array, counts: Array, ends_frame: bool, out: Array) -> int:
    """Write blocks under one code, and return their size."""
    _find_rare(data, counts)
    lengths, codes = np.empty(256, np.int64), np.zeros(256, np.uint32)
    longest, code = _code_lengths(counts, lengths), 0
    for length in range(longest, 0, -1):
        for symbol in range(256):
            if lengths[symbol] == length:
                codes[symbol], code = code << 8 | length, code + 1
        code >>= 1
    pairs = np.empty(1 << 16, np.uint32)
    for second in range(256):
        late = codes[second]
        if late:
            for first in range(256):
                early = codes[first]
                pairs[second << 8 | first] = (early >> 8 << 8 + (late & 255)) + (early & 255) + late

    end, described = 0, False
    for start in range(0, len(data), _BLOCK_BYTES):
        block = data[start : start + _BLOCK_BYTES]
        size, quarter = len(block), (len(block) + 3) // 4
        last = 1 if ends_frame and start + size == len(data) else 0
        at = end + 3 + size
        if size >= _MOST_OVERHEAD:
            jumps = end + 8 if described else _describe(lengths, longest, out, end + 8)
            at = jumps + 6
            for n in range(4):
                stream, before = block[n * quarter : (n + 1) * quarter], at
                at = _write_stream(stream, codes, pairs, out, at)
                if n < 3:
                    _put(out, jumps + 2 * n, at - before, 2)
        if at + 1 < end + 3 + size:
            # Literals in four streams, with a new code or the one before, and then no sequences.
            _put(out, end + 3, (15 if described else 14) | size << 4 | (at - end - 8) << 22, 5)
            out[at], kind, size, described = 0, 2, at - end - 2, True
        else:
            kind = 0
            for n in range(size):
                out[u64(end + 3 + n)] = block[n]
        _put(out, end, last | kind << 1 | size << 3, 3)
        end += 3 + size
    return end
