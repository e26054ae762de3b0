"""An open file of a cache, read by ranges."""

import contextlib
import errno
import fcntl
import mmap
import os
import stat
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from speccache.errors import DamagedFileError
from speccache.format.description import Block
from speccache.format.hashing import stream_checksum
from speccache.format.model import FileEntry

_FICLONE = 0x40049409
_MAX_GAP = 1024
#: Takes the padding between two ranges.
_DISCARDED = memoryview(bytearray(_MAX_GAP))
# Linux takes 1,024 in one call.
_MAX_BUFFERS = 512


class File(ABC):
    """An open file of a cache. It has no position, so threads can share it."""

    name: str
    size: int
    piece_bytes = 1 << 20

    @abstractmethod
    def read_into(self, target: memoryview, offset: int) -> None: ...

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes: ...

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        """Fill each target from its offset on."""
        for offset, target in ranges:
            self.read_into(target, offset)

    def expect(self, blocks: Iterable[Block]) -> "File":
        """Prefetch blocks that are about to be read, and return the file to read them from."""
        return self

    @abstractmethod
    def on_disk(self) -> "contextlib.AbstractContextManager[LocalFile]":
        """Give this file, or a temporary copy of it, with a path that can be mapped."""

    @abstractmethod
    def close(self) -> None: ...

    def require_size(self, size: int) -> None:
        if self.size != size:
            change = "truncated" if self.size < size else "too long"
            raise DamagedFileError(self.name, f"is {change}: {self.size:,} bytes, not {size:,}")

    def require_range(self, offset: int, size: int) -> None:
        if size < 0 or offset + size > self.size:
            raise DamagedFileError(self.name, f"ends before byte {offset + size:,}")

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        for offset in range(start, stop, self.piece_bytes):
            yield self.read(offset, min(self.piece_bytes, stop - offset))

    def entry(self) -> FileEntry:
        """Read the file whole, and return its size and checksum."""
        checksum = stream_checksum(self.pieces(0, self.size))
        return FileEntry(path=self.name, bytes=self.size, checksum=checksum)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class MemoryFile(File):
    """A file that has been read whole."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.size, self._data = name, len(data), data

    def read_into(self, target: memoryview, offset: int) -> None:
        target[:] = self.read(offset, len(target))

    def read(self, offset: int, size: int) -> bytes:
        self.require_range(offset, size)
        return self._data[offset : offset + size]

    def on_disk(self) -> "contextlib.AbstractContextManager[LocalFile]":
        raise NotImplementedError

    def close(self) -> None:
        pass


class LocalFile(File):
    def __init__(self, location: Path, name: str, descriptor: int | None = None) -> None:
        self.location = location
        self.name = name
        try:
            # O_NONBLOCK: opening a pipe that stands in for a file must not hang.
            self.descriptor = (
                os.open(location, os.O_RDONLY | os.O_NONBLOCK) if descriptor is None else descriptor
            )
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedFileError(name, "is missing") from None
        except OSError as error:
            if error.errno not in (errno.ELOOP, errno.ENXIO):
                raise
            raise DamagedFileError(name, "is not a regular file") from None
        status = os.fstat(self.descriptor)
        self.size = status.st_size
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise DamagedFileError(name, "is not a regular file")

    def read_into(self, target: memoryview, offset: int) -> None:
        while len(target):
            count = os.preadv(self.descriptor, [target], offset)
            if count == 0:
                raise DamagedFileError(self.name, f"is truncated at byte {offset:,}")
            target, offset = target[count:], offset + count

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        # Every system call hands the GIL over, so ranges that follow each other are read in one.
        run: list[memoryview] = []
        start = stop = 0
        for offset, target in ranges:
            if run and (not 0 <= offset - stop <= _MAX_GAP or len(run) >= _MAX_BUFFERS):
                self._read_run(run, start, stop)
                run = []
            if not run:
                start = offset
            elif offset > stop:
                run.append(_DISCARDED[: offset - stop])
            run.append(target)
            stop = offset + len(target)
        if run:
            self._read_run(run, start, stop)

    def _read_run(self, run: list[memoryview], start: int, stop: int) -> None:
        if os.preadv(self.descriptor, run, start) < stop - start:
            for target in run:
                self.read_into(target, start)
                start += len(target)

    def read(self, offset: int, size: int) -> bytes:
        self.require_range(offset, size)
        data = os.pread(self.descriptor, size, offset)
        if len(data) == size:
            return data
        rest = bytearray(size - len(data))
        self.read_into(memoryview(rest), offset + len(data))
        return data + rest

    def on_disk(self) -> contextlib.AbstractContextManager[Self]:
        return contextlib.nullcontext(self)

    def map(self) -> mmap.mmap:
        """Map the whole file, which must not be empty, for reading."""
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

    @property
    def utf8_path(self) -> str:
        """A path to this open file, for libraries that take none but UTF-8."""
        try:
            return os.fsencode(self.location).decode()
        except UnicodeDecodeError:
            return f"/dev/fd/{self.descriptor}"

    def clone_into(self, descriptor: int) -> bool:
        """Share this file's blocks with an empty one, as Btrfs, XFS and ZFS can."""
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                fcntl.ioctl(descriptor, _FICLONE, self.descriptor)
                return True
        return False

    def close(self) -> None:
        os.close(self.descriptor)


def group_blocks(blocks: Iterable[Block], *, most_bytes: int) -> list[list[Block]]:
    """Sort blocks into runs that lie close enough together to be read as one range."""
    groups: list[list[Block]] = []
    start = stop = 0
    for block in sorted(set(blocks)):
        offset, size, _ = block
        if not size:
            continue
        if not groups or not 0 <= offset - stop <= _MAX_GAP or offset + size - start > most_bytes:
            groups.append([])
            start = offset
        groups[-1].append(block)
        stop = offset + size
    return groups


def span_of(group: list[Block]) -> tuple[int, int]:
    return group[0][0], group[-1][0] + group[-1][1]
