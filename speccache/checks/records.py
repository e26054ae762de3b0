"""Reads the samples' records from evenly spread shards, for statistics that need no tensor."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from speccache.checks.samples import spread
from speccache.errors import DamagedFileError
from speccache.format.description import SampleRecord
from speccache.reading.description import read_description
from speccache.storage import Store

# So many records are read, in this range of shards.
_RECORDS, _LEAST_SHARDS, _MOST_SHARDS = 20_000, 4, 64
_READS_AT_ONCE = 4


def sample_records(store: Store, shards: Mapping[str, int]) -> Iterator[Sequence[SampleRecord]]:
    """Yield the records of each chosen shard that is intact. `shards` has each one's samples."""
    paths = [path for path, samples in shards.items() if samples]
    wanted = _RECORDS * len(paths) // max(1, sum(shards.values()))
    chosen = [paths[n] for n in spread(len(paths), min(max(wanted, _LEAST_SHARDS), _MOST_SHARDS))]

    def read(path: str) -> Sequence[SampleRecord]:
        try:
            with store.open(path) as file:
                return read_description(file).records
        except DamagedFileError:  # That is for `validate` to report.
            return ()

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        yield from filter(None, pool.map(read, chosen))
