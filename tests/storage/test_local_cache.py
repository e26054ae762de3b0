"""The folder that keeps what was read from a URL."""

import fcntl
import multiprocessing
import os

import pytest

from speccache import Dataset
from tests.support.batches import assert_same_batch
from tests.support.caches import flip_bit, hidden, make_prompts, write_cache

URL = "faulty://bucket/cache"
# Each sample has 38 kB of values, and a record.
PROMPTS, FIELDS = make_prompts([100] * 12), hidden(width=64)


@pytest.fixture
def reference(remote):
    write_cache(URL, PROMPTS, FIELDS)
    return list(Dataset(URL))


@pytest.fixture
def requests(reference, on_request):
    seen = []
    on_request(lambda operation, path, size=0: seen.append(path) if "shards/" in path else None)
    return seen


def entries(folder):
    return list(folder.glob("speccache-ranges/??/*"))


def read_all(dataset, reference, order=range(12)):
    for number in order:
        assert_same_batch(dataset[number], reference[number])


def test_what_one_reader_fetched_costs_another_no_request(reference, requests, tmp_path):
    for expected in (24, 0):
        read_all(Dataset(URL, local_cache=tmp_path, local_cache_bytes=1e6), reference)
        assert len(requests) == expected
        requests.clear()


def test_damaged_entries_are_fetched_again_and_replaced(reference, requests, tmp_path):
    dataset = Dataset(URL, local_cache=tmp_path, local_cache_bytes=1e7)
    read_all(dataset, reference)
    flipped, cut, *_ = entries(tmp_path)
    flip_bit(flipped, 20)
    cut.write_bytes(b"")
    (tmp_path / "speccache-ranges/bytes").write_text("?")
    for expected in (2, 0):
        requests.clear()
        read_all(dataset, reference)
        assert len(requests) == expected


def test_another_cache_at_the_same_url_gets_nothing_stale(reference, remote, tmp_path):
    read_all(Dataset(URL, local_cache=tmp_path, local_cache_bytes=1e7), reference)
    remote().rm(URL, recursive=True)
    write_cache(URL, make_prompts([100] * 12, seed=1), FIELDS)
    read_all(Dataset(URL, local_cache=tmp_path, local_cache_bytes=1e7), list(Dataset(URL)))


def test_processes_keep_to_one_bound_and_to_their_own_files(reference, tmp_path):
    bound = 150_000
    (tmp_path / "mine.txt").write_text("mine")

    def read_and_weigh(order):
        dataset = Dataset(URL, local_cache=tmp_path, local_cache_bytes=bound)
        for number in 5 * list(order):
            read_all(dataset, reference, [number])
            with (tmp_path / "speccache-ranges/bytes").open() as counter:
                fcntl.flock(counter, fcntl.LOCK_EX)
                assert 0 < sum(path.stat().st_size for path in entries(tmp_path)) <= bound

    fork = multiprocessing.get_context("fork")
    orders = (range(12), range(12), range(11, -1, -1))
    ranks = [fork.Process(target=read_and_weigh, args=[order]) for order in orders]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    Dataset(URL, local_cache=tmp_path, local_cache_bytes=4096)
    assert not entries(tmp_path) and (tmp_path / "mine.txt").read_text() == "mine"


def test_what_was_used_last_stays(reference, requests, tmp_path):
    dataset = Dataset(URL, local_cache=tmp_path, local_cache_bytes=200_000)
    read_all(dataset, reference, [0])
    for number in range(1, 12):
        for path in entries(tmp_path):  # As if a second had passed.
            os.utime(path, (0, path.stat().st_mtime - 1))
        read_all(dataset, reference, [0, number])
    assert len(requests) == 24 and len(entries(tmp_path)) < 12
