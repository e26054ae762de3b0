"""Cuts an epoch's order into batches, and assigns those to the ranks.

A position in an epoch counts samples of its order, so it means the same on any number of ranks.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from speccache.loading.order import Numbers, permutation

# Samples are regrouped only within such a window of the order, which keeps an epoch random.
_WINDOW_BATCHES = 64
_WINDOW_SAMPLES = 1024


@dataclass(frozen=True)
class Schedule:
    """Batch i is `order[bounds[i]:bounds[i + 1]]`. Past its end, the order starts over."""

    order: Numbers
    bounds: Numbers
    world_size: int

    def __len__(self) -> int:
        return (len(self.bounds) - 1) // self.world_size

    def steps(self, rank: int) -> Iterator[tuple[Numbers, int]]:
        """Yield a rank's samples for each step, and the position that all ranks reach with it."""
        order, bounds, steps = self.order, self.bounds, len(self)
        for step in range(steps):
            first = step * self.world_size + rank
            start, stop = bounds.item(first), bounds.item(first + 1)
            wraps = stop > len(order)
            samples = order[np.arange(start, stop) % len(order)] if wraps else order[start:stop]
            yield samples, self.position(step + 1)

    def position(self, steps: int) -> int:
        """Return the position that all ranks reach with so many steps."""
        return int(self.bounds[steps * self.world_size]) if steps < len(self) else len(self.order)


@dataclass(frozen=True)
class Batching:
    """`size` counts samples or, if `packed`, tokens."""

    size: int
    packed: bool
    group_by_length: bool
    drop_last: bool

    def schedule(
        self, order: Numbers, lengths: Numbers, start: int, world_size: int, key: tuple[int, int]
    ) -> Schedule:
        """Plan an epoch from the position `start` on. `key` seeds the order of grouped batches."""
        if self.group_by_length:
            order, bounds = self.grouped(order, lengths, key)
            bounds = np.concatenate([[start], bounds[bounds > start]])
        else:
            bounds = start + self.cut(order[start:], lengths)
        return Schedule(order, self.last_steps(bounds, world_size), world_size)

    def cut(self, order: Numbers, lengths: Numbers) -> Numbers:
        """Return the bounds of batches that take the samples in turn."""
        if self.packed:
            return _fill_in_turn(lengths[order], self.size)
        return np.append(np.arange(0, len(order), min(self.size, len(order) + 1)), len(order))

    def last_steps(self, bounds: Numbers, world_size: int) -> Numbers:
        """Return the bounds with which every rank ends the epoch on the same step."""
        if not self.drop_last:
            return _even_out(bounds, world_size)
        if not self.packed and len(bounds) > 1 and bounds[-1] - bounds[-2] < self.size:
            return bounds[:-1]
        return bounds

    def grouped(
        self, order: Numbers, lengths: Numbers, key: tuple[object, ...]
    ) -> tuple[Numbers, Numbers]:
        """Return the order with samples of like length together, and its batches' bounds."""
        window = _WINDOW_SAMPLES if self.packed else _WINDOW_BATCHES * self.size
        # A short batch is made of the order's last samples, whatever their lengths, and stays last.
        grouped = len(order) if self.packed else len(order) - len(order) % self.size
        batch_of = np.empty(len(order), np.int64)
        count = 0
        for first in range(0, grouped, window):
            sizes = lengths[order[first : min(first + window, grouped)]]
            longest_first = np.argsort(-sizes, kind="stable")
            numbers = (
                _fill_best(sizes[longest_first].tolist(), self.size)
                if self.packed
                else np.arange(len(sizes)) // self.size
            )
            batch_of[first + longest_first] = count + numbers
            count += int(numbers.max()) + 1
        batch_of[:grouped] = permutation(count, *key, "batches")[batch_of[:grouped]]
        batch_of[grouped:] = count
        bounds = np.concatenate([[0], np.cumsum(np.bincount(batch_of))])
        return order[np.argsort(batch_of, kind="stable")], bounds


def _fill_in_turn(lengths: Numbers, budget: int) -> Numbers:
    """Return the bounds of batches that each take samples until the next would not fit."""
    totals = np.concatenate([[0], np.cumsum(lengths)])
    ends = np.searchsorted(totals, totals + min(budget, int(totals[-1])), side="right") - 1
    bounds = [0]
    while bounds[-1] < len(lengths):
        bounds.append(ends.item(bounds[-1]))
    return np.array(bounds)


def _fill_best(lengths: list[int], budget: int) -> Numbers:
    """Put each sample into the fullest batch that has room for it, and return their numbers."""
    rooms: list[tuple[int, int]] = []
    numbers = []
    for length in lengths:
        position = bisect.bisect_left(rooms, (length, 0))
        room, number = rooms.pop(position) if position < len(rooms) else (budget, len(rooms))
        bisect.insort(rooms, (room - length, number))
        numbers.append(number)
    return np.array(numbers)


def _even_out(bounds: Numbers, world_size: int) -> Numbers:
    """Give every rank a last batch: split the last ones, and repeat samples only failing that."""
    lacking = -(len(bounds) - 1) % world_size
    if not lacking:
        return bounds
    inside = np.ones(bounds[-1] + 1, np.bool_)
    inside[: bounds[0]] = inside[bounds] = False
    cuts = np.flatnonzero(inside)[-lacking:]
    repeats = bounds[-1] + 1 + np.arange(lacking - len(cuts))
    return np.sort(np.concatenate([bounds, cuts, repeats]))
