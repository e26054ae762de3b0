"""A capture and a trainer as real processes, through a window of a quarter of the data."""

import json

import speccache
from tests.draft.helpers import assert_same_weights, flags
from tests.support.commands import finish, python, run_json

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = {"algorithm": "eagle3", "unroll": 2, "draft_vocab_size": 200, "batch_size": 1}
TRAINING |= {"epochs": 2, "device": "cpu", "intermediate_size": 64}


def assert_a_window_trains_the_same_draft(folder, out, *more_flags, **settings):
    """Every sample is a shard of its own. `more_flags` and `settings` are the capture's."""
    capture = ["capture", *flags(settings), *more_flags, "--shard-tokens", 1]
    whole = run_json(*capture, "--out", folder / "whole")
    window = whole["shard_bytes"] // 4
    train = ["train", *flags(TRAINING)]
    following = [*train, "--cache", out, "--follow", "--out", folder / "followed", "--json"]
    with (
        python("-m", "speccache", *following) as trainer,
        python("-m", "speccache", *capture, "--out", out, "--window", window, "--epochs", 2) as job,
    ):
        assert "the capture has ended" in finish(job)[0]
        assert json.loads(finish(trainer)[0])["step"] == 2 * whole["samples"]
    found = speccache.inspect(out)["window"]
    assert 0 < found["bytes_on_disk"] <= window
    assert found["recaptures_that_differ"] == 0
    assert [trainer["state"] for trainer in found["trainers"]] == ["done"]
    assert speccache.validate(out).valid
    order = ["--shuffle-shards", found["shuffle_shards"]]
    run_json(*train, "--cache", folder / "whole", *order, "--out", folder / "finished")
    assert_same_weights(folder / "followed", folder / "finished")
