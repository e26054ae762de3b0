"""Turning a sample's blocks into arrays. No byte is handed on before its checksum has passed."""

import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.errors import DamagedFileError
from speccache.format.codec import CODECS
from speccache.format.description import Block, SampleRecord
from speccache.format.fields import Column, count_parts
from speccache.format.limits import MAX_BATCH_TOKENS, MAX_SAMPLE_TOKENS
from speccache.reading import coded
from speccache.reading.expansion import require_bounded
from speccache.storage import File

_per_thread = threading.local()


def check_record(file: File, record: SampleRecord, columns: Collection[Column]) -> None:
    """Refuse a record that does not fit the columns, before anything is allocated for it."""
    parts = count_parts(columns)
    if (
        record.codec not in CODECS
        or record.length > MAX_SAMPLE_TOKENS
        or max(record.chunks) > MAX_BATCH_TOKENS
        or len(record.blocks) != len(record.chunks)
        or any(len(blocks) != parts for blocks in record.blocks)
    ):
        raise DamagedFileError(file.name, "the sample's record does not fit the cache's fields")
    require_bounded(file, record.length, columns)
    if record.codec != "raw":
        coded.check_record(file, record, columns)
        return
    stored = 0
    for tokens, blocks in zip(record.chunks, record.blocks, strict=True):
        for column in columns:
            size = blocks[column.part][1]
            if size != (4 * (tokens + 1) if column.ragged else tokens * column.token_bytes):
                raise DamagedFileError(file.name, f"a block of {column.name} has the wrong size")
            stored += tokens * 4 if column.ragged else size
    file.require_range(0, stored)


def blocks_of(
    record: SampleRecord, columns: Collection[Column], start: int, stop: int
) -> Iterator[Block]:
    """Yield the blocks that hold these columns' tokens from `start` to `stop`."""
    columns = coded.with_bases(record.codec, columns)
    for first, tokens, blocks in record.spans():
        if max(start, first) < min(stop, first + tokens):
            for column in columns:
                yield from blocks[column.part : column.part + 1 + column.ragged]


def read_columns(
    file: File, record: SampleRecord, columns: Sequence[Column], out: NDArray[Any], start: int = 0
) -> None:
    """Fill `out`, [tokens, columns, ...], from token `start` on. Its dtype may be wider."""
    stop = start + len(out)
    in_place = out.dtype == columns[0].carrier and out[:, 0].flags.c_contiguous
    for first, tokens, blocks in record.spans():
        low, high = max(start, first), min(stop, first + tokens)
        if low >= high:
            continue
        target = out[low - start : high - start].swapaxes(0, 1)
        if in_place and high - low == tokens:
            _read_chunk(file, columns, first, blocks, target)
        else:
            layers = _scratch(columns, tokens)
            _read_chunk(file, columns, first, blocks, layers)
            target[...] = layers[:, low - first : high - first]


def scan_columns(
    file: File, record: SampleRecord, columns: Sequence[Column]
) -> Iterator[NDArray[Any]]:
    """Yield each chunk as [columns, tokens, ...]. This thread's next read overwrites it."""
    for first, tokens, blocks in record.spans():
        layers = _scratch(columns, tokens)
        _read_chunk(file, columns, first, blocks, layers)
        yield layers


def view_columns(
    file: File, record: SampleRecord, columns: Sequence[Column], mapped: NDArray[np.uint8]
) -> NDArray[Any] | None:
    """Return the columns as one [tokens, columns, ...] view of a map of the whole file.

    Return None if the bytes do not lie so that one view can show them.
    """
    field = columns[0].field
    starts = [record.blocks[0][column.part][0] for column in columns]
    steps = set(np.diff(starts).tolist())
    if record.codec != "raw" or field.ragged or len(steps) > 1 or min(steps, default=1) <= 0:
        return None
    for column, start in zip(columns, starts, strict=True):
        for first, _, blocks in record.spans():
            offset, size, _ = block = blocks[column.part]
            if offset != start + first * column.token_bytes:
                return None
            file.require_range(offset, size)
            coded.verify(file, column, first, block, mapped[offset : offset + size].data)
    token_strides = np.empty(field.shape, field.carrier).strides
    return np.ndarray(
        (record.length, len(columns), *field.shape),
        field.carrier,
        buffer=mapped.data,
        offset=starts[0],
        strides=(columns[0].token_bytes, max(steps, default=0), *token_strides),
    )


def _scratch(columns: Sequence[Column], tokens: int) -> NDArray[Any]:
    """Return this thread's buffer for one chunk, which stays in the processor's cache."""
    like = columns[0]
    size = len(columns) * tokens * like.token_bytes
    if len(getattr(_per_thread, "buffer", ())) < size:
        buffer = np.empty(size + 64, np.uint8)
        _per_thread.buffer = buffer[-buffer.ctypes.data % 64 :]
    return np.ndarray((len(columns), tokens, *like.field.shape), like.carrier, _per_thread.buffer)


def _read_chunk(
    file: File, columns: Sequence[Column], first: int, blocks: Sequence[Block], layers: NDArray[Any]
) -> None:
    if columns[0].ragged:
        _read_ragged(file, columns[0], first, blocks, layers[0])
        return
    start, size, _ = blocks[columns[0].part]
    # Every call hands the GIL over, so neighbours are read in one.
    together = layers.flags.c_contiguous
    for slot in range(1, len(columns)):
        together = together and blocks[columns[slot].part][0] == start + slot * size
    if together:
        file.read_into(layers.data.cast("B"), start)
    for slot, column in enumerate(columns):
        block, data = blocks[column.part], layers[slot].data.cast("B")
        if not together:
            file.read_into(data, block[0])
        coded.verify(file, column, first, block, data)


def _read_ragged(
    file: File, column: Column, first: int, blocks: Sequence[Block], rows: NDArray[Any]
) -> None:
    parts = []
    for block in blocks[column.part : column.part + 2]:
        parts.append(file.read(block[0], block[1]))
        coded.verify(file, column, first, block, parts[-1])
    counts = np.diff(np.frombuffer(parts[0], np.int32).astype(np.int64))
    filled = np.arange(column.field.width) < counts[:, None]
    if (filled.sum(1) != counts).any() or counts.sum() * rows.itemsize != len(parts[1]):
        raise DamagedFileError(
            file.name, f"the list offsets of {column.name} do not fit its values"
        )
    rows[...] = -np.inf if column.field.kind == "float" else 0
    rows[filled] = np.frombuffer(parts[1], rows.dtype)
