"""The first version of `compact`'s blocks, which no new cache gets.

Its encoder finishes and repairs the caches that it began. They then have the bytes of an unbroken
run, and the release that began them still reads them.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import compact_v1_loops as loops
from speccache.codecs.compact_v1_loops import REFERENCES
from speccache.codecs.scattered import Scattered, pack_list
from speccache.codecs.sections import BlockError, BlockReader, byte_planes, pack
from speccache.format.fields import Field
from speccache.format.values import to_float32

_MOST_LEVEL = 8191
# Over fewer rows, the channels' means, or their own gains, cost more than they save.
_LEAST_ROWS_FOR_MEANS, _LEAST_ROWS_FOR_GAINS = 8, 24
# A Huffman code of its own pays for this many values.
_LEAST_GROUP = 12_000
# A few huge values would set a row's scale and drown the rest, so it stops at this many times
# the row's typical size.
_MOST_OVER_TYPICAL = 4
# Within these scales no product is subnormal, which some machines would flush to zero.
_LEAST_SCALE, _MOST_SCALE = 2.0**-60, 2.0**60
# Rounding could take a larger float16 to infinity.
_MOST_FLOAT16 = 2.0**15


@dataclass(frozen=True)
class ScaledRows:
    """A chunk on its way into a lossy block."""

    stored: NDArray[Any]
    #: As float32, with 0 in place of what is exact.
    values: NDArray[np.float32]
    #: Each row's root mean square, but for its outliers. It is 0 where nothing is left to code.
    scales: NDArray[np.float32]
    #: How far each row's outliers raise its root mean square.
    peakedness: NDArray[np.float64]
    exact: NDArray[np.bool_]

    @staticmethod
    def measure(field: Field, stored: NDArray[Any], most: float) -> "ScaledRows":
        """Mark as exact what is over `most` times its row's scale, or cannot be rounded safely."""
        values = to_float32(field, stored)
        sizes = np.empty((3, len(values)))
        loops.measure_rows(values, sizes)
        scales = np.minimum(sizes[1], _MOST_OVER_TYPICAL * sizes[2])
        scales[(scales < _LEAST_SCALE) | (scales > _MOST_SCALE)] = 0
        limits = np.minimum(most * scales, _MOST_FLOAT16 if field.dtype == "float16" else np.inf)
        high, low = values.max(1).astype(np.float64), values.min(1).astype(np.float64)
        peaks = np.maximum(high, -low)
        exact = np.zeros(values.shape, np.bool_)
        over = np.flatnonzero(peaks > limits)
        exact[over] = np.abs(values[over]) > limits[over, None]
        # No cache may hold a row of one value, so a flat row keeps its two extremes.
        flat = np.flatnonzero(high - low < peaks / 2)
        exact[flat, values[flat].argmax(1)] = exact[flat, values[flat].argmin(1)] = True
        if len(over) or len(flat):
            values[exact] = 0
        peakedness = sizes[0] / np.maximum(sizes[2], _LEAST_SCALE)
        return ScaledRows(stored, values, scales.astype(np.float32), peakedness, exact)

    def exact_list(self) -> bytes:
        return pack_list(self.stored, self.exact)


def to_bfloat16(values: NDArray[Any]) -> tuple[NDArray[np.uint16], NDArray[np.float32]]:
    """Round away from zero, and return the bits and their values."""
    bits = (values.astype(np.float32).view(np.uint32) + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)
    return (bits >> 16).astype(np.uint16), bits.view(np.float32)


def reciprocal(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """With 0 for 0."""
    inverse: NDArray[np.float32] = np.divide(1, values, out=np.zeros_like(values), where=values > 0)
    return inverse


def encode(
    field: Field, values: NDArray[Any], error: float, base: NDArray[np.int16] | None
) -> bytes:
    """`base` has the levels of the same tokens in the column before."""
    # Rounding errs by the step over the root of 12.
    step = error * math.sqrt(12)
    rows = ScaledRows.measure(field, values, _MOST_LEVEL * step)
    step_bits, steps = to_bfloat16(rows.scales * step)
    levels = np.rint(rows.values * reciprocal(steps)[:, None]).astype(np.int16)
    base = np.zeros_like(levels) if base is None else base

    tokens = len(levels)
    residuals = np.empty((2 + tokens, levels.shape[1]), np.int16)
    gains, means = residuals[:2] = _fit_channels(levels, base)
    deviations = levels - means - ((base * gains + 8) >> 4)
    distances = np.zeros((REFERENCES, tokens), np.uint8)
    weights = np.zeros((REFERENCES, tokens), np.int8)
    loops.refer_to_rows(deviations, distances, weights, residuals[2:])

    codes = residuals.astype(np.int8)
    too_large = codes != residuals
    codes[too_large] = 0
    classes = _classify(codes)
    return (
        pack(
            [
                np.concatenate(
                    [*byte_planes(step_bits), classes, *distances, *weights.view(np.uint8)]
                )
            ]
        )
        + pack(_group(codes, classes))
        + pack_list(residuals, too_large)
        + rows.exact_list()
    )


def _fit_channels(levels: NDArray[np.int16], base: NDArray[np.int16]) -> NDArray[np.int16]:
    """Return each channel's gain on the base, in sixteenths, and its mean after that."""
    tokens = len(levels)
    sums = np.zeros((4, levels.shape[1]))
    loops.sum_channels(levels, base, sums)
    y, x = sums[:2] / tokens if tokens >= _LEAST_ROWS_FOR_MEANS else np.zeros_like(sums[:2])
    covariance, variance = sums[2] / tokens - x * y, sums[3] / tokens - x * x + 1
    slopes = np.full_like(x, np.median(covariance / variance))
    if tokens >= _LEAST_ROWS_FOR_GAINS:
        trust = tokens / (tokens + _LEAST_ROWS_FOR_GAINS)
        slopes += trust * (covariance / variance - slopes)
    gains = np.rint(16 * slopes).clip(-127, 127)
    means = np.rint(y - gains * x / 16).clip(-_MOST_LEVEL, _MOST_LEVEL)
    return np.stack([gains, means]).astype(np.int16)


def _classify(codes: NDArray[np.int8]) -> NDArray[np.uint8]:
    """Number the rows by the size of their codes, in half octaves. A row of zeros gets 0."""
    sizes = np.abs(codes).view(np.uint8).sum(1, dtype=np.uint32)
    exponents = np.frexp(np.square(4 * sizes / codes.shape[1]) + 1)[1]
    return np.where(sizes > 0, exponents, 0).astype(np.uint8)


def _group(codes: NDArray[np.int8], classes: NDArray[np.uint8]) -> list[NDArray[np.int8]]:
    counts = np.bincount(classes)
    ordered = codes[classes.argsort(kind="stable")[counts[0] :]]
    cuts = [0]
    for end in counts[1:].cumsum().tolist():
        if min(end - cuts[-1], len(ordered) - end) * codes.shape[1] >= _LEAST_GROUP:
            cuts.append(end)
    return np.split(ordered, cuts[1:])


def read_levels(
    block: BlockReader, width: int, base: NDArray[np.int16], levels: NDArray[np.int16]
) -> NDArray[np.uint8]:
    """Fill `levels`, and return bytes that start with the planes of the steps."""
    tokens = len(levels)
    side = block.section(1, (3 + 2 * REFERENCES) * tokens + 2)[0]
    offsets = np.empty(tokens + 2, np.int64)
    coded = loops.place_rows(side, offsets)
    if coded < 0:
        raise BlockError("refers to a row before its chunk")
    codes = block.section(coded, width).view(np.int8)
    extras = Scattered.parse(block, np.int16, (tokens + 2) * width)
    loops.predict_levels(side, offsets, codes, *extras, base, levels)
    steps: NDArray[np.uint8] = side
    return steps
