"""Reads a complete speccache cache: the index locates a sample, and `ShardReader` reads it."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from speccache.errors import DamagedCacheError, DamagedFileError, UsageError
from speccache.format import paths
from speccache.format.documents import numbered_id
from speccache.format.fields import columns_of
from speccache.reading import folder
from speccache.reading.attachments import parse_config, unpack_tokenizer
from speccache.reading.description import read_record
from speccache.reading.head_arrays import Array, map_weights
from speccache.reading.index import Index
from speccache.reading.reader import Reader, reopen
from speccache.reading.sample import SampleReader
from speccache.reading.selection import Output
from speccache.reading.shard import ShardReader
from speccache.reading.work_stealing import Share
from speccache.storage import File, RangeCache, open_snapshot

if TYPE_CHECKING:
    from speccache.codecs.device import CodeRows
    from speccache.reading.head import Head


class Cache(Reader):
    """It keeps no file open between reads. Only `mmap` and `read_head` need torch."""

    format = folder.OURS

    def __init__(
        self, location: str | os.PathLike[str], ranges: RangeCache | None = None, mmap: bool = False
    ) -> None:
        self.store = open_snapshot(location, ranges)
        self._ranges, self._mmap = ranges, mmap
        with self.explaining():
            self.manifest = manifest = folder.read_manifest(self.store)
            folder.require_all_files(self.store, manifest)
            self.index = Index(self.store, manifest)
        self.name, self.digest = self.store.name, manifest.digest
        self.fields, self.head = manifest.fields, manifest.head
        self.columns = columns_of(manifest.fields)
        numbers = {plan.id: number for number, plan in enumerate(manifest.plans)}
        self._shard_plans = [numbers[shard.plan] for shard in manifest.shards]
        self.has_codes = all(shard.codec.name == "int8" for shard in manifest.shards)

    def __len__(self) -> int:
        return len(self.index)

    def lengths(self) -> NDArray[np.int64]:
        return self.index.numbers("length")

    def supervised_counts(self) -> NDArray[np.int64]:
        return self.index.numbers("supervised")

    def ids(self) -> tuple[str, ...]:
        ids = self.index.table["id"].to_pylist()
        if self.manifest.numbered_ids:
            return tuple(map(numbered_id, self.plan_numbers().tolist(), ids))
        return tuple(ids)

    def sources(self) -> tuple[str, ...]:
        return self.index.sources()

    def sample_id(self, index: int) -> str:
        name, shard = str(self.index.cell("id", index)), self.index.cell("shard", index)
        return numbered_id(self._shard_plans[shard], name) if self.manifest.numbered_ids else name

    def plan_numbers(self) -> NDArray[np.int64]:
        return np.array(self._shard_plans, np.int64)[self.index.numbers("shard")]

    def shard_numbers(self) -> NDArray[np.int64]:
        return self.index.numbers("shard")

    def shard_of(self, index: int) -> str:
        return self.manifest.shards[int(self.index.cell("shard", index))].path

    def damage_error(self, error: DamagedFileError) -> DamagedCacheError:
        return folder.damage_error(self.store, error)

    @contextlib.contextmanager
    def open_sample(self, index: int) -> Iterator[SampleReader]:
        number, length, location = self.index.locate(index)
        entry = self.manifest.shards[number]
        try:
            with self.store.open(entry.path, entry.bytes) as file:
                file.require_size(entry.bytes)
                shard = ShardReader(file, self.columns, entry.codec.name)
                sample = shard.sample(read_record(file, location))
                if sample.record.length != length:
                    raise DamagedFileError(paths.INDEX, "gives another length than the shard")
                yield sample
        except (DamagedFileError, OSError):
            # These are entered only after a failure, to keep them off the hot path.
            with self.explaining(index), folder.reading(self.store, entry.path):
                raise

    def read(
        self, index: int, outputs: Mapping[str, Output], tokens: slice
    ) -> dict[str, NDArray[Any]]:
        with self.open_sample(index) as sample:
            return sample.read(outputs, tokens, _map_privately(sample.file) if self._mmap else None)

    def read_into(
        self,
        index: int,
        outputs: Mapping[str, Output],
        targets: Mapping[str, NDArray[Any]],
        share: Share,
    ) -> None:
        with self.open_sample(index) as sample:
            sample.fill(outputs, targets, share)

    def read_codes(
        self, index: int, outputs: Mapping[str, Output], targets: Mapping[str, "CodeRows"]
    ) -> None:
        with self.open_sample(index) as sample:
            sample.fill_codes(outputs, targets)

    def read_tokens(self, index: int) -> tuple[NDArray[Any], NDArray[np.bool_], dict[str, Any]]:
        with self.open_sample(index) as sample:
            return (*sample.ids_and_mask(), sample.record.attributes)

    def attributes(self, index: int) -> dict[str, Any]:
        with self.open_sample(index) as sample:
            return sample.record.attributes

    @contextlib.contextmanager
    def open_weights(self, *, verify: bool = True) -> Iterator[dict[str, Array]]:
        """Memory-map the head's weights. Verifying their checksum reads all of them."""
        with (
            folder.reading(self.store, paths.WEIGHTS),
            self.store.open(paths.WEIGHTS) as stored,
            stored.on_disk() as file,
        ):
            if verify:
                with self.explaining():
                    folder.verify_open_file(file, folder.listed_entry(self.manifest, paths.WEIGHTS))
            yield map_weights(self.manifest, file)

    def read_head(self, *, norm_only: bool = False) -> "Head":
        from speccache.reading.head import load_head

        if self.head is None:
            raise UsageError(f"{self.name} does not carry the target's head.")
        with self.explaining(), self.open_weights() as arrays:
            return load_head(self.head, arrays, norm_only=norm_only)

    def attachment(self, path: str) -> bytes | None:
        """Return an optional file after verifying it, such as the target's config."""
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

    def target_config(self) -> str | None:
        data = self.attachment(paths.CONFIG)
        if data is None:
            return None
        with self.explaining():
            parse_config(data)
        return data.decode()

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (Cache, self.digest, self.store.address, self._ranges, self._mmap)


def _map_privately(shard: File) -> NDArray[np.uint8]:
    import torch

    # Each read gets a copy-on-write map, so a caller's writes reach no other sample. Unlike
    # Python's mmap, torch's holds no descriptor, so a caller can keep any number of samples.
    with shard.on_disk() as file:
        whole = torch.from_file(
            file.utf8_path, shared=False, size=file.size, dtype=torch.uint8, device="cpu"
        )
    return whole.numpy()
