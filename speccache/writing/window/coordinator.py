"""Rank 0's thread that evicts shards, and gives each capturing rank the next ones to write.

Room is reserved here alone, before a rank begins a shard, so the ranks need no lock.
"""

import contextvars
import itertools
import secrets
import threading
import time
from collections.abc import Sequence
from typing import Literal

from speccache.errors import CaptureError, DamagedFileError
from speccache.following import files
from speccache.following.trainers import LONG_PAUSE_SECONDS, Trainer, as_trainers, describe_pause
from speccache.following.watch import FIRST_POLL_SECONDS, slower
from speccache.format import paths
from speccache.format.documents import Plan, seal
from speccache.format.following import (
    ABSENT,
    AS_PLANNED,
    NOT_AS_PLANNED,
    FollowerState,
    WindowState,
)
from speccache.reading import folder
from speccache.reading.shard import open_shard
from speccache.reporting import Reporter
from speccache.storage import Store
from speccache.storage.base import is_orphan
from speccache.threads import ThreadPool, starting_threads
from speccache.writing.publisher import MAX_STAGED_SHARDS
from speccache.writing.runs import RunLog
from speccache.writing.window import summaries
from speccache.writing.window.budget import Budget
from speccache.writing.window.policy import Decision, Policy

Phase = Literal["capturing", "paused", "ended", "complete"]

#: Beyond those that it stages, a rank has a shard to begin before it next hears from rank 0.
TASKS_PER_RANK = MAX_STAGED_SHARDS + 1
_CLOCKS = {"beat", "time"}
_REQUESTS_AT_ONCE = 16
_BEAT_SECONDS = 1.0
#: With so many ranks on both sides, the folder is polled once a second.
_RANKS_A_SECOND = 128


class Coordinator:
    def __init__(
        self,
        store: Store,
        plan: Plan,
        budget: Budget,
        log: RunLog,
        reporter: Reporter,
    ) -> None:
        self._store, self._plan, self._budget = store, plan, budget
        self._log, self._reporter = log, reporter
        self._policy = Policy(budget)
        self._earlier = files.read_window_state(store, plan.id)
        self._session, self._serials = secrets.token_hex(8), itertools.count()
        self._pool = ThreadPool(_REQUESTS_AT_ONCE, "speccache-window")
        self._on_disk: dict[int, int] = {}
        self._marks = bytearray(ABSENT.encode() * len(plan.shards))
        #: Each rank's process, and each process's shards with their serial numbers.
        self._workers: dict[int, str] = {}
        self._tasks: dict[str, dict[int, int]] = {}
        self._followers: dict[str, tuple[int, FollowerState]] = {}
        self._first_stamps = store.stamps(paths.FOLLOWERS, paths.FOLLOWER_NAME)
        # Whoever starts an ended capture again has a trainer in mind that has yet to report.
        earlier = self._earlier
        self._has_heard = not earlier or not (
            earlier.state in ("ended", "complete") or earlier.expects_trainer
        )
        self._earlier_workers = (*earlier.tasks, *earlier.stopping) if earlier else ()
        self._has_head = not plan.has_head
        self._saved = self._paused_since = time.monotonic()
        self._paused_at: object = None
        self._told_of_pauses = 0
        self._failure: BaseException | None = None
        self._woken, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=[self._run],
            name="speccache-window",
            daemon=True,
        )
        self._state = self._describe("capturing", Decision(), [])

    def start(self) -> None:
        """Take over from an earlier capture, which stops if it still runs."""
        self._list_shards()
        self._save(self._describe("capturing", Decision(), []))
        earlier = () if self._earlier and self._earlier.state == "ended" else self._earlier_workers
        if running := {worker for worker in earlier if not is_orphan(worker)}:
            self._reporter.note("Waiting until the earlier capture into this folder has stopped.")
            self._log.await_exit(running, self._beat)
        # What a dead process has staged would take room for ever. A live one's is newer.
        self._store.remove_abandoned(max(self._log.started_at, time.time() - 2 * _BEAT_SECONDS))
        with starting_threads():
            self._thread.start()

    def add_worker(self, rank: int, worker: str) -> None:
        """Only one process counts for each rank, so a second job's are not drawn in."""
        if worker not in self._earlier_workers:
            self._workers.setdefault(rank, worker)

    def state(self) -> WindowState:
        if self._failure is not None:
            raise self._failure
        return self._state

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join()
        self._pool.shutdown()

    def _run(self) -> None:
        pause = FIRST_POLL_SECONDS
        try:
            while not self._is_closed and self._state.state in ("capturing", "paused"):
                pause = FIRST_POLL_SECONDS if self.poll() else slower(pause)
                ranks = len(self._workers) + len(self._followers)
                time.sleep(least := min(1.0, ranks / _RANKS_A_SECOND))
                if self._woken.wait(max(0.0, pause - least)):
                    self._woken.clear()
        except BaseException as error:
            self._failure = error

    def poll(self) -> bool:
        """Look at the folder once, act on it, and return whether anything has changed."""
        self._require_session()
        self._list_shards()
        trainers = as_trainers(self._read_followers())
        for rank, worker in self._log.announced_workers().items():
            self.add_worker(rank, worker)
        self._has_head = self._has_head or self._store.exists(paths.HEAD)
        for worker in list(self._workers.values()) if self._has_head else ():
            tasks = self._tasks.get(worker, {})
            self._tasks[worker] = {n: tasks[n] for n in tasks if n not in self._on_disk}
        in_flight = {number for tasks in self._tasks.values() for number in tasks}
        are_all_gone = self._has_heard and bool(trainers) and not self._policy.active(trainers)
        most = TASKS_PER_RANK * len(self._tasks) - len(in_flight)
        most = most if not are_all_gone or self._policy.may_hold_everything() else 0
        decision = self._policy.decide(self._on_disk, in_flight, trainers, most)
        list(self._pool.map(self._evict, decision.evict))
        for number in decision.capture:
            min(self._tasks.values(), key=len)[number] = next(self._serials)

        is_served = are_all_gone or decision.captured_up_to == self._policy.end
        phase: Phase = "capturing"
        if in_flight or decision.capture or not self._tasks:
            pass
        elif len(self._on_disk) == len(self._plan.shards):
            phase = "complete"
        elif is_served and self._has_heard:
            phase = "ended"
        elif is_served or decision.lacks_room:
            phase = "paused"
        state = self._describe(phase, decision, trainers)
        has_changed = state.model_dump(exclude=_CLOCKS) != self._state.model_dump(exclude=_CLOCKS)
        if has_changed or time.monotonic() - self._saved > _BEAT_SECONDS:
            self._save(state)
        if not are_all_gone:
            self._reporter.progress("capture", decision.captured_up_to, self._policy.end, "shards")
        self._tell_of_pause(state, trainers)
        return has_changed

    def _require_session(self, *others: str) -> None:
        found = files.read_window_state(self._store, self._plan.id)
        if found is not None and found.session not in (self._session, *others):
            raise taken_over(self._store)

    def _beat(self) -> None:
        assert self._earlier is not None
        # The earlier coordinator may write once more before it sees this one.
        self._require_session(self._earlier.session)
        self._save(self._describe("capturing", Decision(), []))

    def _save(self, state: WindowState) -> None:
        self._store.overwrite(paths.WINDOW_STATE, seal(state))
        self._state, self._saved = state, time.monotonic()

    def _list_shards(self) -> None:
        found = {n for n in folder.published_shards(self._store) if n < len(self._plan.shards)}
        for number in self._on_disk.keys() - found:
            self._forget(number)
        list(self._pool.map(self._add, sorted(found - self._on_disk.keys())))

    def _add(self, number: int) -> None:
        mark, plan = NOT_AS_PLANNED, self._plan
        try:
            with open_shard(self._store, plan, number) as shard:
                size = shard.file.size
                if shard.description.header.samples == plan.shards[number].samples:
                    mark = NOT_AS_PLANNED if plan.generates else AS_PLANNED
        except DamagedFileError:  # A trainer that reads it names the damage.
            size = int(self._budget.bounds[number])
        self._on_disk[number], self._marks[number] = size, ord(mark)

    def _evict(self, number: int) -> None:
        if not self._store.exists(paths.summary(number)):
            with open_shard(self._store, self._plan, number) as shard:
                summaries.check_or_publish(self._store, self._plan, shard)
        self._store.delete(paths.shard(number))
        self._forget(number)

    def _forget(self, number: int) -> None:
        del self._on_disk[number]
        self._marks[number] = ord(ABSENT)

    def _read_followers(self) -> list[FollowerState]:
        stamps, known = self._store.stamps(paths.FOLLOWERS, paths.FOLLOWER_NAME), self._followers
        self._has_heard = self._has_heard or not stamps.items() <= self._first_stamps.items()

        def read(name: str) -> tuple[int, FollowerState] | None:
            state = files.read_follower(self._store, self._plan.id, name)
            # One that is being replaced keeps its last position.
            return (stamps[name], state) if state else known.get(name)

        changed = [name for name in stamps if name not in known or known[name][0] != stamps[name]]
        entries = {**known, **dict(zip(changed, self._pool.map(read, changed), strict=True))}
        self._followers = {name: entry for name in stamps if (entry := entries[name])}
        return [state for _, state in self._followers.values()]

    def _describe(
        self, phase: Phase, decision: Decision, trainers: Sequence[Trainer]
    ) -> WindowState:
        active = self._policy.active(trainers) if phase == "paused" else []
        low = min((trainer.position for trainer in active), default=0)
        return WindowState(
            plan=self._plan.id,
            window_bytes=self._budget.window.bytes,
            epochs=self._budget.window.epochs,
            shuffle_shards=self._budget.shuffle_shards,
            state=phase,
            session=self._session,
            beat=next(self._serials),
            time=time.time(),
            shards=self._marks.decode(),
            bytes_on_disk=sum(self._on_disk.values()),
            captured_up_to=decision.captured_up_to,
            waits_for=tuple(trainer.name for trainer in active if trainer.position == low),
            expects_trainer=not self._has_heard,
            too_small_for=decision.too_small_for,
            # They stay listed until they are known to have stopped.
            stopping=self._earlier_workers if self._thread.ident is None else (),
            tasks={
                worker: tuple((serial, number) for number, serial in tasks.items())
                for worker, tasks in self._tasks.items()
            },
        )

    def _tell_of_pause(self, state: WindowState, trainers: Sequence[Trainer]) -> None:
        now, place = time.monotonic(), (state.state, state.captured_up_to, state.waits_for)
        if place != self._paused_at:
            self._paused_at, self._paused_since = place, now
            self._told_of_pauses = min(self._told_of_pauses, 1)
        is_long = now - self._paused_since > LONG_PAUSE_SECONDS
        if state.state == "paused" and self._told_of_pauses <= is_long:
            self._told_of_pauses = 1 + is_long
            tell = self._reporter.warn if is_long else self._reporter.note
            tell(describe_pause(self._store, state, trainers))


def taken_over(store: Store) -> CaptureError:
    return CaptureError(
        f"Another capture has been started into {store.name}, and goes on in place of this one. "
        "Only one at a time can keep to a --window."
    )
