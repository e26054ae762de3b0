"""`speccache diff`: whether two caches hold the same, and if not, where and by how much."""

import contextlib
import os
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.checks.field_sizes import describe_field, stored_fields
from speccache.checks.logit_distance import PredictionDifference, Predictions
from speccache.checks.summary import describe_contents
from speccache.checks.validation import validate
from speccache.format import paths
from speccache.format.fields import Column
from speccache.format.hashing import field_meaning
from speccache.format.identity import differences
from speccache.format.values import to_float32
from speccache.reading.cache import Cache
from speccache.reading.identity import joint_identity
from speccache.reporting import Reporter, name_some

_ROWS_AT_ONCE = 1024
LOGIT_ROWS = 2048


@dataclass
class ColumnDifference:
    """How one column differs, over the samples whose tokens are the same in both caches."""

    column: str
    first_sample: int
    first_token: int
    samples: int = 0
    rows: int = 0
    max_abs_error: float = 0.0
    #: A row's relative error is the norm of the difference over the larger of the two norms.
    max_relative_error: float = 0.0
    mean_relative_error: float = 0.0

    def __str__(self) -> str:
        return (
            f"{self.column}: {self.rows:,} rows of {self.samples:,} samples differ, first in "
            "sample "
            f"{self.first_sample} at token {self.first_token}; largest difference "
            f"{self.max_abs_error:.4g}; those rows' relative error is "
            f"{self.mean_relative_error:.3g} on average and {self.max_relative_error:.3g} at most"
        )


@dataclass
class Comparison:
    """`differences` affect what a trainer gets. `notes` cover names, settings and storage."""

    digests: tuple[str, str]
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    columns: list[ColumnDifference] = field(default_factory=list)
    #: Set if the final states differ, and either cache has the target's head.
    predictions: PredictionDifference | None = None

    @property
    def same(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        raise TypeError("A diff could be true for equal caches or for unequal ones. Ask for .same.")


def diff(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    *,
    quick: bool = False,
    logit_rows: int = LOGIT_ROWS,
    reporter: Reporter | None = None,
) -> Comparison:
    """Compare two complete caches. `quick` trusts the recorded hashes of samples that match.

    Next-token distributions are compared on at most `logit_rows` evenly spread rows.
    """
    reporter = reporter or Reporter()
    a, b = Cache(first), Cache(second)
    result = Comparison((a.manifest.digest, b.manifest.digest))
    for cache in () if quick else (a, b):
        if problems := validate(cache.store.address, reporter=reporter, meaning=False).problems:
            result.differences.append(
                f"{cache.name} is invalid, so no values were compared: {problems[0]}. "
                "`speccache validate` lists all damage and the remedy"
            )
    if result.same and a.manifest.digest != b.manifest.digest:
        result.differences += _compare_shapes(a, b)
        _compare_samples(a, b, result, reporter, Predictions((a, b), logit_rows))
    _compare_heads(a, b, result)
    _note_metadata(a, b, result)
    return result


def _compare_shapes(a: Cache, b: Cache) -> list[str]:
    found = [] if len(a) == len(b) else [f"samples: {len(a):,} against {len(b):,}"]
    meanings = [{f.name: field_meaning(f) for f in cache.fields} for cache in (a, b)]
    shared = meanings[0].keys() & meanings[1].keys()
    for cache, own in zip((a, b), meanings, strict=True):
        if only := [name for name in own if name not in shared]:
            found.append(f"only {cache.name} has {', '.join(only)}")
    meanings = [{name: own[name] for name in shared} for own in meanings]
    return found + [
        f"{name}: {one} against {other}"
        for name, one, other in differences(meanings[0], meanings[1])
    ]


def _compare_samples(
    a: Cache, b: Cache, result: Comparison, reporter: Reporter, predictions: Predictions
) -> None:
    pairs = [
        (column, other)
        for name, column in a.columns.items()
        if (other := b.columns.get(name))
        and (column.field.shape, column.field.kind) == (other.field.shape, other.field.kind)
    ]
    pairs.sort(key=lambda pair: (pair[0].name != "input_ids", pair[0].name != "loss_mask"))
    skips_unsupervised = a.manifest.coarse_unsupervised or b.manifest.coarse_unsupervised
    columns: dict[str, ColumnDifference] = {}
    other_tokens, first_token = [], None
    count = min(len(a), len(b))
    for number in range(count):
        reporter.progress("compare", number + 1, count, "samples")
        if a.index.cell("hash", number) == b.index.cell("hash", number):
            predictions.add_equal(a.index.cell("length", number))
            continue
        readers = [
            _columns(cache, number, [pair[side] for pair in pairs])
            for side, cache in enumerate((a, b))
        ]
        with contextlib.closing(readers[0]), contextlib.closing(readers[1]):
            for pair, x, y in zip(pairs, *readers, strict=True):
                if pair[0].name == "input_ids" and not np.array_equal(x, y):
                    if first_token is None:
                        shortest = min(len(x), len(y))
                        first_token = int(np.append(x[:shortest] != y[:shortest], True).argmax())
                    other_tokens.append(number)
                    break
                _measure(columns, number, pair, (x, y))
                if pair[0].name == "loss_mask":
                    mask = x.astype(bool)
                if pair[0].name == predictions.column:
                    rows = predictions.take(len(x))
                    if skips_unsupervised:
                        rows = rows[np.append(mask[1:], False)[rows]]
                    predictions.add(
                        to_float32(pair[0].field, x[rows]), to_float32(pair[1].field, y[rows])
                    )
    if other_tokens:
        names = " against ".join(repr(cache.sample_id(other_tokens[0])) for cache in (a, b))
        result.differences.append(
            f"input_ids: {len(other_tokens):,} samples have other tokens "
            f"({name_some(other_tokens)}), "
            f"first sample {other_tokens[0]} ({names}) at token {first_token}"
        )
        hashes = [cache.index.table["hash"].sort() for cache in (a, b)]
        if hashes[0].equals(hashes[1]):
            result.notes.append("both hold the same samples, in another order")
    result.columns = list(columns.values())
    result.differences += map(str, result.columns)
    result.predictions = predictions.measure()
    if result.predictions:
        which = " that predict a supervised token" if skips_unsupervised else ""
        result.differences.append(f"{result.predictions}{which}")
    if result.same:
        result.differences.append("the digests differ")


def _columns(
    cache: Cache, number: int, columns: list[Column]
) -> Generator[NDArray[Any], None, None]:
    """Yield a sample's columns from one opening, in which `compact` decodes each only once."""
    with cache.open_sample(number) as sample:
        yield from map(sample.prefetch(columns).column, columns)


def _measure(
    found: dict[str, ColumnDifference],
    number: int,
    columns: tuple[Column, Column],
    values: tuple[NDArray[Any], NDArray[Any]],
) -> None:
    name, counted = columns[0].name, False
    for start in range(0, len(values[0]), _ROWS_AT_ONCE):
        x, y = (
            _as_rows(c, v[start : start + _ROWS_AT_ONCE])
            for c, v in zip(columns, values, strict=True)
        )
        # This compares bits, since 0.0 and -0.0 give different digests.
        rows = np.flatnonzero((x.view(np.int64) != y.view(np.int64)).any(1))
        if not len(rows):
            continue
        x, y = x[rows], y[rows]
        norms = np.maximum(np.linalg.norm(x, axis=1), np.linalg.norm(y, axis=1))
        relative = np.linalg.norm(x - y, axis=1) / np.maximum(norms, np.finfo(np.float64).tiny)
        entry = found.setdefault(name, ColumnDifference(name, number, start + int(rows[0])))
        entry.samples, counted = entry.samples + (not counted), True
        total = entry.mean_relative_error * entry.rows + float(relative.sum())
        entry.rows += len(rows)
        entry.mean_relative_error = total / entry.rows
        entry.max_relative_error = max(entry.max_relative_error, float(relative.max()))
        entry.max_abs_error = max(entry.max_abs_error, float(np.abs(x - y).max()))


def _as_rows(column: Column, values: NDArray[Any]) -> NDArray[np.float64]:
    decoded = to_float32(column.field, values) if column.field.kind == "float" else values
    rows = decoded.reshape(len(values), -1).astype(np.float64)
    # Top-k rows are compared as probabilities, so that an empty slot is 0 and not -inf.
    return np.exp(rows) if column.name == "topk_logprobs" else rows


def _compare_heads(a: Cache, b: Cache, result: Comparison) -> None:
    if a.manifest.head is None or b.manifest.head is None:
        if a.manifest.head != b.manifest.head:
            owner = a if a.manifest.head else b
            result.differences.append(f"only {owner.name} has the target's head")
        return
    heads = (a.manifest.head.model_dump(), b.manifest.head.model_dump())
    result.differences += [f"head.{name}: {x} against {y}" for name, x, y in differences(*heads)]
    if a.manifest.file(paths.WEIGHTS) != b.manifest.file(paths.WEIGHTS):
        result.differences.append("the target's embedding, norm or head weights differ")


def _describe_fields(a: Cache, b: Cache) -> list[str]:
    """Give the size and the recorded error of each field that the two store differently."""
    texts = []
    for cache in (a, b):
        contents = describe_contents(cache.manifest, stored_fields(cache.store, cache.manifest))
        texts.append({entry["name"]: describe_field(entry) for entry in contents["fields"]})
    return [
        f"{name}: {text}; against {texts[1][name]}"
        for name, text in texts[0].items()
        if texts[1].get(name, text) != text
    ]


def _note_metadata(a: Cache, b: Cache, result: Comparison) -> None:
    identities = joint_identity(a.manifest), joint_identity(b.manifest)
    result.notes += [f"identity {name}: {x} against {y}" for name, x, y in differences(*identities)]
    for column in ("id", "source"):
        if len(a) == len(b) and not a.index.table[column].equals(b.index.table[column]):
            result.notes.append(f"the samples have other {column}s")
    codecs = [", ".join(dict.fromkeys(str(s.codec) for s in c.manifest.shards)) for c in (a, b)]
    if codecs[0] != codecs[1]:
        result.notes.append(f"codec: {codecs[0]} against {codecs[1]}")
        result.notes += _describe_fields(a, b)
    for name, x, y in (
        ("shards", len(a.manifest.shards), len(b.manifest.shards)),
        ("rejected", a.manifest.totals.rejected, b.manifest.totals.rejected),
    ):
        if x != y:
            result.notes.append(f"{name}: {x:,} against {y:,}")
