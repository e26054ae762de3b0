"""A thread that writes while the caller computes. A queue bounded in bytes gives backpressure."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable

from speccache.threads import starting_threads


class BackgroundQueue:
    """Runs tasks in order. The first failure ends them all, and is raised in the caller."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tasks: deque[tuple[Callable[[], None], int]] = deque()
        self._bytes = 0
        self._closed = False
        self._failure: BaseException | None = None
        self._changed = threading.Condition()
        # In the caller's context, so that error messages name the caller's command.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=[self._work],
            name="speccache-writer",
            daemon=True,
        )
        with starting_threads():
            self._thread.start()

    def submit(self, task: Callable[[], None], size: int = 0) -> None:
        """Queue a task that holds `size` bytes. An oversized one waits for an empty queue."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._failure or not self._bytes or self._bytes + size <= self._max_bytes
            )
            self.raise_failure()
            self._tasks.append((task, size))
            self._bytes += size
            self._changed.notify_all()

    def close(self) -> None:
        """Wait for the queued tasks."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _work(self) -> None:
        try:
            while self._run_next():
                pass
        except BaseException as error:
            with self._changed:
                self._failure = error
                self._tasks.clear()
                self._changed.notify_all()

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self._closed)
            if not self._tasks:
                return False
            task, size = self._tasks.popleft()
        task()
        with self._changed:
            self._bytes -= size
            self._changed.notify_all()
        return True
