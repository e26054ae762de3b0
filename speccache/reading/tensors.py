"""Converts between arrays in the storage dtype and torch tensors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.errors import UsageError
from speccache.format.fields import Field

_FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def to_tensor(field: Field, values: NDArray[Any]) -> torch.Tensor:
    """Return stored values as a Dataset gives them. Hidden states are not copied."""
    if field.kind == "bool":
        return torch.from_numpy(values != 0)
    if field.name in ("input_ids", "topk_ids") or field.dtype in ("uint16", "uint32"):
        return torch.from_numpy(values.astype(np.int64))
    if field.name == "topk_logprobs":
        return torch.from_numpy(values.astype(np.float32))
    if field.dtype == "bfloat16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def no_rows(field: Field) -> torch.Tensor:
    """Return a tensor of no tokens, which shows the dtype and shape in which a field is read."""
    slots = [len(field.layers)] if field.layers else []
    return to_tensor(field, np.empty((0, *slots, *field.shape), field.storage_dtype))


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a host tensor's memory as an array, with bfloat16 as its storage dtype, uint16."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(np.uint16)
    return tensor.numpy()


def to_storage_dtype(field: Field, values: torch.Tensor) -> NDArray[Any]:
    """Return a contiguous host copy, cast to the stored dtype."""
    if values.is_floating_point() != (field.kind == "float") or values.is_complex():
        raise UsageError(
            f"{field.name} is stored as {field.dtype}, but was given as {values.dtype}."
        )
    if field.kind == "float":
        copy = values.detach().to(
            "cpu", _FLOATS[field.dtype], copy=True, memory_format=torch.contiguous_format
        )
        return (
            (copy.view(torch.int16) if field.dtype == "bfloat16" else copy)
            .numpy()
            .view(field.storage_dtype)
        )
    numbers = values.cpu().numpy()
    low, high = (
        (0, 1)
        if field.kind == "bool"
        else (np.iinfo(field.storage_dtype).min, np.iinfo(field.storage_dtype).max)
    )
    if not low <= int(numbers.min()) <= int(numbers.max()) <= high:
        raise UsageError(
            f"{field.name} has values from {numbers.min()} to {numbers.max()}, "
            f"which its dtype {field.dtype} cannot hold."
        )
    return numbers.astype(field.storage_dtype, order="C")
