"""Measures how far stored rows are from the true ones. Gaps of log-probabilities are in nats."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from speccache.checks.samples import Rows
from speccache.reading.head_arrays import Array, HeadArrays, log_softmax

#: The largest relative error of one rounding.
ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24}
#: The gap of log-probabilities that is allowed for each unit of a lossy state's relative error.
NATS_PER_ERROR = 6
#: The gap allowed for top-k rows that another tool has compressed, with no record of the error.
LOSSY_TOPK_NATS = 0.25
#: A sample's row error may be so many times its codec's mean.
CODEC_SLACK = 1.5
SHIFTS = (1, -1, 2, -2)
#: A hypothesis, such as a shift, explains a gap if it leaves less than this share of it.
EXPLAINED = 1 / 3


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Some of a sample's rows."""

    number: int
    positions: Array
    rows: Rows

    def shifted(self, indices: Array, shift: int) -> tuple[Array, Array]:
        """Return which of these rows have one `shift` tokens earlier, and where those lie."""
        wanted = self.positions[indices] - shift
        found = np.searchsorted(self.positions, wanted).clip(max=len(self.positions) - 1)
        present = self.positions[found] == wanted
        return present, found[present]


@dataclass(frozen=True, eq=False)
class Distributions:
    """Log-probabilities over the whole vocabulary."""

    logprobs: Array
    #: For each row, the gap that rounding its logits to the forward's dtype may leave.
    rounding: Array

    @classmethod
    def of(cls, head: HeadArrays, states: Array, vocabulary: int | None, dtype: str) -> Self:
        count = head.info.num_logits
        logits = head.logits(states, np.arange(min(count, vocabulary or count)))
        return cls(log_softmax(logits), ROUNDOFF[dtype] * np.abs(logits.max(-1)))

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.logprobs[rows], self.rounding[rows])

    def gap(self, other: "Distributions") -> float:
        if other.logprobs.shape != self.logprobs.shape:
            return np.inf
        gaps = (np.exp(self.logprobs) * np.abs(self.logprobs - other.logprobs)).sum(-1)
        return upper_quartile(gaps)


class TopKComparison:
    """Compares stored top-k rows with the full distributions that they should come from."""

    def __init__(self, ids: Array, logprobs: Array, truth: Distributions) -> None:
        stored = np.isfinite(logprobs[:, 0])
        ids, truth = ids[stored], truth[stored]
        self._filled = np.isfinite(logprobs[stored])
        self._stored = logprobs[stored]
        self._rounding = truth.rounding
        count = truth.logprobs.shape[1]
        self._true = np.take_along_axis(truth.logprobs, ids.clip(0, count - 1), 1)
        width = min(ids.shape[1], count)
        best = np.sort(np.partition(truth.logprobs, -width)[:, -width:])[:, ::-1]
        #: How much better than each stored token the one that belongs in its slot is.
        self._missed = np.abs(np.pad(best, ((0, 0), (0, ids.shape[1] - width))) - self._true)

    def gap(self, attributes: Mapping[str, Any]) -> float:
        """Return NaN if no row is stored. A policy that states no temperature may have any."""
        if attributes.get("kind") == "raw":
            return self._gap(None)
        temperature = attributes.get("temperature")
        known = isinstance(temperature, int | float)
        return self._gap((temperature or 1) if known else self._fit_temperature())

    def explain_gap(self, attributes: Mapping[str, Any]) -> str | None:
        """Say what the rows are instead, if another temperature or sum explains them."""
        temperature = self._fit_temperature()
        if not self._gap(temperature) < EXPLAINED * self.gap(attributes):
            return None
        if attributes.get("kind") == "raw" and (np.exp(self._stored).sum(-1) > 0.99).all():
            return f"the top-k rows are a policy at temperature {temperature:.1f}, not raw"
        stated = attributes.get("temperature", 1.0)
        if round(temperature, 1) == stated:
            return None
        return f"the top-k rows are at temperature {temperature:.1f}, not {stated}"

    def _gap(self, temperature: float | None) -> float:
        # A policy's temperature is undone, since a low one would magnify any rounding.
        stored = log_softmax(self._stored * (temperature or 1))
        weights, true = np.exp(stored), self._true
        if temperature is None:
            stored = self._stored
        else:
            true = log_softmax(np.where(self._filled, true, -np.inf))
        gaps = np.abs(np.where(self._filled, stored, 0) - np.where(self._filled, true, 0))
        total = (weights * (gaps + self._missed)).sum(-1)
        return upper_quartile(np.maximum(total - self._rounding, 0))

    def _fit_temperature(self) -> float:
        """The median, over all slots, of how much further from the best the true value lies."""
        stored = self._stored[:, :1] - self._stored
        apart = self._filled & (stored > 0)
        ratios = (self._true[:, :1] - self._true)[apart] / stored[apart]
        return max(float(np.median(ratios)), 1e-3) if len(ratios) else 1.0


def row_errors(stored: Array, truth: Array) -> Array:
    errors: Array = np.linalg.norm(stored - truth, axis=-1) / np.maximum(
        np.linalg.norm(truth, axis=-1), 1e-30
    )
    return np.nan_to_num(errors, nan=np.inf)


def upper_quartile(gaps: Array) -> float:
    """Not the median: a model is sure of most tokens, where any error leaves a small gap."""
    return float(np.quantile(gaps, 0.75, method="lower")) if len(gaps) else np.nan


def shift_cause(what: str, shift: int) -> str:
    size = "one" if abs(shift) == 1 else "two"
    return f"rows are shifted by {size} in {what}: row t holds what belongs in row t{shift:+d}"
