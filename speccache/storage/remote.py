"""A cache at an fsspec URL."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from speccache.errors import DamagedFileError, StorageError
from speccache.format import paths
from speccache.reporting import format_bytes
from speccache.storage.base import StagedFile, Store, Transfer, is_orphan, staged_name
from speccache.storage.connection import GCS, S3, RetryingFileSystem
from speccache.storage.file import File
from speccache.storage.range_cache import RangeCache
from speccache.storage.remote_file import RemoteFile

# By default s3fs would hold 500 MiB of an upload in memory.
_S3_PART_BYTES, _S3_PARTS_AT_ONCE = 16 << 20, 8
_S3_MAX_PARTS = 10_000
# What a listing may say of a file's version. Others, such as the time of access, change by reading.
_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "mtime", "modify", "created", "size")


class RemoteStore(Store):
    def __init__(
        self, url: str, ranges: RangeCache | None, connection: RetryingFileSystem | None = None
    ) -> None:
        self.name = self.address = url if url.endswith("://") else url.rstrip("/")
        self.scratch = None
        self._connection = connection or RetryingFileSystem(self.name)
        self._ranges = ranges
        if ranges is not None:
            ranges.prepare()

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        info = self._info(path)
        return None if info is None else "folder" if info["type"] == "directory" else "file"

    def size(self, path: str) -> int:
        return self.open(path).size

    def names(self, folder: str = "") -> list[str]:
        return sorted(self._list(folder))

    def stamps(self, folder: str, pattern: re.Pattern[str]) -> dict[str, int]:
        return {
            name: hash(str([info.get(key) for key in _VERSION_KEYS]))
            for name, info in self._list(folder).items()
            if pattern.fullmatch(name)
        }

    def open(self, path: str, size: int | None = None) -> File:
        if size is None:
            info = self._info(path)
            if info is None:
                raise DamagedFileError(path, "is missing")
            if info["type"] == "directory" or info["size"] is None:
                raise DamagedFileError(path, "is not a regular file")
            size = int(info["size"])
        return RemoteFile(self._connection, path, size, self._ranges)

    def free_bytes(self) -> None:
        return None

    def file_in_the_way(self) -> str | None:
        return self.name if self.kind("") == "file" else None

    def staging_room(self) -> int:
        return shutil.disk_usage(tempfile.gettempdir()).free

    def write_refusal(self, largest_file: int) -> str | None:
        if (free := self.staging_room()) < largest_file:
            return (
                f"Files wait in {tempfile.gettempdir()} for their upload, which takes "
                f"{format_bytes(largest_file)}, and {format_bytes(free)} is free there. Set "
                "TMPDIR to a folder with room for a shard of each rank or worker that uses it."
            )
        return None

    def stage(self, path: str) -> StagedFile:
        return _Upload(self, path)

    def overwrite(self, path: str, data: bytes) -> None:
        with self.stage(path) as staged:
            staged.stream.write(data)
            staged.stream.close()
            self.upload(staged.location, path, replace=True)

    def receive(self, file: File, verify: Callable[[File], None]) -> bool:
        # A file that is on a disk already needs no temporary copy.
        with file.on_disk() as local:
            verify(local)
            return self.upload(local.location, file.name)

    def upload(self, source: Path, path: str, *, replace: bool = False) -> bool:
        """Return False if a file of that name was there first, perhaps from an earlier attempt."""
        key = self._key(path)

        def put_object(client: Any) -> bool:
            if replace:
                client.put_file(str(source), key)
                return True
            # Also a guard where a server ignores the condition.
            if _is_there(client, key):
                return False
            options = _s3_parts(source.stat().st_size) if self._connection.protocol in S3 else {}
            try:
                client.put_file(str(source), key, mode="create", **options)
            except Exception as error:
                # Servers word a refusal in many ways, so check whether the file exists.
                if _is_there(client, key):
                    return False
                if isinstance(error, FileNotFoundError):
                    raise OSError("the server has dropped the upload") from None
                raise
            return True

        def put_and_rename(client: Any) -> bool:
            # Atomic but not exclusive. Racing writers of one plan hold equal files.
            staged = self._key(f"{paths.STAGING}/{staged_name()}")
            for target in (staged, key):
                client.makedirs(target.rpartition("/")[0], exist_ok=True)
            try:
                client.put_file(str(source), staged)
                if not replace and _is_there(client, key):
                    return False
                client.mv(staged, key)
                return True
            finally:
                with contextlib.suppress(Exception):
                    client.rm_file(staged)

        put = put_object if self._connection.is_object_store else put_and_rename
        try:
            return self._connection.call(f"write {path}", put)
        except FileNotFoundError:
            raise StorageError(
                f"Could not write {path} at {self.name}: the bucket or a parent folder does not "
                "exist. Create it, or check the URL."
            ) from None

    def remove(self, folder: str, pattern: re.Pattern[str] | None = None) -> None:
        if pattern is not None:
            self._delete(folder, list(filter(pattern.fullmatch, self.names(folder))))
        # An object store has no folders, and rmdir would remove a bucket.
        if not self._connection.is_object_store and not self.names(folder):
            with contextlib.suppress(OSError):
                self._connection.call("remove a folder", lambda c: _rmdir(c, self._key(folder)))

    def delete(self, path: str) -> None:
        # Not `_delete`: S3 answers a bulk deletion with success even where it refuses every key.
        with contextlib.suppress(FileNotFoundError):
            self._connection.call(f"remove {path}", lambda client: client.rm_file(self._key(path)))

    def remove_abandoned(self, older_than: float = 0) -> None:
        folder = Path(tempfile.gettempdir())
        for name in filter(is_orphan, os.listdir(folder)):  # noqa: PTH208
            with contextlib.suppress(OSError):
                (folder / name).unlink()
        if not self._connection.is_object_store:
            self._delete(paths.STAGING, list(filter(is_orphan, self.names(paths.STAGING))))
        elif older_than and self._connection.protocol in S3:
            self._connection.call("abort unfinished uploads", self._abort_needless_uploads)

    def remove_tree(self, folder: str) -> None:
        entries = self._list(folder)
        folders = {name for name, info in entries.items() if info["type"] == "directory"}
        for name in folders:
            self.remove_tree(f"{folder}/{name}")
        self._delete(folder, sorted(entries.keys() - folders))
        self.remove(folder)

    def move(self, path: str, to: str) -> bool:
        if self.kind(path) != "file":
            return False
        self.take(self, path, to, link=True)
        self.delete(path)
        return True

    def take(self, source: Store, source_path: str, path: str, *, link: bool) -> Transfer:
        if not (isinstance(source, RemoteStore) and self.can_link(source)):
            return super().take(source, source_path, path, link=link)

        def copy_on_the_server(client: Any) -> None:
            # Atomic but not exclusive. Racing writers hold equal files.
            if not _is_there(client, self._key(path)):
                client.cp_file(source._key(source_path), self._key(path))

        try:
            self._connection.call(f"copy {source_path}", copy_on_the_server)
        except FileNotFoundError:
            raise DamagedFileError(source_path, "is missing") from None
        return "copied"

    def can_link(self, source: Store) -> bool:
        # Not on Azure, whose copy may still be under way when adlfs returns.
        return (
            isinstance(source, RemoteStore)
            and self._connection.protocol in S3 | GCS
            and self._connection.protocol == source._connection.protocol
        )

    def _abort_needless_uploads(self, client: Any) -> None:
        """Abort killed uploads of files that exist by now: their parts are hidden but billed."""
        bucket, prefix, _ = client.split_path(self._connection.root)
        # A directory bucket takes only prefixes that end in a slash.
        prefix = f"{prefix}/".lstrip("/")
        large = (f"{paths.SHARDS}/", paths.WEIGHTS, paths.INDEX, paths.REJECTS)
        ours = tuple(prefix + path for path in large)
        listing = client.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in listing.get("Uploads", ()):
            key, number = upload["Key"], upload["UploadId"]
            if key.startswith(ours) and _is_there(client, f"{bucket}/{key}"):
                with contextlib.suppress(FileNotFoundError):
                    client.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=key, UploadId=number
                    )

    def _key(self, path: str) -> str:
        return self._connection.root if path in ("", ".") else f"{self._connection.root}/{path}"

    def _info(self, path: str) -> dict[str, Any] | None:
        # Not fsspec's `exists`, which takes any error for absence.
        try:
            task = f"look up {path or 'the cache'}"
            return dict(self._connection.call(task, lambda client: client.info(self._key(path))))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _list(self, folder: str) -> dict[str, dict[str, Any]]:
        key = self._key(folder)
        try:
            task = f"list {folder or 'the cache'}"
            entries = self._connection.call(task, lambda client: client.ls(key, detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {
            entry["name"].rstrip("/").rpartition("/")[2]: entry
            for entry in entries
            if entry["name"].strip("/") != key.strip("/")
        }

    def _delete(self, folder: str, names: list[str]) -> None:
        keys = [self._key(f"{folder}/{name}".lstrip("/")) for name in names]

        def delete(client: Any) -> None:
            if self._connection.protocol in S3 and not re.search(r"[*?[]", self._key(folder)):
                # One request for a thousand. But `rm` would take those characters as a pattern.
                client.rm(keys)
                return
            for key in keys:
                with contextlib.suppress(FileNotFoundError):
                    client.rm_file(key)

        if keys:
            self._connection.call(f"remove files from {folder}", delete)


class _Upload(StagedFile):
    """Written to a local disk first: an open remote file is published by whatever closes it."""

    def __init__(self, store: RemoteStore, path: str) -> None:
        super().__init__(Path(tempfile.gettempdir()), path, 0o600)
        self._store = store

    def publish(self) -> bool:
        self.stream.close()
        return self._store.upload(self.location, self.path)


def _s3_parts(size: int) -> dict[str, int]:
    part_bytes = max(_S3_PART_BYTES, -(-size // _S3_MAX_PARTS))
    return {"chunksize": part_bytes, "max_concurrency": _S3_PARTS_AT_ONCE}


def _is_there(client: Any, key: str) -> bool:
    try:
        client.info(key)
    except FileNotFoundError:
        return False
    return True


def _rmdir(client: Any, key: str) -> None:
    # Another writer may have filled it again, which is nothing to retry.
    with contextlib.suppress(Exception):
        client.rmdir(key)
