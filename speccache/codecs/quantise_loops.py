"""`compact`'s first stage on the host: from values to levels, predictions and codes.

`compact_quantising.py` is the same in torch, and gives the same numbers. So every sum here is of
integers, and every float operation is a single one of IEEE 754. Rows of levels and of codes are
padded with zeros to `symbol_loops.pitch`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, kernel
from speccache.codecs.vectors import (
    LANES,
    add_pairs,
    add_products,
    cast,
    from_bits,
    get,
    helper,
    largest,
    load,
    maximum,
    minimum,
    put,
    smallest,
    total,
    two_products,
    view,
    where,
)
from speccache.codecs.words import by_dtype, widen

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
# Over fewer rows, the channels' means, or their own gains, cost more than they save.
LEAST_ROWS_FOR_MEANS, LEAST_ROWS_FOR_GAINS = 8, 24
# Like rows are sought by this many channels, so the search costs the same at any width. With
# values up to this size, a float32 holds their products' sum exactly.
SKETCH, MOST_SKETCHED = 256, 255
# The share of a row's energy that a reference must explain, to be more than chance.
LEAST_SHARE = 0.05
# A residual is rounded up from 0.62 of a multiplier, and not from half. That makes more codes 0,
# and puts the centroid of each bin near the value that it decodes to.
DEAD_ZONE = 97
#: The marks of an unusual row.
FLAT, OVER_LIMIT = 1, 2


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
            value = widen(load(words, t * width + c, width - c)) * inverse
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


@by_dtype(
    lambda word: [
        array(word, 2),
        array("float64"),
        array("float32", writable=True),
        array("uint8", writable=True),
        array("int16", 2, writable=True),
        array("uint8", writable=True),
    ]
)
def round_rows(
    words: Array, settings: Array, steps: Array, multipliers: Array, levels: Array, unusual: Array
) -> None:
    """Give each row its step and its levels, and lower its multiplier where that is unsafe.

    `settings` has a step over its row's scale, and the largest value that may be rounded. `unusual`
    marks the rows that may need exact values.
    """
    width, ratio, most = words.shape[1], settings[0], np.float32(settings[1])
    for t in range(len(levels)):
        bits = np.float32(_scale(words, t) * ratio).view(np.int32)
        step = np.int32((bits + STEP_HALF) & STEP_MASK).view(np.float32)
        inverse = np.float32(1) / step if step else np.float32(0)
        put(levels, t, levels.shape[1] - LANES, cast(0, np.int16))
        for c in range(0, width, LANES):
            value = widen(load(words, t * width + c, width - c)) * inverse
            # This sum rounds to an integer, which its lowest bits then hold.
            put(levels, t, c, view(value + 1.5 * 2**23, np.int32))
        low, high = _extremes(words, t)
        peak = max(low & 0x7FFF, high & 0x7FFF)
        spread = _from_high_bits(high) - _from_high_bits(low)
        # No cache may hold a row of one value. So a flat row keeps its two extremes, and a
        # multiplier is too small to make any other row's extremes meet.
        safe = min(spread, most) * np.float32(0.5) * inverse
        steps[t], multipliers[t] = step, int(max(min(safe, multipliers[t]), 1)) if step else 1
        unusual[t] = FLAT if spread < _from_high_bits(peak) * np.float32(0.5) else 0
        if _from_high_bits(peak + 1) > min(step * np.float32(MOST_LEVEL), most):
            unusual[t] |= OVER_LIMIT


@kernel(array("int16", 2), array("int16", 2), array("int32", 2, writable=True))
def sum_channels(levels: Array, base: Array, out: Array) -> None:
    """Add each channel's sums of y, yy and xy to `out`, where x is the base."""
    tokens, width = levels.shape
    for t in range(0, tokens - 3, 4):
        for c in range(0, width, LANES):
            one, two = _sum_two(levels, base, t, c), _sum_two(levels, base, t + 2, c)
            put(out, 0, c, get(out, 0, c) + cast(one[0] + two[0], np.int32))
            put(out, 1, c, get(out, 1, c) + one[1] + two[1])
            put(out, 2, c, get(out, 2, c) + one[2] + two[2])
    for t in range(tokens - tokens % 4, tokens):
        for c in range(0, width, LANES):
            y = cast(_clip(get(levels, t, c), MOST_SUMMED), np.int32)
            x = cast(_clip(get(base, t, c), MOST_SUMMED), np.int32)
            put(out, 0, c, get(out, 0, c) + y)
            put(out, 1, c, get(out, 1, c) + y * y)
            put(out, 2, c, get(out, 2, c) + x * y)


@helper
def _sum_two(levels: Array, base: Array, t: int, c: int) -> tuple[Any, Any, Any]:
    y, z = _clip(get(levels, t, c), MOST_SUMMED), _clip(get(levels, t + 1, c), MOST_SUMMED)
    w, x = _clip(get(base, t, c), MOST_SUMMED), _clip(get(base, t + 1, c), MOST_SUMMED)
    return y + z, two_products(y, y, z, z), two_products(y, w, z, x)


@helper
def _clip(vector: Any, most: int) -> Any:
    return maximum(minimum(vector, most), -most)


@helper
def _prior(channels: Array, base: Array, t: int, c: int) -> Any:
    """Predict levels from the column before. `channels` has the gains and then the means."""
    return (get(channels, 0, c) * get(base, t, c) + 8 >> 4) + get(channels, 1, c)


@kernel(
    array("int32", 2),
    array("int32", 2),
    INTEGER,
    INTEGER,
    INTEGER,
    array("uint8", writable=True),
    array("int16", 2, writable=True),
)
def fit_channels(
    sums: Array,
    base_sums: Array,
    tokens: int,
    width: int,
    coarse: int,
    multipliers: Array,
    codes: Array,
) -> int:
    """Code each channel's gain on the base, in sixteenths, and its mean after that.

    Return the gain that is common to all channels. The gains' multiplier is chosen here.
    """
    n = float(tokens)
    centred = 1.0 if tokens >= LEAST_ROWS_FOR_MEANS else 0.0
    slopes, quarters = np.empty(width), 0
    for c in range(width):
        y, x = centred * sums[0, c], centred * base_sums[0, c]
        slope = 16 * (n * sums[2, c] - x * y) / (n * base_sums[1, c] - x * x + n * n)
        slopes[c] = max(min(slope, 127.0), -127.0)
        quarters += int(np.rint(4 * slopes[c]))
    common = np.rint(quarters * (0.25 / width))
    multipliers[0] = (1 + (abs(common) >= 8)) << coarse
    trust = n / (n + LEAST_ROWS_FOR_GAINS) if tokens >= LEAST_ROWS_FOR_GAINS else 0.0
    gain_step, mean_step = float(multipliers[0]), float(multipliers[1])
    for c in range(width):
        code = np.rint((slopes[c] - common) * (trust / gain_step))
        mean = centred * (sums[0, c] - (common + code * gain_step) * base_sums[0, c] * 0.0625) / n
        codes[0, c] = np.int32(code)
        codes[1, c] = np.int32(np.rint(max(min(mean, MOST_LEVEL), -MOST_LEVEL) / mean_step))
    for c in range(width, codes.shape[1]):
        codes[0, c] = codes[1, c] = 0
    return int(common)


@helper
def _multiply_rows(sketch: Array, t: int, j: int, gram: Array) -> None:
    """Enter the products of two rows from t on with four rows from j on."""
    a = b = c = d = e = f = g = h = cast(0, np.int32)
    for at in range(0, SKETCH, LANES):
        one, two = get(sketch, t, at), get(sketch, t + 1, at)
        other = get(sketch, j, at)
        a, e = add_products(a, one, other), add_products(e, two, other)
        other = get(sketch, j + 1, at)
        b, f = add_products(b, one, other), add_products(f, two, other)
        other = get(sketch, j + 2, at)
        c, g = add_products(c, one, other), add_products(g, two, other)
        other = get(sketch, j + 3, at)
        d, h = add_products(d, one, other), add_products(h, two, other)
    sums = total(a), total(b), total(c), total(d), total(e), total(f), total(g), total(h)
    for n in range(8):
        row, column = np.uintp(t + (n >> 2)), np.uintp(j + (n & 3))
        gram[row, column] = gram[column, row] = sums[n]


@helper
def _best(scores: Array, count: int) -> int:
    """Return the highest score's row. Its number replaces the score's lowest bits."""
    best = np.int32(0)
    for j in range(count):
        best = max(best, np.int32(scores[j] & -256 | j))
    return int(best & 255)


@helper
def _weight(share: Any) -> Any:
    return np.int32(np.rint(max(min(share, np.float32(2)), np.float32(-2)) * np.float32(32)))


@kernel(
    array("int16", 2),
    array("int16", 2),
    array("int16", 2),
    INTEGER,
    array("uint8", 2, writable=True),
    array("int8", 2, writable=True),
)
def choose_references(
    levels: Array, base: Array, channels: Array, run: int, distances: Array, weights: Array
) -> None:
    """Find the two rows that explain most of each row, by orthogonal matching pursuit.

    They come from earlier runs of `run` rows. The outputs start at 0.
    """
    tokens, width = levels.shape
    sketch = np.zeros((tokens + 3, SKETCH), np.int16)
    gram, scores = np.empty((tokens + 3, tokens + 3), np.float32), np.empty(tokens, np.float32)
    energies, inverses = np.empty(tokens, np.float32), np.empty(tokens, np.float32)
    keys, one = scores.view(np.int32), np.float32(1)
    for t in range(tokens):
        for c in range(0, min(width, SKETCH), LANES):
            deviation = get(levels, t, c) - _prior(channels, base, t, c)
            put(sketch, t, c, _clip(deviation, MOST_SKETCHED))
    for t in range(0, tokens, 2):
        for j in range(0, t + 2, 4):
            _multiply_rows(sketch, t, j, gram)
    for t in range(tokens):
        energies[t] = gram[t, t] + one
        inverses[t] = one / energies[t]
        earlier = t - t % run
        for j in range(earlier):
            scores[j] = gram[t, j] * gram[t, j] * inverses[j]
        first = _best(keys, earlier)
        if not earlier or scores[first] <= energies[t] * np.float32(LEAST_SHARE):
            continue
        rest, share = energies[t] - scores[first], gram[t, first] * inverses[first]
        for j in range(earlier):
            left, overlap = gram[t, j] - share * gram[first, j], gram[first, j] * inverses[first]
            apart = max(energies[j] - overlap * gram[first, j], energies[j] * np.float32(1 / 16))
            scores[j] = left * (left / apart)
        j = _best(keys, earlier)
        if scores[j] > rest * np.float32(LEAST_SHARE):
            left, overlap = gram[t, j] - share * gram[first, j], gram[first, j] * inverses[first]
            apart = max(energies[j] - overlap * gram[first, j], energies[j] * np.float32(1 / 16))
            distances[1, t], weights[1, t] = t - j, _weight(left / apart)
            share -= left / apart * overlap
        distances[0, t], weights[0, t] = t - first, _weight(share)


@kernel(
    array("int16", 2),
    array("int16", 2),
    array("int16", 2),
    array("uint8"),
    array("uint8", 2),
    array("int8", 2),
    array("int16", 2, writable=True),
    array("int16", 2, writable=True),
)
def code_rows(
    levels: Array,
    base: Array,
    channels: Array,
    multipliers: Array,
    distances: Array,
    weights: Array,
    codes: Array,
    decoded: Array,
) -> None:
    """Code what the decoder's own prediction leaves, and give the levels that it will get.

    `base` holds decoded levels. `decoded` may be empty if every multiplier is 1.
    """
    tokens, width = levels.shape
    # The first row is zeros, for a reference to no row.
    deviations = np.empty((1 + tokens, width), np.int16)
    for c in range(0, width, LANES):
        put(deviations, 0, c, cast(0, np.int16))
    for t in range(tokens):
        near, far, u, v = distances[0, t], distances[1, t], weights[0, t], weights[1, t]
        one, two, multiplier = (
            t + 1 - near if near else 0,
            t + 1 - far if far else 0,
            multipliers[t],
        )
        if multiplier == 1:
            for c in range(0, width, LANES):
                referred = get(deviations, one, c) * u + get(deviations, two, c) * v + 16 >> 5
                deviation = get(levels, t, c) - _prior(channels, base, t, c)
                put(codes, t, c, deviation - referred)
                put(deviations, t + 1, c, deviation)
            for c in range(0, width if len(decoded) else 0, LANES):
                put(decoded, t, c, get(levels, t, c))
            continue
        offset, inverse = DEAD_ZONE * multiplier >> 8, np.uint16(-(-65536 // multiplier))
        for c in range(0, width, LANES):
            referred = get(deviations, one, c) * u + get(deviations, two, c) * v + 16 >> 5
            prior = _prior(channels, base, t, c)
            residual = get(levels, t, c) - prior - referred
            unsigned = view(maximum(residual, residual * -1) + offset, np.uint16)
            size = cast(cast(unsigned, np.uint32) * inverse >> 16, np.int16)
            code = where(residual < 0, size * -1, size)
            put(codes, t, c, code)
            put(deviations, t + 1, c, code * multiplier + referred)
            put(decoded, t, c, code * multiplier + referred + prior)
