"""Defers Ctrl-C and SIGTERM, so that all ranks stop at the same step and the run is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

import torch

from speccache import SpeccacheError
from speccache_draft.ranks import sum_over_ranks

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# A rank that waits so long for data after a signal is waiting for a capture, as are the others.
_WAIT_SECONDS = 5


class StoppedError(SpeccacheError):
    """A signal ended the run after it had saved. The exit code is the shell's for that signal."""

    def __init__(self, received: signal.Signals, step: int | None) -> None:
        saved = "" if step is None else f", and step {step:,} is saved"
        super().__init__(
            f"{received.name} stopped the run{saved}. Run the same command again to resume."
        )
        self.exit_code = 128 + received


class DeferredSignals:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        #: Those that have reached this rank.
        self.received: set[int] = set()
        self._is_waiting = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._defer) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def ending_a_wait(self, step: int | None) -> Iterator[None]:
        """After a signal, raise StoppedError in a block that does not end soon.

        `step` is the one that this rank will then save, if it saves.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def stop(*_: object) -> None:
            raise StoppedError(signal.Signals(min(self.received)), step)

        before = signal.signal(signal.SIGALRM, stop)
        self._is_waiting = True
        if self.received:
            signal.alarm(_WAIT_SECONDS)
        try:
            yield
        finally:
            self._is_waiting = False
            signal.alarm(0)
            signal.signal(signal.SIGALRM, before)

    def on_any_rank(self) -> signal.Signals | None:
        """Return a signal that some rank has received. This is a collective, and a barrier."""
        own = torch.tensor([int(number in self.received) for number in _SIGNALS])
        counts = sum_over_ranks(own.to(self._device)).tolist()
        return next((number for number, n in zip(_SIGNALS, counts, strict=True) if n), None)

    def _defer(self, number: int, _: object) -> None:
        # A second SIGTERM is no sign of impatience: Slurm sends one, and torchrun forwards another.
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.add(number)
        if self._is_waiting:
            signal.alarm(_WAIT_SECONDS)
