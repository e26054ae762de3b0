"""A cache of ours for the checks of meaning, read without torch."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from speccache.checks.head_arrays import HeadArrays
from speccache.checks.samples import Rows, Samples
from speccache.format import paths
from speccache.format.values import to_float32
from speccache.reading.cache import Cache
from speccache.reading.folder import listed_entry, reading, verify_open_file


class CacheSamples(Samples):
    def __init__(self, cache: Cache) -> None:
        counts = map(cache.index.numbers, ("length", "supervised"))
        super().__init__(cache.store.name, cache.manifest, *counts)
        self.cache = cache

    def read(
        self, number: int, names: Collection[str], start: int = 0, stop: int | None = None
    ) -> Rows:
        columns = [self.cache.columns[name] for name in names]
        rows: Rows = {}
        with self.cache.open_sample(number) as sample:
            start, stop, _ = slice(start, stop).indices(sample.record.length)
            sample = sample.expect(columns, start, stop)
            for column in columns:
                values, kind = sample.read([column], start, stop)[:, 0], column.field.kind
                if kind == "float":
                    rows[column.name] = to_float32(column.field, values)
                else:
                    rows[column.name] = values.astype(bool if kind == "bool" else np.int64)
        return rows

    def sample_id(self, number: int) -> str:
        return str(self.cache.index.cell("id", number))

    def attributes(self, number: int) -> dict[str, Any]:
        with self.cache.open_sample(number) as sample:
            return sample.record.attributes

    def file_of(self, number: int) -> str:
        return self.manifest.shards[int(self.cache.index.cell("shard", number))].path

    @cached_property
    def sources(self) -> Sequence[str]:
        return self.cache.index.sources()

    def tokenizer_json(self) -> str | None:
        return self.cache.tokenizer_json()

    @contextlib.contextmanager
    def head(self, *, verified: bool = False) -> Iterator[HeadArrays | None]:
        if self.manifest.head is None:
            yield None
            return
        store = self.cache.store
        with (
            reading(store, paths.WEIGHTS),
            store.open(paths.WEIGHTS) as stored,
            stored.on_disk() as file,
        ):
            if not verified:
                with self.cache.explaining():
                    verify_open_file(file, listed_entry(self.manifest, paths.WEIGHTS))
            yield HeadArrays.from_file(self.manifest, file)
