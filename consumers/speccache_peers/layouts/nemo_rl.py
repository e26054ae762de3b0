"""NeMo-RL's batch for router replay."""

from dataclasses import dataclass

import torch

from speccache.plugin import Layout
from speccache_peers.layouts.rows import Tensors, choose_pad_id, real_tokens


@dataclass(eq=False, kw_only=True)
class NemoRLLayout(Layout):
    pad_id: int | None = None

    def __post_init__(self) -> None:
        self.require("routed_experts")
        self._pad = choose_pad_id(self, self.pad_id)
        routes = self.dataset.manifest.field("routed_experts")
        assert routes is not None
        count = routes.attributes.get("num_experts")
        if isinstance(count, int):
            fitting = (torch.int8, torch.int16, torch.int32)
            self._dtype = next(dtype for dtype in fitting if count - 1 <= torch.iinfo(dtype).max)
        else:
            self._dtype = torch.int16 if routes.carrier.itemsize <= 2 else torch.int32

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        routes = rows["routed_experts"].to(self._dtype)
        # An engine never routes the last token. It and the padding get a route that replays.
        filler = torch.arange(routes.shape[-1], dtype=self._dtype, device=routes.device)
        for row, length in zip(routes, lengths, strict=True):
            row[length - 1 :] = filler
        return {
            "input_ids": rows["input_ids"].where(real_tokens(rows, lengths), self._pad),
            "input_lengths": rows["input_ids"].new_tensor(lengths),
            "token_mask": rows["loss_mask"].long(),
            "sample_mask": rows["input_ids"].new_ones(len(lengths), dtype=torch.float32),
            "routed_experts": routes,
        }
