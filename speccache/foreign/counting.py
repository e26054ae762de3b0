"""Counts the tokens of another tool's samples, which most formats reveal only when read."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from speccache.errors import DamagedFileError
from speccache.foreign.interface import ForeignCache
from speccache.threads import ThreadPool

_SCAN_THREADS = 8
_SCAN_BLOCK = 256

ReadMask = Callable[[int], NDArray[np.bool_]]


def count_lengths(
    format: str, cache: ForeignCache, read_mask: ReadMask
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each sample's tokens and supervised tokens: 0 of both, if they cannot be read."""
    folder, shape = cache.folder, (2, len(cache.ids))
    scan = functools.cache(lambda: _scan(cache, read_mask, np.zeros(shape, np.int64)))

    def save(derived: Path) -> None:
        np.save(derived / "counts.npy", scan())

    counts = None
    if len(cache.ids) > _SCAN_BLOCK:
        kind = f"{format}-lengths-{folder.declared.pad_id}"
        # Remembering them only saves time, so a home that cannot be written is no error.
        with contextlib.suppress(OSError, ValueError, EOFError):
            counts = np.load(folder.derive(kind, cache.files, save) / "counts.npy")
    if counts is None or counts.shape != shape:
        counts = scan()
    elif not scan.cache_info().currsize:
        # A sample that could not be read when the counts were saved may be readable now.
        counts = _scan(cache, read_mask, counts)
    if lost := np.count_nonzero(counts[0] == 0):
        folder.reporter.warn(
            f"{lost:,} samples of {folder.name} cannot be read. `speccache validate` lists them."
        )
    counts.flags.writeable = False
    return counts[0], counts[1]


def _scan(cache: ForeignCache, read_mask: ReadMask, counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Fill in the samples whose length is 0."""
    unknown = np.flatnonzero(counts[0] == 0)

    def count(index: int) -> None:
        with contextlib.suppress(DamagedFileError):
            mask = read_mask(index)
            counts[:, index] = len(mask), np.count_nonzero(mask)

    with ThreadPool(1 if cache.prefers_order else _SCAN_THREADS) as pool:
        for start in range(0, len(unknown), _SCAN_BLOCK):
            block = unknown[start : start + _SCAN_BLOCK].tolist()
            list(pool.map(count, block))
            cache.folder.reporter.progress("count", start + len(block), len(unknown), "samples")
    return counts
