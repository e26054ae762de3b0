"""Recaptures damaged files into a work directory under runs/, and collects the results."""

import contextlib
import datetime
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, JsonValue

from speccache.capturing.run import Capture
from speccache.capturing.settings import CaptureSettings
from speccache.errors import DamagedFileError, PreflightError
from speccache.format import paths
from speccache.format.description import Reject
from speccache.format.documents import HeadDocument, Plan, PlanSummary, seal, summarize_plan
from speccache.format.identity import TOKENS
from speccache.format.target import TokenizerInfo
from speccache.process_group import wait_for_gloo_at_exit
from speccache.reading import folder
from speccache.reading.folder import as_damage
from speccache.reading.shard import ShardReader
from speccache.repairing.damage_report import DamageReport
from speccache.repairing.expected_contents import ATTACHMENTS, ExpectedShard
from speccache.repairing.replacing import FileReplacer, Replacement
from speccache.repairing.settings import find_settings, was_captured
from speccache.reporting import Reporter, format_bytes
from speccache.storage import Store, open_store
from speccache.writing.job import Rewrite
from speccache.writing.prompts import Prompt, PromptSource
from speccache.writing.ranks import Rank
from speccache.writing.spool import Entry, Spool, publish_prepared

_HEAD_FILES = (paths.WEIGHTS, paths.HEAD)


class RecapturePlan(BaseModel):
    """What the ranks are to capture of one plan. Rank 0 sends it to the others as JSON."""

    plan: PlanSummary
    settings: dict[str, Any]
    #: None resumes a capture that was never complete, in its own folder.
    rewrite: Rewrite | None = None
    needs_data: bool = True
    tokenizer: TokenizerInfo | None = None


def open_work_directory(store: Store, plan_id: str) -> Store:
    """Return the folder in which a plan's files are captured again. It is a cache with gaps."""
    path = f"{paths.REPAIR}/{plan_id}"
    store.exists(path)  # Refuses a link that leads out of the cache.
    return open_store(f"{store.address}/{path}")


def prepare_from_shard(
    report: DamageReport, shard: ExpectedShard, plan: Plan, work_directory: Store
) -> bool:
    """Publish a shard's prompts from its own tokens, if the damage has spared all of them."""
    planned, description = plan.shards[shard.number], report.own_description(shard)
    records = report.records(shard) or []
    entries: list[Entry] = [*description.rejects] if description else []
    # A sample that its forward rejected shaped its neighbours' batches, and left no tokens.
    if (len(records), len(entries)) != (planned.samples, planned.rejects):
        return False
    # A later turn's prompt must follow the answers that are written anew.
    if plan.identity.get("generate_turns") == "all":
        return False
    new_tokens = plan.identity.get("max_new_tokens") if plan.generates else 0
    if not isinstance(new_tokens, int):
        return False
    try:
        with as_damage(shard.path), report.store.open(shard.path) as file:
            reader = ShardReader(file, report.checker.columns)
            for record in records:
                if record is None:
                    return False
                ids, mask = reader.sample(record).ids_and_mask()
                # A generated answer is the supervised run at the end.
                end = len(np.trim_zeros(~mask, "b")) if new_tokens else len(ids)
                entries.append(
                    Prompt(
                        record.id,
                        ids[:end],
                        mask[:end],
                        source=record.source,
                        attributes=record.attributes,
                        max_new_tokens=new_tokens,
                    )
                )
    except DamagedFileError:
        return False
    if sum(e.planned_length for e in entries if isinstance(e, Prompt)) != planned.tokens:
        return False
    with contextlib.closing(Spool(None, None)) as spool:
        for entry in entries:
            spool.add(entry)
        publish_prepared(work_directory, planned.prompts, map(spool.encoded, range(len(spool))))
    return True


class RecapturePlanner:
    """Decides which plan can recapture each file that still lacks a replacement."""

    def __init__(self, replacer: FileReplacer) -> None:
        self.replacer = replacer
        self.expected = replacer.expected

    def collect(self, *, any_values: bool) -> None:
        """Accept the files that this run, or an interrupted one, has captured again."""
        for plan, source_path, path in list(self._assignments()):
            work_directory = open_work_directory(self.expected.store, plan.id)
            candidate = Replacement(work_directory, source_path, "captured again")
            if self._is_intact(path, candidate) and (
                any_values or self.replacer.is_original(path, candidate)
            ):
                self.replacer.accept(path, candidate)

    def unobtainable(self) -> list[str]:
        obtainable = {path for _, _, path in self._assignments()}
        return [path for path in self.replacer.wanted if path not in obtainable]

    def prepare(self) -> list[RecapturePlan]:
        """Prepare each plan's work directory, and return what the ranks are to capture."""
        self._require_room()
        by_plan: dict[str, dict[str, str]] = {}
        for plan, source_path, path in self._assignments():
            by_plan.setdefault(plan.id, {})[source_path] = path
        return [self._prepare_plan(plan_id, wanted) for plan_id, wanted in by_plan.items()]

    def _assignments(self) -> Iterator[tuple[PlanSummary, str, str]]:
        """Yield each wanted file's plan, its path in that plan, and its path in the cache."""
        expected = self.expected
        plans = {plan.id: plan for plan in expected.plans.values() if was_captured(plan)}
        documents = {expected.plan_path(plan_id): plan for plan_id, plan in plans.items()}
        shards = [expected.shards[path] for path in self.replacer.wanted if path in expected.shards]
        busy = [plans[shard.plan] for shard in shards if shard.plan in plans]
        for path in self.replacer.wanted:
            if (shard := expected.shards.get(path)) and shard.plan in plans:
                yield plans[shard.plan], paths.shard(shard.number), path
            elif path in documents:
                yield documents[path], paths.PLAN, path
            elif plans and path in (*_HEAD_FILES, *ATTACHMENTS):
                yield [*busy, *plans.values()][0], path, path

    def _prepare_plan(self, plan_id: str, wanted: dict[str, str]) -> RecapturePlan:
        expected = self.expected
        work_directory = open_work_directory(expected.store, plan_id)
        work_directory.remove_tree(paths.PREPARED)
        head = any(path in wanted for path in _HEAD_FILES)
        # `collect` refused any files that are still there: they have other values or are corrupt.
        for source_path in {*wanted, *(_HEAD_FILES if head else ()), *ATTACHMENTS} - {paths.PLAN}:
            self.replacer.quarantine.keep(f"{paths.REPAIR}/{plan_id}/{source_path}")
        shards = [expected.shards[path] for path in wanted.values() if path in expected.shards]
        has_prompts = False
        if plan := self.replacer.plan(plan_id):
            work_directory.overwrite(paths.PLAN, seal(plan))
            has_prompts = all(
                prepare_from_shard(self.replacer.report, s, plan, work_directory) for s in shards
            )
        else:
            self.replacer.quarantine.keep(f"{paths.REPAIR}/{plan_id}/{paths.PLAN}")
        known = expected.plans[plan_id]
        summary = summarize_plan(known)
        attachments = any(path in wanted for path in ATTACHMENTS)
        return RecapturePlan(
            plan=summary,
            tokenizer=expected.contents.tokenizer,
            # A few shards may exceed the cache's reject rate. The digest checks their rejects.
            settings=find_settings(expected, plan or known) | {"max_reject_rate": 1},
            rewrite=Rewrite(summary, [shard.number for shard in shards], head, attachments),
            needs_data=not has_prompts or paths.TOKENIZER in wanted,
        )

    def _is_intact(self, path: str, candidate: Replacement) -> bool:
        if shard := self.expected.shards.get(path):
            return not self.replacer.report.shard_problem(candidate.store, candidate.path, shard)
        with contextlib.suppress(DamagedFileError):
            if path in _HEAD_FILES:
                weights = folder.read_document(candidate.store, paths.HEAD, HeadDocument).weights
                folder.verify_file(candidate.store, weights)
            return candidate.store.exists(candidate.path)
        return False

    def _require_room(self) -> None:
        expected = self.expected
        store = expected.store
        sizes = expected.manifest.sizes() if expected.manifest else {}
        needed, free = sum(sizes.get(path, 0) for path in self.replacer.wanted), store.free_bytes()
        if free is not None and needed > free:
            raise PreflightError(
                f"The repair needs {format_bytes(needed)} beside the damaged files, and "
                f"{store.name} has {format_bytes(free)} free. Make room, or move the damaged "
                "files elsewhere."
            )


def make_capture(settings: CaptureSettings, task: RecapturePlan, reporter: Reporter) -> Capture:
    if task.needs_data:
        return Capture(settings, reporter=reporter, rewrite=task.rewrite)
    source = _NoData(task.tokenizer)
    capture = Capture(
        settings, reporter=reporter, make_source=lambda *_: source, rewrite=task.rewrite
    )
    source.others = {*capture.recipe.identity, "seed", "fields", "dtype", "layers", TOKENS}
    return capture


def keep_process_group(settings: CaptureSettings, stack: contextlib.ExitStack) -> None:
    """Make one group for all plans of a sharded target: under torchrun, a second one hangs."""
    if settings.fsdp == 1:
        return
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        timeout = datetime.timedelta(seconds=settings.stall_timeout)
        on_gpu = settings.device != "cpu" and torch.cuda.is_available()
        backend, rank = "nccl" if on_gpu else "gloo", Rank.find()
        dist.init_process_group(
            backend, rank=rank.number, world_size=rank.world_size, timeout=timeout
        )
        wait_for_gloo_at_exit()
        # After one rank's failure NCCL would wait for the others, and the error never be shown.
        stack.push(lambda failure, *_: None if failure and on_gpu else dist.destroy_process_group())


class _NoData(PromptSource):
    """Stands in for the data when all prompts are prepared. Only the producer is then checked."""

    def __init__(self, tokenizer: TokenizerInfo | None) -> None:
        self.tokenizer = tokenizer
        #: The identity's members that are not the data's.
        self.others: set[str] = set()

    def identify(self, pinned: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
        return {name: value for name, value in pinned.items() if name not in self.others}

    def read(self, reporter: Reporter) -> Iterator[Prompt | Reject]:
        raise DamagedFileError("prepared", "was removed while the repair needed it")
