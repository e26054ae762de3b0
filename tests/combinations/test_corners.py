"""Chains that the drawn cases do not reach: unlike parts, and following a message's remedy."""

import json
import shutil

import pytest

import speccache
from tests.repairing.toy import damage_state
from tests.support.caches import files_of
from tests.support.commands import run, torchrun
from tests.support.models import conversations, save_model, save_rows


@pytest.fixture
def parts(tmp_path, monkeypatch):
    """The caches a and b: of one model under two names, and only a with top-k."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(save_model("one"), "two")
    for seed, (out, model, fields) in enumerate(
        [("a", "one", "aux,last,topk"), ("b", "two", None)]
    ):
        data = save_rows(tmp_path / f"{out}.jsonl", conversations(3, seed))
        speccache.capture(model=model, data=data, out=out, layers="0", fields=fields or "aux,last")


def test_caches_cut_to_what_they_share_merge_and_keep_one_name_of_their_model(parts):
    assert "speccache convert" in run("merge", "a", "b", "--out", "both", code=1).stderr
    run("convert", "a", "cut", "--fields", "aux,last")
    run("merge", "cut", "b", "--out", "both")
    assert "one; two" in run("convert", "both", "theirs", "--to", "deepspec", code=1).stderr
    run("convert", "both", "copy")
    assert speccache.inspect("copy")["origin"]["model"] == "one"


def test_a_salvage_of_a_conversion_is_reopened_for_the_salvage(parts, tmp_path):
    run("convert", "a", "copy", "--codec", "compact")
    run("repair", "copy", "--salvage", "saved")
    original = files_of(tmp_path / "saved")
    damage_state(tmp_path / "saved", 0)
    assert "`speccache repair copy --salvage`" in run("repair", "saved", code=1).stderr
    run("repair", "saved", "--reopen")
    run("repair", "copy", "--salvage", "saved")
    assert files_of(tmp_path / "saved") == original


@pytest.mark.slow
def test_torchrun_writes_the_bytes_of_one_process(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe")
    data = [save_rows(tmp_path / f"{seed}.jsonl", conversations(5, seed)) for seed in (0, 1)]

    def commands(out, *sharding):
        capture = ["capture", "--model", model, "--fields", "aux,last,prenorm,topk,routes"]
        capture += ["--layers", "0,2", "--shard-tokens", 100, "--device", "cpu"]
        return [
            [*capture, "--data", data[0], "--out", out / "a", "--codec", "compact", *sharding],
            [*capture, "--data", data[1], "--out", out / "b", "--codec", "lossless"],
            ["merge", out / "a", out / "b", "--out", out / "both", "--allow", "codec"],
            ["convert", out / "both", out / "copy", "--codec", "int8", "--shard-tokens", 100],
            ["repair", out / "copy", "--salvage", out / "saved"],
        ]

    # Both write to one path, since a converted cache names its source.
    out, alone = tmp_path / "out", tmp_path / "alone"
    for arguments in commands(out):
        run(*arguments)
    out.rename(alone)
    script = ("-m", "tests.combinations.under_torchrun")
    torchrun(2, *script, json.dumps(commands(out, "--fsdp", 2), default=str))
    for name in ("a", "b", "both", "copy", "saved"):
        assert files_of(out / name) == files_of(alone / name) != {}
