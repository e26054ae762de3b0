"""Checks every file of a speccache cache for corruption, against its manifest or plan."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial

import xxhash

from speccache.checks import window
from speccache.checks.result import Validation
from speccache.checks.shard import ShardChecker
from speccache.errors import DamagedFileError, Problem, StorageError
from speccache.format import paths
from speccache.format.documents import (
    AnyDocument,
    HeadDocument,
    Manifest,
    Merge,
    Plan,
    ShardEntry,
    Totals,
    unseal,
)
from speccache.format.hashing import Digest
from speccache.reading import folder
from speccache.reading.attachments import parse_config, unpack_tokenizer
from speccache.reading.description import ShardDescription, read_description, read_record
from speccache.reading.index import Index, index_rows
from speccache.reading.shard import open_shard
from speccache.reporting import Reporter, name_some
from speccache.storage import Store
from speccache.threads import ThreadPool, available_cores

_MAX_THREADS = 8

ShardResult = tuple[ShardDescription | None, list[Problem]]


class IntegrityCheck:
    def __init__(self, store: Store, reporter: Reporter) -> None:
        self._store = store
        self._reporter = reporter
        self._result = Validation(complete=store.exists(paths.MANIFEST))
        self._missing: set[str] = set()

    def run(self) -> Validation:
        manifest = None
        if self._result.complete:
            with self._noting(paths.MANIFEST):
                manifest = folder.read_manifest(self._store)
        if manifest is None:
            self._check_by_plan()
        else:
            self._check_by_manifest(manifest)
        if returned := sorted(filter(self._store.exists, self._missing)):
            raise StorageError(
                f"{name_some(returned)} of {self._store.name} went missing during the check, and "
                "came back. Try again once its storage is steady, and nothing else writes to it."
            )
        self._result.problems = list(dict.fromkeys(self._result.problems))
        return self._result

    @contextlib.contextmanager
    def _noting(self, path: str, problems: list[Problem] | None = None) -> Iterator[None]:
        """Record corruption and go on. An I/O error is not corruption, and stops the check."""
        problems = self._result.problems if problems is None else problems
        try:
            with folder.reading(self._store, path):
                yield
        except DamagedFileError as error:
            problems.append(Problem(error.file, error.cause))
            if self._result.complete and not self._store.exists(error.file):
                self._missing.add(error.file)

    def _check_by_manifest(self, manifest: Manifest) -> None:
        store, result = self._store, self._result
        result.digest = manifest.digest
        weights = [paths.WEIGHTS] if manifest.head else []
        for path in [paths.INDEX, paths.REJECTS, *weights]:
            with self._noting(path):
                folder.listed_entry(manifest, path)
        for entry in manifest.files:
            with self._noting(entry.path):
                folder.verify_file(store, entry)
                result.bytes += entry.bytes
        index = None
        with self._noting(paths.INDEX):
            index = Index(store, manifest)

        checker = ShardChecker(manifest)
        firsts = itertools.accumulate((shard.samples for shard in manifest.shards), initial=0)
        tasks = [
            partial(self._check_listed_shard, checker, index, number, entry, first)
            for (number, entry), first in zip(enumerate(manifest.shards), firsts, strict=False)
        ]
        self._check_totals(manifest, self._run_all(tasks, [s.bytes for s in manifest.shards]))

        listed = manifest.sizes()
        present = (
            f"{part}/{name}"
            for part in (paths.SHARDS, paths.PREPARED)
            for name in store.names(part)
        )
        if strays := [path for path in present if path not in listed]:
            result.warnings.append(f"Not part of the cache, and not read: {name_some(strays)}.")

    def _check_totals(
        self, manifest: Manifest, descriptions: Iterable[ShardDescription | None]
    ) -> None:
        """Check what the manifest derives from the shards, unless one of them is unreadable."""
        problems = self._result.problems
        digest, rejects = Digest(manifest.fields), xxhash.xxh3_128()
        totals, numbers = dict.fromkeys(Totals.model_fields, 0), []
        for description in filter(None, descriptions):
            numbers.append(description.header.number)
            for record in description.records:
                digest.add(record.hash)
                totals["samples"] += 1
                totals["tokens"] += record.length
                totals["supervised_tokens"] += record.supervised
            totals["rejected"] += len(description.rejects)
            rejects.update(description.reject_lines)
        if len(numbers) < len(manifest.shards):
            return
        if digest.hexdigest() != manifest.digest:
            problems.append(
                Problem(paths.MANIFEST, "its digest is not that of its fields and samples")
            )
        if totals != manifest.totals.model_dump():
            problems.append(
                Problem(paths.MANIFEST, f"its totals are not those of the shards, {totals}")
            )
        if (entry := manifest.file(paths.REJECTS)) and entry.checksum != rejects.hexdigest():
            problems.append(Problem(paths.REJECTS, "does not list the shards' rejects"))
        if not problems:
            with self._noting(paths.MANIFEST):
                _require_agreement(self._store, manifest, numbers)

    def _check_by_plan(self) -> None:
        store, plan = self._store, None
        is_merged = store.exists(paths.MERGE)
        if not is_merged and (self._result.complete or store.exists(paths.PLAN)):
            with self._noting(paths.PLAN):
                plan = folder.read_plan(store)
        if plan and plan.has_window and not self._result.complete:
            self._result.has_window = True
            self._result.problems += window.check_other_files(store, plan)
        elif not self._result.complete:
            progress = (
                folder.describe_progress(store)
                if plan or is_merged
                else "there is no valid plan.json"
            )
            self._result.problems.append(
                Problem(paths.MANIFEST, f"the cache is incomplete: {progress}")
            )
        if plan is None:
            return
        if store.exists(paths.HEAD):
            with self._noting(paths.HEAD):
                folder.verify_file(
                    store, folder.read_document(store, paths.HEAD, HeadDocument).weights
                )
        sizes = folder.shard_sizes(store)
        check = self._check_evictable_shard if plan.has_window else self._check_planned_shard
        tasks = [partial(check, ShardChecker(plan), plan, number) for number in sizes]
        for _ in self._run_all(tasks, [*sizes.values()]):
            pass

    def _check_evictable_shard(self, checker: ShardChecker, plan: Plan, number: int) -> ShardResult:
        """Damage is found twice. A shard that was evicted or replaced during the read is not."""
        for _ in range(2):
            description, problems = self._check_planned_shard(checker, plan, number)
            if not problems:
                break
            if not self._store.exists(paths.shard(number)):
                return None, []
        return description, problems

    def _check_planned_shard(self, checker: ShardChecker, plan: Plan, number: int) -> ShardResult:
        problems: list[Problem] = []
        with (
            self._noting(paths.shard(number), problems),
            open_shard(self._store, plan, number) as shard,
        ):
            problems += checker.check(shard.file, shard.description, None)
            if plan.has_window and not problems:
                problems += window.check_against_summary(self._store, plan, shard)
            return shard.description, problems
        return None, problems

    def _check_listed_shard(
        self, checker: ShardChecker, index: Index | None, number: int, entry: ShardEntry, first: int
    ) -> ShardResult:
        problems: list[Problem] = []
        description = None
        with self._noting(entry.path, problems), self._store.open(entry.path) as file:
            file.require_size(entry.bytes)
            found = read_description(file)
            if found.entry != entry:
                raise DamagedFileError(
                    file.name, "its tail fails its checksum: it is damaged, or another shard"
                )
            description = found
            problems += checker.check(file, description, first)
        if index is None:
            return description, problems
        if description is None:
            for sample in range(first, first + entry.samples):
                problems += self._check_through_index(checker, index, entry, sample)
        elif index.table.slice(first, entry.samples).to_pylist() != index_rows(description, number):
            problems.append(Problem(paths.INDEX, f"does not agree with {entry.path}"))
        return description, problems

    def _check_through_index(
        self, checker: ShardChecker, index: Index, entry: ShardEntry, sample: int
    ) -> list[Problem]:
        """Tell whether a sample is lost with its shard's description, or can still be read."""
        ignored: list[Problem] = []
        with self._noting(entry.path, ignored), self._store.open(entry.path) as file:
            file.require_size(entry.bytes)
            *_, location = index.locate(sample)
            return list(checker.check_sample(file, read_record(file, location), sample))
        return [Problem(entry.path, "cannot be read", sample, index.cell("id", sample))]

    def _run_all(
        self, tasks: Iterable[Callable[[], ShardResult]], sizes: list[int]
    ) -> Iterator[ShardDescription | None]:
        """Run the shards' checks in threads, a few ahead, and yield their descriptions in order."""
        threads = min(_MAX_THREADS, available_cores())
        done, total = 0, sum(sizes)
        with ThreadPool(threads) as pool:
            submitted = map(pool.submit, tasks)
            ahead: deque[Future[ShardResult]] = deque(itertools.islice(submitted, threads))
            for size in sizes:
                ahead.extend(itertools.islice(submitted, 1))
                description, problems = ahead.popleft().result()
                self._result.problems += problems
                self._result.samples += len(description.records) if description else 0
                self._result.bytes += size
                done += size
                self._reporter.progress("validate", done, total, "bytes")
                yield description


def _require_agreement(store: Store, manifest: Manifest, numbers: list[int]) -> None:
    """Check the files from which `repair` rebuilds a lost manifest against the manifest.

    `numbers` are the shards' numbers by their headers. The first mismatch raises DamagedFileError.
    """

    def read(path: str, kind: type[AnyDocument]) -> AnyDocument:
        return unseal(folder.read_listed(store, manifest, path), kind, path)

    def require(agrees: bool, path: str) -> None:
        if not agrees:
            raise DamagedFileError(path, "does not agree with the manifest")

    ids = tuple(plan.id for plan in manifest.plans)
    if is_merged := len(ids) > 1:
        require(read(paths.MERGE, Merge).plans == ids, paths.MERGE)
    plans = []
    for summary in manifest.plans:
        path = paths.merged_plan(summary.id) if is_merged else paths.PLAN
        plans.append(plan := read(path, Plan))
        require(
            (plan.id, plan.identity, plan.has_head)
            == (summary.id, summary.identity, manifest.head is not None)
            and (plan.fields, plan.target, plan.tokenizer)
            == (manifest.fields, manifest.target, manifest.tokenizer),
            path,
        )
    planned = [(plan.id, plan.codec) for plan in plans for _ in plan.shards]
    inputs = sum(shard.samples + shard.rejects for plan in plans for shard in plan.shards)
    if (
        [(shard.plan, shard.codec) for shard in manifest.shards] != planned
        or any(shard.path != paths.shard(number) for number, shard in enumerate(manifest.shards))
        or manifest.totals.samples + manifest.totals.rejected != inputs
    ):
        raise DamagedFileError(paths.MANIFEST, "does not list the shards and inputs of its plans")
    planned_numbers = (number for plan in plans for number in range(len(plan.shards)))
    for shard, number, expected in zip(manifest.shards, numbers, planned_numbers, strict=True):
        if number != expected:
            raise DamagedFileError(shard.path, "has another number than its position in the plan")

    if manifest.head is not None:
        listed = HeadDocument(
            head=manifest.head, weights=folder.listed_entry(manifest, paths.WEIGHTS)
        )
        require(read(paths.HEAD, HeadDocument) == listed, paths.HEAD)
    for path, parse in ((paths.CONFIG, parse_config), (paths.TOKENIZER, unpack_tokenizer)):
        if manifest.file(path):
            parse(folder.read_listed(store, manifest, path))
