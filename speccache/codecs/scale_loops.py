"""From `compact`'s levels to values, compiled for each dtype that is used.

A level times a step is exact in float32, so no machine can round it in a way of its own. `steps`
starts with the planes of the rows' steps, and a row of levels is padded to whole vectors.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array
from speccache.codecs.vectors import (
    LANES,
    cast,
    deinterleave,
    get,
    helper,
    interleave,
    load,
    prefetch,
    store,
)
from speccache.codecs.words import by_dtype, narrow

Array = NDArray[Any]


@helper
def _step(steps: Array, tokens: int, t: int) -> Any:
    return np.uint32((steps[t] | steps[tokens + t] << 8) << 16).view(np.float32)


@by_dtype(
    lambda word: [
        array("int16", 2),
        array("uint8"),
        INTEGER,
        array(word, 2, writable=True, layout="A"),
    ]
)
def scale_levels(levels: Array, steps: Array, first: int, out: Array) -> None:
    """Fill `out`, each of whose rows is contiguous, with the rows from `first` on."""
    tokens, width, like = len(levels), out.shape[1], load(out, 0, 0)
    stride = out.strides[0] // out.itemsize
    for t in range(first, first + len(out)):
        step, start = _step(steps, tokens, t), (t - first) * stride
        for c in range(0, width, LANES):
            prefetch(levels, (t + 1) * levels.shape[1] + c)
            prefetch(out, start + stride + c)
            values = cast(deinterleave(get(levels, t, c)), np.float32) * step
            store(out, start + c, width - c, interleave(narrow(values, like)))
