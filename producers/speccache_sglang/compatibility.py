"""Checks a server's settings against what a capture requires."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speccache_server import model_mismatch
from speccache_sglang.kv_cache import kv_flag
from speccache_sglang.launch import CONTEXT_MARGIN, HOOK_NAME, Requirements
from speccache_sglang.server.speccache_hook import PROTOCOL

TESTED_VERSION = "1.0.1"
_DTYPE_NAMES = {"half": "float16", "float": "float32", "bf16": "bfloat16"}
# Each of these would change the values, or their layout, with no sign in a reply.
_MUST_BE_OFF: dict[str, tuple[Any, ...]] = {
    "json_model_override_args": ("{}",),
    "preferred_sampling_params": (),
    "allow_auto_truncate": (),
    "enable_mixed_chunk": (),
    "enable_prefill_cp": (),
    "enable_layernorm_sp": (),
    "enable_two_batch_overlap": (),
    "enable_watermark": (),
    "pp_size": (1,),
    "disaggregation_mode": ("null",),
    "speculative_draft_model_path": (),
}


@dataclass(frozen=True)
class ServerInfo:
    """The settings that a capture uses. The rest is dropped, since it holds the API key."""

    version: str
    #: The aux layers of a row: ascending, in whatever order the server was given them.
    layers: tuple[int, ...]
    spool: Path | None
    longest_prompt: int
    weight_version: Any
    #: The flags that it lacks for sending states in its replies, if any.
    lacks_for_json: str


def read_server_info(info: Mapping[str, Any], model: Mapping[str, Any]) -> ServerInfo:
    spool = (_hook_config(info) or {}).get("spool")
    lacks = []
    if (info.get("chunked_prefill_size") or -1) > 0:
        lacks.append("--chunked-prefill-size -1")
    if info.get("return_hidden_states_mode") != "full":
        lacks.append("--enable-return-hidden-states")
    return ServerInfo(
        version=str(info["version"]),
        layers=tuple(sorted(info.get("return_aux_hidden_state_layer_ids") or ())),
        spool=Path(spool) if spool else None,
        longest_prompt=int(info["max_req_input_len"]) - 1,
        weight_version=model.get("weight_version"),
        lacks_for_json=" and ".join(lacks),
    )


def mismatches(
    needs: Requirements, info: Mapping[str, Any], model: Mapping[str, Any]
) -> Iterator[str]:
    """Yield each thing that is wrong with the server, and the flag that fixes it."""
    version, options = str(info.get("version")), needs.options
    if (
        version.split(".")[:2] != TESTED_VERSION.split(".")[:2]
        and not options.allow_untested_version
    ):
        yield (
            f"It is SGLang {version}, and the hook reads SGLang's internals. Install "
            f"{TESTED_VERSION}, which was tested, or add --engine-option "
            "allow_untested_version=true and check with `speccache validate --teacher`."
        )
        return
    path, model_type = str(model["model_path"]), model.get("model_type")
    if problem := model_mismatch(
        needs.target, path, alias=options.server_model, model_type=model_type
    ):
        yield (
            f"{problem} Start it with --model-path {shlex.quote(needs.model_path)}. If it has a "
            "copy of the same files under another path, name that in --engine-option "
            "server_model=PATH."
        )
    checkpoint, revision = needs.target.checkpoint, info.get("revision") or "main"
    is_from_hub = checkpoint.revision and path == checkpoint.location
    if is_from_hub and revision not in (needs.settings.revision or "main", checkpoint.revision):
        yield f"It serves the revision {revision}. Start it with --revision {checkpoint.revision}."
    yield from _numeric_mismatches(needs, info, model)
    yield from _capture_mismatches(needs, info)
    for name, also_off in _MUST_BE_OFF.items():
        if info.get(name) and info[name] not in also_off:
            yield f"It would corrupt the capture with --{name.replace('_', '-')}. Leave that out."
    longest = read_server_info(info, model).longest_prompt
    if (needs.settings.max_length or 0) > longest:
        yield f"{too_short(longest, needs.max_length or 0)} Or give --max-length {longest}."


def too_short(longest: int, length: int) -> str:
    return (
        f"It takes samples of up to {longest:,} tokens, not {length:,}. Raise its --context-length "
        f"and --max-total-tokens to at least {length + CONTEXT_MARGIN}."
    )


def _numeric_mismatches(
    needs: Requirements, info: Mapping[str, Any], model: Mapping[str, Any]
) -> Iterator[str]:
    target = needs.target
    # What "auto" came to shows in the first reply.
    dtype = _DTYPE_NAMES.get(info["dtype"], info["dtype"])
    if dtype not in ("auto", target.dtype_name):
        yield needs.dtype_mismatch(dtype)
    if info.get("quantization") and not target.quantisation:
        yield "It quantises the weights, which the cache could not say. Leave out --quantization."
    if model.get("load_format") == "dummy":
        yield "Its weights are random. Leave out --load-format dummy."
    served = info.get("kv_cache_dtype") or "auto"
    served = needs.default_kv_dtype if served == "auto" else _DTYPE_NAMES.get(served, served)
    if served != _DTYPE_NAMES.get(needs.kv_dtype, needs.kv_dtype):
        remedy = f"Start it with --kv-cache-dtype {kv_flag(needs.kv_dtype)}"
        if kv_flag(needs.kv_dtype) == "auto":
            remedy += " (if SGLang has chosen this itself, capture with --dtype bf16)"
        yield (
            f"Its KV cache is {served}, and the capture's is {needs.kv_dtype}, which gives other "
            f"states. {remedy}, or capture into a new --out with --engine-option "
            f"kv_cache_dtype={served}."
        )


def _capture_mismatches(needs: Requirements, info: Mapping[str, Any]) -> Iterator[str]:
    served = info.get("return_aux_hidden_state_layer_ids") or ()
    method = str(info.get("aux_hidden_state_capture") or "").upper()
    if needs.layers and not set(needs.layers) <= set(served):
        yield (
            f"It gives the layers {json.dumps(sorted(served))}, and the capture needs "
            f"{json.dumps(needs.layers)}. Start it with {shlex.join(needs.aux_flags())}."
        )
    elif needs.layers and method not in needs.aux_methods:
        yield (
            f"Under {method} it may number this model's layers otherwise. Start it with "
            f"--speculative-algorithm {needs.aux_methods[0]}."
        )
    elif method and not served:
        yield "It does not say which layers it gives. Add --return-aux-hidden-state-layer-ids."
    if needs.routes and not info.get("enable_return_routed_experts"):
        yield "It gives no routes. Start it with --enable-return-routed-experts."
    config = _hook_config(info)
    lacks_spool = needs.options.transport == "files" and not (config or {}).get("spool")
    if config is None or config.get("protocol") != PROTOCOL or lacks_spool:
        yield f"It lacks this version's hook. Start it with {shlex.join(needs.hook_flags())}."
    graphs = (info.get("cuda_graph_config") or {}).get("prefill") or {}
    if info.get("device") != "cpu" and graphs.get("backend") not in (None, "disabled"):
        yield "A replayed graph runs no hook. Start it with --cuda-graph-backend-prefill disabled."


def _hook_config(info: Mapping[str, Any]) -> dict[str, Any] | None:
    hooks = (hook for hook in info.get("forward_hooks") or () if hook.get("name") == HOOK_NAME)
    return next((dict(hook.get("config") or {}) for hook in hooks), None)
