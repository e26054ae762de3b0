"""`compact`'s codes as symbols of two or four, so that a Huffman code has fewer of them to do.

That also takes a value below one bit. A row is padded to a multiple of 32 and cut into 8 strips,
and a byte holds fields from different strips, which lets every loop run in vector lanes.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, kernel, subroutine
from speccache.codecs.vectors import (
    LANES,
    add_pairs,
    cast,
    get,
    helper,
    load,
    maximum,
    minimum,
    put,
    store,
    to_bits,
    total,
    view,
    where,
)

Array = NDArray[Any]

#: The section of a block that describes its rows has these planes, each of tokens + 2 bytes.
CLASS, MULTIPLIER, STEP, DISTANCE, WEIGHT, PLANES = 0, 1, 2, 4, 6, 8
# A class is a Huffman table's number times 8, plus the bits of a code that are stored as they are.
# From this table on, a symbol has two fields and not four.
FIRST_PAIRED = 8
# In the escapes, this byte announces a value of two bytes.
_LONG = -128
# Limits on a row's mean absolute code. Each of the first gives a table of symbols of four.
# Past the last, their escapes would take longer than the Huffman code of twice as many pairs.
_QUAD_LIMITS = (0.06, 0.14, 0.22, 0.3, 0.42)
# Low bits are set apart until it is under this. Zstandard then decodes two symbols at a look-up.
_MOST_PAIRED = 1.5
# A first low bit costs more, so a row has none up to this.
_MOST_WHOLE = 2.0
# numba would compile a helper anew for each literal. LLVM sees this constant all the same.
_known: Any = np.int64


def pitch(width: int) -> int:
    """Return the length of a padded row. Every matrix of levels or of codes has such rows."""
    return -(-width // 32) * 32


@helper
def _field_bits(kind: int) -> int:
    return 4 if kind >= 8 * FIRST_PAIRED else 2 if kind else 0


@helper
def _find_escapes(words: Array, place: int, bits: int, strip: int, channels: Array) -> int:
    """List the channels of a row's fields that are 0, in their order, and return their count."""
    lowest = np.uint64(0x5555555555555555 if bits == 2 else 0x1111111111111111)
    start, size, count = place >> 3, bits * strip >> 3, 0
    for first in range(0, size, LANES):
        filled = load(words, start + first, size - first)
        filled |= filled >> 1
        filled |= filled >> bits - 2
        marked = to_bits(filled & lowest < lowest) & (1 << min(size - first, LANES)) - 1
        while marked:
            word, marked = first + trailing_zeros(marked), marked & marked - 1
            own = words[start + word] | words[start + word] >> np.uint64(1)
            found = np.int64(~(own | own >> np.uint64(bits - 2)) & lowest)
            while found:
                bit, found = trailing_zeros(found), found & found - 1
                byte = 8 * word + (bit >> 3)
                plane = (byte >= strip) + (byte >= 2 * strip) + (byte >= 3 * strip)
                field = 8 * plane + (bit & 7) >> (bits >> 1)
                channels[count], count = (field - plane) * strip + byte, count + 1
    return count


@kernel(array("uint8", 2), INTEGER, array("int64", writable=True))
def place_rows(rows: Array, strip: int, places: Array) -> tuple[int, int]:
    """Find where each row's symbols start, and count the bytes of symbols and of low bits.

    The first count is -1 if a row refers to one before the first token.
    """
    low_bytes, valid = 0, True
    starts = np.zeros(257, np.int64)
    for r in range(len(places)):
        starts[rows[CLASS, r] + 1] += _field_bits(rows[CLASS, r]) * strip
        low_bytes += (rows[CLASS, r] & 7) * strip
        valid &= max(rows[DISTANCE, r], rows[DISTANCE + 1, r]) <= max(r - 2, 0)
    for kind in range(256):
        starts[kind + 1] += starts[kind]
    for r in range(len(places)):
        places[r] = starts[rows[CLASS, r]]
        starts[rows[CLASS, r]] += _field_bits(rows[CLASS, r]) * strip
    return starts[256] if valid else -1, low_bytes


@kernel(array("uint8", 2))
def assign_slots(rows: Array) -> Array:
    """For each token: the slots of the two deviations that it refers to, and one for its own.

    Slot 0 holds zeros. A slot is reused after its last reference, so the few in use stay cached.
    """
    tokens = rows.shape[1] - 2
    slots, last_uses = np.zeros((tokens, 3), np.int64), np.empty(tokens, np.int64)
    for t in range(tokens):
        last_uses[t] = t
        last_uses[t - rows[DISTANCE, t + 2]] = t
        last_uses[t - rows[DISTANCE + 1, t + 2]] = t
    # A stack of the free slots, with the lowest on top.
    free, top = np.empty(tokens, np.int64), tokens - 1
    for t in range(tokens):
        free[t] = tokens - t
    for t in range(tokens):
        near, far = t - rows[DISTANCE, t + 2], t - rows[DISTANCE + 1, t + 2]
        slots[t, 0], slots[t, 1] = slots[near, 2], slots[far, 2]
        if near < t and last_uses[near] == t:
            top += 1
            free[top] = slots[t, 0]
        if far < t and far != near and last_uses[far] == t:
            top += 1
            free[top] = slots[t, 1]
        slots[t, 2] = free[top]
        if last_uses[t] > t:
            top -= 1
    return slots


@kernel(array("int16", 2), array("uint8", writable=True))
def classify_rows(codes: Array, classes: Array) -> None:
    """Choose how many low bits each row keeps apart, and the table that suits what is left."""
    width = codes.shape[1]
    for r in range(len(codes)):
        sizes = cast(0, np.int32)
        for c in range(0, width, LANES):
            code = get(codes, r, c)
            sizes = add_pairs(sizes, minimum(view(maximum(code, code * -1), np.uint16), 255))
        size, low, table = total(sizes) / width, 0, 1
        while size > (_MOST_PAIRED if low else _MOST_WHOLE) and low < 7:
            size, low = size / 2, low + 1
        for limit in _QUAD_LIMITS:
            table += size > limit
        if table > len(_QUAD_LIMITS):
            table = FIRST_PAIRED + int(size / _MOST_PAIRED * 6)
        classes[r] = 8 * table + low if size else 0


@helper
def _pack_strips(
    codes: Array, r: int, symbols: Array, lows: Array, starts: Any, case: int, left: int
) -> None:
    """`starts` says where the row's symbols and low bits go, and `left` how many lanes count.

    `case` is 8 times the bits of a field, plus the low bits.
    """
    bits, low = case >> 3, case & 7
    width, middle = codes.shape[1], 1 << bits >> 1
    strip = width >> 3
    for i in range(0, strip, LANES):
        # The last vector overlaps the one before it, which is faster than a partial one.
        at = min(i, strip - left)
        symbol, rest = cast(0, np.uint16), cast(0, np.uint16)
        for s in range(8):
            code = load(codes, r * width + s * strip + at, left) + (1 << low >> 1)
            field = view((code >> low) + middle, np.uint16)
            symbol |= where(field < 2 * middle, field, 0) << (s * bits & 7)
            if (s + 1) * bits & 7 == 0:
                store(symbols, starts[0] + (s * bits >> 3) * strip + at, left, symbol)
                symbol &= 0
            rest |= view(code & (1 << low) - 1, np.uint16) << (s * low & 7)
            if (s * low & 7) + low >= 8:
                store(lows, starts[1] + (s * low >> 3) * strip + at, left, rest)
                rest >>= 8


@kernel(
    array("int16", 2),
    array("uint8"),
    array("int64"),
    array("uint8", writable=True),
    array("uint8", writable=True),
    array("int8", writable=True),
)
def pack_rows(
    codes: Array, classes: Array, places: Array, symbols: Array, lows: Array, escapes: Array
) -> int:
    """Return the bytes put in `escapes`, which needs room for three for each code."""
    strip, low_at, count = codes.shape[1] >> 3, 0, 0
    words, channels = symbols.view(np.uint64), np.empty(8 * strip, np.int64)
    for r in range(len(codes)):
        bits, low, starts = _field_bits(classes[r]), classes[r] & 7, (places[r], low_at)
        # The usual cases get loops of their own, with constant shifts.
        case, lanes = 8 * bits + low if strip >= LANES else 0, _known(LANES)
        if case == 16:
            _pack_strips(codes, r, symbols, lows, starts, _known(16), lanes)
        elif case == 32:
            _pack_strips(codes, r, symbols, lows, starts, _known(32), lanes)
        elif case == 33:
            _pack_strips(codes, r, symbols, lows, starts, _known(33), lanes)
        elif case == 34:
            _pack_strips(codes, r, symbols, lows, starts, _known(34), lanes)
        elif case == 35:
            _pack_strips(codes, r, symbols, lows, starts, _known(35), lanes)
        elif bits:
            _pack_strips(codes, r, symbols, lows, starts, 8 * bits + low, min(strip, LANES))
        low_at += low * strip
        for n in range(_find_escapes(words, places[r], bits, strip, channels)):
            high = np.int16(codes[r, channels[n]] + (1 << low >> 1)) >> low
            if _LONG < high < -_LONG:
                escapes[count] = high
                count += 1
            else:
                escapes[count], escapes[count + 1], escapes[count + 2] = _LONG, high, high >> 8
                count += 3
    return count


@helper
def _predict(
    r: int,
    codes: Array,
    row: int,
    rows: Array,
    slots: Array,
    base: Array,
    work: Array,
    levels: Array,
) -> None:
    """Turn a row of codes into row r of the matrix: the gains, the means or a token's levels.

    `work` holds the gains, the means, and then the slots of the deviations.
    """
    width, multiplier = levels.shape[1], rows[MULTIPLIER, r]
    if r < 2:
        for c in range(0, width, LANES):
            put(work, r, c, get(work, r, c) + get(codes, row, c) * multiplier)
        return
    one, two, own = slots[r - 2, 0] + 2, slots[r - 2, 1] + 2, slots[r - 2, 2] + 2
    u, v = np.int8(rows[WEIGHT, r]), np.int8(rows[WEIGHT + 1, r])
    for c in range(0, width, LANES):
        referred = get(work, one, c) * u + get(work, two, c) * v + 16 >> 5
        deviation = get(codes, row, c) * multiplier + referred
        prior = (get(work, 0, c) * get(base, r - 2, c) + 8 >> 4) + get(work, 1, c)
        put(levels, r - 2, c, deviation + prior)
        put(work, own, c, deviation)


@subroutine
def _start(base: Array, gain: int) -> tuple[Array, Array]:
    # Unlike numpy's arrays, numba's are aligned for vectors.
    levels: Array = np.empty(base.shape, np.int16)
    work = np.empty((len(levels) + 3, levels.shape[1]), np.int16)
    for c in range(levels.shape[1]):
        work[0, c], work[1, c], work[2, c] = gain, 0, 0
    return levels, work


@helper
def _unpack_strips(
    symbols: Array, lows: Array, starts: Any, case: int, left: int, row: Array
) -> None:
    (place, low_at), bits, low = starts, case >> 3, case & 7
    strip, bias = row.size >> 3, (1 << bits >> 1 << low) + (1 << low >> 1)
    for i in range(0, strip, LANES):
        # The last vector overlaps the one before it, which is faster than a partial one.
        at = min(i, strip - left)
        symbol, rest = cast(0, np.uint16), cast(0, np.uint16)
        for s in range(8):
            if bits and s * bits & 7 == 0:
                symbol = cast(load(symbols, place + (s * bits >> 3) * strip + at, left), np.uint16)
            held = -s * low & 7
            if held < low:
                plane = low_at + (s * low + 7 >> 3) * strip
                rest |= cast(load(lows, plane + at, left), np.uint16) << held
            code = (symbol & (1 << bits) - 1) << low | rest & (1 << low) - 1
            store(row, s * strip + at, left, code - bias)
            symbol, rest = symbol >> bits, rest >> low


_PREDICTION = (array("uint8", 2), array("int64", 2), INTEGER, array("int16", 2))


@kernel(array("int16", 2), *_PREDICTION)
def predict_levels(codes: Array, rows: Array, slots: Array, gain: int, base: Array) -> Array:
    """Give the levels that a reader will get from these codes."""
    levels, work = _start(base, gain)
    for r in range(len(codes)):
        _predict(r, codes, r, rows, slots, base, work, levels)
    return levels


@kernel(array("int64"), array("uint8"), INTEGER, array("uint8"), *_PREDICTION)
def unpack_levels(
    places: Array,
    symbols: Array,
    escapes_at: int,
    lows: Array,
    rows: Array,
    slots: Array,
    gain: int,
    base: Array,
) -> tuple[Array, bool]:
    """Return the levels, and whether the escapes, which follow the symbols, fit those."""
    strip = base.shape[1] >> 3
    levels, work = _start(base, gain)
    row, low_at = np.empty((1, 8 * strip), np.int16), 0
    words, channels = symbols[:escapes_at].view(np.uint64), np.empty(8 * strip, np.int64)
    for r in range(len(places)):
        bits, low, starts = _field_bits(rows[CLASS, r]), rows[CLASS, r] & 7, (places[r], low_at)
        # The usual cases get loops of their own, with constant shifts.
        case, lanes = 8 * bits + low if strip >= LANES else 0, _known(LANES)
        if case == 16:
            _unpack_strips(symbols, lows, starts, _known(16), lanes, row)
        elif case == 32:
            _unpack_strips(symbols, lows, starts, _known(32), lanes, row)
        elif case == 33:
            _unpack_strips(symbols, lows, starts, _known(33), lanes, row)
        elif case == 34:
            _unpack_strips(symbols, lows, starts, _known(34), lanes, row)
        elif case == 35:
            _unpack_strips(symbols, lows, starts, _known(35), lanes, row)
        elif case == 36:
            _unpack_strips(symbols, lows, starts, _known(36), lanes, row)
        else:
            _unpack_strips(symbols, lows, starts, 8 * bits + low, min(strip, LANES), row)
        low_at += low * strip
        for n in range(_find_escapes(words, places[r], bits, strip, channels)):
            if escapes_at >= len(symbols):
                return levels, False
            high = np.int64(np.int8(symbols[escapes_at]))
            if high == _LONG:
                if escapes_at + 2 >= len(symbols):
                    return levels, False
                high = np.int64(symbols[escapes_at + 1] | symbols[escapes_at + 2] << 8)
                escapes_at += 2
            escapes_at += 1
            row[0, channels[n]] += high + (1 << bits >> 1) << low
        _predict(r, row, 0, rows, slots, base, work, levels)
    return levels, escapes_at == len(symbols)
