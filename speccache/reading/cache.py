"""A complete cache, read as numpy arrays. It holds no file open between reads."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.description import SampleRecord
from speccache.format.fields import Column, columns_of
from speccache.reading import blocks, folder
from speccache.reading.attachments import unpack_tokenizer
from speccache.reading.coded import Decoder
from speccache.reading.description import read_record
from speccache.reading.index import Index
from speccache.storage import File, RangeCache, open_store


@dataclass(frozen=True)
class OpenSample:
    file: File
    record: SampleRecord

    def expect(self, columns: Sequence[Column], start: int, stop: int) -> "OpenSample":
        """Ask the storage for all these values at once, and return the sample to read them from."""
        wanted = blocks.blocks_of(self.record, columns, start, stop)
        file = self.file.expect(wanted)
        return self if file is self.file else OpenSample(file, self.record)

    def read(
        self, columns: Sequence[Column], start: int = 0, stop: int | None = None
    ) -> NDArray[Any]:
        """Return columns of one shape as [tokens, columns, ...], in the dtype that carries them."""
        field = columns[0].field
        stop = self.record.length if stop is None else stop
        out = np.empty((stop - start, len(columns), *field.shape), field.carrier)
        self.read_into(columns, out, start)
        return out

    def read_into(self, columns: Sequence[Column], out: NDArray[Any], start: int = 0) -> None:
        if self.record.codec == "raw":
            blocks.read_columns(self.file, self.record, columns, out, start)
        else:
            self.decoder.read(columns, out, start)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.file, self.record)

    def column(self, column: Column) -> NDArray[Any]:
        return self.expect([column], 0, self.record.length).read([column])[:, 0]


class Cache:
    def __init__(self, location: str | os.PathLike[str], ranges: RangeCache | None = None) -> None:
        self.store = open_store(location, ranges)
        self.ranges = ranges
        with self.explaining():
            self.manifest = folder.read_manifest(self.store)
            folder.require_all_files(self.store, self.manifest)
            self.index = Index(self.store, self.manifest)
        self.fields = {field.name: field for field in self.manifest.fields}
        self.columns = columns_of(self.manifest.fields)

    def __len__(self) -> int:
        return len(self.index)

    @contextlib.contextmanager
    def explaining(self, sample: int | None = None) -> Iterator[None]:
        """Give any damage met inside its folder, its sample and a remedy."""
        try:
            yield
        except DamagedFileError as error:
            if sample is not None:
                name = f"sample {sample} ({self.index.cell('id', sample)!r})"
                error = DamagedFileError(error.file, f"{name}: {error.cause}")
            raise folder.damage_error(self.store, error) from None

    @contextlib.contextmanager
    def open_sample(self, sample: int) -> Iterator[OpenSample]:
        number, length, place = self.index.locate(sample)
        shard = self.manifest.shards[number]
        try:
            with self.store.open(shard.path, shard.bytes) as file:
                file.require_size(shard.bytes)
                record = read_record(file, place)
                blocks.check_record(file, record, self.columns.values())
                if record.length != length:
                    raise DamagedFileError(paths.INDEX, "gives another length than the shard")
                if record.codec != shard.codec.name:
                    raise DamagedFileError(file.name, "the sample's record names another codec")
                yield OpenSample(file, record)
        except (DamagedFileError, OSError):
            # Entered only now, since every read passes here.
            with self.explaining(sample), folder.reading(self.store, shard.path):
                raise

    def attachment(self, path: str) -> bytes | None:
        """Return a checked file that not every cache has, such as the target's config."""
        if self.manifest.file(path) is None:
            return None
        with self.explaining():
            return folder.read_listed(self.store, self.manifest, path)

    def tokenizer_json(self) -> str | None:
        packed = self.attachment(paths.TOKENIZER)
        if packed is None:
            return None
        with self.explaining():
            return unpack_tokenizer(packed)
