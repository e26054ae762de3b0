"""Tells what a folder holds, from its documents and listings alone."""

import contextlib
import errno
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath

from speccache.errors import (
    DamagedCacheError,
    DamagedFileError,
    IncompleteCacheError,
    NotACacheError,
    SpeccacheError,
    StorageError,
    remedy_for,
)
from speccache.format import paths
from speccache.format.documents import (
    AnyDocument,
    Manifest,
    Plan,
    is_ours,
    require_known_codec,
    unseal,
)
from speccache.format.hashing import checksum
from speccache.format.limits import MAX_DOCUMENT_BYTES
from speccache.format.model import FileEntry
from speccache.storage import File, Store

#: The name of our own format, for `--from` and `--to`.
OURS = "speccache"
HOW_TO_FINISH = (
    "Run the same `speccache capture`, `convert`, `copy`, `merge` or `repair --salvage` command "
    "again: it resumes where it stopped."
)
HOW_TO_FOLLOW = (
    "Its capture has a --window, and keeps only some shards at a time. Read it with "
    "Dataset(path, follow=True) or `speccache train --follow`. For a complete cache, run the "
    "capture again with a --window that holds everything."
)
HOW_TO_REPAIR = "`speccache repair` replaces only the damaged files, and keeps the digest."


def read_document(store: Store, path: str, kind: type[AnyDocument]) -> AnyDocument:
    return unseal(store.read(path, MAX_DOCUMENT_BYTES), kind, path)


def read_plan(store: Store, path: str = paths.PLAN) -> Plan:
    plan = read_document(store, path, Plan)
    require_known_codec(plan.codec, path)
    return plan


def read_manifest(store: Store) -> Manifest:
    """Return the manifest of a complete cache, or say what the folder is instead."""
    require_cache(store)
    if not store.exists(paths.MANIFEST):
        raise IncompleteCacheError(
            f"{store.name} is incomplete: {describe_progress(store)}. {how_to_finish(store)}"
        )
    return read_manifest_at(store, paths.MANIFEST)


def read_manifest_at(store: Store, path: str) -> Manifest:
    manifest = read_document(store, path, Manifest)
    plans = {plan.id for plan in manifest.plans}
    for shard in manifest.shards:
        require_known_codec(shard.codec, shard.path)
        if shard.plan not in plans:
            raise DamagedFileError(path, f"does not list the plan of {shard.path}")
    listed = manifest.sizes()
    if len(listed) < len(manifest.files) + len(manifest.shards):
        raise DamagedFileError(path, "lists a file twice")
    for name in listed:
        if name.partition("/")[0] in (paths.MANIFEST, paths.RUNS, paths.PREPARED):
            raise DamagedFileError(path, f"lists {name}, which can be no file of a cache")
    return manifest


def how_to_finish(store: Store) -> str:
    """Give the remedy for a cache that has no manifest."""
    if has_window(store):
        return HOW_TO_FOLLOW
    if store.exists(paths.WITHDRAWN) or store.exists(paths.INDEX):
        return (
            f"`speccache repair {shlex.quote(store.name)}` rebuilds a lost manifest, and resumes "
            "a repair that was interrupted."
        )
    return HOW_TO_FINISH


def has_window(store: Store) -> bool:
    """Whether the folder holds a capture that may evict its shards."""
    try:
        return read_plan(store).has_window
    except DamagedFileError:
        require_present(store)
        return False


def read_listed(
    store: Store, manifest: Manifest, path: str, limit: int = MAX_DOCUMENT_BYTES
) -> bytes:
    """Return a file that the manifest lists, checked against it."""
    entry = listed_entry(manifest, path)
    if entry.bytes > limit:
        raise DamagedFileError(path, f"has {entry.bytes:,} bytes; the limit is {limit:,}")
    return read_verified(store, path, entry)


def read_verified(store: Store, path: str, entry: FileEntry) -> bytes:
    """Return the file at `path`, which must have the entry's size and checksum."""
    with store.open(path) as file:
        file.require_size(entry.bytes)
        data = file.read(0, file.size)
    if checksum(data) != entry.checksum:
        raise DamagedFileError(path, "fails its checksum")
    return data


def listed_entry(manifest: Manifest, path: str) -> FileEntry:
    entry = manifest.file(path)
    if entry is None:
        raise DamagedFileError(paths.MANIFEST, f"does not list {path}")
    return entry


def verify_file(store: Store, entry: FileEntry) -> None:
    with store.open(entry.path) as file:
        verify_open_file(file, entry)


def verify_open_file(file: File, entry: FileEntry) -> None:
    file.require_size(entry.bytes)
    if file.entry() != entry:
        raise DamagedFileError(entry.path, "fails its checksum")


def missing_files(store: Store, manifest: Manifest) -> list[str]:
    """Return the listed files that are gone, at the cost of one listing per folder."""
    listed = manifest.sizes()
    folders = {PurePosixPath(path).parent for path in listed}
    present = {str(folder / name) for folder in folders for name in store.names(str(folder))}
    # Not every server lists its folders.
    return [path for path in listed if path not in present and not store.exists(path)]


def require_all_files(store: Store, manifest: Manifest) -> None:
    if missing := missing_files(store, manifest):
        others = f", as are {len(missing) - 1:,} more files" if missing[1:] else ""
        raise DamagedFileError(missing[0], f"is missing{others}")


def published_shards(store: Store) -> set[int]:
    matches = map(paths.SHARD_NAME.fullmatch, store.names(paths.SHARDS))
    return {int(match[1]) for match in matches if match}


def shard_sizes(store: Store) -> dict[int, int]:
    """Return the published shards' sizes, without those that a window evicts meanwhile."""
    sizes = {}
    for number in sorted(published_shards(store)):
        try:
            sizes[number] = store.size(paths.shard(number))
        except (FileNotFoundError, DamagedFileError):
            if store.exists(paths.shard(number)):
                raise
    return sizes


def holds_document(store: Store, path: str) -> bool:
    try:
        with store.open(path) as file:
            return is_ours(file.read(0, min(file.size, 1 << 20)))
    except DamagedFileError:
        return False


def require_cache(store: Store) -> None:
    """Raise NotACacheError unless the folder holds a cache, complete or not."""
    if any(holds_document(store, path) for path in (paths.MANIFEST, paths.PLAN, paths.MERGE)):
        return
    kind = store.kind("")
    if kind is None:
        raise NotACacheError(f"{store.name} does not exist. Give the folder that --out named.")
    if kind == "file":
        raise NotACacheError(f"{store.name} is a file. Give the cache's folder.")
    if not any(map(paths.RUN_NAME.fullmatch, store.names(paths.RUNS))):
        raise NotACacheError(
            f"{store.name} is not a speccache cache, and is not recognised as another kind that "
            "can be used here: it has no manifest.json or plan.json of this format. Give the "
            "folder that --out named. If another tool wrote it, see `speccache convert --help`."
        )


def describe_progress(store: Store) -> str:
    if store.exists(paths.MERGE):
        return f"{len(published_shards(store)):,} shards are merged, and there is no manifest.json"
    if not store.exists(paths.PLAN):
        return "its capture has not finished preparing the data"
    planned = range(len(read_plan(store).shards))
    done = len(published_shards(store).intersection(planned))
    return f"{done:,} of {len(planned):,} shards are written, and there is no manifest.json"


def damage_error(store: Store, error: DamagedFileError) -> DamagedCacheError:
    """Add the folder and the remedy to an error met while reading."""
    require_present(store)
    return DamagedCacheError(
        f"{store.name}/{error}. `speccache validate {shlex.quote(store.name)}` lists all damage. "
        + HOW_TO_REPAIR
    )


def require_present(store: Store) -> None:
    """Tell a lost mount, which takes all files with it, from a cache that has lost some."""
    if not (store.exists(paths.MANIFEST) or store.exists(paths.PLAN) or store.names()):
        raise StorageError(
            f"All files of {store.name} vanished while it was read. If its storage is down or "
            "unmounted, try again once that is back."
        )


@contextlib.contextmanager
def reading(store: Store, path: str) -> Iterator[None]:
    """Turn an I/O error into a StorageError that names the file. It does not mean corruption."""
    try:
        yield
    except DamagedFileError:
        require_present(store)
        raise
    except (SpeccacheError, PermissionError):
        raise
    except OSError as error:
        if error.errno is None:
            raise
        if error.errno in (errno.EIO, errno.EBADMSG):
            remedy = (
                "Check the disk or the mount, and try again. If this one file stays unreadable, "
                "move it out of the cache and run `speccache repair`."
            )
        else:
            remedy = f"{remedy_for(error)}, and try again."
        failure = StorageError(f"{store.name}/{path} could not be read: {error.strerror}. {remedy}")
        failure.errno = error.errno
        raise failure from None


@contextlib.contextmanager
def as_damage(path: str) -> Iterator[None]:
    """Treat a bad sector as corruption. This is for a file that is being replaced already."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG):
            raise
        raise DamagedFileError(path, f"cannot be read ({error.strerror})") from None
