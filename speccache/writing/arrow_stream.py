"""Writes an Arrow file whose buffers go to storage from where they lie, with no copy by pyarrow."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
import xxhash

from speccache.errors import CaptureError
from speccache.format.arrow import ALIGNMENT
from speccache.format.hashing import Bytes
from speccache.storage.appending import Appender


class _Pieces(list[Bytes]):
    """A file that keeps references to what pyarrow writes."""

    closed = False
    write = list.append


class ArrowStream:
    """pyarrow makes the headers. Each byte outside the buffers goes into the framing checksum."""

    def __init__(self, file: Appender, schema: pa.Schema, limit: int | None) -> None:
        self._file = file
        self._limit = limit
        self._pieces = _Pieces()
        options = pa.ipc.IpcWriteOptions(
            metadata_version=pa.MetadataVersion.V5, use_legacy_format=False
        )
        self._writer = pa.ipc.new_file(pa.PythonFile(self._pieces, "w"), schema, options=options)
        self._framing = xxhash.xxh3_128()
        self.batches = 0
        #: The bytes so far.
        self.size = 0

    def write_batch(
        self, batch: pa.RecordBatch, buffers: Sequence[Sequence[Bytes]], framing: int = 0
    ) -> list[int]:
        """Write a batch with these contents for its buffers, each in pieces. Return their offsets.

        The first `framing` buffers count as framing.
        """
        self._writer.write_batch(batch)
        sizes = [sum(map(len, pieces)) for pieces in buffers]
        # A batch ends with its buffers, in order, each padded.
        body = [count for size in sizes for count in (size, -size % ALIGNMENT) if count]
        pieces = [piece for piece in self._pieces if len(piece)]
        self._pieces.clear()
        headers = len(pieces) - len(body)
        if list(map(len, pieces[headers:])) != body:
            raise CaptureError(
                f"pyarrow {pa.__version__} does not lay out a record batch as the format "
                "requires. Install another version of pyarrow."
            )
        self._append(pieces[:headers], is_framing=True)
        offsets = []
        for number, (contents, size) in enumerate(zip(buffers, sizes, strict=True)):
            offsets.append(self.size)
            self._append(contents, is_framing=number < framing)
            self._append([bytes(-size % ALIGNMENT)], is_framing=True)
        self.batches += 1
        return offsets

    def end_body(self) -> str:
        """Return the framing checksum of all bytes so far."""
        self._append(self._pieces, is_framing=True)
        self._pieces.clear()
        return self._framing.hexdigest()

    def finish(self, last: pa.RecordBatch, metadata: Mapping[bytes, bytes]) -> None:
        self._writer.write_batch(last, metadata)
        self._writer.close()
        self._append(self._pieces, is_framing=False)
        self._file.finish()

    def _append(self, pieces: Sequence[Bytes], *, is_framing: bool) -> None:
        for piece in pieces:
            if self._limit is not None and self.size + len(piece) > self._limit:
                raise CaptureError(
                    f"A shard takes more than the room that --window reserves for it, which is "
                    f"{self._limit:,} bytes and follows from its size under raw. Give the samples "
                    "smaller attributes, or a new --out and --codec raw."
                )
            self._file.append(piece)
            self.size += len(piece)
            if is_framing:
                self._framing.update(piece)
