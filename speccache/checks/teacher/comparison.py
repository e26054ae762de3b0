"""`validate --teacher`: recomputes a few samples, and compares the cache with them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from speccache.checks.findings import Findings
from speccache.checks.gaps import CODEC_SLACK, LOSSY_TOPK_NATS, NATS_PER_ERROR, Excerpt
from speccache.checks.meaning import FINAL_STATES
from speccache.checks.samples import Samples, spread
from speccache.checks.teacher.causes import Causes, describe_gap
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
    rival_layers,
)
from speccache.checks.teacher.runs import TeacherRuns
from speccache.errors import UsageError
from speccache.format.fields import TOPK_FIELDS
from speccache.reporting import Reporter

_CHECK = "teacher"
_RUNS = 8
#: A state's relative error that passes with no further question, by the cache's dtype.
_FLOORS = {"bfloat16": 0.025, "float16": 0.004, "float32": 0.002}
#: What passes once the teacher's own rounding noise is measured, as a multiple of it.
_NOISE_MULTIPLE = 2.5
#: Rounding never causes a relative error this large.
_CEILING = 0.5
_NATS_PER_STATE_ERROR = 3
_ROUTES_FLOOR = 0.1
#: One of two gaps is clearly smaller under this share of the other. The margin is for a codec that
#: predicts a layer from the one before it, which brings the two a little closer.
_CLEARLY_NEARER = 0.9


def compare_with_teacher(findings: Findings, runs: TeacherRuns, reporter: Reporter) -> None:
    samples, teacher = findings.samples, runs.teacher
    numbers = sorted({*samples.spread(teacher.samples), *findings.suspects[: teacher.samples]})
    if not numbers:
        findings.inconclusive(_CHECK, "the cache has no sample")
        return
    if difference := _other_sizes(samples, runs, numbers):
        findings.failed(_CHECK, f"the cache is of another model: {difference}")
        return
    excerpts = [_read_excerpt(samples, number) for number in numbers]
    wanted = {n for n in samples.layers if n != "final"}
    wanted.update(*(rival_layers(samples, name) for name in samples.states))
    layers = sorted(n for n in wanted if -1 <= n < runs.target.num_layers)
    recompute = partial(runs.run, excerpts, _fields_to_recompute(findings, runs), layers)
    precision = _precision(samples, excerpts)
    # Most CPUs multiply 16-bit floats slowly, and a GPU holds only half as many 32-bit ones.
    dtype = "float32" if runs.device == "cpu" else precision
    reporter.note(f"Recomputing {len(numbers)} samples with the teacher, in {dtype}.")
    first = recompute(dtype)
    pairings = [Pairing(samples, *p, first.head) for p in zip(excerpts, first.rows, strict=True)]
    gaps = [pairing.gaps() for pairing in pairings]
    if not any(gaps):
        findings.inconclusive(_CHECK, "these samples hold nothing that the teacher computes")
        return
    with samples.head(verified=True) as cached:
        if cached is not None and first.head is not None:
            for found, pairing in zip(gaps, pairings, strict=True):
                found |= pairing.head_gaps(cached)

    worst = largest(gaps)
    limits = {
        name: _limit(samples, name, teacher.tolerance or _FLOORS[precision]) for name in worst
    }
    if teacher.tolerance is None and precision != "float32" and _in_doubt(samples, gaps, limits):
        other = precision if dtype == "float32" else "float32"
        reporter.note(f"Recomputing them in {other}, to measure the teacher's rounding noise.")
        try:
            second = zip(pairings, recompute(other).rows, strict=True)
        except UsageError as error:
            raise UsageError(f"{error} Or give --tolerance, which needs no second run.") from None
        noise = largest([pairing.noise(rows) for pairing, rows in second])
        for name in noise.keys() & limits.keys():
            allowed = _NOISE_MULTIPLE * noise[name] + _limit(samples, name, 0)
            limits[name] = max(limits[name], min(allowed, _limit(samples, name, _CEILING)))

    mismatches = [
        {name: gap for name, gap in found.items() if gap > limits[name]} for found in gaps
    ]
    _compare_with_rivals(findings, pairings, mismatches)
    causes = Causes(samples, runs, pairings, mismatches, limits, reporter).name(dtype)
    findings.by_sample(
        _CHECK, causes, f"{len(numbers)} samples; {_describe(samples, worst, limits)}"
    )


def _compare_with_rivals(
    findings: Findings, pairings: Sequence[Pairing], mismatches: Sequence[Gaps]
) -> None:
    """Add the coarse columns that pass their limit, but lie nearer to another layer or token."""
    samples, undecided = findings.samples, []
    for name in (name for name in samples.states if is_coarse(samples, name)):
        ratios = []
        for pairing, found in zip(pairings, mismatches, strict=True):
            if name not in found:
                ratios.append(pairing.rival_ratio(name))
                if ratios[-1] < _CLEARLY_NEARER:
                    found[name] = pairing.gap(name)
        if ratios and min(ratios) >= _CLEARLY_NEARER and max(ratios) <= 1 / _CLEARLY_NEARER:
            undecided.append(name)
    if undecided:
        findings.inconclusive(
            "neighbouring layers and tokens",
            f"the codec's error hides how they differ from {', '.join(undecided)}. A small raw "
            "capture with the same settings can tell",
        )


def _in_doubt(samples: Samples, gaps: Sequence[Gaps], limits: Gaps) -> bool:
    """Whether a gap is past its limit, and yet small enough to be a noisy model's rounding."""
    return any(
        limits[name] < gap < _limit(samples, name, _CEILING) and name not in (HEAD, EMBEDDING)
        for found in gaps
        for name, gap in found.items()
    )


def _read_excerpt(samples: Samples, number: int) -> Excerpt:
    """Take runs of rows from all over a sample, and one from amid its supervised tokens."""
    mask = samples.column(number, "loss_mask")
    length, supervised = len(mask), np.flatnonzero(mask)
    starts = spread(max(1, length - RUN_ROWS + 1), _RUNS)
    starts += [max(0, int(supervised[len(supervised) // 2]) - RUN_ROWS // 2)] if mask.any() else []
    positions = np.unique(np.add.outer(starts, np.arange(RUN_ROWS)))
    positions = positions[positions < length]
    known = ("input_ids", "loss_mask", *samples.states, *TOPK_FIELDS, ROUTES)
    names = [name for name in known if name in samples.columns]
    parts = [
        samples.read(number, names, int(run[0]), int(run[-1]) + 1)
        for run in np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    ]
    return Excerpt(number, positions, {n: np.concatenate([p[n] for p in parts]) for n in names})


def _other_sizes(samples: Samples, runs: TeacherRuns, numbers: Sequence[int]) -> str | None:
    cached, target = samples.manifest.target, runs.target
    for name, stated, found in (
        ("width", samples.width, target.hidden_size),
        ("depth", cached and cached.num_layers, target.num_layers),
        ("vocabulary", cached and cached.vocab_size, target.vocab_size),
    ):
        if stated not in (None, found):
            return f"its {name} is {stated:,}, and the teacher's {found:,}"
    highest = max(int(samples.column(number, "input_ids").max()) for number in numbers)
    if highest >= target.vocab_size:
        return f"it holds the token {highest:,}, and the teacher has {target.vocab_size:,}"
    return None


def _fields_to_recompute(findings: Findings, runs: TeacherRuns) -> list[str]:
    columns = findings.samples.columns
    fields = [name for name in FINAL_STATES if name == "last_hidden" or name in columns]
    if ROUTES in columns:
        try:
            shapes = [field.shape for field in runs.recipe(fields=[ROUTES]).fields]
        except UsageError:
            shapes = []
        if shapes == [columns[ROUTES].field.shape]:
            return [*fields, ROUTES]
        findings.inconclusive("routes against the teacher", "it gives no routes of their shape")
    return fields


def _precision(samples: Samples, excerpts: Sequence[Excerpt]) -> str:
    """Some engines hand over a bfloat16 forward's states as float32."""
    states = [excerpt.rows[name] for excerpt in excerpts for name in samples.states]
    widened = states and not any((rows.view(np.uint32) & 0xFFFF).any() for rows in states)
    return "bfloat16" if widened else samples.dtype


def _limit(samples: Samples, name: str, state_error: float) -> float:
    """Return the gap that goes with this error of the states, and with the cache's codec."""
    if name == ROUTES:
        return min(_CEILING, max(_ROUTES_FLOOR, state_error))
    if name in (TOPK, HEAD):
        rounded = name == TOPK and bool(samples.topk_attributes.get("lossy"))
        return _NATS_PER_STATE_ERROR * state_error + LOSSY_TOPK_NATS * rounded
    if name == LOGPROBS:
        lossy = max(map(samples.codec_error, FINAL_STATES))
        return _NATS_PER_STATE_ERROR * state_error + NATS_PER_ERROR * lossy
    return state_error + CODEC_SLACK * samples.codec_error(name)


def _describe(samples: Samples, worst: Gaps, limits: Gaps) -> str:
    states = [name for name in samples.states if name in worst]
    # Each field has its own limit under a codec, so the worst column of each is shown.
    states.sort(key=worst.__getitem__)
    shown = sorted({samples.columns[name].field.name: name for name in states}.values())
    shown = shown if any(map(samples.codec_error, states)) else states[-1:]
    return "; ".join(
        f"{name} {describe_gap(name, worst[name])} off, {describe_gap(name, limits[name])} allowed"
        for name in (*shown, LOGPROBS, TOPK, ROUTES)
        if name in worst
    )
