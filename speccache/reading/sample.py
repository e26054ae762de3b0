"""Reads one sample's blocks as numpy arrays. Each block's checksum is verified before its use."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import exact
from speccache.codecs.sections import BlockError
from speccache.errors import DamagedFileError
from speccache.format.description import Block, SampleRecord
from speccache.format.fields import Column
from speccache.format.hashing import Bytes, block_checksum
from speccache.reading import wide_rows
from speccache.reading.selection import Output, all_columns
from speccache.reading.work_stealing import Share
from speccache.storage import File, LocalFile

if TYPE_CHECKING:
    from speccache.codecs.device import CodeRows
    from speccache.codecs.stages import ParsedChunk

    #: Under `compact`, a chunk's latest column by its name. The next may be predicted from it.
    Known = dict[str, ParsedChunk]

#: A long sample is split into at most this many jobs for the reading threads.
_MAX_JOBS = 16
#: Blocks are verified after about this many bytes, while those are in the processor's cache.
_READ_BYTES = 2 << 20
_ALIGNMENT = 64
_per_thread = threading.local()

#: A column, and the array of [tokens, ...] that it is read into.
Target = tuple[Column, NDArray[Any]]


class SampleReader:
    """Made by `ShardReader.sample`. Arrays have the storage dtype, so bfloat16 is uint16."""

    def __init__(self, file: File, record: SampleRecord, columns: Mapping[str, Column]) -> None:
        self.file = file
        self.record = record
        self._columns = columns
        self._codec = record.codec
        #: By each chunk's first token, for a caller that takes one column after another.
        self._latest: dict[int, Known] = {}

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
        arrays, copied = {}, {}
        for name, output in outputs.items():
            field, columns = output.field, output.columns
            values = None if mapped is None else self._view(output, mapped)
            if values is not None:
                values = values[start:stop]
            else:
                values = np.empty((stop - start, len(columns), *field.shape), field.storage_dtype)
                copied[name] = output
            arrays[name] = values if field.layers else values[:, 0]
        self._read_tokens(_targets(copied, arrays), start, start, stop)
        return arrays

    def fill(
        self, outputs: Mapping[str, Output], targets: Mapping[str, NDArray[Any]], share: Share
    ) -> None:
        """Fill the targets with the sample's first tokens. Idle threads take runs of chunks."""
        length = len(targets["input_ids"])
        self.prefetch((column for one in outputs.values() for column in one.columns), 0, length)
        if length <= self.record.chunks[0]:
            self._fill_tokens(outputs, targets, 0, length)
            return
        starts = [first for first, _, _ in self.record.spans() if first < length]
        bounds = [*starts[:: math.ceil(len(starts) / _MAX_JOBS)], length]
        fill_tokens = partial(self._fill_tokens, outputs, targets)
        share([partial(fill_tokens, *run) for run in itertools.pairwise(bounds)])

    def fill_codes(self, outputs: Mapping[str, Output], targets: Mapping[str, "CodeRows"]) -> None:
        """Like `fill`, but the `int8` codes are only verified, and a device decodes them."""
        from speccache.codecs import int8

        self.prefetch(all_columns(outputs), 0, max(map(len, targets.values())))
        for name, out in targets.items():
            for first, tokens, blocks in self.record.spans():
                if (count := min(tokens, len(out) - first)) > 0:
                    for slot, column in enumerate(outputs[name].columns):
                        chunk = self._parse(column, first, tokens, blocks, {})
                        assert isinstance(chunk, int8.Int8Chunk)
                        out.codes.put(slot, out.start + first, count, chunk)

    def ids_and_mask(self) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        ids, mask = self._columns["input_ids"], self._columns["loss_mask"]
        self.prefetch([ids, mask])
        return self.column(ids), self.column(mask).astype(np.bool_)

    def column(self, column: Column) -> NDArray[Any]:
        """Return a whole column. Call `prefetch` first, or each block at a URL takes a request."""
        length = self.record.length
        out = np.empty((length, *column.field.shape), column.storage_dtype)
        self._read_tokens([(column, out)], 0, 0, length, self._latest)
        return out

    def prefetch(self, columns: Iterable[Column], start: int = 0, stop: float = math.inf) -> Self:
        """Ask the storage at once for all blocks of these columns and tokens."""
        self.file = self.file.expect(self._blocks_of(columns, start, stop))
        return self

    def read_into(self, columns: Sequence[Column], out: NDArray[Any], start: int = 0) -> None:
        """Fill `out`, [tokens, columns, ...], from token `start` on. Its dtype may be wider."""
        targets = [(column, out[:, slot]) for slot, column in enumerate(columns)]
        self._read_tokens(targets, start, start, start + len(out))

    def raw_chunks(self, columns: Sequence[Column]) -> Iterator[NDArray[Any]]:
        """Yield each chunk as [columns, tokens, ...]. This thread's next read overwrites it."""
        like = columns[0]
        for first, tokens, blocks in self.record.spans():
            size = len(columns) * tokens * like.token_bytes
            shape = (len(columns), tokens, *like.field.shape)
            layers = np.ndarray(shape, like.storage_dtype, _scratch(size))
            targets = [(column, layers[slot]) for slot, column in enumerate(columns)]
            self._read_raw_chunk(targets, first, tokens, blocks, 0)
            yield layers

    def _fill_tokens(
        self,
        outputs: Mapping[str, Output],
        targets: Mapping[str, NDArray[Any]],
        start: int,
        stop: int,
    ) -> None:
        """Fill whole chunks, or the beginning of the last one."""
        file = self.file
        if self._codec != "raw" or not isinstance(file, LocalFile):
            self._read_tokens(_targets(outputs, targets), 0, start, stop)
            return
        wide, narrow = {}, {}
        for name, output in outputs.items():
            if wide_rows.is_wide(name, output.columns[0].token_bytes):
                wide[name] = self._place(output, start, stop)
            else:
                narrow[name] = output
        self._read_tokens(_targets(narrow, targets), 0, start, stop)
        for name, placements in wide.items():
            if not wide_rows.read(file, placements, targets[name]):
                self._read_tokens(_targets({name: outputs[name]}, targets), 0, start, stop)

    def _place(self, output: Output, start: int, stop: int) -> list[wide_rows.Placement]:
        placements = []
        for first, tokens, blocks in self.record.spans():
            if start <= first < stop:
                for slot, column in enumerate(output.columns):
                    offset, _, checksum = blocks[column.part]
                    placements.append((offset, tokens, int(checksum, 16), first, slot))
        return placements

    def _read_tokens(
        self,
        targets: Sequence[Target],
        origin: int,
        start: int,
        stop: int,
        latest: dict[int, "Known"] | None = None,
    ) -> None:
        """Read the tokens from `start` to `stop` into targets whose first row is token `origin`."""
        # In the shard's order, in which reads merge and each base is decoded only once.
        targets = sorted(targets, key=lambda target: target[0].part)
        for first, tokens, blocks in self.record.spans():
            low, high = max(start, first), min(stop, first + tokens)
            if low >= high:
                continue
            parts = [(column, rows[low - origin : high - origin]) for column, rows in targets]
            if self._codec == "raw":
                self._read_raw_chunk(parts, first, tokens, blocks, low - first)
            else:
                known = {} if latest is None else latest.setdefault(first, {})
                self._decode_chunk(parts, first, tokens, blocks, low - first, known)

    def _blocks_of(self, columns: Iterable[Column], start: int, stop: float) -> Iterator[Block]:
        needed = {link.name: link for column in columns for link in self._with_bases(column)}
        for first, tokens, blocks in self.record.spans():
            if max(start, first) < min(stop, first + tokens):
                for column in needed.values():
                    yield from _parts(column, blocks)

    def _with_bases(self, column: Column) -> Iterator[Column]:
        """Yield a column, and then the columns without which it cannot be decoded."""
        yield column
        if self._codec == "compact" and column.base:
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
        self, targets: Sequence[Target], first: int, tokens: int, blocks: Sequence[Block], skip: int
    ) -> None:
        """Fill the targets with a chunk's rows from `skip` on, in place wherever they allow it."""
        run, size = [], 0
        for column, rows in targets:
            if column.ragged:
                rows[...] = self._read_ragged(column, first, blocks)[skip : skip + len(rows)]
                continue
            run.append((column, rows))
            if (size := size + blocks[column.part][1]) >= _READ_BYTES:
                self._read_raw_blocks(run, first, tokens, blocks, skip)
                run, size = [], 0
        if run:
            self._read_raw_blocks(run, first, tokens, blocks, skip)

    def _read_raw_blocks(
        self, targets: Sequence[Target], first: int, tokens: int, blocks: Sequence[Block], skip: int
    ) -> None:
        ranges, copies, used = [], [], 0
        for column, rows in targets:
            offset, size, _ = blocks[column.part]
            whole = rows
            if len(rows) < tokens or rows.dtype != column.storage_dtype or not rows.flags.carray:
                shape = (tokens, *rows.shape[1:])
                whole = np.ndarray(shape, column.storage_dtype, _scratch(used + size), used)
                copies.append((rows, whole[skip : skip + len(rows)]))
                used += size + -size % _ALIGNMENT
            ranges.append((offset, whole.data.cast("B")))
        self.file.read_ranges(ranges)
        for (column, _), (_, data) in zip(targets, ranges, strict=True):
            self._verify(column, first, blocks[column.part], data)
        for rows, values in copies:
            rows[...] = values

    def _read_ragged(self, column: Column, first: int, blocks: Sequence[Block]) -> NDArray[Any]:
        offsets, values = (self._load(column, first, block) for block in _parts(column, blocks))
        counts = np.diff(np.frombuffer(offsets, np.int32).astype(np.int64))
        filled, dtype = np.arange(column.field.width) < counts[:, None], column.storage_dtype
        if (filled.sum(1) != counts).any() or counts.sum() * dtype.itemsize != len(values):
            cause = f"the list offsets of {column.name} do not fit its values"
            raise DamagedFileError(self.file.name, cause)
        rows = np.full(filled.shape, -np.inf if column.field.kind == "float" else 0, dtype)
        rows[filled] = np.frombuffer(values, dtype)
        return rows

    def _decode_chunk(
        self,
        targets: Sequence[Target],
        first: int,
        tokens: int,
        blocks: Sequence[Block],
        skip: int,
        known: "Known",
    ) -> None:
        """Fill the targets with a coded chunk's rows from `skip` on."""
        for column, out in targets:
            if column.hidden:
                # The decoders check no bounds.
                assert out.dtype == column.storage_dtype and out.strides[-1] == out.itemsize
                assert len(out) == 1 or out.strides[0] >= column.token_bytes
                self._parse(column, first, tokens, blocks, known).write(skip, out)
                continue
            parts = [self._load(column, first, block) for block in _parts(column, blocks)]
            try:
                out[...] = exact.decode(column, tokens, parts)[skip : skip + len(out)]
            except BlockError as error:
                raise self._undecodable(column, first, error) from None

    def _parse(
        self, column: Column, first: int, tokens: int, blocks: Sequence[Block], known: "Known"
    ) -> "ParsedChunk":
        """Return a hidden column's coded chunk, after those from which it is predicted."""
        if (chunk := known.get(column.name)) is not None:
            return chunk
        codec, base = self._codec, None
        if codec == "compact" and column.base:
            base = self._parse(column.base, first, tokens, blocks, known)
        data = self._load(column, first, blocks[column.part])
        try:
            chunk = _hidden_parser()(codec, column.field, tokens, data, base)
        except BlockError as error:
            raise self._undecodable(column, first, error) from None
        if codec == "compact":
            known.clear()
            known[column.name] = chunk
        return chunk

    def _load(self, column: Column, first: int, block: Block) -> bytes:
        data = self.file.read(block[0], block[1])
        self._verify(column, first, block, data)
        return data

    def _verify(self, column: Column, first: int, block: Block, data: Bytes) -> None:
        if block_checksum(data) != block[2]:
            cause = f"{column.name} fails its checksum in the chunk that starts at token {first}"
            raise DamagedFileError(self.file.name, cause)

    def _undecodable(self, column: Column, first: int, error: BlockError) -> DamagedFileError:
        cause = f"{column.name} {error}, in the chunk that starts at token {first}"
        return DamagedFileError(self.file.name, cause)


@cache
def _hidden_parser() -> Callable[..., "ParsedChunk"]:
    # This loads numba, which a raw cache does not need.
    from speccache.codecs.hidden import parse

    return parse


def _parts(column: Column, blocks: Sequence[Block]) -> Sequence[Block]:
    """Return a column's blocks in one chunk: two if it is ragged, and else one."""
    return blocks[column.part : column.part + 1 + column.ragged]


def _targets(outputs: Mapping[str, Output], arrays: Mapping[str, NDArray[Any]]) -> list[Target]:
    return [
        (column, arrays[name][:, slot] if output.field.layers else arrays[name])
        for name, output in outputs.items()
        for slot, column in enumerate(output.columns)
    ]


def _scratch(size: int) -> NDArray[np.uint8]:
    """Return this thread's buffer of at least this size, which stays in the processor's cache."""
    buffer: NDArray[np.uint8] | None = getattr(_per_thread, "buffer", None)
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size + _ALIGNMENT, np.uint8)
        buffer = _per_thread.buffer = buffer[-buffer.ctypes.data % _ALIGNMENT :]
    return buffer
