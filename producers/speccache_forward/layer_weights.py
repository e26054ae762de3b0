"""Loading and dropping one decoder layer's weights at a time.

transformers renames, merges and casts a checkpoint's tensors as it loads them, and has no public
way to do so for a part of a model. So this steps into its loader, holds the layers' tensors back,
and later hands them to that same loader. A layer is then exactly what an ordinary load makes it.
"""

import contextlib
import itertools
from collections import defaultdict
from typing import Any
from unittest import mock

import safetensors
import torch
from torch import nn
from transformers import core_model_loading, modeling_utils

from speccache import CaptureError
from speccache_forward.anatomy import find_layers
from speccache_forward.fp8 import widening_whole_blocks
from speccache_forward.loading import load_model, without_progress_bars
from speccache_forward.target import Target


class LayerWeights:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._keys: dict[int, list[str]] = defaultdict(list)
        with mock.patch.object(
            modeling_utils, "convert_and_load_state_dict_in_model", self._hold_back
        ):
            self.model = load_model(target)
        self.layers = find_layers(self.model)
        file_of = target.checkpoint.local_file_of
        self._file_of = {key: file_of(key) for keys in self._keys.values() for key in keys}
        _move(self.model, target.device)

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
            tensors = {key: opened[self._file_of[key]].get_slice(key) for key in keys}
            core_model_loading.convert_and_load_state_dict_in_model(
                self.model, tensors, self._load_config
            )
        if missing := [name for name, tensor in layer.state_dict().items() if tensor.is_meta]:
            raise CaptureError(
                f"The checkpoint lacks {len(missing)} of the model's weights, or has them in "
                f"another shape, such as {missing[0]} of layer {number}. Give the whole "
                "checkpoint, and a new --out."
            )
        layer.requires_grad_(False).to(self._target.device)

    def drop(self, number: int) -> None:
        layer = self.layers[number]
        layer.load_state_dict(
            {name: t.to("meta") for name, t in layer.state_dict().items()}, assign=True
        )

    def _hold_back(
        self, model: Any, state_dict: dict[str, Any], load_config: Any, **more: Any
    ) -> Any:
        self._load_config = load_config
        names = {module: name for name, module in model.named_modules()}
        layer_of = {
            f"{names[layer]}.{key}": number
            for number, layer in enumerate(find_layers(model))
            for key in layer.state_dict()
        }
        rules = load_config.weight_mapping or []
        renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
        converters = [
            rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)
        ]
        expected, outer = model.state_dict(), {}
        for key, tensor in state_dict.items():
            name, _ = core_model_loading.rename_source_key(
                key, renamings, converters, model.base_model_prefix, expected
            )
            number = layer_of.get(name if name in expected else key)
            if number is None:
                outer[key] = tensor
            else:
                self._keys[number].append(key)
        report, offloaded = core_model_loading.convert_and_load_state_dict_in_model(
            model, outer, load_config, **more
        )
        report.missing_keys.difference_update(layer_of)
        return report, offloaded


def _move(model: nn.Module, device: torch.device) -> None:
    """Move what has been loaded. `model.to` would fail on the layers, which have not."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.data.to(device)
