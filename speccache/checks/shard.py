"""Checks every byte of one shard against its checksums, the Arrow structure and the value rules."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from speccache.errors import DamagedFileError, Problem
from speccache.format import arrow, hashing
from speccache.format.description import SampleRecord
from speccache.format.documents import Manifest, Plan
from speccache.format.fields import Column, columns_of
from speccache.format.values import find_invalid_value
from speccache.reading.arrow_file import MALFORMED, open_arrow, require_plain
from speccache.reading.description import ShardDescription, framing_checksum
from speccache.reading.sample import SampleReader
from speccache.reading.shard import ShardReader
from speccache.storage import File, LocalFile


class ShardChecker:
    def __init__(self, document: Manifest | Plan) -> None:
        self.columns = columns_of(document.fields)
        self._vocab_size = document.target.vocab_size if document.target else None

    def check(
        self, shard: File, description: ShardDescription, first: int | None
    ) -> Iterator[Problem]:
        """Check all but the tail. `first` is the number of the shard's first sample."""
        with shard.on_disk() as file:
            header, records = description.header, description.records
            intact = True
            if any(record.codec != header.codec.name for record in records):
                intact = False
                yield Problem(file.name, "a sample's record names another codec than its header")
            for position, record in enumerate(records):
                number = None if first is None else first + position
                for problem in self.check_sample(file, record, number):
                    intact = intact and problem.in_values
                    yield problem
            if framing_checksum(file, records, header.body_bytes) != header.framing_checksum:
                yield Problem(file.name, "the Arrow framing between the samples fails its checksum")
            elif intact and not self._arrow_agrees(file, description):
                yield Problem(
                    file.name, "its Arrow record batches are not what its description says"
                )

    def check_sample(
        self, file: File, record: SampleRecord, number: int | None
    ) -> Iterator[Problem]:
        def problem(cause: str, *, in_values: bool = False) -> Problem:
            return Problem(file.name, cause, number, record.id, in_values=in_values)

        try:
            sample = ShardReader(file, self.columns).sample(record)
        except DamagedFileError as error:
            yield problem(error.cause)
            return
        topk = [column.part for column in self.columns.values() if column.ragged]
        if any(len({blocks[part][1:] for part in topk}) > 1 for blocks in record.blocks):
            yield problem("its top-k ids fill other slots than its log-probabilities")
        hashes = self._hashes_of_valid_floats(sample)
        sample.prefetch([c for c in self.columns.values() if c.name not in hashes])
        causes: set[str] = set()
        for name, column in self.columns.items():
            if name in hashes:
                continue
            try:
                values = sample.column(column)
            except DamagedFileError as error:
                # Under `compact`, a column's damage also fails the columns that are based on it.
                if error.cause not in causes:
                    causes.add(error.cause)
                    yield problem(error.cause)
                continue
            hashes[name] = hashing.column_hashes(column, values)
            if invalid := find_invalid_value(column, values, self._vocab_size):
                yield problem(f"{invalid.reason} in {invalid.place}", in_values=True)
            if name == "loss_mask" and np.count_nonzero(values) != record.supervised:
                yield problem("its count of supervised tokens is not its mask's")
        if len(hashes) == len(self.columns) and hashing.sample_hash(hashes) != record.hash:
            yield problem("its values do not give its hash")

    def _hashes_of_valid_floats(self, sample: SampleReader) -> dict[str, bytes]:
        """Check floats a chunk at a time, all layers at once, while they are in the CPU's cache.

        Where chunks are the hash's pieces, a block's checksum is its piece's hash. A field that
        looks wrong is left out: its whole columns then tell what and where.
        """
        record = sample.record
        *whole, last = record.chunks
        if (
            record.codec != "raw"
            or last > hashing.PIECE_TOKENS
            or set(whole) - {hashing.PIECE_TOKENS}
        ):
            return {}
        hashes = {}
        for strictest, columns in self._float_fields:
            with contextlib.suppress(DamagedFileError):
                if not any(
                    find_invalid_value(strictest, layers.reshape(-1, *layers.shape[2:]), None)
                    for layers in sample.raw_chunks(columns)
                ):
                    for column in columns:
                        checksums = [blocks[column.part][2] for blocks in record.blocks]
                        hashes[column.name] = bytes.fromhex("".join(checksums))
        return hashes

    @cached_property
    def _float_fields(self) -> list[tuple[Column, list[Column]]]:
        """Pairs each field's columns with a stand-in that has none of layer -1's exemptions."""
        floats = (c for c in self.columns.values() if c.field.kind == "float" and not c.ragged)
        groups = [list(group) for _, group in itertools.groupby(floats, lambda c: c.field.name)]
        return [(replace(columns[0], layer=None), columns) for columns in groups]

    def _arrow_agrees(self, file: LocalFile, description: ShardDescription) -> bool:
        """Whether reading by Arrow alone finds the same bytes as reading by blocks."""
        columns, codec = list(self.columns.values()), description.header.codec.name
        try:
            require_plain(file)
        except DamagedFileError:
            return False
        # Outside the `try`: a failure to map the file is not corruption.
        whole = pa.py_buffer(file.map())
        try:
            reader = open_arrow(whole)
            if reader.schema != arrow.shard_schema(columns, codec):
                return False
            count = partial(_count_raw, columns) if codec == "raw" else _count_coded
            used = count(reader, whole.address, description.records)
            return used == reader.num_record_batches - 1 and len(reader.get_batch(used)) == 0
        except MALFORMED:
            return False


def _count_raw(
    columns: list[Column],
    reader: pa.ipc.RecordBatchFileReader,
    address: int,
    records: list[SampleRecord],
) -> int | None:
    """Count the samples' record batches. Return None if they are not what the records say."""
    used = 0
    for record in records:
        if record.batch != used:
            return None
        first, rows = 0, 0
        for tokens, blocks in zip(record.chunks, record.blocks, strict=True):
            if first == rows:
                batch = reader.get_batch(used)
                buffers = arrow.part_buffers(columns, batch)
                first, rows, used = 0, len(batch), used + 1
            spans = arrow.chunk_spans(columns, buffers, first, tokens)
            for buffer, (start, size), block in zip(buffers, spans, blocks, strict=True):
                if size != block[1] or (size and buffer.address - address + start != block[0]):
                    return None
            first += tokens
        if first != rows:
            return None
    return used


def _count_coded(
    reader: pa.ipc.RecordBatchFileReader, address: int, records: list[SampleRecord]
) -> int | None:
    """As `_count_raw`. A sample's batch has the blocks that no earlier sample has."""
    stored: set[tuple[int, int]] = set()
    for number, record in enumerate(records):
        new = [block[:2] for chunk in record.blocks for block in chunk if block[:2] not in stored]
        array = reader.get_batch(number).column(0)
        if record.batch != number or len(array) != len(new):
            return None
        if new:
            _, offsets, data = array.buffers()
            if offsets is None or data is None:
                return None
            ends = np.frombuffer(offsets, np.int64, len(new) + 1)
            starts = ends[:-1] + (data.address - address)
            found = list(zip(starts.tolist(), np.diff(ends).tolist(), strict=True))
            if found != new or ends[0] < 0 or ends[-1] > data.size:
                return None
        stored.update(new)
    return len(records)
