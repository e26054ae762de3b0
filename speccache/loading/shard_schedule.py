"""Schedules an epoch that shuffles a few shards at a time, without knowing the later ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from speccache.format.shard_order import group_bounds, shard_positions
from speccache.loading.order import Numbers, permutation
from speccache.loading.schedule import Batching, Schedule

#: Gives a group's samples, shard after shard, or None while they are not known.
Groups = Callable[[int], Numbers | None]

_NONE = np.empty(0, np.int64)


class Position(NamedTuple):
    """How far all ranks are in an epoch. It means the same on any number of ranks."""

    samples: int = 0
    #: With `shuffle_shards`: the group of the next sample, and the samples of the earlier groups.
    group: int = 0
    before_group: int = 0


@dataclass(frozen=True)
class ShardSchedule:
    """An epoch's order is its groups' orders, end to end. A batch may span two groups."""

    batching: Batching
    num_groups: int
    #: Each sample's tokens in a batch. Those of a group are known once `Groups` has given it.
    spans: Numbers
    world_size: int
    #: The seed and the epoch.
    key: tuple[int, int]
    shuffle: bool

    def steps(
        self, groups: Groups, start: Position, rank: int
    ) -> Iterator[tuple[Numbers, Position] | None]:
        """Yield a rank's samples for each step, and the position after it, or None to wait."""
        done, before = start.samples, start.before_group
        # The samples that no step has taken yet, and where their batches end if that is fixed.
        order, ends = _NONE, _NONE
        begun: list[tuple[int, int]] = []
        for group in range(start.group, self.num_groups):
            while (samples := groups(group)) is None:
                yield None
            samples, fixed_ends = self._arrange(samples, group, before)
            begun.append((group, before))
            order = np.concatenate([order, samples[max(0, done - before) :]])
            ends = np.concatenate([ends[ends > done], before + fixed_ends])
            before += len(samples)
            is_last = group == self.num_groups - 1
            schedule = self._schedule(order, ends[ends > done] - done, is_last)
            taken = 0
            for step, (own, _) in enumerate(schedule.steps(rank), 1):
                taken = int(schedule.bounds[step * self.world_size])
                position = done + taken
                if is_last and step == len(schedule):
                    yield own, Position(before, self.num_groups, before)
                elif position == before:
                    yield own, Position(position, group + 1, before)
                else:
                    begun = begun[max(n for n, (_, at) in enumerate(begun) if at <= position) :]
                    yield own, Position(position, *begun[0])
            order, done = order[taken:], done + taken

    def _arrange(self, samples: Numbers, group: int, before: int) -> tuple[Numbers, Numbers]:
        batching, key = self.batching, (*self.key, "group", group)
        if self.shuffle:
            samples = samples[permutation(len(samples), *key)]
        if not batching.group_by_length:
            return samples, _NONE
        # The first samples fill up the short batch with which the last group ended.
        head = 0 if batching.packed else min(-before % batching.size, len(samples))
        rest, bounds = batching.grouped(samples[head:], self.spans, key)
        return np.concatenate([samples[:head], rest]), bounds[1:] if batching.packed else _NONE

    def _schedule(self, order: Numbers, ends: Numbers, is_last: bool) -> Schedule:
        batching, size = self.batching, self.world_size
        if batching.packed and batching.group_by_length:
            bounds = np.concatenate([[0], ends])
        else:
            bounds = batching.cut(order, self.spans)
            is_full = not (batching.packed or len(order) % batching.size)
            if len(order) and not (is_last or is_full):
                bounds = bounds[:-1]
        if is_last and len(order):
            bounds = batching.last_steps(bounds, size)
            if bounds[-1] > len(order):
                # Repeats come from the last step itself, since earlier shards may be gone.
                repeats = np.resize(order[bounds[-1 - size] :], bounds[-1] - len(order))
                order = np.concatenate([order, repeats])
        return Schedule(order, bounds, size)


def known_groups(samples: Numbers, shards: Numbers, count: int, epoch: int, size: int) -> Groups:
    """Group samples that are all known. `shards` has every sample's shard, of `count`."""
    positions = shard_positions(count, epoch)[shards[samples]]
    order = np.argsort(positions, kind="stable")
    bounds = np.searchsorted(positions[order], group_bounds(count, size))
    return lambda group: samples[order[bounds[group] : bounds[group + 1]]]
