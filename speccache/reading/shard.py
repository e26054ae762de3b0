"""The one reader of a shard. It needs no manifest, no index and no torch."""

import contextlib
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.codec import CODECS
from speccache.format.description import SampleRecord
from speccache.format.documents import Plan
from speccache.format.fields import Column, columns_of, count_parts
from speccache.format.limits import (
    MAX_BATCH_TOKENS,
    MAX_CODED_CHUNK_TOKENS,
    MAX_SAMPLE_BYTES,
    MAX_SAMPLE_EXPANSION,
    MAX_SAMPLE_TOKENS,
)
from speccache.reading.description import ShardDescription, read_description
from speccache.reading.sample import SampleReader
from speccache.storage import File, Store

_TOKEN_BYTES = operator.attrgetter("token_bytes")


class ShardReader:
    """Reads the samples of an open shard. Corrupt bytes raise DamagedFileError.

    A sample's record comes from `description`, or from `read_record` if an index locates it.
    `codec` is the name that every record must give, where the caller knows it.
    """

    def __init__(self, file: File, columns: Mapping[str, Column], codec: str | None = None) -> None:
        self.file = file
        self._columns = columns
        self._codec = codec
        self._description: ShardDescription | None = None

    @property
    def description(self) -> ShardDescription:
        # Not a cached_property: in Python 3.11 its lock would let one thread read at a time.
        if self._description is None:
            self._description = read_description(self.file)
        return self._description

    def __iter__(self) -> Iterator[SampleReader]:
        return map(self.sample, self.description.records)

    def sample(self, record: SampleRecord) -> SampleReader:
        """Check a record against the fields and the file, before any memory is allocated for it."""
        file, columns = self.file, self._columns.values()
        codec, chunks, blocks = record.codec, record.chunks, record.blocks
        if (
            codec not in CODECS
            or (length := sum(chunks)) > MAX_SAMPLE_TOKENS
            or max(chunks) > MAX_BATCH_TOKENS
            or len(blocks) != len(chunks)
            or set(map(len, blocks)) != {count_parts(columns)}
        ):
            raise DamagedFileError(file.name, "the sample's record does not fit the cache's fields")
        require_bounded(file, length, columns)
        _check_block_sizes(file, record, columns)
        if self._codec not in (None, codec):
            raise DamagedFileError(file.name, "the sample's record names another codec")
        return SampleReader(file, record, self._columns)


@contextlib.contextmanager
def open_shard(store: Store, plan: Plan, number: int) -> Iterator[ShardReader]:
    """Open a published shard of a capture, which may still be running."""
    with store.open(paths.shard(number)) as file:
        shard = ShardReader(file, columns_of(plan.fields), plan.codec.name)
        if cause := shard.description.misfit(plan, number):
            raise DamagedFileError(file.name, cause)
        yield shard


def require_bounded(shard: File, tokens: int, columns: Iterable[Column]) -> None:
    """Limit what a sample may decode to, so that a small file cannot claim all memory."""
    decoded = tokens * sum(map(_TOKEN_BYTES, columns))
    if decoded > max(MAX_SAMPLE_BYTES, MAX_SAMPLE_EXPANSION * shard.size):
        raise DamagedFileError(
            shard.name,
            f"a sample claims {decoded:,} bytes, over {MAX_SAMPLE_EXPANSION:,} times the "
            "file's size",
        )


def _check_block_sizes(file: File, record: SampleRecord, columns: Collection[Column]) -> None:
    """A raw block has an exact size and a coded one a minimum, and the file must hold them all."""
    is_raw = record.codec == "raw"
    if not is_raw and max(record.chunks) > MAX_CODED_CHUNK_TOKENS:
        raise DamagedFileError(file.name, "the sample's record has a chunk that is too long")
    stored = 0
    for tokens, blocks in zip(record.chunks, record.blocks, strict=True):
        for column in columns:
            size = blocks[column.part][1]
            if is_raw:
                fits = size == (4 * (tokens + 1) if column.ragged else tokens * column.token_bytes)
            else:
                fits = size >= column.least_block_bytes(tokens)
            if not fits:
                raise DamagedFileError(file.name, f"a block of {column.name} has the wrong size")
            stored += 4 * tokens if is_raw and column.ragged else size
    file.require_range(0, stored)
