"""Choosing how the checks read a cache. One of ours needs no torch."""

import os
from typing import TYPE_CHECKING

from speccache.checks.cache_samples import CacheSamples
from speccache.checks.samples import Samples
from speccache.foreign.declared import Declared
from speccache.foreign.finding import is_foreign
from speccache.reading.cache import Cache

if TYPE_CHECKING:
    from speccache.dataset import Dataset


def open_samples(
    cache: "Dataset | str | os.PathLike[str]", declared: Declared | None = None
) -> Samples:
    declared = declared or Declared()
    if isinstance(cache, str | os.PathLike) and not is_foreign(cache, declared):
        return CacheSamples(Cache(cache))
    from speccache.checks.dataset_samples import DatasetSamples, open_quietly

    if isinstance(cache, str | os.PathLike):
        cache = open_quietly(cache, declared)
    return DatasetSamples(cache)
