"""Checks each sample of a rank, and adds it to the open shard or to that shard's rejects."""

import time
from collections.abc import Callable, Mapping

from pydantic import JsonValue

from speccache.errors import CaptureError
from speccache.format.description import Reject
from speccache.format.documents import Plan
from speccache.format.fields import columns_of
from speccache.format.values import find_invalid_value
from speccache.reporting import Reporter, terms
from speccache.storage import Store
from speccache.writing.coded_shard import CodedShardWriter
from speccache.writing.prompts import Prompt
from speccache.writing.reject_limit import RejectLimit
from speccache.writing.runs import RunLog
from speccache.writing.shard_writer import ShardWriter, Values

_WARNED_REJECTS = 10


class ShardSink:
    """Used from one thread at a time."""

    def __init__(
        self,
        store: Store,
        plan: Plan,
        limit: RejectLimit,
        log: RunLog,
        reporter: Reporter,
        on_published: Callable[[int, int], None],
    ) -> None:
        self._on_published = on_published
        self._store = store
        self._plan = plan
        self._columns = columns_of(plan.fields)
        self._limit = limit
        self._log = log
        self._reporter = reporter
        self._shard: ShardWriter | None = None
        self._rejected = 0

    def begin(self, number: int, input_rejects: list[Reject], prompts: list[Prompt]) -> None:
        kind = ShardWriter if self._plan.codec.name == "raw" else CodedShardWriter
        self._shard = kind(self._store, self._plan, number)
        for reject in input_rejects:
            self._shard.reject(reject)
        self._shard.expect(prompts)

    def add(self, prompt: Prompt, values: Values, attributes: Mapping[str, JsonValue]) -> None:
        assert self._shard is not None
        started = time.perf_counter()
        vocab_size = self._plan.target.vocab_size if self._plan.target else None
        for name, column in self._columns.items():
            if invalid := find_invalid_value(column, values[name], vocab_size):
                reason = invalid.reason + (" in float16" if column.field.dtype == "float16" else "")
                self.reject(
                    Reject(id=prompt.id, reason=reason, detail=invalid.place, stage="forward")
                )
                return
        self._shard.add(prompt, values, attributes)
        self._limit.accept()
        self._log.count(write_seconds=time.perf_counter() - started)

    def reject(self, reject: Reject) -> None:
        assert self._shard is not None
        self._shard.reject(reject)
        self._limit.reject(reject)
        self._rejected += 1
        if self._rejected <= _WARNED_REJECTS:
            self._reporter.warn(f"Rejected sample {reject}")
        stop_if_hopeless(self._limit, self._plan)

    def publish(self) -> None:
        assert self._shard is not None
        started = time.perf_counter()
        number, size = self._shard.number, self._shard.publish()
        self.close()
        self._log.count(shards=1, write_seconds=time.perf_counter() - started)
        self._on_published(number, size)

    def close(self) -> None:
        """Drop a shard that was not published."""
        if self._shard is not None:
            self._shard.close()
            self._shard = None


def stop_if_hopeless(limit: RejectLimit, plan: Plan) -> None:
    if limit.hopeless or limit.reasons.total() / plan.totals.samples > limit.rate:
        remedy = f"Fix the cause (weights, engine or hardware) and give a new {terms().out}."
        if any(field.dtype == "float16" for field in plan.fields):
            remedy += " float16 ends at 65,504: if values leave its range, give --dtype bfloat16."
        raise CaptureError(
            f"{limit.describe()} {remedy} Or, to go on without those samples, run again with a "
            "higher --max-reject-rate."
        )
