"""The bounded, reused memory in which samples wait to be written."""

import bisect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Buffer = NDArray[np.uint8]

ALIGNMENT = 64
# malloc reuses smaller pieces by itself. Larger ones would cost page faults each time.
_LEAST_POOLED_BYTES = 1 << 20
# Up to this size, the memory grows to hold two of the largest request.
_MOST_SPARE_BYTES = 4 << 30


class Lease(NamedTuple):
    buffer: Buffer
    release: Callable[[], None]


class HostMemory:
    """One buffer, lent in pieces. The lowest free piece goes first, so few pages are touched."""

    def __init__(self, capacity: int, waiting: Callable[[], AbstractContextManager[None]]) -> None:
        self._waiting = waiting
        self.capacity = capacity
        self._held = 0
        self._buffer: Buffer = np.empty(0, np.uint8)
        self._is_pinned = False
        #: The start and end of each piece of the buffer that is lent, in order.
        self._lent: list[tuple[int, int]] = []
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def take(self, size: int, extra: int = 0, pin: Callable[[int], Buffer] | None = None) -> Lease:
        """Wait for room for `size` bytes, and for `extra` that the caller holds elsewhere.

        `pin` allocates pinned memory, if the piece must be that.
        """
        charge = size + extra
        is_pooled = pin is not None or size >= _LEAST_POOLED_BYTES
        with self._changed:
            if (needed := max(charge, min(2 * charge, _MOST_SPARE_BYTES))) > self.capacity:
                self.capacity = _power_of_two(needed)
            if is_pooled and (len(self._buffer) < self.capacity or (pin and not self._is_pinned)):
                self._replace_buffer(pin)
            while True:
                if self._failure is not None:
                    raise self._failure
                start = self._find_gap(size) if is_pooled else 0
                if start is not None and self._held + charge <= self.capacity:
                    break
                with self._waiting():
                    self._changed.wait()
            self._held += charge
            lent, span = self._lent if is_pooled else [], (start, start + size)
            bisect.insort(lent, span)

        def release() -> None:
            with self._changed:
                self._held -= charge
                lent.remove(span)
                self._changed.notify_all()

        return Lease(self._buffer[slice(*span)] if is_pooled else np.empty(size, np.uint8), release)

    def fail(self, error: BaseException) -> None:
        """Raise this in `take`, since what is lent may never come back."""
        with self._changed:
            self._failure = error
            self._changed.notify_all()

    def close(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def _replace_buffer(self, pin: Callable[[int], Buffer] | None) -> None:
        """The old buffer lasts until its pieces are dropped."""
        if pin is not None:
            # torch would round it up anyway.
            self.capacity = _power_of_two(self.capacity)
        self._buffer = pin(self.capacity) if pin else _empty_aligned(self.capacity)
        self._is_pinned, self._lent = pin is not None, []

    def _find_gap(self, size: int) -> int | None:
        start = 0
        for low, high in self._lent:
            if start + size <= low:
                break
            start = aligned(high)
        return start if start + size <= len(self._buffer) else None


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _empty_aligned(size: int) -> Buffer:
    """numpy aligns to 16 bytes only, so every other vector would span two cache lines."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
