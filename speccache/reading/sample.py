"""Reads one sample's blocks as numpy arrays. Each block's checksum is verified before its use."""

import itertools
import math
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import exact
from speccache.codecs.sections import BlockError
from speccache.errors import DamagedFileError
from speccache.format.description import Block, SampleRecord
from speccache.format.fields import Column
from speccache.format.hashing import Bytes, block_checksum
from speccache.reading.selection import Output, all_columns
from speccache.reading.work_stealing import Share
from speccache.storage import File

if TYPE_CHECKING:
    from speccache.codecs.device import CodeRows
    from speccache.codecs.hidden import ParsedChunk

#: A long sample is split into at most this many jobs for the reading threads.
_MAX_JOBS = 16
_per_thread = threading.local()


class SampleReader:
    """Made by `ShardReader.sample`. Arrays have the storage dtype, so bfloat16 is uint16."""

    def __init__(self, file: File, record: SampleRecord, columns: Mapping[str, Column]) -> None:
        self.file = file
        self.record = record
        self._columns = columns
        #: Under `compact`, each chunk's latest column, from which the next may be predicted.
        self._latest: dict[int, dict[str, ParsedChunk]] = {}

    def read(
        self,
        outputs: Mapping[str, Output],
        tokens: slice = slice(None),
        mapped: NDArray[np.uint8] | None = None,
    ) -> dict[str, NDArray[Any]]:
        """Return an array for each output: a view of `mapped`, the whole file, where possible."""
        start, stop, _ = tokens.indices(self.record.length)
        stop = max(start, stop)
        self.prefetch(all_columns(outputs), start, stop)
        arrays = {}
        for name, output in outputs.items():
            field, columns = output.field, output.columns
            values = None if mapped is None else self._view(output, mapped)
            if values is not None:
                values = values[start:stop]
            else:
                values = np.empty((stop - start, len(columns), *field.shape), field.storage_dtype)
                if columns:
                    self.read_into(columns, values, start)
            arrays[name] = values if field.layers else values[:, 0]
        return arrays

    def fill(
        self, outputs: Mapping[str, Output], targets: Mapping[str, NDArray[Any]], share: Share
    ) -> None:
        """Fill the targets with the sample's first tokens. Idle threads take runs of chunks."""
        length = len(targets["input_ids"])
        self.prefetch(all_columns(outputs), 0, length)

        def fill_rows(start: int, stop: int) -> None:
            for name, output in outputs.items():
                rows = targets[name][start:stop]
                rows = rows if output.field.layers else rows[:, None]
                self.read_into(output.columns, rows, start)

        if length <= self.record.chunks[0]:
            fill_rows(0, length)
            return
        starts = [first for first, _, _ in self.record.spans() if first < length]
        bounds = [*starts[:: math.ceil(len(starts) / _MAX_JOBS)], length]
        share([partial(fill_rows, *run) for run in itertools.pairwise(bounds)])

    def fill_codes(self, outputs: Mapping[str, Output], targets: Mapping[str, "CodeRows"]) -> None:
        """Like `fill`, but the `int8` codes are only verified, and a device decodes them."""
        from speccache.codecs import int8

        self.prefetch(all_columns(outputs), 0, max(map(len, targets.values())))
        for name, out in targets.items():
            for first, tokens, blocks in self.record.spans():
                if (count := min(tokens, len(out) - first)) > 0:
                    for slot, chunk in self._parse(outputs[name].columns, first, tokens, blocks):
                        assert isinstance(chunk, int8.Int8Chunk)
                        out.codes.put(slot, out.start + first, count, chunk)

    def ids_and_mask(self) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        ids, mask = self._columns["input_ids"], self._columns["loss_mask"]
        self.prefetch([ids, mask])
        return self.column(ids), self.column(mask).astype(np.bool_)

    def column(self, column: Column) -> NDArray[Any]:
        """Return a whole column. Call `prefetch` first, or each block at a URL takes a request."""
        out = np.empty((self.record.length, 1, *column.field.shape), column.storage_dtype)
        self.read_into([column], out)
        return out[:, 0]

    def prefetch(self, columns: Collection[Column], start: int = 0, stop: float = math.inf) -> Self:
        """Ask the storage at once for all blocks of these columns and tokens."""
        self.file = self.file.expect(self._blocks_of(columns, start, stop))
        return self

    def read_into(self, columns: Sequence[Column], out: NDArray[Any], start: int = 0) -> None:
        """Fill `out`, [tokens, columns, ...], from token `start` on. Its dtype may be wider."""
        stop, is_raw = start + len(out), self.record.codec == "raw"
        in_place = out.dtype == columns[0].storage_dtype and out[:, 0].flags.c_contiguous
        for first, tokens, blocks in self.record.spans():
            low, high = max(start, first), min(stop, first + tokens)
            if low >= high:
                continue
            target = out[low - start : high - start].swapaxes(0, 1)
            if not is_raw:
                self._decode_chunk(columns, first, tokens, blocks, low - first, target)
            elif in_place and high - low == tokens:
                self._read_raw_chunk(columns, first, blocks, target)
            else:
                layers = _scratch(columns, tokens)
                self._read_raw_chunk(columns, first, blocks, layers)
                target[...] = layers[:, low - first : high - first]

    def raw_chunks(self, columns: Sequence[Column]) -> Iterator[NDArray[Any]]:
        """Yield each chunk as [columns, tokens, ...]. This thread's next read overwrites it."""
        for first, tokens, blocks in self.record.spans():
            layers = _scratch(columns, tokens)
            self._read_raw_chunk(columns, first, blocks, layers)
            yield layers

    def _blocks_of(self, columns: Collection[Column], start: int, stop: float) -> Iterator[Block]:
        needed = {link.name: link for column in columns for link in self._with_bases(column)}
        for first, tokens, blocks in self.record.spans():
            if max(start, first) < min(stop, first + tokens):
                for column in needed.values():
                    yield from blocks[column.part : column.part + 1 + column.ragged]

    def _with_bases(self, column: Column) -> Iterator[Column]:
        """Yield a column, and then the columns without which it cannot be decoded."""
        yield column
        if self.record.codec == "compact" and column.base:
            yield from self._with_bases(column.base)

    def _view(self, output: Output, mapped: NDArray[np.uint8]) -> NDArray[Any] | None:
        """Return a [tokens, columns, ...] view of the file, if its blocks are evenly spaced."""
        record, field, columns = self.record, output.field, output.columns
        # A column that serves two keys is copied for one, so that the two share no memory.
        if (
            record.codec != "raw"
            or field.ragged
            or any(c.field.name != field.name for c in columns)
        ):
            return None
        starts = [record.blocks[0][column.part][0] for column in columns]
        steps = set(np.diff(starts).tolist())
        if len(steps) > 1 or min(steps, default=1) <= 0:
            return None
        for column, start in zip(columns, starts, strict=True):
            for first, _, blocks in record.spans():
                offset, size, _ = block = blocks[column.part]
                if offset != start + first * column.token_bytes:
                    return None
                self.file.require_range(offset, size)
                self._verify(column, first, block, mapped[offset : offset + size].data)
        token_strides = np.empty(field.shape, field.storage_dtype).strides
        return np.ndarray(
            (record.length, len(columns), *field.shape),
            field.storage_dtype,
            buffer=mapped.data,
            offset=starts[0],
            strides=(columns[0].token_bytes, max(steps, default=0), *token_strides),
        )

    def _read_raw_chunk(
        self, columns: Sequence[Column], first: int, blocks: Sequence[Block], layers: NDArray[Any]
    ) -> None:
        if columns[0].ragged:
            self._read_ragged(columns[0], first, blocks, layers[0])
            return
        start, size, _ = blocks[columns[0].part]
        # Every system call releases the GIL, so adjacent blocks are read in one.
        together = layers.flags.c_contiguous
        for slot in range(1, len(columns)):
            together = together and blocks[columns[slot].part][0] == start + slot * size
        if together:
            self.file.read_into(layers.data.cast("B"), start)
        for slot, column in enumerate(columns):
            block, data = blocks[column.part], layers[slot].data.cast("B")
            if not together:
                self.file.read_into(data, block[0])
            self._verify(column, first, block, data)

    def _read_ragged(
        self, column: Column, first: int, blocks: Sequence[Block], rows: NDArray[Any]
    ) -> None:
        offsets, values = self._load(column, first, blocks)
        counts = np.diff(np.frombuffer(offsets, np.int32).astype(np.int64))
        filled = np.arange(column.field.width) < counts[:, None]
        if (filled.sum(1) != counts).any() or counts.sum() * rows.itemsize != len(values):
            cause = f"the list offsets of {column.name} do not fit its values"
            raise DamagedFileError(self.file.name, cause)
        rows[...] = -np.inf if column.field.kind == "float" else 0
        rows[filled] = np.frombuffer(values, rows.dtype)

    def _decode_chunk(
        self,
        columns: Sequence[Column],
        first: int,
        tokens: int,
        blocks: Sequence[Block],
        skip: int,
        layers: NDArray[Any],
    ) -> None:
        """Fill `layers`, [columns, tokens, ...], with a coded chunk's rows from `skip` on."""
        count = layers.shape[1]
        if columns[0].hidden:
            assert (
                layers.dtype == columns[0].storage_dtype and layers.strides[-1] == layers.itemsize
            )
            assert count == 1 or layers.strides[1] >= columns[0].token_bytes
            for slot, chunk in self._parse(columns, first, tokens, blocks):
                chunk.write(skip, layers[slot])
            return
        for slot, column in enumerate(columns):
            try:
                rows = exact.decode(column, tokens, self._load(column, first, blocks))
            except BlockError as error:
                raise self._undecodable(column, first, error) from None
            layers[slot] = rows[skip : skip + count]

    def _parse(
        self, columns: Sequence[Column], first: int, tokens: int, blocks: Sequence[Block]
    ) -> Iterator[tuple[int, "ParsedChunk"]]:
        """Yield one coded chunk of each hidden column, with the column's index in `columns`."""
        from speccache.codecs import hidden

        codec = self.record.codec
        known = self._latest.pop(first, {})
        for slot, column in sorted(enumerate(columns), key=lambda item: item[1].part):
            missing = []
            for link in self._with_bases(column):
                if link.name in known:
                    break
                missing.append(link)
            for link in reversed(missing):
                (data,) = self._load(link, first, blocks)
                base = known.get(link.base.name) if link.base else None
                try:
                    known = {link.name: hidden.parse(codec, link.field, tokens, data, base)}
                except BlockError as error:
                    raise self._undecodable(link, first, error) from None
            yield slot, known[column.name]
        if codec == "compact":
            self._latest[first] = known

    def _load(self, column: Column, first: int, blocks: Sequence[Block]) -> list[bytes]:
        """Return a column's verified blocks in one chunk: two if it is ragged, and else one."""
        parts = []
        for block in blocks[column.part : column.part + 1 + column.ragged]:
            parts.append(self.file.read(block[0], block[1]))
            self._verify(column, first, block, parts[-1])
        return parts

    def _verify(self, column: Column, first: int, block: Block, data: Bytes) -> None:
        if block_checksum(data) != block[2]:
            cause = f"{column.name} fails its checksum in the chunk that starts at token {first}"
            raise DamagedFileError(self.file.name, cause)

    def _undecodable(self, column: Column, first: int, error: BlockError) -> DamagedFileError:
        cause = f"{column.name} {error}, in the chunk that starts at token {first}"
        return DamagedFileError(self.file.name, cause)


def _scratch(columns: Sequence[Column], tokens: int) -> NDArray[Any]:
    """Return this thread's buffer for one chunk, which stays in the processor's cache."""
    like = columns[0]
    size = len(columns) * tokens * like.token_bytes
    if len(getattr(_per_thread, "buffer", ())) < size:
        buffer = np.empty(size + 64, np.uint8)
        _per_thread.buffer = buffer[-buffer.ctypes.data % 64 :]
    return np.ndarray(
        (len(columns), tokens, *like.field.shape), like.storage_dtype, _per_thread.buffer
    )
