"""Finds a cache's corrupt files, and recovers what a damaged shard and the index still hold."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from speccache.checks.shard import ShardChecker
from speccache.checks.validation import validate
from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.description import SampleRecord
from speccache.format.documents import require_known_codec
from speccache.format.hashing import Digest
from speccache.reading.description import (
    RecordLocation,
    ShardDescription,
    read_description,
    read_record,
)
from speccache.reading.folder import reading
from speccache.reading.index import Index, index_rows, parse_index
from speccache.reading.shard import ShardReader
from speccache.repairing.expected_contents import ExpectedContents, ExpectedShard
from speccache.reporting import Reporter
from speccache.storage import Store
from speccache.threads import ThreadPool

_THREADS = 8
_MAX_UNLISTED_INDEX_BYTES = 64 << 30


class DamageReport:
    def __init__(self, expected: ExpectedContents) -> None:
        self.expected = expected
        self.store = expected.store
        self.checker = ShardChecker(expected.contents)

    def find_damage(self, reporter: Reporter) -> dict[str, str]:
        """Read every byte, and return the first problem of each file that has one."""
        expected, store = self.expected, self.store
        if expected.published:
            problems = validate(store.address, reporter=reporter, meaning=False).problems
            causes = {problem.file: problem.cause for problem in reversed(problems)}
            return dict(sorted(causes.items()))
        found = {path: expected.file_problem(path) for path in expected.files}
        found[paths.MANIFEST] = "is damaged" if store.exists(paths.MANIFEST) else "is missing"
        shards = expected.shards.values()
        with ThreadPool(_THREADS) as pool:
            checks = pool.map(lambda shard: self.shard_problem(store, shard.path, shard), shards)
            for shard, problem in zip(shards, checks, strict=True):
                found[shard.path] = problem
                reporter.progress("validate", shard.position + 1, len(shards), "shards")
        return {path: problem for path, problem in sorted(found.items()) if problem}

    def shard_problem(self, store: Store, path: str, shard: ExpectedShard) -> str | None:
        """Return why a file is not an intact copy of the expected shard, or None if it is."""
        if store is not self.store and not store.exists(path):
            return "is missing"
        try:
            with reading(store, path), store.open(path) as file:
                description = describe(store, path, shard)
                problems = list(self.checker.check(file, description, None))
                return problems[0].cause if problems else None
        except DamagedFileError as error:
            return error.cause

    @contextlib.contextmanager
    def open_shard(self, shard: ExpectedShard) -> Iterator[ShardReader]:
        with reading(self.store, shard.path), self.store.open(shard.path) as file:
            yield ShardReader(file, self.checker.columns)

    def own_description(self, shard: ExpectedShard) -> ShardDescription | None:
        """Return the description that the shard's file holds, if it is the original one."""
        with contextlib.suppress(DamagedFileError):
            description = describe(self.store, shard.path, shard)
            if shard.entry in (None, description.entry):
                return description
        return None

    def original_hashes(self, shard: ExpectedShard) -> list[str] | None:
        description = self.own_description(shard)
        if description and (shard.entry or not self._is_other_than_indexed(shard, description)):
            return [record.hash for record in description.records]
        rows = self.index_rows(shard)
        return None if rows is None else [value.hex() for value in rows["hash"].to_pylist()]

    def original_digest(self) -> str | None:
        if self.expected.manifest is not None:
            return self.expected.manifest.digest
        digest = Digest(self.expected.contents.fields)
        for shard in self.expected.shards.values():
            if (hashes := self.original_hashes(shard)) is None:
                return None
            for sample_hash in hashes:
                digest.add(sample_hash)
        return digest.hexdigest()

    def records(self, shard: ExpectedShard) -> list[SampleRecord | None] | None:
        """Return each sample's record, None for a corrupt one, or None if their count is lost."""
        if description := self.own_description(shard):
            return [*description.records]
        if (rows := self.index_rows(shard)) is None:
            return None
        records: list[SampleRecord | None] = [None] * len(rows)
        for number, row in enumerate(rows.to_pylist()):
            checksum = row["record_checksum"].hex()
            location = RecordLocation(row["record_offset"], row["record_size"], checksum)
            with contextlib.suppress(DamagedFileError), self.open_shard(shard) as reader:
                records[number] = read_record(reader.file, location)
        return records

    def index_rows(self, shard: ExpectedShard) -> pa.Table | None:
        if self._index is None:
            return None
        table, starts = self._index
        return table[int(starts[shard.position]) : int(starts[shard.position + 1])]

    def _is_other_than_indexed(self, shard: ExpectedShard, description: ShardDescription) -> bool:
        """New values change a row's hash and record checksum together. Corruption does not."""
        rows = self.index_rows(shard)
        if rows is None or len(rows) != len(description.records):
            return False
        own = index_rows(description, shard.position)
        hashes, checksums = (
            [value != row[name] for value, row in zip(rows[name].to_pylist(), own, strict=True)]
            for name in ("hash", "record_checksum")
        )
        return any(hashes) and all(itertools.compress(checksums, hashes))

    @cached_property
    def _index(self) -> tuple[pa.Table, list[int]] | None:
        """The index, and each shard's first row. Only a manifest has its checksum."""
        store, manifest = self.store, self.expected.manifest
        try:
            with reading(store, paths.INDEX):
                if manifest is None:
                    table = parse_index(store.read(paths.INDEX, _MAX_UNLISTED_INDEX_BYTES))
                else:
                    table = Index(store, manifest).table
        except DamagedFileError:
            return None
        numbers = np.array(table["shard"].to_pylist(), np.int64)
        return table, np.searchsorted(numbers, np.arange(len(self.expected.shards) + 1)).tolist()


def describe(store: Store, path: str, shard: ExpectedShard) -> ShardDescription:
    """Read a file's description as if the file were at the expected shard's path."""
    with reading(store, path), store.open(path) as file:
        description = read_description(file)
    if (description.header.plan, description.header.number) != (shard.plan, shard.number):
        raise DamagedFileError(path, "is another shard than the one that belongs here")
    require_known_codec(description.header.codec, path)
    entry = description.entry.model_copy(update={"path": shard.path})
    return dataclasses.replace(description, entry=entry)
