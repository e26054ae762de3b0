"""Measures the gaps between an excerpt of the cache and the teacher's values for it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from speccache.checks.gaps import SHIFTS, Distributions, Excerpt, TopKComparison, row_errors
from speccache.checks.meaning import final_states
from speccache.checks.samples import Rows, Samples, spread
from speccache.format.fields import TOPK_FIELDS
from speccache.reading.head_arrays import Array, HeadArrays, widen

# What is compared, beside the columns of states.
LOGPROBS, TOPK, ROUTES = "log-probabilities", "top-k", "routed_experts"
HEAD, EMBEDDING = "head", "embedding"
RUN_ROWS = 32
_HEAD_ROWS = 16
#: One run of rows may be so many times further off than the whole sample.
_RUN_SLACK = 4
#: Past this error, a codec's noise can hide the difference between two layers or two tokens.
_COARSE_ERROR = 0.025
#: That noise is even along a sample, unlike rounding.
_COARSE_RUN_SLACK = 1.5

Gaps = dict[str, float]


def largest(gaps: Sequence[Gaps]) -> Gaps:
    return {name: max(other.get(name, 0) for other in gaps) for found in gaps for name in found}


def is_coarse(samples: Samples, name: str) -> bool:
    return samples.codec_error(name) > _COARSE_ERROR


def rival_layers(samples: Samples, name: str) -> tuple[int, ...]:
    """Return the layers that the codec's noise could make a column pass for."""
    layer = samples.columns[name].layer
    return (layer - 1, layer + 1) if layer is not None and is_coarse(samples, name) else ()


def state_gap(stored: Array, truth: Array, *, run_slack: float = _RUN_SLACK) -> float:
    """Use medians, since rounding can send a token to another expert and change its row a lot."""
    if not len(stored):
        return np.nan
    errors = row_errors(stored, truth)
    runs = np.array_split(errors, max(1, len(errors) // RUN_ROWS))
    return float(max(np.median(errors), max(map(np.median, runs)) / run_slack))


class Pairing:
    def __init__(
        self, samples: Samples, excerpt: Excerpt, truth: Rows, head: HeadArrays | None
    ) -> None:
        self.samples = samples
        self.excerpt = excerpt
        self.truth = truth
        #: The teacher's head.
        self.head = head

    def gaps(self) -> Gaps:
        """Return the gap of all that both sides have. A layer that the teacher lacks is Inf."""
        gaps = {name: self.gap(name) for name in self._names()}
        return {name: gap for name, gap in gaps.items() if not np.isnan(gap)}

    def gap(self, name: str, shift: int = 0) -> float:
        """With a shift, the cache's row t is compared with the teacher's row t + shift."""
        rows = self.excerpt.rows
        if name == TOPK:
            return self.topk(shift).gap(self.samples.topk_attributes)
        if name == LOGPROBS:
            assert self.head is not None
            return self.distributions.gap(self._through(self.head, final_states(self.head, rows)))
        if name not in self.truth:
            return np.inf
        present, indices = self.excerpt.shifted(np.arange(len(self.excerpt.positions)), shift)
        stored, truth = rows[name][indices], self.truth[name][present]
        if name != ROUTES:
            fine = self.samples.fine_rows(rows, name)[indices]
            return self._state_gap(name, stored[fine], truth[fine])
        foreign = (stored[..., None] != truth[..., None, :]).all(-1)[stored >= 0]
        return float(foreign.mean()) if len(foreign) else np.nan

    def rival_ratio(self, name: str) -> float:
        """Return a column's gap to the nearest neighbouring layer or token, over its own gap.

        A codec's noise adds equally to both gaps, so it does not hide which is smaller.
        """
        stored = self.excerpt.rows[name]
        # A few rows can be nearer by chance.
        if self.samples.fine_rows(self.excerpt.rows, name).sum() < RUN_ROWS // 2:
            return 1
        layers = (self.truth.get(f"aux_hidden.{n}") for n in rival_layers(self.samples, name))
        gaps = [self._state_gap(name, stored, rows) for rows in layers if rows is not None]
        return min(gaps + [self.gap(name, shift) for shift in SHIFTS]) / (self.gap(name) or 1e-30)

    def _state_gap(self, name: str, stored: Array, truth: Array) -> float:
        slack = _COARSE_RUN_SLACK if is_coarse(self.samples, name) else _RUN_SLACK
        return state_gap(stored, truth, run_slack=slack)

    def noise(self, rows: Rows) -> Gaps:
        """Return the gaps that a cache of the teacher's own second run would have."""
        excerpt = replace(self.excerpt, rows=self.excerpt.rows | rows)
        twin = Pairing(self.samples, excerpt, self.truth, self.head)
        noise = {name: twin.gap(name) for name in rows}
        if self.head is not None:
            theirs = self._through(self.head, rows["last_hidden"])
            noise[LOGPROBS] = self.distributions.gap(theirs)
            if "topk_ids" in excerpt.rows:
                ids = np.argsort(-theirs.logprobs)[:, : excerpt.rows["topk_ids"].shape[1]]
                best = np.take_along_axis(theirs.logprobs, ids, 1)
                exact = replace(self.distributions, rounding=0 * theirs.rounding)
                noise[TOPK] = TopKComparison(ids, best, exact).gap({"kind": "raw"})
        return noise

    def head_gaps(self, cached: HeadArrays) -> Gaps:
        assert self.head is not None
        tokens = self.excerpt.rows["input_ids"].clip(max=len(cached.embedding) - 1)
        embeddings = (widen(head.embedding[tokens]) for head in (cached, self.head))
        return {
            HEAD: self.distributions.gap(self._through(cached, self.truth["last_hidden"])),
            EMBEDDING: state_gap(*embeddings),
        }

    def topk(self, shift: int = 0) -> TopKComparison:
        present, indices = self.excerpt.shifted(self._head_rows, shift)
        ids, logprobs = (self.excerpt.rows[name][indices] for name in TOPK_FIELDS)
        return TopKComparison(ids, logprobs, self.distributions[present])

    @cached_property
    def distributions(self) -> Distributions:
        assert self.head is not None
        return self._through(self.head, self.truth["last_hidden"])

    def _through(self, head: HeadArrays, states: Array) -> Distributions:
        samples = self.samples
        return Distributions.of(head, states[self._head_rows], samples.vocabulary, samples.dtype)

    @cached_property
    def _head_rows(self) -> Array:
        """The few rows that go through the whole head: those that a draft learns from, if any."""
        rows = self.excerpt.rows
        topk = rows.get("topk_logprobs")
        wanted = rows["loss_mask"] if topk is None else np.isfinite(topk[:, 0])
        wanted = wanted & self.samples.fine_rows(rows)
        indices = np.flatnonzero(wanted) if wanted.any() else np.arange(len(wanted))
        return indices[spread(len(indices), _HEAD_ROWS)]

    def _names(self) -> Iterator[str]:
        rows = self.excerpt.rows
        yield from self.samples.states
        if self.head is not None:
            derived = "last_hidden_prenorm" in rows and self.head.info.norm
            is_fine = self.samples.fine_rows(rows)[self._head_rows].all()
            if ("last_hidden" in rows or derived) and is_fine:
                yield LOGPROBS
            if "topk_ids" in rows:
                yield TOPK
        if ROUTES in self.truth:
            yield ROUTES
