"""Every call to CUDA that the Writer makes."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch

from speccache.writing.host_memory import Buffer


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


class Gpu:
    """One device, and the side streams that copy from it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side_stream = torch.cuda.Stream(device)
        #: For blocking reads of finished results. On the others, each would wait for a forward.
        self.idle_stream = torch.cuda.Stream(device)

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    @contextlib.contextmanager
    def using(self, stream: torch.cuda.Stream) -> Iterator[None]:
        # The caller's autocast must not change what a codec computes.
        with (
            self._selected(),
            torch.cuda.stream(stream),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield

    def record_timed_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self.current_stream())
        return event

    def pin(self, size: int) -> Buffer:
        """Return pinned memory or, if the system refuses it, memory to which a copy blocks."""
        with self._selected(), contextlib.suppress(RuntimeError):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        return np.empty(size, np.uint8)

    def copy_to_host(self, source: torch.Tensor, pinned: Buffer) -> Callable[[], None]:
        """Copy once the current stream's work so far is done. Return what waits for the copy."""
        self._side_stream.wait_stream(self.current_stream())
        with self.using(self._side_stream):
            torch.from_numpy(pinned).copy_(source, non_blocking=True)
        # Or the allocator could give it to the next forward while the copy still reads it.
        source.record_stream(self._side_stream)
        # A blocking event lets the waiting thread sleep. By default it would spin on a core.
        copied = torch.cuda.Event(blocking=True)
        copied.record(self._side_stream)

        def await_copy() -> None:
            with self._selected():
                copied.synchronize()

        return await_copy

    def close(self) -> None:
        """Wait for the copies, whose pinned memory is about to be freed."""
        # After a CUDA error every call fails, which must not hide that error.
        with contextlib.suppress(RuntimeError):
            self._side_stream.synchronize()

    def _selected(self) -> contextlib.AbstractContextManager[object]:
        # A new thread starts on GPU 0, where every rank would then make a context.
        return torch.cuda.device(self.device)
