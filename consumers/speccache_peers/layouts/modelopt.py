"""The batches of ModelOpt's offline training: from hidden states, and from a sparse policy."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from speccache import Dataset
from speccache_peers.layouts.layers import require_ascending
from speccache_peers.layouts.rows import (
    FixedLength,
    Tensors,
    last_tokens,
    real_tokens,
    shift_left,
    shift_right,
)

_NO_LABEL = -100
_NESTED = ("base_model_hidden_states", "aux_hidden_states")


@dataclass(eq=False, kw_only=True)
class ModelOptLayout(FixedLength):
    #: A sample that is cut keeps the label of its last token.
    lookahead: ClassVar[int] = 1

    answer_only_loss: bool = True
    aux_hidden_states_optional: bool = False

    def __post_init__(self) -> None:
        held = self.dataset.fields
        self._prenorm = "last_hidden" not in held and "last_hidden_prenorm" in held
        self._last = "last_hidden_prenorm" if self._prenorm else "last_hidden"
        without_aux = self.aux_hidden_states_optional and "aux_hidden" not in held
        self.require(*([] if without_aux else ["aux_hidden"]), self._last)
        require_ascending(self)
        self._warn_of_unsupervised(self.dataset)

    def select(self, dataset: Dataset) -> Dataset:
        if dataset is not self.dataset:
            self._warn_of_unsupervised(dataset)
        return super().select(dataset)

    def _warn_of_unsupervised(self, dataset: Dataset) -> None:
        if not self.answer_only_loss and dataset.manifest.coarse_unsupervised:
            warnings.warn(
                f"The layout {self.name} supervises every token, but the codec of "
                f"{dataset!r} left the final states of unsupervised tokens too coarse for a "
                "loss. Set answer_only_loss, or use a cache whose codec has no unsupervised=.",
                stacklevel=2,
            )

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        real, last = real_tokens(rows, lengths), rows[self._last]
        labels = shift_left(rows["input_ids"])
        labels[last_tokens(lengths)] = _NO_LABEL
        batch = {
            "input_ids": rows["input_ids"],
            "attention_mask": real.long(),
            "loss_mask": (rows["loss_mask"] if self.answer_only_loss else real).long(),
            "labels": labels,
            "base_model_hidden_states": last,
            "aux_hidden_states": rows.get("aux_hidden", last[..., :0]).flatten(2),
        }
        return {name: values[:, : self.max_length].contiguous() for name, values in batch.items()}

    def finish(self, batch: Tensors) -> dict[str, Any]:
        outputs = {name: batch.pop(name) for name in _NESTED}
        return {**batch, "base_model_outputs": {**outputs, "base_hidden_prenorm": self._prenorm}}


@dataclass(eq=False, kw_only=True)
class ModelOptSparseLayout(FixedLength):
    """Row t is the distribution that token t was drawn from."""

    def __post_init__(self) -> None:
        self.require("topk_ids", "topk_logprobs")
        topk = self.dataset.manifest.field("topk_logprobs")
        if (kind := topk and topk.attributes.get("kind")) != "policy":
            raise self.refusal(
                f"needs a top-k policy that sums to 1, and this cache's top-k is "
                f"{kind or 'of no stated kind'}. Capture again with --topk-kind policy."
            )

    def arrange(self, rows: Tensors, lengths: list[int]) -> Tensors:
        mask = rows["loss_mask"]
        # No row comes before a sample's first token.
        mask[:, 0] = False
        probs = shift_right(rows["topk_logprobs"].exp().half().float())
        return {
            "input_ids": rows["input_ids"],
            "attention_mask": real_tokens(rows, lengths).long(),
            "loss_mask": mask.float(),
            "teacher_topk_tok": torch.where(mask[..., None], shift_right(rows["topk_ids"]), 0),
            "teacher_topk_prob": torch.where(mask[..., None], probs, 0),
        }
