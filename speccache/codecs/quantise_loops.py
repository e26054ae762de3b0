"""`compact`'s first stage on the host: from values to levels, predictions and codes.

`compact_device.py` is the same in torch, and gives the same numbers. So every sum here is of
integers, and every float operation is a single one of IEEE 754.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, inline, kernel
from speccache.codecs.vectors import LANES, cast, load, store, where

Array = NDArray[Any]

MOST_LEVEL = 8191
# A few huge values would set a row's scale and drown the rest, so it stops at this many times
# the row's typical size. A value of 256 times that size is left out of the scale.
MOST_OVER_TYPICAL, MOST_SQUARE = 4.0, 2.0**22
# Within these scales no product is subnormal, which some machines would flush to zero.
LEAST_SCALE, MOST_SCALE = 2.0**-60, 2.0**60
# The same range with a margin, as the high 16 bits of a float32.
LEAST_TYPICAL, MOST_TYPICAL = (127 - 70) << 7, (127 + 70) << 7
# Quantising could take a larger float16 to infinity.
MOST_FLOAT16 = 2.0**15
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


@inline
def _load(words: Array, t: int, dtype: int, bits: Array) -> None:
    """Widen a row to the bits of float32."""
    if dtype == 0:
        for c in range(len(bits)):
            bits[c] = words[t, c] << 16
    elif dtype == 1:
        for c in range(len(bits)):
            size = np.int32(words[t, c] & 0x7FFF)
            small = np.float32(np.float32(size) * np.float32(2.0**-24)).view(np.uint32)
            normal = np.uint32((size << 13) + 0x38000000)
            bits[c] = (small if size < 0x400 else normal) | np.uint32((words[t, c] & 0x8000) << 16)
    else:
        whole = words.view(np.uint32)
        for c in range(len(bits)):
            bits[c] = whole[t, c]


@inline
def _typical(bits: Array) -> Any:
    """Return the geometric mean of the sizes that are above their geometric mean.

    A float's high bits are its logarithm. Zeros do not count, and no size for more than 16 times
    the first mean.
    """
    level, most = np.int32(1), np.int32(0x7FFF)
    for _ in range(2):
        summed, count = np.int32(0), np.int32(0)
        for c in range(len(bits)):
            size = np.int32(bits[c] >> 16 & 0x7FFF)
            summed = np.int32(summed + (min(size, most) if size >= level else np.int32(0)))
            count = np.int32(count + (size >= level))
        level = np.int32(summed // max(count, np.int32(1)))
        most = np.int32(level + 4 * 128)
    return np.uint32(min(max(level, LEAST_TYPICAL), MOST_TYPICAL) << 16).view(np.float32)


@inline
def _scale(row: Array, typical: Any) -> float:
    """Return the root mean square but for the outliers, or 0 if it is out of range."""
    inverse, squares = np.float32(8) / typical, 0
    for start in range(0, len(row), 512):
        part = np.uint32(0)
        for c in range(np.uintp(start), np.uintp(min(start + 512, len(row)))):
            square = (row[c] * inverse) * (row[c] * inverse)
            square = square if square <= np.float32(MOST_SQUARE) else np.float32(0)
            part = np.uint32(part + np.int32(square + np.float32(0.5)))
        squares += part
    scale = min(np.sqrt(squares * (1 / (64 * len(row)))), MOST_OVER_TYPICAL) * typical
    return float(scale if LEAST_SCALE <= scale <= MOST_SCALE else 0)


@inline
def _extremes(signed: Array) -> tuple[Any, Any]:
    """Compare the floats' bits as integers, which unlike floats the compiler may reorder."""
    low, high = np.int32(0x7FFFFFFF), np.int32(-0x80000000)
    for c in range(len(signed)):
        key = np.int32(signed[c] ^ (signed[c] >> 31 & 0x7FFFFFFF))
        low, high = min(low, key), max(high, key)
    low, high = np.int32(low ^ (low >> 31 & 0x7FFFFFFF)), np.int32(high ^ (high >> 31 & 0x7FFFFFFF))
    return np.int32(low).view(np.float32), np.int32(high).view(np.float32)


@kernel(
    array("uint16", 2),
    INTEGER,
    array("float64"),
    array("float32", writable=True),
    array("uint8", writable=True),
    array("int16", 2, writable=True),
    array("int64", writable=True),
)
def round_rows(
    words: Array,
    dtype: int,
    step_per_scale: Array,
    steps: Array,
    multipliers: Array,
    levels: Array,
    exact: Array,
) -> int:
    """Give each row its step and its levels, and lower its multiplier where that is unsafe.

    Return the number of positions put in `exact`, whose values cannot be rounded safely.
    """
    width, count = levels.shape[1], 0
    bits = np.empty(width, np.uint32)
    row, signed = bits.view(np.float32), bits.view(np.int32)
    most = np.float32(MOST_FLOAT16 if dtype == 1 else np.inf)
    for t in range(len(levels)):
        _load(words, t, dtype, bits)
        step = np.float32(_scale(row, _typical(bits)) * step_per_scale[0])
        step = np.int32((np.float32(step).view(np.int32) + STEP_HALF) & STEP_MASK).view(np.float32)
        inverse = np.float32(1) / step if step else np.float32(0)
        limit = min(step * np.float32(MOST_LEVEL), most)
        for c in range(width):
            value = row[c] if abs(row[c]) <= limit else np.float32(0)
            levels[t, c] = np.int32(np.rint(value * inverse))
        low, high = _extremes(signed)
        peak = max(high, -low)
        # No cache may hold a row of one value. So a flat row keeps its two extremes, and a
        # multiplier is too small to make any other row's extremes meet.
        flat = high - low < peak * np.float32(0.5)
        safe = min((high - low) * np.float32(0.5), most * np.float32(0.5)) * inverse
        steps[t], multipliers[t] = step, int(max(min(safe, multipliers[t]), 1)) if step else 1
        if flat or peak > limit:
            kept = (row.argmin(), row.argmax()) if flat else (-1, -1)
            for c in range(width):
                if abs(row[c]) > limit or c == kept[0] or c == kept[1]:
                    exact[count] = t * width + c
                    count += 1
    return count


@kernel(array("int16", 2), array("int16", 2), array("int32", 2, writable=True))
def sum_channels(levels: Array, base: Array, out: Array) -> None:
    """Give each channel's sums of y, yy and xy, where x is the base."""
    tokens, width = levels.shape
    ys, yys, xys = np.zeros(width, np.int32), np.zeros(width, np.int32), np.zeros(width, np.int32)
    most, least = np.int16(MOST_SUMMED), np.int16(-MOST_SUMMED)
    for t in range(tokens):
        for c in range(width):
            y, x = max(min(levels[t, c], most), least), max(min(base[t, c], most), least)
            ys[c] += y
            yys[c] += y * y
            xys[c] += x * y
    for c in range(width):
        out[0, c], out[1, c], out[2, c] = ys[c], yys[c], xys[c]


@kernel(
    array("int32", 2),
    array("int32", 2),
    INTEGER,
    INTEGER,
    array("uint8", writable=True),
    array("int16", 2, writable=True),
)
def fit_channels(
    sums: Array, base_sums: Array, tokens: int, coarse: int, multipliers: Array, codes: Array
) -> int:
    """Code each channel's gain on the base, in sixteenths, and its mean after that.

    Return the gain that is common to all channels. The gains' multiplier is chosen here.
    """
    width, n = sums.shape[1], float(tokens)
    centred = 1.0 if tokens >= LEAST_ROWS_FOR_MEANS else 0.0
    slopes, quarters = np.empty(width), 0
    for c in range(width):
        y, x = centred * sums[0, c], centred * base_sums[0, c]
        slope = 16 * (n * sums[2, c] - x * y) / (n * base_sums[1, c] - x * x + n * n)
        slopes[c] = max(min(slope, 127.0), -127.0)
        quarters += np.int32(np.rint(4 * slopes[c]))
    common = np.rint(quarters * (0.25 / width))
    multipliers[0] = (1 + (abs(common) >= 8)) << coarse
    trust = n / (n + LEAST_ROWS_FOR_GAINS) if tokens >= LEAST_ROWS_FOR_GAINS else 0.0
    gain_step, mean_step = float(multipliers[0]), float(multipliers[1])
    for c in range(width):
        code = np.rint((slopes[c] - common) * (trust / gain_step))
        mean = centred * (sums[0, c] - (common + code * gain_step) * base_sums[0, c] * 0.0625) / n
        codes[0, c] = np.int32(code)
        codes[1, c] = np.int32(np.rint(max(min(mean, MOST_LEVEL), -MOST_LEVEL) / mean_step))
    return int(common)


@inline
def _best(scores: Array, count: int) -> int:
    """Return the highest score's row. Its number replaces the score's lowest bits."""
    best = np.int32(0)
    for j in range(count):
        best = max(best, np.int32(scores[j] & -256 | j))
    return int(best & 255)


@inline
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

    They come from earlier runs of `run` rows. `channels` has the gains and then the means. The
    outputs start at 0.
    """
    tokens = len(levels)
    sketch = np.zeros((tokens + 3, SKETCH), np.int16)
    gram, scores = np.empty((tokens, tokens + 3), np.float32), np.empty(tokens, np.float32)
    energies, inverses = np.empty(tokens, np.float32), np.empty(tokens, np.float32)
    keys, one = scores.view(np.int32), np.float32(1)
    for t in range(tokens):
        for c in range(min(levels.shape[1], SKETCH)):
            prior = channels[1, c] + (np.int16(channels[0, c] * base[t, c] + 8) >> 4)
            deviation = np.int16(levels[t, c] - prior)
            sketch[t, c] = max(min(deviation, np.int16(MOST_SKETCHED)), np.int16(-MOST_SKETCHED))
    for t in range(tokens):
        for j in range(0, t + 1, 4):
            p = q = r = s = np.int32(0)
            for c in range(SKETCH):
                p = np.int32(p + np.int32(sketch[t, c] * sketch[j, c]))
                q = np.int32(q + np.int32(sketch[t, c] * sketch[j + 1, c]))
                r = np.int32(r + np.int32(sketch[t, c] * sketch[j + 2, c]))
                s = np.int32(s + np.int32(sketch[t, c] * sketch[j + 3, c]))
            gram[t, j], gram[t, j + 1], gram[t, j + 2], gram[t, j + 3] = p, q, r, s
        for j in range(t):
            gram[j, t] = gram[t, j]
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

    `base` holds decoded levels. `decoded` is written only in rows whose multiplier is not 1.
    """
    tokens, width = levels.shape
    deviations = np.empty((tokens, width), np.int16)
    for t in range(tokens):
        u, v, multiplier = weights[0, t], weights[1, t], multipliers[t]
        offset, inverse = DEAD_ZONE * multiplier >> 8, np.uint16(-(-65536 // multiplier))
        for c in range(0, width, LANES):
            at, left, referred = t * width + c, width - c, cast(16, np.int16)
            if u:
                referred += load(deviations, at - distances[0, t] * width, left) * u
            if v:
                referred += load(deviations, at - distances[1, t] * width, left) * v
            referred >>= 5
            prior = (load(channels, c, left) * load(base, at, left) + 8 >> 4) + load(
                channels, width + c, left
            )
            code = load(levels, at, left) - prior - referred
            if multiplier > 1:
                unsigned = cast(where(code < 0, code * -1, code) + offset, np.uint16)
                size = cast(cast(unsigned, np.uint32) * inverse >> 16, np.int16)
                code = where(code < 0, size * -1, size)
                store(decoded, at, left, code * multiplier + referred + prior)
            store(deviations, at, left, code * multiplier + referred)
            store(codes, at, left, code)
