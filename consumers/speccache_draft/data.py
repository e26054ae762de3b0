"""The caches of a run, their weights, and their split into training and validation samples."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from speccache import Dataset, NotACacheError, UsageError
from speccache_draft.settings import TrainSettings


class TrainingData:
    """Each list has one entry for each `--cache`."""

    def __init__(self, settings: TrainSettings, caches: Sequence[Dataset] = ()) -> None:
        self._settings = settings
        self.caches = list(caches or map(open_cache, settings.cache))
        #: A draft takes its sizes, embedding and head from this one.
        self.first = self.caches[0]
        self.weights = settings.cache_weights or (1.0,) * len(self.caches)
        self.digest = ",".join(cache.manifest.digest for cache in self.caches)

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
