"""Runs several samples in one forward, in which each attends only to itself."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from speccache_forward import internals
from speccache_forward.introspection import find_attention
from speccache_forward.packed_families import Separation
from speccache_forward.prefixes import Pack
from speccache_forward.runner import Runner


@dataclass(frozen=True)
class PackedRows:
    """A pack on the device."""

    inputs: dict[str, Any]
    lengths: list[int]
    #: With the samples end to end, each token's row, and each row's first token. None if equal.
    row_of_token: torch.Tensor | None = None
    token_of_row: torch.Tensor | None = None
    #: Whether a shared row is taken from the first sample that has no NaN in it.
    skips_nan: bool = True

    @property
    def count(self) -> int:
        return int(self.inputs["input_ids"].shape[1])

    def to_tokens(self, rows: torch.Tensor, dim: int) -> torch.Tensor:
        return rows if self.row_of_token is None else rows.index_select(dim, self.row_of_token)

    def to_samples(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Split [1, rows, ...] into each sample's [1, tokens, ...]."""
        return tuple(self.to_tokens(rows, 1).split(self.lengths, 1))

    def to_rows(self, samples: list[torch.Tensor]) -> torch.Tensor:
        tokens = torch.cat(samples, 1)
        if self.token_of_row is None or self.row_of_token is None:
            return tokens
        if not self.skips_nan:
            return tokens.index_select(1, self.token_of_row)
        # A NaN passes a causal mask, as 0 * NaN, and so reaches its own sample's prefix.
        count = tokens.shape[1]
        has_nan = tokens[0].flatten(1).sum(1).isnan()
        ranks = torch.arange(count, device=tokens.device) + count * has_nan
        first = self.token_of_row.scatter_reduce(
            0, self.row_of_token, ranks, "amin", include_self=False
        )
        return tokens.index_select(1, first % count)


_pack: ContextVar[PackedRows | None] = ContextVar("pack", default=None)


def enable_packing(runner: Runner, separation: Separation) -> None:
    model = runner.model
    if separation is Separation.KERNEL:
        kernel = internals.attention_kernel(model.config.get_text_config())
        attend, mask = _KERNELS[kernel]
        name = f"speccache_{kernel}"
        AttentionInterface.register(name, functools.partial(_attend_per_sample, attend))
        AttentionMaskInterface.register(name, functools.partial(_mask_per_sample, mask))
        internals.set_attention_kernel(model.config.get_text_config(), name)
    elif separation is Separation.MODULE:
        for module in find_attention(model):
            module.forward = functools.partial(_call_per_sample, module.forward)
            runner.gather_once(module)


@contextlib.contextmanager
def packed(
    pack: Pack, separation: Separation | None, device: torch.device, packing: int
) -> Iterator[PackedRows]:
    """Yield the model's inputs for one forward. Nothing here waits for the device."""
    # The first version's shards are repaired with the rejects that they had.
    rows = _upload(pack, separation, device, skips_nan=packing > 1)
    token = _pack.set(rows if len(rows.lengths) > 1 else None)
    try:
        with internals.not_detecting_packs():
            yield rows
    finally:
        _pack.reset(token)


def _upload(
    pack: Pack, separation: Separation | None, device: torch.device, *, skips_nan: bool
) -> PackedRows:
    lengths = list(map(len, pack.samples))
    ids = np.concatenate(pack.samples)
    arrays = {"input_ids": ids}
    if len(lengths) > 1:
        arrays["position_ids"] = np.concatenate([np.arange(length) for length in lengths])
    indices = {}
    if pack.rows < pack.tokens:
        of_token = pack.row_of_token()
        first = np.unique(of_token, return_index=True)[1]
        arrays = {name: array[first] for name, array in arrays.items()}
        indices = {"row_of_token": of_token, "token_of_row": first}

    def on_device(array: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        # A copy from unpinned memory would wait for the forward before this one.
        host = torch.as_tensor(array, dtype=dtype, device="cpu")
        return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)

    inputs: dict[str, Any] = {name: on_device(array)[None] for name, array in arrays.items()}
    if separation is Separation.VARLEN and len(lengths) > 1:
        # Or transformers reads them back from the positions, in every layer.
        starts = on_device([0, *itertools.accumulate(lengths)], torch.int32)
        inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), starts)
        inputs |= dict.fromkeys(("max_length_q", "max_length_k"), max(lengths))
    maps = {name: on_device(array) for name, array in indices.items()}
    return PackedRows(inputs, lengths, **maps, skips_nan=skips_nan)


def _eager_attention(module: nn.Module, *args: Any, **options: Any) -> Any:
    """Each family has its own, with its sinks or soft cap."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)


_KERNELS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "sdpa": (sdpa_attention_forward, sdpa_mask),
    "eager": (_eager_attention, eager_mask),
}


class _SampleMasks:
    """Stands for a pack's mask, and builds the one that a sample would get alone."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self.of_length = functools.cache(lambda length: make(q_length=length, kv_length=length))

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 cuts its masks to the rows whose logits are wanted, which here are all."""
        assert all(not part.start and part.stop is None for part in index)
        return self


def _mask_per_sample(make: Callable[..., Any], **options: Any) -> Any:
    if _pack.get() is None:
        return make(**options)
    return _SampleMasks(functools.partial(make, **options))


def _attend_per_sample(
    attend: Callable[..., Any],
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    if (rows := _pack.get()) is None:
        return attend(module, query, key, value, attention_mask, **options)
    # A shared prefix's queries too: the kernel then sees a sample's shapes, and rounds as for one.
    parts = (
        rows.to_tokens(states.transpose(1, 2), 1).transpose(1, 2).split(rows.lengths, 2)
        for states in (query, key, value)
    )
    outputs = [
        attend(module, *states, attention_mask.of_length(length), **options)[0]
        for length, *states in zip(rows.lengths, *parts, strict=True)
    ]
    return rows.to_rows(outputs), None


@dataclass(frozen=True)
class _BySample:
    """A module's further output, such as an indexer's choices, which a later layer may be given."""

    values: tuple[Any, ...]


def _call_per_sample(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (rows := _pack.get()) is None:
        return forward(*args, **kwargs)
    masks = {}
    if "attention_mask" in kwargs:
        masks = {"attention_mask": kwargs.pop("attention_mask")}
    outputs = [
        forward(*own_args, **own_kwargs, **_own_mask(masks, rows.count, length))
        for length, (own_args, own_kwargs) in zip(
            rows.lengths, _split((args, kwargs), rows), strict=True
        )
    ]
    if isinstance(outputs[0], torch.Tensor):
        return rows.to_rows(outputs)
    states, *others = zip(*outputs, strict=True)
    # The second output is attention's weights or a recurrent state, which nothing reads.
    return rows.to_rows(list(states)), None, *map(_BySample, others[1:])


def _split(value: Any, rows: PackedRows) -> list[Any]:
    """Return each sample's part of an argument."""
    if isinstance(value, _BySample):
        return list(value.values)
    if isinstance(value, torch.Tensor):
        assert value.shape[:2] == (1, rows.count), f"no row for each token: {value.shape}"
        return list(rows.to_samples(value))
    if isinstance(value, dict) and value:
        parts = _split(tuple(value.values()), rows)
        return [dict(zip(value, part, strict=True)) for part in parts]
    if isinstance(value, tuple) and value:
        return list(zip(*(_split(member, rows) for member in value), strict=True))
    return [value] * len(rows.lengths)


def _own_mask(mask: Any, count: int, length: int) -> Any:
    """The model built its masks as for one sample of `count` tokens. Take their corners."""
    if isinstance(mask, dict):
        return {name: _own_mask(member, count, length) for name, member in mask.items()}
    if mask is None:
        return None
    if mask.ndim == 4:
        return mask[:, :, :length, :length]
    # An indexer's mask counts the tokens so far, and has an entry for none.
    return mask[:, : length + mask.shape[1] - count]
