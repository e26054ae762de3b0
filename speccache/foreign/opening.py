"""Choosing the reader for a path."""

import os

from speccache.errors import UsageError
from speccache.foreign.declared import Declared
from speccache.foreign.finding import is_foreign
from speccache.foreign.reader import ForeignReader, damage_error, require_declared_layers
from speccache.reading.cache import Cache
from speccache.reading.reader import Reader
from speccache.reading.stored import StoredReader
from speccache.storage import RangeCache
from speccache.storage.locations import is_url


def open_reader(
    path: str | os.PathLike[str],
    declared: Declared,
    *,
    mmap: bool = False,
    local_cache_bytes: float | None = None,
) -> Reader:
    if mmap and is_url(os.fspath(path)):
        raise UsageError("A cache at a URL cannot be mapped. Leave out mmap=True.")
    if not is_foreign(path, declared):
        ranges = RangeCache.at(declared.local_cache, local_cache_bytes)
        stored = StoredReader(Cache(path, ranges), mmap)
        require_declared_layers(stored, declared)
        return stored
    if mmap:
        raise UsageError(
            "Only a speccache cache can be mapped. Convert it, or leave out mmap=True."
        )
    reader = ForeignReader(path, declared)
    if missing := reader.missing_files():
        others = f", as are {len(missing) - 1:,} more files" if missing[1:] else ""
        raise damage_error(reader.folder, missing[0], f"is missing{others}")
    reader.admit()
    return reader
