"""`int8` states that travel to a device as codes, half their size, and are decoded there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.format.codec import INT8_GROUP

if TYPE_CHECKING:
    from speccache.codecs.int8 import Int8Chunk

#: Given a name, a shape and a dtype, makes a host tensor and shows its memory as an array.
Allocate = Callable[[str, Sequence[int], torch.dtype], tuple[torch.Tensor, NDArray[Any]]]


class Codes:
    """One field of a batch, as [layers, tokens, width]. Threads may fill different tokens."""

    def __init__(
        self, name: str, shape: tuple[int, int, int], dtype: torch.dtype, allocate: Allocate
    ) -> None:
        self._name, self._dtype = name, dtype
        layers, tokens, width = shape
        by_row = (layers, tokens, 1 + -(-width // INT8_GROUP))
        self._codes_tensor, self._codes = allocate(f"{name}.codes", shape, torch.int8)
        self._by_row_tensor, self._by_row = allocate(f"{name}.by_row", by_row, torch.bfloat16)
        # With scales of 0, padding decodes to 0 whatever its codes are.
        self._by_row.fill(0)
        self._tables: list[tuple[int, slice, NDArray[np.uint16]]] = []
        self._exact: list[tuple[NDArray[np.int64], NDArray[Any]]] = []

    def __getitem__(self, tokens: slice) -> "CodeRows":
        return CodeRows(self, tokens.start, tokens.stop - tokens.start)

    def put(self, layer: int, start: int, count: int, chunk: "Int8Chunk") -> None:
        """Take a chunk's first `count` rows, as the tokens from `start` on."""
        _, tokens, width = self._codes.shape
        rows = slice(start, start + count)
        self._codes[layer, rows] = chunk.codes[:count]
        self._by_row[layer, rows] = chunk.by_row[:count]
        self._tables.append((layer, rows, chunk.by_channel.copy()))
        positions, values = chunk.exact
        if kept := int(positions.searchsorted(count * width)):
            self._exact.append((positions[:kept] + (layer * tokens + start) * width, values[:kept]))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return all that `decode` needs, on the host."""
        layers, tokens, width = self._codes.shape
        tables = np.zeros((1 + len(self._tables), 2, width), np.uint16)
        table_of = np.zeros((layers, tokens), np.int32)
        for number, (layer, rows, table) in enumerate(self._tables, 1):
            tables[number], table_of[layer, rows] = table, number
        no_values = np.empty(0, f"i{self._dtype.itemsize}")
        positions = np.concatenate([np.empty(0, np.int64), *(p for p, _ in self._exact)])
        values = np.concatenate([no_values, *(v.view(no_values.dtype) for _, v in self._exact)])
        parts = {
            "codes": self._codes_tensor,
            "by_row": self._by_row_tensor,
            "tables": torch.from_numpy(tables.view(np.int16)).view(torch.bfloat16),
            "table_of": torch.from_numpy(table_of),
            "positions": torch.from_numpy(positions),
            "values": torch.from_numpy(values),
        }
        return {f"{self._name}.{part}": tensor for part, tensor in parts.items()}

    def decode(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Decode `tensors()` wherever they now are, to the bits that the CPU's decoder gives."""
        codes, by_row, tables, table_of, positions, values = (
            tensors[f"{self._name}.{part}"]
            for part in ("codes", "by_row", "tables", "table_of", "positions", "values")
        )
        out = torch.empty_like(codes, dtype=self._dtype)
        for layer in range(len(codes)):
            means, spreads = tables.index_select(0, table_of[layer]).unbind(1)
            steps = by_row[layer, :, 1:].repeat_interleave(INT8_GROUP, 1)[:, : codes.shape[2]]
            scaled = codes[layer].float().mul_(steps).mul_(spreads)
            out[layer] = scaled.add_(by_row[layer, :, :1].float() * means)
        out.view(-1).view(values.dtype).index_copy_(0, positions, values)
        return out


@dataclass(frozen=True)
class CodeRows:
    """A sample's rows in `Codes`, which a reader fills instead of an array."""

    codes: Codes
    start: int
    tokens: int

    def __len__(self) -> int:
        return self.tokens
