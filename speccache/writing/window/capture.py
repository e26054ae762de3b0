"""One rank's part in a capture with a window, between its plan and its end."""

from collections.abc import Callable, Iterator

import numpy as np

from speccache.errors import PreflightError, UsageError
from speccache.following import files
from speccache.format import paths
from speccache.format.documents import Plan, seal
from speccache.format.fields import columns_of
from speccache.format.following import PlannedFiles
from speccache.reading import folder
from speccache.reading.shard import ShardReader
from speccache.reporting import Reporter, terms
from speccache.storage import Store
from speccache.writing.planning import Preparation
from speccache.writing.publisher import FinishedShard, ShardHooks
from speccache.writing.ranks import Rank
from speccache.writing.runs import RunLog
from speccache.writing.window import summaries
from speccache.writing.window.budget import Budget, Window
from speccache.writing.window.coordinator import Coordinator
from speccache.writing.window.tasks import Tasks

HOW_TO_FIX = (
    "Delete each damaged shard: the capture writes it again when a trainer needs it. If a file "
    f"in {paths.SUMMARIES}/ is damaged, delete that too, and its shard then counts as new. For any "
    "other file, stop the capture, delete the file, and run the capture again."
)


def find_budget(
    store: Store, window: Window, plan: Plan, preparation: Preparation | None
) -> Budget:
    path, state = paths.planned_files(plan.id), files.read_window_state(store, plan.id)
    planned = preparation or folder.read_document(store, path, PlannedFiles)
    raw_bytes = np.array(planned.raw_bytes, np.int64)
    return Budget.of(window, plan, raw_bytes, state.shuffle_shards if state else None)


def require_same_mode(store: Store, plan: Plan, window: Window | None) -> None:
    """Eviction touches only a capture that began with a window, and that one always has one."""
    if plan.has_window and window is None:
        raise PreflightError(
            f"{store.name} holds a capture with a --window, and was left as it is. Give --window "
            "again. One that holds everything makes a complete cache of it."
        )
    is_written = len(folder.published_shards(store)) >= len(plan.shards)
    if window is not None and not (plan.has_window or is_written):
        raise PreflightError(
            f"{store.name} holds a capture that began without --window, so its shards are never "
            f"evicted. Leave out --window to resume it, or give a new {terms().out}."
        )


def refuse_window(store: Store) -> None:
    """A repair would take the evicted shards for lost ones."""
    if folder.has_window(store):
        raise UsageError(
            f"{store.name} is a capture with a window, and needs no repair. {HOW_TO_FIX}"
        )


def drop_window(store: Store, plan: Plan) -> Plan:
    """Make an ordinary capture of one that has all its shards at once."""
    store.remove(paths.SUMMARIES, paths.SUMMARY_NAME)
    plan = plan.with_window(False)
    store.overwrite(paths.PLAN, seal(plan))
    return plan


class WindowCapture:
    def __init__(
        self, store: Store, plan: Plan, budget: Budget, rank: Rank, log: RunLog, reporter: Reporter
    ) -> None:
        self._store, self._plan, self._log, self._reporter = store, plan, log, reporter
        self._budget = budget
        self.hooks = ShardHooks(before_publishing=self._check, after_publishing=self._wake)
        self._has_differed = False
        self._coordinator = None
        if rank.is_rank_zero:
            self._coordinator = Coordinator(store, plan, budget, log, reporter)
            try:
                self._coordinator.start()
            except BaseException:
                self.close()
                raise
        self.tasks = Tasks(store, plan.id, rank, log, self._coordinator)

    @property
    def is_over(self) -> bool:
        return self.tasks.outcome is not None

    def limit_of(self, number: int) -> int:
        return int(self._budget.bounds[number])

    def longest_shard(self) -> int:
        """Return the shard of the longest sample. Any shard may fall to any rank."""
        planned = files.read_planned_files(self._store, self._plan)
        lengths = files.parse_planned_index(planned, self._plan)["length"].to_numpy()
        return int(files.first_samples(self._plan).searchsorted(lengths.argmax(), "right")) - 1

    def shards(self, on_idle: Callable[[], bool]) -> Iterator[int | None]:
        """Yield this rank's shards until the capture ends, and None before each wait."""
        tasks, timeline = self.tasks, self._log.timeline
        while True:
            with timeline.pause("storage"):
                number = tasks.take()
            if number is not None:
                yield number
            elif tasks.outcome:
                return
            else:
                yield None
                tasks.wait(on_idle)

    def close(self) -> None:
        if self._coordinator:
            self._coordinator.close()

    def _check(self, shard: FinishedShard) -> None:
        with shard.staged.reopen() as file:
            reader = ShardReader(file, columns_of(self._plan.fields), self._plan.codec.name)
            is_equal = summaries.check_or_publish(self._store, self._plan, reader)
        if not (is_equal or self._has_differed):
            self._has_differed = True
            self._reporter.warn(
                f"Shard {shard.header.number} was captured again with the same tokens, and its "
                "values differ by rounding: this engine does not repeat its bits. `speccache "
                "inspect` shows by how much."
            )

    def _wake(self, shard: FinishedShard) -> None:
        if self._coordinator:
            self._coordinator.wake()
