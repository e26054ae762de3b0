"""Checks tensors that no Writer has seen against the rules for a cache's values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.format.fields import Column, Field
from speccache.format.target import TargetInfo, TokenizerInfo
from speccache.format.values import find_invalid_value
from speccache.reading.tensors import as_array


def stored_columns(
    sample: Mapping[str, torch.Tensor], fields: Mapping[str, Field]
) -> dict[str, NDArray[Any]]:
    """Return a sample by column: floats as they are stored, and integers as they are read."""
    columns = {}
    for name, tensor in sample.items():
        field, values = fields[name], as_array(tensor)
        if field.kind != "integer":
            values = values.astype(field.storage_dtype, copy=False)
        if field.layers is None:
            columns[name] = np.ascontiguousarray(values)
        for slot, layer in enumerate(field.layers or ()):
            if layer != "final":
                columns[field.column_name(layer)] = np.ascontiguousarray(values[:, slot])
    return columns


def find_invalid_values(
    values: Mapping[str, NDArray[Any]],
    columns: Mapping[str, Column],
    target: TargetInfo | None,
    tokenizer: TokenizerInfo | None,
) -> Iterator[str]:
    limit = target.vocab_size if target else tokenizer.size if tokenizer else 1 << 32
    for name, rows in values.items():
        if invalid := find_invalid_value(columns[name], rows, limit):
            yield f"{invalid.reason} ({invalid.place})"
