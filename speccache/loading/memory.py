"""Allocates the memory of batches, and copies them to a device."""

import contextlib
import functools
import math
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.errors import UsageError
from speccache.reading.tensors import as_array

Batch = dict[str, torch.Tensor]

_ALIGNMENT = 64
_MIN_POOLED_BYTES = 1 << 16


class BufferPool:
    """Reuses buffers, since the page faults of fresh memory cost more than reading into it.

    A buffer comes back only when the last tensor or array that shows any of it is gone.
    """

    def __init__(self, spares: int) -> None:
        self._spares: defaultdict[str, deque[memoryview]] = defaultdict(
            lambda: deque(maxlen=spares)
        )
        #: By the id of a weak reference to the array that holds each.
        self._lent: dict[int, tuple[object, str, memoryview]] = {}

    def empty(self, name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size < _MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        if 2 * size > sys.maxsize:
            raise MemoryError(f"{name} would take {size:,} bytes")
        try:
            buffer = self._spares[name].pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer) < size:
            # numpy asks for huge pages. Those beyond `size` cost nothing until a batch needs them.
            fresh = np.empty(2 * size + _ALIGNMENT, np.uint8)
            buffer = fresh[-fresh.ctypes.data % _ALIGNMENT :].data
        # Through a memoryview, or numpy would let the views of this array hold `fresh` instead.
        lease = np.frombuffer(buffer, dtype, size // dtype.itemsize)
        # Not weakref.finalize, which takes as long as all the rest of this method.
        reference = weakref.ref(lease, self._take_back)
        self._lent[id(reference)] = reference, name, buffer
        return lease.reshape(shape)

    def _take_back(self, reference: object) -> None:
        _, name, buffer = self._lent.pop(id(reference))
        self._spares[name].append(buffer)


class Delivery(NamedTuple):
    """A batch that may still be on its way to a GPU."""

    batch: dict[str, torch.Tensor]
    copied: torch.cuda.Event | None = None

    def receive(self) -> dict[str, torch.Tensor]:
        """Make the caller's stream, and not the caller, wait for the copy."""
        if self.copied is not None:
            stream = torch.cuda.current_stream(self.batch["input_ids"].device)
            stream.wait_event(self.copied)
            for tensor in self.batch.values():
                # Or the allocator could reuse it for the next copy while a kernel still reads it.
                tensor.record_stream(stream)
        return self.batch


class Destination:
    """Where a loader's batches go. Made in the caller's thread, whose current GPU it takes."""

    def __init__(self, device: torch.device | None, pin_memory: bool, spares: int) -> None:
        self._pool = BufferPool(spares)
        self._pin_memory = pin_memory
        self._device = device
        self._gpu: int | None = None
        self._stream: torch.cuda.Stream | None = None
        if device is not None and device.type == "cuda":
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
            self._device = torch.device("cuda", self._gpu)
            self._stream = torch.cuda.Stream(self._device)
        elif pin_memory:
            self._gpu = torch.cuda.current_device()

    def empty(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, axes: Sequence[int] = ()
    ) -> tuple[torch.Tensor, NDArray[Any]]:
        """Return a host tensor with its axes in this order, and its memory as an array."""
        if self._pin_memory:
            # torch pools pinned memory itself, and keeps a block until its copies have ended.
            with self._on_gpu():
                tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
            return tensor.permute(*axes) if axes else tensor, as_array(tensor)
        array = self._pool.empty(name, shape, _array_dtype(dtype))
        # In numpy where it can be, since each of torch's operators hands the GIL over.
        tensor = torch.from_numpy(array.transpose(axes) if axes else array)
        return tensor.view(dtype) if dtype is torch.bfloat16 else tensor, array

    @property
    def decodes(self) -> bool:
        """Whether `int8` states should travel as codes."""
        return self._stream is not None

    def send(self, batch: Batch, finish: Callable[[Batch], Batch] = dict) -> Delivery:
        """`finish` runs on the device, after the copy."""
        if self._pin_memory:
            with self._on_gpu():
                batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
        if self._stream is None:
            return Delivery(finish(batch if self._device is None else self._moved(batch)))
        with self._on_gpu(), torch.cuda.stream(self._stream):
            return Delivery(finish(self._moved(batch)), self._stream.record_event())

    def _moved(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        # A pooled buffer is reused once its tensor is gone, so a copy from one must have ended.
        return {
            name: tensor.to(self._device, non_blocking=self._pin_memory and bool(self._stream))
            for name, tensor in batch.items()
        }

    def _on_gpu(self) -> contextlib.AbstractContextManager[object]:
        # A new thread starts on GPU 0, where every rank would then make a context.
        return contextlib.nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)


@functools.cache
def _array_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return as_array(torch.empty(0, dtype=dtype, device="cpu")).dtype


def choose_device(
    device: torch.device | str | int | None, pin_memory: bool | None
) -> tuple[torch.device | None, bool]:
    """Return the device and whether to pin, or say why this machine cannot."""
    try:
        chosen = None if device is None else torch.device(device)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"device={device!r} names no device: {error}") from None
    is_cuda = chosen is not None and chosen.type == "cuda"
    if (is_cuda or pin_memory) and not torch.cuda.is_available():
        setting = f"device={device!r}" if is_cuda else "pin_memory=True"
        raise UsageError(f"{setting} needs a GPU, and torch finds none. Leave it out.")
    return chosen, is_cuda if pin_memory is None else pin_memory
