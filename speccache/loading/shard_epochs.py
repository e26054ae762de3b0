"""A Loader's epochs under `shuffle_shards`, from finished caches or from a running capture."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from speccache.errors import UsageError
from speccache.following.reader import FollowedCache, ShardAbsentError
from speccache.format.shard_order import group_bounds, shard_order
from speccache.loading.arguments import require_whole
from speccache.loading.caches import Caches
from speccache.loading.follower import Follower, FollowerFile
from speccache.loading.lengths import SampleLengths
from speccache.loading.order import Mixture, Numbers
from speccache.loading.schedule import Batching
from speccache.loading.shard_schedule import Groups, Position, ShardSchedule, known_groups
from speccache.writing.ranks import Rank

Steps = Iterator[tuple[Numbers, Position] | None]
Batches = Generator[tuple[dict[str, torch.Tensor], Position], None, None]
#: Reads steps ahead. It calls its second argument when it has to wait for the next step.
Prefetch = Callable[[Steps, Callable[[], None]], Batches]


@dataclass
class ShardEpochs:
    caches: Caches
    mixture: Mixture
    batching: Batching
    shuffle_shards: int
    seed: int
    shuffle: bool
    lengths: SampleLengths
    _counted: tuple[tuple[int, int], int] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self._shards, self._count = self.caches.shard_numbers()
        self._bounds = group_bounds(self._count, self.shuffle_shards)
        self.num_groups = len(self._bounds) - 1
        reader = self.caches.datasets[0]._reader
        self._followed = reader if isinstance(reader, FollowedCache) else None
        spans = self.lengths.spans
        self._planned_spans = spans.copy() if self._followed else spans

    def count_steps(self, epoch: int, world_size: int) -> int:
        """Of a running capture by its plan alone, so that the count does not depend on the time."""
        if self._counted is None or self._counted[0] != (epoch, world_size):
            steps = self._planned_steps(epoch, Position(), world_size)
            self._counted = (epoch, world_size), sum(1 for _ in steps)
        return self._counted[1]

    def position_after(self, epoch: int, world_size: int, steps: int) -> Position:
        groups = self._captured(epoch) if self._followed else self._known(epoch)
        taken = self._schedule(epoch, world_size).steps(groups, Position(), 0)
        position = Position()
        for _, step in zip(range(steps), filter(None, taken), strict=False):
            position = step[1]
        return position

    def batches(self, epoch: int, start: Position, rank: Rank, prefetch: Prefetch) -> Batches:
        schedule = self._schedule(epoch, rank.world_size)
        if (cache := self._followed) is None:
            yield from prefetch(
                schedule.steps(self._known(epoch), start, rank.number), lambda: None
            )
            return
        file, absent = self._follower_file(cache, rank), None
        file.is_released = False
        while True:
            follower = Follower(
                cache, file, epoch, self.shuffle_shards, start.group, self.lengths.correct, absent
            )
            steps = schedule.steps(follower.samples, start, rank.number)
            try:
                with follower, contextlib.closing(prefetch(steps, follower.wait)) as batches:
                    for batch, start in batches:
                        follower.move_to(start.group)
                        yield batch, start
                    follower.move_to(self.num_groups)
                return
            except ShardAbsentError as error:
                # The window has gone back for another trainer. This one waits for its turn.
                absent = error.number

    def unfollow(self, epoch: int, position: Position, rank: Rank) -> None:
        if (cache := self._followed) is not None:
            at = epoch * self._count + self._bounds[position.group]
            file = self._follower_file(cache, rank)
            file.is_released = True
            file.write(at, at, at, waiting=False)

    def saved_position(self, samples: int, state: Mapping[str, Any]) -> Position:
        group, before = state.get("group", -1), state.get("samples_before_group", -1)
        require_whole(0, group=group, samples_before_group=before)
        if group > self.num_groups or before > samples:
            raise UsageError(
                "The state's group is not one of this order. Load one that state_dict() returned, "
                "unchanged."
            )
        return Position(samples, int(group), int(before))

    def has_ended(self, epoch: int, position: Position, world_size: int) -> bool:
        """Whether no step is left. With `drop_last` that can be so before the last group."""
        return next(self._planned_steps(epoch, position, world_size), None) is None

    def _planned_steps(self, epoch: int, start: Position, world_size: int) -> Steps:
        schedule = replace(self._schedule(epoch, world_size), spans=self._planned_spans)
        return schedule.steps(self._known(epoch), start, 0)

    def _follower_file(self, cache: FollowedCache, rank: Rank) -> FollowerFile:
        return FollowerFile.of(cache, str(self.caches.datasets[0]._trainer), rank)

    def _schedule(self, epoch: int, world_size: int) -> ShardSchedule:
        key = (self.seed, epoch if self.shuffle else 0)
        return ShardSchedule(
            self.batching, self.num_groups, self.lengths.spans, world_size, key, self.shuffle
        )

    def _known(self, epoch: int) -> Groups:
        samples = self.mixture.order(epoch, shuffle=False)
        return known_groups(samples, self._shards, self._count, epoch, self.shuffle_shards)

    def _captured(self, epoch: int) -> Groups:
        """Give the groups without their values, which a window may have evicted."""

        def samples(group: int) -> Numbers:
            assert self._followed is not None
            shards = shard_order(self._count, epoch)[self._bounds[group] : self._bounds[group + 1]]
            parts = [self._followed.captured_samples(number) for number in shards.tolist()]
            for part in parts:
                self.lengths.correct(part.indices, part.lengths)
            return np.concatenate([part.indices for part in parts])

        return samples
