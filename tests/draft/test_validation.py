"""Validation, the best draft and the metrics files, also across a crash or a signal."""

import contextlib
import json
import signal
from importlib import metadata

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import speccache
from speccache.plugin import Terminal
from speccache_draft.algorithms import find_algorithm
from speccache_draft.folder import ValidationResult
from speccache_draft.validation import Validator
from tests.draft.helpers import assert_same_weights, flags, read_metrics
from tests.support.commands import finish, free_port, python

SHORT = {"validation_share": 0.1, "max_length": 40, "batch_size": 2}


def at_progress(patch, stage, count, *signals):
    """Send this process signals when a stage reports that count."""

    def progress(self, name, done, total, unit):
        for number in signals if (name, done) == (stage, count) else ():
            signal.raise_signal(number)

    patch.setattr(Terminal, "progress", progress)


def read_events(folder):
    """Every scalar in the files, with none purged as TensorBoard would."""
    return sorted(
        (event.step, value.tag, value.simple_value)
        for file in (folder / "tensorboard").iterdir()
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
    )


def test_validation_is_of_the_held_out_samples_and_changes_no_weight(space, algorithm, tmp_path):
    common = {"validation_share": 0.2, "max_steps": 30}
    report = space.train(algorithm, tmp_path / "often", validate_every=12, **common)
    assert [entry["step"] for entry in report["validation"]] == [12, 24, 30]
    last = space.train(algorithm, tmp_path / "once", **common)["validation"][0]
    assert_same_weights(tmp_path / "often", tmp_path / "once")
    assert last | {"time": 0} == report["validation"][-1] | {"time": 0}
    replayed = space.replay(tmp_path / "once", space.cache, limit=48, max_new_tokens=40)
    assert last["acceptance_by_position"] == pytest.approx(
        replayed["acceptance_by_position"], abs=1e-5
    )
    assert last["accept_length"] > 1.05


def test_the_validation_loss_is_the_mean_over_the_held_out_tokens(space, tmp_path):
    report = space.train("external", tmp_path, validation_share=0.2, max_steps=2)
    model, distances = find_algorithm("external").load(str(tmp_path), torch.empty(0)).model, []
    for sample in speccache.Dataset(space.cache).split(0.2, seed=0)[1]:
        rows = sample["loss_mask"][1:].nonzero()[:, 0]
        q = (model(sample["input_ids"][None]).logits[0, rows, :260] / 0.7).softmax(-1)
        q, p = q.gather(1, sample["topk_ids"][rows].long()), sample["topk_logprobs"][rows].exp()
        distances += (1 - torch.minimum(p, q).sum(1)).tolist()
    assert report["validation"][0]["loss"] == pytest.approx(sum(distances) / len(distances), 1e-4)


def test_an_epoch_has_each_training_sample_and_none_that_is_held_out(space, tmp_path):
    report = space.train("external", tmp_path, validation_share=0.2)
    train, _ = speccache.Dataset(space.cache).split(0.2, seed=0)
    assert sum(entry["positions"] for entry in report["log"]) == train.supervised_counts.sum()


def test_a_validation_with_nothing_to_predict_is_refused(space, tmp_path):
    error = space.train("eagle3", tmp_path, code=2, **SHORT | {"max_length": 2})["error"]
    assert "No validation sample has" in error


def test_the_best_draft_is_kept_across_a_resume(space, tmp_path, monkeypatch):
    # For steps 1 to 5. A tie in the accepted length goes to the lower loss.
    scores = iter([(1.2, 5), (1.5, 4), (1.5, 3), (1.4, 1), (1.5, 3.5)])

    def run(self, signals):
        length, loss = next(scores)
        return ValidationResult(loss=loss, accept_length=length, acceptance_by_position=[])

    out = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(Validator, "run", run)
        for steps in (3, 5, 5):
            best = space.train("eagle3", out, max_steps=steps, validate_every=1, **SHORT)["best"]
            assert (best["path"], best["step"], best["loss"]) == (str(out / "best"), 3, 3)
    space.train("eagle3", tmp_path / "three", max_steps=3, **SHORT)
    assert_same_weights(out / "best", tmp_path / "three")
    assert space.replay(out / "best", space.cache) == space.replay(tmp_path / "three", space.cache)
    error = space.train("eagle3", out, code=2, **SHORT | {"validation_share": 0.2})["error"]
    assert "--validation-share was 0.1 and is 0.2" in error
    (out / "best" / "training.json").write_text("{")
    assert "Move " in space.train("eagle3", out, code=2, **SHORT)["error"]


@pytest.fixture(scope="module")
def unbroken(space, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    settings = SHORT | {"max_steps": 9, "save_every": 5, "validate_every": 3, "tensorboard": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("speccache_draft.training.LOG_STEPS", 2)
        yield out, settings, space.train("dspark", out, **settings)


def test_both_files_have_what_the_run_reports(unbroken):
    out, _, report = unbroken
    entries = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    assert [e for e in entries if e["split"] == "train"] == report["log"]
    assert [e for e in entries if e["split"] == "validation"] == report["validation"]
    assert [entry["step"] for entry in entries] == [2, 3, 4, 6, 6, 8, 9, 9]
    assert [e["learning_rate"] for e in report["log"]] == pytest.approx([4e-3, 8e-3] + [1e-2] * 3)
    expected = {}
    for entry in report["log"]:
        for name in ("loss", "accuracy", "acceptance", "positions", "learning_rate"):
            expected[entry["step"], f"train/{name}"] = entry[name]
    for entry in report["validation"]:
        for name in ("loss", "accept_length"):
            expected[entry["step"], f"validation/{name}"] = entry[name]
        for position in (1, 2, 3):
            share = entry["acceptance_by_position"][position - 1]
            expected[entry["step"], f"validation/acceptance_by_position/{position}"] = share
    assert {(step, tag): value for step, tag, value in read_events(out)} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("stage", "count", "signals", "code", "saved_step"),
    [
        ("Training", 7, [signal.SIGINT], 130, 7),
        # Slurm and torchrun may each send one. Step 6 is yet to be logged and validated.
        ("Training", 6, [signal.SIGTERM] * 2, 143, 6),
        ("Validating", 1, [signal.SIGTERM], 143, 3),
        # A second Ctrl-C is a crash, after which the files are ahead of any checkpoint.
        ("Training", 9, [signal.SIGINT] * 2, 130, 5),
        ("Training", 3, [signal.SIGINT] * 2, 130, 0),
    ],
)
def test_a_stopped_run_resumes_to_the_same_weights_and_metrics(
    space, unbroken, tmp_path, monkeypatch, stage, count, signals, code, saved_step
):
    whole, settings, _ = unbroken
    before = signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch:
        at_progress(patch, stage, count, *signals)
        space.train("dspark", tmp_path, code=code, **settings)
    assert signal.getsignal(signal.SIGTERM) == before
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": ')
    assert space.train("dspark", tmp_path, **settings)["steps_run"] == 9 - saved_step
    assert_same_weights(tmp_path, whole)
    assert_same_weights(tmp_path / "best", whole / "best")
    assert read_metrics(tmp_path) == read_metrics(whole)
    assert read_events(tmp_path) == read_events(whole)


def test_tensorboard_is_required_before_any_work(space, tmp_path, monkeypatch):
    monkeypatch.setattr(
        metadata, "requires", lambda _: ["tensorboard>=999; extra == 'tensorboard'"]
    )
    error = space.train("eagle3", tmp_path / "draft", code=2, tensorboard=True)["error"]
    assert "extra [tensorboard]" in error and not (tmp_path / "draft").exists()


def test_a_folder_with_the_metrics_of_another_program_is_left_alone(space, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs")
    assert "is not empty" in space.train("eagle3", tmp_path, code=2)["error"]


#: The command, except that rank 1 alone gets SIGTERM after the step STOP_AT.
SIGNALLED = """
import os, signal
from speccache.cli import main
from speccache.plugin import Terminal

def progress(self, stage, done, total, unit):
    if (stage, str(done), os.environ["RANK"]) == ("Training", os.environ["STOP_AT"], "1"):
        os.kill(os.getpid(), signal.SIGTERM)

Terminal.progress = progress
main()
"""


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_and_saves_them_all(space, tmp_path):
    common = SHORT | {"max_steps": 6, "validate_every": 3}

    def run_ranks(name, stop_at, code):
        command = flags(space.settings("dspark", out=tmp_path / name, **common))
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        with contextlib.ExitStack() as stack:
            ranks = [
                stack.enter_context(
                    python("-c", SIGNALLED, "train", *command, RANK=n, STOP_AT=stop_at, **job)
                )
                for n in (0, 1)
            ]
            return [finish(rank, code)[1] for rank in ranks]

    run_ranks("whole", "never", 0)
    assert all("step 3 is saved" in stderr for stderr in run_ranks("cut", 3, 143))
    run_ranks("cut", "never", 0)
    for part in ("", "best"):
        assert_same_weights(tmp_path / "cut" / part, tmp_path / "whole" / part)
    metrics = read_metrics(tmp_path / "whole")
    assert read_metrics(tmp_path / "cut") == metrics

    # One process validates the same weights alike: no sample counts twice, or on no rank.
    checkpoint = torch.load(tmp_path / "whole" / "checkpoint.pt")
    torch.save(checkpoint | {"metrics": {}}, tmp_path / "whole" / "checkpoint.pt")
    (alone,) = space.train("dspark", tmp_path / "whole", **common)["validation"]
    for name in ("loss", "acceptance_by_position"):
        assert alone[name] == pytest.approx(metrics[-1][name], abs=1e-6)
