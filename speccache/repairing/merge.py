"""`speccache merge`: joins caches. Where hard links work, it reads and writes no tensor."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from speccache.errors import (
    DamagedCacheError,
    DamagedFileError,
    PreflightError,
    UsageError,
    explaining_stops,
)
from speccache.format import paths
from speccache.format.documents import Manifest, Merge, ShardEntry, seal
from speccache.format.model import FileEntry
from speccache.format.paths import HARMLESS
from speccache.reading import folder
from speccache.reading.cache import Cache
from speccache.reading.conversations import split_id
from speccache.reading.description import ShardDescription, read_description
from speccache.repairing.compatibility import count_duplicates, require_compatible
from speccache.repairing.expected_contents import ExpectedContents
from speccache.reporting import Reporter, format_bytes, name_some
from speccache.storage import Store, open_store
from speccache.storage.locations import require_apart
from speccache.writing import finish


@dataclass(frozen=True)
class Merged:
    """What `merge` made."""

    manifest: Manifest
    #: How many files were cloned, linked and copied by this run.
    transfers: dict[str, int]
    #: Samples that have the tokens of one in an earlier cache.
    duplicates: int


@dataclass(frozen=True)
class _SourceFile:
    """A file of a source, and its path in the merged cache."""

    source: Store
    entry: FileEntry | ShardEntry
    path: str


def merge(
    caches: Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    allow: Iterable[str] = (),
    copy: bool = False,
    reporter: Reporter | None = None,
) -> Merged:
    """Join caches, in this order, into a new one. They are not changed, and may then be deleted.

    Args:
        allow: Members of the identity that may differ, `codec`, or `duplicates`.
        copy: Make no hard links, so that damage to one cache never reaches another.
    """
    reporter = reporter or Reporter()
    locations = [caches] if isinstance(caches, str | os.PathLike) else list(caches)
    if len(locations) < 2:
        raise UsageError(
            "Give at least two caches to merge; in Python as a list, merge([a, b], out)."
        )
    allowed = {allow} if isinstance(allow, str) else set(allow)
    store, sources = open_store(out), [Cache(location) for location in locations]
    for source in sources:
        require_apart(source.store.address, store.address)
    require_compatible(sources, allowed, reporter)
    duplicates = count_duplicates(sources, allowed, reporter)
    if duplicates:
        reporter.warn(f"{duplicates:,} samples have the same tokens as one in an earlier cache.")
    plans = [plan for source in sources for plan in source.manifest.plans]
    wanted = Merge(plans=tuple(plan.id for plan in plans), numbered_ids=_ids_collide(sources))
    files = list(_files(sources))
    entries = ((source.store, entry) for source in sources for entry in source.manifest.shards)
    shards = [_SourceFile(*entry, paths.shard(number)) for number, entry in enumerate(entries)]
    with _explaining(store):
        wanted = _require_free(store, wanted)
        _require_room(store, files + shards, copy)
        store.remove_abandoned()
        if not store.publish(paths.MERGE, seal(wanted)):
            wanted = _require_free(store, wanted)
        if wanted.numbered_ids:
            reporter.note(
                "Some ids occur in two captures, so each id starts with its capture's number."
            )
        for source in sources:
            # They tell a later repair how each plan was captured.
            for name in filter(paths.RUN_NAME.fullmatch, source.store.names(paths.RUNS)):
                with contextlib.suppress(DamagedFileError):
                    store.take(
                        source.store, f"{paths.RUNS}/{name}", f"{paths.RUNS}/{name}", link=False
                    )
        transfers = _transfer(store, files + shards, copy, reporter)
        if copy and (linked := [c.path for c in files + shards if store.count_names(c.path) > 1]):
            reporter.warn(
                f"{name_some(linked)} were hard links already, and were not copied. For "
                "a cache that shares no file, give a new --out."
            )
        first = sources[0].manifest
        with finish.derive(store, first.fields, _descriptions(store, shards)) as derived:
            finish.require_digest_of_withdrawn(store, derived.digest)
            listed = [finish.publish_or_match(store, f) for f in (derived.index, derived.rejects)]
        listed += [finish.publish_bytes(store, paths.MERGE, seal(wanted)), *_checked(store, files)]
        manifest = derived.manifest(first, plans, first.head, listed)
        manifest = manifest.model_copy(update={"numbered_ids": wanted.numbered_ids})
        finish.publish_bytes(store, paths.MANIFEST, seal(manifest))
    return Merged(manifest, transfers, duplicates)


def _ids_collide(sources: Sequence[Cache]) -> bool:
    """Whether two captures have an id in common, apart from the numbers of turns."""
    owners: dict[str, tuple[int, int]] = {}
    for number, source in enumerate(sources):
        ids = source.index.table["id"].to_pylist()
        for plan, name in zip(source.plan_numbers().tolist(), ids, strict=True):
            if owners.setdefault(split_id(name)[0], (number, plan)) != (number, plan):
                return True
    return False


def _files(sources: Sequence[Cache]) -> Iterator[_SourceFile]:
    """Yield every plan, and the target's files from the first cache that has each."""
    seen = set()
    for source in sources:
        expected = ExpectedContents.of(source.store, source.manifest)
        plans = {expected.plan_path(plan): paths.merged_plan(plan) for plan in expected.plans}
        for entry in source.manifest.files:
            path = plans.get(entry.path, entry.path)
            if path not in seen and (entry.path in plans or path.startswith("target/")):
                seen.add(path)
                # The weights take gigabytes, and are checked no more than the shards are.
                if path != paths.WEIGHTS:
                    with source.explaining():
                        folder.verify_file(source.store, entry)
                yield _SourceFile(source.store, entry, path)


def _require_free(store: Store, wanted: Merge) -> Merge:
    """Return the merge to make: one that an earlier version began keeps its ids as they are."""
    if file := store.file_in_the_way():
        raise PreflightError(f"{file} is a file. Give a folder as --out.")
    # List first: the same merge in another process writes merge.json before any other file.
    runs = [f"{paths.RUNS}/{name}" for name in store.names(paths.RUNS)]
    names = {*store.names(), *runs} - HARMLESS - {paths.STAGING}
    if folder.holds_document(store, paths.MERGE):
        if (begun := folder.read_document(store, paths.MERGE, Merge)).plans == wanted.plans:
            return begun
        held = "a merge of other caches, or of these in another order"
    else:
        if not (names := names - {paths.RUNS} if store.kind(paths.RUNS) == "folder" else names):
            return wanted
        held = name_some(sorted(names), 4)
    raise PreflightError(
        f"{store.name} holds {held}, and was left as it is. Give a new or empty folder as --out."
    )


def _require_room(store: Store, files: Sequence[_SourceFile], copy: bool) -> None:
    copied = [c for c in files if copy or not store.can_link(c.source)]
    needed = sum(c.entry.bytes for c in copied if not store.exists(c.path))
    if (free := store.free_bytes()) is not None and needed > free:
        raise PreflightError(
            f"The merge must copy {format_bytes(needed)}, and {store.name} has "
            f"{format_bytes(free)} free. Make room, or give an --out on the caches' own file "
            "system without --copy: links need none."
        )
    if refusal := store.write_refusal(max((c.entry.bytes for c in copied), default=0)):
        raise PreflightError(refusal)


def _transfer(
    store: Store, files: Sequence[_SourceFile], copy: bool, reporter: Reporter
) -> dict[str, int]:
    transfers: Counter[str] = Counter()
    ends = list(itertools.accumulate(file.entry.bytes for file in files))
    for file, done in zip(files, ends, strict=True):
        if not store.exists(file.path):
            transfers[store.take(file.source, file.entry.path, file.path, link=not copy)] += 1
        reporter.progress("merge", done, ends[-1], "bytes")
    return dict(transfers)


def _descriptions(store: Store, shards: Iterable[_SourceFile]) -> Iterator[ShardDescription]:
    for shard in shards:
        with store.open(shard.path) as file:
            description = read_description(file)
        if description.entry != shard.entry.model_copy(update={"path": shard.path}):
            raise DamagedFileError(shard.path, f"is not {shard.source.name}/{shard.entry.path}")
        yield description


def _checked(store: Store, files: Iterable[_SourceFile]) -> Iterator[FileEntry]:
    for file in files:
        assert isinstance(file.entry, FileEntry)
        with store.open(file.path) as opened:
            opened.require_size(file.entry.bytes)
        yield file.entry.model_copy(update={"path": file.path})


@contextlib.contextmanager
def _explaining(store: Store) -> Iterator[None]:
    try:
        with explaining_stops(f"The merge into {store.name}"):
            yield
    except DamagedFileError as error:
        raise DamagedCacheError(
            f"{store.name}/{error}. The caches to merge have all that it holds: give a new --out."
        ) from None
