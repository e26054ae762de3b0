"""Every call to CUDA that the Writer makes."""

import contextlib
from collections.abc import Callable

import torch

from speccache.writing.host_memory import Buffer


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


class Gpu:
    """One device, and the side stream that copies from it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side_stream = torch.cuda.Stream(device)

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def using(self, stream: torch.cuda.Stream) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(stream)

    def record_timed_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self.current_stream())
        return event

    def pin(self, size: int) -> Buffer:
        # Or a rank whose current device is still GPU 0 would make a context there.
        with torch.cuda.device(self.device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def copy_to_host(self, source: torch.Tensor, pinned: Buffer) -> Callable[[], None]:
        """Copy once the current stream's work so far is done. Return what waits for the copy."""
        self._side_stream.wait_stream(self.current_stream())
        with torch.cuda.stream(self._side_stream):
            torch.from_numpy(pinned).copy_(source, non_blocking=True)
        # Or the allocator could give it to the next forward while the copy still reads it.
        source.record_stream(self._side_stream)
        # A blocking event lets the waiting thread sleep. By default it would spin on a core.
        copied = torch.cuda.Event(blocking=True)
        copied.record(self._side_stream)
        return copied.synchronize

    def close(self) -> None:
        """Wait for the copies, whose pinned memory is about to be freed."""
        # After a CUDA error every call fails, which must not hide that error.
        with contextlib.suppress(RuntimeError):
            self._side_stream.synchronize()
