"""A cache's folder, on a file system or at a URL: ranged reads, and create-if-absent."""

import os

from speccache.errors import UsageError
from speccache.extras import require_extra
from speccache.reporting import Reporter
from speccache.storage.base import StagedFile, Store
from speccache.storage.file import File, LocalFile, MemoryFile
from speccache.storage.local import LocalStore
from speccache.storage.locations import is_hub_repository, is_url, require_no_credentials
from speccache.storage.range_cache import RangeCache

__all__ = [
    "File",
    "LocalFile",
    "MemoryFile",
    "RangeCache",
    "StagedFile",
    "Store",
    "open_snapshot",
    "open_store",
]


def open_store(location: str | os.PathLike[str], ranges: RangeCache | None = None) -> Store:
    name = require_no_credentials(os.fspath(location))
    if is_url(name):
        # Imported here, so that local paths never load fsspec.
        from speccache.storage.remote import RemoteStore

        return RemoteStore(name, ranges)
    if ranges is not None:
        raise UsageError(f"local_cache keeps what is read from a URL. Leave it out for {name}.")
    return LocalStore(name)


def open_snapshot(
    location: str | os.PathLike[str],
    ranges: RangeCache | None = None,
    *,
    reporter: Reporter | None = None,
    may_be_absent: bool = False,
) -> Store:
    """As `open_store`, but a repository on the Hub is read at one commit, however its branch moves.

    Such a store never sees what others publish, so it is not for ranks that wait for each other.
    """
    name = require_no_credentials(os.fspath(location))
    if not is_hub_repository(name):
        return open_store(name, ranges)
    require_extra("hub", "hf://")
    from speccache.storage.hub import HubStore

    store = HubStore(name, ranges, reporter or Reporter())
    if not may_be_absent:
        store.require_repository()
    return store
