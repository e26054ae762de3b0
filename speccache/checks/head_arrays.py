"""The target's norm and head in numpy, so that a check needs neither torch nor much memory."""

import json
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from speccache.errors import DamagedFileError
from speccache.format.documents import Manifest
from speccache.format.target import HeadInfo
from speccache.reading.attachments import require_head_shapes
from speccache.reading.logits import apply_head, apply_norm
from speccache.storage import LocalFile

if TYPE_CHECKING:
    from speccache.reading.head import Head

Array = NDArray[Any]

_STORAGE_DTYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
_MAX_HEADER_BYTES = 1 << 20
_WEIGHTS_AT_ONCE = 1 << 20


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

    @classmethod
    def from_head(cls, head: "Head") -> Self:
        from speccache.reading.tensors import as_array

        return cls(head.info, {name: as_array(t.cpu()) for name, t in head.tensors().items()})

    @classmethod
    def from_file(cls, manifest: Manifest, file: LocalFile) -> Self:
        """Map the file. The safetensors library gives bfloat16 only through torch."""
        try:
            start = 8 + int.from_bytes(file.read(0, 8), "little")
            header = json.loads(file.read(8, min(start - 8, _MAX_HEADER_BYTES)))
            data = np.asarray(np.memmap(file.location, np.uint8, "r", start))
            tensors = {
                name: data[slice(*entry["data_offsets"])]
                .view(_STORAGE_DTYPES[entry["dtype"]])
                .reshape(entry["shape"])
                for name, entry in header.items()
                if name != "__metadata__"
            }
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            OverflowError,
        ) as error:
            raise DamagedFileError(file.name, f"cannot be read ({error!r})") from None
        require_head_shapes(
            manifest, {n: (header[n]["dtype"], t.shape) for n, t in tensors.items()}
        )
        assert manifest.head is not None
        return cls(manifest.head, tensors)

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
