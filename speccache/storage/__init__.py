"""A cache's folder, on a file system or at a URL: ranged reads, and create-if-absent."""

import os

from speccache.errors import UsageError
from speccache.storage.base import StagedFile, Store
from speccache.storage.file import File, LocalFile, MemoryFile
from speccache.storage.local import LocalStore
from speccache.storage.locations import is_url, require_no_credentials
from speccache.storage.range_cache import RangeCache

__all__ = ["File", "LocalFile", "MemoryFile", "RangeCache", "StagedFile", "Store", "open_store"]


def open_store(location: str | os.PathLike[str], ranges: RangeCache | None = None) -> Store:
    name = require_no_credentials(os.fspath(location))
    if is_url(name):
        # Imported here, so that local paths never load fsspec.
        from speccache.storage.remote import RemoteStore

        return RemoteStore(name, ranges)
    if ranges is not None:
        raise UsageError(f"local_cache keeps what is read from a URL. Leave it out for {name}.")
    return LocalStore(name)
