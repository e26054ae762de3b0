"""What the lossy codecs share: a scale for each row, and the values that are stored exactly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import encode_loops
from speccache.codecs.scattered import pack_list
from speccache.format.fields import Field
from speccache.format.values import to_float32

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
        encode_loops.measure_rows(values, sizes)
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


def row_errors(field: Field, given: NDArray[Any], decoded: NDArray[Any]) -> NDArray[np.float64]:
    errors = np.empty(len(given))
    encode_loops.relative_errors(to_float32(field, given), to_float32(field, decoded), errors)
    return errors
