"""`speccache copy`: copies a cache byte for byte, and publishes only files that it has verified."""

import contextlib
import io
import os
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from speccache.copying.card import CARD, make_card
from speccache.errors import (
    DamagedCacheError,
    DamagedFileError,
    PreflightError,
    StorageError,
    UsageError,
    explaining_stops,
)
from speccache.format import paths
from speccache.format.documents import Manifest, ShardEntry, unseal
from speccache.format.hashing import block_checksum, stream_checksum
from speccache.format.limits import MAX_DOCUMENT_BYTES
from speccache.format.model import FileEntry
from speccache.format.paths import HARMLESS
from speccache.grouping import within_budget
from speccache.reading import folder
from speccache.reading.description import framing_checksum, read_description
from speccache.reporting import Reporter, format_bytes, name_some
from speccache.storage import File, open_snapshot
from speccache.storage.locations import is_hub_repository, is_url, require_apart
from speccache.text import open_text
from speccache.threads import ThreadPool

Entry = FileEntry | ShardEntry
Result = TypeVar("Result")

DEFAULT_WORKERS = 8
# The Hub advises at most this many, since a larger commit may time out.
_COMMIT_FILES = 100
# The remedy for a storage's limits aims at this many shards.
_ADVISED_SHARDS = 5000
#: These say which cache a folder belongs to.
_FIRST = (paths.PLAN, paths.MERGE)
#: Other commands take these as a sign that the weights and the shards are there.
_LAST = (paths.HEAD, paths.INDEX, paths.REJECTS)
_IN_A_REPOSITORY = {CARD, "LICENSE", "LICENSE.md", "LICENSE.txt", ".gitattributes", ".gitignore"}
_NEW_FOLDER = "Give a new or empty folder."


@dataclass(frozen=True)
class Copied:
    """What `copy` did. The counts are of the files that the manifest lists."""

    manifest: Manifest
    #: What opens the copy. On the Hub it names the commit.
    address: str
    copied_files: int
    copied_bytes: int
    #: Those that were there already.
    kept_files: int


def copy(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    card: bool = False,
    workers: int = DEFAULT_WORKERS,
    reporter: Reporter | None = None,
) -> Copied:
    """Copy a complete cache between folders and URLs, such as `s3://` and `hf://`, or resume that.

    Args:
        card: Write a dataset card as README.md, unless the destination has that file.
        workers: How many files are copied at once.
    """
    if not isinstance(workers, int) or workers < 1:
        raise UsageError(f"--workers takes a number from 1 up, not {workers!r}.")
    with explaining_stops(f"The copy of {os.fspath(source)}"):
        return _Copy(source, destination, workers, reporter or Reporter()).run(card)


class _Copy:
    def __init__(
        self,
        source: str | os.PathLike[str],
        destination: str | os.PathLike[str],
        workers: int,
        reporter: Reporter,
    ) -> None:
        self._workers, self._reporter = workers, reporter
        self._source = open_snapshot(source, reporter=reporter)
        try:
            self._manifest = manifest = folder.read_manifest(self._source)
            self._sealed = self._source.read(paths.MANIFEST, MAX_DOCUMENT_BYTES)
            if unseal(self._sealed, Manifest, paths.MANIFEST) != manifest:
                raise StorageError(f"{self._source.name} is being changed. Try again after that.")
            folder.require_all_files(self._source, manifest)
        except DamagedFileError as error:
            raise folder.damage_error(self._source, error) from None
        self._store = open_snapshot(destination, reporter=reporter, may_be_absent=True)
        require_apart(self._source.address, self._store.address)
        self._entries: dict[str, Entry] = {e.path: e for e in manifest.files}
        self._entries |= {shard.path: shard for shard in manifest.shards}
        # They tell a repair how each plan was captured, and `validate` by which release.
        records = filter(paths.RUN_NAME.fullmatch, self._source.names(paths.RUNS))
        self._records = [f"{paths.RUNS}/{name}" for name in records]
        self._total_bytes = sum(manifest.sizes().values())
        self._done_bytes = 0

    def run(self, card: bool) -> Copied:
        store, started = self._store, time.time()
        present = self._require_no_other_contents()
        kept = [path for path in self._entries if path in present]
        missing = [path for path in self._entries if path not in present]
        store.remove_abandoned()
        self._require_room([self._entries[path].bytes for path in missing])
        with self._mapping(self._require_same, kept) as checks:
            for count, _ in enumerate(checks, 1):
                self._reporter.progress("check", count, len(kept), "files")
        self._advance(sum(self._entries[path].bytes for path in kept))

        self._transfer([path for path in missing if path in _FIRST])
        self._write_card(card)
        records = [path for path in self._records if path not in present]
        self._transfer([path for path in missing if path not in _FIRST + _LAST] + records)
        self._transfer([path for path in missing if path in _LAST])
        if lost := folder.missing_files(store, self._manifest):
            raise StorageError(
                f"{name_some(lost)} vanished from {store.name}. Run the same command again."
            )
        if not store.exists(paths.MANIFEST):
            store.publish(paths.MANIFEST, self._sealed)
            store.commit([paths.MANIFEST])
        self._require_no_other_manifest()
        with contextlib.suppress(OSError):  # A finished cache may be read-only.
            store.remove_abandoned(older_than=started)
        size = sum(self._entries[path].bytes for path in missing)
        return Copied(self._manifest, store.address, len(missing), size, len(kept))

    def _require_no_other_contents(self) -> set[str]:
        """Refuse a destination that holds anything else. Return the paths that it has."""
        store = self._store
        if file := store.file_in_the_way():
            raise PreflightError(f"{file} is a file. {_NEW_FOLDER}")
        if store.exists(paths.WITHDRAWN):
            raise PreflightError(
                f"A repair of {store.name} has not finished. Run `speccache repair` on it again, "
                "or give a new folder."
            )
        self._require_no_other_manifest()
        folders = {"", paths.RUNS, *(path.rpartition("/")[0] for path in self._entries)}
        present = {f"{f}/{name}".lstrip("/") for f in folders for name in store.names(f)}
        ours = {paths.MANIFEST, paths.STAGING, *self._entries, *self._records, *folders}
        others = present - ours - HARMLESS - _IN_A_REPOSITORY
        if others and not present.intersection(_FIRST, self._entries):
            raise PreflightError(
                f"{store.name} holds {name_some(sorted(others), 4)}, and was left as it is. "
                + _NEW_FOLDER
            )
        return present

    def _require_no_other_manifest(self) -> None:
        store = self._store
        if store.exists(paths.MANIFEST) and (
            store.size(paths.MANIFEST) != len(self._sealed)
            or store.read(paths.MANIFEST) != self._sealed
        ):
            raise PreflightError(
                f"{store.name} holds another cache: its {paths.MANIFEST} is not that of "
                f"{self._source.name}. It was left as it is. {_NEW_FOLDER}"
            )

    def _require_room(self, sizes: list[int]) -> None:
        store, manifest = self._store, self._manifest
        if cause := store.limit_refusal(manifest.sizes()):
            tokens = -(-manifest.totals.tokens // _ADVISED_SHARDS)
            codec = f" --codec {manifest.shards[0].codec}" if manifest.shards else ""
            raise PreflightError(
                f"{store.name} cannot hold this cache: {cause}. Write it anew with `speccache "
                f"convert {shlex.quote(self._source.name)} NEW --shard-tokens {tokens}{codec}`, "
                "and copy that."
            )
        if (free := store.free_bytes()) is not None and sum(sizes) > free:
            raise PreflightError(
                f"The copy needs {format_bytes(sum(sizes))}, and {store.name} has "
                f"{format_bytes(free)} free. Make room, or give another folder."
            )
        # Only between two URLs do files wait in the temporary folder.
        is_relayed = is_url(self._source.name) and is_url(store.name)
        waiting = sum(sorted(sizes)[-self._workers :]) if is_relayed else 0
        if sizes and (refusal := store.write_refusal(waiting)):
            raise PreflightError(f"{refusal} Or give fewer --workers." if waiting else refusal)

    def _require_same(self, path: str) -> None:
        """Of a shard, read only the tail. It has the checksums of the rest, so it identifies it."""
        entry = self._entries[path]
        try:
            with self._store.open(path) as file:
                if isinstance(entry, ShardEntry):
                    _verify_tail(file, entry)
                else:
                    folder.verify_open_file(file, entry)
        except DamagedFileError as error:
            remedy = "If it is a damaged copy, delete that file. If it is of another cache, give"
            raise PreflightError(
                f"{self._store.name}/{path} is not the file of {self._source.name}: it "
                f"{error.cause}. It was left as it is. {remedy} a new folder."
            ) from None

    def _transfer(self, files: Sequence[str]) -> None:
        """Copy every intact file before reporting damage, so that a repair leaves little to do."""
        damage: list[DamagedFileError] = []

        def arrivals(results: Iterator[DamagedFileError | None]) -> Iterator[str]:
            for path, error in zip(files, results, strict=True):
                if path in self._entries:
                    self._advance(self._entries[path].bytes)
                if error is None:
                    yield path
                elif path in self._entries:
                    folder.require_present(self._source)
                    self._reporter.warn(f"{self._source.name}/{error}. It was not copied.")
                    damage.append(error)

        with self._mapping(self._transfer_file, files) as results:
            for batch in within_budget(arrivals(results), lambda _: 1, _COMMIT_FILES):
                for path in self._entries.keys() & self._store.commit(batch):
                    self._require_same(path)
        if damage:
            name = shlex.quote(self._source.name)
            raise DamagedCacheError(
                f"{self._source.name} is damaged in {name_some(e.file for e in damage)}, so "
                f"{self._store.name} is incomplete. Run `speccache repair {name}`, and then the "
                "same command again: it resumes."
            )

    def _transfer_file(self, path: str) -> DamagedFileError | None:
        entry = self._entries.get(path)
        try:
            with explaining_stops(f"The copy of {path}"), self._source.open(path) as file:
                if entry is not None:
                    file.require_size(entry.bytes)
                is_ours = self._store.receive(file, partial(_verify, entry=entry))
        except DamagedFileError as error:
            return error
        if entry is not None and not is_ours:
            self._require_same(path)
        return None

    def _write_card(self, is_asked: bool) -> None:
        store = self._store
        if is_asked:
            text = make_card(self._manifest, store.name).encode()
        elif self._source.kind(CARD) == "file":
            text = self._read_card()
        else:
            return
        if not store.exists(CARD):
            store.publish(CARD, text)
            store.commit([CARD])
        elif is_asked and store.read(CARD) != text:
            self._reporter.warn(f"{store.name}/{CARD} was kept. Delete it to get a new card.")

    def _read_card(self) -> bytes:
        data = self._source.read(CARD, MAX_DOCUMENT_BYTES)
        if not is_hub_repository(self._store.name):
            return data
        try:
            return open_text(io.BytesIO(data)).read().encode()
        except UnicodeError:
            raise UsageError(
                f"{self._source.name}/{CARD} is not UTF-8, which the Hub needs. Save it as UTF-8."
            ) from None

    def _advance(self, size: int) -> None:
        self._done_bytes += size
        self._reporter.progress("copy", self._done_bytes, self._total_bytes, "bytes")

    @contextlib.contextmanager
    def _mapping(
        self, job: Callable[[str], Result], files: Sequence[str]
    ) -> Iterator[Iterator[Result]]:
        """Give the results in order. After an error, start no further file."""
        pool = ThreadPool(self._workers, "speccache-copy")
        try:
            yield pool.map(job, files)
        finally:
            pool.shutdown(cancel_futures=True)


def _verify(file: File, entry: Entry | None) -> None:
    """Check every stored byte against the manifest, without decoding a value."""
    if isinstance(entry, FileEntry):
        folder.verify_open_file(file, entry)
    elif entry is not None:
        _verify_tail(file, entry)
        shard = read_description(file)
        blocks = {block for record in shard.records for chunk in record.blocks for block in chunk}
        for offset, size, checksum in sorted(blocks):
            if block_checksum(file.read(offset, size)) != checksum:
                raise DamagedFileError(file.name, f"fails its checksum from byte {offset:,} on")
        if framing_checksum(file, shard.records, entry.body_bytes) != shard.header.framing_checksum:
            raise DamagedFileError(file.name, "fails the checksum of its Arrow framing")


def _verify_tail(file: File, entry: ShardEntry) -> None:
    file.require_size(entry.bytes)
    if stream_checksum(file.pieces(entry.body_bytes, file.size)) != entry.tail_checksum:
        raise DamagedFileError(file.name, "fails the checksum of its tail")
