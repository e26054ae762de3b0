"""`capture --window` and `train --follow`, with models."""

import contextlib
import itertools
import re
import shlex
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import speccache
from speccache import Dataset, Loader
from speccache.loading import layout
from speccache_forward import decoding
from tests.draft.helpers import assert_same_weights, flags, sharpen
from tests.following.processes import SMOL, TRAINING, assert_a_window_trains_the_same_draft
from tests.following.toy import assert_same_batches, read_epochs, wait_for, wait_for_pause
from tests.support.commands import finish, python, run, run_json
from tests.support.models import conversations, save_model, save_rows
from tests.support.ranks import capture_on_ranks


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return {
        "model": save_model(folder / "the model", dtype=torch.float32, edit=sharpen),
        "data": save_rows(folder / "rows.jsonl", conversations(24)),
        "layers": "0,1,2",
        "shard_tokens": 100,
    }


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    speccache.capture(**settings, out=folder)
    return folder


def half_of(cache):
    return speccache.inspect(cache)["shard_bytes"] // 2


@contextlib.contextmanager
def capturing(**settings):
    """Capture in a thread. If the block fails, the capture's next report ends it."""
    has_failed = threading.Event()

    class Stopping(speccache.Reporter):
        def progress(self, *arguments):
            if has_failed.is_set():
                raise speccache.CaptureError("The test has failed.")

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(speccache.capture, **settings, reporter=Stopping())
        try:
            wait_for(lambda: job.done() or (settings["out"] / "target/head.json").exists())
            yield
            job.result(60)
        finally:
            has_failed.set()


@pytest.mark.slow
def test_a_real_model_trains_the_same_draft_through_a_quarter(tmp_path):
    data = save_rows(tmp_path / "rows.jsonl", conversations(24))
    settings = {"model": SMOL, "data": data, "layers": "1,14,27", "dtype": "fp32"}
    assert_a_window_trains_the_same_draft(tmp_path, tmp_path / "window", **settings)


def test_the_dry_run_gives_the_recompute_and_refuses_what_cannot_work(settings, whole, tmp_path):
    command = ["capture", *flags(settings), "--out", tmp_path / "cache", "--dry-run"]
    window = ["--window", half_of(whole), "--epochs", 3]
    share = run_json(*command, *window)["window"]["recomputed_share"]
    assert 0.5 < share < 0.8
    text = run(*command, *window).stdout
    assert f"each captures {share:.1%} again" in text and f"{1 + 2 * share:.2f} times" in text
    assert "holds everything" in run(*command, "--window", "1 GB").stdout
    assert "Give at least --window" in run(*command, "--window", "10kB", code=1).stdout
    assert "without --window" in run(*command, "--epochs", 2, code=2).output
    assert "Leave out --max-bytes" in run(*command, *window, "--max-bytes=1GB", code=2).output
    assert not (tmp_path / "cache").exists()


def test_a_trainer_saves_and_gives_the_command_that_restarts_the_capture(settings, whole, tmp_path):
    out, draft = tmp_path / "my cache", tmp_path / "draft"
    train = ["train", *flags(TRAINING), "--cache", out, "--follow", "--out", draft]
    more = {"template_options": {"note": "a b"}, "window": half_of(whole)}
    with capturing(**settings, **more, out=out):
        stopped = run(*train, code=1).output
    assert "This run takes 2 epochs" in stopped
    command = shlex.split(re.search(r"&& speccache (.*--epochs 2)", stopped)[1])
    with python("-m", "speccache", *command) as job:
        wait_for(lambda: speccache.inspect(out)["window"]["epochs"] == 2)
        assert run_json(*train)["steps_run"] == 24
        finish(job)
    order = ["--shuffle-shards", Dataset(out, follow=True).shuffle_shards]
    run("train", *flags(TRAINING), "--cache", whole, *order, "--out", tmp_path / "finished")
    assert_same_weights(draft, tmp_path / "finished")

    # The tokens outlive the shards, so `evaluate` still knows what training saw.
    seen = run("evaluate", "--draft", draft, "--data", settings["data"], code=2).output
    assert "no prompt that is not in the draft's cache" in seen


def test_a_signal_ends_a_trainer_that_waits(settings, whole, tmp_path):
    out, draft = tmp_path / "cache", tmp_path / "draft"
    with pytest.raises(KeyError), capturing(**settings, out=out, window=half_of(whole)):
        wait_for_pause(out)
        raise KeyError
    train = ["train", *flags(TRAINING), "--cache", out, "--follow", "--out", draft]
    with python("-m", "speccache", *train) as trainer:
        wait_for(lambda: "it waits for the capture" in run("inspect", out).stdout)
        trainer.send_signal(signal.SIGTERM)
        assert re.search(r"step [1-9][0-9]* is saved", finish(trainer, 143)[1])
    assert (draft / "checkpoint.pt").exists()


def test_every_layout_follows(settings, tmp_path):
    settings = settings | {"fields": "aux,last,prenorm,topk", "layers": "-1,0,1"}
    speccache.capture(**settings, out=tmp_path / "whole")
    finished, usable = Dataset(tmp_path / "whole"), []
    for name in itertools.chain(*layout.load_plugins(layout.LAYOUTS, "")):
        for layers in (None, [0, 1]):
            with contextlib.suppress(speccache.UsageError):
                Loader(finished.select(layers=layers), layout=name, max_length=48)
                usable.append((name, layers))
                break
    assert len(usable) >= 8
    out, window = tmp_path / "window", 3 * half_of(tmp_path / "whole") // 2
    with capturing(**settings, out=out, window=window, epochs=len(usable)):
        followed = Dataset(out, follow=True)
        with pytest.raises(speccache.UsageError, match="Give max_length"):
            Loader(followed.select(layers=[0, 1, "final"]), layout="automodel-dspark")
        for epoch, (name, layers) in enumerate(usable):
            options = {"layout": name, "max_length": 48, "shuffle_shards": followed.shuffle_shards}
            loaders = [Loader(d.select(layers=layers), 1, **options) for d in (followed, finished)]
            for loader in loaders:
                loader.set_epoch(epoch)
            for found, expected in zip(*loaders, strict=True):
                torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_answers_are_sampled_once(settings, tmp_path, monkeypatch):
    settings = settings | {"generate": True, "generate_turns": "all", "max_new_tokens": 6}
    speccache.capture(**settings, out=tmp_path / "whole")
    complete, sampled = decoding.complete, []

    def counting(forwards, sampler, prompts, stop_ids):
        sampled.extend(prompt.id for prompt in prompts)
        return complete(forwards, sampler, prompts, stop_ids)

    monkeypatch.setattr(decoding, "complete", counting)
    out = tmp_path / "window"
    with capturing(**settings, out=out, window=half_of(tmp_path / "whole"), epochs=2):
        loader = Loader(Dataset(out, follow=True), 1)
        found = read_epochs(loader, 2)
    finished = Dataset(tmp_path / "whole")
    assert sorted(sampled) == sorted(finished.ids)
    order = loader.dataset.shuffle_shards
    assert_same_batches(found, read_epochs(Loader(finished, 1, shuffle_shards=order), 2))


def test_sharded_ranks_serve_each_other_while_the_window_is_full(settings, whole, tmp_path):
    window = {"window": half_of(whole), "epochs": 2}
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(capture_on_ranks, 2, **settings, **window, fsdp=2, out=tmp_path / "cache")
        loader = Loader(Dataset(tmp_path / "cache", follow=True, follow_timeout=100), 1)
        wait_for_pause(tmp_path / "cache")
        found = read_epochs(loader, 2)
        assert job.result() == ["done", "done"]
    order = loader.dataset.shuffle_shards
    assert_same_batches(found, read_epochs(Loader(Dataset(whole), 1, shuffle_shards=order), 2))
