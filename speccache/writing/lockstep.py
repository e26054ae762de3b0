"""The order in which a rank writes its shards when all ranks' forwards run in lockstep."""

from collections.abc import Sequence

from speccache.format.documents import Plan

# Sorted in runs of so many, the shards still appear nearly in the cache's order.
_RUN = 8


def largest_first(plan: Plan, shards: Sequence[int]) -> list[int]:
    """Each step waits for its largest forward, so the ranks' short shards should coincide."""
    runs = (shards[start : start + _RUN] for start in range(0, len(shards), _RUN))
    return [n for run in runs for n in sorted(run, key=lambda n: -plan.shards[n].tokens)]
