"""Measures how far decoded rows are from the given ones, where no encoder has done so."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.compiling import array
from speccache.codecs.vectors import LANES, cast, load, total
from speccache.codecs.words import WORDS, by_dtype, widen
from speccache.format.fields import Field

Array = NDArray[Any]


def row_errors(field: Field, given: Array, decoded: Array) -> NDArray[np.float64]:
    errors, words = np.empty(len(given)), WORDS[field.dtype]
    _measure[field.dtype](given.view(words), decoded.view(words), errors)
    return errors


@by_dtype(lambda word: [array(word, 2), array(word, 2), array("float64", writable=True)])
def _measure(given: Array, decoded: Array, errors: Array) -> None:
    tokens, width = given.shape
    for t in range(tokens):
        norm, error = cast(0, np.float64), cast(0, np.float64)
        for c in range(0, width, LANES):
            values = cast(widen(load(given, t * width + c, width - c)), np.float64)
            misses = cast(widen(load(decoded, t * width + c, width - c)), np.float64) - values
            norm, error = norm + values * values, error + misses * misses
        errors[t] = np.sqrt(total(error) / total(norm)) if total(error) else 0.0
