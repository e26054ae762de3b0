"""A cache of ours as tensors."""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.codecs.device import CodeRows
from speccache.errors import DamagedCacheError
from speccache.format import paths
from speccache.format.description import SampleRecord
from speccache.format.documents import Manifest
from speccache.format.fields import Column
from speccache.reading.attachments import parse_config
from speccache.reading.blocks import view_columns
from speccache.reading.cache import Cache, OpenSample
from speccache.reading.folder import OURS
from speccache.reading.head import Head, read_head
from speccache.reading.reader import Reader
from speccache.reading.selection import Output
from speccache.reading.tensors import to_tensor
from speccache.reading.work_stealing import Share
from speccache.storage import RangeCache

_MAX_PARTS = 16


class StoredReader(Reader):
    format = OURS

    def __init__(self, cache: Cache, mmap: bool = False) -> None:
        self.cache = cache
        self.name = cache.store.name
        self.fields = cache.manifest.fields
        self.head = cache.manifest.head
        self._mmap = mmap

    @property
    def manifest(self) -> Manifest:
        return self.cache.manifest

    @property
    def digest(self) -> str:
        return self.manifest.digest

    def __len__(self) -> int:
        return len(self.cache)

    def lengths(self) -> NDArray[np.int64]:
        return self.cache.index.numbers("length")

    def supervised_counts(self) -> NDArray[np.int64]:
        return self.cache.index.numbers("supervised")

    def ids(self) -> tuple[str, ...]:
        return tuple(self.cache.index.table["id"].to_pylist())

    def sources(self) -> tuple[str, ...]:
        return self.cache.index.sources()

    def read(
        self, index: int, outputs: Mapping[str, Output], tokens: slice
    ) -> dict[str, torch.Tensor]:
        with self.cache.open_sample(index) as sample:
            start, stop, _ = tokens.indices(sample.record.length)
            tokens = slice(start, max(start, stop))
            sample = sample.expect(_columns(outputs), tokens.start, tokens.stop)
            mapped = _map_privately(sample) if self._mmap else None
            return {
                name: _read_output(sample, output, tokens, mapped)
                for name, output in outputs.items()
            }

    def read_into(
        self,
        index: int,
        outputs: Mapping[str, Output],
        targets: Mapping[str, NDArray[Any]],
        share: Share,
    ) -> None:
        with self.cache.open_sample(index) as sample:
            length = len(targets["input_ids"])
            sample = sample.expect(_columns(outputs), 0, length)

            def fill(start: int, stop: int) -> None:
                for name, output in outputs.items():
                    rows = targets[name][start:stop]
                    rows = rows if output.field.layers else rows[:, None]
                    sample.read_into(output.columns, rows, start)

            if length <= sample.record.chunks[0]:
                fill(0, length)
            else:
                share([partial(fill, *part) for part in _parts(sample.record, length)])

    @property
    def has_codes(self) -> bool:
        return all(shard.codec.name == "int8" for shard in self.manifest.shards)

    def read_codes(
        self, index: int, outputs: Mapping[str, Output], targets: Mapping[str, CodeRows]
    ) -> None:
        with self.cache.open_sample(index) as sample:
            sample = sample.expect(_columns(outputs), 0, max(map(len, targets.values())))
            for name, output in outputs.items():
                sample.decoder.read_codes(output.columns, targets[name])

    def read_head(self, *, norm_only: bool = False) -> Head:
        return read_head(self.cache, norm_only=norm_only)

    def attributes(self, index: int) -> dict[str, Any]:
        with self.cache.open_sample(index) as sample:
            return sample.record.attributes

    def target_config(self) -> str | None:
        data = self.cache.attachment(paths.CONFIG)
        if data is None:
            return None
        with self.cache.explaining():
            parse_config(data)
        return data.decode()

    def tokenizer_json(self) -> str | None:
        return self.cache.tokenizer_json()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.cache.store.address, self.cache.ranges, self._mmap, self.digest)


def _reopen(path: str, ranges: RangeCache | None, mmap: bool, digest: str) -> StoredReader:
    reader = StoredReader(Cache(path, ranges), mmap)
    if reader.digest != digest:
        raise DamagedCacheError(f"{path} holds another cache now. Open it as a new Dataset.")
    return reader


def _columns(outputs: Mapping[str, Output]) -> list[Column]:
    return [column for output in outputs.values() for column in output.columns]


def _parts(record: SampleRecord, length: int) -> Iterator[tuple[int, int]]:
    """Cut a sample's first tokens into a few runs of whole chunks."""
    starts = [first for first, _, _ in record.spans() if first < length]
    return itertools.pairwise([*starts[:: math.ceil(len(starts) / _MAX_PARTS)], length])


def _read_output(
    sample: OpenSample, output: Output, tokens: slice, mapped: NDArray[np.uint8] | None
) -> torch.Tensor:
    values = None
    # A column that serves two keys is copied for one, so that the two share no memory.
    if mapped is not None and all(c.field.name == output.field.name for c in output.columns):
        values = view_columns(sample.file, sample.record, output.columns, mapped)
    if values is None:
        values = sample.read(output.columns, tokens.start, tokens.stop)
    else:
        values = values[tokens]
    return to_tensor(output.field, values if output.field.layers else values[:, 0])


def _map_privately(sample: OpenSample) -> NDArray[np.uint8]:
    # One copy-on-write map per read keeps writes to itself. Unlike Python's mmap, torch's
    # holds no descriptor, so a caller can keep any number of samples.
    with sample.file.on_disk() as file:
        whole = torch.from_file(
            file.utf8_path, shared=False, size=file.size, dtype=torch.uint8, device="cpu"
        )
    return whole.numpy()
