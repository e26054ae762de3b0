"""The blocks of all columns but the hidden states, under any codec but `raw`. Nothing is lost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.sections import BlockError, BlockReader, byte_planes, pack
from speccache.format.fields import Column
from speccache.format.hashing import Bytes

_COUNT = np.dtype(np.uint16)


def encode(column: Column, values: NDArray[Any], filled: NDArray[np.bool_] | None) -> list[bytes]:
    """Return a chunk's block for each part. `filled` tells the slots of a top-k column."""
    parts = [values]
    if column.ragged:
        assert filled is not None
        parts = [filled.sum(1).astype(_COUNT), values[filled]]
    return [pack(byte_planes(part)) for part in parts]


def decode(column: Column, tokens: int, blocks: Sequence[Bytes]) -> NDArray[Any]:
    field = column.field
    if not column.ragged:
        return _values(blocks[0], column.storage_dtype, tokens * field.width).reshape(
            -1, *field.shape
        )
    counts = _values(blocks[0], _COUNT, tokens)
    if counts.max() > field.width:
        raise BlockError("has a row with more slots than the field")
    rows = np.full(
        (tokens, field.width), -np.inf if field.kind == "float" else 0, column.storage_dtype
    )
    filled = np.arange(field.width) < counts[:, None]
    rows[filled] = _values(blocks[1], column.storage_dtype, int(counts.sum()))
    return rows


def _values(block: Bytes, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    reader = BlockReader(block)
    values = reader.planes(dtype, count)
    reader.finish()
    return values
