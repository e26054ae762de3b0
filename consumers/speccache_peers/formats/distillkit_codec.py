"""DistillKit's bytes for a top-k row: packed ids, and exact, fitted and quantised values."""

from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

DType = Literal["float16", "bfloat16", "float32", "float64"]


class ResidualBin(pydantic.BaseModel):
    scale_dtype: DType
    element_bits: Annotated[int, pydantic.Field(gt=0, lt=64)]
    num_elements: PositiveInt


class CompressionConfig(pydantic.BaseModel):
    """The contents of compression_config.yaml."""

    d: Annotated[int, pydantic.Field(gt=1, le=1 << 32)]
    k: Annotated[int, pydantic.Field(gt=0, lt=1 << 16)]
    exact_k: NonNegativeInt
    exact_dtype: DType = "float32"
    polynomial_terms: (
        list[Annotated[int, pydantic.Field(ge=-64, le=64)] | Literal["sqrt", "exp"]] | None
    ) = None
    term_dtype: DType = "float32"
    residual_bins: list[ResidualBin] = []
    delta_encoding: bool = True
    error_diffusion: bool = False
    normalize_t: bool = False

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.exact_k + sum(bin.num_elements for bin in self.residual_bins) > self.k:
            raise ValueError("exact_k and the bins have more than k values")
        if self.exact_k < self.k and not (self.polynomial_terms or self.residual_bins):
            raise ValueError("nothing encodes the values after exact_k")
        return self

    @property
    def id_bits(self) -> int:
        return (self.d - 1).bit_length()

    @property
    def id_bytes(self) -> int:
        return _whole_bytes(self.k * self.id_bits)

    @property
    def value_parts(self) -> list[int]:
        """The bytes of the exact values, of the coefficients, and of each bin's scale and codes."""
        parts = [
            self.exact_k * _dtype(self.exact_dtype).itemsize,
            len(self.polynomial_terms or ()) * _dtype(self.term_dtype).itemsize,
        ]
        for bin in self.residual_bins:
            parts += [
                _dtype(bin.scale_dtype).itemsize,
                _whole_bytes(bin.num_elements * bin.element_bits),
            ]
        return parts

    @property
    def is_exact(self) -> bool:
        return self.exact_k == self.k and not self.delta_encoding and self.exact_dtype == "float32"


def pack_bits(values: NDArray[np.int64], width: int) -> NDArray[np.uint8]:
    """Join each row's values, the highest bit first."""
    bits = np.unpackbits(values.astype(">u4", order="C")[..., None].view(np.uint8), axis=-1)[
        ..., 32 - width :
    ]
    return np.packbits(bits.reshape(len(values), values.shape[1] * width), axis=1)


def unpack_bits(packed: NDArray[np.uint8], width: int, count: int) -> NDArray[np.int64]:
    bits = np.unpackbits(packed, axis=1, count=count * width).reshape(len(packed), count, width)
    values = np.zeros(bits.shape[:2], np.int64)
    for bit in range(width):
        values <<= 1
        values |= bits[..., bit]
    return values


def decode_values(config: CompressionConfig, rows: NDArray[np.uint8]) -> torch.Tensor:
    """Return [rows, k] as float32. Each step rounds as DistillKit's decoder does."""
    exact, coefficients, *bins = np.split(rows, np.cumsum(config.value_parts)[:-1], axis=1)
    exact_dtype, tail_width = _dtype(config.exact_dtype), config.k - config.exact_k
    tail = torch.zeros((len(rows), tail_width), dtype=exact_dtype, device="cpu")
    start = 0
    for bin, scale, packed in zip(config.residual_bins, bins[::2], bins[1::2], strict=True):
        codes = unpack_bits(packed, bin.element_bits, bin.num_elements)
        steps = 2 * codes - 1 if bin.element_bits == 1 else codes - (1 << bin.element_bits - 1)
        residual = torch.from_numpy(steps).float() * _floats(scale, bin.scale_dtype)
        tail[:, start : start + bin.num_elements] = residual
        start += bin.num_elements
    if config.polynomial_terms:
        weighted = _terms(config, tail_width) * _floats(coefficients, config.term_dtype)[:, None]
        tail = weighted.sum(-1) + tail
    values = torch.cat([_floats(exact, config.exact_dtype), tail], 1)
    if config.delta_encoding:
        values = values.float().cumsum(1).to(exact_dtype)
    return values.float()


def _terms(config: CompressionConfig, count: int) -> torch.Tensor:
    like: dict[str, Any] = {"dtype": _dtype(config.term_dtype), "device": "cpu"}
    positions = (
        torch.linspace(0, 1, count, **like) if config.normalize_t else torch.arange(count, **like)
    )
    columns = [
        positions**term if isinstance(term, int) else getattr(positions, term)()
        for term in config.polynomial_terms or ()
    ]
    return torch.stack(columns, 1)


def _floats(data: NDArray[np.uint8], name: DType) -> torch.Tensor:
    dtype = _dtype(name)
    values = torch.empty((len(data), data.shape[1] // dtype.itemsize), dtype=dtype, device="cpu")
    if data.size:
        values.view(torch.uint8).numpy()[...] = data
    return values


def _dtype(name: DType) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _whole_bytes(bits: int) -> int:
    return -(-bits // 8)
