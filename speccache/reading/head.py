"""The target's embedding, final norm and LM head, and the arithmetic around them."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import BinaryIO, Self

import torch
from torch.nn import functional

from speccache.errors import UsageError
from speccache.format.target import HeadInfo
from speccache.reading.head_arrays import Array, HeadArrays, apply_head, apply_norm
from speccache.reading.tensors import as_array
from speccache.tensor_writer import TensorWriter

_DTYPES = {"uint16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_TENSOR_NAMES = {
    "embedding": "embedding.weight",
    "weight": "head.weight",
    "bias": "head.bias",
    "norm_weight": "norm.weight",
    "norm_bias": "norm.bias",
}


@dataclass(frozen=True, eq=False)
class Head:
    """What a trainer needs of the target. `weight is embedding` where the two are tied."""

    info: HeadInfo
    embedding: torch.Tensor
    weight: torch.Tensor
    _: KW_ONLY
    bias: torch.Tensor | None = None
    norm_weight: torch.Tensor | None = None
    norm_bias: torch.Tensor | None = None

    def logits(self, last_hidden: torch.Tensor) -> torch.Tensor:
        """Apply the head as the target does. The weights must be where `last_hidden` is."""
        if last_hidden.shape[-1:] != self.weight.shape[-1:]:
            raise UsageError(
                f"The head takes last_hidden, of width {self.weight.shape[-1]}, "
                f"but was given the shape {tuple(last_hidden.shape)}."
            )

        def linear(states: torch.Tensor) -> torch.Tensor:
            return functional.linear(states, self.weight, self.bias)[..., : self.info.num_logits]

        return apply_head(self.info, last_hidden, linear, torch.tanh)

    def normalize(self, prenorm: torch.Tensor) -> torch.Tensor:
        """Turn `last_hidden_prenorm` into `last_hidden`."""
        norm = self.info.norm
        if norm is None:
            raise UsageError("This cache does not carry the target's final norm.")
        if norm.kind == "layer" and self._is_plain_layer_norm(prenorm.dtype):
            return functional.layer_norm(
                prenorm, prenorm.shape[-1:], self.norm_weight, self.norm_bias, norm.epsilon
            )
        return apply_norm(
            norm,
            prenorm.float(),
            None if self.norm_weight is None else self.norm_weight.float(),
            None if self.norm_bias is None else self.norm_bias.float(),
            lambda states, squares: states * torch.rsqrt(squares),
            lambda states: states.to(prenorm.dtype).float(),
        ).to(prenorm.dtype)

    def _is_plain_layer_norm(self, dtype: torch.dtype) -> bool:
        # torch's own kernel gives exactly the bits of a target that uses it.
        norm, weight = self.info.norm, self.norm_weight
        plain = norm is not None and norm.weight_offset == 0 and not norm.round_before_weight
        return plain and (weight is None or weight.dtype == dtype)

    def for_logits(self) -> Self:
        """Return only what `logits` needs, so that moving it leaves an untied embedding behind."""
        return type(self)(self.info, self.weight, self.weight, bias=self.bias)

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        moved = {name: tensor.to(device, dtype) for name, tensor in self.tensors().items()}
        return self.from_tensors(self.info, moved)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the weights by their names in the file. A tied head is left out."""
        present = {
            name: tensor
            for attribute, name in _TENSOR_NAMES.items()
            if (tensor := getattr(self, attribute)) is not None
        }
        if self.weight is self.embedding:
            del present["head.weight"]
        return present

    def save(self, stream: BinaryIO) -> None:
        for name, tensor in self.tensors().items():
            if tensor.dtype not in _DTYPES.values():
                raise UsageError(f"The head's {name} is {tensor.dtype}, not a 16- or 32-bit float.")
        TensorWriter.write_all(stream, self.tensors())

    @classmethod
    def from_tensors(cls, info: HeadInfo, tensors: dict[str, torch.Tensor]) -> Self:
        embedding = tensors["embedding.weight"]
        return cls(
            info,
            embedding,
            tensors.get("head.weight", embedding),
            bias=tensors.get("head.bias"),
            norm_weight=tensors.get("norm.weight"),
            norm_bias=tensors.get("norm.bias"),
        )


def load_head(info: HeadInfo, arrays: Mapping[str, Array], *, norm_only: bool) -> Head:
    """Copy mapped weights into memory. `norm_only` skips the matrices, which take gigabytes."""
    tensors = {}
    for name in arrays.keys() & _TENSOR_NAMES.values():
        values = arrays[name][: 0 if norm_only and not name.startswith("norm.") else None]
        tensors[name] = torch.empty(values.shape, dtype=_DTYPES[values.dtype.name], device="cpu")
        as_array(tensors[name])[...] = values
    return Head.from_tensors(info, tensors)


def to_arrays(head: Head) -> HeadArrays:
    return HeadArrays(head.info, {name: as_array(t.cpu()) for name, t in head.tensors().items()})
