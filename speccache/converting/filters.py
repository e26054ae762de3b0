"""Chooses the samples of a conversion by source, length, id or share."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from speccache.dataset import Dataset
from speccache.errors import UsageError
from speccache.reading.conversations import checked_share, in_share, split_id
from speccache.reporting import name_some
from speccache.text import read_text

Names = Iterable[str] | str | None
_MAX_IDS_FILE_CHARACTERS = 1 << 30


@dataclass(frozen=True)
class Filters:
    """A sample is kept if it passes all that are given. Each is a flag of `convert`."""

    sources: Names
    min_tokens: int | None
    max_tokens: int | None
    ids: Names
    ids_file: str | os.PathLike[str] | None
    share: float | None
    drop_share: float | None
    seed: int | None

    def __post_init__(self) -> None:
        for flag, value in (("--min-tokens", self.min_tokens), ("--max-tokens", self.max_tokens)):
            if value is not None and not (isinstance(value, int | np.integer) and value > 0):
                raise UsageError(f"{flag} takes a whole number from 1 up, not {value!r}.")
        if self.share is not None and self.drop_share is not None:
            raise UsageError("Give either --share or --drop-share.")
        if self.seed is not None and self.share is None and self.drop_share is None:
            raise UsageError("--seed has no effect without --share or --drop-share.")

    def apply(self, dataset: Dataset, samples: NDArray[np.int64]) -> NDArray[np.int64]:
        def keep(flag: str, passes: NDArray[np.bool_]) -> NDArray[np.int64]:
            if not passes.any():
                raise UsageError(
                    f"{flag} leaves none of the {len(samples):,} samples that are chosen so far. "
                    "`speccache inspect --html` shows the cache's sources and lengths."
                )
            return samples[passes]

        if self.sources is not None:
            samples = keep("--sources", self._has_source(dataset)[samples])
        if self.ids is not None or self.ids_file is not None:
            samples = keep("--ids", self._has_id(dataset)[samples])
        if self.min_tokens is not None:
            samples = keep("--min-tokens", dataset.lengths[samples] >= self.min_tokens)
        if self.max_tokens is not None:
            samples = keep("--max-tokens", dataset.lengths[samples] <= self.max_tokens)
        for flag, given in (("--share", self.share), ("--drop-share", self.drop_share)):
            if given is not None:
                share, seed = checked_share(given, self.seed or 0)
                drawn = in_share(dataset._conversations.hashes(samples), share, seed)
                samples = keep(flag, drawn if flag == "--share" else ~drawn)
        return samples

    def _has_source(self, dataset: Dataset) -> NDArray[np.bool_]:
        known = set(dataset.sources)
        wanted = _names(self.sources, known)
        if unknown := sorted(wanted - known):
            raise UsageError(
                f"--sources names {unknown[0]!r}, which no sample has. The sources are: "
                f"{name_some(map(repr, sorted(known)), 16)}."
            )
        return np.array([source in wanted for source in dataset.sources])

    def _has_id(self, dataset: Dataset) -> NDArray[np.bool_]:
        """A conversation's id stands for all its turns."""
        stems = [split_id(name)[0] for name in dataset.ids]
        known = {*dataset.ids, *stems}
        wanted = _names(self.ids, known)
        if self.ids_file is not None:
            path, most = os.fspath(self.ids_file), _MAX_IDS_FILE_CHARACTERS
            lines = read_text(path, what="list of ids", max_characters=most).split("\n")
            wanted |= {line if line in known else line.strip() for line in lines if line.strip()}
        if unknown := sorted(wanted - known):
            raise UsageError(
                f"No sample has {len(unknown):,} of the given ids: {name_some(map(repr, unknown))}."
                f" The cache's ids look like {dataset.ids[0]!r}, and a file takes one on each line."
            )
        return np.array(
            [n in wanted or s in wanted for n, s in zip(dataset.ids, stems, strict=True)]
        )


def _names(given: Names, known: set[str]) -> set[str]:
    """Split lists at their commas, unless the whole text is a name."""
    names = set()
    for text in map(str, [given] if isinstance(given, str) else () if given is None else given):
        names |= {text} if text in known else {part.strip() for part in text.split(",")}
    return names
