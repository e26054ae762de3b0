"""One rank's side of a window: it takes the shards that rank 0 has made room for."""

import time
from collections import deque
from collections.abc import Callable

from speccache.following.files import read_window_state
from speccache.format import paths
from speccache.format.following import WindowState
from speccache.storage import Store
from speccache.storage.base import staged_name
from speccache.writing.ranks import Rank
from speccache.writing.runs import RunLog
from speccache.writing.window.coordinator import TASKS_PER_RANK, Coordinator, taken_over

_POLL_SECONDS = 0.25


class Tasks:
    """Only rank 0 has the coordinator. The others read its state from the folder."""

    def __init__(
        self, store: Store, plan_id: str, rank: Rank, log: RunLog, coordinator: Coordinator | None
    ) -> None:
        self._store, self._plan_id, self._rank, self._log = store, plan_id, rank, log
        self._coordinator = coordinator
        # It names the host and the process, so a later capture can tell that this one has died.
        self._worker = staged_name()
        self._queue: deque[int] = deque()
        self._last_serial = -1
        self._session: str | None = None
        self._state = self._first_state = self._read()
        self._has_announced = False
        #: How the capture has ended, once it has.
        self.outcome: str | None = None

    def take(self) -> int | None:
        """Return the next shard to write, or None if there is none for now."""
        if not self._has_announced:
            self._has_announced = True
            self._log.note(worker=self._worker)
            if self._coordinator:
                self._coordinator.add_worker(self._rank.number, self._worker)
        if self._coordinator or not self._queue:
            self._poll()
        return self._queue.popleft() if self._queue else None

    def wait(self, tick: Callable[[], bool]) -> None:
        """Wait for a shard or for the end. `tick` returns True if it wants to be called again."""

        def is_over() -> bool:
            polled = time.monotonic()
            self._poll()
            while not (self._queue or self.outcome) and tick():
                if time.monotonic() - polled > _POLL_SECONDS:
                    polled = time.monotonic()
                    self._poll()
            return bool(self._queue or self.outcome)

        def progress() -> object:
            state = self._state
            return state and (state.beat if state.state == "paused" else state.shards)

        if self._coordinator:
            self._coordinator.wake()
        # A rank that has all the shards that it may have waits only for their publication.
        own = self._state.tasks.get(self._worker, ()) if self._state else ()
        with self._log.timeline.pause("storage" if len(own) >= TASKS_PER_RANK else "window"):
            self._log.wait(is_over, self._awaited, other_progress=progress)

    def _awaited(self) -> str:
        tasks = self._state.tasks.values() if self._state else ()
        numbers = sorted(number for own in tasks for _, number in own)
        return f"shard {numbers[0]} of another rank" if numbers else "rank 0 to give out shards"

    def _read(self) -> WindowState | None:
        if self._coordinator:
            return self._coordinator.state()
        return read_window_state(self._store, self._plan_id)

    def _poll(self) -> None:
        self._state = state = self._read() or self._state
        if state is None:
            return
        if self._session not in (None, state.session) or self._worker in state.stopping:
            raise taken_over(self._store)
        if self._worker in state.tasks:
            self._session = state.session
        for serial, number in state.tasks.get(self._worker, ()):
            if serial > self._last_serial:
                self._last_serial = serial
                self._queue.append(number)
        # An earlier capture's last state says nothing of this one.
        if state.state in ("complete", "ended") and self._is_of_this_job(state):
            self.outcome = state.state

    def _is_of_this_job(self, state: WindowState) -> bool:
        is_new = self._coordinator is not None or state != self._first_state
        return is_new or self._store.exists(paths.MANIFEST)
