"""The interface of a cache's storage, which publishes each file atomically."""

import contextlib
import functools
import os
import re
import secrets
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Literal, Self

import xxhash

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.model import FileEntry
from speccache.storage.appending import Appender
from speccache.storage.file import File, LocalFile

#: How a file came from another cache. A clone shares blocks until one side changes.
Transfer = Literal["cloned", "linked", "copied"]


class Store(ABC):
    """The files of one cache, by their relative paths. The path "" is its folder."""

    #: As the user gave it, for messages.
    name: str
    #: What opens the same cache from any working folder.
    address: str
    #: Where a capture's scratch files go. None is the system's temporary folder.
    scratch: Path | None

    @abstractmethod
    def kind(self, path: str) -> Literal["file", "folder"] | None: ...

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def names(self, folder: str = "") -> list[str]: ...

    @abstractmethod
    def stamps(self, folder: str, pattern: re.Pattern[str]) -> dict[str, int]:
        """Return, for the small files that match, numbers that change when they do."""

    @abstractmethod
    def open(self, path: str, size: int | None = None) -> File:
        """Open a file. Giving its `size` saves a remote store the request for it."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """Return None if the storage does not report it."""

    @abstractmethod
    def file_in_the_way(self) -> str | None:
        """Name the file, if any, that stands where the folder or a parent of it should be."""

    @abstractmethod
    def write_refusal(self, largest_file: int) -> str | None:
        """Say why files of up to this size could not be published, without writing any."""

    def staging_room(self) -> int | None:
        """Return the free bytes where files are staged, unless they are published in place."""
        return None

    @abstractmethod
    def stage(self, path: str) -> "StagedFile": ...

    @abstractmethod
    def overwrite(self, path: str, data: bytes) -> None:
        """Replace a file atomically. Only for runs/, and for a plan that drops its window."""

    @abstractmethod
    def remove(self, folder: str, pattern: re.Pattern[str] | None = None) -> None:
        """Remove the files that match, and the folder if it is then empty."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file, if it is there, and leave its folder for those who publish into it."""

    @abstractmethod
    def remove_abandoned(self, older_than: float = 0) -> None:
        """Remove what was left half written by dead processes of this host, or before a time."""

    @abstractmethod
    def remove_tree(self, folder: str) -> None:
        """Remove a folder with all that it holds. Only for runs/."""

    @abstractmethod
    def move(self, path: str, to: str) -> bool:
        """Give a file an unused name, or return False if it is gone. A kill may leave both."""

    def take(self, source: "Store", source_path: str, path: str, *, link: bool) -> Transfer:
        """Publish another cache's file, unless `path` exists. `link` allows a hard link."""
        with source.open(source_path) as file, self.stage(path) as staged:
            staged.stream.writelines(file.pieces(0, file.size))
            staged.publish()
        return "copied"

    def receive(self, file: File, verify: Callable[[File], None]) -> bool:
        """Publish a copy of a file once `verify` has passed it. Return what `publish` does."""
        with self.stage(file.name) as staged:
            staged.stream.writelines(file.pieces(0, file.size))
            with staged.reopen() as copy:
                verify(copy)
            return staged.publish()

    def commit(self, paths: Sequence[str]) -> list[str]:
        """Make published files visible, if that is a second step. Return those already there."""
        return []

    def limit_refusal(self, sizes: Mapping[str, int]) -> str | None:
        """Say which of the storage's limits files of these paths and sizes would exceed."""
        return None

    def can_link(self, source: "Store") -> bool:
        """Whether files taken from `source` are expected to need no room."""
        return False

    def count_names(self, path: str) -> int:
        """Return how many hard links a file has."""
        return 1

    def exists(self, path: str) -> bool:
        return self.kind(path) is not None

    def read(self, path: str, limit: int | None = None) -> bytes:
        with self.open(path) as file:
            if limit is not None and file.size > limit:
                raise DamagedFileError(path, f"has {file.size:,} bytes; the limit is {limit:,}")
            return file.read(0, file.size)

    def publish(self, path: str, data: bytes) -> bool:
        """Create a file atomically. Return False if one of that name was there first."""
        with self.stage(path) as staged:
            staged.stream.write(data)
            return staged.publish()


class StagedFile(ABC):
    """A temporary file that `publish` names atomically. Closing it earlier deletes it."""

    def __init__(self, folder: Path, path: str, mode: int = 0o666) -> None:
        self.path = path
        self.location = folder / staged_name()
        folder.mkdir(parents=True, exist_ok=True)
        self.stream: BinaryIO = open(  # noqa: SIM115
            self.location, "x+b", opener=lambda name, flags: os.open(name, flags, mode)
        )
        self._appender: Appender | None = None

    def appender(self, *, cached: bool) -> Appender:
        """Return what writes a large file, in place of `stream`. `cached` if it is read soon."""
        self._appender = Appender(self.stream) if cached else self._uncached_appender()
        return self._appender

    def end_appending(self) -> None:
        appender, self._appender = self._appender, None
        if appender is not None:
            appender.close()

    def _uncached_appender(self) -> Appender:
        return Appender(self.stream)

    @abstractmethod
    def publish(self) -> bool:
        """Give the file its name. Return False if one of that name was there first."""

    def reopen(self) -> File:
        """Open what has been written so far for reading."""
        self.stream.flush()
        return LocalFile(self.location, self.path, os.dup(self.stream.fileno()))

    def entry(self) -> FileEntry:
        with self.reopen() as file:
            return file.entry()

    def close(self) -> None:
        self.end_appending()
        # On a full disk the last flush fails too, and the file must still go.
        with contextlib.suppress(OSError):
            self.stream.close()
        # A mount that forbids deleting must not hide the error that is on its way up.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            self.location.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@functools.cache
def _pid_scope() -> str:
    """Identify the processes whose ids this one can look up. Containers may share a hostname."""
    scope = socket.gethostname()
    with contextlib.suppress(OSError):  # Only Linux has these.
        scope += Path("/proc/sys/kernel/random/boot_id").read_text()
        scope += str(Path("/proc/self/ns/pid").readlink())
    return xxhash.xxh3_64_hexdigest(os.fsencode(scope))


def staged_name() -> str:
    return f"speccache-{_pid_scope()}-{os.getpid()}-{secrets.token_hex(8)}.tmp"


def is_orphan(name: str) -> bool:
    """Whether this is a staged file of a process, of this host and container, that has died."""
    match = paths.STAGED_NAME.fullmatch(name)
    if match is None or match["host"] != _pid_scope():
        return False
    try:
        os.kill(int(match["pid"]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
