"""The index: a row per sample, so that opening a cache touches no shard."""

import sys
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.arrow import INDEX_SCHEMA
from speccache.format.documents import Manifest
from speccache.format.fields import columns_of
from speccache.format.limits import MAX_SAMPLE_BYTES, MAX_SAMPLE_TOKENS, MAX_TEXT_LENGTH
from speccache.reading.arrow_file import MALFORMED, open_arrow, require_plain
from speccache.reading.description import RecordLocation, ShardDescription
from speccache.reading.folder import read_listed
from speccache.reading.shard import require_bounded
from speccache.storage import MemoryFile, Store

_FRAMING_BYTES = 1 << 20
# Two texts at four bytes a character, and the numbers and framing of a batch of one row.
_MAX_ROW_BYTES = 8 * MAX_TEXT_LENGTH + 1024
_LOCATION = {
    "shard": "u4",
    "length": "u4",
    "record_offset": "u8",
    "record_size": "u4",
    "record_checksum": "V8",
}


class Index:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        limit = _FRAMING_BYTES + _MAX_ROW_BYTES * manifest.totals.samples
        self.table = parse_index(read_listed(store, manifest, paths.INDEX, limit))
        counts = [shard.samples for shard in manifest.shards]
        if not len(self.table) == manifest.totals.samples == sum(counts) or not np.array_equal(
            self.numbers("shard"), np.repeat(np.arange(len(counts)), counts)
        ):
            raise DamagedFileError(paths.INDEX, "does not list the manifest's samples")
        lengths = self.numbers("length")
        fits = (lengths > 0) & (lengths <= MAX_SAMPLE_TOKENS)
        if not (fits & (self.numbers("supervised") <= lengths)).all():
            raise DamagedFileError(paths.INDEX, "gives a sample an impossible length")
        # A Loader makes room for a batch by these lengths, before it opens a shard.
        columns = columns_of(manifest.fields).values()
        is_large = lengths * sum(column.token_bytes for column in columns) > MAX_SAMPLE_BYTES
        shards = self.numbers("shard")[is_large].tolist()
        for shard, tokens in dict(
            sorted(zip(shards, lengths[is_large].tolist(), strict=True))
        ).items():
            with store.open(manifest.shards[shard].path, manifest.shards[shard].bytes) as file:
                require_bounded(file, tokens, columns)
        self._columns = dict(zip(self.table.column_names, self.table.columns, strict=True))

    def __len__(self) -> int:
        return len(self.table)

    def cell(self, column: str, sample: int) -> Any:
        return self._columns[column][sample].as_py()

    def locate(self, sample: int) -> tuple[int, int, RecordLocation]:
        """Return a sample's shard, its length and its record's location."""
        shard, length, offset, size, checksum = self._locations.item(sample)
        return shard, length, RecordLocation(offset, size, checksum.hex())

    @cached_property
    def _locations(self) -> NDArray[Any]:
        # Every read asks, and one row of these is quicker than five Arrow scalars.
        rows = np.empty(len(self), list(_LOCATION.items()))
        for name, dtype in _LOCATION.items():
            rows[name] = self._array(name, np.dtype(dtype))
        return rows

    def sources(self) -> tuple[str, ...]:
        parts = self.table["source"].chunks
        return tuple(sys.intern(name) for part in parts for name in part.to_pylist())

    def numbers(self, column: str) -> NDArray[np.int64]:
        """Return an integer column, read-only."""
        dtype = np.dtype(f"u{self.table[column].type.byte_width}")
        values = self._array(column, dtype).astype(np.int64)
        values.flags.writeable = False
        return values

    def _array(self, column: str, dtype: np.dtype[Any]) -> NDArray[Any]:
        # Not to_numpy, which imports pandas wherever that is installed.
        parts = [
            np.frombuffer(chunk.buffers()[1], dtype, len(chunk), chunk.offset * dtype.itemsize)
            for chunk in self.table[column].chunks
            if len(chunk)
        ]
        return np.concatenate([np.empty(0, dtype), *parts])


def parse_index(data: bytes, schema: pa.Schema = INDEX_SCHEMA) -> pa.Table:
    require_plain(MemoryFile(paths.INDEX, data))
    try:
        reader = open_arrow(pa.py_buffer(data))
        if reader.schema != schema:
            raise DamagedFileError(paths.INDEX, "does not have the index's schema")
        table = reader.read_all()
        table.validate(full=True)
    except MALFORMED as error:
        raise DamagedFileError(paths.INDEX, f"is not a valid Arrow file ({error})") from None
    if any(column.null_count for column in table.columns):
        raise DamagedFileError(paths.INDEX, "does not have the index's schema")
    return table


def index_rows(description: ShardDescription, shard: int) -> list[dict[str, Any]]:
    """Return the rows that the index has for one shard."""
    return [
        {
            "id": record.id,
            "source": record.source,
            "length": record.length,
            "supervised": record.supervised,
            "hash": bytes.fromhex(record.hash),
            "shard": shard,
            "record_offset": location.offset,
            "record_size": location.size,
            "record_checksum": bytes.fromhex(location.checksum),
        }
        for record, location in zip(description.records, description.locations, strict=True)
    ]
