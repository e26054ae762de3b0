"""The KV connector that a vLLM server needs for `speccache capture`.

vLLM's own connector extracts the hidden states. This subclass tells the client what the server
runs, which no route does. It saves only the requests whose client has made a folder for them, so
the spool is bounded, and a file gets its name only once it is whole.
"""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from os import W_OK, access
from pathlib import Path
from typing import Any

import psutil
import vllm
from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
)
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.request import RequestStatus

#: Changes with the requests, the replies or the names of files.
PROTOCOL = 1
# A client's folder in the spool, and a request's folder in that. No id can lead out of the spool.
_REQUEST_ID = re.compile(r"(speccache-[0-9a-f]{16})-([0-9a-f]{16})")
_SAFETENSORS_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")


class SpeccacheConnector(ExampleHiddenStatesConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.use_lock = False
        self._spool = Path(self._storage_path).absolute()
        if role == KVConnectorRole.SCHEDULER:
            self._description = _describe(vllm_config, kv_cache_config)
            self._description["spool"] = str(self._spool)
            text = json.dumps(self._description, sort_keys=True)
            self._digest = hashlib.sha256(text.encode()).hexdigest()

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        asked = (request.kv_transfer_params or {}).get("speccache")
        self._request_filenames.pop(request.request_id, None)
        if not isinstance(asked, dict):
            return False, None
        reply = {"protocol": PROTOCOL, "digest": self._digest, "saved": False}
        if asked.get("describe"):
            reply["description"] = self._description
        name = str(asked.get("save"))
        is_whole = request.status in (
            RequestStatus.FINISHED_LENGTH_CAPPED,
            RequestStatus.FINISHED_STOPPED,
        )
        if is_whole and _REQUEST_ID.fullmatch(name) and access(self._folder(name), W_OK):
            # vLLM makes the parent of this path, and must not make a removed folder again.
            self._request_filenames[request.request_id] = str(self._spool / name)
            reply["saved"], _ = super().request_finished(request, block_ids)
        return bool(reply["saved"]), {"speccache": reply}

    def _folder(self, name: str) -> Path:
        return self._spool.joinpath(*name.rsplit("-", 1))

    def _write_tensors(self, tensors: Any, copied: Any, filename: str, lock: None) -> None:
        folder = self._folder(Path(filename).name)
        part = folder / "states.part"
        try:
            copied.synchronize()
            save_file(tensors, part)
            # The client may be another user, as when the server is in a container.
            part.chmod(0o644)
            part.rename(folder / "states.safetensors")
        except Exception:
            # Without its folder, the client has given this request up.
            if folder.is_dir():
                (folder / "failed").touch()
                raise


def _describe(config: Any, kv_cache: Any) -> dict[str, Any]:
    """Return what the server has resolved its flags to, and the hashes of its weights."""
    model, parallel = config.model_config, config.parallel_config
    layer_ids = (
        config.speculative_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids
    )
    depth = model.get_total_num_hidden_layers()
    if len(set(layer_ids) & set(range(depth + 1))) != len(layer_ids):
        # vLLM would start, and then die of its first request.
        raise ValueError(f"The layer ids {layer_ids} must be distinct, and from 0 to {depth}.")
    return {
        "version": vllm.__version__,
        "model": model.model,
        "config": json.dumps(get_hf_file_to_dict("config.json", model.model, model.revision)),
        "weights": _weight_hashes(model, config.load_config),
        "layer_ids": sorted(layer_ids),
        "dtype": _dtype_name(model.dtype),
        "kv_cache_dtype": _kv_cache_dtype(config, kv_cache),
        "max_model_len": model.max_model_len,
        "max_logprobs": model.get_vocab_size() if model.max_logprobs < 0 else model.max_logprobs,
        "routes": config.aux_output_config.enable_return_routed_experts,
        "tensor_parallel_size": parallel.tensor_parallel_size,
        "sequence_parallel": parallel.use_sequence_parallel_moe,
        "harmful_flags": [flag for flag, is_set in _harmful_flags(config).items() if is_set],
    }


def _harmful_flags(config: Any) -> dict[str, Any]:
    """Each of these would change the values with no sign in a reply."""
    model, parallel = config.model_config, config.parallel_config
    load_format = config.load_config.load_format
    return {
        f"--load-format {load_format}": load_format not in _SAFETENSORS_FORMATS,
        "--quantization": model.quantization and not model.model_arch_config.quantization_config,
        # It also quantises the layers that a quantised checkpoint has left as they were.
        "--quantization-config": model.quantization_config,
        "--hf-overrides": model.hf_overrides,
        "--hf-config-path": model.hf_config_path,
        "--model-class-overrides": model.model_class_overrides,
        "--model-impl transformers": model.model_impl == "transformers",
        "--disable-sliding-window": model.disable_sliding_window and _states_a_window(model),
        "--logits-processors": model.logits_processors,
        f"--logprobs-mode {model.logprobs_mode}": not model.logprobs_mode.startswith("raw"),
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo or --ubatch-size": parallel.use_ubatching,
        "--watermark-config": config.watermark_config,
        # With these two, a trainer replaces the weights after they have been hashed.
        "--weight-transfer-config": config.weight_transfer_config,
        "--worker-extension-cls": parallel.worker_extension_cls,
    }


def _states_a_window(model: Any) -> bool:
    """vLLM also sets that flag by itself, for a config whose window is 0."""
    stated = get_hf_file_to_dict("config.json", model.model, model.revision)
    return bool(stated.get("text_config", stated).get("sliding_window"))


def _kv_cache_dtype(config: Any, kv_cache: Any) -> str:
    """A worker turns "auto" into FP8 if the checkpoint declares it, and only its cache shows it."""
    stated = str(config.cache_config.cache_dtype)
    if stated != "auto":
        return stated
    specs = (group.kv_cache_spec for group in kv_cache.kv_cache_groups)
    if any(getattr(spec, "kv_quant_mode", 0) for spec in specs):
        return "fp8"
    return _dtype_name(config.model_config.dtype)


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _weight_hashes(model: Any, load: Any) -> dict[str, str]:
    """Hash the files that the server has loaded."""
    if load.load_format not in _SAFETENSORS_FORMATS:
        return {}
    folder = Path(model.model)
    if not (is_local := folder.is_dir()):
        patterns = ["*.safetensors"]
        folder = Path(
            download_weights_from_hf(model.model, load.download_dir, patterns, model.revision)
        )
    names = [file.name for file in folder.glob("*.safetensors")]
    mistral = [name for name in names if name.startswith("consolidated")]
    if mistral and load.load_format == "auto":
        names = mistral
    elif (index := folder / "model.safetensors.index.json").is_file():
        names = list({*json.loads(index.read_bytes())["weight_map"].values()})
    files = [folder / name for name in names]
    with ThreadPoolExecutor() as threads:
        hashes = dict(zip(names, threads.map(_sha256, files), strict=True))
    if is_local:
        _require_unchanged([*files, folder / "config.json", folder])
    return hashes


def _require_unchanged(paths: list[Path]) -> None:
    """Minutes can pass between loading and hashing, in which a trainer may save other weights."""
    started = psutil.Process().create_time()
    for path in paths:
        if max(path.stat().st_ctime, path.lstat().st_ctime) > started:
            raise ValueError(
                f"{path} has changed since the server started, so it may not hold the weights "
                "that were loaded. Start the server again, once nothing writes there."
            )


def _sha256(file: Path) -> str:
    # The hub's cache names a large file after its SHA-256.
    if file.is_symlink() and re.fullmatch(r"[0-9a-f]{64}", file.readlink().name):
        return file.readlink().name
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while piece := stream.read(1 << 24):
            digest.update(piece)
    return digest.hexdigest()
