"""Derives the index, rejects and manifest from the published shards, reading no tensor."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from speccache.errors import (
    CaptureError,
    DamagedCacheError,
    DamagedFileError,
    IdentityError,
    UsageError,
)
from speccache.format import paths
from speccache.format.arrow import INDEX_SCHEMA
from speccache.format.documents import (
    HeadDocument,
    Manifest,
    Plan,
    PlanSummary,
    ShardEntry,
    Totals,
    seal,
    summarize_plan,
)
from speccache.format.fields import Field, columns_of
from speccache.format.hashing import PIECE_TOKENS, Digest
from speccache.format.model import FileEntry
from speccache.format.target import HeadInfo
from speccache.grouping import within_budget
from speccache.reading import folder
from speccache.reading.attachments import head_fits
from speccache.reading.description import ShardDescription, read_description
from speccache.reading.index import index_rows
from speccache.reporting import terms
from speccache.storage import StagedFile, Store
from speccache.threads import ThreadPool
from speccache.writing.reject_limit import RejectLimit
from speccache.writing.shard_sink import stop_if_hopeless

if TYPE_CHECKING:
    from speccache.reading.head import Head

_INDEX_BATCH_ROWS = 1 << 14
_READS_AT_ONCE = 8
# The memory allowed for parsed descriptions, and about what one record and one block take.
_DESCRIPTION_MEMORY, _RECORD_MEMORY, _BLOCK_MEMORY = 64 << 20, 2000, 250


def read_published(
    store: Store, plan: Plan, numbers: Iterable[int], limit: RejectLimit
) -> Iterator[ShardDescription]:
    """Yield each shard's description, checked against the plan and counted into `limit`."""
    for number, description in _descriptions(store, plan, sorted(numbers)):
        header, path = description.header, description.entry.path
        if header.plan != plan.id:
            raise IdentityError(
                f"{store.name}/{path} belongs to another capture. If plan.json was lost, "
                "give the first run's settings, with its --shard-tokens and, for a template that "
                "prints the date, its --template-date (the names in runs/ show the day). "
                "For a capture that release 0.1.0 began, add --engine-option packing=1. "
                f"Otherwise move the shard out of the folder, or give a new {terms().out}."
            )
        if mismatch := description.misfit(plan, number):
            raise DamagedFileError(path, mismatch)
        limit.accept(header.samples)
        for reject in description.rejects:
            if reject.stage == "forward":
                limit.reject(reject)
        yield description


def _descriptions(
    store: Store, plan: Plan, numbers: list[int]
) -> Iterator[tuple[int, ShardDescription]]:
    """Read a few at once, since at a URL each takes five requests in a row. Large ones go alone."""
    columns = len(columns_of(plan.fields))

    def read(number: int) -> ShardDescription:
        with store.open(paths.shard(number)) as file:
            return read_description(file)

    def memory(number: int) -> int:
        if number >= len(plan.shards):
            return _DESCRIPTION_MEMORY
        shard = plan.shards[number]
        blocks = columns * (shard.samples + shard.tokens // PIECE_TOKENS)
        estimate = _RECORD_MEMORY * (shard.samples + shard.rejects) + _BLOCK_MEMORY * blocks
        return max(estimate, _DESCRIPTION_MEMORY // _READS_AT_ONCE)

    with ThreadPool(_READS_AT_ONCE) as pool:
        for group in within_budget(numbers, memory, _DESCRIPTION_MEMORY):
            # Not in a thread if alone: malloc would keep a large description's memory for each.
            yield from zip(group, (pool.map if group[1:] else map)(read, group), strict=True)


def publish_head(store: Store, head: "Head", fields: Iterable[Field]) -> None:
    tensors = head.tensors()
    for name, tensor in tensors.items():
        if not all(rows.isfinite().all() for rows in tensor.split(4096)):
            raise CaptureError(
                f"The target's {name} holds NaN or Inf as {tensor.dtype}. Check the checkpoint and "
                "--dtype."
            )
    if head.info.num_logits > len(head.weight):
        raise UsageError(
            f"num_logits is {head.info.num_logits}, but the head has {len(head.weight)} rows."
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if not head_fits(shapes, fields, head.info.num_logits):
        raise UsageError(
            f"The head's tensors, {shapes}, are not all as wide as the hidden states, so no reader "
            "could use them. Give the target's own, or store none (--engine-option "
            "store_head=false, and a new --out)."
        )
    with store.stage(paths.WEIGHTS) as staged:
        head.save(staged.stream)
        weights = publish_or_match(store, staged)
    publish_bytes(store, paths.HEAD, seal(HeadDocument(head=head.info, weights=weights)))


@dataclass(frozen=True)
class DerivedFiles:
    """All that follows from the shards' descriptions. The two files are yet to be published."""

    digest: str
    totals: Totals
    shards: tuple[ShardEntry, ...]
    index: StagedFile
    rejects: StagedFile

    def manifest(
        self,
        contents: Plan | Manifest,
        plans: Iterable[PlanSummary],
        head: HeadInfo | None,
        files: Iterable[FileEntry],
    ) -> Manifest:
        return Manifest(
            digest=self.digest,
            totals=self.totals,
            fields=contents.fields,
            target=contents.target,
            tokenizer=contents.tokenizer,
            head=head,
            plans=tuple(map(summarize_plan, plans)),
            files=tuple(sorted(files, key=lambda entry: entry.path)),
            shards=self.shards,
        )


@contextlib.contextmanager
def derive(
    store: Store, fields: Iterable[Field], descriptions: Iterable[ShardDescription]
) -> Iterator[DerivedFiles]:
    digest = Digest(fields)
    shards: list[ShardEntry] = []
    tokens = supervised = rejected = 0
    rows: list[dict[str, Any]] = []
    with store.stage(paths.INDEX) as index, store.stage(paths.REJECTS) as rejects:
        with pa.ipc.new_file(index.stream, INDEX_SCHEMA) as index_writer:
            for description in descriptions:
                rows += index_rows(description, len(shards))
                shards.append(description.entry)
                for record in description.records:
                    digest.add(record.hash)
                    tokens += record.length
                    supervised += record.supervised
                rejects.stream.write(description.reject_lines)
                rejected += len(description.rejects)
                if len(rows) >= _INDEX_BATCH_ROWS:
                    index_writer.write_batch(pa.RecordBatch.from_pylist(rows, INDEX_SCHEMA))
                    rows = []
            if rows:
                index_writer.write_batch(pa.RecordBatch.from_pylist(rows, INDEX_SCHEMA))
        totals = Totals(
            samples=sum(shard.samples for shard in shards),
            tokens=tokens,
            supervised_tokens=supervised,
            rejected=rejected,
        )
        yield DerivedFiles(digest.hexdigest(), totals, tuple(shards), index, rejects)


def publish_manifest(
    store: Store, plan: Plan, attachments: Mapping[str, bytes], limit: RejectLimit
) -> Manifest:
    descriptions = read_published(store, plan, range(len(plan.shards)), limit)
    with derive(store, plan.fields, descriptions) as derived:
        stop_if_hopeless(limit, plan)
        if derived.totals.tokens == 0:
            raise CaptureError(
                f"Every sample was rejected ({'; '.join(limit.reasons)}). "
                f"Fix the cause, and give a new {terms().out}."
            )
        require_digest_of_withdrawn(store, derived.digest)
        files = [publish_or_match(store, derived.index), publish_or_match(store, derived.rejects)]

    files += [publish_bytes(store, path, data) for path, data in attachments.items()]
    head = folder.read_document(store, paths.HEAD, HeadDocument) if plan.has_head else None
    for path in [paths.PLAN, paths.HEAD] if head else [paths.PLAN]:
        with store.open(path) as file:
            files.append(file.entry())
    if head:
        files.append(head.weights)
    manifest = derived.manifest(plan, [plan], head.head if head else None, files)
    # Before the manifest, so that no kill can leave prepared/ in a complete cache.
    store.remove(paths.PREPARED, paths.PREPARED_NAME)
    publish_bytes(store, paths.MANIFEST, seal(manifest))
    return manifest


def require_digest_of_withdrawn(store: Store, digest: str) -> None:
    """Whoever finishes a cache that a repair has reopened must end with its digest."""
    if store.exists(paths.WITHDRAWN):
        original = folder.read_manifest_at(store, paths.WITHDRAWN).digest
        if digest != original:
            raise DamagedCacheError(
                f"{store.name} had the digest {original}, and the values written since give "
                f"{digest}. To keep them, run `speccache repair` with --accept-new-digest."
            )


def publish_bytes(store: Store, path: str, data: bytes) -> FileEntry:
    with store.stage(path) as staged:
        staged.stream.write(data)
        return publish_or_match(store, staged)


def publish_or_match(store: Store, staged: StagedFile) -> FileEntry:
    """Publish a deterministic file, or check that the one already there is equal."""
    entry = staged.entry()
    if not staged.publish():
        with store.open(entry.path) as file:
            if file.entry() != entry:
                raise DamagedFileError(entry.path, "is not what this capture derives")
    return entry
