"""From `compact`'s levels to values, compiled for each dtype that is used.

A level times a step is exact in float32, so no machine can round it in a way of its own. `steps`
starts with the planes of the rows' steps, and a row of levels is padded to whole vectors.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array
from speccache.codecs.vectors import LANES, cast, from_bits, get, helper, load, store, total, where
from speccache.codecs.words import by_dtype, narrow, widen

Array = NDArray[Any]

_GIVEN = (array("int16", 2), array("uint8"))


@helper
def _step(steps: Array, tokens: int, t: int) -> Any:
    return np.uint32((steps[t] | steps[tokens + t] << 8) << 16).view(np.float32)


@by_dtype(lambda word: [*_GIVEN, INTEGER, array(word, 2, writable=True, layout="A")])
def scale_levels(levels: Array, steps: Array, first: int, out: Array) -> None:
    """Fill `out`, each of whose rows is contiguous, with the rows from `first` on."""
    tokens, width, like = len(levels), out.shape[1], load(out, 0, 0)
    for t in range(first, first + len(out)):
        step, start = _step(steps, tokens, t), (t - first) * (out.strides[0] // out.itemsize)
        for c in range(0, width, LANES):
            values = cast(get(levels, t, c), np.float32) * step
            store(out, start + c, width - c, narrow(values, like))


@helper
def _replace_row(levels: Array, t: int, step: Any, kept: Array, keeps: bool, words: Array) -> float:
    """Return the row's relative error. In units of its step, no square that counts underflows."""
    width, unit = words.shape[1], np.float32(1) / step if step else np.float32(0)
    norm, error = cast(0, np.float32), cast(0, np.float32)
    for c in range(0, width, LANES):
        at, left = t * width + c, width - c
        given = load(words, at, left)
        decoded = narrow(cast(get(levels, t, c), np.float32) * step, given)
        if keeps:
            decoded = where(from_bits(kept[c // LANES]), given, decoded)
        store(words, at, left, decoded)
        value = widen(given)
        size, miss = value * unit, (widen(decoded) - value) * unit
        norm, error = norm + size * size, error + miss * miss
    missed = np.float64(total(error))
    return float(np.sqrt(missed / total(norm)) if missed else 0)


@by_dtype(
    lambda word: [
        *_GIVEN,
        array("int64"),
        array(word, 2, writable=True),
        array("float64", writable=True),
    ]
)
def replace_values(levels: Array, steps: Array, exact: Array, words: Array, errors: Array) -> None:
    """Overwrite the given values with the decoded ones, except at the `exact` positions."""
    tokens, width = words.shape
    kept, listed = np.zeros(width // LANES + 1, np.int64), 0
    for t in range(tokens):
        step, before = _step(steps, tokens, t), listed
        while listed < len(exact) and exact[listed] < (t + 1) * width:
            c = exact[listed] - t * width
            kept[c // LANES] |= 1 << c % LANES
            listed += 1
        if listed == before:
            errors[t] = _replace_row(levels, t, step, kept, False, words)
        else:
            errors[t] = _replace_row(levels, t, step, kept, True, words)
            kept[:] = 0
