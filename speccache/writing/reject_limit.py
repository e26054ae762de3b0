"""Stops a run whose reject rate is too high."""

from collections import Counter

from speccache.format.description import Reject
from speccache.writing.prompts import TURN_LEFT_OUT

# Rejects come in bursts, so a run stops before its end only on plain evidence.
_EARLY_REJECTS = 32
_EARLY_FACTOR = 4


class RejectLimit:
    """Counts inputs and rejects against a highest allowed rate."""

    def __init__(self, rate: float, noun: str) -> None:
        self.rate = rate
        self.noun = noun
        self.seen = 0
        self.reasons: Counter[str] = Counter()
        self._examples: dict[str, Reject] = {}

    def accept(self, count: int = 1) -> None:
        self.seen += count

    def reject(self, reject: Reject) -> None:
        if reject.reason == TURN_LEFT_OUT:
            return
        self.seen += 1
        self.reasons[reject.reason] += 1
        self._examples.setdefault(reject.reason, reject)

    @property
    def exceeded(self) -> bool:
        """Whether the inputs seen so far are past the rate: the test at the end of a run."""
        return self.seen > 0 and self.reasons.total() / self.seen > self.rate

    @property
    def hopeless(self) -> bool:
        """Whether a run that has more to see should stop now."""
        rejected = self.reasons.total()
        return rejected >= _EARLY_REJECTS and rejected / self.seen > _EARLY_FACTOR * self.rate

    def describe(self) -> str:
        """Say how much was rejected and mostly why."""
        rejected = self.reasons.total()
        reason, count = self.reasons.most_common(1)[0]
        first = str(self._examples[reason]).replace(f": {reason}", "", 1)
        return (
            f"{rejected:,} of {self.seen:,} {self.noun} ({rejected / self.seen:.1%}) were "
            f"rejected, past the limit of {self.rate * 100:g}%. The commonest reason, "
            f"for {count:,} of them: {reason}. The first: {first}."
        )
