"""Finds the prefixes that packed samples share, so that each is computed once."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer]


class PrefixTree:
    """A batch's samples in sorted order, with the common prefix of each pair of neighbours."""

    def __init__(self, samples: Sequence[Ids], *, shares: bool) -> None:
        self.samples = samples
        self.order = sorted(range(len(samples)), key=lambda n: samples[n].astype(">u4").tobytes())
        self.positions: list[int] = np.argsort(self.order).tolist()
        self._common = [
            _common_prefix(samples[a], samples[b]) if shares else 0
            for a, b in itertools.pairwise(self.order)
        ]

    def common(self, first: int, second: int) -> int:
        """Return the length of the prefix that the samples at two sorted positions share."""
        return min(self._common[min(first, second) : max(first, second)])


class Pack:
    """The samples of one forward. Tokens of a prefix that they share take one row."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._positions: list[int] = []
        #: For each sample, the length of its shared prefix and an earlier sample that has it.
        self._prefixes: list[tuple[int, int]] = []
        #: The samples' numbers in the batch.
        self.numbers: list[int] = []
        self.tokens = self.rows = 0

    @classmethod
    def of(cls, samples: Sequence[Ids], *, shares: bool) -> Self:
        pack = cls(PrefixTree(samples, shares=shares))
        for number in range(len(samples)):
            pack.add(number)
        return pack

    @property
    def samples(self) -> list[Ids]:
        return [self._tree.samples[number] for number in self.numbers]

    def shared(self, number: int) -> int:
        """Return how many tokens of this sample of the batch have their rows here already."""
        return self._longest_prefix(number)[0]

    def add(self, number: int) -> None:
        prefix, length = self._longest_prefix(number), len(self._tree.samples[number])
        bisect.insort(self._positions, self._tree.positions[number])
        self._prefixes.append(prefix)
        self.numbers.append(number)
        self.tokens += length
        self.rows += length - prefix[0]

    def row_of_token(self) -> NDArray[np.int64]:
        """With the samples end to end, return each token's row. Rows count up as they appear."""
        rows: dict[int, NDArray[np.int64]] = {}
        count = 0
        for number, (shared, holder) in zip(self.numbers, self._prefixes, strict=True):
            own = np.arange(count, count := count + len(self._tree.samples[number]) - shared)
            rows[number] = np.concatenate([rows[holder][:shared], own]) if shared else own
        return np.concatenate(list(rows.values()))

    def _longest_prefix(self, number: int) -> tuple[int, int]:
        tree, position = self._tree, self._tree.positions[number]
        after = bisect.bisect(self._positions, position)
        neighbours = self._positions[max(after - 1, 0) : after + 1]
        return max(((tree.common(position, n), tree.order[n]) for n in neighbours), default=(0, 0))


def _common_prefix(one: Ids, other: Ids) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
