"""Builds the recipe: the fields that a capture stores, and the identity of the target."""

import dataclasses
import json
from typing import Any

import torch
import transformers
from pydantic import JsonValue

from speccache import CaptureSettings, Field, PreflightError, Recipe, UsageError
from speccache.plugin import TargetInfo, hidden_fields
from speccache_forward.checkpoint import TensorInfo
from speccache_forward.introspection import find_decoder, find_experts, find_layers
from speccache_forward.kernels import kernel_packages
from speccache_forward.pack_sizes import PACK_TOKENS
from speccache_forward.packed_families import may_pack
from speccache_forward.target import StoredTarget, Target
from speccache_topk import Sampler, Scorer

_WEIGHTS_HEADER_BYTES = 200
# More than a shard holds, as a rule: the producer cuts its own forwards, from the batch alone.
_BATCH_TOKENS = 1 << 22
# These change no value, or else the identity states what they led to.
_OPTIONS_OUTSIDE_IDENTITY = {
    "allow_unused_weights",
    "block_tokens",
    "packing",
    "prefer_remote_code",
    "reject_longer_than",
}


def base_recipe(
    settings: CaptureSettings, target: StoredTarget, scorer: Scorer | None, *, store_head: bool
) -> Recipe:
    """The part that no engine changes. Each adds its own identity and environment."""
    checkpoint = target.checkpoint
    identity: dict[str, Any] = {
        **target.content(),
        "dtype": target.dtype_name,
        **(scorer.identity() if scorer else {}),
    }
    if settings.trust_remote_code and "auto_map" in checkpoint.config:
        identity["remote_code"] = checkpoint.code_hashes()
    head_bytes = 0
    if store_head:
        values = _count_head_values(target)
        head_bytes = values * target.dtype.itemsize + _WEIGHTS_HEADER_BYTES
    return Recipe(
        fields=_fields(settings, target, scorer),
        identity=identity,
        origin={"model": checkpoint.name}
        | ({"revision": checkpoint.revision} if checkpoint.revision else {}),
        target=target.info,
        target_config=json.dumps(checkpoint.plain_config(), indent=2, sort_keys=True) + "\n",
        head_bytes=head_bytes,
        forward_tokens=_BATCH_TOKENS,
    )


def make_recipe(
    settings: CaptureSettings, target: Target, scorer: Scorer | None, sampler: Sampler | None
) -> Recipe:
    recipe = base_recipe(settings, target, scorer, store_head=target.options.store_head)
    identity: dict[str, Any] = {
        **recipe.identity,
        "engine_options": target.options.model_dump(
            exclude_defaults=True, exclude=_OPTIONS_OUTSIDE_IDENTITY
        ),
        **(sampler.identity() if sampler else {}),
    }
    # The first version has no such member.
    if (packing := target.options.packing) > 1:
        identity["packing"] = packing
    # A GPU's on any device, so that a dry run elsewhere gives the same shards.
    pack_tokens = PACK_TOKENS["cuda"] if packing > 1 and may_pack(target) else 0
    if not target.runs_remote_code:
        identity.pop("remote_code", None)
    if (method := target.quantisation.get("quant_method")) in ("fp8", "mxfp4"):
        identity[method] = "widened" if target.widens else "kernels"
    environment = {"transformers": transformers.__version__, "device": _device_name(target.device)}
    if packages := {} if target.unrunnable else kernel_packages(target.skeleton):
        identity["kernel_packages"] = [name for name, version in packages.items() if version]
        environment |= {name: version for name, version in packages.items() if version}
    if settings.ep > 1:
        environment["expert_parallelism"] = str(settings.ep)
    warnings = (target.unrunnable,) if target.unrunnable else ()
    return dataclasses.replace(
        recipe,
        identity=identity,
        environment=environment,
        warnings=warnings,
        pack_tokens=pack_tokens,
    )


def _fields(settings: CaptureSettings, target: StoredTarget, scorer: Scorer | None) -> list[Field]:
    streams = getattr(target.config.get_text_config(), "hc_mult", None) or 1
    attributes: dict[str, JsonValue] = (
        {"streams": streams, "reduction": "mean"} if streams > 1 else {}
    )
    fields = hidden_fields(settings, target.info, target.dtype_name, aux_attributes=attributes)
    if scorer is not None:
        fields += scorer.fields(target.info, target.dtype_name)
    if "routed_experts" in settings.fields:
        fields.append(_routes_field(target))
    if unknown := set(settings.fields) - {field.name for field in fields}:
        raise UsageError(
            f"--fields {', '.join(sorted(unknown))}: this engine does not give that. "
            "Choose among aux, last, prenorm, topk and routes."
        )
    return fields


def _routes_field(target: StoredTarget) -> Field:
    text = target.config.get_text_config()
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    per_token = next(filter(None, (getattr(text, name, None) for name in names)), None)
    layers = list(find_experts(target.skeleton))
    if not layers or not isinstance(per_token, int):
        raise UsageError(
            f"--fields routes: --model {target.checkpoint.name} has no experts that are chosen "
            "by id. Leave routes out."
        )
    count = target.count_experts()
    return Field(
        name="routed_experts",
        # Signed, since -1 means not captured.
        dtype="int8" if count <= 1 << 7 else "int16" if count <= 1 << 15 else "int32",
        shape=(len(layers), per_token),
        attributes={"num_experts": count, "moe_layers": [*layers]},
    )


def _count_head_values(stored: StoredTarget) -> int:
    """Find the embedding, norm and head by their shapes, since every family names them anew."""
    checkpoint, target = stored.checkpoint, stored.info
    tensors = checkpoint.outer_tensors()
    matrices = [name for name, tensor in tensors.items() if is_vocabulary_matrix(tensor, target)]
    vectors = [name for name, tensor in tensors.items() if tensor.shape == (target.hidden_size,)]
    tied = is_tied(stored.config)
    shape = f"[{target.vocab_size}, {target.hidden_size}]"
    if not matrices:
        lack = f"has no embedding: no tensor has the shape {shape}"
    elif len(matrices) == 1 and not tied:
        lack = f"lacks its LM head or embedding, which are not tied: it has only {matrices[0]}"
    elif not vectors and _expects_final_norm(stored):
        lack = (
            f"has no final norm: no tensor outside the layers has the shape [{target.hidden_size}]"
        )
    else:
        rows = target.vocab_size * (1 if tied else 2) + min(len(vectors), 2)
        return rows * target.hidden_size
    raise PreflightError(
        f"--model {checkpoint.name} {lack}. Give the whole checkpoint of a causal language model."
    )


def _expects_final_norm(target: StoredTarget) -> bool:
    if target.unrunnable:
        return any("norm" in name or ".ln_" in name for name in target.checkpoint.tensor_names())
    in_layers = {weight for layer in find_layers(target.skeleton) for weight in layer.parameters()}
    outer = set(find_decoder(target.skeleton).parameters()) - in_layers
    return any(weight.shape == (target.info.hidden_size,) for weight in outer)


def is_tied(config: Any) -> bool:
    inner = getattr(config.get_text_config(), "tie_word_embeddings", False)
    return bool(getattr(config, "tie_word_embeddings", inner))


def is_vocabulary_matrix(tensor: TensorInfo, target: TargetInfo) -> bool:
    return (
        len(tensor.shape) == 2
        and tensor.shape[0] >= target.vocab_size
        and tensor.shape[1] == target.hidden_size
    )


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
    return f"cpu, {torch.backends.cpu.get_cpu_capability()}"
