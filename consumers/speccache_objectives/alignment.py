"""Aligns each draft position with its cached row, and masks it. All shifting is done here."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from speccache import UsageError
from speccache_objectives.arguments import require_whole

Batch = Mapping[str, torch.Tensor]

_SLICE_REMEDY = (
    "A token's successor may be on another rank. Pass the whole packed batch, with "
    'anchors=part["cp_index"], where part is this rank\'s speccache.cp_slice.'
)


@dataclass(frozen=True)
class Alignment:
    """The supervised draft positions, and the batch's rows that they are compared with."""

    #: In the shape of the draft's positions.
    mask: torch.Tensor
    #: The flat index of each true entry of `mask`, in the order of `rows`.
    positions: torch.Tensor
    #: For each of those, the flat index of the batch's row that predicts the same token. Ascending.
    rows: torch.Tensor


def align(
    batch: Batch,
    shape: torch.Size,
    *,
    ahead: int,
    anchors: torch.Tensor | None,
    unusable_rows: Mapping[str, torch.Tensor],
) -> Alignment:
    """Match draft positions of the given shape with a batch that has passed `check_batch`.

    `unusable_rows` maps an error message to the `[B, S]` rows that cause it if they are used.
    """
    sequences = _sequence_ids(batch)
    (num_rows, length), device = sequences.shape, sequences.device
    if anchors is None:
        anchors = torch.arange(length, device=device).expand(num_rows, length)
    _check_layout(shape, anchors, num_rows, ahead)
    require_whole("ahead", ahead, 1, 2**31)

    anchors = anchors.to(device, torch.int64)
    block = torch.arange(shape[2] if len(shape) == 3 else 1, device=device)
    tokens = anchors[..., None] + ahead + block
    first = torch.arange(num_rows, device=device)[:, None, None] * length
    flat_tokens = first + tokens.clamp(0, length - 1)
    owners = sequences.take(first + anchors[..., None].clamp(0, length - 1))
    mask = (
        (anchors[..., None] >= 0)
        & (tokens < length)
        & (owners >= 0)
        & (owners == sequences.take(flat_tokens))
        & batch["loss_mask"].take(flat_tokens).bool()
    )
    rows = (flat_tokens - 1).clamp(min=0)

    violations = {
        f"anchors must be positions in the batch's rows, from 0 to {length - 1}, or -1 for none.": (
            (anchors < -1) | (anchors >= length)
        ),
        "The position_ids of this batch jump within a sample, as in a context-parallel slice. "
        + _SLICE_REMEDY: _jumps(batch, sequences),
        **{refusal: bad.take(rows) & mask for refusal, bad in unusable_rows.items()},
    }
    # This syncs with the device, so that the vocabulary-wide work can skip unsupervised positions.
    count, *found = torch.stack([flags.sum() for flags in (mask, *violations.values())]).tolist()
    for refusal, occurrences in zip(violations, found, strict=True):
        if occurrences:
            raise UsageError(refusal)
    positions = rows.where(mask, sequences.numel()).flatten().argsort(stable=True)[:count]
    return Alignment(mask.view(shape), positions, rows.take(positions))


def check_batch(batch: Batch, fields: tuple[str, ...]) -> None:
    """Refuse a batch that lacks a field, or whose sample boundaries are unknown."""
    if "cp_index" in batch:
        raise UsageError(f"This batch is a context-parallel slice. {_SLICE_REMEDY}")
    boundaries = "sequence_ids" if {"sequence_ids", "cu_seqlens"} & {*batch} else "attention_mask"
    for name in ("input_ids", "loss_mask", boundaries, *fields):
        if name not in batch:
            raise UsageError(
                f"This batch has no {name}. Pass all that speccache.collate or speccache.pack "
                "made of the samples of this objective's Dataset."
            )
        tokens = batch["input_ids"].shape
        if len(tokens) != 2 or not tokens.numel() or batch[name].shape[:2] != tokens:
            raise UsageError(
                f"In this batch {name} has the shape {tuple(batch[name].shape)} and input_ids "
                f"{tuple(tokens)}, but every field needs the same [batch, tokens] first. Pass "
                "the batch as speccache.collate or speccache.pack made it, unshifted."
            )


def _check_layout(shape: torch.Size, anchors: torch.Tensor, num_rows: int, ahead: int) -> None:
    if ahead < 1:
        raise UsageError(f"ahead must be 1 (the next token) or more; got {ahead}.")
    if anchors.dtype not in (torch.int32, torch.int64) or anchors.shape[:-1] != (num_rows,):
        raise UsageError(
            f"anchors must be int64 positions, of the shape ({num_rows}, anchors); "
            f"got {anchors.dtype} {tuple(anchors.shape)}."
        )
    if len(shape) > 3 or shape[:2] != anchors.shape:
        raise UsageError(
            f"The draft's positions have the shape {tuple(shape)}, not {tuple(anchors.shape)} with "
            "or without a block axis. Pass its output for every token or anchor, uncut and "
            "unshifted, and say with `ahead` which token it predicts."
        )


def _sequence_ids(batch: Batch) -> torch.Tensor:
    if "sequence_ids" in batch:
        return batch["sequence_ids"]
    return batch["attention_mask"].bool().long() - 1


def _jumps(batch: Batch, sequences: torch.Tensor) -> torch.Tensor:
    if "position_ids" not in batch:
        return sequences.new_zeros((), dtype=torch.bool)
    return (sequences[:, 1:] >= 0) & (sequences.diff() == 0) & (batch["position_ids"].diff() != 1)
