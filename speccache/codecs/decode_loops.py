"""Loops that decode lists, and `compact`'s first version. Callers check every shape and index.

`out` takes the rows from `first` on, as 16-bit words, and each of its rows is contiguous.
"""

from typing import Any

import numpy as np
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
    tokens, width = levels.shape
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
