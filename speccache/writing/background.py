"""A thread that runs tasks in order while the caller goes on."""

import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable

from speccache.threads import starting_threads


def avoid_preempting() -> None:
    """Keep this thread from taking the producer's core when it wakes. Its share stays the same."""
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has this.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    # In the caller's context, so that error messages name the caller's command. As a daemon, so
    # that a second Ctrl-C does not wait for it.
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=[work], name=name, daemon=True)
    with starting_threads():
        thread.start()
    return thread


class BackgroundQueue:
    """The first failure drops the later tasks, and goes to `on_failure`."""

    def __init__(self, name: str, on_failure: Callable[[BaseException], None]) -> None:
        self._on_failure = on_failure
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._is_stopped = False
        self._thread = start_thread(name, self._work)

    def submit(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)

    def close(self) -> None:
        """Wait for the queued tasks."""
        self._tasks.put(None)
        self._thread.join()

    def stop(self) -> None:
        """Drop the tasks that have not begun, and do not wait."""
        self._is_stopped = True
        self._tasks.put(None)

    def _work(self) -> None:
        avoid_preempting()
        while (task := self._tasks.get()) is not None:
            try:
                if not self._is_stopped:
                    task()
            except BaseException as error:
                self._is_stopped = True
                self._on_failure(error)
            del task
