"""Computes an epoch's deterministic order of samples. It does not depend on the number of ranks."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from speccache.errors import UsageError
from speccache.reporting import name_some

Numbers = NDArray[np.int64]

_MAX_EPOCH_SAMPLES = 2**31


def permutation(count: int, *key: object) -> Numbers:
    """Sort by SplitMix64 hashes. Unlike a generator, that is the same in every numpy version."""
    start = xxhash.xxh3_64_intdigest(":".join(map(str, key)).encode())
    hashes = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    # The hash is one to one, so there are no ties for an unstable sort to break.
    return np.argsort(hashes)


class Mixture:
    """The samples that a limit leaves, each as often as its source's weight says."""

    def __init__(
        self,
        count: int,
        sources: Sequence[str],
        weights: Mapping[str, float],
        limit: int | None,
        seed: int,
    ) -> None:
        self._seed = seed
        self._kept = (
            np.arange(count)
            if limit is None
            else np.sort(permutation(count, seed, "limit")[:limit])
        )
        #: For each weighted source: its weight, and its indices in `_kept`, shuffled once.
        self._weighted: list[tuple[float, Numbers]] = []
        if not weights:
            return
        codes = {name: code for code, name in enumerate(dict.fromkeys(sources))}
        kept_codes = np.fromiter(map(codes.__getitem__, sources), np.int64, count)[self._kept]
        by_source = np.argsort(kept_codes, kind="stable")
        starts = np.searchsorted(kept_codes[by_source], np.arange(len(codes) + 1)).tolist()
        for name, weight in weights.items():
            if name not in codes:
                raise UsageError(
                    f"`weights` names the source {name!r}, which no sample has. "
                    f"The sources are: {name_some(map(repr, codes), 16)}."
                )
            indices = by_source[starts[codes[name]] : starts[codes[name] + 1]]
            self._weighted.append(
                (weight, indices[permutation(len(indices), seed, "source", name)])
            )
        if sum(weight * len(indices) for weight, indices in self._weighted) > _MAX_EPOCH_SAMPLES:
            raise UsageError(
                f"These `weights` make an epoch of over {_MAX_EPOCH_SAMPLES:,} samples. A weight "
                "is how often an epoch holds each sample of a source, so scale them all down."
            )

    def order(self, epoch: int, *, shuffle: bool) -> Numbers:
        samples = self._kept
        if self._weighted:
            repeats = np.ones(len(samples), np.int64)
            for weight, indices in self._weighted:
                # The fraction moves on each epoch, so that all of a source's samples take turns.
                total = math.floor(weight * len(indices) + 0.5)
                whole, extra = divmod(total, max(1, len(indices)))
                repeats[indices] = whole
                repeats[np.roll(indices, -epoch * extra % max(1, len(indices)))[:extra]] += 1
            samples = np.repeat(samples, repeats)
        return (
            samples[permutation(len(samples), self._seed, "epoch", epoch)] if shuffle else samples
        )
