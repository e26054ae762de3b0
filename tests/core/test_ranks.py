"""Ranks meet only in the folder, so threads that know their rank stand in for processes here."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import xxhash

from speccache import CaptureError, IdentityError, PreflightError
from speccache.storage import open_store
from speccache.storage.local import LocalStore
from speccache.writing.ranks import Rank
from speccache.writing.runs import RunLog
from tests.support.caches import (
    Crash,
    files_of,
    make_head,
    make_prompts,
    make_values,
    write_cache,
    write_until,
)

PROMPTS = make_prompts([4] * 7)
OPTIONS = {"shard_tokens": 4, "head": make_head(), "stall_timeout": 60}


@pytest.fixture
def as_ranks(monkeypatch):
    """Run {rank: function} side by side. Return each one's result or exception."""
    local = threading.local()
    monkeypatch.setattr(Rank, "find", lambda: getattr(local, "rank", Rank()))

    def run(world_size, functions):
        def one(number):
            local.rank = Rank(number % world_size, world_size)
            try:
                return functions[number]()
            except Exception as error:
                return error

        with ThreadPoolExecutor(len(functions)) as pool:
            return list(pool.map(one, functions))

    return run


@pytest.mark.parametrize("world_size", [2, 3, 9])
@pytest.mark.parametrize("resumed", [False, True])
def test_ranks_share_the_shards_and_give_one_processs_bytes(
    tmp_path, as_ranks, world_size, resumed
):
    write_cache(tmp_path / "one", PROMPTS, **OPTIONS)
    if resumed:
        write_until(tmp_path / "many", PROMPTS, "s2", **OPTIONS)
    work = dict.fromkeys(
        range(world_size), lambda: write_cache(tmp_path / "many", PROMPTS, **OPTIONS)
    )
    todo = range(2 if resumed else 0, 7)
    assert as_ranks(world_size, work) == [
        [f"s{n}" for n in todo if n % world_size == rank] for rank in work
    ]
    assert files_of(tmp_path / "many") == files_of(tmp_path / "one")


def test_a_rank_that_never_comes_is_named_with_its_shards(tmp_path, as_ranks):
    work = {0: lambda: write_cache(tmp_path, PROMPTS, **OPTIONS | {"stall_timeout": 0.3})}
    (error,) = as_ranks(3, work)
    assert isinstance(error, CaptureError)
    assert "shards 1 (rank 1), 2 (rank 2), 4 (rank 1), 5 (rank 2)." in str(error)
    assert write_cache(tmp_path, PROMPTS, **OPTIONS) == ["s1", "s2", "s4", "s5"]


def test_without_rank_0_the_others_say_what_they_wait_for(tmp_path, as_ranks):
    (error,) = as_ranks(2, {1: lambda: write_cache(tmp_path, PROMPTS, stall_timeout=0.2)})
    assert "waiting for rank 0 to prepare the data" in str(error)
    assert files_of(tmp_path) == {}


def test_slow_work_within_one_shard_is_no_stall(tmp_path, as_ranks):
    prompts = make_prompts([40, *[1] * 40])

    def slowly(fields, prompt):
        time.sleep(0.1)
        return make_values(fields, prompt)

    def work():
        return write_cache(tmp_path, prompts, values=slowly, shard_tokens=40, stall_timeout=2)

    assert [len(asked) for asked in as_ranks(2, {0: work, 1: work})] == [1, 40]


def test_a_rank_that_fails_ends_the_wait_at_once(tmp_path, as_ranks):
    def failing(fields, prompt):
        raise Crash("out of memory")

    waiting, _ = as_ranks(
        2,
        {
            0: lambda: write_cache(tmp_path, PROMPTS, **OPTIONS),
            1: lambda: write_cache(tmp_path, PROMPTS, values=failing, **OPTIONS),
        },
    )
    assert "rank 1 failed: out of memory" in str(waiting)
    again = dict.fromkeys(range(2), lambda: write_cache(tmp_path, PROMPTS, **OPTIONS))
    assert as_ranks(2, again) == [["s1", "s5"], ["s3"]]


def test_every_rank_checks_the_identity_before_it_writes(tmp_path, as_ranks):
    write_until(tmp_path, PROMPTS, "s1", **OPTIONS)
    before = files_of(tmp_path)
    (error,) = as_ranks(
        2, {1: lambda: write_cache(tmp_path, PROMPTS, identity={"a": 1}, **OPTIONS)}
    )
    assert isinstance(error, IdentityError)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("same", [True, False])
def test_two_jobs_on_one_folder_leave_one_right_cache(tmp_path, as_ranks, same):
    data = [PROMPTS, PROMPTS if same else make_prompts([4] * 7, seed=1)]
    for job in (0, 1):
        write_cache(tmp_path / f"alone{job}", data[job], **OPTIONS)
    for attempt in range(5):
        folder = tmp_path / str(attempt)
        jobs = {n: partial(write_cache, folder, data[n], **OPTIONS) for n in (0, 1)}
        results = as_ranks(1, jobs)
        winners = [job for job in jobs if isinstance(results[job], list)]
        assert len(winners) == (2 if same else 1), results
        assert same or isinstance(results[1 - winners[0]], IdentityError), results
        kept = {
            name: data for name, data in files_of(folder).items() if not name.startswith("prepared")
        }
        assert kept == files_of(tmp_path / f"alone{winners[0]}")


def test_a_rank_that_comes_after_rank_0_has_failed_quotes_it(tmp_path, as_ranks):
    as_ranks(2, {0: lambda: write_cache(tmp_path, PROMPTS, max_bytes=1)})
    (error,) = as_ranks(2, {1: lambda: write_cache(tmp_path, PROMPTS, stall_timeout=0.2)})
    assert "rank 0, failed: The cache would take" in str(error)


MANY = make_prompts([4] * 16)
LOST = ["s3", "s7", "s11", "s15"]


@pytest.fixture
def uneven(tmp_path):
    """A capture that lacks just the shards of one of four ranks. Returns the whole one's files."""
    write_cache(tmp_path, MANY, **OPTIONS)
    whole = files_of(tmp_path)
    for name in ["manifest.json", *(f"shards/{int(lost[1:]):06d}.arrow" for lost in LOST)]:
        (tmp_path / name).unlink()
    return whole


def resume(folder, after=None, **options):
    """A rank's work, begun only once `after` is true."""

    def work():
        while after and not after():
            time.sleep(0.01)
        return write_cache(folder, MANY, **OPTIONS | options)

    return work


def has_shard(folder, number):
    return (folder / f"shards/{number:06d}.arrow").exists


def test_a_resume_balances_what_is_missing_though_each_rank_comes_later(tmp_path, as_ranks, uneven):
    waits = [None, *(has_shard(tmp_path, number) for number in (3, 7, 11))]
    work = {rank: resume(tmp_path, after) for rank, after in enumerate(waits)}
    assert as_ranks(4, work) == [[lost] for lost in LOST]
    assert files_of(tmp_path) == uneven
    assert not (tmp_path / "runs/job").exists()


def test_a_killed_jobs_files_do_not_decide_the_next_ones_shares(tmp_path, as_ranks, uneven):
    (tmp_path / "runs/job").mkdir()
    # The checksum of an empty list of moved shards.
    killed = {"world_size": 4, "assignment": xxhash.xxh3_128_hexdigest(b"[]"), "progress": 1}
    (tmp_path / "runs/job/status-00.json").write_text(json.dumps(killed))
    (tmp_path / "runs/speccache-0.json").write_text(json.dumps(killed | {"state": "running"}))
    work = dict.fromkeys(range(4), resume(tmp_path, stall_timeout=3))
    work[0] = resume(tmp_path, lambda: len([*tmp_path.glob("runs/*.json")]) == 5, stall_timeout=3)
    assert as_ranks(4, work) == [[lost] for lost in LOST]


def test_a_second_job_takes_the_shares_of_one_that_is_running(tmp_path, as_ranks):
    """Rank 1 has not begun in the first job, so a new balance would give rank 0 half its shards."""
    work = {
        0: resume(tmp_path),
        2: resume(tmp_path, has_shard(tmp_path, 14)),
        1: resume(tmp_path, lambda: len([*tmp_path.glob("runs/job/status-*")]) == 2),
    }
    assert as_ranks(2, work) == [
        [f"s{n}" for n in range(0, 16, 2)],
        [],
        [f"s{n}" for n in range(1, 16, 2)],
    ]


@pytest.mark.parametrize("restarted", [0, 1])
def test_one_rank_can_be_started_again_while_the_other_works(tmp_path, as_ranks, restarted):
    is_working, has_returned = threading.Event(), threading.Event()

    def slow(fields, prompt):
        is_working.set()
        assert has_returned.wait(60)
        return make_values(fields, prompt)

    def failing(fields, prompt):
        assert is_working.wait(60)
        if prompt.id in ("s12", "s13"):
            raise Crash
        return make_values(fields, prompt)

    def returned(fields, prompt):
        has_returned.set()
        return make_values(fields, prompt)

    def twice():
        with pytest.raises(Crash):
            resume(tmp_path, values=failing)()
        return resume(tmp_path, values=returned)()

    again, other = as_ranks(2, {restarted: twice, 1 - restarted: resume(tmp_path, values=slow)})
    assert again == [f"s{12 + restarted}", f"s{14 + restarted}"]
    assert other == [f"s{n}" for n in range(1 - restarted, 16, 2)]


def test_a_failure_reaches_the_other_waiting_ranks_through_rank_0(tmp_path, as_ranks):
    def failing(fields, prompt):
        raise Crash("out of memory")

    work = {0: resume(tmp_path), 1: resume(tmp_path), 2: resume(tmp_path, values=failing)}
    assert all("rank 2 failed: out of memory" in str(e) for e in as_ranks(3, work)[:2])


@pytest.mark.parametrize("world_size", [10, 100])
def test_a_poll_by_every_rank_opens_files_in_proportion_to_the_ranks(
    tmp_path, monkeypatch, world_size
):
    monkeypatch.setattr(RunLog, "_beat", lambda log: log._stopped.wait())
    logs = [RunLog(open_store(tmp_path), Rank(n, world_size), {}, 60) for n in range(world_size)]
    for log in logs:
        log.start()
    opened, real_open = [], LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda *args: opened.append(1) or real_open(*args))
    for log in logs:
        log.wait(iter([False, True]).__next__, str)
    count = len(opened)
    for log in logs:
        log.stop(None)
    assert world_size <= count <= 3 * world_size


WAITER = """
import sys
from speccache.storage import open_store
from speccache.writing.ranks import Rank
from speccache.writing.runs import RunLog
log = RunLog(open_store(sys.argv[1]), Rank(int(sys.argv[2]), 2), {}, 0.5)
def tick():
    print(flush=True)
    input()
log.wait(iter([False, False, True]).__next__, str, tick)
"""


@pytest.mark.parametrize("rank", "01")
def test_time_spent_suspended_is_no_stall(tmp_path, rank):
    command = [sys.executable, "-c", WAITER, tmp_path, rank]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as waiter:
        waiter.stdout.readline()
        os.kill(waiter.pid, signal.SIGSTOP)
        time.sleep(0.7)
        os.kill(waiter.pid, signal.SIGCONT)
        waiter.communicate(b"\n\n", timeout=60)
    assert waiter.returncode == 0


def test_each_rank_checks_its_own_tmpdir_before_its_first_forward(tmp_path, as_ranks, monkeypatch):
    def disk_usage(folder):
        return SimpleNamespace(free=100 if Rank.find().number else 1 << 40)

    def never(fields, prompt):
        raise Crash

    monkeypatch.setattr("shutil.disk_usage", disk_usage)
    url = f"memory://{tmp_path.name}/cache"
    first, second = as_ranks(2, {0: resume(url), 1: resume(url, values=never)})
    assert isinstance(second, PreflightError)
    assert "Rank 1 on " in str(second)
    assert "Set TMPDIR" in str(first)
