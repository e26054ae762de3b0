"""Counts the usable CPU cores, and starts threads safely under resource limits and forks."""

import contextlib
import itertools
import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from speccache.errors import MORE_MEMORY, ResourceError

Result = TypeVar("Result")

_SPARE_BYTES = 96 << 20
# Work on fewer bytes takes less time than handing it to a thread.
LEAST_THREADED_BYTES = 64 << 10
_OWN_CGROUPS, _CGROUP_MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_cores() -> int:
    """Return how many CPU cores this process may use, given its affinity and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_cgroup_core_limits()])


def rank_cores(local_ranks: int) -> int:
    """Return one rank's share of the cores, on a node with so many ranks.

    A launcher may bind each rank to cores of its own, so the affinity itself is not divided.
    """
    node = os.cpu_count() or 1
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # All of a node's ranks run within the cores of torchrun, their parent.
        with contextlib.suppress(OSError, AttributeError):
            node = len(os.sched_getaffinity(os.getppid()))
    return min(available_cores(), math.ceil(min([node, *_cgroup_core_limits()]) / local_ranks))


def _cgroup_core_limits() -> Iterator[int]:
    """Yield the CPU quota of this process's cgroup and of each ancestor, rounded up to cores."""
    try:
        lines = os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if not controllers:  # cgroup v2
            mount, files = _CGROUP_MOUNT, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup v1
            mount, files = _CGROUP_MOUNT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # In a container, the process's own cgroup may be mounted as the root.
        group = PurePosixPath(name.lstrip("/"))
        for folder in (mount / path for path in (group, *group.parents)):
            # Without a quota, the files are absent or hold "max" (v2) or -1 (v1).
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((folder / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def require_spare_memory() -> None:
    """Native code that finds no memory for a thread or a buffer ends the process. Raise first."""
    try:
        mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE).close()
    except OSError:
        raise ResourceError(f"Out of memory. {MORE_MEMORY}, and try again.") from None


@contextlib.contextmanager
def starting_threads() -> Iterator[None]:
    require_spare_memory()
    try:
        yield
    except RuntimeError as error:
        raise ResourceError(
            f"A thread could not be started ({error}). Raise the limits on processes and memory "
            "(ulimit -u and -v), and try again."
        ) from None


class ThreadPool(ThreadPoolExecutor):
    """Names the cause when the machine refuses a thread."""

    def submit(self, job: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        with starting_threads():
            return super().submit(job, *args, **kwargs)

    def run(self, size: int, job: Callable[..., Result], /, *args: Any) -> Future[Result]:
        """Submit a job on so many bytes, or run a small one at once."""
        if size >= LEAST_THREADED_BYTES:
            return self.submit(job, *args)
        return when_done([], lambda: job(*args))


def when_done(futures: Sequence[Future[Any]], job: Callable[[], Result]) -> Future[Result]:
    """Run a job in the thread that ends the last of these futures, so that none waits for them."""
    result: Future[Result] = Future()
    # One more for this thread, since there may be no futures.
    ended, last = itertools.count(), len(futures)
    # A future keeps its callbacks, which must not keep the job and its result alive.
    held = [(job, result)]

    def count_one(_: object = None) -> None:
        if next(ended) == last:
            job, result = held.pop()
            try:
                result.set_result(job())
            except BaseException as error:
                result.set_exception(error)

    for future in futures:
        future.add_done_callback(count_one)
    count_one()
    return result


def renew_property_locks() -> None:
    """Free the locks that the parent's threads held when this process was forked.

    In Python 3.11, a `cached_property` has one lock for all instances of its class.
    """
    for name, module in list(sys.modules.items()):
        for kind in list(vars(module).values()) if name.startswith("speccache") else ():
            for member in vars(kind).values() if isinstance(kind, type) else ():
                if isinstance(member, cached_property) and "lock" in vars(member):
                    vars(member)["lock"] = threading.RLock()
