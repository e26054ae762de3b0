"""Writing one shard: an Arrow file that ends with a description of itself."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import JsonValue

from speccache.codecs.prefixes import Span
from speccache.codecs.stages import Quantised
from speccache.errors import CaptureError
from speccache.format import arrow, hashing, paths
from speccache.format.codec import RowError
from speccache.format.description import Block, Reject, SampleRecord, ShardHeader
from speccache.format.documents import Plan
from speccache.format.fields import Column, columns_of
from speccache.format.hashing import PIECE_TOKENS, as_bytes, block_checksum
from speccache.format.limits import (
    MAX_BATCH_TOKENS,
    MAX_DESCRIPTION_BYTES,
    MAX_SAMPLE_BYTES,
    MAX_SAMPLE_EXPANSION,
)
from speccache.reporting import terms
from speccache.storage import StagedFile, Store
from speccache.threads import ThreadPool
from speccache.writing.arrow_stream import ArrowStream
from speccache.writing.prompts import Prompt
from speccache.writing.publisher import FinishedShard

#: A sample's values by column, each [tokens, ...] in its storage dtype.
Values = Mapping[str, NDArray[Any]]
#: Appends a prepared sample to the shard's file.
Append = Callable[[], None]


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    values: Values
    attributes: Mapping[str, JsonValue]
    #: Its chunks, under any codec but `raw`.
    spans: Sequence[Span]
    #: The chunks that a device has quantised, by first token. Their hidden `values` are yet empty.
    quantised: Mapping[int, Quantised] = field(default_factory=dict)
    #: The columns that are known to be valid.
    screened: Collection[str] = ()
    #: Of the columns that have been hashed already.
    hashes: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(rows.nbytes for rows in self.values.values())


class ShardWriter:
    """One thread calls `prepare`, and another calls all else. Both keep the samples' order."""

    def __init__(self, plan: Plan, number: int, workers: ThreadPool) -> None:
        self._plan = plan
        self._number = number
        self._workers = workers
        self._columns = list(columns_of(plan.fields).values())
        self._schema = arrow.shard_schema(self._columns, plan.codec.name)
        self._staged: StagedFile | None = None
        self._records: list[SampleRecord] = []
        self._rejects: list[Reject] = []
        self._errors: dict[str, RowError] = {}

    def prepare(self, sample: Sample) -> Future[Append]:
        """Start the work on a sample that needs no file."""
        return self._workers.run(sample.size, self._prepare, sample)

    def open(self, store: Store, *, cached: bool, limit: int | None) -> None:
        self._staged = store.stage(paths.shard(self._number))
        self._file = self._staged.appender(cached=cached)
        self._stream = ArrowStream(self._file, self._schema, limit)

    def reject(self, reject: Reject) -> None:
        self._rejects.append(reject)

    def finish(self) -> FinishedShard:
        """Write the description. The caller then owns the staged file."""
        assert self._staged is not None
        planned = self._plan.shards[self._number]
        if len(self._records) + len(self._rejects) != planned.samples + planned.rejects:
            raise CaptureError(
                f"Shard {self._number} does not account for each of its inputs once, since the "
                "program went on after an error. Run it again: it resumes."
            )
        framing = self._stream.end_body()
        body_bytes = self._stream.size
        header = ShardHeader(
            plan=self._plan.id,
            number=self._number,
            codec=self._plan.codec,
            samples=len(self._records),
            rejects=len(self._rejects),
            body_bytes=body_bytes,
            framing_checksum=framing,
            row_errors={name: error.rounded() for name, error in self._errors.items()},
        )
        lines = (item.model_dump_json() + "\n" for item in [header, *self._records, *self._rejects])
        text = "".join(lines).encode()
        if len(text) > MAX_DESCRIPTION_BYTES:
            raise CaptureError(
                f"The description of shard {self._number} passes the format's limit of 1 GiB. Give "
                f"the samples smaller attributes, or a new {terms().out} and a lower "
                "--shard-tokens."
            )
        metadata = {
            arrow.DESCRIPTION_KEY: text,
            arrow.DESCRIPTION_CHECKSUM_KEY: hashing.checksum(text).encode(),
        }
        if (lack := self._least_size() - body_bytes) > 0:
            metadata[arrow.PADDING_KEY] = b" " * lack
        self._stream.finish(self._empty_batch(), metadata)
        self._staged.end_appending()
        staged, self._staged = self._staged, None
        return FinishedShard(header, self._records, self._rejects, self._stream.size, staged)

    def close(self) -> None:
        """Drop a shard that was not finished."""
        if self._staged is not None:
            self._staged.close()

    def _least_size(self) -> int:
        """Wide top-k rows that are mostly empty can decode to more than a small shard may."""
        longest = max((record.length for record in self._records), default=0)
        decoded = longest * sum(column.token_bytes for column in self._columns)
        return -(-decoded // MAX_SAMPLE_EXPANSION) if decoded > MAX_SAMPLE_BYTES else 0

    def _prepare(self, sample: Sample) -> Append:
        hashes = self._hash_columns(sample)
        batches = [
            self._lay_out(sample, start, hashes)
            for start in range(0, len(sample.prompt), MAX_BATCH_TOKENS)
        ]

        def append() -> None:
            first_batch, blocks = self._stream.batches, []
            for batch, buffers, chunks in batches:
                offsets = self._stream.write_batch(batch, [[buffer] for buffer in buffers])
                blocks += [
                    tuple(
                        (offset + start, size, checksum)
                        for offset, (start, size, checksum) in zip(offsets, chunk, strict=True)
                    )
                    for chunk in chunks
                ]
            ends = [*range(0, len(sample.prompt), PIECE_TOKENS), len(sample.prompt)]
            lengths = [stop - start for start, stop in itertools.pairwise(ends)]
            self._add_record(sample, hashes, first_batch, lengths, blocks)

        return append

    def _lay_out(
        self, sample: Sample, start: int, hashes: Mapping[str, bytes]
    ) -> tuple[pa.RecordBatch, list[pa.Buffer], list[list[Block]]]:
        """Return a record batch, its buffers, and each chunk's blocks as placed in those."""
        values = {n: rows[start : start + MAX_BATCH_TOKENS] for n, rows in sample.values.items()}
        batch = record_batch(self._schema, self._columns, values)
        buffers = arrow.part_buffers(self._columns, batch)
        known = {c.part: hashes[c.name] for c in self._columns if _hashes_its_blocks(c)}
        chunks = []
        for first in range(0, len(batch), PIECE_TOKENS):
            tokens, piece = min(PIECE_TOKENS, len(batch) - first), (start + first) // PIECE_TOKENS
            blocks = []
            for part, (at, size) in enumerate(
                arrow.chunk_spans(self._columns, buffers, first, tokens)
            ):
                if part in known:
                    blocks.append((at, size, known[part][8 * piece : 8 * piece + 8].hex()))
                else:
                    blocks.append((at, size, block_checksum(buffers[part][at : at + size])))
            chunks.append(blocks)
        return batch, buffers, chunks

    def _hash_columns(self, sample: Sample) -> dict[str, bytes]:
        return {
            c.name: sample.hashes.get(c.name) or hashing.column_hashes(c, sample.values[c.name])
            for c in self._columns
        }

    def _add_record(
        self,
        sample: Sample,
        hashes: Mapping[str, bytes],
        batch: int,
        chunks: Sequence[int],
        blocks: Sequence[tuple[Block, ...]],
    ) -> None:
        self._records.append(
            SampleRecord(
                id=sample.prompt.id,
                source=sample.prompt.source,
                supervised=int(sample.values["loss_mask"].sum()),
                hash=hashing.sample_hash(hashes),
                batch=batch,
                chunks=tuple(chunks),
                blocks=tuple(blocks),
                attributes=dict(sample.attributes),
                codec=self._plan.codec.name,
            )
        )

    def _empty_batch(self) -> pa.RecordBatch:
        return record_batch(self._schema, self._columns, None)


def _hashes_its_blocks(column: Column) -> bool:
    """Whether a piece of the column's values is a raw block, so that one hash serves both."""
    return column.field.kind == "float" and not column.ragged


def record_batch(
    schema: pa.Schema, columns: Collection[Column], values: Values | None
) -> pa.RecordBatch:
    """Wrap values, or no rows at all, in buffers of their exact size.

    pyarrow pads a slice of a larger buffer with its neighbours, so equal values would differ.
    """
    if values is None:
        values = {c.name: np.empty((0, *c.field.shape), c.field.carrier) for c in columns}
    arrays = []
    for column in columns:
        rows = stored = values[column.name]
        list_buffers = [None]
        if column.field.ragged:
            filled = values["topk_logprobs"] > -np.inf
            stored = rows[filled]
            ends = np.concatenate([[0], np.cumsum(filled.sum(1))]).astype(np.int32)
            list_buffers.append(pa.py_buffer(as_bytes(ends)))
        data = pa.py_buffer(as_bytes(stored))
        array = pa.Array.from_buffers(arrow.value_type(column), stored.size, [None, data])
        if column.field.shape:
            list_type = schema.field(column.name).type
            array = pa.Array.from_buffers(list_type, len(rows), list_buffers, children=[array])
        arrays.append(array)
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
