"""A cache on a local or mounted file system, through `os` alone."""

import contextlib
import errno
import os
import re
import shutil
from pathlib import Path
from typing import Literal

from speccache.errors import DamagedFileError, StorageError, UsageError
from speccache.format import paths
from speccache.storage.appending import Appender, DirectAppender
from speccache.storage.base import StagedFile, Store, Transfer, is_orphan
from speccache.storage.file import LocalFile
from speccache.storage.links import require_inside
from speccache.storage.locations import LOCAL_PREFIX

_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_MOUNTS = Path("/proc/self/mountinfo")
_USE_A_URL = (
    "For a mounted bucket, give its URL instead, like s3://bucket/cache. Or write to a disk, and "
    "copy the finished cache."
)
_MAX_STAMPED_BYTES = 1 << 20
# Over a network, a direct write would wait for the server, which the page cache hides.
_DIRECT_FILE_SYSTEMS = (b"ext4", b"xfs")


class LocalStore(Store):
    def __init__(self, name: str) -> None:
        self.name = name
        path = LOCAL_PREFIX.sub("", name)
        if not path:
            raise UsageError("The cache's path is empty: give a folder.")
        self.root = Path(path).expanduser().absolute()
        self.address = str(self.root)
        self.scratch = self.root / paths.STAGING
        self._inside: set[str] = {""}
        self._opened: dict[str, Path] = {}

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        location = self._locate(path)
        return None if not location.exists() else "folder" if location.is_dir() else "file"

    def size(self, path: str) -> int:
        return self._locate(path).stat().st_size

    def names(self, folder: str = "") -> list[str]:
        location = self._locate(folder)
        try:
            return sorted(os.listdir(location))  # noqa: PTH208
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return []

    def stamps(self, folder: str, pattern: re.Pattern[str]) -> dict[str, int]:
        stamps = {}
        for name in filter(pattern.fullmatch, self.names(folder)):
            # Opened, not just listed: NFS refreshes a file's times on open.
            with (
                contextlib.suppress(OSError, DamagedFileError),
                self.open(f"{folder}/{name}") as file,
            ):
                stamps[name] = hash(file.read(0, min(file.size, _MAX_STAMPED_BYTES)))
        return stamps

    def open(self, path: str, size: int | None = None) -> LocalFile:
        # The Loader opens a shard for each sample, so the usual case costs one system call.
        location = self._opened.get(path) or self._opened.setdefault(path, self._entry(path))
        try:
            descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError:  # It is a link, or LocalFile names the error.
            return LocalFile(self._locate(path), path)
        return LocalFile(location, path, descriptor)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest_folder()).free

    def file_in_the_way(self) -> str | None:
        return None if self._nearest_folder().is_dir() else str(self._nearest_folder())

    def write_refusal(self, largest_file: int) -> str | None:
        if _is_mountpoint_s3(self._nearest_folder()):
            return (
                f"{self.name} is on Mountpoint for S3, which can neither link nor rename files. "
                + _USE_A_URL
            )
        if os.access(self._nearest_folder(), os.W_OK | os.X_OK):
            return None
        return f"{self._nearest_folder()} is not writable. Give another folder."

    def stage(self, path: str) -> StagedFile:
        return _LinkedFile(self._locate(paths.STAGING), path, self._entry(path))

    def overwrite(self, path: str, data: bytes) -> None:
        with self.stage(path) as staged:
            staged.stream.write(data)
            if path == paths.PLAN:  # Unlike the files of runs/, it must outlast a power loss.
                staged.stream.flush()
                os.fsync(staged.stream.fileno())
            staged.stream.close()
            _make_parent(self.root / path)
            _rename(staged.location, self.root / path)

    def remove(self, folder: str, pattern: re.Pattern[str] | None = None) -> None:
        for name in filter(pattern.fullmatch, self.names(folder)) if pattern else ():
            (self.root / folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._entry(folder).rmdir()

    def delete(self, path: str) -> None:
        self._entry(path).unlink(missing_ok=True)

    def remove_abandoned(self, older_than: float = 0) -> None:
        for name in filter(paths.STAGED_NAME.fullmatch, self.names(paths.STAGING)):
            staged = self.root / paths.STAGING / name
            with contextlib.suppress(FileNotFoundError):
                if is_orphan(name) or (older_than and staged.stat().st_mtime < older_than):
                    staged.unlink()

    def remove_tree(self, folder: str) -> None:
        if self.exists(folder):
            shutil.rmtree(self._locate(folder))

    def move(self, path: str, to: str) -> bool:
        source, target = self._entry(path), self._entry(to)
        if not os.path.lexists(source):
            return False
        _make_parent(target)
        _rename(source, target)
        for folder in (target.parent, source.parent):
            _sync(folder)
        return True

    def take(self, source: Store, source_path: str, path: str, *, link: bool) -> Transfer:
        if isinstance(source, LocalStore):
            with source.open(source_path) as file, self.stage(path) as staged:
                if file.clone_into(staged.stream.fileno()):
                    staged.publish()
                    return "cloned"
            if link and _link(file.location.resolve(), self._entry(path)):
                return "linked"
        return super().take(source, source_path, path, link=link)

    def can_link(self, source: Store) -> bool:
        device = self._nearest_folder().stat().st_dev
        return isinstance(source, LocalStore) and source.root.stat().st_dev == device

    def count_names(self, path: str) -> int:
        return self._locate(path).stat().st_nlink if self.kind(path) == "file" else 1

    def _locate(self, path: str) -> Path:
        """Return a path to read or write through."""
        location = self._entry(path)
        if path and location.is_symlink():
            require_inside(self.root, location)
        return location

    def _entry(self, path: str) -> Path:
        """Return a path to create, rename or remove: it may itself be any link."""
        folder = path.rpartition("/")[0]
        if folder not in self._inside:
            self._locate(folder)
            self._inside.add(folder)
        return self.root / path

    def _nearest_folder(self) -> Path:
        """The cache's folder, or its nearest ancestor that exists."""
        return next(folder for folder in (self.root, *self.root.parents) if folder.exists())


class _LinkedFile(StagedFile):
    def __init__(self, staging: Path, path: str, target: Path) -> None:
        super().__init__(staging, path)
        self._target = target

    def _uncached_appender(self) -> Appender:
        if any(kind in _DIRECT_FILE_SYSTEMS for kind, _ in _mounts_of(self.location)):
            return DirectAppender(self.stream, self.location)
        return Appender(self.stream)

    def publish(self) -> bool:
        # Through the descriptor that wrote: another may not be told of a failed write-back.
        self.stream.flush()
        os.fsync(self.stream.fileno())
        self.stream.close()
        _make_parent(self._target)
        try:
            os.link(self.location, self._target)
        except OSError as error:
            if self._target.exists():
                # NFS can report a failure for a link that it made.
                if not (self.location.exists() and self.location.samefile(self._target)):
                    return False
            elif error.errno in _UNSUPPORTED:
                # Atomic but not exclusive. Racing writers of one plan hold equal files.
                _rename(self.location, self._target)
            else:
                raise
        _sync(self._target.parent)
        return True


def _is_mountpoint_s3(folder: Path) -> bool:
    """Detect it without writing, for a dry run. Similar mounts fail at their first rename."""
    return any(source == b"mountpoint-s3" for _, source in _mounts_of(folder))


def _mounts_of(location: Path) -> list[tuple[bytes, bytes]]:
    """Return the type and the source of each mount of a path's device. Only Linux tells."""
    try:
        device, mounts = location.stat().st_dev, _MOUNTS.read_bytes().splitlines()
    except OSError:
        return []
    # The third field is the device, and the last is the mount's options.
    wanted = b"%d:%d" % (os.major(device), os.minor(device))
    return [(fields[-3], fields[-2]) for fields in map(bytes.split, mounts) if fields[2] == wanted]


def _rename(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise StorageError(
            f"The file system of {target.parent} does not rename files ({error.strerror}), so "
            f"none can be published atomically. {_USE_A_URL}"
        ) from None


def _link(source: Path, target: Path) -> bool:
    """Return False where there can be no link: on another device, or to another user's file."""
    _make_parent(target)
    _sync(source)
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno in (*_UNSUPPORTED, errno.EXDEV, errno.EMLINK):
            return False
        if not target.exists():
            raise
    _sync(target.parent)
    return True


def _make_parent(location: Path) -> None:
    if not location.parent.exists():
        _make_parent(location.parent)
        location.parent.mkdir(exist_ok=True)
        _sync(location.parent.parent)


def _sync(location: Path) -> None:
    descriptor = os.open(location, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some mounts cannot sync a folder, and read-only ones nothing.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EROFS):
            raise
    finally:
        os.close(descriptor)
