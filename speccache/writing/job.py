"""One rank's part in a writing job: agree on the plan, get shards, and finish the cache."""

import contextlib
import itertools
import platform
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from speccache.errors import (
    DamagedCacheError,
    DamagedFileError,
    IdentityError,
    PreflightError,
    UsageError,
)
from speccache.following.files import planned_manifest
from speccache.format import paths
from speccache.format.documents import HeadDocument, Manifest, Plan, PlanSummary, seal
from speccache.format.identity import require_same
from speccache.format.shard_order import shard_positions
from speccache.reading import folder
from speccache.reading.description import read_description
from speccache.reporting import Reporter, name_some, terms
from speccache.storage import Store
from speccache.writing import finish
from speccache.writing.assignment import Assignment, assign
from speccache.writing.forecast import Forecast
from speccache.writing.lockstep import largest_first
from speccache.writing.planned_files import publish_planned_files
from speccache.writing.planning import Planner, Preparation
from speccache.writing.preflight import EXAMPLES, Preflight, assess, find_plan
from speccache.writing.prompts import Prompt
from speccache.writing.ranks import Rank
from speccache.writing.reject_limit import RejectLimit
from speccache.writing.runs import JOB_FOLDER, JOB_NAME, RunLog, old_fsdp_warning
from speccache.writing.shard_sink import stop_if_hopeless
from speccache.writing.spool import Entry, publish_prepared, read_prepared
from speccache.writing.window.budget import Budget, Window
from speccache.writing.window.capture import (
    WindowCapture,
    drop_window,
    find_budget,
    require_same_mode,
)


@dataclass(frozen=True)
class Rewrite:
    """Asks a job to write some files of an existing plan again, and no manifest.

    Files that the folder already has are kept. The folder needs no other file of the cache: a
    missing plan is made again from the prompts. The caller checks that there is enough room.
    """

    #: The job refuses prompts, a producer or a folder that belong to another plan.
    plan: PlanSummary
    #: Each rank writes its share of these shards in this order.
    shards: Sequence[int]
    head: bool = False
    #: Whether to write the target's config and the tokenizer.
    attachments: bool = False


@dataclass
class Job:
    store: Store
    planner: Planner
    rank: Rank
    log: RunLog
    reporter: Reporter
    max_reject_rate: float
    max_bytes: int | None
    #: None writes all that the cache lacks, and then the manifest.
    rewrite: Rewrite | None = None
    #: Whether the caller has verified the values of the shards that are already published.
    shards_verified: bool = False
    window: Window | None = None
    #: Whether the ranks' forwards wait for each other.
    lockstep: bool = False
    #: Set by `start`, if there is a window and it lacks a shard.
    windowed: WindowCapture | None = field(init=False, default=None)
    #: Only rank 0 has one.
    _forecast: Forecast | None = field(init=False, default=None)
    _assignment: Assignment = field(init=False)
    #: The shards that were published when rank 0 began. It reads only their descriptions.
    _unchecked_shards: int = field(init=False, default=0)

    def preview(self) -> Preflight:
        """Make every check of `start`, and write nothing."""
        with self._planned(self._existing_plan(), None) as (plan, preparation):
            preflight = self._assess(plan, preparation)
        if preparation is not None:
            return preflight
        entries = (e for n in self.missing_shards(plan) for e in self.read_entries(plan, n) or ())
        prompts = (entry for entry in entries if isinstance(entry, Prompt))
        return replace(preflight, examples=tuple(itertools.islice(prompts, EXAMPLES)))

    def start(self, on_preflight: Callable[[Preflight], None]) -> Plan:
        """Return the plan, once the prompts of every missing shard are published and assigned."""
        existed = self.store.exists("")
        try:
            plan = self._start(on_preflight)
            missing = self.missing_shards(plan)
            to_assign = [] if plan.has_window else missing
            self._assignment = assign(self.store, self.rank, self.log, to_assign)
            self._require_staging_room(plan, missing)
            if missing and (budget := self._budget(plan, None)):
                self.windowed = WindowCapture(
                    self.store, plan, budget, self.rank, self.log, self.reporter
                )
            return plan
        except BaseException as error:
            self.log.stop(error)
            # A lone run that has published nothing leaves no trace.
            if self.rank.world_size == 1 and not any(
                map(self.store.exists, (paths.PLAN, paths.PREPARED))
            ):
                self.log.discard()
                if not existed:
                    with contextlib.suppress(OSError):
                        self.store.remove("")
            raise

    def stop(self, error: BaseException | None) -> None:
        try:
            if self.windowed:
                self.windowed.close()
        finally:
            self.log.stop(error)

    def own_shards(self, plan: Plan, missing: list[int]) -> list[int]:
        """Return this rank's part of the missing shards, in the order in which it writes them."""
        own = [number for number in missing if self._assignment.owner(number) == self.rank.number]
        return largest_first(plan, own) if self.lockstep and not self.rewrite else own

    def in_turn(self, plan: Plan, own: list[int]) -> Iterator[int]:
        """Yield the shards, and the rest in a follower's order as soon as one has come."""
        for done, number in enumerate(own):
            if not self.rewrite and self.store.exists(paths.FOLLOWED):
                rest = sorted(own[done:], key=shard_positions(len(plan.shards), 0).item)
                yield from self.own_shards(plan, rest)
                return
            yield number

    def note_published(self, number: int, size: int) -> None:
        if self._forecast is not None:
            self._forecast.watch(self.reporter, number, size)

    def new_limit(self) -> RejectLimit:
        return RejectLimit(self.max_reject_rate, "samples")

    def missing_shards(self, plan: Plan) -> list[int]:
        done = folder.published_shards(self.store)
        wanted = dict.fromkeys(self.rewrite.shards) if self.rewrite else range(len(plan.shards))
        return [number for number in wanted if number not in done]

    def lacks_head(self, plan: Plan) -> bool:
        is_wanted = self.rewrite is None or self.rewrite.head
        return is_wanted and plan.has_head and not self._has_head()

    def read_entries(self, plan: Plan, number: int) -> list[Entry] | None:
        """Return a shard's inputs, or None if another job has published it meanwhile."""
        prepared = paths.prepared(plan.shards[number].prompts)

        def is_published() -> bool:
            return not plan.has_window and self.store.exists(paths.shard(number))

        if not self.rank.is_rank_zero:
            self.log.wait(
                lambda: self.store.exists(prepared) or is_published(),
                lambda: f"rank 0 to prepare shard {number}",
            )
        try:
            return (
                None if is_published() else read_prepared(self.store, plan.shards[number].prompts)
            )
        except DamagedFileError as error:
            if is_published():
                return None
            raise DamagedCacheError(
                f"{self.store.name}/{error}. Delete the folder {paths.PREPARED}/, and run the "
                "same command again: it tokenises anew, and keeps the shards."
            ) from None

    def complete(self, plan: Plan, tick: Callable[[], None]) -> Manifest | None:
        """Wait for the other ranks, and return the manifest if this job makes one."""
        if self.rewrite:
            if self.rank.is_rank_zero:
                self._await_shards(plan, tick)
                if self.rewrite.attachments:
                    for path, data in self.planner.attachments.items():
                        finish.publish_bytes(self.store, path, data)
            return None
        if self.windowed and self.windowed.tasks.outcome == "ended":
            return planned_manifest(self.store, plan)
        if not self.rank.is_rank_zero:
            self.log.wait(lambda: self.store.exists(paths.MANIFEST), lambda: self._awaited(plan))
        elif not self.store.exists(paths.MANIFEST):
            self._await_shards(plan, tick)
            with self.log.busy():
                plan = drop_window(self.store, plan) if plan.has_window else plan
                finish.publish_manifest(
                    self.store, plan, self.planner.attachments, self.new_limit()
                )
        if self.rank.is_rank_zero:
            # A finished cache may be read-only by now.
            with contextlib.suppress(OSError):
                self.store.remove_abandoned(older_than=self.log.started_at)
                self.store.remove(paths.PREPARED, paths.PREPARED_NAME)
                self.store.remove(JOB_FOLDER, JOB_NAME)
            self._note_unchecked_shards()
        return folder.read_manifest(self.store)

    def _await_shards(self, plan: Plan, tick: Callable[[], None]) -> None:
        self.log.wait(lambda: not self.missing_shards(plan), lambda: self._awaited(plan), tick)

    def _start(self, on_preflight: Callable[[Preflight], None]) -> Plan:
        plan = self._existing_plan()
        if not self.store.exists(paths.MANIFEST):
            if refusal := self.store.write_refusal(0):
                raise PreflightError(refusal)
            self.log.start()
            self.store.remove_abandoned()
        if not self.rank.is_rank_zero:
            return plan or self._await_plan()
        scratch = self.store.scratch
        with self.log.busy(), self._planned(plan, scratch) as (plan, preparation):
            preflight = self._assess(plan, preparation)
            on_preflight(preflight)
            if preflight.refusal:
                raise PreflightError(preflight.refusal)
            self._unchecked_shards = preflight.shards_done
            if preflight.complete:
                return plan
            if changes := self.log.note_other_environments():
                self.reporter.warn(
                    f"This resume runs in another environment: {'; '.join(changes)}. Its shards "
                    "may differ in their last bits from those of an unbroken run."
                )
            if preflight.shards_done and (warning := old_fsdp_warning(self.store)):
                self.reporter.warn(warning)
            self.log.note(plan=plan.id, shard_tokens=plan.shard_tokens)
            return self._publish_plan(preparation) if preparation else plan

    def _budget(self, plan: Plan, preparation: Preparation | None) -> Budget | None:
        if self.window is None or not plan.has_window:
            return None
        if preparation is None and not self.rank.is_rank_zero:
            planned = paths.planned_files(plan.id)
            self.log.wait(lambda: self.store.exists(planned), lambda: "rank 0 to prepare the data")
        return find_budget(self.store, self.window, plan, preparation)

    def _require_staging_room(self, plan: Plan, missing: list[int]) -> None:
        """Rank 0's preflight saw only its own TMPDIR, which a node's other ranks usually share."""
        if own := missing if plan.has_window else self.own_shards(plan, missing):
            forecast = self._forecast or Forecast(plan, self.planner.recipe.head_bytes, None)
            ranks = min(self.rank.local_rank + 1, len(missing))
            if refusal := self.store.write_refusal(ranks * forecast.largest_shard(own)):
                raise PreflightError(f"Rank {self.rank.number} on {platform.node()}: {refusal}")

    def _note_unchecked_shards(self) -> None:
        if self._unchecked_shards and not self.shards_verified:
            self.reporter.note(
                f"Shards kept from earlier runs: {self._unchecked_shards:,}. Their values were not "
                f"checked again; `speccache validate {shlex.quote(self.store.name)}` does that."
            )

    def _has_head(self) -> bool:
        return all(map(self.store.exists, (paths.HEAD, paths.WEIGHTS)))

    def _awaited(self, plan: Plan) -> str:
        owned = [f"{n} (rank {self._assignment.owner(n)})" for n in self.missing_shards(plan)]
        return f"shards {name_some(owned, 16)}" if owned else "rank 0 to write the manifest"

    @contextlib.contextmanager
    def _planned(
        self, plan: Plan | None, scratch: Path | None
    ) -> Iterator[tuple[Plan, Preparation | None]]:
        if plan is not None and not self._must_read_prompts(plan):
            yield plan, None
            return
        pinned = self.rewrite.plan.identity if self.rewrite else None
        lost = None if plan else self._lost_plan_id()
        with self.planner.prepare(plan, scratch, self.reporter, pinned, lost) as preparation:
            if plan is None and self.store.exists(paths.PLAN):
                yield self._adopt_published(preparation.plan), None
                return
            if plan is None and self.rewrite:
                self._check_rewrite(preparation.plan)
                # The original names and paths, so that plan.json gets the same bytes again.
                plan = preparation.plan.model_copy(update={"origin": self.rewrite.plan.origin})
                preparation = replace(preparation, plan=plan)
            if plan is None and not self.window and self.store.names(paths.SUMMARIES):
                require_same_mode(self.store, preparation.plan.with_window(True), None)
            if plan is None and self.window:
                preparation = replace(preparation, plan=preparation.plan.with_window(True))
            yield preparation.plan, preparation

    def _lost_plan_id(self) -> str | None:
        if self.rewrite:
            return self.rewrite.plan.id
        for number in sorted(folder.published_shards(self.store))[:1]:
            with (
                contextlib.suppress(DamagedFileError),
                self.store.open(paths.shard(number)) as file,
            ):
                return read_description(file).header.plan
        return None

    def _existing_plan(self) -> Plan | None:
        if folder.holds_document(self.store, paths.MERGE):
            raise PreflightError(
                f"{self.store.name} is a merged cache, and was left as it is. Give a new "
                f"{terms().out} folder, and then join the two with `speccache merge`."
            )
        plan = find_plan(self.store)
        if plan is not None:
            self._check(plan)
            if self.store.exists(paths.MANIFEST):
                self._check_complete()
        return plan

    def _check(self, plan: Plan) -> None:
        self._check_rewrite(plan)
        require_same_mode(self.store, plan, self.window)
        try:
            self.planner.check(plan, self.reporter if self.rank.is_rank_zero else Reporter())
        except IdentityError as error:
            if folder.published_shards(self.store):
                raise
            raise IdentityError(
                f"{error} It has no shard yet, so you can also delete it.",
                differences=error.differences,
            ) from None

    def _check_rewrite(self, plan: Plan) -> None:
        if self.rewrite is None:
            return
        if plan.id != self.rewrite.plan.id:
            require_same(self.store.name, self.rewrite.plan.identity, plan.identity)
            cause = (
                "  the plan: it is lost, and made anew it has other sample ids or shards. If "
                "the capture had --shard-tokens, give --reopen and run that command again."
            )
            raise IdentityError(
                f"{self.store.name} has another plan than the shards to write again:\n{cause}",
                differences=[cause],
            )
        if unknown := [n for n in self.rewrite.shards if not 0 <= n < len(plan.shards)]:
            raise UsageError(
                f"The plan has {len(plan.shards):,} shards, and no shard {name_some(unknown)}."
            )

    def _check_complete(self) -> None:
        manifest = folder.read_manifest(self.store)
        folder.require_all_files(self.store, manifest)
        for path, size in manifest.sizes().items() if self.rank.is_rank_zero else ():
            with self.store.open(path) as file:
                file.require_size(size)

    def _await_plan(self) -> Plan:
        self.log.wait(
            lambda: self.store.exists(paths.PLAN),
            lambda: "rank 0 to prepare the data and publish plan.json",
        )
        plan = folder.read_plan(self.store)
        with self.log.busy():
            self._check(plan)
        return plan

    def _must_read_prompts(self, plan: Plan) -> bool:
        prepared = {f"{paths.PREPARED}/{name}" for name in self.store.names(paths.PREPARED)}
        needed = [paths.prepared(plan.shards[n].prompts) for n in self._shards_to_prepare(plan)]
        if plan.has_window:
            listed = [paths.INDEX, *self.planner.attachments]
            needed += [paths.prepared_attachment(plan.id, path) for path in listed]
            needed.append(paths.planned_files(plan.id))
        return not prepared.issuperset(needed)

    def _shards_to_prepare(self, plan: Plan) -> Sequence[int]:
        """A window may evict any shard, and then needs its prompts again."""
        return range(len(plan.shards)) if plan.has_window else self.missing_shards(plan)

    def _assess(self, plan: Plan, preparation: Preparation | None) -> Preflight:
        self._forecast = Forecast(plan, self.planner.recipe.head_bytes, self.max_bytes)
        if not self.store.exists(paths.MANIFEST):
            # The manifest will read these again: keeping them would hold every record in memory.
            limit = self.new_limit()
            if plan.has_window:  # A capture that still runs may evict any of them.
                for number, size in folder.shard_sizes(self.store).items():
                    self._forecast.add(number, size)
            else:
                done = folder.published_shards(self.store)
                for description in finish.read_published(self.store, plan, done, limit):
                    self._forecast.add(description.header.number, description.entry.bytes)
            stop_if_hopeless(limit, plan)
            if plan.has_head and self._has_head():
                head = folder.read_document(self.store, paths.HEAD, HeadDocument)
                folder.verify_file(self.store, head.weights)
        budget = self._budget(plan, preparation)
        preflight = assess(self.store, self._forecast, preparation, self.rank.world_size, budget)
        # A refusal is about room for the whole plan, which a rewrite does not need.
        return replace(preflight, refusal=None) if self.rewrite else preflight

    def _publish_plan(self, preparation: Preparation) -> Plan:
        plan = preparation.plan
        for number in self._shards_to_prepare(plan):
            encoded = map(preparation.spool.encoded, preparation.groups[number].tolist())
            publish_prepared(self.store, plan.shards[number].prompts, encoded)
        publish_planned_files(self.store, preparation, self.planner.attachments)
        return plan if self.store.publish(paths.PLAN, seal(plan)) else self._adopt_published(plan)

    def _adopt_published(self, ours: Plan) -> Plan:
        """Another run published its plan first, so use that one if it matches."""
        published = folder.read_plan(self.store)
        if published.id != ours.id:
            require_same(self.store.name, published.identity, ours.identity)
            self._check(published)
        require_same_mode(self.store, published, self.window)
        return published
