"""What every codec's blocks are made of: arrays, and sections that may be packed."""

import math
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from speccache.format.hashing import Bytes, as_bytes

_COUNT = struct.Struct("<I")
# In the noise of activations, matches are chance. Huffman codes alone are smaller and faster.
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, search_log=1, window_log=17
)
# Packing must save this many bytes, and one part in this many, to be worth unpacking.
_LEAST_SAVING = 32


class BlockError(Exception):
    """The block is corrupt. The message is written to follow the column's name."""


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_HUFFMAN_ONLY)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def plain(*arrays: NDArray[Any]) -> bytes:
    return b"".join(map(as_bytes, arrays))


def pack(groups: Sequence[NDArray[Any]]) -> bytes:
    """Return a section of these arrays, end to end. Each gets a Huffman code of its own."""
    size = sum(group.nbytes for group in groups)
    stream = _contexts.compressor.compressobj(size)
    pieces: list[bytes] = []
    for number, group in enumerate(groups):
        if number:
            pieces.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        pieces.append(stream.compress(as_bytes(group)))
    data = b"".join([*pieces, stream.flush()])
    return b"".join(with_size([data if is_worth_packing(size, len(data)) else plain(*groups)]))


def is_worth_packing(size: int, packed: int) -> bool:
    return size - packed >= max(_LEAST_SAVING, size // _LEAST_SAVING)


def with_size(pieces: Sequence[Bytes]) -> list[Bytes]:
    """Make a section of a frame's pieces, or of the plain bytes."""
    return [_COUNT.pack(sum(map(len, pieces))), *pieces]


def byte_planes(values: NDArray[Any]) -> list[NDArray[np.uint8]]:
    """Return every value's lowest byte, then every value's next, and so on."""
    return list(np.frombuffer(as_bytes(values), np.uint8).reshape(-1, values.itemsize).T)


class BlockReader:
    """Takes a block apart from its start. The caller knows every size, so no byte is trusted."""

    def __init__(self, block: Bytes) -> None:
        self._data = memoryview(block).toreadonly()
        self._position = 0

    def array(self, dtype: type[np.generic], *shape: int) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self.take(math.prod(shape) * np.dtype(dtype).itemsize))

    def section(self, rows: int, width: int) -> NDArray[np.uint8]:
        size = rows * width
        data: Bytes = self.take(self.count())
        if len(data) != size:
            try:
                # The frame's own size is what the library would allocate.
                if not size or zstandard.frame_content_size(data) != size:
                    raise BlockError("has a section of the wrong size")
                data = _contexts.decompressor.decompress(data, allow_extra_data=False)
            except zstandard.ZstdError as error:
                raise BlockError(f"has a section that does not unpack ({error})") from None
        return np.ndarray((rows, width), np.uint8, data)

    def planes(self, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        return self.section(dtype.itemsize, count).T.copy().reshape(-1).view(dtype)

    def finish(self) -> None:
        rest = self._data[self._position :]
        if rest and np.frombuffer(rest, np.uint8).any():
            raise BlockError("has bytes left over")

    def skip(self, mark: bytes) -> bool:
        """Step over these bytes, if they come next."""
        found = self._data[self._position : self._position + len(mark)] == mark
        self._position += found * len(mark)
        return found

    def count(self) -> int:
        count: int = _COUNT.unpack(self.take(_COUNT.size))[0]
        return count

    def take(self, size: int) -> memoryview:
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise BlockError("has a block that ends too soon")
        return self._data[start : self._position]
