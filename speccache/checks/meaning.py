"""Checks that a cache's values are plausible, from a few rows of a few samples and no model."""

from collections.abc import Sequence

import numpy as np

from speccache.checks.findings import Findings
from speccache.checks.gaps import (
    EXPLAINED,
    LOSSY_TOPK_NATS,
    NATS_PER_ERROR,
    ROUNDOFF,
    SHIFTS,
    Distributions,
    Excerpt,
    TopKComparison,
    row_errors,
    shift_cause,
)
from speccache.checks.next_token import Scores, check_prediction
from speccache.checks.samples import Rows, Samples, spread
from speccache.format.fields import TOPK_FIELDS
from speccache.reading.head_arrays import Array, HeadArrays
from speccache.reporting import name_some

_SAMPLES, _ROWS = 32, 64
_MOST_VALUES = 1 << 25
#: Rows of each sample that go through the whole head.
_HEAD_ROWS = 2
#: Narrower states are test patterns, such as the golden cache's, and mean nothing.
_MIN_WIDTH = 16
FINAL_STATES = ("last_hidden", "last_hidden_prenorm")
_SUM_TOLERANCE = 0.01
_SCALE_TOLERANCE = 0.05
_MAX_GAP = 0.05
#: Stands for the log-probability of a token that a top-k row does not list.
_UNLISTED = -1e4


def check_meaning(samples: Samples) -> Findings:
    findings = Findings(samples)
    target = samples.manifest.target
    if (width := target.hidden_size if target else samples.width) and width < _MIN_WIDTH:
        findings.inconclusive("meaning", f"no language model is only {width} wide")
        return findings
    if not samples.spread(1):
        return findings
    _check_supervision(findings)
    has_topk = "topk_ids" in samples.columns
    with samples.head(verified=True) as head:
        if head is None or not samples.has_final_state:
            lacks = "head" if head is None else "final state"
            findings.inconclusive("final state", f"the cache has no {lacks}")
            head = None
        if head is None and not has_topk:
            return findings
        names = FINAL_STATES + TOPK_FIELDS if head else TOPK_FIELDS
        excerpts = read_excerpts(samples, _SAMPLES, _ROWS, names)
        if head is not None:
            _check_norm(findings, head, excerpts)
            runs = [_state_scores(samples, head, excerpt) for excerpt in excerpts]
            check_prediction(findings, "the final state", runs, head.tied)
        if has_topk:
            causes = {e.number: _topk_problems(samples, e.rows) for e in excerpts}
            findings.by_sample("top-k sums and places", causes, f"{len(causes)} samples")
            runs = [_topk_scores(excerpt) for excerpt in excerpts]
            check_prediction(findings, "top-k", runs, head is None or head.tied)
        if has_topk and head is not None:
            _check_agreement(findings, head, excerpts)
    return findings


def read_excerpts(samples: Samples, count: int, rows: int, names: Sequence[str]) -> list[Excerpt]:
    """Read a run of rows from samples spread over the cache, amid their supervised tokens."""
    names = ["input_ids", "loss_mask", *(name for name in names if name in samples.columns)]
    width = sum(samples.columns[name].field.width for name in names)
    count = max(1, min(count, _MOST_VALUES // (rows * width)))
    excerpts = []
    for number in samples.spread(count):
        mask = samples.column(number, "loss_mask")
        positions = np.flatnonzero(mask) if mask.any() else np.arange(len(mask))
        start = max(0, min(int(positions[len(positions) // 2]) - rows // 2, len(mask) - rows))
        stop = min(len(mask), start + rows)
        read = samples.read(number, names, start, stop)
        excerpts.append(Excerpt(number, np.arange(start, stop), read))
    return excerpts


def final_states(head: HeadArrays, rows: Rows) -> Array:
    if "last_hidden" in rows:
        return rows["last_hidden"]
    return head.normalize(rows["last_hidden_prenorm"])


def _check_supervision(findings: Findings) -> None:
    samples, check = findings.samples, "supervised tokens"
    empty = np.flatnonzero(samples.supervised == 0).tolist()
    if len(empty) == len(samples):
        findings.failed(check, "no sample has a supervised token, so a draft would learn nothing")
        return
    findings.passed(check, f"in {len(samples) - len(empty):,} of {len(samples):,} samples")
    if empty:
        findings.warnings.append(f"These samples have no supervised token: {name_some(empty)}.")


def _check_norm(findings: Findings, head: HeadArrays, excerpts: Sequence[Excerpt]) -> None:
    check = "side of the final norm"
    if head.info.norm is None:
        findings.inconclusive(check, "the cache has no norm")
        return
    samples = findings.samples
    noise = 2 * max(map(samples.codec_error, FINAL_STATES)) + 4 * ROUNDOFF[samples.dtype]
    causes = {}
    for excerpt in excerpts:
        if (fine := samples.fine_rows(excerpt.rows)).any():
            rows = {name: values[fine] for name, values in excerpt.rows.items()}
            causes[excerpt.number] = _norm_problems(head, rows, noise)
    findings.by_sample(check, causes, f"{len(causes)} samples")


def _norm_problems(head: HeadArrays, rows: Rows, noise: float) -> list[str]:
    last, prenorm = map(rows.get, FINAL_STATES)
    if last is not None and _share_normed(head, last, _SCALE_TOLERANCE + noise) < 0.5:
        return [
            "the final state is from before the norm, or from another norm: last_hidden does not "
            "have the scale that the cached norm gives"
        ]
    if prenorm is None:
        return []
    if last is not None:
        if np.median(row_errors(head.normalize(prenorm), last)) <= max(0.01, 2 * noise):
            return []
        if np.median(row_errors(prenorm, last)) > noise:
            return ["last_hidden is not the norm of last_hidden_prenorm"]
    elif len(prenorm) < 8 or _share_normed(head, prenorm, 0.01 + noise, strictly=True) < 1:
        return []
    return ["last_hidden_prenorm is from after the norm, so a reader would apply that twice"]


def _share_normed(
    head: HeadArrays, states: Array, tolerance: float, *, strictly: bool = False
) -> float:
    """Undo the norm's weight: what is left of its output has a root mean square of 1."""
    size = np.abs(head.gain)
    squares = np.square((states - head.shift) / np.where(size > 0, head.gain, np.inf))
    # A small weight magnifies a codec's error, and a zero weight hides its channel.
    least = np.sqrt((squares * (size > np.median(size) / 4)).mean(-1))
    most = np.sqrt(squares.mean(-1)) if strictly or size.all() else np.inf
    if strictly:
        return float(np.mean(np.abs(most - 1) <= tolerance))
    return float(np.mean((least <= 1 + tolerance) & (most >= 1 - tolerance)))


def _state_scores(samples: Samples, head: HeadArrays, excerpt: Excerpt) -> Scores:
    tokens = excerpt.rows["input_ids"]
    known = tokens.clip(0, head.info.num_logits - 1)
    scores = head.logits(final_states(head, excerpt.rows), known)
    scores[~samples.fine_rows(excerpt.rows)] = np.nan
    return Scores(excerpt.number, tokens, scores)


def _topk_scores(excerpt: Excerpt) -> Scores:
    tokens, ids, logprobs = (excerpt.rows[name] for name in ("input_ids", *TOPK_FIELDS))
    scores = np.stack([np.where(ids == token, logprobs, -np.inf).max(1) for token in tokens], 1)
    scores = np.maximum(scores, _UNLISTED)
    scores[~np.isfinite(logprobs[:, 0])] = np.nan
    return Scores(excerpt.number, tokens, scores)


def _topk_problems(samples: Samples, rows: Rows) -> list[str]:
    attributes, logprobs = samples.topk_attributes, rows["topk_logprobs"]
    stored = np.isfinite(logprobs[:, 0])
    sums = np.exp(logprobs[stored].clip(max=1)).sum(-1)
    causes = []
    slack = LOSSY_TOPK_NATS if attributes.get("lossy") else _SUM_TOLERANCE
    if (sums > 1 + slack).any():
        causes.append(
            "a top-k row's probabilities sum to over 1, so these are not log-probabilities"
        )
    elif attributes.get("kind") == "policy" and (sums < 1 - slack).any():
        causes.append("a top-k row is called a policy, but sums to less than 1")
    if attributes.get("rows") == "supervised" and (rows["loss_mask"][1:] & ~stored[:-1]).any():
        causes.append("a supervised token has no top-k row before it: rows are missing or shifted")
    return causes


def _check_agreement(findings: Findings, head: HeadArrays, excerpts: Sequence[Excerpt]) -> None:
    samples, check = findings.samples, "top-k against the final state"
    chosen = []
    for excerpt in excerpts:
        is_stored = np.isfinite(excerpt.rows["topk_logprobs"][:, 0])
        stored = np.flatnonzero(is_stored & samples.fine_rows(excerpt.rows))
        chosen.append(stored[spread(len(stored), _HEAD_ROWS + 2)[1:-1] or slice(1)])
    pairs = list(zip(excerpts, chosen, strict=True))
    states = np.concatenate([final_states(head, e.rows)[rows] for e, rows in pairs])
    if not len(states):
        findings.inconclusive(check, "no top-k row is stored")
        return
    truth = Distributions.of(head, states, samples.vocabulary, samples.dtype)

    def compare(shift: int) -> TopKComparison:
        found = [(excerpt, *excerpt.shifted(rows, shift)) for excerpt, rows in pairs]
        ids, logprobs = (np.concatenate([e.rows[n][at] for e, _, at in found]) for n in TOPK_FIELDS)
        return TopKComparison(ids, logprobs, truth[np.concatenate([part[1] for part in found])])

    attributes, comparison = samples.topk_attributes, compare(0)
    gap = comparison.gap(attributes)
    if gap <= _MAX_GAP + NATS_PER_ERROR * max(map(samples.codec_error, FINAL_STATES)):
        findings.passed(check, f"{gap:.3f} nats beyond rounding, in {len(states)} rows")
        return
    shifts = (shift for shift in SHIFTS if compare(shift).gap(attributes) < EXPLAINED * gap)
    cause = comparison.explain_gap(attributes) or next(
        (f"{shift_cause('top-k', shift)}, going by the final state" for shift in shifts),
        f"the top-k rows are {gap:.2f} nats from what the cached head makes of the final state",
    )
    findings.failed(check, cause)
