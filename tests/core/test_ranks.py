"""Ranks meet only in the folder, so threads that know their rank stand in for processes here."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from speccache import CaptureError, IdentityError
from speccache.writing.ranks import Rank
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
    assert as_ranks(2, again) == [[], ["s1", "s3", "s5"]]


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
