"""Converts a producer's values into the columns that a shard stores."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import JsonValue

from speccache.errors import UsageError
from speccache.format.fields import Field
from speccache.reading.tensors import to_storage_dtype
from speccache.writing.prompts import Completion, Prompt


def complete(prompt: Prompt, completion: Completion) -> Prompt:
    """Return the sample that a prompt and its generated answer make."""
    count = len(completion.token_ids)
    if not 0 < count <= prompt.max_new_tokens:
        raise UsageError(
            f"Sample {prompt.id!r} got {count} new tokens, and the plan allows "
            f"{prompt.max_new_tokens}."
        )
    return Prompt(
        prompt.id,
        np.concatenate([prompt.input_ids, np.asarray(completion.token_ids)]),
        np.concatenate([prompt.loss_mask, np.ones(count, np.bool_)]),
        source=prompt.source,
        attributes={**prompt.attributes, "finish_reason": completion.finish_reason},
    )


def join_attributes(prompt: Prompt, more: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    """Check and copy what a sample's record is to keep."""
    try:
        text = json.dumps({**prompt.attributes, **more}, ensure_ascii=False, allow_nan=False)
        return dict(json.loads(text.encode()))
    except (TypeError, ValueError) as error:
        cause = f"Sample {prompt.id!r}: its attributes are not plain JSON ({error})."
        raise UsageError(cause) from None


def to_columns(
    fields: Sequence[Field], prompt: Prompt, given: Mapping[str, Any]
) -> dict[str, NDArray[Any]]:
    """Check, cast and copy a sample's values, so that the producer may reuse its memory."""
    tokens = {"input_ids": prompt.input_ids, "loss_mask": prompt.loss_mask}
    expected = sorted(field.name for field in fields if field.name not in tokens)
    if sorted(given) != expected:
        raise UsageError(f"Sample {prompt.id!r} has the fields {sorted(given)}, not {expected}.")
    columns: dict[str, NDArray[Any]] = {}
    # Backwards, so that top-k's log-probabilities, which tell the empty slots, precede its ids.
    for field in reversed(fields):
        value = tokens.get(field.name, given.get(field.name))
        tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
        layers = [layer for layer in field.layers or () if layer != "final"]
        shape = (len(prompt), *([len(layers)] if field.layers else []), *field.shape)
        if tuple(tensor.shape) != shape:
            raise UsageError(
                f"Sample {prompt.id!r}: {field.name} has the shape {tuple(tensor.shape)}, not "
                f"{shape}. Every token needs one row, and no row may be padding."
            )
        if field.name == "topk_ids":
            empty = torch.from_numpy(columns["topk_logprobs"] == -np.inf)
            tensor = torch.where(empty, torch.zeros((), dtype=tensor.dtype), tensor.cpu())
        if field.layers is None:
            columns[field.name] = to_storage_dtype(field, tensor)
        for slot, layer in enumerate(layers):
            columns[field.column_name(layer)] = to_storage_dtype(field, tensor[:, slot])
    return columns
