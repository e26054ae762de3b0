"""Checks a server's description against what a capture requires."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from speccache_vllm.launch import PARTIAL_SUMS, Requirements
from speccache_vllm.protocol import API, Description

# These say who saved a config, not what the model is.
_PROVENANCE = {"_name_or_path", "transformers_version"}


def mismatches(needs: Requirements, server: Description) -> Iterator[str]:
    """Yield each thing that is wrong with the server, and the flag that fixes it."""
    target, version = needs.target, server.version
    if not version.startswith(f"{API.version}.") and not needs.options.allow_untested_version:
        yield (
            f"It is vLLM {version}, and the connector reads vLLM's internals. Install "
            f"{API.version}, which was tested, or add --engine-option "
            "allow_untested_version=true and check with `speccache validate --teacher`."
        )
    for flag in server.harmful_flags:
        yield f"It would corrupt the capture with {flag}. Leave that out."
    if difference := _model_difference(needs, server):
        yield (
            f"It serves {server.model}, which is not --model {target.checkpoint.name}: "
            f"{difference}. Start it anew with {shlex.quote(needs.model_path)} --load-format "
            "safetensors."
        )
    if not set(needs.layer_ids) <= set(server.layer_ids):
        yield (
            f"It gives the layers {_our_layers(server.layer_ids)}, and the capture needs "
            f"{_our_layers(needs.layer_ids)}. vLLM's ids are these plus 1, so start it with "
            f"{shlex.join(needs.extraction_flags())}."
        )
    if server.dtype != target.dtype_name:
        yield needs.dtype_mismatch(server.dtype)
    elif server.kv_cache_dtype != needs.kv_dtype:
        remedy = f"Start it with {shlex.join(needs.kv_cache_flags())}"
        if needs.kv_dtype == "float32":
            remedy += " (if vLLM has chosen this itself, capture with --dtype bf16)"
        yield (
            f"Its KV cache is {server.kv_cache_dtype}, and the capture's is {needs.kv_dtype}, "
            f"which gives other states. {remedy}, or capture into a new --out with "
            f"--engine-option kv_cache_dtype={server.kv_cache_dtype}."
        )
    is_split = server.tensor_parallel_size > 1 and not server.sequence_parallel
    if is_split and needs.family.records_partial_sums and needs.layers:
        yield PARTIAL_SUMS
    if needs.routes and not server.routes:
        yield "It gives no routes. Start it with --enable-return-routed-experts."
    if server.max_logprobs < needs.num_logprobs:
        yield (
            f"It gives only {server.max_logprobs} log-probabilities for a token. Start it with "
            f"--max-logprobs {needs.num_logprobs}."
        )
    if (switch := target.rope_switch()) and server.max_model_len > switch:
        yield (
            "It rotates even a short sample as a long one (LongRoPE). Start it with "
            f"--max-model-len {switch}."
        )
    if problem := too_short(server, needs.settings.max_length or 0):
        yield f"{problem} Or give --max-length {server.max_model_len - 1}."


def too_short(server: Description, length: int) -> str | None:
    if length < server.max_model_len:
        return None
    return (
        f"It takes samples of up to {server.max_model_len - 1:,} tokens, not {length:,}. Raise "
        f"its --max-model-len to at least {length + 1}."
    )


def _model_difference(needs: Requirements, server: Description) -> str | None:
    ours = needs.target.checkpoint
    if key := _first_difference(ours.config, server.config):
        return f"its config.json differs in {key}"
    hashes = needs.recipe.identity["weights"]
    assert isinstance(hashes, dict)
    if file := _first_difference(hashes, server.weights):
        return f"its weights differ in {file}"
    return None


def _first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    keys = sorted({*ours, *theirs} - _PROVENANCE)
    return next((key for key in keys if ours.get(key) != theirs.get(key)), None)


def _our_layers(layer_ids: list[int]) -> list[int]:
    return [number - 1 for number in layer_ids]
