"""Writing one shard under any codec but `raw`: chunks are encoded in threads, written in order."""

import itertools
import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from speccache.codecs.chunks import ChunkEncoder
from speccache.errors import CaptureError
from speccache.format import arrow
from speccache.format.codec import RowError
from speccache.format.documents import Plan
from speccache.format.hashing import PIECE_TOKENS, Bytes, as_bytes, block_checksum, column_hashes
from speccache.format.values import find_invalid_value
from speccache.reporting import terms
from speccache.threads import ThreadPool, when_done
from speccache.writing.shard_writer import Append, Sample, ShardWriter


class _EncodedBlock:
    def __init__(self, data: Bytes) -> None:
        #: None once the block is in the file, at `offset`.
        self.data: Bytes | None = data
        self.offset = 0
        self.size = len(data)
        self.checksum = block_checksum(data)


@dataclass(frozen=True)
class _EncodedChunk:
    blocks: list[_EncodedBlock]
    errors: dict[str, RowError]
    #: The lossy columns that decode to a row which a whole sample may not be allowed to have.
    suspects: list[str]
    #: Of the hidden columns, if the chunk is one of the pieces in which values are hashed.
    hashes: dict[str, bytes]


class CodedShardWriter(ShardWriter):
    def __init__(self, plan: Plan, number: int, workers: ThreadPool) -> None:
        super().__init__(plan, number, workers)
        self._encoder = ChunkEncoder(plan.codec, self._columns)
        # A block may show memory that is reused once the block is in the file.
        self._blocks_lock = threading.Lock()
        #: The first and the latest chunk of each prefix. Their bytes are read back when needed.
        self._earlier: dict[bytes, list[Future[_EncodedChunk]]] = {}

    def prepare(self, sample: Sample) -> Future[Append]:
        chunks = []
        for start, stop, key in sample.spans:
            earlier = self._earlier.get(key, []) if key else []
            chunks.append(self._workers.submit(self._encode, sample, start, stop, earlier))
            if key:
                self._earlier[key] = [*earlier[:1], chunks[-1]]
        return when_done(chunks, partial(self._hash, sample, chunks))

    def _encode(
        self, sample: Sample, start: int, stop: int, earlier: Sequence[Future[_EncodedChunk]]
    ) -> _EncodedChunk:
        rows = {name: column[start:stop] for name, column in sample.values.items()}
        old: list[_EncodedBlock] = []
        # Tasks start in order, so what this waits for is already under way.
        for future in earlier:
            old = future.result().blocks
            if encoded := self._encoder.share(rows, [self._read_back(block) for block in old]):
                break
        else:
            encoded = self._encoder.encode(rows, sample.quantised.get(start))
        blocks = [
            old[part] if data is None else _EncodedBlock(data)
            for part, data in enumerate(encoded.blocks)
        ]
        suspects = []
        for column in self._columns:
            if error := encoded.errors.get(column.name):
                # The host measures an error on the decoded values, so NaN or Inf would show in it.
                is_finite = start not in sample.quantised and math.isfinite(error.max)
                if find_invalid_value(column, rows[column.name], None, is_finite=is_finite):
                    suspects.append(column.name)
        # While the rows are in the CPU's cache.
        is_piece = not start % PIECE_TOKENS and stop == min(
            start + PIECE_TOKENS, len(sample.prompt)
        )
        unhashed = (c for c in self._columns if c.hidden and c.name not in sample.hashes)
        hashes = {c.name: column_hashes(c, rows[c.name]) for c in unhashed} if is_piece else {}
        return _EncodedChunk(blocks, encoded.errors, suspects, hashes)

    def _read_back(self, block: _EncodedBlock) -> bytes:
        with self._blocks_lock:
            if block.data is not None:
                return bytes(block.data)
        data = self._file.read(block.offset, block.size)
        if block_checksum(data) != block.checksum:
            raise CaptureError(
                f"A block of shard {self._number} does not read back as it was written. Check the "
                "disk, and run the same command again: it resumes."
            )
        return data

    def _hash(self, sample: Sample, futures: Sequence[Future[_EncodedChunk]]) -> Append:
        chunks = [future.result() for future in futures]
        hashes = dict(sample.hashes)
        if all(chunk.hashes for chunk in chunks):
            hashes |= {name: b"".join(c.hashes[name] for c in chunks) for name in chunks[0].hashes}
        hashes = self._hash_columns(replace(sample, hashes=hashes))
        return partial(self._append, sample, hashes, chunks)

    def _append(
        self, sample: Sample, hashes: Mapping[str, bytes], chunks: Sequence[_EncodedChunk]
    ) -> None:
        for column in self._columns:
            if any(column.name in chunk.suspects for chunk in chunks) and (
                invalid := find_invalid_value(column, sample.values[column.name], None)
            ):
                raise CaptureError(
                    f"The codec {self._plan.codec} would give sample {sample.prompt.id!r} "
                    f"{invalid.reason} in {invalid.place}. Use --codec lossless, with a new "
                    f"{terms().out}."
                )
        for name, error in itertools.chain.from_iterable(c.errors.items() for c in chunks):
            self._errors[name] = self._errors[name] + error if name in self._errors else error
        new = {b: b.data for chunk in chunks for b in chunk.blocks if b.data is not None}
        batch, ends = _block_batch([block.size for block in new])
        number = self._stream.batches
        _, offset = self._stream.write_batch(batch, [[ends], list(new.values())], framing=1)
        with self._blocks_lock:
            for block in new:
                block.data, block.offset = None, offset
                offset += block.size
        locations = [tuple((b.offset, b.size, b.checksum) for b in c.blocks) for c in chunks]
        lengths = [stop - start for start, stop, _ in sample.spans]
        self._add_record(sample, hashes, number, lengths, locations)

    def _empty_batch(self) -> pa.RecordBatch:
        return _block_batch([])[0]


def _block_batch(sizes: Sequence[int]) -> tuple[pa.RecordBatch, Bytes]:
    """Return a batch with room for blocks, whose memory is never touched, and their offsets."""
    ends = as_bytes(np.cumsum([0, *sizes], dtype=np.int64))
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(np.empty(sum(sizes), np.uint8))]
    array = pa.Array.from_buffers(pa.large_binary(), len(sizes), buffers)
    return pa.RecordBatch.from_arrays([array], schema=arrow.CODED_SCHEMA), ends
