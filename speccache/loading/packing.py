"""Joining samples end to end, and cutting the result for context parallelism."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.errors import UsageError
from speccache.loading.arguments import require_whole
from speccache.loading.collate import require_alike

_BOUNDARIES = ("cu_seqlens", "cu_seqlens_padded")
_ADDED = ("position_ids", "sequence_ids", "cp_index", *_BOUNDARIES)


def pack(
    samples: Sequence[Mapping[str, torch.Tensor]], *, cp_size: int | None = None
) -> dict[str, torch.Tensor]:
    """Join samples into one row, `[1, N, ...]`. Nothing is shifted.

    With `cp_size`, each sample is padded on the right to a multiple of `2 * cp_size`. Padding is
    zero, but for empty top-k slots (-inf) and routes (experts 0..K-1, which a router can replay).

    The batch gains `position_ids`, `sequence_ids` (each token's sample, -1 on padding),
    `cu_seqlens` (of the real lengths) and `cu_seqlens_padded` (where each sample starts).
    It has no `attention_mask`, since a model given one would attend across samples.
    """
    if cp_size is not None and cp_size < 1:
        raise UsageError(f"cp_size must be 1 or more, or None for no padding; got {cp_size}.")
    require_whole(1, cp_size=cp_size)
    require_alike(samples, "pack")
    if clashes := [name for name in (*_ADDED, "attention_mask") if name in samples[0]]:
        raise UsageError(f"pack lays out the row itself. Remove {clashes[0]} from the samples.")
    lengths = [len(sample["input_ids"]) for sample in samples]
    gaps = (padded_lengths(np.array(lengths), cp_size) - lengths).tolist()
    batch = {name: _join(name, [sample[name] for sample in samples], gaps) for name in samples[0]}
    return batch | packed_layout(lengths, cp_size, batch["input_ids"].device)


def padded_lengths(lengths: NDArray[np.int64], cp_size: int | None) -> NDArray[np.int64]:
    """Return the tokens that each sample takes up in a packed row."""
    return lengths if cp_size is None else lengths + -lengths % (2 * cp_size)


def packed_filler(name: str, like: torch.Tensor) -> torch.Tensor:
    """Return what a padding token holds in a field, to be broadcast over its rows."""
    if name == "routed_experts":
        return torch.arange(like.shape[-1], device=like.device).to(like.dtype)
    return like.new_full((), -torch.inf if name == "topk_logprobs" else 0)


def packed_layout(
    lengths: Sequence[int], cp_size: int | None, device: torch.device | str
) -> dict[str, torch.Tensor]:
    """Return the keys that say where samples of these lengths lie in a packed row."""
    real = torch.tensor(lengths, device=device)
    padded = real.new_tensor(padded_lengths(np.array(lengths), cp_size))
    owners, positions = _enumerate_runs(padded)
    return {
        "position_ids": positions[None],
        "sequence_ids": torch.where(positions < real[owners], owners, -1)[None],
        "cu_seqlens": _cumulative(real),
        "cu_seqlens_padded": _cumulative(padded),
    }


def cp_slice(
    batch: Mapping[str, torch.Tensor], *, cp_rank: int, cp_size: int
) -> dict[str, torch.Tensor]:
    """Return one context-parallel rank's share of a batch from `pack`.

    Each sample is cut into `2 * cp_size` chunks, and rank r takes chunks r and
    `2 * cp_size - 1 - r`, which evens out the cost of causal attention. The cumulative lengths
    stay those of the whole batch, and `cp_index` gives each token's position in it.
    """
    require_whole(0, cp_size=cp_size)
    if not 0 <= cp_rank < cp_size:
        raise UsageError(f"cp_rank must be from 0 to cp_size - 1; got {cp_rank} of {cp_size}.")
    if "cp_index" in batch or "cu_seqlens_padded" not in batch:
        raise UsageError(
            f"cp_slice takes the whole result of speccache.pack(samples, cp_size={cp_size}), "
            f"but this batch is {'already a slice' if 'cp_index' in batch else 'not packed'}."
        )
    boundaries = batch["cu_seqlens_padded"].long()
    padded = boundaries.diff()
    if (padded % (2 * cp_size)).any():
        raise UsageError(
            f"The samples of this batch are not padded to multiples of {2 * cp_size}. "
            f"Pack them with speccache.pack(samples, cp_size={cp_size})."
        )
    chunk = padded // (2 * cp_size)
    taken = chunk.new_tensor([cp_rank, 2 * cp_size - 1 - cp_rank])
    starts = (boundaries[:-1, None] + chunk[:, None] * taken).flatten()
    owners, offsets = _enumerate_runs(chunk.repeat_interleave(2))
    index = starts[owners] + offsets

    row = (1, int(boundaries[-1]))
    part = {"cp_index": index[None]}
    for name, values in batch.items():
        if name in _BOUNDARIES:
            part[name] = values
        elif values.shape[:2] == row:
            part[name] = values.index_select(1, index.to(values.device))
        else:
            raise UsageError(
                f"{name} has the shape {tuple(values.shape)}, but the batch's tokens have {row}. "
                "Add a per-token field to the samples before packing, and any other after slicing."
            )
    return part


def _join(name: str, parts: Sequence[torch.Tensor], gaps: Sequence[int]) -> torch.Tensor:
    like = parts[0]
    filler = packed_filler(name, like)
    pieces = []
    for part, gap in zip(parts, gaps, strict=True):
        pieces += [part, filler.expand(gap, *like.shape[1:])] if gap else [part]
    return torch.cat(pieces)[None]


def _enumerate_runs(lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For runs laid end to end, return each element's run and its offset in that run."""
    owners = torch.repeat_interleave(lengths)
    starts = lengths.cumsum(0) - lengths
    return owners, torch.arange(len(owners), device=lengths.device) - starts[owners]


def _cumulative(lengths: torch.Tensor) -> torch.Tensor:
    # Variable-length attention kernels take int32.
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
