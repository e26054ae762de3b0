"""The inner loops of `lossless`. Values come as 16-bit words, two of them for a float32."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, kernel

Array = NDArray[Any]

# Over fewer rows, the channels' offsets cost more than they save.
_LEAST_ROWS = 8


@kernel(
    array("uint16", 2),
    array("uint8", writable=True),
    array("uint8", 2, writable=True),
    array("uint8", 3, writable=True),
)
def split_planes(words: Array, offsets: Array, high: Array, lower: Array) -> None:
    """There are at most 256 rows, so a channel's sum fits in 16 bits."""
    tokens, width = high.shape
    by_channel, by_row = np.zeros(width, np.uint16), np.empty(tokens, np.int64)
    total = np.int64(0)
    for t in range(tokens):
        if len(lower) == 1:
            for c in range(width):
                word = words[t, c]
                high[t, c], lower[0, t, c] = word >> 7, word << 1 | word >> 15
        else:
            for c in range(width):
                word, rest = words[t, 2 * c + 1], words[t, 2 * c]
                high[t, c], lower[0, t, c] = word >> 7, word << 1 | word >> 15
                lower[1, t, c], lower[2, t, c] = rest >> 8, rest
        in_row = np.uint32(0)
        for c in range(width):
            by_channel[c] += high[t, c]
            in_row = np.uint32(in_row + high[t, c])
        by_row[t], total = in_row, total + np.int64(in_row)
    mean = total / high.size
    for c in range(width):
        offsets[c] = (
            np.int32(np.rint(by_channel[c] / tokens - mean)) if tokens >= _LEAST_ROWS else 0
        )
    for t in range(tokens):
        # Centred on the commonest fraction, the rows' offsets agree most often.
        offset = np.uint8(np.int32(np.rint(by_row[t] / width + (np.rint(mean) - mean))))
        offsets[width + t] = offset
        for c in range(width):
            high[t, c] -= offsets[c] + offset


@kernel(
    array("uint8"),
    array("uint8", 2),
    array("uint8", 3),
    INTEGER,
    array("uint16", 2, writable=True, layout="A"),
)
def join_planes(offsets: Array, high: Array, lower: Array, first: int, out: Array) -> None:
    width = high.shape[1]
    for t in range(first, first + len(out)):
        # This copies nothing, but tells the compiler that the row is contiguous.
        words, offset = np.ascontiguousarray(out[t - first]), offsets[width + t]
        if len(lower) == 1:
            for c in range(width):
                top, low = np.uint8(high[t, c] + offsets[c] + offset), lower[0, t, c]
                words[c] = (low & 1) << 15 | top << 7 | low >> 1
        else:
            for c in range(width):
                top, low = np.uint8(high[t, c] + offsets[c] + offset), lower[0, t, c]
                words[2 * c] = lower[1, t, c] << 8 | lower[2, t, c]
                words[2 * c + 1] = (low & 1) << 15 | top << 7 | low >> 1
