"""Turns logits into top-k rows of token ids and log-probabilities."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, Self

import torch

from speccache.capturing.settings import CaptureSettings

#: The most logits that are worked on at once.
CHUNK_LOGITS = 1 << 23


class Rows(NamedTuple):
    """Token ids and float32 log-probabilities, [rows, K], best first. An empty slot is -inf."""

    ids: torch.Tensor
    logprobs: torch.Tensor


@dataclass(frozen=True)
class Policy:
    """The sampling distribution: temperature, then top-k, then top-p, each renormalised."""

    top_k: int | None
    _: KW_ONLY
    temperature: float = 1.0
    top_p: float = 1.0

    @classmethod
    def from_settings(cls, settings: CaptureSettings) -> Self:
        temperature = 1.0 if settings.temperature is None else settings.temperature
        return cls(settings.top_k, temperature=temperature, top_p=settings.top_p or 1.0)

    def rows(self, logits: torch.Tensor) -> Rows:
        ids, best = best_first(logits, self.top_k or logits.shape[-1])
        # A NaN sorts first, and so makes its whole row NaN.
        shifted = best - best[:, :1]
        if self.temperature == 0:
            shifted[:, 1:] = -torch.inf
        else:
            shifted /= self.temperature
        if self.top_p < 1:
            # A slot stays while those before it fall short of top_p. A CPU sums in float64
            # anyway. A GPU would not, and sums a long row in no fixed order.
            mass = shifted.softmax(-1).cumsum(-1, dtype=torch.float64).float()
            shifted[:, 1:].masked_fill_(mass[:, :-1] >= self.top_p, -torch.inf)
        return Rows(ids, shifted.log_softmax(-1))


def raw_rows(logits: torch.Tensor, top_k: int) -> Rows:
    """Return the top k of the log-softmax over all of `logits`, without renormalising."""
    ids, _ = best_first(logits, top_k)
    return Rows(ids, logits.log_softmax(-1, dtype=torch.float32).gather(-1, ids))


def best_first(logits: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the ids and float32 values of each row's best. A tie goes to the lower id.

    torch.topk is not deterministic on ties, which bf16 logits are full of. So the slots that tie
    with the last are filled anew. No shape depends on the values, which would wait for the device.
    """
    if count >= logits.shape[-1]:
        ids = logits.argsort(descending=True, stable=True)
    else:
        values, ids = logits.topk(count)
        last = values[:, -1:]
        is_tied = values == last
        tied_so_far = (logits == last).cumsum(-1, dtype=torch.int32)
        lowest = torch.searchsorted(tied_so_far, is_tied.cumsum(-1, dtype=torch.int32))
        ids = torch.where(is_tied, lowest, ids).sort().values
        ids = ids.gather(-1, logits.gather(-1, ids).argsort(descending=True, stable=True))
    return ids, logits.gather(-1, ids).float()
