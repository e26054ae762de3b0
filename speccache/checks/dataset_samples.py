"""Any cache that `Dataset` opens, a peer's too, for the checks of meaning."""

import contextlib
import os
from collections.abc import Collection, Sequence
from typing import Any

import torch

from speccache.checks.head_arrays import Array, HeadArrays
from speccache.checks.samples import Rows, Samples
from speccache.dataset import Dataset
from speccache.errors import WHOLE_CACHE
from speccache.foreign.declared import Declared
from speccache.foreign.reader import ForeignReader
from speccache.reading.head import Head
from speccache.reading.tensors import as_array
from speccache.reporting import Reporter


class DatasetSamples(Samples):
    def __init__(self, dataset: Dataset) -> None:
        name = dataset._reader.name
        super().__init__(name, dataset.manifest, dataset.lengths, dataset.supervised_counts)
        self._dataset = dataset
        self._selections: dict[tuple[str, ...], Dataset] = {}

    def read(
        self, number: int, names: Collection[str], start: int = 0, stop: int | None = None
    ) -> Rows:
        fields = tuple(dict.fromkeys(self.columns[name].field.name for name in names))
        if fields not in self._selections:
            self._selections[fields] = self._dataset.select(fields)
        sample = self._selections[fields].read(number, start, stop)
        rows = {}
        for column in (self.columns[name] for name in names):
            values = sample[column.field.name]
            if column.field.layers:
                values = values[:, column.field.layers.index(column.layer)]
            rows[column.name] = plain(values)
        return rows

    def sample_id(self, number: int) -> str:
        return self._dataset.ids[number]

    def attributes(self, number: int) -> dict[str, Any]:
        return self._dataset.attributes(number)

    def file_of(self, number: int) -> str:
        return WHOLE_CACHE

    @property
    def sources(self) -> Sequence[str]:
        return self._dataset.sources

    def tokenizer_json(self) -> str | None:
        return self._dataset.tokenizer_json

    def head(
        self, *, verified: bool = False
    ) -> contextlib.AbstractContextManager[HeadArrays | None]:
        has_head = self.manifest.head is not None
        return contextlib.nullcontext(head_arrays(self._dataset.head) if has_head else None)


class _Quiet(Reporter):
    def warn(self, message: str) -> None:
        pass


def open_quietly(path: str | os.PathLike[str], declared: Declared) -> Dataset:
    """Open another tool's cache without its warnings, which `validate` and `inspect` list."""
    return Dataset._over(ForeignReader(path, declared, _Quiet()), None, None)


def plain(values: torch.Tensor) -> Array:
    if values.dtype != torch.bool:
        values = values.to(torch.float32 if values.is_floating_point() else torch.int64)
    return values.cpu().numpy()


def head_arrays(head: Head) -> HeadArrays:
    tensors = head.tensors().items()
    return HeadArrays(head.info, {name: as_array(tensor.cpu()) for name, tensor in tensors})
