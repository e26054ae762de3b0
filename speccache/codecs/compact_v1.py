"""The first version of `compact`'s blocks, which no new cache gets.

Its encoder finishes and repairs the caches that it began. They then have the bytes of an unbroken
run, and the release that began them still reads them.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import decode_loops, encode_loops
from speccache.codecs.encode_loops import REFERENCES
from speccache.codecs.rows import ScaledRows, reciprocal, to_bfloat16
from speccache.codecs.scattered import Scattered, pack_list
from speccache.codecs.sections import BlockError, BlockReader, byte_planes, pack
from speccache.format.fields import Field

_MOST_LEVEL = 8191
# Over fewer rows, the channels' means, or their own gains, cost more than they save.
_LEAST_ROWS_FOR_MEANS, _LEAST_ROWS_FOR_GAINS = 8, 24
# A Huffman code of its own pays for this many values.
_LEAST_GROUP = 12_000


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
    encode_loops.refer_to_rows(deviations, distances, weights, residuals[2:])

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
    encode_loops.sum_channels(levels, base, sums)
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
    block: BlockReader, base: NDArray[np.int16], levels: NDArray[np.int16]
) -> NDArray[np.uint8]:
    """Fill `levels`, and return bytes that start with the planes of the steps."""
    tokens, width = levels.shape
    side = block.section(1, (3 + 2 * REFERENCES) * tokens + 2)[0]
    offsets = np.empty(tokens + 2, np.int64)
    coded = decode_loops.place_rows(side, offsets)
    if coded < 0:
        raise BlockError("refers to a row before its chunk")
    codes = block.section(coded, width).view(np.int8)
    extras = Scattered.parse(block, np.int16, (tokens + 2) * width)
    decode_loops.predict_levels(side, offsets, codes, *extras, base, levels)
    steps: NDArray[np.uint8] = side
    return steps
