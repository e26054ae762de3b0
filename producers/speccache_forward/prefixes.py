"""Finds the prefixes that packed samples share, so that each is computed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from speccache import Prompt

# Attention and the stored values still take memory for every token of every sample.
_MAX_TOKENS = 32_768
_ROOT = -1

#: The row of each token, by the row before it and its id.
_Tree = dict[tuple[int, int], int]


@dataclass(frozen=True)
class SharedRows:
    """With the samples end to end, each token's row, and for each row the first token in it."""

    of_token: torch.Tensor
    first_token: torch.Tensor


def shared_rows(samples: Sequence[torch.Tensor]) -> SharedRows | None:
    """Return None if no two samples start alike."""
    tree: _Tree = {}
    of_token: list[int] = []
    first_token: list[int] = []
    for ids in samples:
        known = len(tree)
        of_token += _insert(tree, ids.tolist())
        first_token += range(len(of_token) - (len(tree) - known), len(of_token))
    if len(first_token) == len(of_token):
        return None
    return SharedRows(samples[0].new_tensor(of_token), samples[0].new_tensor(first_token))


def cut_sharing_packs(samples: Iterable[Prompt], budget: int) -> Iterator[list[Prompt]]:
    """Yield runs of samples. Each joins if the rows, less those it shares, then fit the budget."""
    pack: list[Prompt] = []
    tree: _Tree = {}
    tokens = 0
    for sample in samples:
        ids, known = sample.input_ids.tolist(), len(tree)
        _insert(tree, ids)
        shared = len(ids) - (len(tree) - known)
        if pack and (len(tree) - shared > budget or tokens + len(ids) > _MAX_TOKENS):
            yield pack
            pack, tree, tokens = [], {}, 0
            _insert(tree, ids)
        pack.append(sample)
        tokens += len(ids)
    if pack:
        yield pack


def _insert(tree: _Tree, ids: list[int]) -> list[int]:
    row = _ROOT
    return [row := tree.setdefault((row, token), len(tree)) for token in ids]
