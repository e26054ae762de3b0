"""The training examples' model: one matrix from a token's layers to the target's prediction."""

import torch
from torch.nn import functional

import speccache


class TinyDraft(torch.nn.Module):
    def __init__(self, dataset: speccache.Dataset) -> None:
        super().__init__()
        _, layers, width = dataset.read(0, 0, 1)["aux_hidden"].shape
        self.project = torch.nn.Linear(layers * width, width)
        self.logits = dataset.logits

    def forward(self, **batch: torch.Tensor) -> dict[str, torch.Tensor]:
        # Row t predicts token t+1, so it counts where token t+1 is supervised.
        counts = batch["loss_mask"][:, 1:]
        if "position_ids" in batch:  # In a packed row, token t+1 may start another sample.
            counts = counts & (batch["position_ids"][:, 1:] > 0)
        layers = batch["aux_hidden"][:, :-1][counts].float()
        guess = self.project(functional.rms_norm(layers, layers.shape[-1:]).flatten(1))
        teacher = self.logits(batch["last_hidden"][:, :-1][counts].float()).softmax(-1)
        total = functional.cross_entropy(self.logits(guess), teacher, reduction="sum")
        return {"loss": total / counts.sum().clamp(min=1), "rows": counts.sum()}
