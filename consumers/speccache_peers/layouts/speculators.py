"""The one packed row that speculators' trainer takes."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from speccache.plugin import Layout
from speccache_peers.layouts.layers import require_ascending, require_numbered
from speccache_peers.layouts.rows import Tensors


@dataclass(eq=False, kw_only=True)
class SpeculatorsLayout(Layout):
    """For DFlash and DSpark."""

    packed: ClassVar[bool] = True

    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        self.require("aux_hidden", "last_hidden_prenorm")
        require_numbered(self)
        require_ascending(self)
        if not isinstance(self.dtype, torch.dtype) or not self.dtype.is_floating_point:
            raise self.refusal(f"takes a dtype such as torch.bfloat16; got {self.dtype!r}.")

    @property
    def min_width(self) -> int:
        return self.max_tokens or 0

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        return self._row(rows, lengths, first_position=0)

    def finish(self, batch: Tensors) -> dict[str, Any]:
        # The trainer logs how many samples its own reader had to drop.
        return {**batch, "error_records": 0}

    def _row(self, rows: Tensors, lengths: list[int], first_position: int) -> Tensors:
        width = self.max_tokens or sum(lengths)
        documents, positions = np.full(width, -1, np.int64), np.zeros(width, np.int64)
        owners = np.repeat(np.arange(len(lengths)), lengths)[:width]
        starts = np.cumsum(lengths) - lengths
        documents[: len(owners)] = owners
        positions[: len(owners)] = np.arange(len(owners)) - starts[owners] + first_position
        rows = {name: values[:, :width] for name, values in rows.items()}
        return {
            "hidden_states": rows["aux_hidden"].flatten(2).to(self.dtype),
            "input_ids": rows["input_ids"],
            "verifier_last_hidden_states": rows["last_hidden_prenorm"].to(self.dtype),
            "loss_mask": rows["loss_mask"].long(),
            "position_ids": torch.from_numpy(positions)[None],
            "document_ids": torch.from_numpy(documents)[None],
        }


@dataclass(eq=False, kw_only=True)
class SpeculatorsEagle3Layout(SpeculatorsLayout):
    """For EAGLE-3 and P-EAGLE: a row has the layers of token t, and the rest of token t + 1."""

    lookahead: ClassVar[int] = 1

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        for name, values in rows.items():
            _drop_one_each(values[0], lengths, first=name != "aux_hidden")
        return self._row(rows, [length - 1 for length in lengths], first_position=1)


def _drop_one_each(tokens: torch.Tensor, lengths: list[int], *, first: bool) -> None:
    """Take each sample's first or last token out, and close the gaps within the same memory."""
    # Slices of a memoryview may overlap, and are moved without a copy in between.
    memory = tokens.view(torch.uint8).view(-1).numpy().data
    size = tokens[0].nbytes
    source = target = 0
    for length in lengths:
        start, kept = source + (size if first else 0), (length - 1) * size
        if start != target:
            memory[target : target + kept] = memory[start : start + kept]
        source, target = source + length * size, target + kept
    tokens[target // size : source // size] = 0
