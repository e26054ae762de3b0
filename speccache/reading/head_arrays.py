"""The target's final norm and LM head without torch: the weights file, and the formulas.

The checks use `HeadArrays`, which maps the weights and so needs little memory. `Head` applies the
same formulas to torch tensors.
"""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from speccache.errors import DamagedFileError
from speccache.format.documents import Manifest
from speccache.format.target import HeadInfo, Norm
from speccache.reading.attachments import head_fits
from speccache.storage import LocalFile

if TYPE_CHECKING:
    import torch

Array = NDArray[Any]
Values = TypeVar("Values", "torch.Tensor", Array)

_STORAGE_DTYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
_MAX_HEADER_BYTES = 1 << 20
_WEIGHTS_AT_ONCE = 1 << 20
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


def map_weights(manifest: Manifest, file: LocalFile) -> dict[str, Array]:
    """Memory-map the weights file. The safetensors library reads bfloat16 only through torch."""
    try:
        start = 8 + int.from_bytes(file.read(0, 8), "little")
        header = json.loads(file.read(8, min(start - 8, _MAX_HEADER_BYTES)))
        data = np.asarray(np.memmap(file.location, np.uint8, "r", start))
        entries = [item for item in header.items() if item[0] != "__metadata__"]
        tensors, end = {}, 0
        for name, entry in sorted(entries, key=lambda item: item[1]["data_offsets"]):
            first, stop = entry["data_offsets"]
            if not end == first <= stop:
                raise ValueError("its tensors overlap or leave a gap")
            values = data[first:stop].view(_STORAGE_DTYPES[entry["dtype"]])
            tensors[name], end = values.reshape(entry["shape"]), stop
        if end != len(data):
            raise ValueError("it does not end with its last tensor")
    except _MALFORMED as error:
        raise DamagedFileError(file.name, f"cannot be read ({error!r})") from None
    assert manifest.head is not None
    shapes = {name: values.shape for name, values in tensors.items()}
    if not head_fits(shapes, manifest.fields, manifest.head.num_logits):
        raise DamagedFileError(file.name, "its tensors do not have the manifest's sizes")
    return tensors


def apply_norm(
    norm: Norm,
    states: Values,
    weight: Values | None,
    bias: Values | None,
    divide_by_root: Callable[[Values, Values], Values],
    round_to_dtype: Callable[[Values], Values],
) -> Values:
    """Normalize float32 states. `round_to_dtype` rounds them to the dtype that they came in."""
    values: Any = states  # torch takes numpy's `keepdims`, but its type stubs do not.
    if norm.kind == "layer":
        values = values - values.mean(-1, keepdims=True)
    states = divide_by_root(values, (values * values).mean(-1, keepdims=True) + norm.epsilon)
    if norm.round_before_weight:
        states = round_to_dtype(states)
    if weight is not None:
        states = states * (weight + norm.weight_offset)
    return states if bias is None else states + bias


def apply_head(
    info: HeadInfo,
    last_hidden: Values,
    linear: Callable[[Values], Values],
    tanh: Callable[[Values], Values],
) -> Values:
    """`linear` applies the weights and bias. The steps are the target's, since each one rounds."""
    if info.hidden_divisor != 1:
        last_hidden = last_hidden / info.hidden_divisor
    logits = linear(last_hidden)
    if info.logit_multiplier != 1:
        logits = logits * info.logit_multiplier
    if info.logit_divisor != 1:
        logits = logits / info.logit_divisor
    if info.soft_cap is not None:
        logits = tanh(logits / info.soft_cap) * info.soft_cap
    return logits


class HeadArrays:
    """`tensors` are named as in the weights file, with bfloat16 as the uint16 of its bits."""

    def __init__(self, info: HeadInfo, tensors: Mapping[str, Array]) -> None:
        self.info = info
        self.embedding = tensors["embedding.weight"]
        self.weight = tensors.get("head.weight", self.embedding)
        self._bias = tensors.get("head.bias")
        self._norm = [
            widen(tensors[name]) if name in tensors else None
            for name in ("norm.weight", "norm.bias")
        ]
        (weight, bias), width = self._norm, self.weight.shape[1]
        #: What the norm multiplies by, and then adds.
        self.gain: Array = np.ones(width, np.float32)
        self.shift: Array = np.zeros(width, np.float32) if bias is None else bias
        if info.norm is not None and weight is not None:
            self.gain = weight + np.float32(info.norm.weight_offset)

    @property
    def tied(self) -> bool:
        return self.weight is self.embedding or np.array_equal(self.weight[:8], self.embedding[:8])

    def normalize(self, states: Array) -> Array:
        assert self.info.norm is not None
        weight, bias = self._norm
        # The checks widen all states to float32, so there is no narrower dtype to round to.
        return apply_norm(
            self.info.norm,
            states,
            weight,
            bias,
            lambda x, squares: x / np.sqrt(squares),
            np.asarray,
        )

    def logits(self, states: Array, tokens: Array) -> Array:
        """Return [states, tokens] in float32. Only those tokens' weights are read."""
        return apply_head(self.info, states, partial(self._linear, tokens), np.tanh)

    def _linear(self, tokens: Array, states: Array) -> Array:
        logits: Array = np.empty((len(states), len(tokens)), np.float32)
        step = max(1, _WEIGHTS_AT_ONCE // states.shape[1])
        for start in range(0, len(tokens), step):
            part = slice(start, start + step)
            logits[:, part] = states @ widen(self.weight[tokens[part]]).T
        if self._bias is not None:
            logits += widen(self._bias[tokens])
        return logits


def widen(values: Array) -> Array:
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32)


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
