"""The batches of SpecForge's offline EAGLE-3, DFlash and DSpark training."""

from dataclasses import dataclass

from speccache.plugin import Layout
from speccache_peers.layouts.layers import require_ascending, require_numbered, require_three
from speccache_peers.layouts.rows import Tensors, last_tokens, real_tokens


@dataclass(eq=False, kw_only=True)
class SpecForgeEagle3Layout(Layout):
    def __post_init__(self) -> None:
        self.require("aux_hidden", "last_hidden")
        require_three(self)
        require_numbered(self)
        require_ascending(self)

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        loss_mask = rows["loss_mask"].long()
        loss_mask[last_tokens(lengths)] = 0
        return {
            "input_ids": rows["input_ids"],
            "attention_mask": real_tokens(rows, lengths).long(),
            "loss_mask": loss_mask,
            "hidden_state": rows["aux_hidden"].flatten(2),
            "target": rows["last_hidden"],
        }


@dataclass(eq=False, kw_only=True)
class SpecForgeDFlashLayout(Layout):
    check_masks: bool = True

    def __post_init__(self) -> None:
        self.require("aux_hidden")
        require_numbered(self)
        require_ascending(self)

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        mask = rows["loss_mask"]
        if self.check_masks and not (mask[:, 1:] & mask[:, :-1]).any(1).all():
            raise self.refusal(
                "needs two adjacent supervised tokens in each sample, and one of this batch has "
                f"none{' before max_length. Raise that, or give' if self.max_length else '. Give'} "
                "the option check_masks=False: the draft then learns nothing from such a sample, "
                "and fails only on a batch of nothing else."
            )
        return {
            "input_ids": rows["input_ids"],
            "loss_mask": mask.long(),
            "hidden_states": rows["aux_hidden"].flatten(2),
        }


@dataclass(eq=False, kw_only=True)
class SpecForgeDSparkLayout(SpecForgeDFlashLayout):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("last_hidden")

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        return super().arrange(rows, lengths) | {"target_last_hidden_states": rows["last_hidden"]}
