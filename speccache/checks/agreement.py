"""The files from which a repair rebuilds a lost manifest, held against the manifest."""

from collections.abc import Sequence

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.documents import AnyDocument, HeadDocument, Manifest, Merge, Plan, unseal
from speccache.reading.attachments import parse_config, unpack_tokenizer
from speccache.reading.folder import listed_entry, read_listed
from speccache.storage import Store


def require_agreement(store: Store, manifest: Manifest, numbers: Sequence[int]) -> None:
    """Raise DamagedFileError for the first that differs. `numbers` are those in the headers."""

    def read(path: str, kind: type[AnyDocument]) -> AnyDocument:
        return unseal(read_listed(store, manifest, path), kind, path)

    def require(agrees: bool, path: str) -> None:
        if not agrees:
            raise DamagedFileError(path, "does not agree with the manifest")

    ids = tuple(plan.id for plan in manifest.plans)
    if is_merged := len(ids) > 1:
        require(read(paths.MERGE, Merge).plans == ids, paths.MERGE)
    plans = []
    for summary in manifest.plans:
        path = paths.merged_plan(summary.id) if is_merged else paths.PLAN
        plans.append(plan := read(path, Plan))
        require(
            (plan.id, plan.identity, plan.has_head)
            == (summary.id, summary.identity, manifest.head is not None)
            and (plan.fields, plan.target, plan.tokenizer)
            == (manifest.fields, manifest.target, manifest.tokenizer),
            path,
        )
    planned = [(plan.id, plan.codec) for plan in plans for _ in plan.shards]
    inputs = sum(shard.samples + shard.rejects for plan in plans for shard in plan.shards)
    if (
        [(shard.plan, shard.codec) for shard in manifest.shards] != planned
        or any(shard.path != paths.shard(number) for number, shard in enumerate(manifest.shards))
        or manifest.totals.samples + manifest.totals.rejected != inputs
    ):
        raise DamagedFileError(paths.MANIFEST, "does not list the shards and inputs of its plans")
    due = (number for plan in plans for number in range(len(plan.shards)))
    for shard, number, expected in zip(manifest.shards, numbers, due, strict=True):
        if number != expected:
            raise DamagedFileError(shard.path, "has another number than its place in the plan")

    if manifest.head is not None:
        vouched = HeadDocument(head=manifest.head, weights=listed_entry(manifest, paths.WEIGHTS))
        require(read(paths.HEAD, HeadDocument) == vouched, paths.HEAD)
    for path, parse in ((paths.CONFIG, parse_config), (paths.TOKENIZER, unpack_tokenizer)):
        if manifest.file(path):
            parse(read_listed(store, manifest, path))
