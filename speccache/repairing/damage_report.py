"""What is damaged, and what a damaged shard still tells."""

import contextlib
import dataclasses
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
    def __init__(self, outline: ExpectedContents) -> None:
        self.outline = outline
        self.checker = ShardChecker(outline.contents)

    def find_damage(self, reporter: Reporter) -> dict[str, str]:
        """Read every byte, and return the first fault of each file that has one."""
        outline, store = self.outline, self.outline.store
        if outline.published:
            problems = validate(store.address, reporter=reporter, meaning=False).problems
            faults = {problem.file: problem.cause for problem in reversed(problems)}
            return dict(sorted(faults.items()))
        found = {path: outline.file_fault(path) for path in outline.files}
        found[paths.MANIFEST] = "is damaged" if store.exists(paths.MANIFEST) else "is missing"
        slots = outline.slots.values()
        with ThreadPool(_THREADS) as pool:
            checks = pool.map(lambda slot: self.shard_fault(store, slot.path, slot), slots)
            for slot, fault in zip(slots, checks, strict=True):
                found[slot.path] = fault
                reporter.progress("validate", slot.position + 1, len(slots), "shards")
        return {path: fault for path, fault in sorted(found.items()) if fault}

    def shard_fault(self, store: Store, path: str, slot: ExpectedShard) -> str | None:
        """Say why a file is no sound shard of the slot's plan and number."""
        if store is not self.outline.store and not store.exists(path):
            return "is missing"
        try:
            with reading(store, path), store.open(path) as file:
                description = describe(store, path, slot)
                problems = list(self.checker.check(file, description, None))
                return problems[0].cause if problems else None
        except DamagedFileError as error:
            return error.cause

    @contextlib.contextmanager
    def open_shard(self, slot: ExpectedShard) -> Iterator[ShardReader]:
        with reading(self.outline.store, slot.path), self.outline.store.open(slot.path) as file:
            yield ShardReader(file, self.checker.columns)

    def own_description(self, slot: ExpectedShard) -> ShardDescription | None:
        """Return the description in a shard's place, if it is the original one."""
        with contextlib.suppress(DamagedFileError):
            description = describe(self.outline.store, slot.path, slot)
            if slot.entry in (None, description.entry):
                return description
        return None

    def original_hashes(self, slot: ExpectedShard) -> list[str] | None:
        description = self.own_description(slot)
        if description and (slot.entry or not self._is_other_than_indexed(slot, description)):
            return [record.hash for record in description.records]
        rows = self.index_rows(slot)
        return None if rows is None else [value.hex() for value in rows["hash"].to_pylist()]

    def original_digest(self) -> str | None:
        if self.outline.manifest is not None:
            return self.outline.manifest.digest
        digest = Digest(self.outline.contents.fields)
        for slot in self.outline.slots.values():
            if (hashes := self.original_hashes(slot)) is None:
                return None
            for sample_hash in hashes:
                digest.add(sample_hash)
        return digest.hexdigest()

    def records(self, slot: ExpectedShard) -> list[SampleRecord | None] | None:
        """Return each sample's record that can still be read, or None if not even their count."""
        if description := self.own_description(slot):
            return [*description.records]
        if (rows := self.index_rows(slot)) is None:
            return None
        records: list[SampleRecord | None] = [None] * len(rows)
        for number, row in enumerate(rows.to_pylist()):
            checksum = row["record_checksum"].hex()
            location = RecordLocation(row["record_offset"], row["record_size"], checksum)
            with contextlib.suppress(DamagedFileError), self.open_shard(slot) as shard:
                records[number] = read_record(shard.file, location)
        return records

    def index_rows(self, slot: ExpectedShard) -> pa.Table | None:
        if self._index is None:
            return None
        table, starts = self._index
        return table[int(starts[slot.position]) : int(starts[slot.position + 1])]

    def _is_other_than_indexed(self, slot: ExpectedShard, description: ShardDescription) -> bool:
        """Other values change a row's hash and its record's checksum together. Damage does not."""
        rows = self.index_rows(slot)
        if rows is None or len(rows) != len(description.records):
            return False
        own = index_rows(description, slot.position)
        hashes, seals = (
            [value != row[name] for value, row in zip(rows[name].to_pylist(), own, strict=True)]
            for name in ("hash", "record_checksum")
        )
        return any(hashes) and all(seal for new, seal in zip(hashes, seals, strict=True) if new)

    @cached_property
    def _index(self) -> tuple[pa.Table, list[int]] | None:
        """The index, and each shard's first row. Without a manifest, nothing vouches for it."""
        store, manifest = self.outline.store, self.outline.manifest
        try:
            with reading(store, paths.INDEX):
                if manifest is None:
                    table = parse_index(store.read(paths.INDEX, _MAX_UNLISTED_INDEX_BYTES))
                else:
                    table = Index(store, manifest).table
        except DamagedFileError:
            return None
        shards = np.array(table["shard"].to_pylist(), np.int64)
        return table, np.searchsorted(shards, np.arange(len(self.outline.slots) + 1)).tolist()


def describe(store: Store, path: str, slot: ExpectedShard) -> ShardDescription:
    """Read the description of a file as it would be in the slot."""
    with reading(store, path), store.open(path) as file:
        description = read_description(file)
    if (description.header.plan, description.header.number) != (slot.plan, slot.number):
        raise DamagedFileError(path, "is another shard than the one that belongs here")
    require_known_codec(description.header.codec, path)
    entry = description.entry.model_copy(update={"path": slot.path})
    return dataclasses.replace(description, entry=entry)
