"""Captures of seeded random values, in threads or as real ranks, and a watch on their disk."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

import speccache
from speccache.plugin import Completion
from speccache.storage import local
from tests.support.caches import (
    TARGET,
    VOCABULARY,
    hidden,
    make_head,
    make_prompts,
    make_values,
    same_bits,
)

FIELDS = hidden(width=128)
#: What a shard of 40 tokens takes at most, with the room that is reserved for it.
SHARD = 40_000
PATIENCE = 60


def some_prompts(count=60, seed=0):
    return make_prompts(np.random.default_rng(seed).integers(4, 20, count).tolist(), seed)


@dataclass
class Toy:
    folder: object
    prompts: list = field(default_factory=some_prompts)
    #: The producer rejects the first of these, and gives the others NaN.
    rejected: tuple = ()
    options: dict = field(default_factory=dict)
    values: object = make_values
    #: How often each sample has been computed, in this process.
    computed: Counter = field(default_factory=Counter)

    def with_window(self, folder, window, epochs=1, **options):
        options = self.options | {"window": window, "epochs": epochs, "reporter": None} | options
        return replace(self, folder=folder, options=options, computed=Counter())

    def writer(self):
        recipe = speccache.Recipe(FIELDS, {}, target=TARGET, head_bytes=1000, forward_tokens=24)
        options = {"shard_tokens": 40, "max_reject_rate": 0.5} | self.options
        return speccache.Writer(self.folder, self.prompts, recipe, **options)

    def write(self, before_sample=lambda: None):
        with self.writer() as writer:
            if writer.needs_head:
                writer.write_head(make_head(width=128))
            for batch in writer.batches():
                for prompt in batch:
                    before_sample()
                    self._write_sample(writer, prompt)
        return writer.manifest

    def _write_sample(self, writer, prompt):
        self.computed[prompt.id] += 1
        if prompt.id in self.rejected[:1]:
            return writer.reject(prompt, "the producer fails")
        answer, whole = None, prompt
        if prompt.max_new_tokens:  # Never the same answer twice.
            random = np.random.default_rng()
            answer = random.integers(0, VOCABULARY, random.integers(1, prompt.max_new_tokens + 1))
            whole = replace(prompt, input_ids=np.concatenate([prompt.input_ids, answer]))
        values = self.values(FIELDS, whole)
        if prompt.id in self.rejected:
            values["last_hidden"][0, 0] = np.nan
        writer.write(prompt, values if answer is None else Completion(answer, "stop", values))

    @contextlib.contextmanager
    def running(self, **options):
        """Capture in a thread. Leaving the block waits for it, and raises its error."""
        outcome, is_cancelled = [], threading.Event()

        class Cancelling(speccache.Reporter):
            def progress(self, *arguments):
                if is_cancelled.is_set():
                    raise speccache.CaptureError("The test is over.")

        def write():
            try:
                outcome.append(self.write(**options))
            except BaseException as error:
                outcome.append(error)

        self.options["reporter"] = Cancelling()
        thread = threading.Thread(target=write)
        thread.start()
        thread.cancel = is_cancelled.set
        try:
            yield thread
            thread.join(PATIENCE)
            assert outcome, "the capture has not ended"
            if isinstance(outcome[0], BaseException) and not is_cancelled.is_set():
                raise outcome[0]
        finally:
            is_cancelled.set()
            thread.join()


class Ranks:
    """A capture's processes. `kill` is (rank, n): that one is killed at its n-th sample."""

    def __init__(self, toy, world_size, kill=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pandas", "speccache.dataset", __name__])
        self._scratch = tempfile.TemporaryDirectory()
        self.processes = [
            context.Process(target=_rank, args=(toy, n, world_size, kill, self._scratch.name))
            for n in range(world_size)
        ]
        for process in self.processes:
            process.start()

    @property
    def is_over(self):
        """As under torchrun, one rank's failure is the job's."""
        codes = [process.exitcode for process in self.processes]
        return any(codes) or None not in codes

    def close(self):
        """Return the errors that the ranks have noted."""
        for process in self.processes:
            process.kill()
            process.join()
        with self._scratch:
            return [path.read_text() for path in Path(self._scratch.name).iterdir()]


def _rank(toy, rank, world_size, kill, scratch):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    samples = iter(range(kill[1] if kill and kill[0] == rank else 10**9))

    def maybe_die():
        if next(samples, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        with watching_the_disk(toy.folder, toy.options.get("window")):
            toy.write(maybe_die)
    except BaseException:
        Path(scratch, str(rank)).write_text(traceback.format_exc())
        os._exit(1)


def shard_bytes(folder):
    """Add up the shards, published and staged, by the file system's own account."""
    sizes = {}
    for path in [*Path(folder).glob("runs/staging/*"), *Path(folder).glob("shards/*")]:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            if file.read(6) == b"ARROW1":
                found = os.fstat(file.fileno())
                sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


@contextlib.contextmanager
def watching_the_disk(folder, window):
    """Measure whenever a shard is whole, which is when the disk is fullest. Yield the figures."""
    publish, peaks = local._LinkedFile.publish, []

    def measure_and_publish(staged):
        if window and staged.path.startswith("shards/"):
            staged.stream.flush()
            # One pass over the folder may count a shard, and also the one that took its room.
            peaks.append(min(shard_bytes(folder) for _ in range(3)))
            assert peaks[-1] <= window
        return publish(staged)

    local._LinkedFile.publish = measure_and_publish
    try:
        yield peaks
    finally:
        local._LinkedFile.publish = publish


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def window_of(folder):
    with contextlib.suppress(speccache.NotACacheError):
        return speccache.inspect(folder).get("window")


def wait_for_pause(folder):
    def paused():
        window = window_of(folder)
        return window and window["capture"] and window["capture"]["state"] == "paused" and window

    return wait_for(paused)


def copied(batch):
    return {name: value.clone() for name, value in batch.items()}


def read_epochs(loader, epochs=1):
    return [copied(batch) for _ in range(epochs) for batch in loader]


def assert_same_batches(found, expected):
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        assert one.keys() == other.keys()
        assert all(same_bits(one[name], other[name]) for name in one)
