"""Loading and dropping one decoder layer's weights at a time.

The layers' tensors are held back from transformers' loader, and later handed to that same loader.
A layer is then exactly what an ordinary load makes it.
"""

import contextlib
import itertools
from collections import defaultdict
from typing import Any

import safetensors
import torch
from torch import nn

from speccache import CaptureError
from speccache_forward import internals, weight_check
from speccache_forward.fp8 import widening_whole_blocks
from speccache_forward.internals import LazyTensors, WeightLoader
from speccache_forward.introspection import find_layers
from speccache_forward.loading import load_model, without_progress_bars
from speccache_forward.target import Target


class LayerWeights:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._keys: dict[int, list[str]] = defaultdict(list)
        with internals.loading_through(self._hold_back):
            self.model = load_model(target)
        self.layers = find_layers(self.model)
        file_of = target.checkpoint.local_file_of
        self._file_of = {key: file_of(key) for keys in self._keys.values() for key in keys}
        _move(self.model, target.device)
        checked = weight_check.weights_to_check(self.model)
        self._reference = weight_check.Reference(target, checked, "--stream-layers")
        self._reference.require_same_buffers(self.model)
        #: By layer, the weights to check at its first load. Those outside the layers are at None.
        self._unchecked: dict[int | None, list[str]] = defaultdict(list)
        for name in checked:
            self._unchecked[self._layer_of.get(name)].append(name)
        self._check(None)

    def load(self, number: int) -> None:
        layer, keys = self.layers[number], self._keys[number]
        with (
            contextlib.ExitStack() as stack,
            without_progress_bars(),
            widening_whole_blocks(self._target),
        ):
            # Read, not mapped: the reading is then done here, beside the previous layer's forward.
            opened = {
                file: stack.enter_context(safetensors.safe_open(file, "pt", backend="pread"))
                for file in {self._file_of[key] for key in keys}
            }
            self._loader.load({key: opened[self._file_of[key]].get_slice(key) for key in keys})
        if missing := [name for name, tensor in layer.state_dict().items() if tensor.is_meta]:
            raise CaptureError(
                f"The checkpoint lacks {len(missing)} of the model's weights, or has them in "
                f"another shape, such as {missing[0]} of layer {number}. Give the whole "
                "checkpoint, and a new --out."
            )
        self._check(number)
        layer.requires_grad_(False).to(self._target.device)

    def drop(self, number: int) -> None:
        layer = self.layers[number]
        layer.load_state_dict(
            {name: t.to("meta") for name, t in layer.state_dict().items()}, assign=True
        )

    def _check(self, number: int | None) -> None:
        if names := self._unchecked.pop(number, None):
            self._reference.require_same_weights(self.model, names)

    def _hold_back(self, loader: WeightLoader, tensors: LazyTensors) -> Any:
        self._loader = loader
        names = {module: name for name, module in loader.model.named_modules()}
        self._layer_of = {
            f"{names[layer]}.{key}": number
            for number, layer in enumerate(find_layers(loader.model))
            for key in layer.state_dict()
        }
        outer: list[str] = []
        for name, source in loader.sources(tensors).items():
            number = self._layer_of.get(name)
            (outer if number is None else self._keys[number]).extend(source.all_keys())
        report = loader.load({key: tensors[key] for key in outer})
        report.missing_keys.difference_update(self._layer_of)
        return report


def _move(model: nn.Module, device: torch.device) -> None:
    """Move what has been loaded. `model.to` would fail on the layers, which have not."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.data.to(device)
