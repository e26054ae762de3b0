"""Total variation distance to a cached top-k policy."""

from collections.abc import Sequence

import torch

from speccache import Dataset
from speccache_objectives.alignment import Batch
from speccache_objectives.objective import CHUNK_TOKENS, Objective, RowComparison, tvd_from_overlap
from speccache_objectives.support import require_policy
from speccache_objectives.vocabulary import DraftVocabulary


class SparseTVD(Objective):
    """Exact total variation distance between the draft and the target's serving policy.

    The draft's logits are divided by the policy's temperature, as they are in serving.

    Args:
        dataset: Where the batches come from. It supplies the policy's settings.
        deployment: Put the draft through the policy's top-k and top-p as well.
        ce_weight: The share of the loss that is cross-entropy against the text's own tokens.
        vocabulary: The draft's, if it is not the target's.
        chunk_tokens: How many rows of logits are worked on at a time.
    """

    _FIELDS = ("topk_ids", "topk_logprobs")

    def __init__(
        self,
        dataset: Dataset,
        *,
        deployment: bool = False,
        ce_weight: float = 0.0,
        vocabulary: DraftVocabulary | None = None,
        chunk_tokens: int = CHUNK_TOKENS,
    ) -> None:
        self._temperature, self._top_k, self._top_p = require_policy(dataset)
        super().__init__(dataset, ce_weight, vocabulary, chunk_tokens)
        self._deployment = deployment

    def _unusable_rows(self, batch: Batch) -> dict[str, torch.Tensor]:
        ids, logprobs = batch["topk_ids"], batch["topk_logprobs"].float()
        filled, size = logprobs > -torch.inf, self._columns.num_tokens
        missing = (
            "This batch supervises a token whose top-k row was not stored. Leave loss_mask as "
            "it was read, or use a cache that stores all rows."
        )
        foreign = (
            f"A top-k row of this batch is not a policy: it must sum to 1 over the target's {size} "
            "tokens. Pass a batch from this objective's Dataset, with its top-k as it was read."
        )
        # Far more than float16 rounding, and less than a cut or a wrong kind usually loses.
        unnormalised = ~(logprobs.logsumexp(-1).abs() < 0.01)
        return super()._unusable_rows(batch) | {
            missing: ~filled.any(-1),
            foreign: unnormalised | (filled & ((ids < 0) | (ids >= size))).any(-1),
        }

    def _compare(self, logits: torch.Tensor, target: Sequence[torch.Tensor]) -> RowComparison:
        ids, stored = target
        filled = stored > -torch.inf
        indices, present = self._columns.find(ids.long().where(filled, 0))
        # The softmax undoes the rounding of the stored values' sum.
        p = stored.float().softmax(-1)
        if self._temperature != 1:
            logits = logits / self._temperature
        log_q = logits.log_softmax(-1)
        q = self._served(logits, indices) if self._deployment else log_q.gather(-1, indices).exp()
        tvd = tvd_from_overlap(torch.minimum(p, q).where(filled & present, 0))
        return RowComparison(tvd, tvd, log_q, ids[:, 0])

    def _served(self, logits: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Return the draft's probabilities at `indices`, after top-k and top-p."""
        token_ids = self._columns.token_ids(logits.device)
        best = _best_columns(logits.detach(), token_ids, min(self._top_k, len(token_ids)))
        kept = logits.gather(-1, best)
        if self._top_p < 1:
            reached = kept.detach().softmax(-1).cumsum(-1) >= self._top_p
            dropped = torch.cat([torch.zeros_like(reached[:, :1]), reached[:, :-1]], -1)
            kept = kept.masked_fill(dropped, -torch.inf)
        return torch.zeros_like(logits).scatter(-1, best, kept.softmax(-1)).gather(-1, indices)


def _best_columns(logits: torch.Tensor, token_ids: torch.Tensor, k: int) -> torch.Tensor:
    """Return the k best columns in order, with ties going to the lower token id.

    `topk` alone breaks ties in no defined order, and 16-bit logits tie often.
    """
    last = logits.topk(k).values[:, -1:]
    # Columns above the last value come first, then its ties by id, then the rest.
    priority = torch.where(logits == last, -token_ids.float(), (logits - last) * torch.inf)
    columns = priority.topk(k).indices
    columns = columns.gather(-1, token_ids[columns].argsort(-1))
    order = logits.gather(-1, columns).argsort(dim=-1, descending=True, stable=True)
    return columns.gather(-1, order)
