"""Joining samples of unequal length into a batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from speccache.errors import UsageError

_PADDING = {"topk_logprobs": -torch.inf, "routed_experts": -1}


def collate(samples: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Pad on the right to the longest sample, and add a boolean `attention_mask`.

    Padding is zero, but for empty top-k slots (-inf) and routes that were not captured (-1).
    """
    require_alike(samples, "collate")
    batch = {
        name: pad_rows([sample[name] for sample in samples], padding_value(name))
        for name in samples[0]
    }
    mask = attention_mask([len(sample["input_ids"]) for sample in samples])
    return batch | {"attention_mask": mask.to(batch["input_ids"].device)}


def require_alike(samples: Sequence[Mapping[str, torch.Tensor]], caller: str) -> None:
    """Refuse samples that torch would join all the same, by casting or broadcasting."""
    first = samples[0] if samples and not isinstance(samples, Mapping) else {}
    if "input_ids" not in first or first["input_ids"].dim() != 1:
        raise UsageError(
            f"{caller} takes a list of one or more samples, as a Dataset returns them."
        )
    for number, sample in enumerate(samples):
        if sample.keys() != first.keys():
            raise UsageError(
                f"Sample {number} has the fields {sorted(sample)}, and sample 0 has "
                f"{sorted(first)}. Open each Dataset with the same `fields`."
            )
        for name, values in sample.items():
            shape = (len(sample["input_ids"]), *first[name].shape[1:])
            if (values.shape, values.dtype) != (shape, first[name].dtype):
                raise UsageError(
                    f"Sample {number}: {name} is {values.dtype} {tuple(values.shape)}, not "
                    f"{first[name].dtype} {shape}. Give every field one row per token, "
                    "of the same dtype and shape in all samples."
                )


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
