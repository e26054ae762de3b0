"""Reads a capture that is still running: the plan lists its samples, and reads wait for shards."""

import contextlib
import os
import shlex
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.errors import (
    DamagedCacheError,
    DamagedFileError,
    IncompleteCacheError,
    NotACacheError,
    RejectedSampleError,
    UsageError,
)
from speccache.following import files
from speccache.following.watch import CaptureWatch
from speccache.format import paths
from speccache.format.description import SampleRecord
from speccache.format.documents import Plan
from speccache.format.fields import columns_of
from speccache.format.following import CapturedSample, WindowState, match_planned
from speccache.reading import folder
from speccache.reading.cache import Cache
from speccache.reading.description import RecordLocation, read_record
from speccache.reading.sample import SampleReader
from speccache.reading.selection import Output
from speccache.reading.shard import ShardReader, open_shard
from speccache.reading.work_stealing import Share
from speccache.storage import Store, open_store

Numbers = NDArray[np.int64]

_KEPT_SHARDS = 512
_TOKEN_FIELDS = {"input_ids", "loss_mask"}


class ShardAbsentError(IncompleteCacheError):
    """A shard has yet to be captured, or has been evicted."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Shard {number} is not there.")
        self.number = number


@dataclass(frozen=True)
class ShardSamples:
    """The planned samples that a shard holds, and their real lengths."""

    indices: Numbers
    lengths: Numbers


@dataclass(frozen=True)
class _Located:
    samples: ShardSamples
    size: int
    records: dict[int, RecordLocation]


def open_followed(
    location: str | os.PathLike[str], timeout: float | None
) -> tuple[Cache, WindowState | None]:
    """Wait for the plan and the head. A cache that is complete by then is opened as any other.

    The state outlives a window, so that a late trainer gets the order of an early one.
    """
    if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
        raise UsageError(f"follow_timeout takes seconds from 0 up, or None; got {timeout!r}.")
    store = open_store(location)
    watch = CaptureWatch(store, timeout)
    opened: list[tuple[Cache, WindowState | None]] = []
    awaited = "the plan"

    def try_to_open() -> bool:
        nonlocal awaited
        if store.exists(paths.MANIFEST) or store.exists(paths.MERGE):
            cache = Cache(location)
            opened.append((cache, files.read_window_state(store, cache.manifest.plans[0].id)))
        elif store.exists(paths.PLAN):
            plan = folder.read_plan(store)
            if not store.exists(paths.planned_files(plan.id)):
                awaited = "the manifest, since this capture lists no samples before that"
            elif plan.has_head and not store.exists(paths.HEAD):
                awaited = "the target's head"
            elif (state := files.read_window_state(store, plan.id)) or not plan.has_window:
                try:
                    planned = files.read_planned_files(store, plan)
                    opened.append((FollowedCache(store, plan, planned, timeout), state))
                except DamagedFileError as error:
                    # The capture removes these files just before it writes the manifest.
                    if store.exists(error.file):
                        raise
        elif store.kind("") == "file" or (
            # A capture makes runs/ before any other file.
            set(store.names()) - paths.HARMLESS and not store.exists(paths.RUNS)
        ):
            raise NotACacheError(
                f"{store.name} holds something other than a speccache capture, so it cannot be "
                "followed. Give the folder that --out names, or leave out follow."
            )
        return bool(opened)

    try:
        watch.wait(lambda: bool(opened) or try_to_open(), lambda: awaited)
    except DamagedFileError as error:
        raise folder.damage_error(store, error) from None
    cache, state = opened[0]
    if isinstance(cache, FollowedCache) and not cache.plan.has_window:
        # A trainer that may not write only waits longer for its first batch.
        with contextlib.suppress(OSError):
            if not store.exists(paths.FOLLOWED):
                store.overwrite(paths.FOLLOWED, b"")
    return cache, state


class FollowedCache(Cache):
    """Samples are numbered as planned, so one that its forward rejects keeps its number."""

    def __init__(
        self, store: Store, plan: Plan, planned: dict[str, bytes], timeout: float | None
    ) -> None:
        self.store, self.plan, self._timeout = store, plan, timeout
        self._files = planned
        self._table = files.parse_planned_index(self._files, plan)
        self._firsts = files.first_samples(plan)
        self._lengths = self._numbers("length")
        self.manifest = manifest = files.planned_manifest(store, plan)
        self.name, self.digest = store.name, manifest.digest
        self.fields, self.head = manifest.fields, manifest.head
        self.columns = columns_of(plan.fields)
        self.has_codes = plan.codec.name == "int8"
        self.watch = CaptureWatch(store, timeout)
        self.watch.window_of = plan.id if plan.has_window else None
        self._mmap = False
        self._located: OrderedDict[int, _Located] = OrderedDict()
        self._summary: tuple[int, dict[int, CapturedSample]] | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._table)

    def lengths(self) -> Numbers:
        return self._lengths

    def supervised_counts(self) -> Numbers:
        return self._numbers("supervised")

    def ids(self) -> tuple[str, ...]:
        return tuple(self._table["id"].to_pylist())

    def sources(self) -> tuple[str, ...]:
        return tuple(self._table["source"].to_pylist())

    def sample_id(self, index: int) -> str:
        return str(self._table["id"][index].as_py())

    def plan_numbers(self) -> Numbers:
        return np.zeros(len(self), np.int64)

    def shard_numbers(self) -> Numbers:
        return np.repeat(np.arange(len(self.plan.shards)), np.diff(self._firsts))

    def shard_of(self, index: int) -> str:
        return paths.shard(self._shard_number(index))

    def attachment(self, path: str) -> bytes | None:
        return self._files.get(path)

    def damage_error(self, error: DamagedFileError) -> DamagedCacheError:
        if not paths.SHARD_NAME.fullmatch(error.file.rpartition("/")[2]):
            return super().damage_error(error)
        folder.require_present(self.store)
        return DamagedCacheError(
            f"{self.name}/{error}. Delete that file. A running capture with a --window then writes "
            "it again, as does any capture that is started again. `speccache validate "
            f"{shlex.quote(self.name)}` lists all damage."
        )

    def planned_samples(self, number: int) -> ShardSamples:
        """Return the samples of a shard that has just been found, and is known to have them all."""
        self._forget(number)  # It may have been captured again.
        first, end = self._firsts[number : number + 2]
        return ShardSamples(np.arange(first, end), self._lengths[first:end])

    def present_samples(self, number: int) -> ShardSamples:
        """Read a shard's description anew, or raise ShardAbsentError."""
        with self.explaining():
            return self._locate(number).samples

    def captured_samples(self, number: int) -> ShardSamples:
        """Return what a shard holds or held before its eviction. Wait for its first capture."""
        while True:
            with self.explaining():
                if (summary := self._summarized(number)) is not None:
                    lengths = [sample.length for sample in summary.values()]
                    return ShardSamples(np.array([*summary], np.int64), np.array(lengths, np.int64))
            with contextlib.suppress(ShardAbsentError):
                return self.present_samples(number)
            self._await(number, or_summary=True)

    def captured_shards(self) -> set[int]:
        return folder.published_shards(self.store) | files.summarized_shards(self.store)

    def read(
        self, index: int, outputs: Mapping[str, Output], tokens: slice
    ) -> dict[str, NDArray[Any]]:
        if outputs.keys() == _TOKEN_FIELDS:
            ids, mask, _ = self.read_tokens(index)
            arrays = {"input_ids": ids[tokens], "loss_mask": mask[tokens]}
            return {
                name: arrays[name].astype(outputs[name].field.storage_dtype) for name in outputs
            }
        while True:
            try:
                return super().read(index, outputs, tokens)
            except ShardAbsentError as absent:
                self._await(absent.number)

    def read_into(
        self,
        index: int,
        outputs: Mapping[str, Output],
        targets: Mapping[str, NDArray[Any]],
        share: Share,
    ) -> None:
        with self.open_sample(index) as sample:
            if len(targets["input_ids"]) > sample.record.length:
                raise DamagedFileError(sample.file.name, "the sample is shorter than before")
            sample.fill(outputs, targets, share)

    def read_tokens(self, index: int) -> tuple[NDArray[Any], NDArray[np.bool_], dict[str, Any]]:
        number = self._shard_number(index)
        while True:
            with self.explaining(index):
                if (summary := self._summarized(number)) is not None:
                    if index not in summary:
                        raise self._rejected(index)
                    return (*summary[index].tokens(), dict(summary[index].attributes))
            with contextlib.suppress(ShardAbsentError):
                return super().read_tokens(index)
            self._await(number, or_summary=True)

    def attributes(self, index: int) -> dict[str, Any]:
        return self.read_tokens(index)[2]

    @contextlib.contextmanager
    def open_sample(self, index: int) -> Iterator[SampleReader]:
        """Raise ShardAbsentError, and leave the waiting to the caller."""
        number = self._shard_number(index)
        path = paths.shard(number)
        with self.explaining(index):
            located = self._located.get(number) or self._locate(number)
            if (location := located.records.get(index)) is None:
                raise self._rejected(index)
            try:
                with folder.reading(self.store, path), self.store.open(path, located.size) as file:
                    file.require_size(located.size)
                    shard = ShardReader(file, self.columns, self.plan.codec.name)
                    yield shard.sample(read_record(file, location))
            except (DamagedFileError, OSError):
                # A window may have evicted the shard meanwhile, or written it again.
                if self.plan.has_window and self._was_replaced(number, index):
                    raise ShardAbsentError(number) from None
                raise

    def _was_replaced(self, number: int, index: int) -> bool:
        """Whether a read failed on anything but the damage of the file that is there now."""
        try:
            now = self._locate(number)
            with self.store.open(paths.shard(number)) as file:
                shard = ShardReader(file, self.columns, self.plan.codec.name)
                sample = shard.sample(read_record(file, now.records[index]))
                for column in self.columns.values():
                    sample.prefetch([column]).column(column)
        except (DamagedFileError, OSError):
            return not self.store.exists(paths.shard(number))
        return True

    def _locate(self, number: int) -> _Located:
        path = paths.shard(number)
        for is_last_try in (False, True):
            try:
                with (
                    folder.reading(self.store, path),
                    open_shard(self.store, self.plan, number) as shard,
                ):
                    description = shard.description
                break
            except (DamagedFileError, OSError):
                if not self.store.exists(path):
                    self._forget(number)
                    raise ShardAbsentError(number) from None
                # It may have appeared since the first try.
                if is_last_try:
                    raise
        indices = self._match(number, description.records, path)
        lengths = np.array([record.length for record in description.records], np.int64)
        located = _Located(
            ShardSamples(np.array(indices, np.int64), lengths),
            description.entry.bytes,
            dict(zip(indices, description.locations, strict=True)),
        )
        with self._lock:
            self._located[number] = located
            if len(self._located) > _KEPT_SHARDS:
                self._located.popitem(last=False)
        return located

    def _forget(self, number: int) -> None:
        with self._lock:
            self._located.pop(number, None)

    def _summarized(self, number: int) -> dict[int, CapturedSample] | None:
        if not self.plan.has_window:
            return None
        if (kept := self._summary) is None or kept[0] != number:
            if (summary := files.read_summary(self.store, self.plan, number)) is None:
                return None
            indices = self._match(number, list(summary.samples), paths.summary(number))
            self._summary = kept = (number, dict(zip(indices, summary.samples, strict=True)))
        return kept[1]

    def _match(
        self, number: int, kept: list[SampleRecord] | list[CapturedSample], path: str
    ) -> list[int]:
        first, end = self._firsts[number : number + 2].tolist()
        rows = self._table.slice(first, end - first).to_pylist()
        is_fixed = not self.plan.generates
        positions = match_planned(
            ((row["id"], row["source"], is_fixed and row["length"]) for row in rows),
            [(sample.id, sample.source, is_fixed and sample.length) for sample in kept],
        )
        if positions is None:
            raise DamagedFileError(path, "holds other samples than the plan gave it")
        return [first + position for position in positions]

    def _await(self, number: int, *, or_summary: bool = False) -> None:
        wanted = [paths.shard(number), *([paths.summary(number)] if or_summary else [])]

        def require_progress(state: WindowState) -> None:
            if state.state == "paused":
                raise IncompleteCacheError(
                    f"Shard {number} of {self.name} is outside the capture's window, which moves "
                    "on only as a Loader reads it. Read this Dataset through speccache.Loader."
                )

        self.watch.wait(
            lambda: any(map(self.store.exists, wanted)),
            lambda: f"shard {number}",
            on_alive=require_progress,
        )

    def _rejected(self, index: int) -> RejectedSampleError:
        return RejectedSampleError(
            f"{self.name}: {self.label(index)} was planned, and then rejected at its forward. "
            "Skip it, as a Loader and `for sample in dataset` do."
        )

    def _shard_number(self, index: int) -> int:
        return int(self._firsts.searchsorted(index, "right")) - 1

    def _numbers(self, column: str) -> Numbers:
        values: Numbers = self._table[column].to_numpy().astype(np.int64)
        values.flags.writeable = False
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.store.address, self.plan, self._timeout, self._files)


def _reopen(address: str, plan: Plan, timeout: float | None, planned: dict[str, bytes]) -> Cache:
    """The planned files travel along, since they are gone once the capture is complete."""
    return FollowedCache(open_store(address), plan, planned, timeout)
