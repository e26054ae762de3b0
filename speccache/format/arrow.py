"""The Arrow schemas of a shard and of the index, and where a chunk lies in Arrow's buffers."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from speccache.format.fields import Column
from speccache.format.limits import MAX_BATCH_TOKENS

#: Keys in the custom metadata of a shard's last record batch.
DESCRIPTION_KEY = b"speccache.description"
DESCRIPTION_CHECKSUM_KEY = b"speccache.checksum"
#: Its value only fills a shard that would be too small for what a sample decodes to.
PADDING_KEY = b"speccache.padding"
#: Arrow pads each buffer to a multiple of this.
ALIGNMENT = 8

#: Of a shard under any codec but `raw`.
CODED_SCHEMA = pa.schema([pa.field("block", pa.large_binary(), nullable=False)])
INDEX_SCHEMA = pa.schema(
    pa.field(name, arrow_type, nullable=False)
    for name, arrow_type in {
        "id": pa.string(),
        "source": pa.string(),
        "length": pa.uint32(),
        "supervised": pa.uint32(),
        "hash": pa.binary(16),
        "shard": pa.uint32(),
        "record_offset": pa.uint64(),
        "record_size": pa.uint32(),
        "record_checksum": pa.binary(8),
    }.items()
)


def value_type(column: Column) -> pa.DataType:
    return pa.from_numpy_dtype(column.field.storage_dtype)


def column_type(column: Column) -> pa.DataType:
    if not column.field.shape:
        return value_type(column)
    item = pa.field("item", value_type(column), nullable=False)
    return pa.list_(item) if column.field.ragged else pa.list_(item, column.field.width)


def shard_schema(columns: Iterable[Column], codec: str = "raw") -> pa.Schema:
    if codec != "raw":
        return CODED_SCHEMA
    return pa.schema(
        pa.field(column.name, column_type(column), nullable=False) for column in columns
    )


def part_buffers(columns: Iterable[Column], batch: pa.RecordBatch) -> list[pa.Buffer]:
    """Return the batch's buffer for each part: values, after the offsets of a ragged column."""
    if len(batch) > MAX_BATCH_TOKENS:
        raise ValueError(f"a record batch has over {MAX_BATCH_TOKENS:,} rows")
    parts = []
    for column, array in zip(columns, batch.columns, strict=True):
        if array.null_count or (column.field.shape and array.values.null_count):
            raise ValueError(f"{column.name} has nulls")
        buffers = array.buffers()
        parts += [buffers[1], buffers[-1]] if column.field.ragged else [buffers[-1]]
    return [pa.py_buffer(b"") if buffer is None else buffer for buffer in parts]


def chunk_spans(
    columns: Iterable[Column], buffers: Sequence[pa.Buffer], first: int, tokens: int
) -> Iterator[tuple[int, int]]:
    """Yield, for each part, the start and size in its buffer of the rows from `first` on."""
    for column in columns:
        if column.field.ragged:
            ends = np.frombuffer(buffers[column.part], np.int32)
            item_bytes = column.field.storage_dtype.itemsize
            yield 4 * first, 4 * (tokens + 1)
            low, high = int(ends[first]), int(ends[first + tokens])
            yield low * item_bytes, (high - low) * item_bytes
        else:
            yield first * column.token_bytes, tokens * column.token_bytes
