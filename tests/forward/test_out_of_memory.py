"""Samples that are too long for the device's memory."""

import json
import re
import resource

import psutil
import pytest
import torch

import speccache
from speccache_forward import introspection, out_of_memory
from speccache_forward.runner import Runner
from tests.support.caches import files_of
from tests.support.models import save_model, save_rows
from tests.support.ranks import capture_on_ranks

MODES = [{}, {"stream_layers": True}]


def job_for(folder, model, lengths):
    rows = [
        {"id": f"row{n}", "input_ids": [5 + n] * length, "loss_mask": [1] * length}
        for n, length in enumerate(lengths)
    ]
    data = save_rows(folder / "rows.jsonl", rows)
    return {"model": model, "data": data, "device": "cpu", "max_reject_rate": 1}


def exhaust(monkeypatch, too_much):
    """Raise in the middle of each forward whose ids `too_much` names, as a GPU's allocator does."""
    call = Runner._call

    def failing(runner, **inputs):
        def fail(module, args, output):
            if too_much(ids := inputs["input_ids"]) and output.shape[:2] == ids.shape:
                raise torch.OutOfMemoryError

        with introspection.find_layers(runner.model)[2].register_forward_hook(fail):
            return call(runner, **inputs)

    monkeypatch.setattr(Runner, "_call", failing)


def rejects_of(cache):
    rejects = map(json.loads, (cache / "rejects.jsonl").read_text().splitlines())
    return [(reject["id"], reject["reason"]) for reject in rejects]


def assert_samples_equal(cache, other):
    expected = speccache.Dataset(other)
    by_id = dict(zip(expected.ids, expected, strict=True))
    dataset = speccache.Dataset(cache)
    for name, sample in zip(dataset.ids, dataset, strict=True):
        assert all(torch.equal(sample[field], by_id[name][field]) for field in sample)


@pytest.mark.parametrize("mode", MODES)
def test_the_longest_sample_is_tried_before_the_first_shard(tmp_path, model, monkeypatch, mode):
    job = job_for(tmp_path, model, [20, 30, 400, 25]) | {"shard_tokens": 1} | mode
    speccache.capture(out=tmp_path / "roomy", **job)
    exhaust(monkeypatch, lambda ids: ids.numel() > 100)
    with pytest.raises(speccache.CaptureError, match=r"'row2', which has 400 tokens") as refusal:
        speccache.capture(out=tmp_path / "cache", **job)
    assert not list(tmp_path.glob("cache/shards/*"))
    limit = int(re.search(r"reject_longer_than=(\d+)", str(refusal.value))[1])
    assert 85 <= limit <= 100 and f"--max-length {limit}" in str(refusal.value)

    speccache.capture(out=tmp_path / "cut", max_length=limit, **job)
    speccache.capture(out=tmp_path / "cache", engine_options={"reject_longer_than": limit}, **job)
    assert rejects_of(tmp_path / "cache") == [("row2", "past reject_longer_than")]
    assert_samples_equal(tmp_path / "cache", tmp_path / "roomy")


@pytest.mark.parametrize("mode", MODES)
def test_a_sample_that_still_does_not_fit_is_rejected_alone(tmp_path, model, monkeypatch, mode):
    job = job_for(tmp_path, model, [20, 30, 21, 25, 40, 9]) | mode
    speccache.capture(out=tmp_path / "roomy", **job)
    exhaust(monkeypatch, lambda ids: (ids == 5 + 3).any())
    speccache.capture(out=tmp_path / "cache", **job)
    assert rejects_of(tmp_path / "cache") == [("row3", "out of memory")]
    assert_samples_equal(tmp_path / "cache", tmp_path / "roomy")


def test_a_passing_lack_of_memory_costs_no_sample(tmp_path, model, monkeypatch):
    job = job_for(tmp_path, model, [20, 30, 21]) | {"shard_tokens": 1}
    speccache.capture(out=tmp_path / "roomy", **job)
    once = iter([True])
    exhaust(monkeypatch, lambda ids: (ids == 5).all() and next(once, False))
    speccache.capture(out=tmp_path / "cache", **job)
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "roomy")


def test_a_lasting_lack_of_memory_stops_the_run_and_it_resumes(tmp_path, model, monkeypatch):
    job = job_for(tmp_path, model, [200, *[10] * (out_of_memory.MAX_REJECTS + 1)])
    job["shard_tokens"] = 200
    speccache.capture(out=tmp_path / "roomy", **job)
    with monkeypatch.context() as patch:
        exhaust(patch, lambda ids: 5 < ids[0, 0] < 16)
        with pytest.raises(speccache.CaptureError, match="ran out of memory"):
            speccache.capture(out=tmp_path / "cache", **job)
    assert len(list(tmp_path.glob("cache/shards/*"))) == 1
    speccache.capture(out=tmp_path / "cache", **job)
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "roomy")


def limit_memory():
    most = psutil.Process().memory_info().vms + (3 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


def test_sharded_ranks_go_on_after_a_real_lack_of_memory(tmp_path):
    # Eager attention's mask alone takes 7 GB at this length.
    model = save_model(tmp_path / "model", max_position_embeddings=60_000)
    job = job_for(tmp_path, model, [20, 30, 60_000, 25]) | {"shard_tokens": 1}
    job |= {"out": tmp_path / "cache", "fsdp": 2, "setup": limit_memory}
    options = {"attn_implementation": "eager"}
    outcomes = capture_on_ranks(2, engine_options=options, **job)
    assert any("'row2'" in outcome and "reject_longer_than" in outcome for outcome in outcomes)
    options["reject_longer_than"] = 1000
    assert capture_on_ranks(2, engine_options=options, **job) == ["done"] * 2
    assert speccache.Dataset(tmp_path / "cache").ids == ("row0", "row1", "row3")
