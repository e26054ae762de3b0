"""Padding and shifting helpers that several layouts share."""

from dataclasses import dataclass

import torch

from speccache.plugin import Layout

Tensors = dict[str, torch.Tensor]


@dataclass(eq=False, kw_only=True)
class FixedLength(Layout):
    """Every batch is as long as `max_length`, or else as the longest sample of all."""

    fixed_length: bool = True

    @property
    def min_width(self) -> int:
        return (self.max_length or self.longest) if self.fixed_length else 0


def real_tokens(rows: Tensors, lengths: list[int]) -> torch.Tensor:
    """Return where the rows hold no padding."""
    ids = rows["input_ids"]
    return torch.arange(ids.shape[1], device=ids.device) < ids.new_tensor(lengths)[:, None]


def last_tokens(lengths: list[int]) -> tuple[list[int], list[int]]:
    """Return the index of each row's last real token."""
    return list(range(len(lengths))), [length - 1 for length in lengths]


def shift_left(values: torch.Tensor) -> torch.Tensor:
    return torch.cat([values[:, 1:], torch.zeros_like(values[:, :1])], 1)


def shift_right(values: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.zeros_like(values[:, :1]), values[:, :-1]], 1)


def choose_pad_id(layout: Layout, given: int | None) -> int:
    """Return the tokenizer's pad token, or else its first stop token, or else 0."""
    if given is not None:
        if isinstance(given, bool) or not isinstance(given, int) or given < 0:
            raise layout.refusal(f"takes a token id as pad_id; got {given!r}.")
        return given
    tokenizer = layout.dataset.manifest.tokenizer
    known = [tokenizer.pad_id, *tokenizer.eos_ids] if tokenizer else []
    return next((token for token in known if token is not None), 0)
