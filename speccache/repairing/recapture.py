"""Capturing some of a plan's files again, into a folder of their own under runs/."""

import contextlib
import dataclasses
import datetime
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, JsonValue

from speccache.capturing.run import Capture
from speccache.capturing.settings import CaptureSettings
from speccache.errors import DamagedFileError, IdentityError
from speccache.format import paths
from speccache.format.description import Reject
from speccache.format.documents import Plan, PlanSummary
from speccache.format.identity import TOKENS, require_same
from speccache.format.target import TokenizerInfo
from speccache.reading.folder import as_damage
from speccache.reading.shard import ShardReader
from speccache.repairing.damage_report import DamageReport
from speccache.repairing.expected_contents import ExpectedShard
from speccache.reporting import Reporter
from speccache.storage import Store, open_store
from speccache.writing import finish
from speccache.writing.job import Job
from speccache.writing.planning import Preparation
from speccache.writing.preflight import Preflight
from speccache.writing.prompts import Prompt, PromptSource
from speccache.writing.ranks import Rank
from speccache.writing.spool import Entry, Spool, publish_prepared


class RecapturePlan(BaseModel):
    """What the ranks are to capture of one plan."""

    plan: PlanSummary
    tokenizer: TokenizerInfo | None
    settings: dict[str, Any]
    #: None finishes a capture that never was complete, in its own folder.
    shards: list[int] | None
    head: bool = False
    #: The plan, the config or the tokenizer.
    documents: bool = False
    needs_data: bool = True


def open_work_directory(store: Store, plan_id: str) -> Store:
    """Return the folder in which a plan's files are captured again. It is a cache with gaps."""
    path = f"{paths.REPAIR}/{plan_id}"
    store.exists(path)  # Refuses a link that leads out of the cache.
    return open_store(f"{store.address}/{path}")


def prepare_from_shard(
    survey: DamageReport, slot: ExpectedShard, plan: Plan, workshop: Store
) -> bool:
    """Publish a shard's prompts from its own tokens, if the damage has spared all of them."""
    planned, description = plan.shards[slot.number], survey.own_description(slot)
    records = survey.records(slot) or []
    entries: list[Entry] = [*description.rejects] if description else []
    # A sample that its forward rejected shaped its neighbours' batches, and left no tokens.
    if (len(records), len(entries)) != (planned.samples, planned.rejects):
        return False
    new_tokens = plan.identity.get("max_new_tokens") if plan.generates else 0
    if not isinstance(new_tokens, int):
        return False
    try:
        with as_damage(slot.path), survey.outline.store.open(slot.path) as file:
            shard = ShardReader(file, survey.checker.columns)
            for record in records:
                if record is None:
                    return False
                ids, mask = shard.sample(record).ids_and_mask()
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
        publish_prepared(workshop, planned.prompts, map(spool.encoded, range(len(spool))))
    return True


class Recapture(Capture):
    def __init__(self, settings: CaptureSettings, order: RecapturePlan, reporter: Reporter) -> None:
        self._order = order
        stand_in = _NoData(order.tokenizer)
        make_source = None if order.needs_data else lambda settings, target: stand_in
        super().__init__(settings, reporter=reporter, make_source=make_source)
        stand_in.others = {*self._recipe.identity, "seed", "fields", "dtype", "layers", TOKENS}

    def _pinned_identity(self, settings: CaptureSettings) -> Mapping[str, JsonValue]:
        return self._order.plan.identity

    def fill_order(self) -> None:
        order = self._order
        if order.shards != []:
            self._check_producer()
        make_job = _ResumeJob if order.shards is None else partial(_PartJob, order=order)
        self._fill(self._writer(_make_job=make_job))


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


class _ResumeJob(Job):
    def _note_unchecked_shards(self) -> None:
        """The repair has checked them."""


@dataclass
class _PartJob(Job):
    order: RecapturePlan

    def missing_shards(self, plan: Plan) -> list[int]:
        return sorted(set(super().missing_shards(plan)).intersection(self.order.shards or ()))

    def lacks_head(self, plan: Plan) -> bool:
        return self.order.head and super().lacks_head(plan)

    def complete(self, plan: Plan, tick: Callable[[], None]) -> None:
        if self.rank.leads:
            self.await_shards(plan, tick)
            for path, data in self.planner.attachments.items() if self.order.documents else ():
                finish.publish_bytes(self.store, path, data)

    def _assess(self, plan: Plan, preparation: Preparation | None) -> Preflight:
        # The repair has checked for room, and needs none for the rest of the plan.
        return dataclasses.replace(super()._assess(plan, preparation), refusal=None)

    def _publish_plan(self, preparation: Preparation) -> Plan:
        wanted = self.order.plan
        if preparation.plan.id != wanted.id:
            require_same(self.store.name, wanted.identity, preparation.plan.identity)
            raise IdentityError(
                "\n  the plan: it is lost, and made anew it has other sample ids or shards. If "
                "the capture had --shard-tokens, give --reopen and run that command again."
            )
        plan = preparation.plan.model_copy(update={"origin": wanted.origin})
        return super()._publish_plan(dataclasses.replace(preparation, plan=plan))
