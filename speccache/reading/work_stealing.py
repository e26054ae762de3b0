"""Reading threads that steal work from each other, since sample lengths differ a hundredfold.

A ThreadPoolExecutor cannot put the parts of a begun batch before the next batch, and its futures
cost as much as reading a short sample.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

from speccache.threads import renew_property_locks, starting_threads

Result = TypeVar("Result")
#: Runs jobs in any order. Once none is running, it raises the error of the first that failed.
Share = Callable[[Sequence[Callable[[], None]]], None]

_running: set["Readers"] = set()


class Task(Generic[Result]):
    """A job that runs once, on the first thread that asks, and gives its result once."""

    def __init__(self, job: Callable[[], Result]) -> None:
        # Taken out as they are used, so that a task left in a queue holds no batch's memory.
        self._job = [job]
        self._result: list[Result] = []
        self.error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self, *, cancel: bool) -> None:
        try:
            job = self._job.pop()
        except IndexError:
            return
        try:
            if cancel:
                raise CancelledError
            self._result.append(job())
        except BaseException as error:
            self.error = error
        del job
        self._unfinished.release()

    def wait(self) -> None:
        with self._unfinished:
            pass

    def result(self) -> Result:
        self.wait()
        if self.error is not None:
            raise self.error
        return self._result.pop()


class Readers:
    def __init__(self, threads: int) -> None:
        self._tasks: deque[Task[Any]] = deque()
        #: True for each task in the queue, and then False for each thread.
        self._calls: SimpleQueue[bool] = SimpleQueue()
        self._closed = False
        self._threads: list[threading.Thread] = []
        _running.add(self)
        # A daemon that is inside torch when Python ends would abort the process.
        atexit.register(self.close)
        try:
            for number in range(threads):
                name = f"speccache-reader_{number}"
                thread = threading.Thread(target=self._serve, name=name, daemon=True)
                with starting_threads():
                    thread.start()
                self._threads.append(thread)
        except BaseException:
            self.close()
            raise

    def submit(self, job: Callable[[], Result]) -> Task[Result]:
        task = Task(job)
        self._tasks.append(task)
        self._calls.put(True)
        if self._closed:
            task.run(cancel=True)
        return task

    def share(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Take the jobs from the front, while threads that come free take them from the back."""
        if len(jobs) == 1:
            return jobs[0]()
        tasks = [Task(job) for job in jobs]
        for task in tasks[1:]:
            self._tasks.appendleft(task)
            self._calls.put(True)
        failed = False
        for task in tasks:
            task.run(cancel=failed or self._closed)
            failed = failed or task.error is not None
        for task in tasks:
            task.wait()
        for task in tasks:
            task.result()

    def close(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        if self._closed:
            return
        atexit.unregister(self.close)
        self._closed = True
        for _ in self._threads:
            self._calls.put(False)
        # The garbage collector may end a forgotten pass on one of its own threads.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()
        _running.discard(self)

    def _serve(self) -> None:
        while self._calls.get():
            self._tasks.popleft().run(cancel=self._closed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _after_fork() -> None:
    """The child has none of the reading threads, so it must wait for nothing of theirs."""
    if _running:
        renew_property_locks()
    while _running:
        _running.pop()._closed = True


os.register_at_fork(after_in_child=_after_fork)
