"""The target's embedding, final norm and LM head, and the arithmetic around them."""

import json
from dataclasses import KW_ONLY, dataclass
from typing import BinaryIO, Self

import safetensors
import torch
from torch.nn import functional

from speccache.errors import DamagedFileError, UsageError
from speccache.format import paths
from speccache.format.target import HeadInfo
from speccache.reading import folder
from speccache.reading.attachments import require_head_shapes
from speccache.reading.cache import Cache
from speccache.reading.logits import apply_head

_TENSOR_NAMES = {
    "embedding": "embedding.weight",
    "weight": "head.weight",
    "bias": "head.bias",
    "norm_weight": "norm.weight",
    "norm_bias": "norm.bias",
}
_SAFETENSORS_DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
_ROWS_AT_ONCE = 4096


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
        state = prenorm.float()
        if norm.kind == "layer":
            state = state - state.mean(-1, keepdim=True)
        state = state * torch.rsqrt(state.pow(2).mean(-1, keepdim=True) + norm.epsilon)
        if norm.round_before_weight:
            state = state.to(prenorm.dtype).float()
        if self.norm_weight is not None:
            state = state * (self.norm_weight.float() + norm.weight_offset)
        if self.norm_bias is not None:
            state = state + self.norm_bias.float()
        return state.to(prenorm.dtype)

    def _is_plain_layer_norm(self, dtype: torch.dtype) -> bool:
        # torch's own kernel gives the very bits that a target built on it does.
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
        """Write the weights as safetensors. That library would first copy all of them, twice."""
        tensors = dict(sorted(self.tensors().items(), key=lambda item: -item[1].itemsize))
        header, start = {}, 0
        for name, tensor in tensors.items():
            if tensor.dtype not in _SAFETENSORS_DTYPES:
                raise UsageError(f"The head's {name} is {tensor.dtype}, not a 16- or 32-bit float.")
            header[name] = {
                "dtype": _SAFETENSORS_DTYPES[tensor.dtype],
                "shape": list(tensor.shape),
                "data_offsets": [start, start := start + tensor.nbytes],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        stream.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            for rows in tensor.detach().split(_ROWS_AT_ONCE):
                stream.write(rows.cpu().contiguous().view(torch.uint8).numpy().data)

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


def read_head(cache: Cache, *, norm_only: bool = False) -> Head:
    """Load a cache's head. `norm_only` leaves out the two matrices, which can take gigabytes."""
    if cache.manifest.head is None:
        raise UsageError(f"{cache.store.name} does not carry the target's head.")
    with cache.explaining(), cache.store.open(paths.WEIGHTS) as stored, stored.on_disk() as local:
        folder.verify_open_file(local, folder.listed_entry(cache.manifest, paths.WEIGHTS))
        try:
            with safetensors.safe_open(local.utf8_path, "pt") as file:
                parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                found = {name: (p.get_dtype(), tuple(p.get_shape())) for name, p in parts.items()}
                require_head_shapes(cache.manifest, found)
                tensors = {
                    name: torch.empty(0)
                    if norm_only and not name.startswith("norm.")
                    else file.get_tensor(name).clone()
                    for name in parts
                }
            return Head.from_tensors(cache.manifest.head, tensors)
        except (safetensors.SafetensorError, KeyError) as error:
            raise DamagedFileError(paths.WEIGHTS, f"cannot be read ({error!r})") from None
