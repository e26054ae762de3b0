"""A block's memory is reused, but never while anything can still see it."""

import numpy as np
import pytest

from speccache.codecs import buffers

SIZE = 200_000


@pytest.mark.parametrize(
    "part_of",
    [lambda a: a[9:][5:], lambda a: a.view(np.uint32), lambda a: np.frombuffer(a[4:].data[4:])],
)
def test_memory_is_reused_only_once_its_last_view_is_gone(part_of):
    first = buffers.take(SIZE)
    address, part = first.ctypes.data, part_of(first)
    del first
    second = buffers.take(SIZE)
    assert not np.shares_memory(second, part)
    del part
    assert buffers.take(SIZE + 1).ctypes.data == address


def test_spare_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_SPARE_BYTES", 1 << 20)
    buffers._spare.clear()
    held = [buffers.take(SIZE) for _ in range(9)]
    del held
    assert sum(memory.nbytes for kept in buffers._spare.values() for memory in kept) == 1 << 20
