"""Keeps each shard's tokens and hashes beyond its eviction, and holds a recapture against them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from speccache.errors import CaptureError, DamagedFileError
from speccache.following.files import read_summary
from speccache.format import paths
from speccache.format.description import Reject
from speccache.format.documents import Plan, seal
from speccache.format.fields import Column, columns_of
from speccache.format.following import (
    CapturedSample,
    RecaptureDifference,
    ShardSummary,
    from_base64,
    match_planned,
    to_base64,
)
from speccache.format.values import to_float32
from speccache.reading.sample import SampleReader
from speccache.reading.shard import ShardReader
from speccache.reporting import terms
from speccache.storage import Store
from speccache.writing.prompts import Prompt

# A probe has a sketch of each float column in a sample's last rows, which depend on all before.
_PROBE_ROWS, _SKETCH_VALUES = 5, 16
# Rounding and flipped routes stay far below this. Two lossy encodings add up to twice their error.
_MOST_DIFFERENCE = 0.3


@dataclass
class Recapture:
    """What became of each of a shard's planned prompts when it was first captured."""

    _outcomes: dict[Prompt, CapturedSample | Reject]

    @staticmethod
    def of(store: Store, plan: Plan, number: int, prompts: Sequence[Prompt]) -> "Recapture | None":
        if (summary := read_summary(store, plan, number)) is None:
            return None
        is_fixed = not plan.generates
        kept = match_planned(
            ((prompt.id, prompt.source, is_fixed and len(prompt)) for prompt in prompts),
            [(one.id, one.source, is_fixed and one.length) for one in summary.samples],
        )
        rejects = [reject for reject in summary.rejects if reject.stage == "forward"]
        if kept is None or len(kept) + len(rejects) != len(prompts):
            raise DamagedFileError(paths.summary(number), "does not list the plan's samples")
        samples, rest = dict(zip(kept, summary.samples, strict=True)), iter(rejects)
        outcomes = {prompt: samples.get(n) or next(rest) for n, prompt in enumerate(prompts)}
        return Recapture(outcomes)

    def reject_of(self, planned: Prompt) -> Reject | None:
        """A sample that was rejected stays so, since trainers have gone on without it."""
        outcome = self._outcomes[planned]
        return outcome if isinstance(outcome, Reject) else None

    def prompt_of(self, planned: Prompt) -> Prompt:
        """Return what to run: a generated answer is given, and never sampled again."""
        outcome = self._outcomes[planned]
        if isinstance(outcome, Reject) or not planned.max_new_tokens:
            return planned
        ids, mask = outcome.tokens()
        return Prompt(outcome.id, ids, mask, source=outcome.source, attributes=outcome.attributes)


def check_or_publish(store: Store, plan: Plan, shard: ShardReader) -> bool:
    """Publish a shard's summary, or check the shard against it. Return whether they are equal."""
    found, number = summarize(plan, shard), shard.description.header.number
    path = paths.summary(number)
    first = read_summary(store, plan, number)
    if first is None:
        if store.publish(path, seal(found)):
            return True
        first = read_summary(store, plan, number) or found
    if cause := token_mismatch(first, found):
        raise CaptureError(
            f"Shard {number} was captured again, and {cause}. The trainers need the samples that "
            "they have seen before, so it was not published. Fix the cause, and run the same "
            "command again."
        )
    if not (changed := changed_samples(first, found)):
        return True
    columns, errors = _float_columns(plan), shard.description.header.row_errors
    allowed = [
        _MOST_DIFFERENCE + (2 * errors[c.name].max if c.name in errors else 0) for c in columns
    ]
    measured = 0.0
    for before, now in zip(first.samples, found.samples, strict=True):
        for column, most, part in zip(columns, allowed, _differences(before, now), strict=True):
            measured = max(measured, part)
            if part > most:
                raise CaptureError(
                    f"Shard {number} was captured again, and {column.name} of sample {now.id!r} "
                    f"differs by {part:.0%} from the first time, which rounding does not explain. "
                    "It was not published. Check the engine, its weights and the hardware, and "
                    "run the same command again. If the first values were the wrong ones, give a "
                    f"new {terms().out}."
                )
    difference = RecaptureDifference(
        tail_checksum=shard.description.entry.tail_checksum,
        samples=changed,
        relative_difference=float(f"{measured:.4g}"),
    )
    store.overwrite(paths.difference(number), seal(difference))
    return False


def summarize(plan: Plan, shard: ShardReader) -> ShardSummary:
    columns, samples = _float_columns(plan), []
    for sample in shard:
        record, (ids, mask) = sample.record, sample.ids_and_mask()
        samples.append(
            CapturedSample(
                id=record.id,
                source=record.source,
                length=record.length,
                hash=record.hash,
                attributes=record.attributes,
                input_ids=to_base64(ids.astype("<u4")),
                loss_mask=to_base64(np.packbits(mask)),
                probe=to_base64(np.array([*_probe(sample, columns)], "<f4")),
            )
        )
    description = shard.description
    return ShardSummary(
        plan=plan.id,
        number=description.header.number,
        samples=tuple(samples),
        rejects=tuple(description.rejects),
    )


def token_mismatch(first: ShardSummary, found: ShardSummary) -> str | None:
    def tokens(summary: ShardSummary) -> list[tuple[str, ...]]:
        return [(one.id, one.source, one.input_ids, one.loss_mask) for one in summary.samples]

    if tokens(first) == tokens(found):
        return None
    if new := [reject for reject in found.rejects if reject not in first.rejects]:
        return f"this time a sample was rejected ({new[0]})"
    return "it has other samples or tokens than the first time"


def changed_samples(first: ShardSummary, found: ShardSummary) -> int:
    return sum(a.hash != b.hash for a, b in zip(first.samples, found.samples, strict=True))


def _float_columns(plan: Plan) -> list[Column]:
    return [column for column in columns_of(plan.fields).values() if column.field.kind == "float"]


def _probe(sample: SampleReader, columns: Sequence[Column]) -> Iterator[NDArray[Any]]:
    """Yield a count sketch of each column's rows, which keeps their distances."""
    # The last row predicts nothing, and so has no top-k.
    stop = max(1, sample.record.length - 1)
    start = max(0, stop - _PROBE_ROWS)
    sample.prefetch(columns, start, stop)
    for column in columns:
        rows = np.empty((stop - start, 1, *column.field.shape), column.storage_dtype)
        sample.read_into([column], rows, start)
        values = to_float32(column.field, rows.reshape(len(rows), -1)).astype(np.float64)
        values = np.exp(values) if column.ragged else values
        signed = np.pad(
            values * _signs(values.shape[1]), ((0, 0), (0, -values.shape[1] % _SKETCH_VALUES))
        )
        sketch = signed.reshape(len(rows), -1, _SKETCH_VALUES).mean(1)
        yield np.resize(sketch, (_PROBE_ROWS, _SKETCH_VALUES))


@cache
def _signs(width: int) -> NDArray[np.int64]:
    return np.array([1 - 2 * (xxhash.xxh3_64_intdigest(b"%d" % n) & 1) for n in range(width)])


def _differences(first: CapturedSample, found: CapturedSample) -> list[float]:
    """Return each column's relative difference: the median of its probed rows."""
    before, now = (
        from_base64(sample.probe, "<f4").astype(np.float64).reshape(-1, _PROBE_ROWS, _SKETCH_VALUES)
        for sample in (first, found)
    )
    sizes = np.maximum(np.linalg.norm(before, axis=2), np.linalg.norm(now, axis=2))
    differences = np.linalg.norm(now - before, axis=2) / np.where(sizes > 0, sizes, 1)
    return list(np.median(differences, axis=1).tolist())
