"""Reading a capture while it runs, with and without a window."""

import itertools
import json
import logging
import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import speccache
from speccache import Dataset, IncompleteCacheError, Loader, UsageError
from speccache.following import watch
from speccache.loading import follower
from speccache_peers.trainers.data import DataOptions
from tests.following import reference
from tests.following.toy import (
    FIELDS,
    SHARD,
    Toy,
    assert_same_batches,
    read_epochs,
    wait_for,
    wait_for_pause,
)
from tests.support.caches import Crash, files_of, flip_bit, make_head, make_values, same_bits

REJECTED = ("s3", "s4", "s31")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("whole"), rejected=REJECTED)
    toy.write()
    return toy


def crash_after(samples):
    counter = itertools.count()

    def before_sample():
        if next(counter) == samples:
            raise Crash("the GPU is gone")

    return before_sample


@pytest.fixture
def stopped(tmp_path):
    toy = Toy(tmp_path / "cache", rejected=REJECTED)
    with pytest.raises(Crash):
        toy.write(crash_after(20))
    return toy


def test_a_trainer_may_start_first_and_the_cache_is_an_ordinary_one(whole, tmp_path):
    toy, go_on = Toy(tmp_path / "cache", rejected=REJECTED), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(Dataset, toy.folder, follow=True)
        with toy.running(before_sample=go_on.wait):
            dataset = opening.result()
            assert not list(toy.folder.glob("shards/*"))
            assert torch.equal(dataset.head.embedding, make_head(width=128).embedding)
            assert dataset.ids == tuple(prompt.id for prompt in toy.prompts)
            assert dataset.lengths.tolist() == list(map(len, toy.prompts))
            with pytest.raises(IncompleteCacheError, match="is incomplete"):
                Dataset(toy.folder)
            last = pool.submit(dataset.read, -1)
            go_on.set()
            found = read_epochs(Loader(dataset, 3, shuffle_shards=4), 2)
    assert_same_batches(found, read_epochs(Loader(Dataset(whole.folder), 3, shuffle_shards=4), 2))
    expected = make_values(FIELDS, toy.prompts[-1])["aux_hidden"]
    assert same_bits(last.result()["aux_hidden"], expected)
    assert files_of(toy.folder) == files_of(whole.folder)

    # It keeps the planned numbers, also in a worker that starts after the capture's end.
    copy = pickle.loads(pickle.dumps(dataset))
    assert same_bits(copy[len(toy.prompts) - 1]["aux_hidden"], expected)
    with pytest.raises(speccache.RejectedSampleError, match="'s4'"):
        copy[4]
    assert sum(1 for _ in copy) == len(toy.prompts) - len(REJECTED)


def test_a_state_and_the_order_survive_the_end_of_the_capture(whole, stopped):
    early = Loader(Dataset(stopped.folder, follow=True), 3)
    stopped.write()
    head = list(map(dict, itertools.islice(read_epochs(early), 5)))
    early.set_epoch(0, step=5)
    late = Loader(Dataset(stopped.folder, follow=True), 3)
    late.load_state_dict(early.state_dict())
    expected = read_epochs(Loader(Dataset(whole.folder), 3, shuffle_shards=64))
    assert_same_batches(head + read_epochs(late), expected)


def test_a_capture_turns_to_the_order_of_a_follower_that_comes(whole, stopped):
    count, stopped.computed = len(Dataset(whole.folder).manifest.shards), Counter()
    done = sorted(int(path.stem) for path in stopped.folder.glob("shards/*"))
    assert done == list(range(len(done)))
    Dataset(stopped.folder, follow=True)
    stopped.write()
    sizes = [
        shard["samples"]
        for shard in json.loads((stopped.folder / "plan.json").read_text())["shards"]
    ]
    shards = [number for number, size in enumerate(sizes) for _ in range(size)]
    written = dict.fromkeys(shards[int(name[1:])] for name in stopped.computed)
    assert list(written) == [n for n in reference.shard_order(count, 0) if n not in done]


def test_a_capture_that_ends_between_two_polls_is_not_to_be_restarted(stopped, monkeypatch, caplog):
    dataset = Dataset(stopped.folder, follow=True)
    stopped.write()
    checks, look, last_run = [], follower.Follower._look, watch.last_run
    monkeypatch.setattr(watch, "last_run", lambda store: checks.append(1) or last_run(store))

    def look_late(*arguments):
        wait_for(lambda: len(checks) > 1)
        look(*arguments)

    monkeypatch.setattr(follower.Follower, "_look", look_late)
    found = read_epochs(Loader(dataset, 2))
    finished = Loader(Dataset(stopped.folder), 2, shuffle_shards=dataset.shuffle_shards)
    assert_same_batches(found, read_epochs(finished))
    assert "has ended" not in caplog.text


def test_a_stopped_capture_is_named_with_its_cause(stopped, caplog):
    loader = Loader(Dataset(stopped.folder, follow=True, follow_timeout=0.2), 3)
    with pytest.raises(IncompleteCacheError, match=r"has stopped \(the GPU is gone\). Run its"):
        list(loader)
    assert [r.levelno for r in caplog.records if "Waiting for shard" in r.message] == [
        logging.WARNING
    ]


def test_a_killed_capture_is_noticed(stopped):
    (record,) = stopped.folder.glob("runs/*.json")
    record.write_text(record.read_text().replace('"failed"', '"running"'))
    with pytest.raises(IncompleteCacheError, match="no sign of life"):
        Dataset(stopped.folder, follow=True, follow_timeout=0.1)[-1]


def test_a_folder_that_no_capture_comes_to(tmp_path):
    with pytest.raises(IncompleteCacheError, match="No capture has started"):
        Dataset(tmp_path / "typo", follow=True, follow_timeout=0)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(speccache.NotACacheError, match="something other"):
        Dataset(tmp_path, follow=True)


def test_a_coarse_final_state_is_warned_of_before_it_is_measured(tmp_path):
    with pytest.raises(Crash):
        Toy(tmp_path, options={"codec": "compact:10%"}).write(crash_after(0))
    with pytest.warns(UserWarning, match="row error of 10%"):
        Loader(Dataset(tmp_path, follow=True, follow_timeout=5), 2, layout="deepspec")


def test_every_read_is_checksummed(stopped):
    flip_bit(stopped.folder / "shards/000000.arrow", 3000)
    with pytest.raises(speccache.DamagedCacheError, match=r"fails its checksum.*Delete that file"):
        Dataset(stopped.folder, follow=True)[0]
    flip_bit(next(stopped.folder.glob("prepared/*.index.arrow")), 900)
    with pytest.raises(speccache.DamagedCacheError, match=r"index\.arrow: fails its checksum"):
        Dataset(stopped.folder, follow=True)


def test_what_cannot_follow_is_refused(stopped, whole):
    # Also once the cache is complete, so that a program does not work only when it starts late.
    for folder in (stopped.folder, whole.folder):
        dataset = Dataset(folder, follow=True)
        for call, message in [
            (lambda d: d.subset([0]), "no `subset`"),
            (lambda d: d.split(0.1), "no `split`"),
            (lambda d: Loader([d, d]), "one whole capture"),
            (lambda d: DataOptions(d, 0, False).open(None, None, 0), "adapter cannot follow"),
            (lambda d: Loader(d, limit=3), "Leave out limit"),
            (lambda d: Loader(d, weights={"src0": 2}), "Leave out weights"),
            (lambda d: Loader(d, skip_damaged=True), "Leave out skip_damaged"),
        ]:
            with pytest.raises(UsageError, match=message):
                call(dataset)
    for options in ({"follow": "a/b"}, {"follow": 1}, {"mmap": True}, {"follow_timeout": -1}):
        with pytest.raises(UsageError, match="follow"):
            Dataset(whole.folder, **{"follow": True} | options)


def test_a_read_outside_a_paused_window_does_not_wait_for_ever(whole, tmp_path):
    toy = whole.with_window(tmp_path, 4 * SHARD)
    with toy.running() as capture:
        on_disk = wait_for_pause(tmp_path)["shards_on_disk"]
        dataset = Dataset(tmp_path, follow=True, follow_timeout=4)
        shards = Dataset(whole.folder).manifest.shards
        assert len(dataset.first_shards()) == sum(shards[n].samples for n in on_disk)
        with pytest.raises(IncompleteCacheError, match="outside the capture's window"):
            list(dataset)
        capture.cancel()
    wait_for(lambda: not capture.is_alive())
