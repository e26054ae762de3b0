"""What an objective returns."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Score:
    """An objective's values, in the shape of the draft's positions and zero outside `mask`.

    Attributes:
        losses: The objective's own loss, mixed with the cross-entropy if that was asked for.
        tvd: The total variation distance between draft and target.
        cross_entropy: Against the text's own token. Zero if the draft's vocabulary lacks it.
        correct: Whether the draft's best token is the target's.
        mask: Whether a position predicts a supervised token of its own sample.
        count: How many do.
    """

    losses: torch.Tensor
    tvd: torch.Tensor
    cross_entropy: torch.Tensor
    correct: torch.Tensor
    mask: torch.Tensor
    count: int

    @property
    def loss(self) -> torch.Tensor:
        """The mean loss. Like the other means, it is zero if no position counts."""
        return self.losses.sum() / max(self.count, 1)

    @property
    def accuracy(self) -> torch.Tensor:
        """Top-1 agreement with the target."""
        return self.correct.sum() / max(self.count, 1)

    @property
    def acceptance(self) -> torch.Tensor:
        """The mean of 1 - TVD: the chance that rejection sampling accepts a drafted token."""
        return (self.mask.float() - self.tvd.detach()).sum() / max(self.count, 1)
