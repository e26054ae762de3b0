"""Loops compiled by numba at their first call, and kept on disk for later processes.

numba renews a kept loop only when the loop's own file changes, so none calls into another file.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numba

from speccache.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")

# A child forked during a compilation would wait for ever for numba's own lock.
_compiling = threading.RLock()
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def array(dtype: str, dimensions: int = 1, *, writable: bool = False, layout: str = "C") -> Any:
    return numba.types.Array(getattr(numba, dtype), dimensions, layout, readonly=not writable)


INTEGER, FLOAT = numba.int64, numba.float64


def kernel(*arguments: Any, any_order: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile for these types. The loop releases the GIL, and checks no bounds.

    `any_order` lets floats be summed in vector lanes, which no decoder may do.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        compiled: Callable[P, R] | None = None

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            nonlocal compiled
            if compiled is None:
                with _compiling:
                    compiled = compiled or _compile(function, arguments, any_order)
            return compiled(*args, **kwargs)

        return call

    return decorate


def _compile(
    function: Callable[P, R], arguments: tuple[Any, ...], any_order: bool
) -> Callable[P, R]:
    options = {"nogil": True, "error_model": "numpy", "fastmath": any_order and {"reassoc"}}
    options["no_cfunc_wrapper"] = True
    try:
        made = numba.njit([arguments], cache=True, **options)(function)
    except Exception:
        # No folder takes the compiled code, or what was kept there is damaged.
        made = numba.njit([arguments], **options)(function)
    if made is function:
        # As plain Python, the loops' narrow integers would overflow and give wrong values.
        raise UsageError(
            "NUMBA_DISABLE_JIT is set, and every codec but raw needs numba's compiler. Unset it."
        )
    return cast(Callable[P, R], made)


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a helper of kernels."""
    return cast(Callable[P, R], numba.njit(error_model="numpy", inline="always")(function))


def subroutine(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a long helper of kernels, which numba would take many seconds to inline."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Callable[P, R], numba.njit(error_model="numpy", **options)(function))
