"""The producer that runs the target's forward in transformers."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from speccache import CaptureSettings, UsageError
from speccache.plugin import Producer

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
        _require_transformers()
        return getattr(importlib.import_module(f"speccache_forward.{_LAZY[name]}"), name)


def make_producer(settings: CaptureSettings) -> Producer:
    _require_transformers()
    from speccache_forward.producer import ForwardProducer

    return ForwardProducer(settings)


def load_target(settings: CaptureSettings) -> tuple[Any, list["nn.Module"]]:
    """Return the whole model of `settings.model` on one device, and its decoder layers."""
    _require_transformers()
    from speccache_forward import anatomy, loading
    from speccache_forward.target import Target

    model = loading.load_whole_model(Target(settings))
    return model, anatomy.find_layers(model)


def _require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError(
            "Capturing needs transformers, which is not installed. Install speccache's extra: "
            'pip install ".[capture]" in its checkout. '
            "Or: pip install transformers accelerate greenlet"
        )


__all__ = [
    "StoredTarget",
    "base_recipe",
    "choose_device",
    "load_target",
    "make_producer",
    "parse_options",
    "read_head",
]
