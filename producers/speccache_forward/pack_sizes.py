"""Divides a batch into packs. Only the batch decides them, so they are equal on any rank."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from speccache_forward.prefixes import Pack, PrefixTree

#: The rows that fill a forward, by type of device.
PACK_TOKENS = {"cpu": 1024, "cuda": 8192}
# Attention and the stored values still take memory for every token of every sample.
_MAX_TOKENS = 32_768
# So many packs ahead are made equal.
_HORIZON = 8
# The share of the budget by which a last pack may pass it, which spares a small one after it.
_SLACK = 1 / 8


def even_packs(tree: PrefixTree, budget: int) -> Iterator[Pack]:
    """Yield packs of nearly equal rows, since sharded ranks wait for the largest of each step.

    A sample that does not fit waits for the next pack, and later ones fill the gap. Their values
    are held until it is done, so the search ends once a pack's worth is waiting.
    """
    waiting = deque(range(len(tree.samples)))
    while waiting:
        pack, size = Pack(tree), _even_size(tree, waiting, budget)
        skipped: list[int] = []
        skipped_tokens = 0
        while waiting and skipped_tokens <= budget:
            number = waiting.popleft()
            if _fits(tree, pack, number, size):
                pack.add(number)
            else:
                skipped.append(number)
                skipped_tokens += len(tree.samples[number])
        waiting.extendleft(reversed(skipped))
        yield pack


def consecutive_packs(tree: PrefixTree, budget: int) -> Iterator[Pack]:
    """Yield runs of samples, each as long as the budget allows. With none, each is alone."""
    pack = Pack(tree)
    for number in range(len(tree.samples)):
        if pack.numbers and not (budget and _fits(tree, pack, number, budget)):
            yield pack
            pack = Pack(tree)
        pack.add(number)
    if pack.numbers:
        yield pack


def _fits(tree: PrefixTree, pack: Pack, number: int, size: int) -> bool:
    """The prefix that a sample shares is not counted, so that one of any length is shared."""
    length, shared = len(tree.samples[number]), pack.shared(number)
    rows = pack.rows + length - shared
    return not pack.numbers or (rows - shared <= size and pack.tokens + length <= _MAX_TOKENS)


def _even_size(tree: PrefixTree, waiting: Iterable[int], budget: int) -> int:
    """Return the rows of a pack, if those ahead are spread over as few packs as hold them."""
    ahead = Pack(tree)
    for number in waiting:
        ahead.add(number)
        if ahead.rows > _HORIZON * budget or ahead.tokens > _HORIZON * _MAX_TOKENS:
            return budget
    return math.ceil(ahead.rows / max(1, math.ceil(ahead.rows / budget - _SLACK)))
