"""Writing one shard: an Arrow file that ends with a description of itself."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import JsonValue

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
from speccache.reading.description import framing_checksum
from speccache.reporting import terms
from speccache.storage import File, Store
from speccache.writing.prompts import Prompt

#: A sample's values by column, each [tokens, ...] in its storage dtype.
Values = Mapping[str, NDArray[Any]]


class ShardWriter:
    def __init__(self, store: Store, plan: Plan, number: int) -> None:
        self._plan = plan
        self.number = number
        self._columns = list(columns_of(plan.fields).values())
        self._schema = arrow.shard_schema(self._columns, plan.codec.name)
        self._staged = store.stage(paths.shard(number))
        options = pa.ipc.IpcWriteOptions(
            metadata_version=pa.MetadataVersion.V5, use_legacy_format=False
        )
        self._writer = pa.ipc.new_file(self._staged.stream, self._schema, options=options)
        self._batches = 0
        self._records: list[SampleRecord] = []
        self._rejects: list[Reject] = []
        self._errors: dict[str, RowError] = {}

    def expect(self, prompts: Sequence[Prompt]) -> None:
        """Announce the prompts that will be added or rejected. The input rejects come first."""

    def add(self, prompt: Prompt, values: Values, attributes: Mapping[str, JsonValue]) -> None:
        first_batch = self._batches
        blocks = []
        for start in range(0, len(prompt), MAX_BATCH_TOKENS):
            part = {name: rows[start : start + MAX_BATCH_TOKENS] for name, rows in values.items()}
            blocks += self._write_batch(part)
        starts = range(0, len(prompt), PIECE_TOKENS)
        chunks = [min(PIECE_TOKENS, len(prompt) - start) for start in starts]
        self._add_record(prompt, values, attributes, first_batch, chunks, blocks)

    def reject(self, reject: Reject) -> None:
        self._rejects.append(reject)

    def publish(self) -> int:
        """Return the shard's size."""
        body_bytes = self._staged.stream.tell()
        with self._staged.reopen() as file:
            framing = framing_checksum(file, self._records, body_bytes)
        header = ShardHeader(
            plan=self._plan.id,
            number=self.number,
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
                f"The description of shard {self.number} passes the format's limit of 1 GiB. Give "
                f"the samples smaller attributes, or a new {terms().out} and a lower "
                "--shard-tokens."
            )
        metadata = {
            arrow.DESCRIPTION_KEY: text,
            arrow.DESCRIPTION_CHECKSUM_KEY: hashing.checksum(text).encode(),
        }
        if (lack := self._least_size() - body_bytes) > 0:
            metadata[arrow.PADDING_KEY] = b" " * lack
        self._writer.write_batch(self._empty_batch(), metadata)
        self._writer.close()
        size = self._staged.stream.tell()
        self._staged.publish()
        return size

    def close(self) -> None:
        self._staged.close()

    def _least_size(self) -> int:
        """Wide top-k rows that are mostly empty can decode to more than a small shard may."""
        longest = max((record.length for record in self._records), default=0)
        decoded = longest * sum(column.token_bytes for column in self._columns)
        return -(-decoded // MAX_SAMPLE_EXPANSION) if decoded > MAX_SAMPLE_BYTES else 0

    def _write_batch(self, values: Values) -> list[tuple[Block, ...]]:
        """Write a record batch, and return the blocks of each of its chunks."""
        batch = record_batch(self._schema, self._columns, values)
        self._writer.write_batch(batch)
        self._batches += 1
        # A batch ends with its buffers, in order, each padded.
        buffers = arrow.part_buffers(self._columns, batch)
        padded = [-(-buffer.size // arrow.ALIGNMENT) * arrow.ALIGNMENT for buffer in buffers]
        offsets = (self._staged.stream.tell() - np.cumsum(padded[::-1])[::-1]).tolist()
        chunks = [
            tuple(
                (offsets[part] + start, size, block_checksum(buffers[part][start : start + size]))
                for part, (start, size) in enumerate(
                    arrow.chunk_spans(
                        self._columns, buffers, first, min(PIECE_TOKENS, len(batch) - first)
                    )
                )
            )
            for first in range(0, len(batch), PIECE_TOKENS)
        ]
        if self._batches == 1:
            self._verify_offsets(chunks[0])
        return chunks

    def _add_record(
        self,
        prompt: Prompt,
        values: Values,
        attributes: Mapping[str, JsonValue],
        batch: int,
        chunks: Sequence[int],
        blocks: Sequence[tuple[Block, ...]],
    ) -> None:
        hashes = {c.name: hashing.column_hashes(c, values[c.name]) for c in self._columns}
        self._records.append(
            SampleRecord(
                id=prompt.id,
                source=prompt.source,
                supervised=int(values["loss_mask"].sum()),
                hash=hashing.sample_hash(hashes),
                batch=batch,
                chunks=tuple(chunks),
                blocks=tuple(blocks),
                attributes=dict(attributes),
                codec=self._plan.codec.name,
            )
        )

    def _empty_batch(self) -> pa.RecordBatch:
        return record_batch(self._schema, self._columns, None)

    def _verify_offsets(self, blocks: tuple[Block, ...]) -> None:
        with self._staged.reopen() as file:
            for block in blocks:
                self._read_checked(file, block)

    @staticmethod
    def _read_checked(file: File, block: Block) -> bytes:
        data = file.read(block[0], block[1])
        if block_checksum(data) != block[2]:
            raise CaptureError(
                f"What pyarrow {pa.__version__} wrote does not read back as the format "
                "requires. Check the disk, or install another version of pyarrow."
            )
        return data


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
