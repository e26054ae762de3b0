"""The batches of Automodel's cached DSpark and EAGLE-3 recipes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from speccache import UsageError
from speccache_objectives import DraftVocabulary
from speccache_peers.layouts.layers import require_numbered, require_three
from speccache_peers.layouts.rows import (
    FixedLength,
    Tensors,
    choose_pad_id,
    real_tokens,
    shift_left,
)

# Bounds the logits held at once: 150 MB for a vocabulary of 150,000.
_ROWS_AT_ONCE = 256


@dataclass(eq=False, kw_only=True)
class _AutomodelLayout(FixedLength):
    pad_id: int | None = None

    def __post_init__(self) -> None:
        self.require("aux_hidden", "last_hidden")
        self._pad = choose_pad_id(self, self.pad_id)

    def _tokens(self, rows: Tensors, lengths: list[int]) -> torch.Tensor:
        return rows["input_ids"].where(real_tokens(rows, lengths), self._pad)


@dataclass(eq=False, kw_only=True)
class AutomodelDSparkLayout(_AutomodelLayout):
    def __post_init__(self) -> None:
        super().__post_init__()
        layers, target = self.dataset.layers, self.dataset.manifest.target
        if target and (last := target.num_layers - 1) in layers:
            wanted = list(dict.fromkeys("final" if layer == last else layer for layer in layers))
            raise self.refusal(
                f"means by layer {last} the state after the final norm, which is 'final' here. "
                f"Open the Dataset with layers={wanted}."
            )

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        return {
            "input_ids": self._tokens(rows, lengths),
            "loss_mask": rows["loss_mask"].long(),
            "target_hidden_states": rows["aux_hidden"].flatten(2),
            "target_last_hidden_states": rows["last_hidden"],
        }


@dataclass(eq=False, kw_only=True)
class AutomodelEagle3Layout(_AutomodelLayout):
    """Row t has the layers of token t, and the id, mask and distribution of token t + 1."""

    selected_token_ids: Sequence[int] | torch.Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_three(self)
        require_numbered(self)
        if -1 in self.dataset.layers:
            raise self.refusal("has no layer id for -1, the embedding. Choose other `layers`.")
        head = self.dataset.manifest.head
        if head is None:
            raise self.refusal(
                "needs the target's LM head for target_probs, which this cache lacks. "
                "`speccache convert` with --model makes a copy that has it."
            )
        self._selected = self._checked_vocabulary(head.num_logits)

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        real = real_tokens(rows, lengths)
        return {
            "input_ids": shift_left(self._tokens(rows, lengths)),
            "attention_mask": real.long(),
            "loss_mask": shift_left(rows["loss_mask"]).long(),
            "aux_hidden_states": rows["aux_hidden"].flatten(2),
            # These two are for `finish`, where finding the rows would wait for the GPU.
            "last_hidden": rows["last_hidden"],
            "with_next": shift_left(real).flatten().nonzero()[:, 0],
        }

    def finish(self, batch: Tensors) -> dict[str, Any]:
        states, with_next = batch.pop("last_hidden"), batch.pop("with_next")
        shape, dtype, device = states.shape[:2], states.dtype, states.device
        selected = self._selected.to(device)
        # Rows without a next token get what zero logits give, as the peer's last row does.
        probs = states.new_full((shape.numel(), len(selected)), 1 / len(selected))
        best_is_selected = torch.zeros(shape.numel(), dtype=torch.bool, device=device)
        for positions in with_next.split(_ROWS_AT_ONCE):
            following = states.flatten(0, 1)[positions + 1]
            # Most CPUs multiply 16-bit matrices several times slower.
            logits = self.dataset.logits(following.float() if device.type == "cpu" else following)
            probs[positions] = logits[:, selected].float().softmax(-1).to(dtype)
            best_is_selected[positions] = torch.isin(logits.argmax(-1), selected)
        return batch | {
            "position_mask": (best_is_selected.view(shape) & batch["loss_mask"].bool())[..., None],
            "target_probs": probs.unflatten(0, shape),
        }

    def _checked_vocabulary(self, size: int) -> torch.Tensor:
        given = range(size) if self.selected_token_ids is None else self.selected_token_ids
        try:
            ids = torch.as_tensor(given, device="cpu")
            ids = ids.long() if ids.dtype == torch.int32 else ids.clone()
            return DraftVocabulary(ids, size).token_ids
        except (TypeError, ValueError, RuntimeError, UsageError):
            raise self.refusal(
                f"takes as selected_token_ids a list of distinct target ids, from 0 to {size - 1}, "
                "in the order of the draft's logits. A d2t holds offsets: add 0, 1, 2, ... to it."
            ) from None
