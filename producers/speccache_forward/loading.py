"""Loading a target's weights through transformers."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AutoQuantizationConfig

from speccache import CaptureError, SpeccacheError
from speccache_forward.fp8 import widening_whole_blocks
from speccache_forward.internals import is_out_of_memory
from speccache_forward.introspection import find_layers
from speccache_forward.target import Target


def load_whole_model(target: Target) -> Any:
    """Return the model with all of its weights on the target's device."""
    if target.device.type == "cpu":
        return load_model(target)
    return load_model(target, device_map={"": target.device})


def load_model(target: Target, **placement: Any) -> Any:
    """Return the model, frozen and in evaluation mode."""
    checkpoint = target.checkpoint
    if target.widens:
        stated = target.quantisation | {"dequantize": True}
        placement["quantization_config"] = AutoQuantizationConfig.from_dict(stated)
    if target.config_is_rebuilt:
        placement["config"] = copy.deepcopy(target.config)
    try:
        with (
            contextlib.nullcontext() if os.isatty(2) else without_progress_bars(),
            widening_whole_blocks(target),
        ):
            model, report = target.model_class.from_pretrained(
                checkpoint.location,
                revision=checkpoint.revision,
                dtype=target.dtype,
                trust_remote_code=target.runs_remote_code,
                use_safetensors=True,
                # On a GPU it would fetch the hub's newest kernels, which no identity pins.
                use_kernels=False,
                output_loading_info=True,
                **target.options.model_dump(include={"attn_implementation"}, exclude_none=True),
                **placement,
            )
    except SpeccacheError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        if is_out_of_memory(error):
            raise
        raise CaptureError(
            f"transformers could not load --model {checkpoint.name}: {error}"
        ) from error
    # transformers fills missing weights at random, and only logs it.
    if missing := sorted(report["missing_keys"]):
        raise CaptureError(
            f"--model {checkpoint.name} lacks {len(missing)} of the model's weights, such as "
            f"{missing[0]}. Give the whole checkpoint, and a new --out."
        )
    # And it drops those that the model has no place for, such as the scales of quantised ones.
    names = {module: name for name, module in model.named_modules()}
    parts = [*find_layers(model), model.get_input_embeddings(), model.get_output_embeddings()]
    prefixes = tuple(f"{names[part]}." for part in parts if part is not None)
    unused = sorted(key for key in report["unexpected_keys"] if key.startswith(prefixes))
    if unused and not target.options.allow_unused_weights:
        raise CaptureError(
            f"transformers would ignore {len(unused)} tensors of --model {checkpoint.name}, such "
            f"as {unused[0]}. Check that config.json fits the weights. If they do not matter, add "
            "--engine-option allow_unused_weights=true."
        )
    for weight in model.parameters():
        # Mapped from a file, a weight lies anywhere, and a float32 product's bits depend on that.
        if (
            type(weight.data) is torch.Tensor
            and weight.dtype == torch.float32
            and weight.data_ptr() % 16
        ):
            weight.data = weight.data.clone()
    return model.eval().requires_grad_(False)


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    were_on = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            transformers.logging.enable_progress_bar()
