"""Where a rank's time goes, on a clock that the tests move."""

import io
import threading

import pytest
from rich.console import Console

import speccache
from speccache.capturing.run import produce
from speccache.cli import progress
from speccache.plugin import Producer
from speccache.storage import local
from speccache.writing import coded_shard, pipeline, timing
from tests.core.test_pipeline import PROMPTS, RECIPE, before
from tests.support.caches import hidden, make_values


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (timing, pipeline):
        monkeypatch.setattr(module, "perf_counter", clock)
    return clock


def spent(timeline):
    return {name: pytest.approx(part) for name, part in timeline.seconds().items() if part}


def test_an_inner_pause_takes_its_time_from_the_outer_one(clock):
    timeline = timing.Timeline()
    timeline.start()
    clock.now += 10
    with timeline.pause("copy"):
        clock.now += 1
        with timeline.pause("encode"):
            clock.now += 6
            timeline.charge("storage", 4)
        assert spent(timeline) == {"forward": 10, "copy": 1, "encode": 2, "storage": 4}
        clock.now += 2
    timeline.useful_share = 0.7
    assert spent(timeline) == {"forward": 7, "copy": 3, "encode": 2, "storage": 4, "ranks": 3}


def test_a_wait_counts_only_once_the_gpu_has_run_out_of_work(clock):
    busy_until = 0

    class Event:
        def __init__(self):
            self.time = max(clock.now, busy_until)

        def query(self):
            return self.time <= clock.now

        def synchronize(self):
            clock.now = max(clock.now, self.time)

        def elapsed_time(self, end):
            assert end.query()
            return 1000 * (end.time - self.time)

    timeline = timing.Timeline()
    timeline.start()
    timeline.record_event = Event
    # Each forward takes 10 s, and is launched at once. The first wait hides behind its forward.
    for cause, seconds in (("encode", 8), ("storage", 15), ("copy", 1)):
        busy_until = max(clock.now, busy_until) + 10
        with timeline.pause(cause):
            clock.now += seconds
    timeline.leave_gpu()
    assert spent(timeline) == {"forward": 30, "storage": 3}


class Toy(Producer):
    recipe = RECIPE

    def __init__(self, clock):
        self.clock = clock

    def forward(self, batch):
        self.clock.now += 12
        return [make_values(hidden(), prompt) for prompt in batch]


@pytest.mark.parametrize(
    ("owner", "name", "cause"),
    [
        (coded_shard.CodedShardWriter, "_encode", "encode"),
        (coded_shard.CodedShardWriter, "_append", "storage"),
        (local._LinkedFile, "publish", "storage"),
    ],
)
def test_a_wait_goes_to_the_stage_that_is_slow(tmp_path, monkeypatch, clock, owner, name, cause):
    is_waiting = threading.Event()
    sink = pipeline.ShardSink

    def take_a_minute(*arguments):
        if threading.current_thread().name.startswith("speccache-"):
            is_waiting.wait(60)
            clock.now += 60

    before(
        monkeypatch,
        sink,
        "await_published" if name == "publish" else "drain",
        lambda _: is_waiting.set(),
    )
    with speccache.Writer(tmp_path, PROMPTS[:1], RECIPE, codec="lossless") as writer:
        before(monkeypatch, owner, name, take_a_minute)
        # Or the file's thread could still be opening the shard when the clock jumps.
        is_open = threading.Event()
        before(monkeypatch, sink, "_append", lambda *a: is_open.set())
        produce(Toy(clock), writer, speccache.Reporter())
        is_open.wait(60)
    assert spent(writer._timeline) == {"forward": 12, cause: 60}
    assert timing.summarise(writer._timeline.seconds())["waited_for"] == cause


def test_a_sharded_producers_waits_go_to_the_other_ranks(tmp_path, clock):
    class Sharded(Toy):
        collective = True

        def useful_share(self):
            return 0.75

        def finish(self):
            clock.now += 5

    with speccache.Writer(tmp_path, PROMPTS, RECIPE) as writer:
        produce(Sharded(clock), writer, speccache.Reporter())
    assert spent(writer._timeline) == {"forward": 9, "ranks": 8}


@pytest.mark.parametrize(("forward", "cause"), [(80, None), (79, "window")])
def test_advice_comes_when_the_forward_is_under_80_percent(forward, cause):
    seconds = {"forward": forward, "copy": 1, "encode": 2, "storage": 3, "ranks": 4, "window": 10}
    summary = timing.summarise(seconds)
    assert summary["waited_for"] == cause
    assert ("--window" in timing.summary_rows(summary).get("to go faster", "")) == bool(cause)


def test_the_time_left_follows_tokens_and_not_samples(tmp_path, monkeypatch, clock):
    class Display(speccache.Reporter):
        def __init__(self):
            self.progress = progress.ProgressDisplay(Console(file=log, width=200)).update

    # Half of the samples, and a tenth of the tokens, take the first 20 s.
    log = io.StringIO()
    monkeypatch.setattr(progress, "monotonic", clock)
    prompts = [speccache.Prompt(str(n), [1] * n, [1] * n) for n in (20, 180)]
    with speccache.Writer(tmp_path, prompts, RECIPE, reporter=Display()) as writer:
        for prompt in next(batches := writer.batches()):
            clock.now += len(prompt)
            writer.write(prompt, make_values(hidden(), prompt))
        assert not list(batches)
    assert "20 of 200 tokens, 1 tokens/s, 0:03:00 left" in log.getvalue()
