"""A draft's loss and acceptance on the held-out samples, and the best draft so far."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speccache import Loader, Reporter, UsageError
from speccache.plugin import Rank
from speccache_draft import folder
from speccache_draft.data import TrainingData
from speccache_draft.folder import ValidationResult
from speccache_draft.model import DraftModel, Objective, cast_states, seed_at
from speccache_draft.ranks import sum_over_ranks
from speccache_draft.replay import Replay, summarize
from speccache_draft.settings import TrainSettings
from speccache_draft.signals import DeferredSignals


class Validator:
    """Each sample is scored alone and with its own seed, so the ranks and the run do not matter."""

    def __init__(
        self,
        settings: TrainSettings,
        data: TrainingData,
        draft: DraftModel,
        objective: Objective,
        target_logits: Callable[[Tensor], Tensor],
        rank: Rank,
        reporter: Reporter,
    ) -> None:
        self._draft, self._objective, self._rank, self._reporter = draft, objective, rank, reporter
        some_weight = next(draft.parameters())
        self._device, self._dtype = some_weight.device, some_weight.dtype
        #: For each cache of which this rank has samples.
        self._parts: list[tuple[Replay, Loader, float]] = []
        for path, held_out, weight in zip(
            settings.cache, data.validation, data.weights, strict=True
        ):
            replay = Replay(draft, held_out, fields=draft.fields, target_logits=target_logits)
            estimate = "" if replay.is_exact else " Their acceptance is an estimate."
            reporter.note(f"Validating on {len(held_out):,} samples of {path}.{estimate}")
            # The Loader's own sharding would repeat samples, to give each rank as many.
            if len(own := replay.dataset.subset(slice(rank.number, None, rank.world_size))):
                loader = Loader(
                    own,
                    batch_size=1,
                    shuffle=False,
                    max_length=settings.max_length,
                    device=self._device,
                    rank=0,
                    world_size=1,
                )
                self._parts.append((replay, loader, weight))

    @torch.no_grad()
    def run(self, signals: DeferredSignals) -> ValidationResult | None:
        """Return None if a signal came, since the job may have only seconds left to save."""
        draft, rank = self._draft.eval(), self._rank
        sums = np.zeros(3 + draft.draft_tokens)
        for replay, loader, weight in self._parts:
            for number, read in enumerate(loader):
                if signals.received:
                    break
                batch = cast_states(read, self._dtype)
                seed_at(number * rank.world_size + rank.number)
                loss = draft.loss(batch, self._objective)
                counts = replay.count({name: values[0] for name, values in batch.items()})
                sums += weight * np.array([loss.total.item(), loss.weight.item(), *counts])
                self._reporter.progress("Validating", number + 1, len(loader), "samples")
        draft.train()
        if signals.on_any_rank():
            return None
        sums = sum_over_ranks(torch.tensor(sums, device=self._device)).cpu().numpy()
        total, loss_weight = sums[:2].tolist()
        if not loss_weight:
            raise UsageError(
                "No validation sample has a supervised token to predict. Raise --max-length or "
                "--validation-share, and give a new --out."
            )
        return ValidationResult(loss=total / loss_weight, **summarize(sums[2:]))


class BestDraft:
    """Its own record says how good it is, since it can be newer than the run's checkpoint."""

    def __init__(self, out: str) -> None:
        self._path = Path(out, folder.BEST)
        try:
            self._record = folder.read_record(str(self._path))
        except UsageError:
            raise UsageError(
                f"{self._path / folder.RECORD} is damaged. Move {self._path} away, and the next "
                "validation starts it anew."
            ) from None

    def offer(self, record: folder.TrainingRecord, draft: DraftModel) -> None:
        assert record.validation is not None
        best = self._record.validation if self._record else None
        if best is None or record.validation.beats(best):
            folder.save(self._path, record, draft, state=None)
            self._record = record

    def describe(self) -> dict[str, Any] | None:
        if self._record is None or self._record.validation is None:
            return None
        return {"path": str(self._path), "step": self._record.step, **dict(self._record.validation)}
