"""The interface that the training loop and speculative decoding need of a draft."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from speccache import Dataset
from speccache_draft.data import TrainingData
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


class Drafted(NamedTuple):
    #: [anchors, `draft_tokens`, columns]. Slot j is for the token j + 1 positions after the anchor.
    logits: Tensor
    #: Whether `propose` would draft that slot at all.
    mask: Tensor | bool = True


class DraftModel(nn.Module, ABC):
    #: The fields that it reads from a cache.
    fields: ClassVar[tuple[str, ...]]
    target_layers: tuple[Layer, ...] = ()
    #: How many tokens it drafts for a step.
    draft_tokens: int

    @classmethod
    @abstractmethod
    def create(cls, settings: TrainSettings, data: TrainingData) -> Self:
        """Return an untrained draft that fits the caches."""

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
    def token_ids(self) -> Tensor:
        """The target's id for each column of the logits."""

    @abstractmethod
    def teacher_force(
        self, tokens: Tensor, aux: Tensor, chunks: Sequence[Tensor]
    ) -> Iterator[Drafted]:
        """For each chunk of anchors, yield what `propose` would draw from if it drew `tokens`."""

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


def cast_states(batch: Batch, dtype: torch.dtype) -> Batch:
    return {k: v.to(dtype) if k.endswith("_hidden") else v for k, v in batch.items()}


def seed_at(*position: int) -> None:
    """Seed torch by a batch's position, so that no RNG state has to be saved."""
    torch.manual_seed(int(np.random.SeedSequence(position).generate_state(1)[0]))
