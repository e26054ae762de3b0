"""Predicts a cache's final size: from the codec's estimate, then from the published shards."""

from collections.abc import Iterable

from speccache.errors import CaptureError
from speccache.format.documents import Plan
from speccache.reporting import Reporter, format_bytes, terms

# An estimate that is too low by less than either is not worth a warning.
_NOTABLE_SHARE, _NOTABLE_BYTES = 0.1, 16 << 20


class Forecast:
    def __init__(self, plan: Plan, head_bytes: int, max_bytes: int | None) -> None:
        self.plan = plan
        self.head_bytes = head_bytes
        self._max_bytes = max_bytes
        self._tokens = 0
        self._has_warned = False
        #: Of the shards that have been added.
        self.shard_bytes = 0

    def add(self, number: int, size: int) -> None:
        self._tokens += self.plan.shards[number].tokens
        self.shard_bytes += size

    def watch(self, reporter: Reporter, number: int, size: int) -> None:
        """Add a shard that has just been published, and stop a capture that outgrows its limit."""
        self.add(number, size)
        if refusal := self.refusal():
            raise CaptureError(refusal)
        if warning := self.new_warning():
            reporter.warn(warning)

    @property
    def total(self) -> int:
        if not self._is_measured:
            return self.plan.planned_bytes
        return self.head_bytes + self.shard_bytes * self.plan.totals.tokens // self._tokens

    def largest_shard(self, numbers: Iterable[int]) -> int:
        tokens = max((self.plan.shards[number].tokens for number in numbers), default=0)
        return (self.total - self.head_bytes) * tokens // self.plan.totals.tokens

    def refusal(self) -> str | None:
        # Once every shard is written, stopping saves nothing.
        if not self._passes_limit or self._tokens == self.plan.totals.tokens:
            return None
        limit = f"--max-bytes allows {format_bytes(self._max_bytes or 0)}"
        if self._is_measured:
            return (
                f"{self._correction}, and {limit}. Those shards are safe: raise it and run the "
                f"same command again, or give a new {terms().out} and {terms().shrink}."
            )
        return (
            f"The cache would take {format_bytes(self.total)}, and {limit}. Raise it, or "
            f"{terms().shrink}."
        )

    def new_warning(self) -> str | None:
        """Say, once, that the estimate was too low."""
        excess = self.total - self.plan.planned_bytes
        is_notable = excess > max(_NOTABLE_SHARE * self.plan.planned_bytes, _NOTABLE_BYTES)
        if self._has_warned or excess <= 0 or not (is_notable or self._passes_limit):
            return None
        self._has_warned = True
        return self._correction + (
            ": that is past --max-bytes."
            if self._passes_limit
            else ". If the disk fills up, make room and run the same command again: it resumes."
        )

    @property
    def _is_measured(self) -> bool:
        return self.plan.codec.name != "raw" and self._tokens > 0

    @property
    def _passes_limit(self) -> bool:
        return self._max_bytes is not None and self.total > self._max_bytes

    @property
    def _correction(self) -> str:
        return (
            f"Under --codec {self.plan.codec} the cache was estimated at "
            f"{format_bytes(self.plan.planned_bytes)}, but by its shards so far it takes "
            f"{format_bytes(self.total)}"
        )
