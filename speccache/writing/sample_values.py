"""Converts a producer's values into the columns that a shard stores."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import JsonValue

from speccache.errors import UsageError
from speccache.format.fields import HIDDEN_FIELDS, Field, columns_of
from speccache.reading.tensors import as_array, to_storage_dtype
from speccache.writing.host_memory import Buffer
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


class SampleLayout:
    """A sample's hidden states are one array, [columns, tokens, width]. The rest go by column."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        columns = columns_of(fields).values()
        self.hidden = [column for column in columns if column.hidden]
        first = self.hidden[0].field if self.hidden else None
        self._dtype: torch.dtype = getattr(torch, first.dtype) if first else torch.uint8
        self._width = first.width if first else 0
        #: Of one token's hidden states.
        self.token_bytes = len(self.hidden) * self._width * self._dtype.itemsize
        #: Of the rest of a token, as stored.
        self.other_token_bytes = sum(column.token_bytes for column in columns if not column.hidden)

    def tensors(self, prompt: Prompt, given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Check a sample's fields and shapes. The tensors may show the producer's memory."""
        tokens = {"input_ids": prompt.input_ids, "loss_mask": prompt.loss_mask}
        expected = sorted(field.name for field in self._fields if field.name not in tokens)
        if sorted(given) != expected:
            raise UsageError(
                f"Sample {prompt.id!r} has the fields {sorted(given)}, not {expected}."
            )
        tensors = {}
        for field in self._fields:
            value = tokens.get(field.name, given.get(field.name))
            if not isinstance(value, torch.Tensor):
                array = np.require(value, requirements=["C", "W", "E"])
                # A contiguous array may have any stride on an axis of one, which torch refuses.
                value = torch.from_numpy(array.ravel().reshape(array.shape))
            shape = (len(prompt), *([len(_layers(field))] if field.layers else []), *field.shape)
            if tuple(value.shape) != shape:
                raise UsageError(
                    f"Sample {prompt.id!r}: {field.name} has the shape {tuple(value.shape)}, not "
                    f"{shape}. Every token needs one row, and no row may be padding."
                )
            if value.is_floating_point() != (field.kind == "float") or value.is_complex():
                raise UsageError(
                    f"{field.name} is stored as {field.dtype}, but was given as {value.dtype}."
                )
            tensors[field.name] = value.detach()
        return tensors

    def new_states(self, tokens: int, device: torch.device) -> torch.Tensor:
        shape = (len(self.hidden), tokens, self._width)
        return torch.empty(shape, dtype=self._dtype, device=device)

    def states_in(self, buffer: Buffer, tokens: int) -> torch.Tensor:
        if not self.hidden:
            return self.new_states(tokens, torch.device("cpu"))
        states = torch.from_numpy(buffer[: tokens * self.token_bytes])
        return states.view(self._dtype).view(len(self.hidden), tokens, self._width)

    def states_of(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """Return the hidden fields, each as [columns, tokens, width]."""
        return [
            tensors[field.name].transpose(0, 1) if field.layers else tensors[field.name][None]
            for field in self._fields
            if field.name in HIDDEN_FIELDS
        ]

    def copy_screened(self, parts: Sequence[torch.Tensor], states: torch.Tensor) -> set[str]:
        """As `copy_states`, with numba. Return the columns that were seen to be valid meanwhile."""
        if not (
            self._dtype.itemsize == 2
            and self._width >= 3
            and all(p.is_cpu and p.dtype == self._dtype and p.stride(2) == 1 for p in parts)
        ):
            copy_states(parts, states)
            return set()
        from speccache.writing.copy_loop import copy_screened

        def words(tensor: torch.Tensor) -> NDArray[np.uint16]:
            return as_array(tensor).view(np.uint16)

        infinity = int(words(torch.tensor([torch.inf], dtype=self._dtype, device="cpu"))[0])
        sources = (rows for part in parts for rows in words(part))
        columns = zip(self.hidden, sources, words(states), strict=True)
        return {c.name for c, source, target in columns if copy_screened(source, target, infinity)}

    def hidden_columns(self, states: torch.Tensor) -> dict[str, NDArray[Any]]:
        return {c.name: rows for c, rows in zip(self.hidden, as_array(states), strict=True)}

    def other_columns(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, NDArray[Any]]:
        """Cast and copy all fields but the hidden states."""
        columns: dict[str, NDArray[Any]] = {}
        # Backwards, so that top-k's log-probabilities, which tell the empty slots, precede its ids.
        for field in reversed(self._fields):
            if field.name in HIDDEN_FIELDS:
                continue
            tensor = tensors[field.name]
            if field.name == "topk_ids":
                empty = torch.from_numpy(columns["topk_logprobs"] == -np.inf)
                zero = torch.zeros((), dtype=tensor.dtype, device="cpu")
                tensor = torch.where(empty, zero, tensor.cpu())
            if field.layers is None:
                columns[field.name] = to_storage_dtype(field, tensor)
            for slot, layer in enumerate(_layers(field)):
                columns[field.column_name(layer)] = to_storage_dtype(field, tensor[:, slot])
        return columns


def copy_states(parts: Sequence[torch.Tensor], states: torch.Tensor) -> None:
    """Cast and copy runs of columns, end to end."""
    slot = 0
    for part in parts:
        # A GPU gathers a strided source in new memory before it sends it, and may have little.
        for run in part.split(1) if states.is_cpu else [part]:
            states[slot : slot + len(run)].copy_(run)
            slot += len(run)


def _layers(field: Field) -> list[int]:
    return [layer for layer in field.layers or () if layer != "final"]
