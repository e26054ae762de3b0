"""Every file of a cache of ours, held against its manifest or plan."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial

import xxhash

from speccache.checks.agreement import require_agreement
from speccache.checks.result import Validation
from speccache.checks.shard import ShardChecker
from speccache.errors import DamagedFileError, Problem, StorageError
from speccache.format import paths
from speccache.format.documents import HeadDocument, Manifest, Plan, ShardEntry, Totals
from speccache.format.hashing import Digest
from speccache.reading import folder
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
        """List damage, and go on. A file that cannot be read is no damage, and stops the check."""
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
        required = [paths.INDEX, paths.REJECTS] + [paths.WEIGHTS] * (manifest.head is not None)
        for path in required:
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
        derived = _Derived(manifest)
        for description in self._run_all(tasks, [shard.bytes for shard in manifest.shards]):
            derived.add(description)
        result.problems += derived.mismatches()
        if not result.problems:
            with self._noting(paths.MANIFEST):
                require_agreement(store, manifest, derived.numbers)

        listed = manifest.sizes()
        present = (
            f"{part}/{name}"
            for part in (paths.SHARDS, paths.PREPARED)
            for name in store.names(part)
        )
        if strays := [path for path in present if path not in listed]:
            result.warnings.append(f"Not part of the cache, and not read: {name_some(strays)}.")

    def _check_by_plan(self) -> None:
        store, plan = self._store, None
        is_merged = store.exists(paths.MERGE)
        if not is_merged and (self._result.complete or store.exists(paths.PLAN)):
            with self._noting(paths.PLAN):
                plan = folder.read_plan(store)
        if not self._result.complete:
            progress = (
                folder.describe_progress(store)
                if plan or is_merged
                else "there is no sound plan.json"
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
        numbers = sorted(folder.published_shards(store))
        tasks = [partial(self._check_planned_shard, ShardChecker(plan), plan, n) for n in numbers]
        for _ in self._run_all(tasks, [store.size(paths.shard(number)) for number in numbers]):
            pass

    def _check_planned_shard(self, checker: ShardChecker, plan: Plan, number: int) -> ShardResult:
        problems: list[Problem] = []
        with (
            self._noting(paths.shard(number), problems),
            open_shard(self._store, plan, number) as shard,
        ):
            problems += checker.check(shard.file, shard.description, None)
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


class _Derived:
    """What the manifest should say, by the shards' descriptions."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._digest = Digest(manifest.fields)
        self._rejects = xxhash.xxh3_128()
        self._totals = dict.fromkeys(Totals.model_fields, 0)
        self._whole = True
        #: Each shard's number in its plan, by its header.
        self.numbers: list[int] = []

    def add(self, description: ShardDescription | None) -> None:
        if description is None:
            self._whole = False
            return
        self.numbers.append(description.header.number)
        for record in description.records:
            self._digest.add(record.hash)
            self._totals["samples"] += 1
            self._totals["tokens"] += record.length
            self._totals["supervised_tokens"] += record.supervised
        self._totals["rejected"] += len(description.rejects)
        self._rejects.update(description.reject_lines)

    def mismatches(self) -> Iterator[Problem]:
        manifest = self._manifest
        if not self._whole:
            return
        if self._digest.hexdigest() != manifest.digest:
            yield Problem(paths.MANIFEST, "its digest is not that of its fields and samples")
        if self._totals != manifest.totals.model_dump():
            yield Problem(paths.MANIFEST, f"its totals are not those of the shards, {self._totals}")
        rejects = manifest.file(paths.REJECTS)
        if rejects and rejects.checksum != self._rejects.hexdigest():
            yield Problem(paths.REJECTS, "does not list the shards' rejects")
