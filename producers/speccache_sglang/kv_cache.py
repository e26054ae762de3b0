"""The dtype of a server's KV cache, which changes the states, and which SGLang may choose itself.

Under `--kv-cache-dtype auto` it does so in two ways. It picks FP8 for some models on newer GPUs,
and /server_info shows that. It also picks FP8 for a checkpoint that declares it, and /server_info
still says "auto".
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speccache import UsageError
from speccache.plugin import read_text
from speccache_forward import StoredTarget

FP8 = "fp8_e4m3"
_MODELOPT_FILE = "hf_quant_config.json"


def default_kv_dtype(target: StoredTarget) -> str:
    """Return the KV cache that the checkpoint is made for.

    One that declares FP8 keeps it: SGLang's kernels would apply its scales to any other cache too.
    """
    declares_fp8 = _declares_fp8(target.quantisation) or _declares_fp8(_modelopt_config(target))
    return FP8 if declares_fp8 else target.dtype_name


def kv_flag(dtype: str) -> str:
    """SGLang has no name for these two, and takes them from --dtype."""
    return "auto" if dtype in ("float16", "float32") else dtype


def _declares_fp8(config: Mapping[str, Any]) -> bool:
    if isinstance(section := config.get("quantization"), Mapping) and _declares_fp8(section):
        return True
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if isinstance(scheme, Mapping):
        return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return str(scheme).upper() in ("FP8", "FLOAT8")


def _modelopt_config(target: StoredTarget) -> Mapping[str, Any]:
    """ModelOpt may state its quantisation beside config.json."""
    checkpoint = target.checkpoint
    path = Path(checkpoint.location, _MODELOPT_FILE)
    if checkpoint.revision and any(name.endswith("_scale") for name in checkpoint.tensor_names()):
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(
                hf_hub_download(checkpoint.location, _MODELOPT_FILE, revision=checkpoint.revision)
            )
        except errors.EntryNotFoundError:
            return {}
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(read_text(path, what="quantisation config")))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a JSON object ({error}). Download it again.") from None
