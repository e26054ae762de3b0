"""Reads what a cache should hold from its manifest or, if that is lost, from its plans."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from typing import Self

from speccache.errors import DamagedCacheError, DamagedFileError
from speccache.format import paths
from speccache.format.documents import HeadDocument, Manifest, Merge, Plan, PlanSummary, ShardEntry
from speccache.format.limits import MAX_DOCUMENT_BYTES
from speccache.format.model import FileEntry
from speccache.format.target import HeadInfo
from speccache.reading import folder
from speccache.reading.attachments import parse_config, unpack_tokenizer
from speccache.storage import Store

ATTACHMENTS = (paths.CONFIG, paths.TOKENIZER)
DERIVED = (paths.INDEX, paths.REJECTS, paths.MANIFEST)


@dataclass(frozen=True)
class ExpectedShard:
    """A shard that the cache should hold. `position` counts the shards of all its plans."""

    position: int
    path: str
    plan: str
    #: Its number in that plan.
    number: int
    #: None where the manifest is lost.
    entry: ShardEntry | None


@dataclass(frozen=True)
class ExpectedContents:
    store: Store
    #: The published or withdrawn manifest. Without one, this is the first plan.
    contents: Manifest | Plan
    plans: dict[str, PlanSummary]
    shards: dict[str, ExpectedShard]
    #: The other files that do not derive from the shards. None means an unknown checksum.
    files: dict[str, FileEntry | None]
    #: Whether readers find an intact manifest.
    published: bool
    numbered_ids: bool

    @classmethod
    def read(cls, store: Store) -> Self:
        """Raise DamagedFileError if neither a manifest nor all plans can be read."""
        for path in (paths.MANIFEST, paths.WITHDRAWN):
            with contextlib.suppress(DamagedFileError):
                manifest = folder.read_manifest_at(store, path)
                return cls.of(store, manifest, published=path == paths.MANIFEST)
        return cls._by_plans(store)

    @classmethod
    def of(cls, store: Store, manifest: Manifest, *, published: bool = True) -> Self:
        shards = {}
        numbers: Counter[str] = Counter()
        for position, entry in enumerate(manifest.shards):
            shards[entry.path] = ExpectedShard(
                position, entry.path, entry.plan, numbers[entry.plan], entry
            )
            numbers[entry.plan] += 1
        files: dict[str, FileEntry | None] = dict.fromkeys([paths.WEIGHTS] if manifest.head else [])
        files |= {entry.path: entry for entry in manifest.files if entry.path not in DERIVED}
        plans = {plan.id: plan for plan in manifest.plans}
        return cls(store, manifest, plans, shards, files, published, manifest.numbered_ids)

    @classmethod
    def _by_plans(cls, store: Store) -> Self:
        documents, merge_files = [paths.PLAN], []
        merge = None
        if store.exists(paths.MERGE):
            merge = folder.read_document(store, paths.MERGE, Merge)
            documents, merge_files = [*map(paths.merged_plan, merge.plans)], [paths.MERGE]
        plans = [folder.read_plan(store, path) for path in dict.fromkeys(documents)]
        numbers = [(plan.id, number) for plan in plans for number in range(len(plan.shards))]
        shards = [ExpectedShard(n, paths.shard(n), *pair, None) for n, pair in enumerate(numbers)]
        files: dict[str, FileEntry | None] = dict.fromkeys(documents + merge_files)
        files |= dict.fromkeys(filter(store.exists, ATTACHMENTS))
        if plans[0].has_head:
            files |= {paths.HEAD: None, paths.WEIGHTS: None}
            with contextlib.suppress(DamagedFileError):
                files[paths.WEIGHTS] = folder.read_document(store, paths.HEAD, HeadDocument).weights
        by_path = {shard.path: shard for shard in shards}
        by_id: dict[str, PlanSummary] = {plan.id: plan for plan in plans}
        numbered_ids = bool(merge and merge.numbered_ids)
        return cls(store, plans[0], by_id, by_path, files, False, numbered_ids)

    @property
    def manifest(self) -> Manifest | None:
        return self.contents if isinstance(self.contents, Manifest) else None

    def plan_path(self, plan_id: str) -> str:
        return paths.merged_plan(plan_id) if len(self.plans) > 1 else paths.PLAN

    def head_info(self) -> HeadInfo | None:
        if self.manifest is not None or paths.HEAD not in self.files:
            return self.manifest.head if self.manifest else None
        return folder.read_document(self.store, paths.HEAD, HeadDocument).head

    def file_problem(self, path: str) -> str | None:
        """Say what is wrong with one of `files`."""
        try:
            if (entry := self.files[path]) is not None:
                folder.verify_file(self.store, entry)
            elif path == paths.WEIGHTS:
                return "has lost its checksum"
            elif path == paths.HEAD:
                folder.read_document(self.store, path, HeadDocument)
            if path in ATTACHMENTS:
                self.read_attachment(path, path)
        except DamagedFileError as error:
            folder.require_present(self.store)
            return error.cause
        return None

    def read_attachment(self, attachment: str, path: str) -> bytes:
        """Return the file at `path`, if it can be parsed as that attachment."""
        data = self.store.read(path, MAX_DOCUMENT_BYTES)
        (parse_config if attachment == paths.CONFIG else unpack_tokenizer)(data)
        return data


def read_expected_contents(store: Store) -> ExpectedContents:
    folder.require_cache(store)
    try:
        return ExpectedContents.read(store)
    except DamagedFileError as error:
        folder.require_present(store)
        raise DamagedCacheError(
            f"{store.name} has no intact manifest, and its {error.file} {error.cause}, so nothing "
            f"says what it should hold. Give a copy with --backup. Or: {folder.HOW_TO_FINISH}"
        ) from None
