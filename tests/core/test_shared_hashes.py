"""Ranks are forked processes here, each with a home folder of its own unless they share one."""

import hashlib
import multiprocessing
import os
import random
import threading
import time

import pytest

from speccache import fingerprints
from speccache.plugin import files_sha256
from speccache.writing.shared_hashes import sharing_hashes
from tests.support.caches import files_of, make_prompts, write_cache

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_NS", -1 << 40)
    files = [tmp_path / f"{number}.safetensors" for number in range(24)]
    for number, file in enumerate(files):
        file.write_bytes(random.Random(number).randbytes(1000))
    return files


def digests(files):
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


def start_rank(number, out, files, home, on_read=lambda: time.sleep(0.05)):
    """Return a function that waits for the rank's digests and the names of the files it read."""
    receiver, sender = FORK.Pipe(duplex=False)

    def work():
        os.environ.update(RANK=str(number), WORLD_SIZE="4", XDG_CACHE_HOME=str(home))
        read, stream = [], fingerprints._stream
        fingerprints._stream = lambda file: read.append(file.name) or on_read() or stream(file)
        with sharing_hashes(str(out)):
            files_sha256(files)
        # As after the model's load.
        sender.send((files_sha256(files), read))

    process = FORK.Process(target=work)
    process.start()
    sender.close()

    def result():
        with receiver:
            process.join(60)
            return receiver.recv()

    return result


@pytest.mark.parametrize("home", ["shared", "own{}", "0.safetensors/none"])
def test_ranks_together_read_each_file_once(tmp_path, weights, home):
    out = tmp_path / "cache"
    ranks = [start_rank(n, out, weights, tmp_path / home.format(n)) for n in range(4)]
    results = [result() for result in ranks]
    assert [found for found, _ in results] == [digests(weights)] * 4
    assert sorted(name for _, read in results for name in read) == sorted(f.name for f in weights)
    assert write_cache(out, make_prompts([3])) == ["s0"]


def test_a_rank_with_another_file_at_the_same_path_hashes_its_own(tmp_path, weights):
    start_rank(0, tmp_path / "cache", weights, tmp_path / "home0")()
    before = weights[5].stat()
    (other := tmp_path / "other").write_bytes(bytes(1000))
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.replace(weights[5])
    result = start_rank(1, tmp_path / "cache", weights, tmp_path / "home1")()
    assert result == (digests(weights), [weights[5].name])


def test_a_dead_ranks_files_are_taken_over_and_a_slow_ones_are_not(tmp_path, weights, monkeypatch):
    monkeypatch.setattr("speccache.writing.shared_hashes._BEAT_SECONDS", 0.1)
    out, files = tmp_path / "cache", weights[:1]
    with pytest.raises(EOFError):
        start_rank(0, out, files, tmp_path / "dead", lambda: os._exit(1))()
    has_begun = FORK.Event()
    slow = start_rank(0, out, files, tmp_path / "slow", lambda: has_begun.set() or time.sleep(2.5))
    assert has_begun.wait(60)
    assert start_rank(3, out, files, tmp_path / "waiting")() == (digests(files), [])
    assert slow() == (digests(files), [files[0].name])


@pytest.mark.parametrize("holds", ["other files", "a complete cache"])
def test_only_a_new_or_unfinished_capture_is_written_into(tmp_path, weights, holds):
    out = tmp_path / "out"
    if holds == "other files":
        out.mkdir()
        (out / "notes.txt").write_text("mine")
    else:
        write_cache(out, make_prompts([3]))
    before = files_of(out, runs=True)
    assert start_rank(1, out, weights, tmp_path / "home")()[0] == digests(weights)
    assert files_of(out, runs=True) == before


def test_one_process_reads_several_files_at_once(weights, monkeypatch):
    together, stream = threading.Barrier(4, timeout=60), fingerprints._stream
    monkeypatch.setattr(fingerprints, "_stream", lambda file: (together.wait(), stream(file))[1])
    assert files_sha256(weights) == digests(weights)
