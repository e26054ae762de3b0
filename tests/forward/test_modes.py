"""Every way to hold the target, on real gloo ranks, against one ordinary process."""

import functools
import json
import tempfile
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import speccache
from tests.support.caches import files_of
from tests.support.commands import run
from tests.support.models import (
    ARCHITECTURES,
    conversations,
    load_model,
    make_tokenizer,
    routers_choices,
    save_model,
    save_rows,
)
from tests.support.ranks import capture_on_ranks

ALL_FIELDS = "aux,last,prenorm,topk,routes"
MODES = ["whole", "fsdp", "ep", "stream"]
TILDE = make_tokenizer().convert_tokens_to_ids("~")


def poison_tilde(model):
    """A sample with a tilde overflows, and so is rejected in mid-run."""
    model.get_input_embeddings().weight[TILDE] = 3e38


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(model_type, dtype=torch.bfloat16):
        return save_model(tmp_path_factory.mktemp(model_type), model_type, dtype, shard_size="60KB")

    return save


def layout(mode, world_size):
    if mode == "ep":
        return {"fsdp": world_size, "ep": max(n for n in (1, 2, 4) if world_size % n == 0)}
    return {"whole": {}, "fsdp": {"fsdp": world_size}, "stream": {"stream_layers": True}}[mode]


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=6)
@given(
    rows=st.builds(conversations, st.integers(1, 9), st.integers(0, 99)),
    shard_tokens=st.integers(1, 300),
    ranks=st.permutations([1, 2, 3, 4]),
    kill_at=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    resumed_mode=st.sampled_from(MODES),
)
def test_any_mode_killed_and_resumed_gives_one_processs_files(
    checkpoint, mode, rows, shard_tokens, ranks, kill_at, resumed_mode
):
    with tempfile.TemporaryDirectory() as scratch:
        alone, cache = Path(scratch, "alone"), Path(scratch, "cache")
        data = save_rows(Path(scratch, "rows.jsonl"), rows)
        job = {
            "model": checkpoint("qwen3_moe"),
            "data": data,
            "fields": ALL_FIELDS,
            "shard_tokens": shard_tokens,
            "device": "cpu",
        }
        speccache.capture(out=alone, **job)
        first, second = ranks[1], ranks[0]
        outcomes = capture_on_ranks(
            first, kill=(kill_at[0] % first, kill_at[1]), out=cache, **job, **layout(mode, first)
        )
        assert all(
            o in ("done", "killed") or "Another rank has died" in o or "failed: Another" in o
            for o in outcomes
        ), outcomes
        assert (
            capture_on_ranks(second, out=cache, **job, **layout(resumed_mode, second))
            == ["done"] * second
        )
        assert files_of(cache) == files_of(alone)


@pytest.mark.parametrize(
    ("model_type", "world_size", "sharding"),
    [
        ("qwen3", 2, {"fsdp": 2}),
        ("gpt2", 2, {"fsdp": 2}),
        ("gemma2", 3, {"fsdp": 3}),
        ("llama", 4, {"fsdp": 2}),
        ("qwen3_moe", 4, {"fsdp": 4, "ep": 2}),
        ("granitemoe", 2, {"fsdp": 2, "ep": 2}),
        ("glm_moe_dsa", 2, {"fsdp": 2}),
        ("glm_moe_dsa", 2, {"fsdp": 2, "ep": 2}),
        ("deepseek_v4", 2, {"fsdp": 2}),
        ("deepseek_v4", 2, {"fsdp": 2, "ep": 2}),
        ("inkling_text", 2, {"fsdp": 2, "ep": 2}),
    ],
)
def test_a_sharded_architecture_gives_one_processs_files(
    tmp_path, checkpoint, data, model_type, world_size, sharding
):
    fields = ALL_FIELDS if "ep" in sharding else "aux,last,prenorm,topk"
    job = {
        "model": checkpoint(model_type),
        "data": data,
        "limit": 5,
        "fields": fields,
        "shard_tokens": 1,
        "device": "cpu",
    }
    speccache.capture(out=tmp_path / "alone", **job)
    assert (
        capture_on_ranks(world_size, out=tmp_path / "cache", **job, **sharding)
        == ["done"] * world_size
    )
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "alone")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_streaming_layers_gives_the_ordinary_files(tmp_path, checkpoint, data, model_type, dtype):
    job = {
        "model": checkpoint(model_type, dtype),
        "data": data,
        "limit": 5,
        "fields": "aux,last,prenorm,topk",
        "layers": "-1,1,3",
        "device": "cpu",
    }
    speccache.capture(out=tmp_path / "ordinary", **job)
    speccache.capture(
        out=tmp_path / "streamed", stream_layers=True, engine_options={"block_tokens": 120}, **job
    )
    assert files_of(tmp_path / "streamed") == files_of(tmp_path / "ordinary")


def test_streaming_holds_two_layers_and_reads_each_once_per_block(
    tmp_path, checkpoint, data, monkeypatch
):
    from speccache_forward.layer_weights import LayerWeights

    load, loads, held = LayerWeights.load, [], []

    def counting(weights, number):
        load(weights, number)
        loads.append(number)
        held.append(sum(not next(layer.parameters()).is_meta for layer in weights.layers))

    monkeypatch.setattr(LayerWeights, "load", counting)
    for name, limit in {"one": 1, "twelve": 12}.items():
        loads.clear()
        speccache.capture(
            model=checkpoint("gemma2"),
            data=data,
            out=tmp_path / name,
            limit=limit,
            stream_layers=True,
        )
        # Six trials, then the samples; the first layer is fetched for a block that never comes.
        assert loads == [0, 1, 2, 3] * 7 + [0]
    assert max(held) == 2


def require_sharded_layers():
    """Fail a forward in which more than two layers are whole on this rank."""
    from torch.distributed.tensor import DTensor

    from speccache_forward import introspection

    probe = introspection.probe

    def watched_probe(model, *arguments):
        layers = introspection.find_layers(model)

        def count_whole(*hook_arguments):
            largest = [max(layer.parameters(), key=torch.numel) for layer in layers]
            assert sum(not isinstance(weight, DTensor) for weight in largest) <= 2

        for layer in layers:
            layer.register_forward_pre_hook(count_whole)
        return probe(model, *arguments)

    introspection.probe = watched_probe


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "deepseek_v4"])
def test_no_rank_holds_all_layers(tmp_path, checkpoint, data, model_type):
    job = {
        "model": checkpoint(model_type),
        "data": data,
        "out": tmp_path,
        "limit": 2,
        "device": "cpu",
    }
    assert capture_on_ranks(2, setup=require_sharded_layers, fsdp=2, **job) == ["done"] * 2


def test_ranks_stay_in_step_past_rejects_and_with_nothing_to_do(tmp_path):
    rows = conversations(4)
    rows[1]["messages"][0]["content"] += "~"
    model = save_model(tmp_path / "model", "qwen3_moe", edit=poison_tilde)
    job = {
        "model": model,
        "data": save_rows(tmp_path / "rows.jsonl", rows),
        "max_reject_rate": 0.5,
        "shard_tokens": 150,
        "device": "cpu",
    }
    manifest = speccache.capture(out=tmp_path / "alone", **job)
    assert manifest.totals.rejected == 1 and len(manifest.shards) < 4
    for _ in ("first run", "finished cache"):
        assert capture_on_ranks(4, out=tmp_path / "cache", fsdp=4, ep=4, **job) == ["done"] * 4
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "alone")


@pytest.mark.parametrize("sharding", [{}, {"fsdp": 2, "ep": 2}])
def test_generation_on_ranks_gives_one_processs_files(tmp_path, checkpoint, data, sharding):
    job = {
        "model": checkpoint("qwen3_moe"),
        "data": data,
        "fields": ALL_FIELDS,
        "shard_tokens": 150,
        "device": "cpu",
    }
    job |= {"generate": True, "max_new_tokens": 7, "top_p": 0.9}
    speccache.capture(out=tmp_path / "alone", **job)
    assert capture_on_ranks(2, out=tmp_path / "cache", **job, **sharding) == ["done"] * 2
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "alone")


def test_expert_parallelism_in_float32_agrees_within_the_stated_tolerance(
    tmp_path, checkpoint, data
):
    job = {
        "model": checkpoint("qwen3_moe", torch.float32),
        "data": data,
        "shard_tokens": 1,
        "device": "cpu",
    }
    speccache.capture(out=tmp_path / "alone", **job)
    assert capture_on_ranks(2, out=tmp_path / "cache", fsdp=2, ep=2, **job) == ["done"] * 2
    for ours, theirs in zip(
        speccache.Dataset(tmp_path / "cache"), speccache.Dataset(tmp_path / "alone"), strict=True
    ):
        for name in ("aux_hidden", "last_hidden"):
            assert (
                (ours[name] - theirs[name]).norm(dim=-1) < 1e-5 * theirs[name].norm(dim=-1)
            ).all()


def test_when_a_sharded_rank_dies_the_others_say_so(tmp_path, checkpoint, data):
    job = {
        "model": checkpoint("llama"),
        "data": data,
        "out": tmp_path,
        "shard_tokens": 1,
        "device": "cpu",
    }
    first, second = capture_on_ranks(2, kill=(1, 2), fsdp=2, **job)
    assert (
        second == "killed" and "Another rank has died" in first and "any number of ranks" in first
    )
    assert 0 < speccache.inspect(tmp_path)["progress"]["shards"] < 12


def delay_rank_1():
    time.sleep(15 * torch.distributed.get_rank())


def test_a_rank_15_seconds_late_outlasts_a_5_second_collective_timeout(tmp_path, checkpoint, data):
    job = {"model": checkpoint("llama"), "data": data, "shard_tokens": 150, "device": "cpu"}
    speccache.capture(out=tmp_path / "alone", **job)
    assert (
        capture_on_ranks(2, setup=delay_rank_1, timeout=5, out=tmp_path / "cache", **job)
        == ["done"] * 2
    )
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "alone")


@pytest.mark.parametrize(
    ("model_type", "flags", "words"),
    [
        ("llama", ["--fsdp", 2], "needs 2 ranks or a multiple, and this job has 1"),
        ("llama", ["--fsdp", 2, "--ep", 2, "--dry-run"], "llama has no experts"),
        ("qwen3_moe", ["--fsdp", 3, "--ep", 3, "--dry-run"], "the model's 8 routed experts"),
        ("qwen3_moe", ["--ep", 2], "--ep 2 must divide --fsdp 1"),
        ("llama", ["--fsdp", 2, "--stream-layers"], "Leave out it or --fsdp"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_by_name(
    tmp_path, checkpoint, data, model_type, flags, words
):
    command = [
        "capture",
        "--model",
        checkpoint(model_type),
        "--data",
        data,
        "--out",
        tmp_path / "cache",
    ]
    assert words in run(*command, *flags, code=2).stderr
    assert not (tmp_path / "cache").exists()


def test_one_process_can_dry_run_a_layout_for_many(tmp_path, checkpoint, data):
    command = ["capture", "--model", checkpoint("qwen3_moe"), "--data", data, "--out", tmp_path]
    assert json.loads(run(*command, "--fsdp", 32, "--ep", 8, "--dry-run", "--json").stdout)["go"]


@pytest.mark.slow
def test_the_real_granite_moe_on_two_ranks(tmp_path):
    job = {
        "model": "ibm-granite/granite-3.1-1b-a400m-instruct",
        "data": save_rows(tmp_path / "rows.jsonl", conversations(3)),
    }
    job |= {"fields": ALL_FIELDS, "shard_tokens": 1, "template_date": "2026-01-01", "device": "cpu"}
    speccache.capture(out=tmp_path / "alone", **job)
    assert capture_on_ranks(2, out=tmp_path / "cache", fsdp=2, ep=2, **job) == ["done"] * 2
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "alone")
    sample, target = speccache.Dataset(tmp_path / "cache")[0], load_model(job["model"])
    assert sample["routed_experts"].shape[1:] == (24, 8)
    assert torch.equal(
        sample["routed_experts"].long(), routers_choices(target, sample["input_ids"])
    )
    with torch.no_grad():
        logits = target(sample["input_ids"][None]).logits[0]
    assert torch.equal(speccache.Dataset(tmp_path / "cache").logits(sample["last_hidden"]), logits)
