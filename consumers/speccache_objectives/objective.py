"""The base class of the losses, which turns a draft's output and a batch into a Score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from speccache import Dataset, UsageError
from speccache_objectives.alignment import Batch, align, check_batch
from speccache_objectives.arguments import require_whole
from speccache_objectives.chunking import map_chunks
from speccache_objectives.columns import DraftColumns
from speccache_objectives.vocabulary import DraftVocabulary

CHUNK_TOKENS = 256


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


class RowComparison(NamedTuple):
    """A chunk of draft rows compared with the target's."""

    divergence: torch.Tensor
    tvd: torch.Tensor
    #: The draft's, over all of its columns.
    logprobs: torch.Tensor
    best_token: torch.Tensor


def tvd_from_overlap(overlap: torch.Tensor) -> torch.Tensor:
    """Two distributions are as far apart as the mass that they do not share, wherever it lies."""
    return (1 - overlap.sum(-1)).clamp(min=0)


class Objective(ABC):
    """Aligns the draft's positions with the batch, and chunks them. A subclass compares rows."""

    #: What `_prepare` gets of the batch, in order.
    _FIELDS: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        dataset: Dataset,
        ce_weight: float,
        vocabulary: DraftVocabulary | None,
        chunk_tokens: int,
    ) -> None:
        if not 0 <= ce_weight <= 1:
            raise UsageError(f"ce_weight must be from 0 to 1; got {ce_weight}.")
        require_whole("chunk_tokens", chunk_tokens, 1)
        self._columns = DraftColumns(dataset.manifest, vocabulary)
        self._ce_weight = ce_weight
        self._chunk_tokens = chunk_tokens

    def __call__(
        self,
        draft: torch.Tensor | Sequence[torch.Tensor],
        batch: Batch,
        *,
        head: Callable[..., torch.Tensor] | None = None,
        ahead: int = 1,
        anchors: torch.Tensor | None = None,
    ) -> Score:
        """Score a draft's output against a batch. Shift neither.

        Args:
            draft: Logits, `[B, S, V]`, or with `head` its input or inputs. In `[B, S, block, V]`,
                each slot of the block predicts one token further than the slot before it.
            batch: From `speccache.collate` or `speccache.pack`.
            head: Turns rows of `draft` into logits. It runs on chunks, and again in backward.
            ahead: The draft's output at token t predicts token `t + ahead`.
            anchors: `[B, A]`. The t of each output, if not one for every token; -1 for none.
        """
        inputs = (draft,) if isinstance(draft, torch.Tensor) else tuple(draft)
        shape = _shape_of_positions(inputs, has_head=head is not None)
        check_batch(batch, self._FIELDS)
        alignment = align(
            batch, shape, ahead=ahead, anchors=anchors, unusable_rows=self._unusable_rows(batch)
        )
        device = inputs[0].device
        positions = alignment.positions.to(device)

        def take(name: str, rows: torch.Tensor) -> torch.Tensor:
            return batch[name].detach().flatten(0, 1)[rows].to(device)

        def score_chunk(
            rows: torch.Tensor, labels: torch.Tensor, *rest: torch.Tensor
        ) -> tuple[torch.Tensor, ...]:
            own, target = rest[: len(inputs)], rest[len(inputs) :]
            logits = own[0] if head is None else head(*own)
            with torch.autocast(device.type, enabled=False):
                return self._score_rows(logits, labels, self._prepare_once(rows, target))

        values = map_chunks(
            score_chunk,
            alignment.rows.cpu(),
            take("input_ids", alignment.rows + 1).long(),
            *(tensor.flatten(0, len(shape) - 1).index_select(0, positions) for tensor in inputs),
            *(take(name, alignment.rows) for name in self._FIELDS),
            chunk_tokens=self._chunk_tokens,
            dim=0,
        )
        losses, tvd, cross_entropy, correct = (
            part.new_zeros(shape.numel()).index_copy(0, positions, part).view(shape)
            for part in values
        )
        if self._ce_weight:
            losses = (1 - self._ce_weight) * losses + self._ce_weight * cross_entropy
        return Score(losses, tvd, cross_entropy, correct, alignment.mask.to(device), len(positions))

    def _prepare_once(
        self, rows: torch.Tensor, target: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """Blocks overlap, so several of a draft's positions may need one row of the target."""
        _, spread, counts = rows.unique_consecutive(return_inverse=True, return_counts=True)
        if len(counts) == len(rows):
            return self._prepare(target)
        firsts = counts.cumsum(0) - counts
        return [part[spread] for part in self._prepare([field[firsts] for field in target])]

    def _prepare(self, target: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Turn rows of `_FIELDS` into what `_compare` takes."""
        return target

    def _score_rows(
        self, logits: torch.Tensor, labels: torch.Tensor, target: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        if logits.shape[:-1] != labels.shape:
            raise UsageError(
                f"`head` must return one row of logits for each of the {len(labels)} rows that "
                f"it is given, but returned the shape {tuple(logits.shape)}."
            )
        logits = self._columns.cut(logits)
        comparison = self._compare(logits, target)
        indices, present = self._columns.find(labels)
        cross_entropy = -comparison.logprobs.gather(-1, indices[:, None])[:, 0].where(present, 0)
        drafted = self._columns.token_ids(logits.device)[logits.argmax(-1)]
        correct = drafted == comparison.best_token
        return comparison.divergence, comparison.tvd, cross_entropy, correct

    def _unusable_rows(self, batch: Batch) -> dict[str, torch.Tensor]:
        labels, size = batch["input_ids"].roll(-1, 1), self._columns.num_tokens
        refusal = (
            f"This batch supervises a token that is not among the {size} that the target can "
            "emit. Pass a batch from this objective's Dataset, with input_ids as they were read."
        )
        return {refusal: (labels < 0) | (labels >= size)}

    @abstractmethod
    def _compare(self, logits: torch.Tensor, target: Sequence[torch.Tensor]) -> RowComparison:
        """Compare float32 logits with the target's prepared rows that predict the same tokens."""


def _shape_of_positions(inputs: Sequence[torch.Tensor], *, has_head: bool) -> torch.Size:
    if not inputs or (len(inputs) > 1 and not has_head):
        raise UsageError("Pass the draft's logits as one tensor, or pass `head=` with its inputs.")
    shape = inputs[0].shape[:-1]
    if any(tensor.shape[: len(shape)] != shape for tensor in inputs):
        raise UsageError(
            f"Every input of the head needs the first one's positions, {tuple(shape)}, as its "
            f"leading axes; got the shapes {[tuple(tensor.shape) for tensor in inputs]}."
        )
    return shape
