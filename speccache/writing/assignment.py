"""Assigns a plan's missing shards to ranks. Rank 0 decides, since their listings may differ."""

import contextlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.hashing import checksum
from speccache.format.limits import MAX_DOCUMENT_BYTES
from speccache.storage import Store
from speccache.writing.ranks import Rank
from speccache.writing.runs import JOB_FOLDER, RunLog


@dataclass(frozen=True)
class Assignment:
    """Every shard has an owner: its number modulo the world size, unless it was moved."""

    world_size: int
    moved: Mapping[int, int] = field(default_factory=dict)

    @classmethod
    def balance(cls, world_size: int, missing: Sequence[int]) -> Self:
        ranks = ((shard, index % world_size) for index, shard in enumerate(missing))
        return cls(world_size, {shard: rank for shard, rank in ranks if rank != shard % world_size})

    @classmethod
    def read(cls, store: Store, world_size: int) -> Self:
        with contextlib.suppress(DamagedFileError, ValueError, TypeError, RecursionError):
            pairs = json.loads(store.read(_path(world_size), MAX_DOCUMENT_BYTES))
            if all(isinstance(number, int) for pair in pairs for number in pair):
                return cls(world_size, dict(pairs))
        return cls(world_size)

    def owner(self, shard: int) -> int:
        return self.moved.get(shard, shard) % self.world_size

    def is_balanced(self, missing: Sequence[int]) -> bool:
        most = max(Counter(map(self.owner, missing)).values())
        return most == -(-len(missing) // self.world_size)

    def encode(self) -> bytes:
        return json.dumps(list(self.moved.items())).encode()


def assign(store: Store, rank: Rank, log: RunLog, missing: Sequence[int]) -> Assignment:
    """Return the assignment that all running jobs of this size use. `missing` is listed first."""
    if rank.world_size == 1 or not missing:
        return Assignment(rank.world_size)
    decide = _decide if rank.is_rank_zero else _await_decision
    assignment = decide(store, rank.world_size, log, missing)
    log.note(assignment=checksum(assignment.encode()))
    return assignment


def _decide(store: Store, world_size: int, log: RunLog, missing: Sequence[int]) -> Assignment:
    if not Assignment.read(store, world_size).is_balanced(missing):
        # Ranks that run already, of a second job or before a restart of rank 0, keep their shards.
        with log.busy():
            is_in_use = log.has_assigned_peer()
        if not is_in_use:
            # Two jobs that both get here have listed the same shards, and write the same bytes.
            store.overwrite(_path(world_size), Assignment.balance(world_size, missing).encode())
    return Assignment.read(store, world_size)


def _await_decision(
    store: Store, world_size: int, log: RunLog, missing: Sequence[int]
) -> Assignment:
    assignment, unpublished = Assignment(world_size), list(missing)

    def is_decided() -> bool:
        nonlocal assignment
        if announced := log.announced_assignments():
            assignment = Assignment.read(store, world_size)
            if checksum(assignment.encode()) in announced:
                return True
        # Rank 0 may have finished and left, if this rank had no shard.
        while unpublished and store.exists(paths.shard(unpublished[-1])):
            unpublished.pop()
        return not unpublished

    log.wait(is_decided, lambda: "rank 0 to assign the missing shards")
    return assignment


def _path(world_size: int) -> str:
    return f"{JOB_FOLDER}/assignment-{world_size}.json"
