"""`speccache repair`: replace corrupt or missing files, and end with the original digest."""

import contextlib
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from speccache.errors import (
    DamagedCacheError,
    DamagedFileError,
    IdentityError,
    IncompleteCacheError,
    UsageError,
    explaining_stops,
)
from speccache.format import paths
from speccache.format.documents import Plan, summarize_plan
from speccache.reading import folder
from speccache.repairing.damage_report import DamageReport
from speccache.repairing.expected_contents import (
    ATTACHMENTS,
    ExpectedContents,
    read_expected_contents,
)
from speccache.repairing.recapture import (
    RecapturePlan,
    RecapturePlanner,
    keep_process_group,
    make_capture,
    open_work_directory,
)
from speccache.repairing.refusals import HOW_TO_SALVAGE, require_original, unobtainable
from speccache.repairing.rendezvous import Rendezvous
from speccache.repairing.replacing import FileReplacer, Quarantine, borrow_manifest
from speccache.repairing.settings import (
    OVERRIDES,
    find_settings,
    was_captured,
    with_overrides,
)
from speccache.reporting import Reporter, name_some
from speccache.storage import Store, open_store
from speccache.writing.ranks import Rank
from speccache.writing.runs import RunLog, read_runs
from speccache.writing.window.capture import refuse_window

Location = str | os.PathLike[str]


@dataclass
class Repair:
    """What `repair` found and did."""

    #: By file: the first problem found in it.
    damage: dict[str, str] = field(default_factory=dict)
    #: By file: how it was replaced.
    mended: dict[str, str] = field(default_factory=dict)
    #: The paths of the replaced files in the quarantine folder, within the cache.
    set_aside: list[str] = field(default_factory=list)
    #: None while the cache is still damaged: after a dry run, or when it was reopened.
    digest: str | None = None
    #: None if no file that records it was left.
    original_digest: str | None = None
    #: After a dry run: by plan, the settings that a new capture would have.
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)


def repair(
    path: Location,
    *,
    backups: Iterable[Location] = (),
    accept_new_digest: bool = False,
    reopen: bool = False,
    dry_run: bool = False,
    reporter: Reporter | None = None,
    **overrides: Any,
) -> Repair:
    """Run `speccache repair` from Python. The keywords are its flags, with underscores."""
    if unknown := sorted(overrides.keys() - set(OVERRIDES)):
        raise UsageError(f"repair takes no {unknown[0]}. It takes: {', '.join(OVERRIDES)}.")
    store = open_store(path)
    folder.require_cache(store)
    refuse_window(store)
    backups = [backups] if isinstance(backups, str | os.PathLike) else backups
    given = {name: value for name, value in overrides.items() if value is not None}
    if not given.get("stall_timeout", 1) > 0:
        raise UsageError("--stall-timeout must be positive.")
    if "stall_timeout" in given:
        given["stall_timeout"] = min(given["stall_timeout"], sys.float_info.max)
    job = _RepairJob(store, given, reporter or Reporter())
    with job.running():
        if dry_run:
            return job.preview() if job.rank.is_rank_zero else Repair()
        if not job.rank.is_rank_zero:
            return job.run_on_other_rank()
        return job.run_on_rank_zero(
            [read_expected_contents(open_store(backup)) for backup in backups],
            accept_new_digest,
            reopen,
        )


class _RepairJob:
    def __init__(self, store: Store, given: Mapping[str, Any], reporter: Reporter) -> None:
        self._store = store
        self._given = given
        self._reporter = reporter
        self.rank = Rank.find()
        self._log = RunLog(store, self.rank, {}, given.get("stall_timeout", 1800))
        self._rendezvous = Rendezvous(store, self.rank, self._log)
        self._quarantine = Quarantine(store)
        self._cleanup = contextlib.ExitStack()
        self._result = Repair(set_aside=self._quarantine.kept)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with explaining_stops(f"The repair of {self._store.name}"), self._cleanup:
                yield
        except BaseException as error:
            self._log.stop(error)
            raise
        self._log.stop(None)

    def preview(self) -> Repair:
        report = DamageReport(read_expected_contents(self._store))
        damage, digest = report.find_damage(self._reporter), report.original_digest()
        plans = filter(was_captured, report.expected.plans.values()) if damage else ()
        settings = {plan.id: find_settings(report.expected, plan) for plan in plans}
        return Repair(damage, {}, [], None if damage else digest, digest, settings)

    def run_on_other_rank(self) -> Repair:
        self._log.start()
        while "task" in (message := self._rendezvous.receive()):
            self._capture(RecapturePlan.model_validate(message["task"]))
        return Repair(**message["result"])

    def run_on_rank_zero(
        self, backups: list[ExpectedContents], accept_new_digest: bool, reopen: bool
    ) -> Repair:
        store = self._store
        if self.rank.world_size > 1:
            self._log.start()
        with self._log.busy():
            borrow_manifest(store, backups)
            report = DamageReport(self._expected_or_reopen())
            self._result.damage = report.find_damage(self._reporter)
            if not self._result.damage:
                self._result.digest = self._result.original_digest = report.original_digest()
            else:
                folder.require_present(store)  # An outage looks like damage too.
                self._log.start()
                store.remove_abandoned()
                offered = (b.plans.keys() & report.expected.plans for b in backups if b.manifest)
                if _never_complete(report.expected) and not any(offered):
                    self._finish_capture(report.expected)
                else:
                    self._replace_files(report, backups, accept_new_digest, reopen)
            if self._result.digest and store.exists(paths.REPAIR):
                self._keep_history(report.expected)
        self._rendezvous.broadcast({"result": dataclasses.asdict(self._result)})
        if self._result.digest:
            store.remove_tree(paths.REPAIR)
        return self._result

    def _expected_or_reopen(self) -> ExpectedContents:
        try:
            return read_expected_contents(self._store)
        except DamagedCacheError as error:
            # Only the original command can rebuild the cache now, and these files would block it.
            if not self._store.exists(paths.MERGE):
                for path in (paths.PLAN, paths.MANIFEST):
                    self._quarantine.keep(path)
            raise IncompleteCacheError(str(error)) from None

    def _replace_files(
        self, report: DamageReport, backups: list[ExpectedContents], accept: bool, reopen: bool
    ) -> None:
        result, expected = self._result, report.expected
        self._warn_of_links()
        replacer = FileReplacer(report, result.damage, self._quarantine)
        result.original_digest, result.mended = replacer.original_digest, replacer.replaced
        self._log.note(repairs=sorted(result.damage), original_digest=result.original_digest)
        replacer.remember_digest()
        replacer.rebuild_documents()
        for any_values, backup in itertools.product(sorted({False, accept}), backups):
            replacer.take_from(backup, any_values=any_values)
        if backups and replacer.wanted:
            values = "" if accept else " with the original values"
            self._reporter.warn(f"--backup gave no intact {name_some(replacer.wanted)}{values}.")
        if reopen and replacer.wanted:
            self._reopen(replacer)
            return
        planner = RecapturePlanner(replacer)
        planner.collect(any_values=accept)
        if lacking := planner.unobtainable():
            raise unobtainable(expected, lacking)
        for task in planner.prepare():
            self._capture_on_all_ranks(task)
            planner.collect(any_values=True)
        if replacer.wanted:
            raise DamagedCacheError(
                f"Capturing again gave no intact {name_some(replacer.wanted)}. Check the "
                f"disk, or give a copy with --backup. {HOW_TO_SALVAGE}"
            )
        with replacer.new_manifest() as new:
            if new is not None:
                if not accept:
                    require_original(replacer, new[0])
                replacer.publish(*new)
        result.digest = folder.read_manifest(self._store).digest
        if expected.manifest is None:
            self._warn_of_attachments(expected)

    def _reopen(self, replacer: FileReplacer) -> None:
        if len(replacer.expected.plans) > 1:
            raise UsageError(
                "No one command wrote a merged cache's shards. Repair the cache that they came "
                "from, and give it with --backup."
            )
        replacer.withdraw_manifest()
        for path in self._result.damage.keys() - replacer.replaced.keys():
            self._quarantine.keep(path)

    def _finish_capture(self, expected: ExpectedContents) -> None:
        store, plan = self._store, expected.contents
        assert isinstance(plan, Plan)
        for path in self._result.damage:
            self._quarantine.keep(path)
        if not was_captured(plan) or store.exists(paths.MERGE):
            kept = " Its damaged files were set aside." if self._quarantine.kept else ""
            raise IncompleteCacheError(
                f"{store.name} was never complete.{kept} {folder.HOW_TO_FINISH}"
            )
        self._reporter.note("The capture was never complete, so it is resumed.")
        settings = find_settings(expected, plan)
        self._capture_on_all_ranks(RecapturePlan(plan=summarize_plan(plan), settings=settings))
        self._result.mended = dict.fromkeys(self._result.damage, "captured")
        self._result.digest = folder.read_manifest(store).digest

    def _capture_on_all_ranks(self, task: RecapturePlan) -> None:
        with self._log.busy(False):
            self._rendezvous.broadcast({"task": task.model_dump(mode="json")})
        self._capture(task)

    def _capture(self, task: RecapturePlan) -> None:
        out = open_work_directory(self._store, task.plan.id) if task.rewrite else self._store
        names = f"--model {task.settings.get('model')}"
        if task.needs_data:
            names += f" and --data {' '.join(map(str, task.settings.get('data', ())))}"
        try:
            settings = with_overrides(task.settings, task.plan, self._given, out.address)
            with self._log.busy():
                capture = make_capture(settings, task, self._reporter)
                keep_process_group(settings, self._cleanup)
                capture.write(shards_verified=True)
        except IdentityError as error:
            lines = "\n".join(error.differences) or f"  {error}"
            raise IdentityError(
                f"This is not what {self._store.name} was captured with:\n{lines}\n"
                f"Give the capture's own --model, --data or --chat-template. {HOW_TO_SALVAGE}",
                differences=error.differences,
            ) from None
        except UsageError as error:
            raise UsageError(
                f"{error}\nThe repair uses the capture's {names}. Give the flag of anything that "
                f"has moved. {HOW_TO_SALVAGE}"
            ) from None

    def _warn_of_attachments(self, expected: ExpectedContents) -> None:
        if found := [path for path in ATTACHMENTS if path in expected.files]:
            self._reporter.warn(
                f"{' and '.join(found)}: the checksum was lost with the manifest, so this was "
                "only checked to be readable."
            )
        if expected.contents.tokenizer and paths.TOKENIZER not in expected.files:
            self._reporter.warn(f"There is no {paths.TOKENIZER}, so the cache now lists none.")

    def _warn_of_links(self) -> None:
        if shared := [path for path in self._result.damage if self._store.count_names(path) > 1]:
            self._reporter.warn(
                f"Hard links to {name_some(shared)} lie elsewhere, as after a merge, and "
                "stay damaged. Repair those caches too: --backup takes the files from this one."
            )

    def _keep_history(self, expected: ExpectedContents) -> None:
        """Move the withdrawn manifest and the run records out of runs/repair/ before it goes."""
        store = self._store
        with contextlib.suppress(DamagedFileError):
            if store.read(paths.WITHDRAWN) != store.read(paths.MANIFEST):
                self._quarantine.keep(paths.WITHDRAWN)
        for plan in expected.plans:
            for name in read_runs(open_work_directory(store, plan)):
                store.move(f"{paths.REPAIR}/{plan}/{paths.RUNS}/{name}", f"{paths.RUNS}/{name}")


def _never_complete(expected: ExpectedContents) -> bool:
    """Whether the manifest was never written, rather than lost, as far as the files show."""
    store = expected.store
    traces = [paths.MANIFEST, paths.WITHDRAWN, f"{paths.REPAIR}/digest"]
    if any(map(store.exists, traces + [f"{paths.REPAIR}/{plan}" for plan in expected.plans])):
        return False
    if any(map(paths.PREPARED_NAME.fullmatch, store.names(paths.PREPARED))):
        return True
    return not store.exists(paths.INDEX) and not all(map(store.exists, expected.shards))
