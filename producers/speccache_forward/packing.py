"""Packs several samples into one forward, in which each attends only to itself."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from speccache_forward.internals import attention_kernel, set_attention_kernel
from speccache_forward.prefixes import SharedRows
from speccache_forward.target import Target

# Families in which tokens meet only in plain causal attention. Others (convolutions, state
# spaces, compressed or sparse attention) may mix samples only at lengths that no probe reaches.
_PLAIN_ATTENTION = {
    *("cohere", "glm4", "glm4_moe", "gpt2", "granite", "granitemoe", "llama", "mistral"),
    *("mixtral", "olmo2", "phi", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
}
_IMPLEMENTATION = "speccache_sdpa"

#: Where each sample starts, and the rows that they share.
_pack: ContextVar[tuple[Sequence[int], SharedRows | None] | None] = ContextVar("pack", default=None)


def enable_packing(model: Any, target: Target) -> bool:
    """Prepare the model for packed forwards, or return False if it must take single samples."""
    config, dtype, device = model.config, target.dtype, target.device
    # On a CPU only bf16 gives a packed sample the very bits of a single one.
    suits = dtype == torch.bfloat16 or (dtype == torch.float16 and device.type == "cuda")
    plain = config.model_type in _PLAIN_ATTENTION and not getattr(config, "sliding_window", None)
    if not (suits and plain) or target.rope_switch():
        return False
    if attention_kernel(config) == "sdpa":
        AttentionInterface.register(_IMPLEMENTATION, _attend_per_sample)
        AttentionMaskInterface.register(_IMPLEMENTATION, _mask_unless_packed)
        set_attention_kernel(config, _IMPLEMENTATION)
        return True
    # Given positions that restart, transformers calls FlashAttention's variable-length kernel.
    return "flash" in attention_kernel(config)


def shares_prefixes(model: Any) -> bool:
    return attention_kernel(model.config) == _IMPLEMENTATION


@contextlib.contextmanager
def packed(
    samples: Sequence[torch.Tensor], rows: SharedRows | None
) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the model's inputs for one forward of these samples' ids."""
    if len(samples) == 1:
        yield {"input_ids": samples[0][None]}
        return
    ids = torch.cat(list(samples))
    positions = torch.cat([torch.arange(len(sample), device=ids.device) for sample in samples])
    if rows is not None:
        ids, positions = ids[rows.first_token], positions[rows.first_token]
    token = _pack.set(([0, *itertools.accumulate(map(len, samples))], rows))
    try:
        yield {"input_ids": ids[None], "position_ids": positions[None]}
    finally:
        _pack.reset(token)


def _attend_per_sample(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if (pack := _pack.get()) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    boundaries, rows = pack
    if rows is not None:
        # The queries too: the kernel then sees a single sample's shapes, and rounds as for one.
        query, key, value = (
            states.transpose(1, 2).index_select(1, rows.of_token).transpose(1, 2)
            for states in (query, key, value)
        )
    outputs = [
        sdpa_attention_forward(
            module, query[:, :, a:b], key[:, :, a:b], value[:, :, a:b], None, **options
        )[0]
        for a, b in itertools.pairwise(boundaries)
    ]
    output = torch.cat(outputs, 1)
    return output if rows is None else output.index_select(1, rows.first_token), None


def _mask_unless_packed(*args: Any, **kwargs: Any) -> torch.Tensor | None:
    return sdpa_mask(*args, **kwargs) if _pack.get() is None else None
