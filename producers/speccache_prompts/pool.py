"""An ordered process pool with backpressure, whose workers are fresh interpreters on pipes.

No library's pool fits. A fork is unsafe once torch has started threads. With spawn or forkserver,
`concurrent.futures` runs the user's script again, which then needs a `__main__` guard. loky 3.7
cannot start in a daemonic process, such as a `multiprocessing.Pool` worker, and leaks a thread when
a run is abandoned.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from speccache import SpeccacheError

Job = TypeVar("Job")
Result = TypeVar("Result")
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from speccache_prompts.pool import serve; serve({parent})"
)


def map_in_workers(
    function: Callable[[Job], Result], jobs: Iterable[Job], num_workers: int
) -> Iterator[Result]:
    """Like `map`, and never more than two jobs a worker ahead of the consumer."""
    setup = pickle.dumps(sys.path) + pickle.dumps(function)
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def run(job: Job) -> Any:
        worker = idle.get()
        try:
            return worker.call(job)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(num_workers, "speccache-prompts"))
        for _ in range(num_workers):
            worker = _Worker(setup)
            stack.callback(worker.stop)
            idle.put(worker)
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(threads.submit(run, job))
            if len(pending) > 2 * num_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _Worker:
    def __init__(self, setup: bytes) -> None:
        self._setup = setup
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START.format(parent=os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-C then signals only the parent, which stops its workers.
            start_new_session=True,
            env={
                **os.environ,
                "TOKENIZERS_PARALLELISM": "false",
                "OPENBLAS_NUM_THREADS": "1",
                "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
            },
        )

    def call(self, job: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(self._setup + pickle.dumps(job))
            self._process.stdin.flush()
            self._setup = b""
            result = pickle.load(self._process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self._process.kill()
            code = self._process.wait()
            cause = "was killed, as for lack of memory" if code == -signal.SIGKILL else "failed"
            raise SpeccacheError(
                f"A tokenising process {cause} (exit code {code}). Run again with --workers 1."
            ) from None
        if isinstance(result, SpeccacheError):
            raise result
        return result

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            with contextlib.suppress(OSError):
                pipe.close()


def serve(parent: int) -> None:
    """The worker's main loop."""
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    # Whatever a library prints must not land among the results.
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError):
        function = pickle.load(sys.stdin.buffer)
        while True:
            job = pickle.load(sys.stdin.buffer)
            try:
                result = function(job)
            except SpeccacheError as error:
                result = error
            pickle.dump(result, results)
            results.flush()


def _exit_with_parent(parent: int) -> None:
    """Poll, since a busy worker does not read its pipe, and a fork may hold that open."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
