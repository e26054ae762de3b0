"""Joining samples of unequal length into a batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

_PADDING = {"topk_logprobs": -torch.inf, "routed_experts": -1}


def collate(samples: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Pad on the right to the longest sample, and add a boolean `attention_mask`.

    Padding is zero, but for empty top-k slots (-inf) and routes that were not captured (-1).
    """
    batch = {
        name: pad_rows([sample[name] for sample in samples], padding_value(name))
        for name in samples[0]
    }
    batch["attention_mask"] = attention_mask([len(sample["input_ids"]) for sample in samples])
    return batch


def pad_rows(
    parts: Sequence[torch.Tensor], filler: torch.Tensor | float, min_width: int = 0
) -> torch.Tensor:
    """Stack tensors in rows as long as the longest, or as `min_width`."""
    rows = parts[0].new_empty(len(parts), max(min_width, *map(len, parts)), *parts[0].shape[1:])
    for number, part in enumerate(parts):
        rows[number, : len(part)] = part
        rows[number, len(part) :] = filler
    return rows


def padding_value(name: str) -> float:
    return _PADDING.get(name, 0)


def attention_mask(lengths: Sequence[int]) -> torch.Tensor:
    width = max(lengths)
    # From bytes: a numpy comparison would hand the GIL over, in the Loader's threads.
    rows = bytearray().join((b"\1" * length).ljust(width, b"\0") for length in lengths)
    return torch.from_numpy(np.ndarray((len(lengths), width), np.bool_, rows))
