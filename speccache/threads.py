"""Threads on a machine that may refuse them, and in a process that may fork."""

import contextlib
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from speccache.errors import MORE_MEMORY, ResourceError

Result = TypeVar("Result")

_SPARE_BYTES = 96 << 20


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


def renew_property_locks() -> None:
    """Free the locks that the parent's threads held when this process was forked.

    In Python 3.11, a `cached_property` has one lock for all instances of its class.
    """
    for name, module in list(sys.modules.items()):
        for kind in list(vars(module).values()) if name.startswith("speccache") else ():
            for member in vars(kind).values() if isinstance(kind, type) else ():
                if isinstance(member, cached_property) and "lock" in vars(member):
                    vars(member)["lock"] = threading.RLock()
