"""Losses against the target's whole distribution, rebuilt from `last_hidden` and the head."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch

from speccache import Dataset, UsageError
from speccache_objectives.objective import CHUNK_TOKENS, Objective, RowComparison, tvd_from_overlap
from speccache_objectives.support import require_whole_distribution
from speccache_objectives.vocabulary import DraftVocabulary

Kind = Literal["soft_ce", "kl", "tvd"]


class DenseLoss(Objective):
    """Soft cross-entropy, KL(target || draft) or total variation distance, at temperature 1.

    Args:
        dataset: Where the batches come from. It supplies the target's head.
        kind: The loss.
        ce_weight: The share of the loss that is cross-entropy against the text's own tokens.
        vocabulary: The draft's, if it is not the target's. Soft cross-entropy and KL then
            renormalise the target over it. TVD does not: what the draft cannot emit counts.
        chunk_tokens: How many rows of logits exist at a time.
    """

    _FIELDS = ("last_hidden",)

    def __init__(
        self,
        dataset: Dataset,
        kind: Kind,
        *,
        ce_weight: float = 0.0,
        vocabulary: DraftVocabulary | None = None,
        chunk_tokens: int = CHUNK_TOKENS,
    ) -> None:
        if kind not in get_args(Kind):
            raise UsageError(f"kind must be one of {', '.join(get_args(Kind))}; got {kind!r}.")
        require_whole_distribution(dataset)
        super().__init__(dataset, ce_weight, vocabulary, chunk_tokens)
        self._target_logits = dataset.logits
        self._kind = kind

    def _prepare(self, target: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        columns = self._columns
        (last_hidden,) = target
        log_p = self._target_logits(last_hidden)[:, : columns.num_tokens].float()
        best_token = log_p.argmax(-1)
        log_p = log_p.log_softmax(-1)
        if columns.is_partial:
            log_p = log_p.index_select(-1, columns.token_ids(log_p.device))
        return log_p, best_token

    def _compare(self, logits: torch.Tensor, target: Sequence[torch.Tensor]) -> RowComparison:
        log_p, best_token = target
        log_q = logits.log_softmax(-1)
        divergence = None if self._kind == "tvd" else self._log_loss(log_p, log_q)
        tvd = tvd_from_overlap(torch.minimum(log_p.exp_(), logits.softmax(-1)))
        return RowComparison(tvd if divergence is None else divergence, tvd, log_q, best_token)

    def _log_loss(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        if self._columns.is_partial:
            log_p = log_p.log_softmax(-1)
        return -(log_p.exp() * (log_q - log_p if self._kind == "kl" else log_q)).sum(-1)
