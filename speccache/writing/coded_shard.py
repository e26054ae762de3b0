"""Writing one shard under any codec but `raw`: chunks are encoded in threads, written in order."""

import itertools
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pydantic import JsonValue

from speccache.codecs import prefixes
from speccache.codecs.chunks import ChunkEncoder
from speccache.errors import CaptureError
from speccache.format import arrow
from speccache.format.codec import RowError
from speccache.format.description import Block, Reject
from speccache.format.documents import Plan
from speccache.format.hashing import block_checksum
from speccache.format.values import find_invalid_value
from speccache.reporting import terms
from speccache.storage import Store
from speccache.threads import ThreadPool, available_cores
from speccache.writing.prompts import Prompt
from speccache.writing.shard_writer import ShardWriter, Values

_MAX_THREADS = 8
_PENDING_BYTES = 256 << 20


@dataclass
class _EncodedBlock:
    #: None once the block is in the file.
    data: bytes | None
    location: Block | None = None


@dataclass(frozen=True)
class _EncodedChunk:
    blocks: list[_EncodedBlock]
    errors: dict[str, RowError]


@dataclass(frozen=True)
class _PendingSample:
    prompt: Prompt
    values: Values
    attributes: Mapping[str, JsonValue]
    lengths: list[int]
    chunks: list[Future[_EncodedChunk]]


class CodedShardWriter(ShardWriter):
    def __init__(self, store: Store, plan: Plan, number: int) -> None:
        super().__init__(store, plan, number)
        self._encoder = ChunkEncoder(plan.codec, self._columns)
        self._threads = min(_MAX_THREADS, available_cores())
        self._pool = ThreadPool(self._threads, "speccache-encoder")
        # Reopening flushes the stream, and a `tell` in the midst of that would be wrong.
        self._stream_lock = threading.Lock()
        self._cuts: deque[tuple[int, ...]] = deque()
        self._pending: deque[_PendingSample] = deque()
        #: The first and the latest chunk of each prefix. Their bytes are read back when needed.
        self._earlier: dict[bytes, list[Future[_EncodedChunk]]] = {}

    def expect(self, prompts: Sequence[Prompt]) -> None:
        self._cuts.extend(prefixes.find_cuts([prompt.input_ids for prompt in prompts]))

    def add(self, prompt: Prompt, values: Values, attributes: Mapping[str, JsonValue]) -> None:
        sample = _PendingSample(prompt, values, attributes, [], [])
        # A later turn's cuts come from its stand-in, which may be longer than the sample.
        cuts = [cut for cut in self._cuts.popleft() if cut <= len(prompt)]
        for start, stop, key in prefixes.spans(prompt.input_ids, cuts):
            earlier = self._earlier.get(key, []) if key else []
            rows = {name: column[start:stop] for name, column in values.items()}
            chunk = self._pool.submit(self._encode, rows, earlier)
            if key:
                self._earlier[key] = [*earlier[:1], chunk]
            sample.lengths.append(stop - start)
            sample.chunks.append(chunk)
        self._pending.append(sample)
        while self._pending and (
            len(self._pending) > 2 * self._threads
            or sum(v.nbytes for s in self._pending for v in s.values.values()) > _PENDING_BYTES
            or all(chunk.done() for chunk in self._pending[0].chunks)
        ):
            self._write(self._pending.popleft())

    def reject(self, reject: Reject) -> None:
        super().reject(reject)
        if self._cuts:
            self._cuts.popleft()

    def publish(self) -> int:
        while self._pending:
            self._write(self._pending.popleft())
        return super().publish()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        super().close()

    def _encode(self, rows: Values, earlier: Sequence[Future[_EncodedChunk]]) -> _EncodedChunk:
        # Tasks start in order, so what this waits for is already under way.
        for future in earlier:
            blocks = future.result().blocks
            if encoded := self._encoder.share(rows, self._read_back(blocks)):
                pairs = zip(encoded.blocks, blocks, strict=True)
                return _EncodedChunk(
                    [old if new is None else _EncodedBlock(new) for new, old in pairs],
                    encoded.errors,
                )
        encoded = self._encoder.encode(rows)
        return _EncodedChunk([_EncodedBlock(data) for data in encoded.blocks], encoded.errors)

    def _read_back(self, blocks: Sequence[_EncodedBlock]) -> list[bytes]:
        held = [block.data for block in blocks]
        found = []
        with self._stream_lock:
            file = self._staged.reopen()
        with file:
            for data, block in zip(held, blocks, strict=True):
                if data is None:
                    assert block.location is not None
                    data = self._read_checked(file, block.location)
                found.append(data)
        return found

    def _write(self, sample: _PendingSample) -> None:
        chunks = [future.result() for future in sample.chunks]
        for name, error in itertools.chain.from_iterable(c.errors.items() for c in chunks):
            self._errors[name] = self._errors[name] + error if name in self._errors else error
        for column in self._columns:
            if column.name in self._errors and (
                invalid := find_invalid_value(column, sample.values[column.name], None)
            ):
                raise CaptureError(
                    f"The codec {self._plan.codec} would give sample {sample.prompt.id!r} "
                    f"{invalid.reason} in {invalid.place}. Use --codec lossless, with a new "
                    f"{terms().out}."
                )
        new = [(b, b.data) for chunk in chunks for b in chunk.blocks if b.data is not None]
        batch = block_batch([data for _, data in new])
        with self._stream_lock:
            self._writer.write_batch(batch)
            end = self._staged.stream.tell()
        size = sum(len(data) for _, data in new)
        offset = end - -(-size // arrow.ALIGNMENT) * arrow.ALIGNMENT
        for block, data in new:
            block.location = (offset, len(data), block_checksum(data))
            block.data, offset = None, offset + len(data)
        locations = [
            tuple(block.location for block in chunk.blocks if block.location) for chunk in chunks
        ]
        # Every offset of the batch is counted from its end, so checking one block is enough.
        self._read_back([block for block, _ in new[:1]])
        self._add_record(
            sample.prompt,
            sample.values,
            sample.attributes,
            self._batches,
            sample.lengths,
            locations,
        )
        self._batches += 1

    def _empty_batch(self) -> pa.RecordBatch:
        return block_batch([])


def block_batch(blocks: Sequence[bytes]) -> pa.RecordBatch:
    ends = np.cumsum([0, *map(len, blocks)], dtype=np.int64)
    buffers = [None, pa.py_buffer(ends.tobytes()), pa.py_buffer(b"".join(blocks))]
    array = pa.Array.from_buffers(pa.large_binary(), len(blocks), buffers)
    return pa.RecordBatch.from_arrays([array], schema=arrow.CODED_SCHEMA)
