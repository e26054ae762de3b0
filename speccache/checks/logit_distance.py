"""Measures how far apart two caches' next-token distributions are."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.checks.samples import Samples
from speccache.reading.cache import Cache
from speccache.reading.head_arrays import log_softmax

_ROWS_AT_ONCE = 128
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class PredictionDifference:
    """The total variation distance (TVD) is the probability that one has and the other lacks."""

    rows: int
    mean_tvd: float
    max_tvd: float
    top1_agreement: float

    def __str__(self) -> str:
        return (
            f"next-token distributions: TVD {self.mean_tvd:.4f} on average and {self.max_tvd:.4f} "
            f"at most, top-1 agreement {self.top1_agreement:.2%}, over {self.rows:,} rows"
        )


class Predictions:
    """Gathers final states from evenly spread rows, since the head costs far more than a read."""

    def __init__(self, caches: tuple[Cache, Cache], most_rows: int) -> None:
        self._owner = next((cache for cache in caches if cache.manifest.head), None)
        head = self._owner and self._owner.manifest.head
        names = ["last_hidden", "last_hidden_prenorm"] if head and head.norm else ["last_hidden"]
        usable = (name for name in names if head and all(name in c.columns for c in caches))
        #: The column that `add` takes, if these caches can give logits at all.
        self.column = next(usable, None) if most_rows else None
        tokens = min(cache.manifest.totals.tokens for cache in caches)
        stride = max(1, -(-tokens // max(most_rows, 1)))
        # One row in each stride, at an offset that varies. Over samples of one length, a fixed
        # offset could select only their first tokens.
        strides = np.arange(-(-tokens // stride))
        self._rows = strides * stride + (strides * _GOLDEN_RATIO % 1 * stride).astype(np.int64)
        self._tokens = self._equal_rows = 0
        self._states: list[NDArray[Any]] = []

    def take(self, tokens: int) -> NDArray[np.int64]:
        """Return which rows of the next sample are compared."""
        low, high = self._rows.searchsorted([self._tokens, self._tokens + tokens])
        rows = self._rows[low:high] - self._tokens
        self._tokens += tokens
        return rows

    def add_equal(self, tokens: int) -> None:
        self._equal_rows += len(self.take(tokens))

    def add(self, first: NDArray[np.float32], second: NDArray[np.float32]) -> None:
        same = (first == second).all(1)
        self._equal_rows += int(same.sum())
        if not same.all():
            self._states.append(np.stack([first[~same], second[~same]]))

    def measure(self) -> PredictionDifference | None:
        if not self._states or self._owner is None:
            return None
        owner, states = self._owner, np.concatenate(self._states, 1)
        distances, agreed = [], self._equal_rows
        with owner.explaining(), Samples(owner).head() as head:
            assert head is not None
            if self.column == "last_hidden_prenorm":
                states = head.normalize(states)
            tokens = np.arange(head.info.num_logits)
            for start in range(0, states.shape[1], _ROWS_AT_ONCE):
                pairs = np.concatenate(states[:, start : start + _ROWS_AT_ONCE])
                first, second = np.split(np.exp(log_softmax(head.logits(pairs, tokens))), 2)
                distances.append(np.abs(first - second).sum(-1, dtype=np.float64) / 2)
                agreed += int((first.argmax(-1) == second.argmax(-1)).sum())
        tvd = np.concatenate(distances)
        rows = len(tvd) + self._equal_rows
        return PredictionDifference(rows, float(tvd.sum()) / rows, float(tvd.max()), agreed / rows)
