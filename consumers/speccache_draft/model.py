"""The interface that the training loop and speculative decoding need of a draft."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from speccache import Dataset
from speccache_draft.settings import TrainSettings
from speccache_objectives import DenseLoss, Score, SparseTVD

Batch = Mapping[str, Tensor]
Objective = DenseLoss | SparseTVD
Layer = int | Literal["final"]
#: Gets a row of logits and the target's id for each of its columns. Draws a token, of shape [1].
Draw = Callable[[Tensor, Tensor], Tensor]


class Loss(NamedTuple):
    """A sum and its weight, so that batches and ranks add up to one exact mean."""

    total: Tensor
    weight: Tensor
    #: In the shape [B, anchors, drafted positions].
    score: Score


class DraftModel(nn.Module, ABC):
    #: The fields that it reads from a cache.
    fields: ClassVar[tuple[str, ...]]
    target_layers: tuple[Layer, ...] = ()
    #: How many tokens it drafts for a step by default.
    draft_tokens: int

    @classmethod
    @abstractmethod
    def create(cls, settings: TrainSettings, dataset: Dataset) -> Self:
        """Return an untrained draft that fits the cache."""

    @classmethod
    @abstractmethod
    def load(cls, folder: str, embedding: Tensor) -> Self:
        """Read what `save` wrote. `embedding` is the target's."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def objective(self, settings: TrainSettings, dataset: Dataset) -> Objective: ...

    @abstractmethod
    def loss(self, batch: Batch, objective: Objective) -> Loss:
        """Score a right-padded batch, as the Loader gave it."""

    @abstractmethod
    def reset(self) -> None:
        """Forget the KV cache, before a new prompt."""

    @abstractmethod
    def propose(self, tokens: Tensor, aux: Tensor, draw: Draw) -> Iterator[Tensor]:
        """Yield the tokens that might follow `tokens`, each from one call of `draw`.

        The target has read all of `tokens` but the last. `aux`, [rows, layers, H], holds its
        states at those that it has read since the last call.
        """

    def move_to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Unlike `to`, leave the buffers' dtype: RoPE's frequencies need their precision."""
        for weight in self.parameters():
            weight.data = weight.data.to(device, dtype)
        return self.to(device)
