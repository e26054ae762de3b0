"""`speccache repair`: replace what is damaged, and end with the original digest."""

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
)
from speccache.format import paths
from speccache.format.documents import Plan, PlanSummary
from speccache.reading import folder
from speccache.repairing.borrowing import borrow_manifest
from speccache.repairing.damage_report import DamageReport
from speccache.repairing.expected_contents import (
    ATTACHMENTS,
    ExpectedContents,
    read_expected_contents,
)
from speccache.repairing.recapture import (
    Recapture,
    RecapturePlan,
    keep_process_group,
    open_work_directory,
)
from speccache.repairing.recapture_plans import RecapturePlanner
from speccache.repairing.refusals import HOW_TO_SALVAGE, require_original, unobtainable
from speccache.repairing.rendezvous import Rendezvous
from speccache.repairing.replacing import FileReplacer, Quarantine
from speccache.repairing.settings import (
    OVERRIDES,
    find_settings,
    read_runs,
    was_captured,
    with_overrides,
)
from speccache.reporting import Reporter, name_some
from speccache.storage import Store, open_store
from speccache.writing.ranks import Rank
from speccache.writing.runs import RunLog
from speccache.writing.stopping import explaining_stops

Location = str | os.PathLike[str]


@dataclass
class Repair:
    """What `repair` found and did."""

    #: By file: its first fault.
    damage: dict[str, str] = field(default_factory=dict)
    #: By file: how it was replaced.
    mended: dict[str, str] = field(default_factory=dict)
    #: Where the replaced files are now, within the cache.
    set_aside: list[str] = field(default_factory=list)
    #: None while the cache is not sound: after a dry run, or when it was reopened.
    digest: str | None = None
    #: None where nothing was left that knew it.
    original_digest: str | None = None
    #: Of a dry run: by plan, the settings that a new capture would have.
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
    backups = [backups] if isinstance(backups, str | os.PathLike) else backups
    given = {name: value for name, value in overrides.items() if value is not None}
    if not given.get("stall_timeout", 1) > 0:
        raise UsageError("--stall-timeout must be positive.")
    if "stall_timeout" in given:
        given["stall_timeout"] = min(given["stall_timeout"], sys.float_info.max)
    job = _RepairJob(store, given, reporter or Reporter())
    with job.running():
        if dry_run:
            return job.preview() if job.rank.leads else Repair()
        if not job.rank.leads:
            return job.follow()
        return job.lead(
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
        survey = DamageReport(read_expected_contents(self._store))
        damage, digest = survey.find_damage(self._reporter), survey.original_digest()
        plans = filter(was_captured, survey.outline.plans.values()) if damage else ()
        settings = {plan.id: find_settings(survey.outline, plan) for plan in plans}
        return Repair(damage, {}, [], None if damage else digest, digest, settings)

    def follow(self) -> Repair:
        self._log.start()
        while "order" in (news := self._rendezvous.listen()):
            self._capture(RecapturePlan.model_validate(news["order"]))
        return Repair(**news["result"])

    def lead(
        self, backups: list[ExpectedContents], accept_new_digest: bool, reopen: bool
    ) -> Repair:
        store = self._store
        if self.rank.world_size > 1:
            self._log.start()
        with self._log.busy():
            borrow_manifest(store, backups)
            survey = DamageReport(self._outline_or_reopen())
            self._result.damage = survey.find_damage(self._reporter)
            if not self._result.damage:
                self._result.digest = self._result.original_digest = survey.original_digest()
            else:
                self._log.start()
                store.remove_abandoned()
                offered = (b.plans.keys() & survey.outline.plans for b in backups if b.manifest)
                if _never_complete(survey.outline) and not any(offered):
                    self._finish_capture(survey.outline)
                else:
                    self._mend(survey, backups, accept_new_digest, reopen)
            if self._result.digest and store.exists(paths.REPAIR):
                self._keep_history(survey.outline)
        self._rendezvous.tell({"result": dataclasses.asdict(self._result)})
        if self._result.digest:
            store.remove_tree(paths.REPAIR)
        return self._result

    def _outline_or_reopen(self) -> ExpectedContents:
        try:
            return read_expected_contents(self._store)
        except DamagedCacheError as error:
            # Only the command that made the cache knows it now, and these two would stop it.
            if not self._store.exists(paths.MERGE):
                for path in (paths.PLAN, paths.MANIFEST):
                    self._quarantine.keep(path)
            raise IncompleteCacheError(str(error)) from None

    def _mend(
        self, survey: DamageReport, backups: list[ExpectedContents], accept: bool, reopen: bool
    ) -> None:
        result, outline = self._result, survey.outline
        self._warn_of_links()
        mender = FileReplacer(survey, result.damage, self._quarantine)
        result.original_digest, result.mended = mender.original_digest, mender.mended
        self._log.note(repairs=sorted(result.damage), original_digest=result.original_digest)
        mender.remember_digest()
        mender.rebuild_documents()
        for any_values, backup in itertools.product(sorted({False, accept}), backups):
            mender.take_from(backup, any_values=any_values)
        if backups and mender.wanted:
            self._reporter.warn(
                f"--backup gave no sound {name_some(mender.wanted)}"
                + " with the original values" * (not accept)
                + "."
            )
        if reopen and mender.wanted:
            self._reopen(outline, mender)
            return
        workshops = RecapturePlanner(survey, mender, self._quarantine)
        workshops.collect(any_values=accept)
        if lacking := workshops.unobtainable():
            raise unobtainable(outline, lacking)
        for order in workshops.place_orders():
            self._order_all(order)
            workshops.collect(any_values=True)
        if mender.wanted:
            raise DamagedCacheError(
                f"Capturing again gave no sound {name_some(mender.wanted)}. Check the "
                f"disk, or give a copy with --backup. {HOW_TO_SALVAGE}"
            )
        with mender.new_manifest() as new:
            if new is not None:
                if not accept:
                    require_original(outline, mender, new[0])
                mender.publish(*new)
        result.digest = folder.read_manifest(self._store).digest
        if outline.manifest is None:
            self._warn_of_attachments(outline)

    def _reopen(self, outline: ExpectedContents, mender: FileReplacer) -> None:
        if len(outline.plans) > 1:
            raise UsageError(
                "No one command wrote a merged cache's shards. Repair the cache that they came "
                "from, and give it with --backup."
            )
        mender.withdraw_manifest()
        for path in self._result.damage.keys() - mender.mended.keys():
            self._quarantine.keep(path)

    def _finish_capture(self, outline: ExpectedContents) -> None:
        store, plan = self._store, outline.contents
        assert isinstance(plan, Plan)
        for path in self._result.damage:
            self._quarantine.keep(path)
        if not was_captured(plan) or store.exists(paths.MERGE):
            kept = " Its damaged files were set aside." if self._quarantine.kept else ""
            raise IncompleteCacheError(
                f"{store.name} was never complete.{kept} {folder.HOW_TO_FINISH}"
            )
        self._reporter.note("The capture was never complete, so it is resumed.")
        summary = PlanSummary(id=plan.id, identity=plan.identity, origin=plan.origin)
        settings = find_settings(outline, plan)
        self._order_all(RecapturePlan(plan=summary, tokenizer=None, settings=settings, shards=None))
        self._result.mended = dict.fromkeys(self._result.damage, "captured")
        self._result.digest = folder.read_manifest(store).digest

    def _order_all(self, order: RecapturePlan) -> None:
        with self._log.busy(False):
            self._rendezvous.tell({"order": order.model_dump(mode="json")})
        self._capture(order)

    def _capture(self, order: RecapturePlan) -> None:
        out = (
            self._store if order.shards is None else open_work_directory(self._store, order.plan.id)
        )
        names = f"--model {order.settings.get('model')}"
        if order.needs_data:
            names += f" and --data {' '.join(map(str, order.settings.get('data', ())))}"
        try:
            settings = with_overrides(order.settings, order.plan, self._given, out.address)
            with self._log.busy():
                recapture = Recapture(settings, order, self._reporter)
                keep_process_group(settings, self._cleanup)
                recapture.fill_order()
        except IdentityError as error:
            lines = "".join(line for line in str(error).splitlines(True) if line[:2] == "  ")
            raise IdentityError(
                f"This is not what {self._store.name} was captured with:\n{lines.rstrip()}\n"
                f"Give the capture's own --model, --data or --chat-template. {HOW_TO_SALVAGE}"
            ) from None
        except UsageError as error:
            raise UsageError(
                f"{error}\nThe repair uses the capture's {names}. Give the flag of anything that "
                f"has moved. {HOW_TO_SALVAGE}"
            ) from None

    def _warn_of_attachments(self, outline: ExpectedContents) -> None:
        if found := [path for path in ATTACHMENTS if path in outline.files]:
            self._reporter.warn(
                f"{' and '.join(found)}: the checksum was lost with the manifest, so this was "
                "only checked to be readable."
            )
        if outline.contents.tokenizer and paths.TOKENIZER not in outline.files:
            self._reporter.warn(f"There is no {paths.TOKENIZER}, so the cache now lists none.")

    def _warn_of_links(self) -> None:
        if shared := [path for path in self._result.damage if self._store.count_names(path) > 1]:
            self._reporter.warn(
                f"Hard links to {name_some(shared)} lie elsewhere, as after a merge, and "
                "stay damaged. Repair those caches too: --backup takes the files from this one."
            )

    def _keep_history(self, outline: ExpectedContents) -> None:
        """Take from runs/repair/ what it holds the only copy of."""
        store = self._store
        with contextlib.suppress(DamagedFileError):
            if store.read(paths.WITHDRAWN) != store.read(paths.MANIFEST):
                self._quarantine.keep(paths.WITHDRAWN)
        for plan in outline.plans:
            for name in read_runs(open_work_directory(store, plan)):
                store.move(f"{paths.REPAIR}/{plan}/{paths.RUNS}/{name}", f"{paths.RUNS}/{name}")


def _never_complete(outline: ExpectedContents) -> bool:
    """Whether the manifest is yet to be written, as far as the files tell that from its loss."""
    store = outline.store
    traces = [paths.MANIFEST, paths.WITHDRAWN, f"{paths.REPAIR}/digest"]
    if any(map(store.exists, traces + [f"{paths.REPAIR}/{plan}" for plan in outline.plans])):
        return False
    if any(map(paths.PREPARED_NAME.fullmatch, store.names(paths.PREPARED))):
        return True
    return not store.exists(paths.INDEX) and not all(map(store.exists, outline.slots))
