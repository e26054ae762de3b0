"""Replaces damaged files. No file is changed until its replacement has been verified."""

import contextlib
import datetime
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.documents import HeadDocument, Manifest, Merge, Plan, seal
from speccache.format.model import FileEntry
from speccache.reading import folder
from speccache.reading.description import ShardDescription
from speccache.reading.folder import reading
from speccache.repairing.damage_report import DamageReport, describe
from speccache.repairing.expected_contents import DERIVED, ExpectedContents, ExpectedShard
from speccache.storage import Store
from speccache.writing import finish

#: The original digest of a cache that has lost its manifest.
_DIGEST = f"{paths.REPAIR}/digest"


@dataclass(frozen=True)
class Replacement:
    store: Store
    path: str
    #: Where the file came from, for the report.
    how: str

    def describe(self, shard: ExpectedShard) -> ShardDescription:
        return describe(self.store, self.path, shard)

    def entry(self, path: str) -> FileEntry:
        """Return the file's size and checksum, as a manifest would list them under `path`."""
        with reading(self.store, self.path), self.store.open(self.path) as file:
            return file.entry().model_copy(update={"path": path})

    def matches(self, path: str, entry: FileEntry) -> bool:
        with contextlib.suppress(DamagedFileError):
            return self.entry(path) == entry
        return False


class Quarantine:
    """The folder in which one repair keeps the files that it replaces."""

    def __init__(self, store: Store) -> None:
        self._store = store
        now = datetime.datetime.now(datetime.UTC)
        self.folder = f"{paths.SET_ASIDE}/{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"
        self.kept: list[str] = []

    def keep(self, path: str) -> None:
        target = f"{self.folder}/{path.removeprefix(f'{paths.RUNS}/')}"
        if self._store.move(path, target):
            self.kept.append(target)


class FileReplacer:
    """Tracks the files that are still damaged, and replacements that need a new manifest."""

    def __init__(self, report: DamageReport, damage: Iterable[str], quarantine: Quarantine) -> None:
        self.report = report
        self.expected = expected = report.expected
        self._store = expected.store
        self.quarantine = quarantine
        damage = list(damage)
        self._must_derive = any(path in DERIVED for path in damage)
        #: The damaged files that have no replacement yet.
        self.wanted = [path for path in damage if path in expected.shards or path in expected.files]
        self._pending: dict[str, Replacement] = {}
        #: For each replaced file, where its replacement came from.
        self.replaced: dict[str, str] = {}
        self.original_digest = self._remembered_digest() or report.original_digest()

    def remember_digest(self) -> None:
        """Save the digest if it is known only from files that are about to be replaced."""
        if self.expected.manifest is None and self.original_digest:
            self._store.overwrite(_DIGEST, self.original_digest.encode())

    def rebuild_documents(self) -> None:
        """Write the documents that only repeat the manifest."""
        manifest = self.expected.manifest
        if manifest is None:
            return
        documents = {}
        if manifest.head and (weights := manifest.file(paths.WEIGHTS)):
            documents[paths.HEAD] = seal(HeadDocument(head=manifest.head, weights=weights))
        if len(manifest.plans) > 1:
            merge = Merge(plans=tuple(self.expected.plans), numbered_ids=manifest.numbered_ids)
            documents[paths.MERGE] = seal(merge)
        for path in documents.keys() & self.wanted:
            self._store.overwrite(f"{paths.REPAIR}/{path}", documents[path])
            self.accept(path, Replacement(self._store, f"{paths.REPAIR}/{path}", "rebuilt"))

    def take_from(self, backup: ExpectedContents, *, any_values: bool) -> None:
        """Take intact files from a backup, or from a cache that is related by a merge."""
        offered = {(shard.plan, shard.number): shard.path for shard in backup.shards.values()}
        plans = {self.expected.plan_path(plan): backup.plan_path(plan) for plan in backup.plans}
        for path in list(self.wanted):
            shard = self.expected.shards.get(path)
            found = offered.get((shard.plan, shard.number)) if shard else plans.get(path, path)
            candidate = Replacement(backup.store, found or path, f"copied from {backup.store.name}")
            if shard:
                is_intact = found and not self.report.shard_problem(backup.store, found, shard)
                if is_intact and (any_values or self.is_original(path, candidate)):
                    self.accept(path, candidate)
            elif self._is_exact(path, candidate) or (
                self.expected.files.get(path, False) is None
                and backup.plans.keys() & self.expected.plans.keys()
                and backup.files.get(candidate.path) is not None
                and not backup.file_problem(candidate.path)
            ):
                self.accept(path, candidate)

    def is_original(self, path: str, candidate: Replacement) -> bool:
        """Whether an intact file has the values that were lost, as far as those are known."""
        if (shard := self.expected.shards.get(path)) is None:
            return self.expected.files[path] is None or self._is_exact(path, candidate)
        hashes = [record.hash for record in candidate.describe(shard).records]
        if (before := self.report.original_hashes(shard)) is None:
            return shard.entry is None or self._is_exact(path, candidate)
        return before == hashes

    def accept(self, path: str, candidate: Replacement) -> None:
        """Accept an intact file. If it matches the manifest, it is installed at once."""
        self.wanted.remove(path)
        if self._is_exact(path, candidate):
            self._install(path, candidate)
            return
        self._pending[path] = candidate
        if path == paths.WEIGHTS and paths.HEAD in self.expected.files.keys() - self.wanted:
            # It holds the weights' checksum, so it changes with them.
            self._pending[paths.HEAD] = Replacement(candidate.store, paths.HEAD, candidate.how)

    def plan(self, plan_id: str) -> Plan | None:
        path = self.expected.plan_path(plan_id)
        with contextlib.suppress(DamagedFileError):
            if path not in self.wanted:
                source = self._source(path)
                plan = folder.read_plan(source.store, source.path)
                count = sum(shard.plan == plan_id for shard in self.expected.shards.values())
                return plan if (plan.id, len(plan.shards)) == (plan_id, count) else None
        return None

    @contextlib.contextmanager
    def new_manifest(self) -> Iterator[tuple[Manifest, finish.DerivedFiles] | None]:
        """Yield the manifest for the replacements, or None if the current one is still valid."""
        expected = self.expected
        if not self._must_derive and not self._pending:
            yield None
            return
        descriptions = (self._source(s.path).describe(s) for s in expected.shards.values())
        with finish.derive(self._store, expected.contents.fields, descriptions) as derived:
            files = [derived.index.entry(), derived.rejects.entry()]
            for path, entry in expected.files.items():
                known = None if path in self._pending else entry
                files.append(known or self._source(path).entry(path))
            head = expected.manifest.head if expected.manifest else None
            if paths.HEAD in self._pending or (paths.HEAD in expected.files and head is None):
                source = self._source(paths.HEAD)
                head = folder.read_document(source.store, source.path, HeadDocument).head
            manifest = derived.manifest(expected.contents, expected.plans.values(), head, files)
            yield manifest.model_copy(update={"numbered_ids": expected.numbered_ids}), derived

    def changed_samples(self) -> Iterator[tuple[ExpectedShard, int, int]]:
        """Yield each replacement that has other values, with its changed and total samples."""
        for shard in self.expected.shards.values():
            if shard.path in self._pending and (before := self.report.original_hashes(shard)):
                now = {record.hash for record in self._source(shard.path).describe(shard).records}
                if changed := sum(sample not in now for sample in before):
                    yield shard, changed, len(before)

    def publish(self, manifest: Manifest, derived: finish.DerivedFiles) -> None:
        stays = self.expected.published and manifest == self.expected.manifest
        if not stays:
            self.withdraw_manifest()
        for path, candidate in self._pending.items():
            self._install(path, candidate)
        for staged in (derived.index, derived.rejects):
            if not self._source(staged.path).matches(staged.path, staged.entry()):
                self.quarantine.keep(staged.path)
                finish.publish_or_match(self._store, staged)
                self.replaced[staged.path] = "rebuilt"
        if not stays:
            self._store.remove(paths.PREPARED, paths.PREPARED_NAME)
            finish.publish_bytes(self._store, paths.MANIFEST, seal(manifest))
            self.replaced[paths.MANIFEST] = "rebuilt"

    def withdraw_manifest(self) -> None:
        """Make the cache incomplete. The next repair still finds what it was."""
        if self.expected.published:
            self.quarantine.keep(paths.WITHDRAWN)
            self._store.move(paths.MANIFEST, paths.WITHDRAWN)
        else:
            self.quarantine.keep(paths.MANIFEST)

    def _install(self, path: str, candidate: Replacement) -> None:
        self.quarantine.keep(path)
        # A backup is not hard-linked, or later corruption would reach both copies.
        is_ours = candidate.store.address.startswith(f"{self._store.address}/{paths.REPAIR}/")
        self._store.take(candidate.store, candidate.path, path, link=is_ours)
        self.replaced[path] = candidate.how

    def _is_exact(self, path: str, candidate: Replacement) -> bool:
        if shard := self.expected.shards.get(path):
            return bool(shard.entry) and candidate.describe(shard).entry == shard.entry
        entry = self.expected.files[path]
        return entry is not None and candidate.matches(path, entry)

    def _source(self, path: str) -> Replacement:
        """Return the file that the repaired cache will have at `path`."""
        return self._pending.get(path) or Replacement(self._store, path, "kept")

    def _remembered_digest(self) -> str | None:
        if self.expected.manifest is None and self._store.exists(_DIGEST):
            return self._store.read(_DIGEST, 32).decode(errors="replace")
        return None


def borrow_manifest(store: Store, backups: Iterable[ExpectedContents]) -> None:
    """If the cache has lost its digest, take the manifest of a backup that matches its shards."""
    whole = [backup.manifest for backup in backups if backup.manifest is not None]
    own = None
    with contextlib.suppress(DamagedFileError):
        own = ExpectedContents.read(store) if whole else None
    if own is not None and DamageReport(own).original_digest():
        return
    for manifest in whole:
        borrowed = ExpectedContents.of(store, manifest, published=False)
        if own is not None and list(own.plans) != list(borrowed.plans):
            continue
        # Another run of the same plan may have other values, and is no copy.
        matches = _matching_shards(borrowed)
        if all(matches) and (matches or own is not None):
            store.overwrite(paths.WITHDRAWN, seal(manifest))
            return


def _matching_shards(expected: ExpectedContents) -> list[bool]:
    """Return, for each readable shard, whether it matches its manifest entry."""
    matches = []
    for shard in expected.shards.values():
        with contextlib.suppress(DamagedFileError):
            matches.append(describe(expected.store, shard.path, shard).entry == shard.entry)
    return matches
