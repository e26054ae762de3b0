"""`speccache inspect`: what a cache holds, from its manifest or plan."""

import contextlib
import os
from typing import Any

from speccache.checks.cut_answers import describe_cut_answers
from speccache.checks.field_sizes import Members, planned_fields, stored_fields
from speccache.checks.repeats import count_repeats
from speccache.checks.window import describe_window
from speccache.errors import DamagedCacheError, DamagedFileError
from speccache.foreign.declared import Declared
from speccache.foreign.finding import is_foreign
from speccache.format import paths
from speccache.format.documents import Manifest, Plan, Totals
from speccache.format.fields import columns_of
from speccache.reading import folder
from speccache.reading.cache import Cache
from speccache.reading.identity import joint_identity, joint_origin
from speccache.reporting import Reporter
from speccache.storage import Store, open_snapshot


def inspect(
    path: str | os.PathLike[str], *, reporter: Reporter | None = None, **declared: Any
) -> dict[str, Any]:
    """Describe a cache, complete or not, as plain JSON values. No hidden state is read.

    The counts of an incomplete cache are the planned ones; `progress` says how far it is.
    `declared` is what another tool's cache does not say, in the keywords of `Dataset`.
    """
    said = Declared.parse(**declared)
    if is_foreign(path, said):
        return _describe_foreign(path, said, reporter)
    store = open_snapshot(path)
    folder.require_cache(store)
    said.require_none(store.name)
    try:
        if store.exists(paths.MANIFEST):
            manifest = folder.read_manifest(store)
            report = describe_manifest(store, manifest) | describe_answers(store, manifest)
            report |= describe_contents(manifest, stored_fields(store, manifest))
            # A damaged cache is still described. Its damage is for `validate` to report.
            with contextlib.suppress(DamagedCacheError):
                return report | {"repeats": count_repeats(Cache(path))}
            return report | {"repeats": None}
        return _describe_plan(store, folder.read_plan(store) if store.exists(paths.PLAN) else None)
    except DamagedFileError as error:
        raise folder.damage_error(store, error) from None


def describe_manifest(store: Store, manifest: Manifest) -> dict[str, Any]:
    shard_bytes = sum(shard.bytes for shard in manifest.shards)
    weights = manifest.file(paths.WEIGHTS)
    return {
        **_describe_complete(store.name, manifest),
        "bytes": sum(manifest.sizes().values()) + store.size(paths.MANIFEST),
        "shard_bytes": shard_bytes,
        "head_bytes": weights.bytes if weights else 0,
        "shards": len(manifest.shards),
        "missing_files": folder.missing_files(store, manifest),
        "codecs": sorted({str(shard.codec) for shard in manifest.shards}),
        "lossy_codecs": manifest.lossy_codecs(),
        "row_errors": {name: e.model_dump() for name, e in manifest.row_errors().items()},
    }


def _describe_complete(name: str, manifest: Manifest) -> dict[str, Any]:
    return {
        "path": name,
        "complete": True,
        "digest": manifest.digest,
        **manifest.totals.model_dump(),
        **describe_contents(manifest),
        "head": manifest.head and manifest.head.model_dump(mode="json"),
        "identity": joint_identity(manifest),
        "origin": joint_origin(manifest),
    }


def describe_answers(store: Store, manifest: Manifest) -> dict[str, Any]:
    generating = {plan.id for plan in manifest.plans if plan.identity.get("generate")}
    shards = {shard.path: shard.samples for shard in manifest.shards if shard.plan in generating}
    return describe_cut_answers(store, shards)


def describe_contents(document: Manifest | Plan, more: Members | None = None) -> dict[str, Any]:
    more = planned_fields(document) if isinstance(document, Plan) else more or {}
    contents = document.model_dump(
        mode="json", include={"format_version", "fields", "target", "tokenizer"}
    )
    columns = columns_of(document.fields).values()
    for field in contents["fields"]:
        field["bytes_per_token"] = sum(
            c.token_bytes for c in columns if c.field.name == field["name"]
        )
        field |= more.get(field["name"], {})
    aux = next((field for field in contents["fields"] if field["name"] == "aux_hidden"), None)
    return contents | {"layers": aux["layers"] if aux else []}


def _describe_plan(store: Store, plan: Plan | None) -> dict[str, Any]:
    summary = {"path": store.name, "complete": False, "digest": None}
    if plan is None:
        return summary | dict.fromkeys([*Totals.model_fields, "bytes"], 0) | {"progress": None}
    published = folder.shard_sizes(store)
    done = [number for number in range(len(plan.shards)) if number in published]
    others = [path for path in (paths.PLAN, paths.HEAD, paths.WEIGHTS) if store.exists(path)]
    generated = {paths.shard(n): plan.shards[n].samples for n in done if plan.generates}
    return {
        **summary,
        **(
            {"window": describe_window(store, plan, published)}
            if plan.has_window
            else describe_cut_answers(store, generated)
        ),
        **plan.totals.model_dump(),
        "bytes": sum(published[number] for number in done) + sum(map(store.size, others)),
        "planned_bytes": plan.planned_bytes,
        "shards": len(plan.shards),
        "progress": {
            "shards": len(done),
            "samples": sum(plan.shards[number].samples for number in done),
            "tokens": sum(plan.shards[number].tokens for number in done),
            "missing_shards": [n for n in range(len(plan.shards)) if n not in published],
        },
        "codecs": [str(plan.codec)],
        **describe_contents(plan),
        **plan.model_dump(mode="json", include={"identity", "origin"}),
    }


def _describe_foreign(
    path: str | os.PathLike[str], declared: Declared, reporter: Reporter | None
) -> dict[str, Any]:
    """This reads only the samples' tokens and masks."""
    from speccache.foreign.reader import ForeignReader

    reader = ForeignReader(path, declared, reporter)
    cache = reader.cache
    shards = {cache.file_of(index) for index in range(len(reader))}
    return {
        **_describe_complete(reader.name, reader.manifest),
        "format": reader.format,
        "format_version": None,
        "digest": None,
        "bytes": sum(reader.sizes.values()),
        "shard_bytes": sum(reader.sizes.get(name, 0) for name in shards),
        "head_bytes": 0,
        "shards": len(shards),
        "missing_files": reader.missing_files(),
        "codecs": [],
        "repeats": count_repeats(reader),
        "warnings": reader.warnings(),
        "problems": [str(problem) for problem in cache.omissions],
    }
