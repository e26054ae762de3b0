"""Reads the embedding, final norm and LM head from a checkpoint, without loading its layers."""

import contextlib
import re
from functools import partial
from typing import Any

import safetensors
import torch

from speccache import Head, UsageError
from speccache.plugin import HeadInfo
from speccache_forward import internals, introspection
from speccache_forward.head import describe_head
from speccache_forward.recipe import is_tied, is_vocabulary_matrix
from speccache_forward.runner import Runner
from speccache_forward.target import StoredTarget

_OTHER_ENGINE = "Capture it with --engine transformers."
_NORM_NAME = re.compile(r"(?!.*embed).*(norm|ln_f)\.weight")
_HEAD_NAME = re.compile(r"head|output|unembed|embed_out")
# The members that mean one thing in every family which transformers knows. logits_scaling is
# not among them: some divide by it, and some multiply.
_KNOWN_SCALES = {
    "final_logit_softcapping": "soft_cap",
    "logit_scale": "logit_multiplier",
    "logits_mup_width_multiplier": "hidden_divisor",
    "unpadded_vocab_size": "num_logits",
}
_LOGIT_MEMBER = re.compile(
    r"^(?!.*(attn|attention|router)).*(logit|softcap|(lm_head|output)_(multiplier|scale))"
)


@torch.no_grad()
def read_head(target: StoredTarget) -> Head:
    """Read the tensors outside the layers, and watch the model use them with its layers skipped."""
    if target.unrunnable:
        return _from_raw_config(target)
    model = target.build_skeleton().eval().requires_grad_(False)
    _load_outer_weights(model, target)
    runner = Runner(model)
    # Nothing says whether a family's layers give their state alone or as the first of several.
    for results in (2, 0, 3):
        for layer in introspection.find_layers(model):
            layer.forward = partial(_skip_layer, results)
        with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError, IndexError):
            probe = introspection.probe(model, runner.logits, target.probe_ids())
            break
    else:
        return _from_raw_config(target)
    return describe_head(runner, probe)


def _skip_layer(results: int, *args: Any, **kwargs: Any) -> Any:
    state = introspection.first_input(args, kwargs)
    return (state, *[None] * (results - 1)) if results else state


def _load_outer_weights(model: Any, target: StoredTarget) -> None:
    expected, weights = model.state_dict(), {}
    for key, name in internals.renamed_keys(model, target.checkpoint.outer_tensors()).items():
        if name in expected:
            is_wide = internals.stays_float32(model, name, target.dtype)
            weights[name] = _read(target, key, torch.float32 if is_wide else target.dtype)
            if weights[name].shape != expected[name].shape:
                raise _misfit(target, key)
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights(missing_keys=expected.keys() - weights.keys())
    for part in (model.get_input_embeddings(), model.get_output_embeddings()):
        if any(weight.is_meta for weight in part.parameters()):
            raise _misfit(target, "embedding or LM head")
    decoder = introspection.find_decoder(model)
    inner = {module for layer in introspection.find_layers(model) for module in layer.modules()}
    for name, module in decoder.named_modules():
        if module not in inner:
            if any(weight.is_meta for weight in module.parameters(recurse=False)):
                raise _misfit(target, name)
            # Tables of rotations and the like, which only the skipped layers use.
            for attribute, table in module.named_buffers(recurse=False):
                if table.is_meta:
                    setattr(module, attribute, torch.ones_like(table, device="cpu"))


def _read(target: StoredTarget, name: str, dtype: torch.dtype) -> torch.Tensor:
    with safetensors.safe_open(target.checkpoint.local_file_of(name), "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    if tensor.itemsize < 2 or not tensor.is_floating_point():
        raise UsageError(
            f"{name} of --model {target.checkpoint.name} is quantised ({tensor.dtype}). Give a "
            "checkpoint that leaves its embedding, final norm and head in 16 or 32 bits."
        )
    return tensor.to(dtype, copy=True)


def _misfit(target: StoredTarget, part: str) -> UsageError:
    return UsageError(
        f"--model {target.checkpoint.name} lacks its {part}, or has it in another shape than its "
        "config says. Give the whole checkpoint."
    )


def _from_raw_config(target: StoredTarget) -> Head:
    """With no model to try it on, take only what the config and the tensors' names leave plain."""
    tensors = target.checkpoint.outer_tensors()
    matrices = [name for name, info in tensors.items() if is_vocabulary_matrix(info, target.info)]
    embedding = _only(
        target, "embedding", [name for name in matrices if not _HEAD_NAME.search(name)]
    )
    head = embedding
    if not is_tied(target.config):
        head = _only(target, "LM head", [name for name in matrices if _HEAD_NAME.search(name)])
    vectors = [name for name, info in tensors.items() if info.shape == (target.info.hidden_size,)]
    norm = _only(target, "final norm", [n for n in vectors if _NORM_NAME.fullmatch(n)])
    names = {
        "embedding.weight": embedding,
        "head.weight": head if head != embedding else None,
        "head.bias": head.replace(".weight", ".bias"),
        "norm.weight": norm,
        "norm.bias": norm.replace(".weight", ".bias"),
    }
    weights = {
        role: _read(target, name, target.dtype) for role, name in names.items() if name in tensors
    }
    # The norm's kind stays unstated: no config tells a weight of w from one of 1 + w.
    return Head.from_tensors(_stated_scales(target), weights)


def _stated_scales(target: StoredTarget) -> HeadInfo:
    stated: dict[str, Any] = {"num_logits": target.info.vocab_size}
    for name, value in (vars(target.config) | vars(target.config.get_text_config())).items():
        if type(value) not in (int, float) or value in (0, 1):
            continue
        if name in _KNOWN_SCALES:
            stated[_KNOWN_SCALES[name]] = value
        elif _LOGIT_MEMBER.search(name):
            raise UsageError(
                f"Only the model's code can tell what {name} does to its logits. "
                f"{target.unrunnable or _OTHER_ENGINE}"
            )
    return HeadInfo.model_validate(stated)


def _only(target: StoredTarget, part: str, names: list[str]) -> str:
    if len(names) != 1:
        found = ", ".join(names) or "none"
        raise UsageError(
            f"The checkpoint's {part} cannot be told by name (found: {found}). "
            f"{target.unrunnable or _OTHER_ENGINE}"
        )
    return names[0]
