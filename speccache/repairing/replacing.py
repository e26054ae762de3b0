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
        self._report = report
        self._expected = expected = report.outline
        self._store = expected.store
        self._quarantine = quarantine
        damage = list(damage)
        self._derives = any(path in DERIVED for path in damage)
        #: The damaged files that have no replacement yet.
        self.wanted = [path for path in damage if path in expected.slots or path in expected.files]
        self._pending: dict[str, Replacement] = {}
        #: For each replaced file, where its replacement came from.
        self.replaced: dict[str, str] = {}
        self.original_digest = self._remembered_digest() or report.original_digest()

    def remember_digest(self) -> None:
        """Save the digest if it is known only from files that are about to be replaced."""
        if self._expected.manifest is None and self.original_digest:
            self._store.overwrite(_DIGEST, self.original_digest.encode())

    def rebuild_documents(self) -> None:
        """Write the documents that only repeat the manifest."""
        manifest = self._expected.manifest
        if manifest is None:
            return
        documents = {}
        if manifest.head and (weights := manifest.file(paths.WEIGHTS)):
            documents[paths.HEAD] = seal(HeadDocument(head=manifest.head, weights=weights))
        if len(manifest.plans) > 1:
            documents[paths.MERGE] = seal(Merge(plans=tuple(self._expected.plans)))
        for path in documents.keys() & self.wanted:
            self._store.overwrite(f"{paths.REPAIR}/{path}", documents[path])
            self.accept(path, Replacement(self._store, f"{paths.REPAIR}/{path}", "rebuilt"))

    def take_from(self, backup: ExpectedContents, *, any_values: bool) -> None:
        """Take intact files from a backup, or from a cache that is related by a merge."""
        shards = {(slot.plan, slot.number): slot.path for slot in backup.slots.values()}
        plans = {self._expected.plan_path(plan): backup.plan_path(plan) for plan in backup.plans}
        for path in list(self.wanted):
            slot = self._expected.slots.get(path)
            there = shards.get((slot.plan, slot.number)) if slot else plans.get(path, path)
            offer = Replacement(backup.store, there or path, f"copied from {backup.store.name}")
            if slot:
                is_intact = there and not self._report.shard_fault(backup.store, there, slot)
                if is_intact and (any_values or self.is_original(path, offer)):
                    self.accept(path, offer)
            elif self._is_exact(path, offer) or (
                self._expected.files.get(path, False) is None
                and backup.plans.keys() & self._expected.plans.keys()
                and backup.files.get(offer.path) is not None
                and not backup.file_fault(offer.path)
            ):
                self.accept(path, offer)

    def is_original(self, path: str, offer: Replacement) -> bool:
        """Whether an intact file has the values that were lost, as far as those are known."""
        if (slot := self._expected.slots.get(path)) is None:
            return self._expected.files[path] is None or self._is_exact(path, offer)
        hashes = [record.hash for record in describe(offer.store, offer.path, slot).records]
        if (before := self._report.original_hashes(slot)) is None:
            return slot.entry is None or self._is_exact(path, offer)
        return before == hashes

    def accept(self, path: str, offer: Replacement) -> None:
        """Accept an intact file. If it matches the manifest, it is installed at once."""
        self.wanted.remove(path)
        if self._is_exact(path, offer):
            self._install(path, offer)
            return
        self._pending[path] = offer
        if path == paths.WEIGHTS and paths.HEAD in self._expected.files.keys() - self.wanted:
            # It holds the weights' checksum, so it changes with them.
            self._pending[paths.HEAD] = Replacement(offer.store, paths.HEAD, offer.how)

    def plan(self, plan_id: str) -> Plan | None:
        path = self._expected.plan_path(plan_id)
        with contextlib.suppress(DamagedFileError):
            if path not in self.wanted:
                plan = folder.read_plan(*self._source(path))
                count = sum(slot.plan == plan_id for slot in self._expected.slots.values())
                return plan if (plan.id, len(plan.shards)) == (plan_id, count) else None
        return None

    @contextlib.contextmanager
    def new_manifest(self) -> Iterator[tuple[Manifest, finish.Derived] | None]:
        """Yield the manifest for the replacements, or None if the current one is still valid."""
        expected = self._expected
        if not self._derives and not self._pending:
            yield None
            return
        descriptions = (describe(*self._source(s.path), s) for s in expected.slots.values())
        with finish.derive(self._store, expected.contents.fields, descriptions) as derived:
            files = [derived.index.entry(), derived.rejects.entry()]
            for path, entry in expected.files.items():
                is_known = entry is not None and path not in self._pending
                files.append(
                    entry if entry and is_known else self._entry(path, *self._source(path))
                )
            head = expected.manifest.head if expected.manifest else None
            if paths.HEAD in self._pending or (paths.HEAD in expected.files and head is None):
                head = folder.read_document(*self._source(paths.HEAD), HeadDocument).head
            yield derived.manifest(expected.contents, expected.plans.values(), head, files), derived

    def changed_samples(self) -> Iterator[tuple[ExpectedShard, int, int]]:
        """Yield each replacement that has other values, with its changed and total samples."""
        for slot in self._expected.slots.values():
            if slot.path in self._pending and (before := self._report.original_hashes(slot)):
                now = {record.hash for record in describe(*self._source(slot.path), slot).records}
                if changed := sum(sample not in now for sample in before):
                    yield slot, changed, len(before)

    def publish(self, manifest: Manifest, derived: finish.Derived) -> None:
        stays = self._expected.published and manifest == self._expected.manifest
        if not stays:
            self.withdraw_manifest()
        for path, offer in self._pending.items():
            self._install(path, offer)
        for staged in (derived.index, derived.rejects):
            if self._entry_or_none(staged.path, self._store, staged.path) != staged.entry():
                self._quarantine.keep(staged.path)
                finish.publish_or_match(self._store, staged)
                self.replaced[staged.path] = "rebuilt"
        if not stays:
            self._store.remove(paths.PREPARED, paths.PREPARED_NAME)
            finish.publish_bytes(self._store, paths.MANIFEST, seal(manifest))
            self.replaced[paths.MANIFEST] = "rebuilt"

    def withdraw_manifest(self) -> None:
        """Make the cache incomplete. The next repair still finds what it was."""
        if self._expected.published:
            self._quarantine.keep(paths.WITHDRAWN)
            self._store.move(paths.MANIFEST, paths.WITHDRAWN)
        else:
            self._quarantine.keep(paths.MANIFEST)

    def _install(self, path: str, offer: Replacement) -> None:
        self._quarantine.keep(path)
        # A backup is not hard-linked, or later corruption would reach both copies.
        is_ours = offer.store.address.startswith(f"{self._store.address}/{paths.REPAIR}/")
        self._store.take(offer.store, offer.path, path, link=is_ours)
        self.replaced[path] = offer.how

    def _is_exact(self, path: str, offer: Replacement) -> bool:
        if slot := self._expected.slots.get(path):
            return bool(slot.entry) and describe(offer.store, offer.path, slot).entry == slot.entry
        entry = self._expected.files[path]
        return entry is not None and self._entry_or_none(path, offer.store, offer.path) == entry

    def _source(self, path: str) -> tuple[Store, str]:
        offer = self._pending.get(path)
        return (offer.store, offer.path) if offer else (self._store, path)

    def _entry(self, path: str, store: Store, source: str) -> FileEntry:
        with reading(store, source), store.open(source) as file:
            return file.entry().model_copy(update={"path": path})

    def _entry_or_none(self, path: str, store: Store, source: str) -> FileEntry | None:
        with contextlib.suppress(DamagedFileError):
            return self._entry(path, store, source)
        return None

    def _remembered_digest(self) -> str | None:
        if self._expected.manifest is None and self._store.exists(_DIGEST):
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
    for slot in expected.slots.values():
        with contextlib.suppress(DamagedFileError):
            matches.append(describe(expected.store, slot.path, slot).entry == slot.entry)
    return matches
