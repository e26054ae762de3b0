"""Reads single rows of Parquet files, whose row groups can be larger than memory."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from speccache.plugin import DamagedFileError
from speccache_peers.formats.reading import arrow_errors

_KEPT_BATCHES = 8


class ParquetRows:
    """Reads forwards from the last row. Going backwards reads the row group from its start."""

    def __init__(self, folder: Path, columns: Sequence[str], batch_rows: int) -> None:
        self._folder, self._columns, self._batch_rows = folder, list(columns), batch_rows
        self._lock = threading.Lock()
        # File, row group, first row and batch. Threads ask for neighbours slightly out of order.
        self._kept: deque[tuple[str, int, int, Any]] = deque(maxlen=_KEPT_BATCHES)
        self._batches: Iterator[Any] = iter(())
        self._next: tuple[str, int, int] | None = None

    def row(self, name: str, group: int, row: int) -> Any:
        """Return a record batch of that one row of a row group."""
        with self._lock:
            for kept_name, kept_group, first, batch in self._kept:
                if (kept_name, kept_group) == (name, group) and 0 <= row - first < len(batch):
                    return batch.slice(row - first, 1)
            cursor, self._next = self._next, None
            if cursor is None or cursor[:2] != (name, group) or cursor[2] > row:
                cursor, self._batches = (name, group, 0), self._read(name, group)
            first = cursor[2]
            for batch in self._batches:
                self._kept.append((name, group, first, batch))
                first += len(batch)
                if row < first:
                    self._next = (name, group, first)
                    return batch.slice(row - first + len(batch), 1)
            raise DamagedFileError(name, "has fewer rows than its footer says")

    def _read(self, name: str, group: int) -> Iterator[Any]:
        with (
            arrow_errors(name, "is damaged"),
            pq.ParquetFile(
                self._folder / name,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as file,
        ):
            yield from file.iter_batches(
                self._batch_rows, [group], self._columns, use_threads=False
            )
