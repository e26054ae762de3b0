"""`compact`'s loops over the given values. Each does all with a row while that is in the cache.

`compact_quantising.py` is the same in torch, and gives the same numbers. So every sum here is of
integers or has a fixed order, and every float operation is a single one of IEEE 754. Rows of levels
are padded with zeros to `symbol_loops.pitch`.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from speccache.codecs.compiling import FLOAT, array
from speccache.codecs.vectors import (
    LANES,
    add_pairs,
    cast,
    deinterleave,
    from_bits,
    get,
    helper,
    interleave,
    largest,
    load,
    maximum,
    minimum,
    prefetch,
    put,
    smallest,
    store,
    to_bits,
    total,
    two_products,
    view,
    where,
)
from speccache.codecs.words import by_dtype, magnitude, narrow, widen

Array = NDArray[Any]

MOST_LEVEL = 8191
# A few huge values would set a row's scale and drown the rest, so it stops at this many times
# the row's typical size. A value of 256 times that size is left out of the scale.
MOST_OVER_TYPICAL, MOST_SQUARE = 4.0, 2.0**22
# The typical size is taken from this many channels.
TYPICAL_CHANNELS = 1024
# Within these scales no product is subnormal, which some machines would flush to zero.
LEAST_SCALE, MOST_SCALE = 2.0**-60, 2.0**60
# The same range with a margin, as the high 16 bits of a float32.
LEAST_TYPICAL, MOST_TYPICAL = (127 - 70) << 7, (127 + 70) << 7
# Quantising could take a larger float16 to infinity.
MOST_VALUES = {"bfloat16": np.inf, "float16": 2.0**15, "float32": np.inf}
# A step keeps four bits of its mantissa, since more would only cost bytes.
STEP_HALF, STEP_MASK = 1 << 18, -1 << 19
# A chunk's sum of the products of levels up to this size fits in 32 bits.
MOST_SUMMED = 2896
# Squares are summed in runs of this many channels, which torch can follow in few operations.
SUMMED_CHANNELS = 16 * LANES
# numba would compile a helper anew for each literal. LLVM sees this constant all the same.
_known: Any = np.bool_


@helper
def _high_bits(words: Array, at: int, left: int) -> Any:
    """Return values as bfloat16, cut short. Without the sign, those bits are a logarithm."""
    return cast(view(widen(load(words, at, left)), np.uint32) >> 16, np.int16)


@helper
def _from_high_bits(bits: int) -> Any:
    return np.uint32(bits << 16).view(np.float32)


@helper
def _mean_size(words: Array, t: int, least: int, most: int) -> int:
    width, ones = words.shape[1], cast(1, np.int16)
    sums, counts = cast(0, np.int32), cast(0, np.int16)
    for c in range(0, min(width, TYPICAL_CHANNELS), LANES):
        size = _high_bits(words, t * width + c, width - c) & 0x7FFF
        counted = size > least - 1
        sums = add_pairs(sums, where(counted, minimum(size, most), 0))
        counts += where(counted, ones, 0)
    return int(total(sums) // max(total(cast(counts, np.int32)), 1))


@helper
def _scale(words: Array, t: int) -> float:
    """Return a row's root mean square but for its outliers, or 0 if that is out of range.

    The typical size is the geometric mean of the sizes above their geometric mean. Zeros do not
    count, and no size for more than 16 times the first mean.
    """
    width, level = words.shape[1], _mean_size(words, t, 1, 0x7FFF)
    level = _mean_size(words, t, max(level, 1), min(level + 4 * 128, 0x7FFF))
    typical = _from_high_bits(min(max(level, LEAST_TYPICAL), MOST_TYPICAL))
    inverse, squares = np.float32(8) / typical, 0
    # The sum of 512 squares in a lane fits in 32 bits.
    for start in range(0, width, 512 * LANES):
        sums = cast(0, np.uint32)
        for c in range(start, min(start + 512 * LANES, width), LANES):
            value = widen(deinterleave(load(words, t * width + c, width - c))) * inverse
            square = value * value
            sums += view(where(square < MOST_SQUARE, square, 0) + 2.0**23, np.uint32) & 0x7FFFFF
        squares += total(cast(sums, np.int64))
    scale = min(np.sqrt(squares * (1 / (64 * width))), MOST_OVER_TYPICAL) * typical
    return float(scale if LEAST_SCALE <= scale <= MOST_SCALE else 0)


@helper
def _extremes(words: Array, t: int) -> tuple[Any, Any]:
    """Return the high bits of a row's lowest and highest value."""
    width = words.shape[1]
    first = cast(total(_high_bits(words, t * width, 1)), np.int16)
    least, most, most_unsigned = first, first, view(first, np.uint16)
    for c in range(0, width, LANES):
        bits = _high_bits(words, t * width + c, width - c)
        if width - c < LANES:
            bits = where(from_bits((1 << width - c) - 1), bits, first)
        least, most = minimum(least, bits), maximum(most, bits)
        most_unsigned = maximum(most_unsigned, view(bits, np.uint16))
    # As integers, the negative values come first, and in the order of their sizes.
    nearest, positive, negative = smallest(least), largest(most), np.int16(largest(most_unsigned))
    return negative if negative < 0 else nearest, positive if positive >= 0 else nearest


@helper
def _mark_exact(
    words: Array, t: int, limit: Any, is_flat: bool, levels: Array, kept: Array
) -> None:
    """Set a bit of `kept` for each value over the limit, and for the extremes of a flat row."""
    width = words.shape[1]
    for c in range(0, width, LANES):
        over = magnitude(widen(load(words, t * width + c, width - c))) > limit
        kept[c // LANES] = to_bits(over)
        put(levels, t, c, where(over, cast(0, np.int16), get(levels, t, c)))
    if is_flat:
        least, most, lowest, highest = np.inf, -np.inf, 0, 0
        for c in range(width):
            value = total(widen(load(words, t * width + c, 1)))
            if value < least:
                least, lowest = value, c
            if value > most:
                most, highest = value, c
        kept[lowest // LANES] |= 1 << lowest % LANES
        kept[highest // LANES] |= 1 << highest % LANES


@helper
def _replace_row(levels: Array, t: int, step: Any, kept: Array, keeps: bool, words: Array) -> float:
    """Return the row's relative error. In units of its step, no square that counts underflows."""
    width, unit = words.shape[1], np.float32(1) / step if step else np.float32(0)
    norm, error = cast(0, np.float32), cast(0, np.float32)
    for start in range(0, width, SUMMED_CHANNELS):
        sizes, misses = cast(0, np.float32), cast(0, np.float32)
        for c in range(start, min(start + SUMMED_CHANNELS, width), LANES):
            at, left = t * width + c, width - c
            prefetch(words, at + width)
            given = load(words, at, left)
            decoded = narrow(cast(deinterleave(get(levels, t, c)), np.float32) * step, given)
            if keeps:
                marked = from_bits(kept[c // LANES])
                decoded = deinterleave(where(marked, given, interleave(decoded)))
            store(words, at, left, interleave(decoded))
            value = widen(deinterleave(given))
            size, miss = value * unit, (widen(decoded) - value) * unit
            sizes, misses = sizes + size * size, misses + miss * miss
        norm, error = norm + sizes, error + misses
    missed = np.float64(total(interleave(error)))
    return float(np.sqrt(missed / total(interleave(norm))) if missed else 0)


@helper
def _sum_two(levels: Array, base: Array, t: int, c: int) -> tuple[Any, Any, Any]:
    y, z = _clip(get(levels, t, c), MOST_SUMMED), _clip(get(levels, t + 1, c), MOST_SUMMED)
    w, x = _clip(get(base, t, c), MOST_SUMMED), _clip(get(base, t + 1, c), MOST_SUMMED)
    return y + z, two_products(y, y, z, z), two_products(y, w, z, x)


@helper
def _clip(vector: Any, most: int) -> Any:
    return maximum(minimum(vector, most), -most)


@helper
def _add_rows(levels: Array, base: Array, start: int, stop: int, sums: Array) -> None:
    """Add up to four rows to each channel's sums of y, yy and xy, where x is the base."""
    if stop - start == 4:
        for c in range(0, levels.shape[1], LANES):
            one, two = _sum_two(levels, base, start, c), _sum_two(levels, base, start + 2, c)
            put(sums, 0, c, get(sums, 0, c) + cast(one[0] + two[0], np.int32))
            put(sums, 1, c, get(sums, 1, c) + one[1] + two[1])
            put(sums, 2, c, get(sums, 2, c) + one[2] + two[2])
        return
    for t in range(start, stop):
        for c in range(0, levels.shape[1], LANES):
            y = cast(_clip(get(levels, t, c), MOST_SUMMED), np.int32)
            x = cast(_clip(get(base, t, c), MOST_SUMMED), np.int32)
            put(sums, 0, c, get(sums, 0, c) + y)
            put(sums, 1, c, get(sums, 1, c) + y * y)
            put(sums, 2, c, get(sums, 2, c) + x * y)


@by_dtype(
    lambda word: [
        array(word, 2, writable=True),
        array("int16", 2),
        FLOAT,
        FLOAT,
        array("uint8", 2, writable=True),
        array("float64", writable=True),
    ]
)
def round_rows(
    words: Array, base: Array, ratio: float, most_value: float, rows: Array, errors: Array
) -> tuple[Array, Array, Array]:
    """Return the levels, each channel's sums, and the positions of the values that stay exact.

    `ratio` is a step over its row's scale. `rows` has the planes of the multipliers, which are
    lowered where they are unsafe, and takes those of the steps. Unless `errors` is empty, the
    levels are the decoded ones, and the values are replaced as by `replace_values`.
    """
    (tokens, width), most = words.shape, np.float32(most_value)
    levels: Array = np.empty(base.shape, np.int16)
    sums = np.zeros((3, base.shape[1]), np.int32)
    kept, exact, count = np.empty(-(-width // LANES), np.int64), np.empty(words.size, np.int32), 0
    for t in range(tokens):
        bits = np.int32(
            (np.float32(_scale(words, t) * ratio).view(np.int32) + STEP_HALF) & STEP_MASK
        )
        step = np.int32(bits).view(np.float32)
        inverse = np.float32(1) / step if step else np.float32(0)
        put(levels, t, levels.shape[1] - LANES, cast(0, np.int16))
        for c in range(0, width, LANES):
            value = widen(deinterleave(load(words, t * width + c, width - c))) * inverse
            prefetch(base, t * levels.shape[1] + c)
            prefetch(levels, (t + 1) * levels.shape[1] + c)
            # This sum rounds to an integer, which its lowest bits then hold.
            put(levels, t, c, interleave(cast(view(value + 1.5 * 2**23, np.int32), np.int16)))
        low, high = _extremes(words, t)
        peak = max(low & 0x7FFF, high & 0x7FFF)
        spread = _from_high_bits(high) - _from_high_bits(low)
        # No cache may hold a row of one value. So a flat row keeps its two extremes, and a
        # multiplier is too small to make any other row's extremes meet.
        safe = min(spread, most) * np.float32(0.5) * inverse
        rows[0, t + 2] = int(max(min(safe, rows[0, t + 2]), 1)) if step else 1
        rows[1, t + 2], rows[2, t + 2] = bits >> 16, bits >> 24
        is_flat = spread < _from_high_bits(peak) * np.float32(0.5)
        limit = min(step * np.float32(MOST_LEVEL), most)
        keeps = is_flat or _from_high_bits(peak + 1) > limit
        if keeps:
            _mark_exact(words, t, limit, is_flat, levels, kept)
            for n in range(len(kept)):
                marks = kept[n]
                while marks:
                    exact[count] = t * width + n * LANES + trailing_zeros(marks)
                    marks, count = marks & marks - 1, count + 1
        # The usual case gets a loop of its own.
        if len(errors) and not keeps:
            errors[t] = _replace_row(levels, t, step, kept, _known(False), words)
        elif len(errors):
            errors[t] = _replace_row(levels, t, step, kept, keeps, words)
        if t & 3 == 3 or t == tokens - 1:
            _add_rows(levels, base, t & ~3, t + 1, sums)
    positions = np.empty(count, np.int64)
    for n in range(count):
        positions[n] = exact[n]
    return levels, sums, positions


@by_dtype(
    lambda word: [
        array("int16", 2),
        array("uint8", 2),
        array("int64"),
        array(word, 2, writable=True),
        array("float64", writable=True),
    ]
)
def replace_values(levels: Array, steps: Array, exact: Array, words: Array, errors: Array) -> None:
    """Overwrite the given values with the decoded ones, except at the `exact` positions."""
    tokens, width = words.shape
    kept, listed = np.zeros(width // LANES + 1, np.int64), 0
    for t in range(tokens):
        step = np.uint32(steps[0, t + 2] << 16 | steps[1, t + 2] << 24).view(np.float32)
        before = listed
        while listed < len(exact) and exact[listed] < (t + 1) * width:
            c = exact[listed] - t * width
            kept[c // LANES] |= 1 << c % LANES
            listed += 1
        if listed == before:
            errors[t] = _replace_row(levels, t, step, kept, _known(False), words)
        else:
            errors[t] = _replace_row(levels, t, step, kept, _known(True), words)
            kept[:] = 0
