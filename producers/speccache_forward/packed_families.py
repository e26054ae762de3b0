"""Which families are packed, and where their samples are kept apart."""

import enum
from typing import Any

import torch

from speccache_forward.internals import attention_kernel
from speccache_forward.target import Target

# Tokens meet only in the attention kernel, under a causal mask that may have a sliding window.
_FIRST_IN_KERNEL = {
    *("cohere", "glm4", "glm4_moe", "gpt2", "granite", "granitemoe", "llama", "mistral"),
    *("mixtral", "olmo2", "phi", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
}
IN_KERNEL = {
    *_FIRST_IN_KERNEL,
    *("deepseek_v2", "deepseek_v3", "glm", "glm4_moe_lite", "gpt_oss", "kimi_k25", "minimax_m2"),
    *("gemma", "gemma2", "gemma3", "gemma3_text", "gemma3n_text", "gemma4", "gemma4_text"),
    *("gemma4_unified", "gemma4_unified_text", "vaultgemma"),
}
# They also meet in an indexer, a compressor, a convolution or a recurrence of the same module.
IN_MODULE = {
    *("deepseek_v32", "deepseek_v4", "glm5_next", "glm5_next_text", "glm_moe_dsa", "kimi_linear"),
    *("minimax", "minimax_m3_vl", "minimax_m3_vl_text", "qwen3_next"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text"),
}


class Separation(enum.Enum):
    """What runs once for each sample of a pack."""

    KERNEL = enum.auto()
    MODULE = enum.auto()
    #: Nothing: FlashAttention's variable-length kernel is given the samples' boundaries.
    VARLEN = enum.auto()
    #: The same, found from the positions, since a checkpoint's code may take no other argument.
    POSITIONS = enum.auto()


def may_pack(target: Target) -> bool:
    """Whether the settings and the family allow packing. The attention kernel must too."""
    dtype, types = target.dtype, _model_types(target)
    # On a CPU only bf16 gives a packed sample the very bits of a single one.
    suits = dtype == torch.bfloat16 or (dtype == torch.float16 and target.device.type == "cuda")
    is_known = types <= IN_KERNEL or types <= IN_MODULE
    return (
        target.options.pack
        and suits
        and (types <= _FIRST_IN_KERNEL if target.runs_remote_code else is_known)
        and not target.rope_switch()
    )


def find_separation(model: Any, target: Target) -> Separation | None:
    """Return None if the model must take single samples."""
    config, types = model.config.get_text_config(), _model_types(target)
    kernel = attention_kernel(config)
    is_plain = types <= _FIRST_IN_KERNEL and not getattr(config, "sliding_window", None)
    if not may_pack(target) or not (kernel in ("sdpa", "eager") or "flash" in kernel):
        return None
    # GPT-2 chooses its own eager code by the kernel's name, and so may a checkpoint's code.
    only_plain = target.options.packing == 1 or target.runs_remote_code or types == {"gpt2"}
    if only_plain and (not is_plain or kernel == "eager"):
        return None
    if types <= IN_MODULE:
        return Separation.MODULE
    if "flash" in kernel:
        return Separation.POSITIONS if target.runs_remote_code else Separation.VARLEN
    return Separation.KERNEL


def attention_span(config: Any) -> int:
    """Return the length up to which some layer still attends to all earlier tokens, or 0."""
    text = config.get_text_config()

    def size(name: str) -> int:
        return int(getattr(text, name, None) or 0)

    rates = getattr(text, "compress_rates", None) or {}
    blocks = size("index_topk_blocks") + size("index_local_blocks")
    return max(
        size("sliding_window"),
        size("index_topk") * rates.get("compressed_sparse_attention", 1),
        blocks * size("index_block_size"),
    )


def _model_types(target: Target) -> set[str]:
    configs = (target.config, target.config.get_text_config())
    return {str(getattr(config, "model_type", None)) for config in configs}
