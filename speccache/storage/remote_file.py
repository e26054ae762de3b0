"""Reading a file at a URL, by concurrent range requests."""

import bisect
import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from speccache.errors import DamagedFileError, StorageError
from speccache.format.description import Block
from speccache.storage.base import staged_name
from speccache.storage.connection import RetryingFileSystem
from speccache.storage.file import File, LocalFile, group_blocks, span_of
from speccache.storage.range_cache import RangeCache

_REQUEST_BYTES = 8 << 20
_CONCURRENT_REQUESTS = 8


class RemoteFile(File):
    piece_bytes = _CONCURRENT_REQUESTS * _REQUEST_BYTES

    def __init__(
        self, connection: RetryingFileSystem, name: str, size: int, ranges: RangeCache | None
    ) -> None:
        self.name = name
        self.size = size
        self._connection = connection
        self._key = f"{connection.root}/{name}"
        self._ranges = ranges
        #: The ranges that `expect` has fetched, by their rising offsets.
        self._starts: list[int] = []
        self._held: list[bytes] = []

    def read(self, offset: int, size: int) -> bytes:
        self.require_range(offset, size)
        if len(held := self._find(offset)[:size]) == size:
            return bytes(held)
        stop = offset + size
        starts = range(offset, stop, _REQUEST_BYTES)
        return b"".join(self._fetch([(at, min(at + _REQUEST_BYTES, stop)) for at in starts]))

    def read_into(self, target: memoryview, offset: int) -> None:
        while len(target):
            data = self._find(offset)[: len(target)] or self.read(offset, len(target))
            target[: len(data)] = data
            target, offset = target[len(data) :], offset + len(data)

    def expect(self, blocks: Iterable[Block]) -> File:
        groups = group_blocks(blocks, most_bytes=_REQUEST_BYTES)
        spans = list(map(span_of, groups))
        for start, stop in spans:
            self.require_range(start, stop - start)
        found = [self._ranges.get(group) if self._ranges else None for group in groups]
        fetched = iter(self._fetch([s for s, data in zip(spans, found, strict=True) if not data]))
        holder = RemoteFile(self._connection, self.name, self.size, self._ranges)
        for group, data in zip(groups, found, strict=True):
            holder._starts.append(group[0][0])
            holder._held.append(data or next(fetched))
            if self._ranges and not data:
                self._ranges.put(group, holder._held[-1])
        return holder

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[LocalFile]:
        location = Path(tempfile.gettempdir()) / staged_name()
        try:
            try:
                location.touch(0o600, exist_ok=False)
                with location.open("wb") as copy:
                    copy.writelines(self.pieces(0, self.size))
            except StorageError:
                raise
            except OSError as error:
                raise StorageError(
                    f"A copy of {self.name} ({self.size:,} bytes) cannot be kept in "
                    f"{location.parent}: {error.strerror}. Set TMPDIR to a folder with room."
                ) from None
            with LocalFile(location, self.name) as file:
                yield file
        finally:
            location.unlink(missing_ok=True)

    def close(self) -> None:
        self._starts, self._held = [], []

    def _find(self, offset: int) -> memoryview:
        """Return the rest of the fetched range that holds this byte, or nothing."""
        number = bisect.bisect_right(self._starts, offset) - 1
        if number < 0:
            return memoryview(b"")
        return memoryview(self._held[number])[offset - self._starts[number] :]

    def _fetch(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        done: dict[tuple[int, int], bytes] = {}

        def fetch_the_rest(client: Any) -> None:
            wanted = [span for span in spans if span not in done]
            starts, stops = map(list, zip(*wanted, strict=True))
            options = {"batch_size": _CONCURRENT_REQUESTS} if client.async_impl else {}
            results = client.cat_ranges([self._key] * len(wanted), starts, stops, **options)
            errors = []
            for (start, stop), result in zip(wanted, results, strict=True):
                if isinstance(result, Exception):
                    errors.append(result)
                elif len(result) < stop - start:
                    errors.append(OSError(f"{len(result):,} of {stop - start:,} bytes arrived"))
                elif len(result) > stop - start:
                    raise StorageError(
                        f"The server of {self._connection.url} ignores range requests. Serve the "
                        "cache from one that honours them, or copy it to a disk."
                    )
                else:
                    done[start, stop] = result
            if errors:
                # Only the file's own size tells damage from a broken transfer.
                if (size := client.info(self._key)["size"]) < max(stops):
                    cause = f"is truncated: {size:,} bytes, not {self.size:,}"
                    raise DamagedFileError(self.name, cause)
                if isinstance(errors[0], FileNotFoundError):
                    raise OSError("the server lists the file, but does not find its bytes")
                raise errors[0]

        try:
            if spans:
                self._connection.call(f"read {self.name}", fetch_the_rest)
        except FileNotFoundError:
            raise DamagedFileError(self.name, "is missing") from None
        return [done[span] for span in spans]
