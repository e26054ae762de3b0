"""From `compact`'s levels to values, compiled for each size of value that is used.

A level times a step is exact in float32, so no machine can round it in a way of its own. `steps`
starts with the planes of the rows' steps.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, kernel
from speccache.codecs.vectors import LANES, cast, helper, load, store, total, view, where

Array = NDArray[Any]

DTYPES = {"bfloat16": 0, "float16": 1, "float32": 2}
#: The loops see values as these integers.
WORDS = {"bfloat16": "uint16", "float16": "uint16", "float32": "uint32"}


@helper
def _step(steps: Array, tokens: int, t: int) -> Any:
    return np.uint32((steps[t] | steps[tokens + t] << 8) << 16).view(np.float32)


@helper
def _narrow(values: Any, dtype: int) -> Any:
    """Return the bits of the nearest value of the dtype, ties to even."""
    bits = view(values, np.uint32)
    if dtype == 0:
        bits = bits + 0x7FFF + (bits >> 16 & 1) >> 16
    elif dtype == 1:
        size = bits & 0x7FFFFFFF
        normal = size - 0x37FFF001 + (size >> 13 & 1) >> 13
        # Beside 0.5, a float32 has the spacing of float16's subnormals.
        small = view(view(size, np.float32) + 0.5, np.uint32) - 0x3F000000
        half = where(size < 0x38800000, small, where(normal < 0x7C00, normal, 0x7C00))
        bits = half | bits >> 16 & 0x8000
    return bits


@helper
def _widen(bits: Any, dtype: int) -> Any:
    if dtype == 0:
        bits = bits << 16
    elif dtype == 1:
        size = bits & 0x7FFF
        small = view(cast(view(size, np.int32), np.float32) * 2.0**-24, np.uint32)
        bits = where(size < 0x400, small, (size << 13) + 0x38000000) | (bits & 0x8000) << 16
    return view(bits, np.float32)


def _scale(levels: Array, steps: Array, dtype: int, first: int, out: Array) -> None:
    """Fill `out`, each of whose rows is contiguous, with the rows from `first` on."""
    tokens, width = levels.shape
    for t in range(first, first + len(out)):
        step, start = _step(steps, tokens, t), (t - first) * (out.strides[0] // out.itemsize)
        for c in range(0, width, LANES):
            values = cast(load(levels, t * width + c, width - c), np.float32) * step
            store(out, start + c, width - c, _narrow(values, dtype))


def _replace(
    levels: Array, steps: Array, dtype: int, exact: Array, words: Array, errors: Array
) -> None:
    """Overwrite the given values, but for those at the `exact` positions, with the decoded ones.

    Give each row's relative error. In units of its step, no square that counts underflows.
    """
    tokens, width = levels.shape
    listed = 0
    for t in range(tokens):
        step = _step(steps, tokens, t)
        unit = np.float32(1) / step if step else np.float32(0)
        norm, error = cast(0, np.float32), cast(0, np.float32)
        for c in range(0, width, LANES):
            at, left = t * width + c, width - c
            given = cast(load(words, at, left), np.uint32)
            decoded = _narrow(cast(load(levels, at, left), np.float32) * step, dtype)
            while listed < len(exact) and exact[listed] < at + min(left, LANES):
                lane = load(_LANE_NUMBERS, 0, LANES) - (exact[listed] - at)
                decoded, listed = where(lane < 1, given, decoded), listed + 1
            store(words, at, left, decoded)
            value = _widen(given, dtype)
            size, miss = value * unit, (_widen(decoded, dtype) - value) * unit
            norm, error = norm + size * size, error + miss * miss
        missed = np.float64(total(error))
        errors[t] = np.sqrt(missed / total(norm)) if missed else 0.0


_LANE_NUMBERS = np.arange(LANES, dtype=np.uint32)
_GIVEN = (array("int16", 2), array("uint8"), INTEGER)
scale_levels = {
    dtype: kernel(*_GIVEN, INTEGER, array(word, 2, writable=True, layout="A"))(_scale)
    for dtype, word in WORDS.items()
}
replace_values = {
    dtype: kernel(
        *_GIVEN, array("int64"), array(word, 2, writable=True), array("float64", writable=True)
    )(_replace)
    for dtype, word in WORDS.items()
}
