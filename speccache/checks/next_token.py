"""Checks which token a cache's rows predict: the next, as they should, or a neighbour.

Two rows and their two tokens make a trial. It is won if the rows prefer their own tokens to each
other's, which neither a common token nor a confident row can bring about. The *lift* is wins less
losses, over the trials: near 1 for a trained target's next token, and near 0 by chance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from speccache.checks.findings import Findings
from speccache.checks.gaps import shift_cause
from speccache.reading.head_arrays import Array
from speccache.reporting import name_some

#: How many tokens ahead of its own a row may turn out to predict.
_OFFSETS = (1, 0, 2, -1, 3)
_SIGMAS = 4
_CLEAR_LIFT, _SOME_LIFT, _LEAD = 0.7, 0.08, 0.12
_MIN_SAMPLE_TRIALS, _ODD_SAMPLE_LIFT = 32, 0.3


@dataclass(frozen=True, eq=False)
class Scores:
    """A run of a sample's tokens, and what each of its rows gives each of them."""

    number: int
    tokens: Array
    #: [rows, tokens], higher for likelier. A row that is not stored is NaN.
    scores: Array

    def trials(self, offset: int) -> dict[tuple[int, int], int]:
        """Return 1, 0 or -1 by pair of tokens: text that repeats is no further evidence."""
        rows = np.arange(max(0, -offset), len(self.tokens) - max(0, offset))
        rows = rows[~np.isnan(self.scores[rows, 0])]
        others = np.roll(rows, len(rows) // 2)
        fair = (self.tokens[rows + offset] != self.tokens[others + offset]) & (
            abs(rows - others) > len(_OFFSETS)
        )
        rows, others, scores = rows[fair], others[fair], self.scores
        own = scores[rows, rows + offset] + scores[others, others + offset]
        crossed = scores[rows, others + offset] + scores[others, rows + offset]
        pairs = zip(self.tokens[rows].tolist(), self.tokens[rows + offset].tolist(), strict=True)
        return dict(zip(pairs, np.sign(np.nan_to_num(own - crossed)).tolist(), strict=True))


@dataclass(frozen=True)
class Lift:
    value: float
    trials: int
    decided: int

    @classmethod
    def of(cls, runs: Sequence[Scores], offset: int) -> "Lift":
        outcomes = [*{k: v for run in runs for k, v in run.trials(offset).items()}.values()]
        return cls(sum(outcomes) / max(1, len(outcomes)), len(outcomes), sum(map(bool, outcomes)))

    def above(self, least: float) -> bool:
        # Every row takes part in two trials, which doubles the variance.
        chance = _SIGMAS * math.sqrt(2 * self.decided) / max(1, self.trials)
        return self.value >= max(least, chance)


def check_prediction(findings: Findings, what: str, runs: Sequence[Scores], tied: bool) -> None:
    """`tied` says that the head may be the embedding, so an untrained target echoes its input."""
    check = f"next token from {what}"
    lifts = {offset: Lift.of(runs, offset) for offset in _OFFSETS}
    best = max(_OFFSETS, key=lambda offset: lifts[offset].value)
    following, top = lifts[1], lifts[best]
    if best == 1 and following.above(_CLEAR_LIFT):
        findings.passed(check, f"lift {following.value:.2f} in {following.trials:,} trials")
        _note_odd_samples(findings, what, runs)
    elif not top.above(_CLEAR_LIFT) or top.value - following.value < _LEAD:
        findings.inconclusive(
            check,
            "no token nearby stands out: too few rows, an untrained target, or rows of other "
            "text. --teacher can tell",
        )
    # Rows that come late still know something of the tokens after their own. An echo does not.
    elif best != 0 or following.above(_SOME_LIFT) or (not tied and top.value > 0.95):
        findings.failed(
            check,
            f"{shift_cause(what, best - 1)}, by the tokens that they predict "
            f"(lift {top.value:.2f}, against {following.value:.2f} for the next token)",
        )
    else:
        findings.inconclusive(
            check,
            "rows give back their own token: an untrained target whose head is its embedding, or "
            "a shift by one. --teacher can tell",
        )


def _note_odd_samples(findings: Findings, what: str, runs: Sequence[Scores]) -> None:
    """This is only a warning, since text such as a random key cannot be predicted either."""
    lifts = {run.number: Lift.of([run], 1) for run in runs}
    odd = [
        number
        for number, lift in lifts.items()
        if lift.trials >= _MIN_SAMPLE_TRIALS and lift.value < _ODD_SAMPLE_LIFT
    ]
    if odd:
        findings.suspects += odd
        names = name_some(map(findings.samples.reader.label, odd))
        findings.warnings.append(
            f"In {names}, {what} hardly predicts the next token, as it does elsewhere. --teacher "
            "tells whether the rows are another sample's."
        )
