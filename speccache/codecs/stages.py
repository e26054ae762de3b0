"""What passes between the stages of an encoder.

A lossy codec first quantises, and then packs the integers into a block. On the host, one call
does both. For states on an accelerator, `quantising.py` runs the first stage there.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from speccache.format.hashing import Bytes


class ParsedChunk(Protocol):
    """A block, taken apart and checked."""

    def write(self, first: int, out: NDArray[Any]) -> None:
        """Fill `out`, whose rows are contiguous, with the rows from `first` on."""


class EncodedBlock(NamedTuple):
    data: Bytes
    #: Each row's relative error, under a lossy codec.
    errors: NDArray[np.float64] | None = None
    #: What the codec needs of this column to encode the next one, as `base`.
    base: Any = None


class Quantised(NamedTuple):
    """One chunk's place in the host's copy of what a device made of a whole forward."""

    arrays: Mapping[str, NDArray[Any]]
    #: Its number among the forward's chunks, and its rows among theirs.
    number: int
    rows: slice
    #: If `arrays` could not hold the chunk, the bytes of its states, as [columns, tokens, bytes].
    states: NDArray[Any] | None = None
