"""The inner loops of `int8`, compiled for each dtype that is used.

`int8_quantising.py` does the encoder's arithmetic in torch, and must give the same bits. So floats
are float32, each operation is rounded alone, and each sum of floats has a fixed order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, inline, kernel, subroutine
from speccache.format.codec import INT8_GROUP

Array = NDArray[Any]
f32 = np.float32

#: The loops see values as these integers, which tell the dtype.
WORDS = {"bfloat16": "uint16", "float16": "int16", "float32": "uint32"}

# A row's scale leaves out values over this many times its typical size.
OUTLIER = 256.0
# A few large values would set a row's scale and drown the rest, so it stops at this multiple.
MOST_OVER_TYPICAL = 4.0
# Within these scales no product is subnormal, which some machines would flush to zero.
LEAST_SCALE, MOST_SCALE = 2.0**-60, 2.0**60
# Multiples of a row's scale. They keep every product far from float32's ends.
TINY, HUGE = 2.0**-16, 2.0**24
# Statistics leave out rows this many times more peaked than most, such as attention sinks.
MOST_PEAKEDNESS = 3.0
# A few rows say little of a channel, so all channels lend it their median spread, or this.
LEAST_LENT = 0.25
# A value this many spreads from its channel's mean is stored exactly, and spares its group.
MOST_SPREADS = 6.0
# So is one that would be off by more than this share of its row's norm.
MOST_OF_ROW = 0.007
# A channel is summed in this many parts, each of every so many rows in turn.
PARTS = 32


def _by_dtype(arguments: Callable[[str], list[Any]]) -> Callable[[Any], dict[str, Any]]:
    return lambda loop: {dtype: kernel(*arguments(word))(loop) for dtype, word in WORDS.items()}


def _from_bfloat16(word: Any) -> Any:
    return np.uint32(word << 16).view(f32)


def _from_float16(word: Any) -> Any:
    size = np.uint32(word & 0x7FFF)
    normal = np.uint32((size << 13) + (0x38000000 if size < 0x7C00 else 0x70000000))
    small = f32(f32(np.int32(size)) * f32(2.0**-24)).view(np.uint32)
    return np.uint32((small if size < 0x400 else normal) | (word & 0x8000) << 16).view(f32)


def _from_float32(word: Any) -> Any:
    return np.uint32(word).view(f32)


def _to_bfloat16(value: Any, like: Any) -> Any:
    bits = f32(value).view(np.uint32)
    return np.uint16(np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _to_float16(value: Any, like: Any) -> Any:
    bits = f32(value).view(np.uint32)
    size = np.uint32(bits & 0x7FFFFFFF)
    normal = np.uint32(np.uint32(size - 0x37FFF001 + (size >> 13 & 1)) >> 13)
    # Beside 0.5, a float32 has the spacing of float16's subnormals.
    small = np.uint32(f32(size.view(f32) + f32(0.5)).view(np.uint32) - 0x3F000000)
    half = small if size < 0x38800000 else min(normal, np.uint32(0x7C00))
    return np.int16(half | (bits >> 16 & 0x8000))


def _to_float32(value: Any, like: Any) -> Any:
    return f32(value).view(np.uint32)


def _widen(word: Any) -> Any:
    """Return a word's value as a float32."""


def _round(value: Any, like: Any) -> Any:
    """Return the nearest word of the type of `like`, with ties to even."""


@overload(_widen)  # type: ignore[untyped-decorator]
def _choose_widen(word: Any) -> Any:
    return {"uint16": _from_bfloat16, "int16": _from_float16, "uint32": _from_float32}[word.name]


@overload(_round)  # type: ignore[untyped-decorator]
def _choose_round(value: Any, like: Any) -> Any:
    return {"uint16": _to_bfloat16, "int16": _to_float16, "uint32": _to_float32}[like.name]


@subroutine
def _round_up(value: Any) -> Any:
    """Return the next bfloat16 away from zero."""
    return np.uint16(np.uint32(f32(value).view(np.uint32) + 0xFFFF) >> 16)


@subroutine
def _fold(values: Array, count: int, width: int) -> None:
    """Add up `count` rows of `width` into the first, by adding the second half to the first."""
    half = 1
    while 2 * half < count:
        half *= 2
    while count > 1:
        low, high = values[: (count - half) * width], values[half * width :]
        for n in range(len(low)):
            low[n] += high[n]
        count, half = half, half // 2


@subroutine
def _median(values: Array, count: int) -> Any:
    """Return the lower median of the `count` least values, none negative, bit by bit."""
    bits, found = values.view(np.int32), np.int32(0)
    for bit in range(30, -1, -1):
        guess, below = np.int32(found | 1 << bit), np.int32(0)
        for n in range(len(bits)):
            below = np.int32(below + (bits[n] < guess))
        found = guess if below <= (count - 1) // 2 else found
    return np.int32(found).view(f32)


@subroutine
def _typical(row: Array) -> Any:
    """Return the geometric mean of the sizes that are above the geometric mean of all but zeros.

    A float's high bits are its logarithm. No size counts for more than 16 times the first mean.
    """
    level, most = np.int32(1), np.int32(0x7FFF)
    for _ in range(2):
        total, count = np.int32(0), np.int32(0)
        for c in range(len(row)):
            size = np.int32(f32(_widen(row[c])).view(np.uint32) >> 16 & 0x7FFF)
            total = np.int32(total + (min(size, most) if size >= level else np.int32(0)))
            count = np.int32(count + (size >= level))
        level = np.int32(total // max(count, np.int32(1)))
        most = np.int32(level + 4 * 128)
    return min(max(_widen(np.uint16(level)), f32(LEAST_SCALE / 8)), f32(MOST_SCALE * 8))


@subroutine
def _measure_rows(words: Array, by_row: Array, units: Array, norms: Array) -> None:
    """Find each row's scale, one over its typical size, and its squared norm in that unit."""
    tokens, width = words.shape
    squares = np.empty(width, f32)
    for t in range(tokens):
        row = words[t]
        typical = _typical(row)
        unit, largest = f32(1) / typical, np.int32(0)
        for c in range(width):
            size = _widen(row[c]) * unit
            squares[c] = size * size
            largest = max(largest, f32(size * size).view(np.int32))
        _fold(squares, width, 1)
        units[t], norms[t] = unit, squares[0]
        if np.int32(largest).view(f32) > OUTLIER**2:
            for c in range(width):
                size = _widen(row[c]) * unit
                squares[c] = size * size if size * size <= f32(OUTLIER**2) else f32(0)
            _fold(squares, width, 1)
        scale = min(np.sqrt(squares[0] * f32(1 / width)), f32(MOST_OVER_TYPICAL)) * typical
        by_row[t, 0] = _round_up(scale if LEAST_SCALE <= scale <= MOST_SCALE else f32(0))


@subroutine
def _measure_channels(words: Array, by_row: Array, norms: Array, by_channel: Array) -> None:
    """Find each channel's mean and spread, in multiples of its rows' scales."""
    tokens, width = words.shape
    # Rows of zeros say nothing of the others.
    peakedness, counted = np.empty(tokens, f32), 0
    for t in range(tokens):
        peakedness[t] = norms[t] if by_row[t, 0] else f32(np.inf)
        counted += by_row[t, 0] > 0
    most = _median(peakedness, counted) * f32(MOST_PEAKEDNESS**2)
    parts, usual = min(tokens, PARTS), 0
    sums = np.empty(2 * parts * width, f32)
    for part in range(parts):
        totals, squares = sums[2 * part * width :], sums[(2 * part + 1) * width :]
        for c in range(2 * width):
            totals[c] = 0
        for t in range(part, tokens, PARTS):
            if by_row[t, 0] and norms[t] <= most:
                row, inverse, usual = words[t], f32(1) / _widen(by_row[t, 0]), usual + 1
                for c in range(width):
                    scaled = _clip(_widen(row[c]) * inverse)
                    totals[c] += scaled
                    squares[c] += scaled * scaled
    _fold(sums, parts, 2 * width)
    rows, spreads = f32(max(usual, 1)), np.empty(width, f32)
    for c in range(width):
        mean = sums[c] / rows
        by_channel[0, c] = stored = _round_up(mean if abs(mean) > f32(TINY) else f32(0))
        offset = mean - _widen(stored)
        spreads[c] = np.sqrt(max(sums[width + c] / rows - mean * mean, f32(0)) + offset * offset)
    lent = max(_median(spreads, width), f32(LEAST_LENT)) / rows
    for c in range(width):
        by_channel[1, c] = _round_up(spreads[c] + lent)


@inline
def _channels(group: int, width: int) -> range:
    # Unsigned, since a check for indices below 0 would keep the loop out of vector lanes.
    return range(np.uintp(group * INT8_GROUP), np.uintp(min((group + 1) * INT8_GROUP, width)))


@subroutine
def _clip(scaled: Any) -> Any:
    scaled = scaled if scaled < f32(HUGE) else f32(HUGE)
    return scaled if scaled > f32(-HUGE) else f32(-HUGE)


@subroutine
def _flat_extremes(row: Array) -> tuple[int, int]:
    """If a row's values are within a factor of 2, return where its extremes are, and else -1."""
    lowest = highest = 0
    for c in range(len(row)):
        lowest = c if _widen(row[c]) < _widen(row[lowest]) else lowest
        highest = c if _widen(row[c]) > _widen(row[highest]) else highest
        low, high = _widen(row[lowest]), _widen(row[highest])
        if high >= f32(2) * low and low <= f32(2) * high:
            return -1, -1
    return lowest, highest


@_by_dtype(
    lambda word: [
        array(word, 2, writable=True),
        array("uint16", 2, writable=True),
        array("uint16", 2, writable=True),
        array("int8", 2, writable=True),
        array("uint32", writable=True),
        array("float32", writable=True),
    ]
)
def quantise(
    words: Array, by_channel: Array, by_row: Array, codes: Array, positions: Array, errors: Array
) -> int:
    """Overwrite the words with what they decode to. Return how many positions are exact.

    `errors` takes the square of each row's relative error.
    """
    tokens, width = words.shape
    groups = by_row.shape[1] - 1
    units, norms = np.empty(tokens, f32), np.empty(tokens, f32)
    _measure_rows(words, by_row, units, norms)
    _measure_channels(words, by_row, norms, by_channel)
    means, spreads, inverses = by_channel[0], by_channel[1], np.empty(width, f32)
    for c in range(width):
        inverses[c] = f32(1) / _widen(spreads[c])
    work, gains = np.empty(width, f32), np.empty(groups, f32)
    exact = np.zeros(groups * INT8_GROUP, np.uint8)
    exact_words, count = exact.view(np.uint64), 0
    for t in range(tokens):
        row, row_codes, unit, scale = words[t], codes[t], units[t], _widen(by_row[t, 0])
        inverse = f32(1) / scale if scale else f32(0)
        most = f32(MOST_SPREADS if scale else np.inf)
        for c in range(width):
            work[c] = (_clip(_widen(row[c]) * inverse) - _widen(means[c])) * inverses[c]
        for group in range(groups):
            peak = f32(TINY).view(np.int32)
            for c in _channels(group, width):
                size = f32(abs(work[c])).view(np.int32)
                peak = max(peak, size if size <= most.view(np.int32) else np.int32(0))
            gains[group] = np.int32(peak).view(f32)
        for group in range(groups):
            by_row[t, 1 + group] = bits = _round_up(gains[group] * scale * f32(1 / 127))
            gains[group] = scale / _widen(bits) if scale else f32(0)
        lowest, highest = _flat_extremes(row)
        ends = row[lowest], row[highest]
        allowed = scale * f32(MOST_OF_ROW * np.sqrt(width))
        for group in range(groups):
            step, gain = _widen(by_row[t, 1 + group]), gains[group]
            for c in _channels(group, width):
                given, far = row[c], abs(work[c]) > most
                code = np.int32(np.rint(f32(0) if far else work[c] * gain))
                value = f32(code) * step * _widen(spreads[c]) + scale * _widen(means[c])
                found = _round(value, given)
                error = _widen(found) - _widen(given)
                keep = far | (abs(error) > allowed)
                error = f32(0) if keep else error * unit
                row[c], row_codes[c] = given if keep else found, code
                exact[c], work[c] = keep, error * error
        # No cache may hold a row of one value, so a flat row keeps its two extremes.
        if lowest >= 0:
            row[lowest], row[highest] = ends
            exact[lowest] = exact[highest] = 1
            work[lowest] = work[highest] = 0
        _fold(work, width, 1)
        errors[t] = work[0] / norms[t] if work[0] else f32(0)
        for n in range(len(exact_words)):
            if exact_words[n]:
                for c in range(8 * n, 8 * n + 8):
                    if exact[c]:
                        positions[count], count = t * width + c, count + 1
    return count


@_by_dtype(
    lambda word: [
        array("uint16", 2),
        array("uint16", 2),
        array("int8", 2),
        INTEGER,
        array(word, 2, writable=True, layout="A"),
    ]
)
def scale_codes(by_channel: Array, by_row: Array, codes: Array, first: int, out: Array) -> None:
    """Each product is exact, so that no machine can round it in a way of its own."""
    width, groups = codes.shape[1], by_row.shape[1] - 1
    means, spreads = np.empty(width, f32), np.empty(width, f32)
    for c in range(width):
        means[c], spreads[c] = _widen(by_channel[0, c]), _widen(by_channel[1, c])
    for t in range(first, first + len(out)):
        # This copies nothing, but tells the compiler that the row is contiguous.
        row, row_codes, scale = np.ascontiguousarray(out[t - first]), codes[t], _widen(by_row[t, 0])
        for group in range(groups):
            step = _widen(by_row[t, 1 + group])
            for c in _channels(group, width):
                row[c] = _round(f32(row_codes[c]) * step * spreads[c] + scale * means[c], row[c])
