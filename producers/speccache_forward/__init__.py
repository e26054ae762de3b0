"""The producer that runs the target's forward in transformers."""

import importlib
from typing import TYPE_CHECKING, Any

from speccache import CaptureSettings
from speccache.plugin import Producer, require_extra

if TYPE_CHECKING:
    from torch import nn

    from speccache_forward.head_files import read_head
    from speccache_forward.recipe import base_recipe
    from speccache_forward.target import StoredTarget, choose_device, parse_options
else:
    # What other engines share with this one. These import transformers, so they load on first use.
    _LAZY = {
        "StoredTarget": "target",
        "base_recipe": "recipe",
        "choose_device": "target",
        "parse_options": "target",
        "read_head": "head_files",
    }

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'speccache_forward' has no attribute {name!r}")
        require_extra("capture", "Running the target")
        return getattr(importlib.import_module(f"speccache_forward.{_LAZY[name]}"), name)


def make_producer(settings: CaptureSettings) -> Producer:
    require_extra("capture", "Running the target")
    from speccache_forward.producer import ForwardProducer

    return ForwardProducer(settings)


def load_target(settings: CaptureSettings) -> tuple[Any, list["nn.Module"]]:
    """Return the whole model of `settings.model` on one device, and its decoder layers."""
    require_extra("capture", "Running the target")
    from speccache_forward import introspection, loading
    from speccache_forward.target import Target

    model = loading.load_whole_model(Target(settings))
    return model, introspection.find_layers(model)


def weight_hashes(model: str) -> dict[str, str]:
    """Return the SHA-256 of each weights file of a folder or a hub model, as an identity has it."""
    from speccache_forward.checkpoint import open_checkpoint

    return open_checkpoint(model, None).weight_hashes()


__all__ = [
    "StoredTarget",
    "base_recipe",
    "choose_device",
    "load_target",
    "make_producer",
    "parse_options",
    "read_head",
    "weight_hashes",
]
