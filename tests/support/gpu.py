"""Stands in for CUDA's streams and events, so that CPU tensors take a GPU's path in the Writer."""

import contextlib
import itertools
import threading
from dataclasses import dataclass, field

import torch

from speccache.writing import gpu


@dataclass
class Simulation:
    #: The size of each copy to the host, and of each pinned buffer.
    copies: list = field(default_factory=list)
    pinned: list = field(default_factory=list)
    #: The threads that have waited for a copy.
    waiters: set = field(default_factory=set)
    #: Tensors of these dtypes count as being on the host.
    host_dtypes: tuple = (torch.int64, torch.bool)


def simulated_gpu(monkeypatch):
    """A copy lands only when its event is awaited, and must be ordered as CUDA requires."""
    simulation, local = Simulation(), threading.local()
    ticks = itertools.count()
    empty, copy = torch.empty, torch.Tensor.copy_

    class Stream:
        def __init__(self, device=None):
            self.queued, self.has_waited = [], False

        def wait_stream(self, other):
            assert other is main
            self.has_waited = True

        def synchronize(self):
            pass

    main = Stream()

    def current_stream(device=None):
        return getattr(local, "stream", main)

    @contextlib.contextmanager
    def using(stream):
        before, local.stream = current_stream(), stream
        try:
            yield
        finally:
            local.stream = before

    class Event:
        def __init__(self, enable_timing=False, blocking=False):
            self.copies = []

        def record(self, stream):
            self.copies, stream.queued, self.tick = stream.queued, [], next(ticks)

        def query(self):
            return not self.copies

        def elapsed_time(self, end):
            return (end.tick - self.tick) * 1e-6

        def synchronize(self):
            for target, source, stream in self.copies:
                simulation.waiters.add(threading.current_thread())
                assert source.used_by is stream, "the allocator may have reused the source"
                copy(target, source)
            self.copies = []

    def allocate(*size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        if pin_memory:
            simulation.pinned.append(tensor)
        return tensor

    def copy_later(target, source, non_blocking=False):
        stream = current_stream()
        if stream is main:
            return copy(target, source)
        assert non_blocking and stream.has_waited
        assert any(0 <= target.data_ptr() - p.data_ptr() < len(p) for p in simulation.pinned)
        stream.has_waited = False
        stream.queued.append((target, source, stream))
        simulation.copies.append(source.nbytes)
        return target.fill_(0xFF)

    monkeypatch.setattr(gpu, "is_on_gpu", lambda t: t.dtype not in simulation.host_dtypes)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: setattr(t, "used_by", s))
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "stream", using)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    return simulation
