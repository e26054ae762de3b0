"""Finds exact repeats: samples that have the token ids and loss mask of an earlier one."""

import contextlib
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from speccache.errors import DamagedCacheError
from speccache.reading.cache import Cache
from speccache.reading.reader import Reader
from speccache.reporting import Reporter
from speccache.storage.locations import is_url

# So that `inspect` stays quick, it reads the tokens of at most this many samples.
_MOST_READS, _MOST_READS_AT_A_URL = 20_000, 500


def find_repeats(
    reader: Reader, samples: NDArray[np.int64], reporter: Reporter
) -> NDArray[np.bool_]:
    """Mark the repeats among these samples. One that cannot be read is no repeat."""

    def token_hash(index: int) -> int:
        with contextlib.suppress(DamagedCacheError):
            ids, mask, _ = reader.read_tokens(index)
            return xxhash.xxh3_64_intdigest(ids.astype("<i8").tobytes() + mask.tobytes())
        return index

    def progress(done: int) -> None:
        reporter.progress("find repeats", done, len(alike), "samples")

    alike = _of_shared_size(reader, samples)
    hashes = reader.scan(token_hash, samples[alike], progress)
    repeats = np.zeros(len(samples), np.bool_)
    repeats[np.delete(alike, np.unique(hashes, return_index=True)[1])] = True
    return repeats


def count_repeats(reader: Reader) -> dict[str, Any]:
    """Count the repeats, or in a large cache only those that the index shows."""
    samples = np.arange(len(reader))
    most = _MOST_READS_AT_A_URL if is_url(reader.name) else _MOST_READS
    if len(_of_shared_size(reader, samples)) <= most:
        return {"samples": int(find_repeats(reader, samples, Reporter()).sum()), "exact": True}
    # Equal values imply equal tokens, but the bits of a repeat's values can vary with its batch.
    distinct = (
        len(reader.index.table["hash"].unique()) if isinstance(reader, Cache) else len(reader)
    )
    return {"samples": len(reader) - distinct, "exact": False}


def _of_shared_size(reader: Reader, samples: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the positions of the samples that have another's length and supervised count."""
    sizes = (reader.lengths() << 32 | reader.supervised_counts())[samples]
    _, kinds, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    return np.flatnonzero(counts[kinds] > 1)
