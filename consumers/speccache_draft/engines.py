"""What vLLM and SGLang ask of a draft: its config, its weights' names, and the serving command."""

import json
from typing import Any

from torch import Tensor
from torch.nn import functional

from speccache import Reporter, UsageError
from speccache_draft.attached import AttachedDraft, head_scale
from speccache_draft.folder import TrainingRecord
from speccache_draft.settings import Algorithm, Engine

ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
_MARKOV_OUT = "markov_head.markov_w2.weight"
_RENAMED = {
    "markov_in.weight": "markov_head.markov_w1.weight",
    "markov_out.weight": _MARKOV_OUT,
    "confidence_head.weight": "confidence_head.proj.weight",
    "confidence_head.bias": "confidence_head.proj.bias",
}
_QWEN3 = {"model_type": "qwen3", "hidden_act": "silu", "tie_word_embeddings": False}
#: The model types that both engines run with DeepSeek's code, which records layers in its own way.
_DEEPSEEK_SPARSE = {"deepseek_v32", "glm_moe_dsa"}
_DEEPSEEK = {"deepseek_v2", "deepseek_v3", "kimi_k2", "kimi_k25", *_DEEPSEEK_SPARSE}


def convert(
    draft: AttachedDraft, record: TrainingRecord, engine: Engine, reporter: Reporter
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the weights that the engine loads, or refuse with the reason."""
    algorithm, config = record.settings.algorithm, draft.config.model_dump()
    if problem := _layer_problem(draft, record, engine):
        has_other = not _layer_problem(draft, record, "vllm")
        raise UsageError(problem + (" You can export it --to vllm." if has_other else ""))
    if engine == "vllm" and record.target and record.target.model_type in _DEEPSEEK_SPARSE:
        reporter.warn(
            "Under tensor parallelism without sequence parallelism, vLLM records this target's "
            "layers before their sum over ranks, which can lower acceptance. Compare `speccache "
            "benchmark` with `speccache evaluate`."
        )
    layers = sorted(map(int, draft.target_layers))
    config |= {"target_layer_ids": layers} | _architecture(algorithm, config, layers, engine)
    weights = {_RENAMED.get(name, name): value for name, value in draft.weights().items()}
    # Both engines give the layers in ascending order, whatever order the config has.
    slots = [draft.target_layers.index(layer) for layer in layers]
    weights["fc.weight"] = weights["fc.weight"].unflatten(1, (len(slots), -1))[:, slots].flatten(1)
    del weights["t2d"]
    if engine == "sglang" and algorithm != "eagle3":
        _require_targets_head(record, config["vocab_size"])
        padding = config["vocab_size"] - config.pop("draft_vocab_size")
        del weights["lm_head.weight"], weights["d2t"]
        if algorithm == "dspark":
            weights[_MARKOV_OUT] = functional.pad(weights[_MARKOV_OUT], (0, 0, 0, padding))
    elif config["draft_vocab_size"] == config["vocab_size"]:
        # vLLM has no parameter for it then, and stops while it loads.
        del weights["d2t"]
    return config, weights


def _architecture(
    algorithm: Algorithm, config: dict[str, Any], layers: list[int], engine: Engine
) -> dict[str, Any]:
    if algorithm == "eagle3":
        # SGLang reads the ids in eagle_config. vLLM reads these, which count a layer's input.
        inputs = [layer + 1 for layer in layers]
        return {"eagle_aux_hidden_state_layer_ids": inputs} if engine == "vllm" else {}
    if algorithm == "dflash":
        section = {"target_layer_ids": layers, "mask_token_id": config["mask_token_id"]}
        return _QWEN3 | {"architectures": ["DFlashDraftModel"], "dflash_config": section}
    return _QWEN3 | {
        "architectures": ["Qwen3DSparkModel"],
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }


def _layer_problem(draft: AttachedDraft, record: TrainingRecord, engine: Engine) -> str | None:
    """Say why the engine cannot give the draft the layers that it was trained on."""
    name, layers, is_sglang = ENGINE_NAMES[engine], draft.target_layers, engine == "sglang"
    family = record.target.model_type if record.target else None
    lacking: dict[object, str] = {"final": "the state after the final norm"}
    if is_sglang or family in {*_DEEPSEEK, "deepseek_v4"}:
        lacking[-1] = "the embedding's output"
    if record.target and (is_sglang or family in _DEEPSEEK_SPARSE):
        lacking[record.target.num_layers - 1] = "the output of the target's last layer"
    for layer in layers:
        if layer in lacking:
            return (
                f"The draft takes layer {layer}, {lacking[layer]}, and {name} cannot give that to "
                "a draft. Train it with other --layers."
            )
    if is_sglang and family == "deepseek_v4":
        return f"For a {family} target, SGLang can give a draft each layer's input, not its output."
    is_guessed = record.settings.algorithm == "eagle3" and family in {*_DEEPSEEK, "glm4_moe_lite"}
    if is_sglang and is_guessed and layers[0] != 1:
        return (
            f"For a {family} target, SGLang gives an eagle3 draft each layer's input, not its "
            "output, unless the first layer is 1. Train it with --layers that begin with 1."
        )
    return None


def _require_targets_head(record: TrainingRecord, vocab_size: int) -> None:
    """SGLang scores a DSpark or DFlash draft's states with the target's own, unscaled LM head."""
    settings, head = record.settings, record.head
    cause = f"SGLang runs a {settings.algorithm} draft with the target's LM head"
    if settings.draft_vocab_size not in (None, vocab_size):
        raise UsageError(
            f"{cause}, and this draft has a smaller vocabulary. Train it without "
            "--draft-vocab-size, or export it --to vllm."
        )
    if head is None:
        raise UsageError(
            f"{cause}, and only the draft's cache tells whether that head and the layers fit. Put "
            f"the cache back at {settings.cache[0]}, or export the draft --to vllm."
        )
    # DFlash adds nothing to its logits, so their scale does not change its best token.
    if settings.algorithm == "dspark" and head_scale(head) != 1:
        raise UsageError(
            f"{cause}, but without the factor of {head_scale(head):g} that this target applies to "
            "its logits and that the draft was trained with. Export it --to vllm."
        )


def serving_command(
    engine: Engine,
    algorithm: Algorithm,
    *,
    target: str,
    revision: str | None,
    folder: str,
    draft_tokens: int,
    context: int | None,
) -> list[str]:
    """Return the command's words. `context` limits the server to a draft's shorter context."""
    flags: dict[str, object]
    if engine == "vllm":
        method = "draft_model" if algorithm == "external" else algorithm
        config = {"method": method, "model": folder, "num_speculative_tokens": draft_tokens}
        program = ["vllm", "serve", target]
        flags = {"revision": revision, "max-model-len": context}
        flags |= {"speculative-config": json.dumps(config, ensure_ascii=False)}
    else:
        program = ["python", "-m", "sglang.launch_server", "--model-path", target]
        flags = {"revision": revision, "context-length": context}
        flags |= {
            "speculative-algorithm": "STANDALONE" if algorithm == "external" else algorithm.upper(),
            "speculative-draft-model-path": folder,
        }
        if algorithm in ("eagle3", "external"):
            flags |= {"speculative-num-steps": draft_tokens, "speculative-eagle-topk": 1}
        # SGLang counts the token that the drafted ones follow.
        flags |= {"speculative-num-draft-tokens": draft_tokens + 1}
    given = [(f"--{name}", str(value)) for name, value in flags.items() if value]
    return [*program, *(word for pair in given for word in pair)]
