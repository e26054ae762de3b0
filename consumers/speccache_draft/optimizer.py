"""AdamW on float32 master weights, which may stay on the CPU while the draft runs on a GPU."""

from typing import Any

import torch
from torch import nn

from speccache import UsageError
from speccache_draft.ranks import sum_over_ranks
from speccache_draft.settings import TrainSettings

MAX_GRADIENT_NORM = 1.0
FINAL_RATE = 0.1


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Steps count from 1. The rate ignores where a run stops, so any run can be extended."""
    warmup = min(1, step / max(1, settings.warmup_steps))
    decay = min(1, step / settings.decay_steps) if settings.decay_steps else 0
    return (settings.learning_rate or 0) * warmup * (1 - (1 - FINAL_RATE) * decay)


class Optimizer:
    """Create it while the draft is still in float32."""

    def __init__(self, draft: nn.Module, master_device: torch.device) -> None:
        self._weights = [weight for weight in draft.parameters() if weight.requires_grad]
        self.masters = [weight.detach().to(master_device) for weight in self._weights]
        self._adamw = torch.optim.AdamW(self.masters, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def step(self, rate: float, loss_weight: float) -> None:
        """Follow the gradients of all ranks' summed losses, whose weights sum to `loss_weight`."""
        for weight, master in zip(self._weights, self.masters, strict=True):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            master.grad = sum_over_ranks(gradient.float()).div_(loss_weight or 1).to(master.device)
            weight.grad = None
        if not nn.utils.clip_grad_norm_(self.masters, MAX_GRADIENT_NORM).isfinite():
            raise UsageError(
                "The gradient is NaN or Inf. Any checkpoint is from before that. Run `speccache "
                "validate` on the cache, or train with a lower --learning-rate and a new --out."
            )
        self._adamw.param_groups[0]["lr"] = rate
        self._adamw.step()
        self._adamw.zero_grad()
        self._copy_to_draft()

    def state_dict(self) -> dict[str, Any]:
        return {"masters": self.masters, "adamw": self._adamw.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for master, saved in zip(self.masters, state["masters"], strict=True):
            master.copy_(saved)
        self._adamw.load_state_dict(state["adamw"])
        self._copy_to_draft()

    def _copy_to_draft(self) -> None:
        for weight, master in zip(self._weights, self.masters, strict=True):
            weight.data.copy_(master)
