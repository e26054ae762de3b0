"""DeepSpec's batch, which its DSpark, DFlash and EAGLE-3 trainers share."""

from dataclasses import dataclass

import torch

from speccache.plugin import Layout
from speccache_peers.layouts.layers import require_ascending, require_numbered
from speccache_peers.layouts.rows import Tensors, real_tokens


@dataclass(eq=False, kw_only=True)
class DeepSpecLayout(Layout):
    def __post_init__(self) -> None:
        self.require("aux_hidden", "last_hidden")
        require_numbered(self)
        require_ascending(self)

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        return {
            "input_ids": rows["input_ids"].int(),
            "loss_mask": rows["loss_mask"].to(torch.uint8),
            "attention_mask": real_tokens(rows, lengths).long(),
            "target_hidden_states": rows["aux_hidden"].flatten(2).bfloat16(),
            "target_last_hidden_states": rows["last_hidden"].bfloat16(),
        }
