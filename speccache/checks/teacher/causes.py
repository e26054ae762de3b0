"""Diagnoses why a cache differs from its teacher, by undoing each known mistake in turn."""

from collections.abc import Iterator, Sequence

import numpy as np

from speccache.checks.gaps import CODEC_SLACK, EXPLAINED, SHIFTS, row_errors, shift_cause
from speccache.checks.samples import Rows, Samples
from speccache.checks.teacher.pairing import (
    EMBEDDING,
    HEAD,
    LOGPROBS,
    ROUTES,
    RUN_ROWS,
    TOPK,
    Gaps,
    Pairing,
    is_coarse,
    largest,
    state_gap,
)
from speccache.checks.teacher.runs import TeacherRuns
from speccache.reading.head_arrays import Array
from speccache.reporting import Reporter

#: Every layer is kept for so many tokens, to tell which one a slot holds.
_LAYER_TOKENS = RUN_ROWS
#: How many samples are searched, nearby and of equal length, for one's lost states.
_SEARCHED = 64
#: States further off than this are not those of the same text.
_UNRELATED = 0.2
#: Under a coarse codec, a hypothesis must leave less than this share of a gap.
_NEARER = 0.95
_BEFORE_NORM = "the final state is from before the norm"


def describe_gap(name: str, gap: float) -> str:
    return f"{gap:.3f} nats" if name in (LOGPROBS, TOPK, HEAD) else f"{gap:.1%}"


class Causes:
    """`mismatches` has, for each pairing, the gaps that need a cause."""

    def __init__(
        self,
        samples: Samples,
        runs: TeacherRuns,
        pairings: Sequence[Pairing],
        mismatches: Sequence[Gaps],
        limits: Gaps,
        reporter: Reporter,
    ) -> None:
        self._samples = samples
        self._runs = runs
        self._limits = limits
        self._reporter = reporter
        self._remaining = {p: dict(found) for p, found in zip(pairings, mismatches, strict=True)}
        self._causes: dict[Pairing, list[str]] = {pairing: [] for pairing in pairings}
        self._some_agree = not all(mismatches)
        self._worst = largest(mismatches)

    def name(self, dtype: str) -> dict[int, list[str]]:
        """Return the causes by sample."""
        for pairing, mismatches in self._remaining.items():
            # These follow from a wrong final state.
            if mismatches.keys() & {"last_hidden", "last_hidden_prenorm"}:
                mismatches.pop(LOGPROBS, None)
            self._try_shifts(pairing)
            self._try_hypotheses(pairing)
            self._try_other_samples(pairing)
        self._try_layers(dtype)
        for pairing, mismatches in self._remaining.items():
            self._try_norm(pairing)
            if mismatches:
                self._causes[pairing] += self._describe_rest(mismatches)
        return {pairing.excerpt.number: causes for pairing, causes in self._causes.items()}

    def _explain(self, pairing: Pairing, names: Sequence[str], cause: str) -> None:
        for name in names:
            del self._remaining[pairing][name]
        if names:
            self._causes[pairing].append(cause)

    def _accounts_for(
        self, name: str, gap: float, left: float, most: float = np.inf, *, all_rows: bool = False
    ) -> bool:
        """Whether a hypothesis that leaves `left` of a gap explains it, counted up to `most`.

        `all_rows` says that the two were measured on unsupervised rows too.
        """
        more = CODEC_SLACK * self._samples.unsupervised_error(name) if all_rows else 0
        # No hypothesis removes the codec's own error.
        if (more or is_coarse(self._samples, name)) and left <= self._limits[name] + more:
            return left < _NEARER * gap
        return left < EXPLAINED * min(gap, most)

    def _try_shifts(self, pairing: Pairing) -> None:
        mismatches = self._remaining[pairing]
        left = {
            name: {shift: pairing.gap(name, shift) for shift in SHIFTS}
            for name in mismatches
            if name not in (LOGPROBS, HEAD, EMBEDDING)
        }
        for shift in SHIFTS:
            names = [
                name
                for name, gaps in left.items()
                if name in mismatches
                and not any(other < gaps[shift] for other in gaps.values())
                and self._accounts_for(name, mismatches[name], gaps[shift])
            ]
            self._explain(pairing, names, shift_cause(", ".join(names), shift))

    def _try_hypotheses(self, pairing: Pairing) -> None:
        final, head = pairing.truth["last_hidden"], pairing.head
        rows, name = pairing.excerpt.rows, "last_hidden_prenorm"
        if name in rows:
            self._try_values(pairing, name, rows[name], final, f"{name} is from after the norm")
        if (name := "last_hidden") in rows and head is not None and head.info.norm is not None:
            twice = head.normalize(final)
            self._try_values(pairing, name, rows[name], twice, "the final state is normed twice")
        attributes = self._samples.topk_attributes
        if TOPK in self._remaining[pairing] and (reading := pairing.topk().explain_gap(attributes)):
            self._explain(pairing, [TOPK], reading)

    def _try_norm(self, pairing: Pairing) -> None:
        """Tried after the layers: the norm of an earlier one also comes close to the truth."""
        rows, head, name = pairing.excerpt.rows, pairing.head, "last_hidden"
        if name in rows and head is not None and head.info.norm is not None:
            normed = head.normalize(rows[name])
            self._try_values(pairing, name, normed, pairing.truth[name], _BEFORE_NORM)

    def _try_values(
        self, pairing: Pairing, name: str, stored: Array, truth: Array, cause: str
    ) -> None:
        gap = self._remaining[pairing].get(name, 0)
        fine = self._samples.fine_rows(pairing.excerpt.rows, name)
        if gap and self._accounts_for(name, gap, state_gap(stored[fine], truth[fine]), 0.5):
            self._explain(pairing, [name], cause)

    def _try_other_samples(self, pairing: Pairing) -> None:
        """Look for this sample's true states under a sample with other tokens."""
        samples, excerpt, mismatches = self._samples, pairing.excerpt, self._remaining[pairing]
        names = [name for name in samples.states if name in mismatches and name in pairing.truth]
        if not names:
            return
        name, tokens = names[-1], samples.column(excerpt.number, "input_ids")
        for other in _candidates(samples, excerpt.number):
            theirs = samples.column(other, "input_ids")[: len(tokens)]
            differing = np.flatnonzero(theirs != tokens[: len(theirs)])
            first = differing[0] if len(differing) else len(theirs)
            indices = np.flatnonzero(
                (excerpt.positions >= first) & (excerpt.positions < len(theirs))
            )
            indices = indices[:RUN_ROWS]
            if not len(indices):
                continue
            positions, truth = excerpt.positions[indices], pairing.truth[name][indices]
            start, stop = int(positions[0]), int(positions[-1]) + 1
            found = samples.read(other, [name], start, stop)[name][positions - start]
            own = state_gap(excerpt.rows[name][indices], truth)
            if self._accounts_for(name, own, state_gap(found, truth), _UNRELATED, all_rows=True):
                self._explain(
                    pairing,
                    [name for name in mismatches if name not in (HEAD, EMBEDDING)],
                    f"these states belong to another sample, and {samples.reader.label(other)} "
                    "holds this one's",
                )
                return

    def _try_layers(self, dtype: str) -> None:
        states = self._samples.states
        pairings = [
            pairing
            for pairing, mismatches in self._remaining.items()
            if mismatches.keys() & {*states}
        ]
        if not pairings:
            return
        self._reporter.note("Recomputing every layer, to tell what the cache holds instead.")
        layers = range(-1, self._runs.target.num_layers)
        excerpts = [pairing.excerpt for pairing in pairings]
        found = self._runs.run(excerpts, ["last_hidden"], list(layers), dtype, _LAYER_TOKENS)
        for pairing, truth in zip(pairings, found.rows, strict=True):
            for name in [name for name in states if name in self._remaining[pairing]]:
                if cause := self._other_layer(name, pairing.excerpt.rows, truth):
                    self._explain(pairing, [name], cause)

    def _other_layer(self, name: str, rows: Rows, truth: Rows) -> str | None:
        stored = rows[name][: len(truth["last_hidden"])]
        gaps = {
            other: float(np.median(row_errors(stored, values))) for other, values in truth.items()
        }
        last = f"aux_hidden.{self._runs.target.num_layers - 1}"
        stated = last if name == "last_hidden_prenorm" else name
        best = min(gaps, key=gaps.__getitem__)
        own = gaps.get(stated, np.inf)
        if not self._accounts_for(name, own, gaps[best], _UNRELATED, all_rows=True):
            return None
        if (name, best) == ("last_hidden", last):
            return _BEFORE_NORM
        held = (
            "the final state after the norm"
            if best == "last_hidden"
            else f"layer {best.partition('.')[2]}"
        )
        layer = self._samples.columns[name].layer
        if layer is None:
            return f"{name} is {held}, not the final state"
        called = f"layer {layer}" if best == "last_hidden" else layer
        return f"slot {self._samples.layers.index(layer)} is {held}, not {called}"

    def _describe_rest(self, mismatches: Gaps) -> Iterator[str]:
        samples, runs = self._samples, self._runs
        # The deepest values that the cache holds: an error in any earlier layer would reach them.
        aux = [n for n in samples.layers if n != "final"]
        finals = [name for name in samples.states if samples.columns[name].layer is None]
        deepest = ([f"aux_hidden.{max(aux)}"] if aux else []) + finals[:1]
        deepest = deepest or [TOPK if "topk_ids" in samples.columns else ROUTES]
        name = deepest[-1]
        throughout = all(name in mismatches for name in deepest)
        # The worst gap of all samples, so that equal causes have equal text and are reported once.
        gap = describe_gap(name, self._worst.get(name, 0))
        known_model = runs.same_weights or self._some_agree
        if throughout and not known_model:
            yield f"the cache is of another model: {name} is up to {gap} from the teacher's"
        elif throughout and not (runs.same_config or self._some_agree):
            yield (
                f"the cache is of another model, with the same weights but another config: {name} "
                f"is up to {gap} from the teacher's"
            )
        elif throughout and mismatches[name] > _UNRELATED:
            yield f"these states belong to another sample: {name} is up to {gap} from the teacher's"
        else:
            yield from map(self._difference, mismatches)

    def _difference(self, name: str) -> str:
        samples, gap = self._samples, describe_gap(name, self._worst[name])
        if name in (HEAD, EMBEDDING):
            return f"the cached {name} is another model's: it is up to {gap} from the teacher's"
        if name == LOGPROBS:
            return f"the final state gives other log-probabilities than the teacher, by up to {gap}"
        if name == TOPK:
            return f"the top-k rows are up to {gap} from the teacher's log-probabilities"
        if name == ROUTES:
            return f"up to {gap} of the routes name an expert that the teacher does not choose"
        layer = samples.columns[name].layer
        if layer is None:
            return (
                f"{name} is up to {gap} from the teacher's, more than rounding gives: it may be "
                "from before a last step of the model"
            )
        slot = samples.layers.index(layer)
        if layer >= self._runs.target.num_layers:
            return f"slot {slot} is called layer {layer}, which the teacher does not have"
        return f"slot {slot} is up to {gap} from the teacher's layer {layer}, and is no other layer"


def _candidates(samples: Samples, number: int) -> list[int]:
    """An engine mixes up the samples of one batch, and a length check lets equal ones through."""
    equal = np.flatnonzero(samples.lengths == samples.lengths[number])
    nearby = np.arange(max(0, number - _SEARCHED), min(len(samples), number + _SEARCHED))
    nearest = (part[np.argsort(abs(part - number))[1 : _SEARCHED + 1]] for part in (equal, nearby))
    return list(
        dict.fromkeys(
            other for part in nearest for other in part.tolist() if other not in samples.skipped
        )
    )
