"""Keeps ranges of remote shards in a local folder of bounded size, which processes share.

diskcache 5.6 does not keep such a bound. It evicts a fixed number of entries for each write, and
never counts a killed writer's file: at a limit of 32 MiB it held 5.9 times that when large entries
followed small ones, and 3.6 times after 30 kills. A child forked during a write could also hang or
fail. fsspec's caches have no size bound.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from speccache.errors import UsageError
from speccache.format.description import Block
from speccache.format.hashing import block_checksum, checksum
from speccache.storage.file import span_of

_FOLDER = "speccache-ranges"
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}")
_DISK_BLOCK = 4096
# Making room takes a look at every entry, so it frees a tenth at once.
_KEPT_SHARE = 0.9


@dataclass(frozen=True)
class RangeCache:
    """An entry is named by its blocks' checksums, and verified against them on every read.

    A stale, half-written or corrupt entry is therefore a miss, and only the byte count is locked.
    """

    folder: Path
    max_bytes: int

    @classmethod
    def at(cls, folder: str | os.PathLike[str] | None, max_bytes: float | None) -> Self | None:
        if folder is None and max_bytes is None:
            return None
        is_size = isinstance(max_bytes, int | float) and _DISK_BLOCK <= max_bytes < 2**63
        if folder is None or max_bytes is None or not is_size or "://" in os.fspath(folder):
            raise UsageError(
                "Give both local_cache, a local folder, and local_cache_bytes, the most that it "
                f"may hold: a number from {_DISK_BLOCK} up."
            )
        return cls(Path(folder).expanduser().absolute() / _FOLDER, int(max_bytes))

    def prepare(self) -> None:
        """Make the folder, and bring it within the bound."""
        try:
            with self._room_for(0):
                pass
        except OSError as error:
            raise UsageError(
                f"The local_cache {self.folder.parent} cannot be used: {error}. Give a writable "
                "folder on a local disk."
            ) from None

    def get(self, group: list[Block]) -> bytes | None:
        path = self._path(group)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data if _is_intact(group, data) else None

    def put(self, group: list[Block], data: bytes) -> None:
        size = _on_disk(len(data))
        if size > self.max_bytes or not _is_intact(group, data):
            return
        path = self._path(group)
        # A full disk costs only speed.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            with self._room_for(size):
                path.parent.mkdir(exist_ok=True)
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                file = stack.enter_context(os.fdopen(descriptor, "wb"))
                # From now on a recount sees its whole size.
                file.truncate(len(data))
            file.write(data)

    def _path(self, group: list[Block]) -> Path:
        start = group[0][0]
        name = checksum(str([(at - start, size, hash_) for at, size, hash_ in group]).encode())
        return self.folder / name[:2] / name

    @contextlib.contextmanager
    def _room_for(self, size: int) -> Iterator[None]:
        """Hold the lock, with `size` more bytes counted. The count errs only on the high side."""
        self.folder.mkdir(parents=True, exist_ok=True)
        counter = os.open(self.folder / "bytes", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(counter, fcntl.LOCK_EX)
            text = os.pread(counter, 20, 0)
            used = int(text) if text.isdigit() else None
            if used is None or used + size > self.max_bytes:
                used = self._evict(int(_KEPT_SHARE * self.max_bytes) - size)
            os.pwrite(counter, b"%020d" % (used + size), 0)
            yield
        finally:
            # Closing alone would leave the lock with a child that was forked meanwhile.
            fcntl.flock(counter, fcntl.LOCK_UN)
            os.close(counter)

    def _evict(self, most_bytes: int) -> int:
        """Remove the entries longest unused, and return the bytes of the rest."""
        entries = []
        for path in self.folder.glob("??/*"):
            if _ENTRY_NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, _on_disk(status.st_size), str(path)))
        used = sum(size for _, size, _ in entries)
        for _, size, name in sorted(entries):
            if used <= most_bytes:
                break
            Path(name).unlink(missing_ok=True)
            used -= size
        return used


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK


def _is_intact(group: list[Block], data: bytes) -> bool:
    start, stop = span_of(group)
    view = memoryview(data)
    return len(data) == stop - start and all(
        block_checksum(view[at - start : at - start + size]) == hash_ for at, size, hash_ in group
    )
