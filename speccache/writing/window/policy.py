"""Decides which shards to capture next, and which to evict for them. It touches no file."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from speccache.following.trainers import Trainer
from speccache.format.shard_order import shard_order, shard_positions
from speccache.writing.window.budget import Budget, Numbers


@dataclass
class Decision:
    """The evictions come first: the captures count on their room."""

    evict: list[int] = field(default_factory=list)
    capture: list[int] = field(default_factory=list)
    #: The position of the first shard that is needed and not on disk, or else the last epoch's end.
    captured_up_to: int = 0
    lacks_room: bool = False
    #: The trainers whose next step cannot fit, each with the bytes that it takes.
    too_small_for: dict[str, int] = field(default_factory=dict)


class Policy:
    """Serves the trainer that is furthest behind, and evicts what is needed again last."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._count = len(budget.bounds)
        self.end = self._count * budget.window.epochs
        #: The size that each shard had when it was last seen, or 0.
        self._sizes = np.zeros(self._count, np.int64)

    def active(self, trainers: Sequence[Trainer]) -> list[Trainer]:
        return [one for one in trainers if not one.released and one.position < self.end]

    def decide(
        self,
        on_disk: Mapping[int, int],
        in_flight: Collection[int],
        trainers: Sequence[Trainer],
        most: int,
    ) -> Decision:
        """Choose up to `most` shards. Without a trainer, nothing is evicted for them."""
        budget, active = self._budget, self.active(trainers)
        self._sizes[list(on_disk)] = list(on_disk.values())
        low = min((trainer.position for trainer in active), default=0)
        behind = [trainer for trainer in active if trainer.position == low]
        needs = max([low + 1, *(trainer.needs for trainer in behind)])
        used = sum(on_disk.values()) + int(budget.bounds[list(in_flight)].sum())
        decision, present = Decision(captured_up_to=self.end), {*on_disk}
        evictable: list[tuple[int, int, int]] | None = None

        def evict(position: int, most_cost: int, lack: int) -> int:
            nonlocal evictable
            evictable = evictable or self._evictable(on_disk, active, low)
            victims = _choose(evictable, on_disk, present, position, most_cost, lack)
            decision.evict += victims
            present.difference_update(victims)
            return sum(on_disk[victim] for victim in victims)

        if used > budget.window.bytes:  # An earlier run had a larger window.
            used -= evict(-1, 2, used - budget.window.bytes)
        for position, number in self._upcoming(low):
            if number in present:
                continue
            decision.captured_up_to = min(decision.captured_up_to, position)
            if number in in_flight:
                continue
            if len(decision.capture) >= most:
                break
            lack = used + int(budget.bounds[number]) - budget.window.bytes
            is_busy = bool(in_flight or decision.capture)
            # Shards under way take less than is reserved, and a window may yet hold everything.
            if lack > 0 and active and not (is_busy and self.may_hold_everything()):
                is_soon = position < max(needs, low + 2 * budget.shuffle_shards)
                most_cost = 2 if position < needs and not is_busy else int(is_soon)
                freed = evict(position, most_cost, lack)
                used, lack = used - freed, lack - freed
            if lack > 0:
                decision.lacks_room = True
                if position < needs and not is_busy:
                    decision.too_small_for = {one.name: self._bytes_of(one) for one in behind}
                break
            decision.capture.append(number)
            used += int(budget.bounds[number])
        return decision

    def _upcoming(self, low: int) -> Iterator[tuple[int, int]]:
        """Yield each shard once, at the position where it is next needed."""
        epoch, first = divmod(low, self._count)
        order = shard_order(self._count, epoch)
        for index in range(first, self._count):
            yield low + index - first, order.item(index)
        if (start := (epoch + 1) * self._count) < self.end:
            later = np.sort(shard_positions(self._count, epoch + 1)[order[:first]])
            order = shard_order(self._count, epoch + 1)
            for index in later.tolist():
                yield start + index, order.item(index)
        elif self.may_hold_everything():
            yield from ((self.end, number) for number in order[:first].tolist())

    def _next_needs(self, shards: Numbers, position: int) -> Numbers:
        epoch, first = divmod(position, self._count)
        now = shard_positions(self._count, epoch)[shards]
        later = self._count + shard_positions(self._count, epoch + 1)[shards]
        positions: Numbers = epoch * self._count + np.where(now >= first, now, later)
        return positions.clip(max=self.end)

    def _evictable(
        self, on_disk: Mapping[int, int], active: Sequence[Trainer], low: int
    ) -> list[tuple[int, int, int]]:
        """List each shard's cost of eviction, next need and number, the first to go first.

        The cost is 0 once every trainer has passed a shard. It is 1 for one that a trainer has yet
        to read, which can be in the way after another went back, and 2 for a resident one.
        """
        shards = np.fromiter(on_disk, np.int64, len(on_disk))
        needed = self._next_needs(shards, low)
        costs = np.zeros(len(shards), np.int64)
        for position in {trainer.position for trainer in active}:
            epoch_end = (position // self._count + 1) * self._count
            soon = min(max(epoch_end, position + 2 * self._budget.shuffle_shards), self.end)
            costs[self._next_needs(shards, position) < soon] = 1
        if self._budget.window.epochs > 1:
            costs[self._budget.resident(self._expected_sizes())[shards] & (needed < self.end)] = 2
        order = np.lexsort((-needed, costs))
        return list(zip(*(part[order].tolist() for part in (costs, needed, shards)), strict=True))

    def _expected_sizes(self) -> Numbers:
        estimates, known = self._budget.estimates, self._sizes > 0
        ratio = self._sizes.sum() / estimates[known].sum() if known.any() else 1
        return np.where(known, self._sizes, (estimates * ratio).astype(np.int64))

    def may_hold_everything(self) -> bool:
        return int(self._expected_sizes().sum()) <= self._budget.window.bytes

    def _bytes_of(self, trainer: Trainer) -> int:
        positions = range(trainer.position, max(trainer.needs, trainer.position + 1))
        shards = {shard_order(self._count, p // self._count)[p % self._count] for p in positions}
        return int(self._budget.bounds[list(shards)].sum())


def _choose(
    evictable: Sequence[tuple[int, int, int]],
    sizes: Mapping[int, int],
    present: Collection[int],
    position: int,
    most_cost: int,
    lack: int,
) -> list[int]:
    """Return shards that make the room and are not needed before `position`, or else none."""
    chosen = []
    for cost, needed, number in evictable:
        if cost > most_cost:
            break
        if needed > position and number in present:
            chosen.append(number)
            if (lack := lack - sizes[number]) <= 0:
                return chosen
    return []
