"""The caches of a run, their weights, and their split into training and validation samples."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from speccache import Dataset, NotACacheError, UsageError
from speccache_draft.settings import TrainSettings


class TrainingData:
    """Each list has one entry for each `--cache`."""

    def __init__(self, settings: TrainSettings, caches: Sequence[Dataset] = ()) -> None:
        self._settings = settings
        self.caches = list(caches or _open_caches(settings))
        #: A draft takes its sizes, embedding and head from this one.
        self.first = self.caches[0]
        self.weights = settings.cache_weights or (1.0,) * len(self.caches)
        self.shuffle_shards = settings.shuffle_shards or self.first.shuffle_shards
        self.digest = ",".join(identify(cache, self.shuffle_shards) for cache in self.caches)

    @property
    def for_vocabulary(self) -> list[Dataset]:
        """A running capture has only its first shards, and a finished one must give the same."""
        if self.shuffle_shards is None:
            return self.train
        return [part.first_shards(self.shuffle_shards) for part in self.train]

    @property
    def train(self) -> list[Dataset]:
        return [train for train, _ in self._splits] or self.caches

    @property
    def validation(self) -> list[Dataset]:
        """Empty without `--validation-share`."""
        return [validation for _, validation in self._splits]

    @cached_property
    def _splits(self) -> list[tuple[Dataset, Dataset]]:
        if (share := self._settings.validation_share) is None:
            return []
        splits = []
        for path, cache in zip(self._settings.cache, self.caches, strict=True):
            try:
                # Not by --seed, so that the runs of a sweep are validated on the same samples.
                splits.append(cache.split(share, seed=0))
            except UsageError:
                raise UsageError(
                    f"--validation-share {share:g} holds out none or all of the {len(cache):,} "
                    f"samples of {path}. Give a share that is nearer to 0.5, or a cache of more "
                    "conversations."
                ) from None
        return splits


def identify(cache: Dataset, shuffle_shards: int | None) -> str:
    """A capture that may be followed has no digest yet, so its plan stands for it."""
    manifest = cache.manifest
    return "+".join(plan.id for plan in manifest.plans) if shuffle_shards else manifest.digest


def _open_caches(settings: TrainSettings) -> list[Dataset]:
    if not settings.follow:
        return list(map(open_cache, settings.cache))
    # The same run has the same name after a restart, and so keeps its position in the window.
    out = Path(settings.out).resolve()
    name = re.sub(r"[^A-Za-z0-9_]+", "_", out.name)[:64]
    name += "-" + hashlib.sha256(bytes(out)).hexdigest()[:6]
    if settings.follow_timeout is None:
        return [Dataset(settings.cache[0], follow=name)]
    return [Dataset(settings.cache[0], follow=name, follow_timeout=settings.follow_timeout)]


def open_cache(path: str) -> Dataset:
    try:
        return Dataset(path, source_format="speccache")
    except NotACacheError:
        if not Path(path).is_dir():
            raise
        raise NotACacheError(
            f"{path} is not a speccache cache. Give the --out of a capture. Another tool's cache "
            "must first go through `speccache convert --model`."
        ) from None
