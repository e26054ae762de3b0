"""The loops that decode lists. Their callers check every shape and index.

`out` takes the rows from `first` on, as 16-bit words, and each of its rows is contiguous.
"""

from typing import Any

from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, kernel

Array = NDArray[Any]

_OUT = array("uint16", 2, writable=True, layout="A")


@kernel(array("int64"), INTEGER)
def rise_below(positions: Array, limit: int) -> bool:
    rising = positions[-1] < limit
    for n in range(1, len(positions)):
        rising &= positions[n - 1] < positions[n]
    return bool(rising)


@kernel(array("int64"), array("uint16"), INTEGER, _OUT)
def put_words(positions: Array, words: Array, first: int, out: Array) -> None:
    each = len(words) // len(positions)
    for n in range(each * len(positions)):
        t, c = divmod(positions[n // each] * each + n % each, out.shape[1])
        if first <= t < first + len(out):
            out[t - first, c] = words[n]
