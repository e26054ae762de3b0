"""The inner loops of `compact`'s first version. Their callers check every shape and index."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.compiling import array, inline, kernel

Array = NDArray[Any]

REFERENCES = 3
# Like rows are sought by this many channels, so the search costs the same at any width.
_SKETCH = 256
# That many products of values up to this size fit in 32 bits.
_CLIP = 255
# A reference takes about 14 bits. Taking away this share of a row's energy saves them at width 1.
_WORTH = 20.0
# Times a row's typical size.
_OUTLIER = 256


@kernel(array("float32", 2), array("float64", 2, writable=True), any_order=True)
def measure_rows(values: Array, out: Array) -> None:
    """Give each row's root mean square, the same without outliers, and a typical size."""
    width = values.shape[1]
    bits = values.view(np.uint32)
    for t in range(len(values)):
        # A float's high bits are its logarithm. Zeros aside, this is the geometric mean of the
        # values above their geometric mean, none counting for more than 16 times that.
        level, most = np.int32(1), np.int32(0x7FFF)
        for _ in range(2):
            total, count = np.int32(0), np.int32(0)
            for c in range(width):
                size = np.int32(bits[t, c] >> 16 & 0x7FFF)
                total = np.int32(total + (min(size, most) if size >= level else np.int32(0)))
                count = np.int32(count + (size >= level))
            level = np.int32(total // max(count, np.int32(1)))
            most = np.int32(level + 4 * 128)
        typical = np.float64(np.uint32(level << 16).view(np.float32))
        squares = usual = 0.0
        for c in range(width):
            square = np.float64(values[t, c]) * np.float64(values[t, c])
            squares += square
            usual += square if square <= (_OUTLIER * typical) ** 2 else 0.0
        out[0, t], out[1, t], out[2, t] = np.sqrt(squares / width), np.sqrt(usual / width), typical


@kernel(array("int16", 2), array("int16", 2), array("float64", 2, writable=True))
def sum_channels(levels: Array, base: Array, out: Array) -> None:
    """Add each channel's sums of y, x, xy and xx, with x the base. They are exact."""
    for t in range(len(levels)):
        for c in range(levels.shape[1]):
            out[0, c] += levels[t, c]
            out[1, c] += base[t, c]
        for c in range(levels.shape[1]):
            out[2, c] += np.int32(levels[t, c] * base[t, c])
            out[3, c] += np.int32(base[t, c] * base[t, c])


@inline
def _dot(rows: Array, one: int, other: int, width: int) -> float:
    total = np.int32(0)
    for c in range(width):
        total = np.int32(total + rows[one, c] * rows[other, c])
    return float(total)


@kernel(
    array("int16", 2),
    array("uint8", 2, writable=True),
    array("int8", 2, writable=True),
    array("int16", 2, writable=True),
)
def refer_to_rows(rows: Array, distances: Array, weights: Array, residuals: Array) -> None:
    """Predict each row from the earlier rows that explain most of it. The outputs start at 0."""
    tokens, width = rows.shape
    sketch, fitted = min(width, _SKETCH), min(width, 128 * _SKETCH)
    clipped = np.empty((tokens, width), np.int16)
    gram, left = np.empty((tokens, tokens), np.float32), np.empty(tokens, np.float32)
    inverse, energies = np.empty(tokens, np.float32), np.empty(tokens)
    chosen, fit = np.empty(REFERENCES, np.int64), np.empty(REFERENCES)
    among, towards = np.empty((REFERENCES, REFERENCES)), np.empty(REFERENCES)
    for t in range(tokens):
        for c in range(width):
            clipped[t, c] = max(min(rows[t, c], _CLIP), -_CLIP)
        for j in range(t + 1):
            left[j] = gram[t, j] = gram[j, t] = _dot(clipped, t, j, sketch)
        inverse[t] = 1 / (gram[t, t] + 1)
        energies[t] = _dot(clipped, t, t, fitted) + 1
        energy, count = gram[t, t], 0
        while count < REFERENCES:
            best, gain = -1, np.float32(min(energy * _WORTH / width, energy / 2))
            for j in range(t):
                if left[j] * left[j] * inverse[j] > gain:
                    best, gain = j, left[j] * left[j] * inverse[j]
            if best < 0 or energy < sketch / 16:
                break
            share = left[best] * inverse[best]
            for j in range(t):
                left[j] -= share * gram[best, j]
            chosen[count], fit[count] = best, 0
            towards[count] = _dot(clipped, t, best, fitted)
            among[count, count] = energies[best]
            for k in range(count):
                among[k, count] = among[count, k] = _dot(clipped, chosen[k], best, fitted)
            energy, count = energy - gain, count + 1
        # Least squares by coordinates, in the weights' own units at the end.
        for sweep in range(8):
            for k in range(count):
                rest = towards[k]
                for other in range(count):
                    rest -= among[k, other] * fit[other]
                fit[k] = max(min(fit[k] + rest / among[k, k], 2.0), -2.0)
                if sweep == 7:
                    fit[k] = np.rint(32 * fit[k]) / 32
                    distances[k, t], weights[k, t] = t - chosen[k], int(32 * fit[k])
        one, two, three = t - distances[0, t], t - distances[1, t], t - distances[2, t]
        u, v, w = weights[0, t], weights[1, t], weights[2, t]
        for c in range(width):
            total = np.int16(u * rows[one, c] + v * rows[two, c] + w * rows[three, c] + 16)
            residuals[t, c] = rows[t, c] - (total >> 5)


@kernel(array("uint8"), array("int64", writable=True))
def place_rows(side: Array, places: Array) -> int:
    """Find each row's place among `compact`'s codes, below 0 for a row of zeros, and count those.

    Return -1 if a row refers to one before the first.
    """
    tokens = len(places) - 2
    for k in range(3):
        for t in range(tokens):
            if side[(3 + k) * tokens + 2 + t] > t:
                return -1
    starts = np.zeros(257, np.int64)
    for r in range(len(places)):
        starts[side[2 * tokens + r] + 1] += 1
    coded = len(places) - starts[1]
    starts[0] = -starts[1]
    for kind in range(256):
        starts[kind + 1] += starts[kind]
    for r in range(len(places)):
        places[r] = starts[side[2 * tokens + r]]
        starts[side[2 * tokens + r]] += 1
    return int(coded)


@kernel(
    array("uint8"),
    array("int64"),
    array("int8", 2),
    array("int64"),
    array("int16"),
    array("int16", 2),
    array("int16", 2, writable=True),
)
def predict_levels(
    side: Array,
    places: Array,
    codes: Array,
    positions: Array,
    extras: Array,
    base: Array,
    levels: Array,
) -> None:
    """The rows of `base` and `levels` may be longer than those of `codes`."""
    tokens, width = len(levels), codes.shape[1]
    # The gains, the means, each token's deviations, and zeros for a reference to no row.
    rows = np.empty((tokens + 3, width), np.int16)
    zeros, extra = tokens + 2, 0
    # A loop that reads and writes one array is not vectorised, hence these copies.
    row, gains, means = (
        np.empty(width, np.int16),
        np.empty(width, np.int16),
        np.empty(width, np.int16),
    )
    for c in range(width):
        rows[zeros, c] = 0
    for r in range(tokens + 2):
        t, place = max(r - 2, 0), places[r]
        at = 3 * tokens + 2 + t
        one = r - side[at] if side[at] else zeros
        two = r - side[at + tokens] if side[at + tokens] else zeros
        three = r - side[at + 2 * tokens] if side[at + 2 * tokens] else zeros
        at += 3 * tokens
        u, v, w = np.int8(side[at]), np.int8(side[at + tokens]), np.int8(side[at + 2 * tokens])
        for c in range(width):
            row[c] = np.int16(u * rows[one, c] + v * rows[two, c] + w * rows[three, c] + 16) >> 5
        if place >= 0:
            for c in range(width):
                row[c] += codes[place, c]
        while extra < len(positions) and positions[extra] < (r + 1) * width:
            row[positions[extra] - r * width] += extras[extra]
            extra += 1
        for c in range(width):
            rows[r, c] = row[c]
        if r >= 2:
            for c in range(width):
                levels[t, c] = row[c] + means[c] + (np.int16(gains[c] * base[t, c] + 8) >> 4)
        elif r == 1:
            for c in range(width):
                gains[c], means[c] = rows[0, c], row[c]
