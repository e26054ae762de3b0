"""Captures that release a39ee87 began, or whose shards are lost, keep their forwards."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import speccache
from speccache_forward.runner import Runner
from tests.support.caches import REPOSITORY, files_of
from tests.support.models import save_model, save_rows

RELEASE = "a39ee87"
# The release's capture, which prints the ids of each forward.
PROGRAM = """
import json, sys, speccache
from speccache_forward.runner import Runner
final_state = Runner.final_state
def printing(runner, **inputs):
    print(json.dumps(inputs["input_ids"][0].tolist()))
    return final_state(runner, **inputs)
Runner.final_state = printing
speccache.capture(**json.loads(sys.argv[1]))
"""


@pytest.fixture
def forwards(monkeypatch):
    final_state, seen = Runner.final_state, []

    def noting(runner, **inputs):
        seen.append(inputs["input_ids"][0].tolist())
        return final_state(runner, **inputs)

    monkeypatch.setattr(Runner, "final_state", noting)
    return seen


def make_job(folder, model_type):
    random = np.random.default_rng(0)
    samples = [
        [7, 8, 9, 10 + n, *random.integers(4, 250, length).tolist()]
        for n, length in enumerate([400, 450, 350, 60, 30, 200] * 2)
    ]
    rows = [{"input_ids": ids, "loss_mask": [1] * len(ids)} for ids in samples]
    return {
        "model": str(save_model(folder / "model", model_type)),
        "data": str(save_rows(folder / "rows.jsonl", rows)),
        "device": "cpu",
        "fields": "aux,last,topk",
        "shard_tokens": 1600,
    }


def make_unfinished(cache, copy):
    shutil.copytree(cache, copy)
    for name in ("manifest.json", "index.arrow", "rejects.jsonl"):
        (copy / name).unlink()
    max(copy.glob("shards/*")).unlink()
    return copy


@pytest.mark.parametrize(
    ("model_type", "rows"),
    [("llama", [404 + 454 - 3, 354 + 64 + 34 + 204 - 9]), ("gemma2", [404, 454, 354, 64, 34, 204])],
)
def test_a_plan_without_a_version_resumes_with_the_first(tmp_path, forwards, model_type, rows):
    job = make_job(tmp_path, model_type)
    old = speccache.capture(out=tmp_path / "old", engine_options={"packing": 1}, **job)
    assert "packing" not in old.plans[0].identity
    forwards.clear()
    speccache.capture(out=make_unfinished(tmp_path / "old", tmp_path / "resumed"), **job)
    assert [len(ids) for ids in forwards[-len(rows) :]] == rows
    assert files_of(tmp_path / "resumed") == files_of(tmp_path / "old")

    new = speccache.capture(out=tmp_path / "new", limit=6, **job)
    assert [len(ids) for ids in forwards[-2:]] == [404 + 64 + 34 + 204 - 9, 454 + 354 - 3]
    assert new.plans[0].identity["packing"] == 2
    speccache.merge([tmp_path / "old", tmp_path / "new"], tmp_path / "both", allow="duplicates")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "glm_moe_dsa"])
def test_the_releases_own_capture_is_resumed_and_repaired(tmp_path, forwards, model_type):
    source = tmp_path / "release"
    source.mkdir()
    git = ["git", "-C", REPOSITORY, "archive", RELEASE, "speccache", "producers"]
    archive = subprocess.run(git, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-xC", source], input=archive.stdout, check=True)
    job, old = make_job(tmp_path, model_type), tmp_path / "old"
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, json.dumps(job | {"out": str(old)})],
        cwd=source,
        env=os.environ | {"PYTHONPATH": f"{source}:{source / 'producers'}"},
    )
    last_shard = list(map(json.loads, printed.splitlines()))[-2 if model_type == "llama" else -6 :]
    files = files_of(old)

    speccache.capture(out=make_unfinished(old, tmp_path / "resumed"), **job)
    assert forwards[-len(last_shard) :] == last_shard
    assert files_of(tmp_path / "resumed") == files

    forwards.clear()
    max(old.glob("shards/*")).unlink()
    (old / "plan.json").unlink()
    speccache.repair(old)
    assert forwards[-len(last_shard) :] == last_shard
    assert files_of(old) == files
