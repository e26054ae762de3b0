"""Reading several ranges of a local file in few system calls."""

import os

import numpy as np
import pytest

from speccache.errors import DamagedFileError
from speccache.storage import LocalFile

DATA = np.random.default_rng(0).bytes(20_000)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    with LocalFile(tmp_path / "file", "file") as opened:
        yield opened


def read_and_compare(file, spans):
    ranges = [(offset, memoryview(bytearray(size))) for offset, size in spans]
    file.read_ranges(ranges)
    assert [bytes(data) for _, data in ranges] == [DATA[at : at + size] for at, size in spans]


@pytest.mark.parametrize(
    ("spans", "calls"),
    [
        ([], 0),
        ([(3, 10), (13, 0), (13, 5), (24, 100), (1148, 1)], 1),
        ([(0, 10), (1035, 10)], 2),
        ([(100, 10), (100, 10), (105, 10), (0, 10)], 4),
        ([(9 * n, 8) for n in range(1024)], 4),
    ],
)
def test_only_ranges_that_follow_closely_share_a_call(file, monkeypatch, spans, calls):
    made, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: made.append(1) or preadv(*given))
    read_and_compare(file, spans)
    assert len(made) == calls


def test_a_short_read_is_finished(file, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda to, parts, at: preadv(to, [parts[0][:7]], at))
    read_and_compare(file, [(3, 10), (16, 50), (66, 9)])


def test_a_range_past_the_end_is_named(file):
    with pytest.raises(DamagedFileError, match="is truncated at byte 20,000"):
        read_and_compare(file, [(19_980, 10), (19_992, 10)])
