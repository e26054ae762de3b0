"""`int8`'s first encoder, which rounds a few values otherwise. No new cache gets it.

It finishes and repairs the caches that it began, so that they have the bytes of an unbroken run.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.compact_v1 import ScaledRows, reciprocal, to_bfloat16
from speccache.codecs.sections import plain
from speccache.format.codec import INT8_GROUP
from speccache.format.fields import Field

# A value this many spreads from its channel's mean is stored exactly, and spares its group.
_MOST_SPREADS = 6
# So is one that would be off by more than these shares of itself and of its row's norm.
_MOST_OF_VALUE, _MOST_OF_ROW = 0.02, 0.007
# Statistics leave out rows this many times more peaked than most, such as attention sinks.
_MOST_PEAKEDNESS = 3
# Multiples of a row's scale. They keep every product far from float32's ends.
_TINY, _HUGE = 2.0**-16, 2.0**24


def encode(field: Field, values: NDArray[Any]) -> bytes:
    rows = ScaledRows.measure(field, values, _HUGE)
    (tokens, width), groups = values.shape, -(-values.shape[1] // INT8_GROUP)
    scale_bits, scales = to_bfloat16(rows.scales[:, None])
    scaled = rows.values * reciprocal(scales)
    # Rows of zeros say nothing of the others.
    counted = scales[:, 0] > 0 if scales.any() else np.ones(tokens, np.bool_)
    most = _MOST_PEAKEDNESS * np.median(rows.peakedness[counted])
    usual = scaled[counted & (rows.peakedness <= most)]
    means = usual.mean(0)
    mean_bits, means = to_bfloat16(np.where(np.abs(means) > _TINY, means, 0))
    usual -= means
    spreads = np.sqrt(np.square(usual, out=usual).mean(0))
    # A few rows say little of a channel, so all channels lend it some of their spread.
    spread_bits, spreads = to_bfloat16(spreads + max(np.median(spreads), 0.25) / len(usual))

    padded = np.zeros((tokens, groups, INT8_GROUP), np.float32)
    deviations = padded.reshape(tokens, -1)[:, :width]
    np.multiply(scaled - means, 1 / spreads, out=deviations)
    deviations[scales[:, 0] == 0] = 0
    np.logical_or(rows.exact, np.abs(deviations) > _MOST_SPREADS, out=rows.exact)
    deviations[rows.exact] = 0
    peaks = np.maximum(np.abs(padded).max(2), _TINY)
    step_bits, steps = to_bfloat16(peaks * scales / 127)
    padded *= (scales * reciprocal(steps))[:, :, None]
    codes = np.rint(deviations)

    # Only a channel with a wide spread can be that far off.
    allowed = _MOST_OF_ROW * width**0.5
    wide = np.flatnonzero(spreads * peaks.max() / 254 > allowed)
    errors = np.abs(codes[:, wide] - deviations[:, wide]) * spreads[wide]
    errors *= peaks[:, wide // INT8_GROUP] / 127
    rows.exact[:, wide] |= errors > _MOST_OF_VALUE * np.abs(scaled[:, wide]) + allowed
    by_row = np.hstack([scale_bits, step_bits])
    return plain(mean_bits, spread_bits, by_row, codes.astype(np.int8)) + rows.exact_list()
