"""`compact`'s predictions on the host: from levels to codes.

`compact_quantising.py` is the same in torch, and gives the same numbers. So every sum here is of
integers, and every float operation is a single one of IEEE 754. Rows of levels and of codes are
padded with zeros to `symbol_loops.pitch`, and the planes of a block's rows start with those of the
gains and the means.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, kernel
from speccache.codecs.vectors import (
    LANES,
    add_products,
    cast,
    get,
    helper,
    maximum,
    minimum,
    put,
    total,
    view,
    where,
)

Array = NDArray[Any]

# A channel's mean has no more levels than this.
MOST_MEAN = 8191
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
)
def fit_channels(
    sums: Array, base_sums: Array, tokens: int, width: int, coarse: int, multipliers: Array
) -> tuple[int, Array, Array]:
    """Code each channel's gain on the base, in sixteenths, and its mean after that.

    Return the gain that is common to all channels, a matrix of codes whose first two rows are
    filled, and the gains and means that those stand for. The gains' multiplier is chosen here.
    """
    n = float(tokens)
    codes = np.empty((tokens + 2, sums.shape[1]), np.int16)
    channels = np.empty((2, sums.shape[1]), np.int16)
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
        codes[1, c] = np.int32(np.rint(max(min(mean, MOST_MEAN), -MOST_MEAN) / mean_step))
    for c in range(width, codes.shape[1]):
        codes[0, c] = codes[1, c] = 0
    for c in range(0, codes.shape[1], LANES):
        put(channels, 0, c, get(codes, 0, c) * multipliers[0] + int(common))
        put(channels, 1, c, get(codes, 1, c) * multipliers[1])
    return int(common), codes, channels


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
    array("uint8", 2, writable=True),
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
            distances[1, t + 2], weights[1, t + 2] = t - j, _weight(left / apart)
            share -= left / apart * overlap
        distances[0, t + 2], weights[0, t + 2] = t - first, _weight(share)


@kernel(
    array("int16", 2),
    array("int16", 2),
    array("int16", 2),
    array("uint8"),
    array("int64", 2),
    array("uint8", 2),
    array("int16", 2, writable=True),
    array("int16", 2, writable=True),
)
def code_rows(
    levels: Array,
    base: Array,
    channels: Array,
    multipliers: Array,
    slots: Array,
    weights: Array,
    codes: Array,
    decoded: Array,
) -> None:
    """Code what the decoder's own prediction leaves, and give the levels that it will get.

    `base` holds decoded levels, and `slots` is from `symbol_loops.assign_slots`. `decoded` may
    be empty if every multiplier is 1.
    """
    tokens, width = levels.shape
    deviations = np.empty((1 + tokens, width), np.int16)
    for c in range(0, width, LANES):
        put(deviations, 0, c, cast(0, np.int16))
    for t in range(tokens):
        one, two, own, multiplier = slots[t, 0], slots[t, 1], slots[t, 2], multipliers[t + 2]
        u, v = np.int8(weights[0, t + 2]), np.int8(weights[1, t + 2])
        if multiplier == 1:
            for c in range(0, width, LANES):
                referred = get(deviations, one, c) * u + get(deviations, two, c) * v + 16 >> 5
                deviation = get(levels, t, c) - _prior(channels, base, t, c)
                put(codes, t + 2, c, deviation - referred)
                put(deviations, own, c, deviation)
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
            put(codes, t + 2, c, code)
            put(deviations, own, c, code * multiplier + referred)
            put(decoded, t, c, code * multiplier + referred + prior)
