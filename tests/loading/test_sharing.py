"""The reading threads: who runs a job, in which order, and what a fault or an exit leaves."""

import subprocess
import sys
import threading
import weakref
from concurrent.futures import CancelledError
from functools import partial

import pytest

from speccache import Dataset, Loader
from speccache.reading.sample import SampleReader
from speccache.reading.work_stealing import Readers
from tests.support.caches import make_prompts, write_cache

PATIENCE = 60


def test_two_threads_read_one_long_sample_at_once(tmp_path, monkeypatch):
    write_cache(tmp_path, make_prompts([512]))
    dataset, both, fill = Dataset(tmp_path), threading.Barrier(2), SampleReader._fill_tokens
    expected = dataset[0]
    monkeypatch.setattr(
        SampleReader, "_fill_tokens", lambda *given: (both.wait(PATIENCE), fill(*given))
    )
    (batch,) = Loader(dataset, 1, threads=2)
    assert all(batch[name][0].equal(values) for name, values in expected.items())


def test_the_parts_of_a_begun_batch_come_before_the_next_batch():
    order, shared, helped = [], threading.Event(), threading.Event()
    parts = [
        lambda: (shared.set(), helped.wait(PATIENCE)),
        lambda: (order.append("part"), helped.set()),
    ]
    queued = threading.Event()
    with Readers(2) as readers:
        readers.submit(partial(shared.wait, PATIENCE))
        readers.submit(lambda: (queued.wait(PATIENCE), readers.share(parts)))
        following = readers.submit(partial(order.append, "next batch"))
        queued.set()
        following.result()
    assert order == ["part", "next batch"]


def test_the_first_jobs_fault_is_raised_only_when_no_job_still_runs():
    last_failed, middle_began, ended = threading.Event(), threading.Event(), []

    def first():
        middle_began.wait(PATIENCE)
        raise KeyError("first")

    def middle():
        middle_began.set()
        threading.Event().wait(0.05)
        ended.append("middle")

    def last():
        last_failed.set()
        raise KeyError("last")

    with Readers(1) as readers:
        with pytest.raises(KeyError, match="first"):
            readers.share([first, middle, last])
        assert last_failed.is_set() and ended == ["middle"]


def test_closing_drops_the_jobs_that_have_not_begun():
    ran = []
    with Readers(1) as readers:
        queued = threading.Event()
        readers.submit(lambda: (queued.wait(PATIENCE), readers.close()))
        dropped = readers.submit(partial(ran.append, 1))
        queued.set()
        with pytest.raises(CancelledError):
            dropped.result()
    with pytest.raises(CancelledError):
        readers.submit(partial(ran.append, 2)).result()
    assert not ran


def test_a_finished_task_holds_no_memory():
    with Readers(1) as readers:
        task = readers.submit(partial(lambda batch: batch, threading.Event()))
        batch = weakref.ref(task.result())
        assert batch() is None


def test_python_ends_cleanly_in_the_middle_of_a_pass(tmp_path):
    write_cache(tmp_path, make_prompts([600] * 40))
    code = (
        "import speccache, sys\n"
        "batches = iter(speccache.Loader(speccache.Dataset(sys.argv[1]), 2, prefetch=16))\n"
        "next(batches)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, tmp_path], capture_output=True, text=True, timeout=300
    )
    assert (result.returncode, result.stderr) == (0, "")
