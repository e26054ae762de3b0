"""Reading one data file. Its first bytes say what it is, not its name."""

import gzip
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import pyarrow as pa

from speccache import UsageError
from speccache.plugin import open_text
from speccache_prompts.errors import first_line
from speccache_prompts.inputs.json_stream import json_rows
from speccache_prompts.inputs.raw_rows import RawRow
from speccache_prompts.inputs.tables import BATCH_ROWS, table_rows

_READ_FORMATS = "Give JSONL or a JSON array (plain, gzip or zstd), Parquet or Arrow."
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack or export it.",
    b"BZh": "compressed with bzip2. Unpack it.",
    b"\xfd7zXZ": "compressed with xz. Unpack it.",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`.",
    b"{\\rtf": "rich text. Save it as plain text.",
}


@dataclass(frozen=True)
class DataFile:
    path: Path
    #: How rejects name the file. It is kept in the cache, so it omits the data's location.
    name: str

    @property
    def location(self) -> str:
        return os.path.abspath(self.path)  # noqa: PTH100

    @property
    def files(self) -> list[Path]:
        return [self.path]

    def raw_rows(self) -> Iterator[RawRow]:
        try:
            with self.path.open("rb") as stream:
                yield from self._read(stream)
        except (OSError, EOFError, zlib.error, pa.ArrowException, UnicodeError) as error:
            raise UsageError(
                f"{self.path} is truncated, damaged or unreadable ({first_line(error)}). "
                "Fetch or export it again, or leave it out of --data."
            ) from None

    def _read(self, stream: BinaryIO) -> Iterator[RawRow]:
        head = stream.read(32)
        stream.seek(0)
        if head.startswith(b"PAR1"):
            import pyarrow.parquet

            table = pyarrow.parquet.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            return table_rows(table.iter_batches(BATCH_ROWS, use_threads=False), self.name)
        if head.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            return table_rows(map(reader.get_batch, range(reader.num_record_batches)), self.name)
        if head.startswith(b"\xff\xff\xff\xff"):
            return table_rows(pa.ipc.open_stream(stream), self.name)
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise UsageError(f"{self.path} is {kind} {_READ_FORMATS}")
        if self.path.suffix.lower() in (".csv", ".tsv") and not head.startswith((b"{", b"[")):
            raise UsageError(f"{self.path} is a CSV file. {_READ_FORMATS}")
        if head.startswith(b"\x1f\x8b"):
            stream = cast(BinaryIO, gzip.GzipFile(fileobj=stream))
        elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
            # The zstandard package's reader takes a truncated frame for the end of the data.
            stream = pa.CompressedInputStream(stream, "zstd")
        text = open_text(stream, escape_bad_bytes=True)
        return json_rows(text, name=self.name, path=str(self.path))
