"""Reused memory for blocks.

Blocks are freed together once they are written, and malloc then returns their pages to the system.
Faulting new pages in would add a quarter to the time that `lossless` takes.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from speccache.format.hashing import Bytes

_LEAST_BYTES = 1 << 17
# Of each size. Only the pages that blocks have filled are resident.
_MOST_SPARE_BYTES = 128 << 20

_spare: defaultdict[int, deque[NDArray[np.uint8]]] = defaultdict(deque)


def take(size: int) -> NDArray[np.uint8]:
    """Return uninitialised bytes, which are reused once nothing refers to them."""
    if size < _LEAST_BYTES:
        return np.empty(size, np.uint8)
    capacity = 1 << (size - 1).bit_length()
    try:
        memory = _spare[capacity].pop()
    except IndexError:
        memory = np.empty(capacity, np.uint8)
    # Through a memoryview, so that every slice of the result keeps the result itself alive.
    lent = np.frombuffer(memory.data, np.uint8, size)
    weakref.finalize(lent, _give_back, memory)
    return lent


def join(pieces: Sequence[Bytes]) -> Bytes:
    if (size := sum(map(len, pieces))) < _LEAST_BYTES:
        return b"".join(pieces)
    return fill(take(size), pieces).data


def fill(out: NDArray[np.uint8], pieces: Sequence[Bytes]) -> NDArray[np.uint8]:
    """Unlike `bytes.join`, this releases the GIL."""
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces], out=out)


def _give_back(memory: NDArray[np.uint8]) -> None:
    spare = _spare[len(memory)]
    if (len(spare) + 1) * len(memory) <= _MOST_SPARE_BYTES:
        spare.append(memory)
