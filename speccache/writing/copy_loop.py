"""Copies 16-bit hidden states and screens them in one pass. Importing this loads numba."""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, kernel

Words = NDArray[np.uint16]


def copy_screened(source: Words, target: Words, infinity: int) -> bool:
    """Copy contiguous rows of three or more values. Return True only if every row is valid."""
    (rows, width), stride = source.shape, source.strides[0] // 2
    flat = as_strided(source, [(rows - 1) * stride + width], [2])
    return _copy(flat, stride, target, infinity)


@kernel(array("uint16"), INTEGER, array("uint16", 2, writable=True), INTEGER)
def _copy(flat: Words, stride: int, target: Words, infinity: int) -> bool:
    is_valid = True
    for row in range(len(target)):
        given, out = flat[row * stride :], target[row]
        most = np.uint16(0)
        for channel in range(len(out)):
            out[channel] = given[channel]
            most = max(most, np.uint16(given[channel] & 0x7FFF))
        # A row that does not start with three values of one magnitude is not dead.
        varies = ((out[0] ^ out[1]) | (out[0] ^ out[2])) & 0x7FFF
        if most >= infinity or not varies:
            is_valid = False
    return is_valid
