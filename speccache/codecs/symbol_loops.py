"""`compact`'s codes as symbols of two or four, so that a Huffman code has fewer of them to do.

That also takes a value below one bit. A row is padded to a multiple of 32 and cut into 8 strips,
and a byte holds fields from different strips, which lets every loop run in vector lanes.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, inline, kernel

Array = NDArray[Any]

#: The section of a block that describes its rows has these planes, each of tokens + 2 bytes.
CLASS, MULTIPLIER, STEP, DISTANCE, WEIGHT, PLANES = 0, 1, 2, 4, 6, 8
# A class is a Huffman table's number times 8, plus the bits of a code that are stored as they are.
# From this class on, a symbol has two fields and not four.
_FIRST_PAIRED = 64
# In the escapes, this byte announces a value of two bytes.
_LONG = -128
# Limits on a row's mean absolute code. Each of the first gives a table of symbols of four.
_QUAD_LIMITS = (0.06, 0.14, 0.22, 0.3, 0.4, 0.56)
_MOST_PAIRED = 2.0


@inline
def _strip(width: int) -> int:
    return (width + 31) // 32 * 4


@inline
def _field_bits(kind: int) -> int:
    return 4 if kind >= _FIRST_PAIRED else 2 if kind else 0


@inline
def _escapes_in(word: Any, bits: int) -> Any:
    """Keep the lowest bit of each field that is 0."""
    filled = word | word >> np.uint64(1)
    if bits == 2:
        return ~filled & np.uint64(0x5555555555555555)
    return ~(filled | filled >> np.uint64(2)) & np.uint64(0x1111111111111111)


@inline
def _channel(byte: int, bit: int, bits: int, strip: int) -> int:
    """Return the channel of the field that starts at this bit of a row's symbol."""
    plane = (byte >= strip) + (byte >= 2 * strip) + (byte >= 3 * strip)
    return ((8 * plane + bit) >> (bits >> 1)) * strip + byte - plane * strip


@kernel(array("uint8", 2), INTEGER, array("int64", writable=True))
def place_rows(rows: Array, width: int, places: Array) -> tuple[int, int]:
    """Find where each row's symbols start, and count the bytes of symbols and of low bits.

    The first count is -1 if a row refers to one before the first token.
    """
    strip, low_bytes, sound = _strip(width), 0, True
    starts = np.zeros(257, np.int64)
    for r in range(len(places)):
        starts[rows[CLASS, r] + 1] += _field_bits(rows[CLASS, r]) * strip
        low_bytes += (rows[CLASS, r] & 7) * strip
        sound &= max(rows[DISTANCE, r], rows[DISTANCE + 1, r]) <= max(r - 2, 0)
    for kind in range(256):
        starts[kind + 1] += starts[kind]
    for r in range(len(places)):
        places[r] = starts[rows[CLASS, r]]
        starts[rows[CLASS, r]] += _field_bits(rows[CLASS, r]) * strip
    return starts[256] if sound else -1, low_bytes


@kernel(array("int16", 2), array("uint8", writable=True))
def classify_rows(codes: Array, classes: Array) -> None:
    """Choose how many low bits each row keeps apart, and the table that suits what is left."""
    width = codes.shape[1]
    for r in range(len(codes)):
        total = np.int32(0)
        for c in range(width):
            total = np.int32(total + min(np.uint16(abs(codes[r, c])), np.uint16(255)))
        size, low, table = total / width, 0, 1
        while size > _MOST_PAIRED:
            size, low = size / 2, low + 1
        for limit in _QUAD_LIMITS:
            table += size > limit
        if table > len(_QUAD_LIMITS):
            table = _FIRST_PAIRED // 8 + int(size / _MOST_PAIRED * 6)
        classes[r] = 8 * table + low if total else 0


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
    width = codes.shape[1]
    strip = _strip(width)
    span = np.uintp(strip)
    fields, rests = np.empty(8 * strip, np.uint8), np.empty(8 * strip, np.uint8)
    low_at, count = np.uintp(0), 0
    words = symbols.view(np.uint64)
    for r in range(len(codes)):
        bits, low = _field_bits(classes[r]), classes[r] & 7
        if not bits:
            continue
        half, middle, mask = np.int16(1 << low >> 1), np.int16(1 << bits >> 1), (1 << low) - 1
        for c in range(width):
            centred = np.int16(codes[r, c] + half)
            field = np.uint16((centred >> low) + middle)
            fields[c], rests[c] = field if field < np.uint16(2 * middle) else 0, centred & mask
        for c in range(width, 8 * strip):
            fields[c], rests[c] = middle, half
        for plane in range(bits):
            to, at = np.uintp(places[r] + plane * strip), np.uintp(plane * 8 // bits * strip)
            if bits == 4:
                for i in range(span):
                    symbols[to + i] = fields[at + i] | fields[at + span + i] << 4
            else:
                beyond = at + span + span
                for i in range(span):
                    two = fields[at + i] | fields[at + span + i] << 2
                    symbols[to + i] = two | fields[beyond + i] << 4 | fields[beyond + span + i] << 6
        for i in range(np.uintp(low * strip)):
            lows[low_at + i] = 0
        for s in range(8 if low else 0):
            to, at, shift = (
                low_at + np.uintp((s * low >> 3) * strip),
                np.uintp(s * strip),
                s * low & 7,
            )
            for i in range(span):
                lows[to + i] |= rests[at + i] << shift
            if shift + low > 8:
                for i in range(span):
                    lows[to + span + i] = np.uint16(rests[at + i] << shift) >> 8
        low_at += np.uintp(low * strip)
        for word in range(bits * strip // 8):
            found = _escapes_in(words[np.uintp((places[r] >> 3) + word)], bits)
            while found:
                bit = np.int64(trailing_zeros(found))
                found &= found - np.uint64(1)
                c = _channel(8 * word + (bit >> 3), bit & 7, bits, strip)
                high = np.int16(codes[r, c] + half) >> low
                if _LONG < high < -_LONG:
                    escapes[count] = high
                    count += 1
                else:
                    escapes[count], escapes[count + 1], escapes[count + 2] = _LONG, high, high >> 8
                    count += 3
    return count


@inline
def _predict(
    r: int, row: Array, rows: Array, base: Array, work: Array, deviations: Array, levels: Array
) -> None:
    """Turn a row of codes into gains, means or levels. `work` starts with the common gain."""
    width, multiplier, t = levels.shape[1], rows[MULTIPLIER, r], r - 2
    if t < 0:
        for c in range(width):
            work[r, c] += row[c] * multiplier
        return
    near, far = rows[DISTANCE, r], rows[DISTANCE + 1, r]
    u, v = np.int8(rows[WEIGHT, r] if near else 0), np.int8(rows[WEIGHT + 1, r] if far else 0)
    one, two = np.uintp(t - near), np.uintp(t - far)
    for c in range(width):
        referred = np.int16(u * deviations[one, c] + v * deviations[two, c] + 16) >> 5
        row[c] = row[c] * multiplier + referred
    for c in range(width):
        deviations[t, c] = row[c]
        levels[t, c] = row[c] + work[1, c] + (np.int16(work[0, c] * base[t, c] + 8) >> 4)


_PREDICTION = (array("uint8", 2), INTEGER, array("int16", 2), array("int16", 2, writable=True))


@kernel(array("int16", 2), *_PREDICTION)
def predict_levels(codes: Array, rows: Array, gain: int, base: Array, levels: Array) -> None:
    """Give the levels that a reader will get from these codes."""
    deviations, work = np.empty_like(levels), np.zeros((2, levels.shape[1]), np.int16)
    row = np.empty(levels.shape[1], np.int16)
    work[0] = gain
    for r in range(len(codes)):
        for c in range(len(row)):
            row[c] = codes[r, c]
        _predict(r, row, rows, base, work, deviations, levels)


@kernel(array("int64"), array("uint8"), INTEGER, array("uint8"), *_PREDICTION)
def unpack_levels(
    places: Array,
    symbols: Array,
    escapes_at: int,
    lows: Array,
    rows: Array,
    gain: int,
    base: Array,
    levels: Array,
) -> bool:
    """Return whether the escapes, which follow the symbols, were as many as those ask for."""
    strip = _strip(levels.shape[1])
    span = np.uintp(strip)
    deviations, work = np.empty_like(levels), np.zeros((2, levels.shape[1]), np.int16)
    row, low_at = np.empty(8 * strip, np.int16), np.uintp(0)
    words = symbols[:escapes_at].view(np.uint64)
    work[0] = gain
    for r in range(len(places)):
        bits, low = _field_bits(rows[CLASS, r]), rows[CLASS, r] & 7
        middle = 1 << bits >> 1
        bias, field_mask, mask = (middle << low) + (1 << low >> 1), (1 << bits) - 1, (1 << low) - 1
        for s in range(8):
            to, shift, low_shift = np.uintp(s * strip), s * bits & 7, s * low & 7
            at = np.uintp(places[r] + (s * bits >> 3) * strip)
            if not bits:
                for i in range(span):
                    row[to + i] = 0
            elif not low:
                for i in range(span):
                    row[to + i] = (np.uint16(symbols[at + i]) >> shift & field_mask) - bias
            else:
                one = low_at + np.uintp((s * low >> 3) * strip)
                two = low_at + np.uintp((s * low + low - 1 >> 3) * strip)
                for i in range(span):
                    rest = np.uint16(lows[one + i] | lows[two + i] << 8) >> low_shift & mask
                    field = np.uint16(symbols[at + i]) >> shift & field_mask
                    row[to + i] = (field << low | rest) - bias
        low_at += np.uintp(low * strip)
        for word in range(bits * strip // 8):
            found = _escapes_in(words[np.uintp((places[r] >> 3) + word)], bits)
            while found:
                bit = np.int64(trailing_zeros(found))
                found &= found - np.uint64(1)
                if escapes_at >= len(symbols):
                    return False
                high = np.int64(np.int8(symbols[escapes_at]))
                if high == _LONG:
                    if escapes_at + 2 >= len(symbols):
                        return False
                    high = np.int64(symbols[escapes_at + 1] | symbols[escapes_at + 2] << 8)
                    escapes_at += 2
                escapes_at += 1
                row[_channel(8 * word + (bit >> 3), bit & 7, bits, strip)] += high + middle << low
        _predict(r, row, rows, base, work, deviations, levels)
    return escapes_at == len(symbols)
