"""Lists of values at scattered positions of a matrix."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import decode_loops
from speccache.codecs.sections import BlockError, BlockReader, plain

_NO_POSITIONS = np.empty(0, np.int64)


class Scattered(NamedTuple):
    #: In ascending order.
    positions: NDArray[np.int64]
    values: NDArray[Any]

    @staticmethod
    def parse(block: BlockReader, dtype: type[np.generic], limit: int) -> "Scattered":
        count = block.count()
        if not count:
            return Scattered(_NO_POSITIONS, np.empty(0, dtype))
        positions = np.ndarray(count, np.uint32, block.take(4 * count)).astype(np.int64)
        if not decode_loops.rise_below(positions, limit):
            raise BlockError("lists values out of order, or outside their chunk")
        return Scattered(positions, block.array(dtype, count).copy())

    def put(self, first: int, words: NDArray[np.uint16]) -> None:
        """Set the values in `words`, which holds the matrix's rows from `first` on."""
        if len(self.positions):
            decode_loops.put_words(self.positions, self.values.view(np.uint16), first, words)


def pack_list(matrix: NDArray[Any], chosen: NDArray[np.bool_]) -> bytes:
    positions = np.flatnonzero(chosen)
    return plain(np.append(len(positions), positions).astype(np.uint32), matrix.flat[positions])
