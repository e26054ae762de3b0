"""Statistics of a cache's samples, as plain JSON values. Only a few rows of tensors are read."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pydantic

from speccache.checks.gaps import Distributions
from speccache.checks.meaning import FINAL_STATES, final_states, read_excerpts
from speccache.checks.sample_text import SpanDecoder
from speccache.checks.samples import TOKEN_FIELDS, Samples, spread
from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.description import Reject
from speccache.format.fields import TOPK_FIELDS
from speccache.reading import folder
from speccache.reading.cache import Cache
from speccache.reading.head_arrays import Array, log_softmax

_SAMPLES, _ROWS, _HEAD_ROWS = 32, 64, 12
_SHOWN_SAMPLES, _SHOWN_TOKENS = 8, 32_768
_MOST_SOURCES, _MOST_REASONS, _EXAMPLES = 24, 24, 3
_BINS = 40
#: A channel is an outlier if its root mean square is so many times the median channel's.
OUTLIER = 10
_MAX_LINE_BYTES = 1 << 16


def collect_statistics(samples: Samples, first: Sequence[int] = ()) -> dict[str, Any]:
    """`first` are samples to show before those spread over the cache."""
    samples.skipped = set(np.flatnonzero(samples.lengths == 0).tolist())
    any_sample = bool(samples.spread(1))
    decoder = SpanDecoder(samples.reader.tokenizer_json())
    shown = dict.fromkeys([*first, *samples.spread(_SHOWN_SAMPLES)])
    return {
        "lengths": _distribution(samples.lengths, whole=True),
        "sources": _sources(samples),
        "states": [_states(samples, name) for name in samples.states if any_sample],
        "entropy": _entropy(samples) if any_sample else None,
        "rejects": _rejects(samples.reader) if isinstance(samples.reader, Cache) else [],
        "samples": [_sample(samples, number, decoder) for number in shown],
    }


def _distribution(values: Array, *, whole: bool = False) -> dict[str, Any] | None:
    if not len(values):
        return None
    least = max(float(values.max()) / _BINS, 0.999 if whole else 0.001)
    step = next(
        s for n in (1, 2, 5, 10) if (s := n * 10.0 ** math.floor(math.log10(least))) > least
    )
    counts = np.bincount((values // step).astype(int).clip(0, _BINS - 1))
    quantiles = np.quantile(values, [0, 0.5, 0.95, 1], method="nearest").tolist()
    return {
        **dict(zip(("least", "median", "p95", "most"), quantiles, strict=True)),
        "mean": float(values.mean()),
        "step": step,
        "counts": counts.tolist(),
    }


def _sources(samples: Samples) -> list[dict[str, Any]]:
    """The sources with the most samples, and the others as one whose name is None."""
    names = [name for name, _ in Counter(samples.sources).most_common(_MOST_SOURCES)]
    codes = {name: code for code, name in enumerate(names)}
    groups = np.array([codes.get(name, len(names)) for name in samples.sources], np.int64)
    sums = (np.bincount(groups, weights) for weights in (None, samples.lengths, samples.supervised))
    return [
        {"source": name, "samples": int(count), "tokens": int(tokens), "supervised": int(marked)}
        for name, count, tokens, marked in zip([*names, None], *sums, strict=False)
    ]


def _states(samples: Samples, name: str) -> dict[str, Any]:
    """The first token is reported separately: as an attention sink, it dwarfs all others."""
    excerpts = read_excerpts(samples, _SAMPLES, _ROWS, [name])
    firsts = np.concatenate([samples.read(e.number, [name], 0, 1)[name] for e in excerpts])
    rows = np.concatenate([e.rows[name][e.positions > 0] for e in excerpts])
    rows, firsts = np.nan_to_num(rows if len(rows) else firsts), np.nan_to_num(firsts)
    squares = np.square(rows, dtype=np.float64)
    low, median, high = np.quantile(np.sqrt(squares.sum(1)), [0.01, 0.5, 0.99]).tolist()
    channels = np.sqrt(squares.mean(0))
    outliers = np.flatnonzero(channels > OUTLIER * np.median(channels))
    return {
        "column": name,
        "rows": len(rows),
        "norm": {"p1": low, "median": median, "p99": high},
        "first_token_norm": float(np.median(np.linalg.norm(firsts.astype(np.float64), axis=1))),
        "largest_value": float(max(np.abs(rows).max(), np.abs(firsts).max())),
        "outlier_channels": outliers[np.argsort(-channels[outliers])].tolist(),
    }


def _entropy(samples: Samples) -> dict[str, Any] | None:
    """The entropy of rows that predict a supervised token, from the head or else from top-k."""
    with samples.head() as head:
        head = head if samples.has_final_state else None
        if head is None and "topk_ids" not in samples.columns:
            return None
        parts, following = [], []
        for excerpt in read_excerpts(
            samples, _SAMPLES, _ROWS, FINAL_STATES if head else TOPK_FIELDS
        ):
            rows = excerpt.rows
            wanted = rows["loss_mask"][1:]
            if head is None:
                wanted = wanted & np.isfinite(rows["topk_logprobs"][:-1, 0])
            positions = np.flatnonzero(wanted)
            positions = positions[spread(len(positions), _HEAD_ROWS)]
            parts.append({name: values[positions] for name, values in rows.items()})
            following += rows["input_ids"][positions + 1].tolist()
        if not following:
            return None
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if head is None:
            logprobs, best = log_softmax(rows["topk_logprobs"]), rows["topk_ids"][:, 0]
        else:
            states = final_states(head, rows)
            logprobs = Distributions.of(head, states, samples.vocabulary, samples.dtype).logprobs
            best = logprobs.argmax(1)
    entropies = np.array([-np.exp(row) @ row.clip(min=-1e4) for row in logprobs])
    return {
        "from": "top-k" if head is None else "head",
        "rows": len(following),
        "agreement": float(np.mean(best == following)),
        **(_distribution(np.nan_to_num(entropies).clip(min=0)) or {}),
    }


def _rejects(cache: Cache) -> list[dict[str, Any]]:
    """The commonest reasons, with a few examples of each."""
    counts: Counter[str] = Counter()
    examples: dict[str, list[str]] = {}
    with cache.explaining():
        for reject in _read_rejects(cache):
            counts[reject.reason] += 1
            if counts[reject.reason] <= _EXAMPLES:
                examples.setdefault(reject.reason, []).append(str(reject))
    return [
        {"reason": reason, "count": count, "examples": examples[reason]}
        for reason, count in counts.most_common(_MOST_REASONS)
    ]


def _read_rejects(cache: Cache) -> Iterator[Reject]:
    with cache.store.open(paths.REJECTS) as stored, stored.on_disk() as file:
        folder.verify_open_file(file, folder.listed_entry(cache.manifest, paths.REJECTS))
        with file.location.open("rb") as lines:
            while line := lines.readline(_MAX_LINE_BYTES):
                try:
                    yield Reject.model_validate_json(line)
                except pydantic.ValidationError:
                    raise DamagedFileError(file.name, "has a line that is not a reject") from None


def _sample(samples: Samples, number: int, decoder: SpanDecoder) -> dict[str, Any]:
    ids, mask = (v.tolist() for v in samples.read(number, TOKEN_FIELDS, 0, _SHOWN_TOKENS).values())
    return {
        "index": number,
        "id": samples.reader.sample_id(number),
        "source": samples.sources[number],
        "tokens": int(samples.lengths[number]),
        "supervised_tokens": int(samples.supervised[number]),
        "shown_tokens": len(ids),
        "spans": decoder.spans(ids, mask),
    }
