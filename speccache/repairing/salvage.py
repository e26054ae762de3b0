"""`speccache repair --salvage`: copy a damaged cache's intact samples into a new one."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue

from speccache.errors import DamagedCacheError, DamagedFileError
from speccache.format import paths
from speccache.format.codec import EARLIER_CODECS
from speccache.format.description import Reject, SampleRecord
from speccache.format.documents import HeadDocument, Manifest, Plan, PlanSummary, numbered_id, seal
from speccache.format.limits import MAX_TEXT_LENGTH
from speccache.reading import folder
from speccache.reading.attachments import unpack_tokenizer
from speccache.reading.description import read_description
from speccache.reading.folder import reading
from speccache.reading.selection import Output
from speccache.reading.shard import ShardReader
from speccache.repairing.damage_report import DamageReport
from speccache.repairing.expected_contents import (
    ExpectedContents,
    ExpectedShard,
    read_expected_contents,
)
from speccache.repairing.settings import was_captured
from speccache.reporting import Reporter, using_terms
from speccache.storage import Store, open_store
from speccache.storage.locations import require_apart
from speccache.writing import finish
from speccache.writing.inheritance import CONVERTED, SALVAGED_FROM, inherit_identity, inherit_origin
from speccache.writing.prompts import Prompt, PromptSource
from speccache.writing.recipe import Recipe
from speccache.writing.window.capture import refuse_window
from speccache.writing.writer import Writer

LOST = "lost to damage"
# This attribute carries a prompt's shard and record number from planning to writing.
_POSITION = "speccache.salvaged"


@dataclass(frozen=True)
class Salvage:
    """The new cache, and what it lacks. The lost samples are in its rejects.jsonl too."""

    manifest: Manifest
    lost: list[Reject]
    lost_files: list[str]


def salvage(
    path: str | os.PathLike[str], out: str | os.PathLike[str], *, reporter: Reporter | None = None
) -> Salvage:
    """Copy every sample that passes its checks into a new cache. The old one is not changed."""
    reporter = reporter or Reporter()
    store, target = open_store(path), open_store(out)
    require_apart(store.address, target.address)
    refuse_window(store)
    expected = read_expected_contents(store)
    lost_files = [p for p in expected.files if p.startswith("target/") and expected.file_problem(p)]
    if expected.manifest is not None and paths.HEAD in lost_files:
        lost_files.remove(paths.HEAD)
    report = DamageReport(expected)
    recipe, codec = _recipe(expected, lost_files, reporter)
    tokenizer = _attachment(expected, paths.TOKENIZER, lost_files)
    if (
        expected.manifest is None
        and not tokenizer
        and any(map(was_captured, expected.plans.values()))
    ):
        reporter.warn(f"{store.name} has no intact {paths.TOKENIZER}, so the new cache has none.")
    source = _IntactSamples(report, tokenizer)
    with (
        using_terms("salvage", "--salvage", "a URL"),
        Writer(out, source, recipe, codec=codec, max_reject_rate=1, reporter=reporter) as writer,
    ):
        if writer.needs_head:
            try:
                _copy_head(expected, target)
            except DamagedFileError as error:
                raise folder.damage_error(store, error) from None
        for batch in writer.batches():
            for prompt in batch:
                writer.write(prompt, source.values(prompt))
    lost: list[Reject] = []
    for shard in writer.manifest.shards:
        with target.open(shard.path) as file:
            lost += (reject for reject in read_description(file).rejects if reject.reason == LOST)
    return Salvage(writer.manifest, lost, lost_files)


class _IntactSamples(PromptSource):
    def __init__(self, report: DamageReport, packed_tokenizer: bytes | None) -> None:
        self._report = report
        self._store = report.store
        self._packed_tokenizer = packed_tokenizer
        self._records = functools.lru_cache(1)(self._records_at)
        self.tokenizer = report.expected.contents.tokenizer
        # Stored columns only: the Writer takes no values for the layer "final".
        columns = report.checker.columns.values()
        self._outputs = {
            field.name: Output(field, tuple(c for c in columns if c.field == field))
            for field in report.expected.contents.fields
            if field.name not in ("input_ids", "loss_mask")
        }

    def identify(self, pinned: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
        return {CONVERTED: {"salvaged_plans": [*self._report.expected.plans]}}

    def tokenizer_json(self) -> str | None:
        return unpack_tokenizer(self._packed_tokenizer) if self._packed_tokenizer else None

    def read(self, reporter: Reporter) -> Iterator[Prompt | Reject]:
        shards, kept = self._report.expected.shards, 0
        for shard in shards.values():
            for entry in self._entries(shard):
                kept += isinstance(entry, Prompt)
                yield entry
            reporter.progress("validate", shard.position + 1, len(shards), "shards")
        if not kept:
            raise DamagedCacheError(f"{self._store.name} has no intact sample to salvage.")

    def values(self, prompt: Prompt) -> dict[str, Any]:
        from speccache.reading.tensors import to_tensor

        attributes: Any = prompt.attributes
        path, number = attributes.pop(_POSITION)
        try:
            if (record := (self._records(path) or {}).get(number)) is None:
                raise DamagedFileError(path, "has lost a record")
            with self._report.open_shard(self._report.expected.shards[path]) as reader:
                arrays = reader.sample(record).read(self._outputs)
        except DamagedFileError as error:
            raise DamagedCacheError(
                f"{self._store.name}/{error}, which was intact when the salvage began. Start "
                "again, with another --salvage folder."
            ) from None
        return {name: to_tensor(out.field, arrays[name]) for name, out in self._outputs.items()}

    def _records_at(self, path: str) -> dict[int, SampleRecord | None]:
        return dict(enumerate(self._report.records(self._report.expected.shards[path]) or ()))

    def _entries(self, shard: ExpectedShard) -> Iterator[Prompt | Reject]:
        report = self._report
        if description := report.own_description(shard):
            yield from (r.model_copy(update={"stage": "input"}) for r in description.rejects)
        if (records := report.records(shard)) is None:
            plan = report.expected.plans[shard.plan]
            planned = plan.shards[shard.number] if isinstance(plan, Plan) else shard.entry
            count = f"{planned.samples:,} " if planned else ""
            yield _lost("", shard, f"all its {count}samples, whose ids are lost too")
            return
        rows, plan_number = report.index_rows(shard), list(report.expected.plans).index(shard.plan)
        with contextlib.ExitStack() as stack:
            try:
                with reading(self._store, shard.path):
                    stored = stack.enter_context(self._store.open(shard.path))
                    file = stack.enter_context(stored.on_disk())
            except DamagedFileError:
                file = None
            for number, record in enumerate(records):
                name = record.id if record else rows["id"][number].as_py() if rows else ""
                if name and report.expected.numbered_ids:
                    name = numbered_id(plan_number, name)[:MAX_TEXT_LENGTH]
                try:
                    with reading(self._store, shard.path):
                        if file is None or record is None:
                            raise DamagedFileError(shard.path, "cannot be read")
                        for problem in report.checker.check_sample(file, record, None):
                            raise DamagedFileError(shard.path, problem.cause)
                        reader = ShardReader(file, report.checker.columns)
                        ids, mask = reader.sample(record).ids_and_mask()
                except DamagedFileError as error:
                    yield _lost(name, shard, error.cause)
                else:
                    position: JsonValue = [shard.path, number]
                    attributes = record.attributes | {_POSITION: position}
                    yield Prompt(name, ids, mask, source=record.source, attributes=attributes)


def _lost(sample_id: str, shard: ExpectedShard, cause: str) -> Reject:
    name, detail = (text[:MAX_TEXT_LENGTH] for text in (sample_id or shard.path, cause))
    return Reject(id=name, reason=LOST, detail=detail, file=shard.path)


def _recipe(
    expected: ExpectedContents, lost_files: list[str], reporter: Reporter
) -> tuple[Recipe, str]:
    """Return the new cache's recipe and codec."""
    contents, plans = expected.contents, expected.plans.values()
    codecs = [shard.entry.codec for shard in expected.shards.values() if shard.entry]
    codecs += [plan.codec for plan in plans if isinstance(plan, Plan)]
    lossy = [name for plan in plans for name in _earlier_codecs(plan)]
    lossy += [str(codec) for codec in codecs if codec.lossy]
    if any(codec.lossy for codec in codecs):
        reporter.warn(
            "The new cache is stored with the codec lossless, and so is larger: a lossy codec "
            "would add its error a second time."
        )
    weights = expected.files.get(paths.WEIGHTS) if paths.WEIGHTS not in lost_files else None
    config = _attachment(expected, paths.CONFIG, lost_files)
    # JSON cannot hold a path that is not UTF-8.
    name = os.fsencode(expected.store.name).decode(errors="backslashreplace")
    recipe = Recipe(
        fields=[f for f in contents.fields if f.name not in ("input_ids", "loss_mask")],
        identity=inherit_identity(plans, lossy),
        origin=inherit_origin(plans) | {SALVAGED_FROM: name},
        target=contents.target,
        target_config=config.decode() if config else None,
        head_bytes=weights.bytes if weights and expected.head_info() else 0,
    )
    return recipe, "raw" if all(codec.name == "raw" for codec in codecs) else "lossless"


def _earlier_codecs(plan: PlanSummary) -> list[str]:
    names = plan.identity.get(EARLIER_CODECS)
    return list(map(str, names)) if isinstance(names, list) else []


def _attachment(expected: ExpectedContents, path: str, lost_files: list[str]) -> bytes | None:
    if path in expected.files:
        return None if path in lost_files else expected.read_attachment(path, path)
    # An unfinished capture still has it beside its prompts.
    for plan in expected.plans if expected.manifest is None else ():
        with contextlib.suppress(DamagedFileError):
            return expected.read_attachment(path, paths.prepared_attachment(plan, path))
    return None


def _copy_head(expected: ExpectedContents, target: Store) -> None:
    head, weights = expected.head_info(), expected.files[paths.WEIGHTS]
    assert head is not None and weights is not None
    target.take(expected.store, paths.WEIGHTS, paths.WEIGHTS, link=False)
    folder.verify_file(target, weights)
    finish.publish_bytes(target, paths.HEAD, seal(HeadDocument(head=head, weights=weights)))
