"""Which kernels transformers will run a model with. They change its values by rounding."""

import importlib
import inspect
import re
import sys
from typing import Any

import torch
from transformers.utils.import_utils import is_kernels_available, is_triton_available

from speccache import CaptureSettings

# Hybrid and recurrent families take these in place of their torch code, if they can be imported.
_OPTIONAL_PACKAGES = ("causal_conv1d", "fla", "mamba_ssm")


def must_widen(method: str | None, settings: CaptureSettings, device: torch.device) -> bool:
    """Whether quantised weights are widened to the forward's dtype, and not given to kernels."""
    if method not in ("fp8", "mxfp4"):
        return False
    if settings.stream_layers or device.type == "cpu":
        return True
    capability = torch.cuda.get_device_capability(device)
    if method == "fp8":
        return capability < (8, 9)
    # MXFP4's kernels hold weights that FSDP cannot shard, and choose experts where no hook sees.
    if settings.fsdp > 1 or "routed_experts" in settings.fields:
        return True
    return not (capability >= (7, 5) and is_triton_available("3.4.0") and is_kernels_available())


def kernel_packages(model: Any) -> dict[str, str | None]:
    """Return the optional packages that the model's code names, with the version of each here."""
    modules = {sys.modules[type(module).__module__] for module in model.modules()}
    code = "".join(inspect.getsource(m) for m in modules if not m.__name__.startswith("torch."))
    return {
        name: _version(name)
        for name in _OPTIONAL_PACKAGES
        if re.search(rf'"{name}"|(from|import) {name}\b', code)
    }


def _version(package: str) -> str | None:
    try:
        return str(getattr(importlib.import_module(package), "__version__", "unknown"))
    except Exception:  # transformers falls back to torch on any failure of the import.
        return None
