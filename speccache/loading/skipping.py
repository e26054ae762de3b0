"""Skips corrupt samples. A rank loses no step, so it does not have to tell the others."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from speccache.errors import DamagedCacheError
from speccache.loading.order import Numbers

Batch = TypeVar("Batch")

_DEFAULT_RATE = 0.1
# A rank with few samples can meet several damaged ones by chance.
_ALWAYS_ALLOWED = 8
_MAX_STAND_INS = 64
_log = logging.getLogger("speccache")


class DamagedSamplesError(Exception):
    """The samples of one batch that could not be read, in the batch's order."""

    def __init__(self, errors: dict[int, DamagedCacheError]) -> None:
        self.errors = errors


def skip_limit(rate: float | None, samples: int, world_size: int) -> int:
    """Return how many samples one rank may skip in an epoch that has `samples` on all ranks."""
    own = -(-samples // world_size)
    if rate is None:
        return max(int(_DEFAULT_RATE * own), min(_ALWAYS_ALLOWED, samples // 2))
    return int(round(rate * own, 6))


class Skipper:
    """Leaves damaged samples out of the batches of one pass. The next pass tries them again.

    `pool` is where a stand-in may come from: shuffled, since damage comes a shard at a time.
    `causes` outlasts the pass, and holds each sample whose latest read failed.
    """

    def __init__(self, pool: Numbers, causes: dict[int, str], limit: int) -> None:
        self._pool = pool
        self._causes = causes
        self._limit = limit
        self._lock = threading.Lock()
        self._failed: dict[int, str] = {}
        self._skipped = 0

    def assemble(self, samples: Numbers, assemble: Callable[[Numbers], Batch]) -> Batch:
        for candidates in itertools.chain([samples], self._stand_ins(int(samples[0]))):
            while rest := [sample for sample in candidates.tolist() if sample not in self._failed]:
                try:
                    batch = assemble(np.array(rest))
                except DamagedSamplesError as damage:
                    self._note(damage.errors)
                else:
                    for sample in rest:
                        self._causes.pop(sample, None)
                    return batch
        raise DamagedCacheError(
            "A batch is damaged, and so is each sample that was tried in its place. "
            f"{self._failed[int(samples[0])]}"
        )

    def count(self, samples: Numbers) -> None:
        """Count a step's losses as it is handed out, so that reading ahead decides nothing."""
        lost = [sample for sample in samples.tolist() if sample in self._failed]
        self._skipped += len(lost)
        if self._skipped > self._limit:
            raise DamagedCacheError(
                f"{self._skipped:,} of this rank's samples are damaged in this epoch, and "
                f"skip_damaged allows {self._limit:,}. Repair the cache, or raise max_skip_rate. "
                f"The latest: {self._failed[lost[-1]]}"
            )

    def _stand_ins(self, sample: int) -> Iterator[Numbers]:
        for turn in range(min(_MAX_STAND_INS, len(self._pool))):
            yield self._pool[[(sample + turn) % len(self._pool)]]

    def _note(self, errors: dict[int, DamagedCacheError]) -> None:
        with self._lock:
            for sample, error in errors.items():
                is_new = sample not in self._causes
                self._failed[sample] = self._causes[sample] = str(error)
                if is_new:
                    _log.warning(
                        "Skipping a damaged sample (%d so far): %s", len(self._causes), error
                    )
