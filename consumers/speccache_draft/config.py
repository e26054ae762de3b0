"""A draft's sizes, derived from the cache and kept in config.json under transformers' names."""

import math
import os
from typing import Any

from pydantic import BaseModel

from speccache import Dataset, UsageError
from speccache_draft.model import Layer
from speccache_draft.settings import TrainSettings
from speccache_objectives import real_vocab_size

_HEAD_DIM = 64


class DraftConfig(BaseModel):
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    draft_vocab_size: int
    max_position_embeddings: int
    rope_theta: float
    #: The target's, in which an engine must run the draft too.
    dtype: str
    target_layer_ids: tuple[Layer, ...]
    num_hidden_layers: int = 1
    rms_norm_eps: float = 1e-6


def derive_sizes(settings: TrainSettings, dataset: Dataset) -> dict[str, Any]:
    """Return the sizes that every DraftConfig has: a setting's, or else the target's."""
    manifest, config = dataset.manifest, dataset.target_config or {}
    aux = manifest.field("aux_hidden")
    if aux is None or not (manifest.field("last_hidden") or manifest.field("last_hidden_prenorm")):
        raise UsageError(
            f"--algorithm {settings.algorithm} needs aux_hidden and last_hidden, and "
            f"{settings.cache[0]} lacks {'aux_hidden' if aux is None else 'last_hidden'}. Capture "
            "with --fields aux,last, or train --algorithm external on a top-k policy."
        )
    if manifest.head is None:
        raise UsageError(
            f"--algorithm {settings.algorithm} needs the target's embedding and head, and "
            f"{settings.cache[0]} lacks them. Add them with `speccache convert --model`."
        )
    config = config.get("text_config") or config
    vocab_size, width = dataset.head.embedding.shape

    def stated(name: str, otherwise: int) -> int:
        return value if isinstance(value := config.get(name), int) and value > 0 else otherwise

    # Llama's config, which engines read, wants heads that divide the width.
    heads = settings.num_heads or math.gcd(
        width, stated("num_attention_heads", max(1, width // _HEAD_DIM))
    )
    kv_heads = settings.num_kv_heads or math.gcd(heads, stated("num_key_value_heads", heads))
    head_dim = settings.head_dim or stated("head_dim", width // heads)
    if width % heads or heads % kv_heads or head_dim % 2:
        raise UsageError(
            f"--num-heads ({heads}) must divide the width ({width}), --num-kv-heads ({kv_heads}) "
            f"must divide --num-heads, and --head-dim ({head_dim}) must be even."
        )
    if (settings.draft_vocab_size or 0) > (num_tokens := real_vocab_size(manifest)):
        raise UsageError(
            f"--draft-vocab-size is past the target's {num_tokens:,} tokens. Lower it."
        )
    mlp = settings.intermediate_size or stated("intermediate_size", 4 * width)
    layer = width * (3 * mlp + 2 * (heads + kv_heads) * head_dim)
    _require_memory((settings.num_layers or 1) * layer + (settings.markov_rank or 0) * vocab_size)
    rope = config.get("rope_parameters") or config
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab_size,
        "draft_vocab_size": settings.draft_vocab_size or num_tokens,
        "max_position_embeddings": (manifest.target and manifest.target.context_length)
        or settings.max_length,
        "rope_theta": rope.get("rope_theta") or 10_000,
        "dtype": aux.dtype,
    }


def _require_memory(num_weights: int) -> None:
    """A draft is built on the CPU, in float32."""
    needed, memory = 4 * num_weights, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise UsageError(
            f"The draft's weights would take over {needed / 1e9:,.0f} GB, and this machine has "
            f"{memory / 1e9:,.0f} GB. Lower --num-layers, --intermediate-size, --head-dim or "
            "--markov-rank."
        )
