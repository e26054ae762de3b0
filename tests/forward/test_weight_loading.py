"""Sharded and streamed loads of weights that transformers converts, and the check on them."""

import functools
import shutil
import socket
from pathlib import Path

import pytest
import safetensors.torch
import torch

import speccache
from speccache_forward import internals, sharded_loading, sharding, weight_check
from speccache_forward.layer_weights import LayerWeights
from tests.families.tiny import save_tiny
from tests.forward.test_checkpoints import edit_config, edit_weights, quantise
from tests.support.caches import files_of
from tests.support.commands import finish, python
from tests.support.models import load_model, routers_choices, save_model, save_rows
from tests.support.ranks import capture_on_ranks

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture
def job(tmp_path):
    rows = [{"input_ids": [*range(n, n + 20)], "loss_mask": [1] * 20} for n in (5, 50, 100)]
    return {"data": save_rows(tmp_path / "rows.jsonl", rows), "shard_tokens": 1, "device": "cpu"}


def capture_in(mode, **job):
    if "fsdp" in mode:
        ranks = mode.get("ranks", mode["fsdp"])
        layout = {name: size for name, size in mode.items() if name != "ranks"}
        assert capture_on_ranks(ranks, **layout, **job) == ["done"] * ranks
    else:
        speccache.capture(**mode, **job)
    return speccache.inspect(job["out"])


@pytest.mark.parametrize(
    "mode", [{"fsdp": 3}, {"fsdp": 4, "ep": 2}, {"fsdp": 2, "ranks": 4}], ids=str
)
def test_concatenated_weights_are_sharded_rightly(tmp_path, job, mode):
    job["model"] = save_tiny(tmp_path / "model", "kimi_linear")
    speccache.capture(out=tmp_path / "alone", **job)
    capture_in(mode, out=tmp_path / "cache", **job)
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "alone")


def test_there_may_be_more_ranks_than_experts(tmp_path, job):
    job["model"] = save_model(tmp_path / "model", "qwen3_moe", num_experts=2)
    speccache.capture(out=tmp_path / "alone", **job)
    capture_in({"fsdp": 3}, out=tmp_path / "cache", **job)
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "alone")


def let_transformers_shard():
    sharding.load_shards = lambda loader, tensors: loader.load(tensors)


def swap_two_experts_on_rank_1():
    as_shard = sharded_loading._as_shard

    def swapping(local, like):
        is_planted = local.ndim == 3 and len(local) == 4 and torch.distributed.get_rank() == 1
        return as_shard(local[[1, 0, 2, 3]] if is_planted else local, like)

    sharded_loading._as_shard = swapping


@pytest.mark.parametrize(
    ("fault", "layout", "weight"),
    [
        (let_transformers_shard, {}, "conv1d.weight"),
        (swap_two_experts_on_rank_1, {}, "experts.gate_up_proj"),
        (swap_two_experts_on_rank_1, {"ep": 2}, "experts.gate_up_proj"),
    ],
)
def test_a_wrong_shard_is_refused_before_any_sample(tmp_path, job, fault, layout, weight):
    job |= {"model": save_tiny(tmp_path / "model", "kimi_linear"), "out": tmp_path / "cache"}
    for outcome in capture_on_ranks(2, setup=fault, fsdp=2, **layout, **job):
        assert f"{weight} differs from an ordinary load" in outcome
    assert not list(tmp_path.glob("cache/shards/*"))


def skip_the_buffers():
    internals.initialise_as = lambda model, kind: None


def test_a_buffer_that_the_load_left_uninitialised_is_refused(tmp_path, job):
    job |= {"model": save_tiny(tmp_path / "model", "falcon_h1"), "out": tmp_path / "cache"}
    for outcome in capture_on_ranks(2, setup=skip_the_buffers, fsdp=2, **job):
        assert "mup_vector differs from an ordinary load" in outcome


def test_a_wrong_streamed_layer_is_refused_before_any_sample(tmp_path, job, model, monkeypatch):
    load, hold_back = internals.WeightLoader.load, LayerWeights._hold_back
    streamed = []

    def swapping(loader, tensors):
        name = "model.layers.3.mlp.up_proj.weight"
        if loader in streamed and name in tensors:
            tensors = {**tensors, name: tensors[name][...].roll(24, 0)}
        return load(loader, tensors)

    monkeypatch.setattr(internals.WeightLoader, "load", swapping)
    monkeypatch.setattr(
        LayerWeights, "_hold_back", lambda w, *a: streamed.append(a[0]) or hold_back(w, *a)
    )
    with pytest.raises(speccache.CaptureError, match=r"3\.mlp\.up_proj\.weight differs"):
        speccache.capture(model=model, out=tmp_path / "cache", stream_layers=True, **job)
    assert not list(tmp_path.glob("cache/shards/*"))


def test_the_check_reads_one_layer_of_each_kind_at_any_depth(tmp_path):
    model = load_model(save_model(tmp_path, "qwen3_moe", num_hidden_layers=12))
    kept = ("model.layers.1.", "model.layers.11.", "model.embed_tokens", "model.norm", "lm_head")
    expected = {name for name in model.state_dict() if name.startswith(kept)}
    assert weight_check.weights_to_check(model).keys() == expected


def count_values_read(folder):
    load_shards = sharding.load_shards

    class Counted:
        def __init__(self, tensor):
            self.tensor, self.get_shape = tensor, tensor.get_shape

        def __getitem__(self, index):
            with Path(folder, str(torch.distributed.get_rank())).open("a") as log:
                log.write(f"{self.tensor[index].numel()}\n")
            return self.tensor[index]

    sharding.load_shards = lambda loader, tensors: load_shards(
        loader, {key: Counted(tensor) for key, tensor in tensors.items()}
    )


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe"])
def test_a_rank_reads_only_its_own_rows_and_experts(tmp_path, job, family):
    model = save_tiny(tmp_path / "model", family)
    setup = functools.partial(count_values_read, tmp_path)
    capture_in({"fsdp": 2}, setup=setup, model=model, out=tmp_path / "cache", **job)
    values = 0
    for file in model.glob("*.safetensors"):
        values += sum(tensor.numel() for tensor in safetensors.torch.load_file(file).values())
    for rank in "01":
        assert sum(map(int, (tmp_path / rank).read_text().split())) == values / 2


@pytest.mark.parametrize("mode", [{"fsdp": 3}, {"fsdp": 2, "ep": 2}], ids=str)
def test_fp8_is_widened_before_it_is_sharded(tmp_path, job, mode):
    model = save_model(tmp_path / "model", "qwen3_moe")
    widened = quantise(model, 20)
    expected = speccache.capture(model=widened, out=tmp_path / "expected", **job).digest
    assert capture_in(mode, model=model, out=tmp_path / "cache", **job)["digest"] == expected


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """An MXFP4 checkpoint, and a bf16 one of the same values."""
    packed = save_tiny(tmp_path_factory.mktemp("oss") / "mxfp4", "gpt_oss", shard_size="1GB")
    widened = shutil.copytree(packed, packed.with_name("bf16"))
    parts = {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors.pop(name).shape
            codes = torch.randint(16, (experts, rows, columns // 32, 32), dtype=torch.uint8)
            scales = torch.randint(120, 124, codes.shape[:-1], dtype=torch.uint8)
            tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            tensors[f"{name}_scales"] = scales
            values = FP4_VALUES[codes.long() % 8] * torch.where(codes < 8, 1, -1)
            values = values * 2.0 ** (scales[..., None].float() - 127)
            parts[name] = values.flatten(2).transpose(1, 2).bfloat16().contiguous()

    edit_weights(packed, pack)
    edit_weights(widened, lambda tensors: tensors.update(parts))
    edit_config(packed, quantization_config={"quant_method": "mxfp4"})
    return packed, widened


@pytest.mark.parametrize(
    "mode", [{}, {"stream_layers": True}, {"fsdp": 3}, {"fsdp": 2, "ep": 2}], ids=str
)
def test_mxfp4_gives_the_states_and_routes_of_its_values_in_bf16(tmp_path, job, gpt_oss, mode):
    packed, widened = gpt_oss
    job["fields"] = "aux,last,routes"
    expected = speccache.capture(model=widened, out=tmp_path / "expected", **job).digest
    report = capture_in(mode, model=packed, out=tmp_path / "cache", **job)
    assert (report["digest"], report["identity"]["mxfp4"]) == (expected, "widened")
    sample = speccache.Dataset(tmp_path / "cache")[0]
    chosen = routers_choices(load_model(widened), sample["input_ids"])
    assert torch.equal(sample["routed_experts"].long(), chosen)


def test_sharding_under_srun_needs_no_torchrun(tmp_path, job, model):
    speccache.capture(model=model, out=tmp_path / "alone", **job)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        step = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    step |= {"SLURM_STEP_NUM_TASKS": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in job.items()]
    command = ["-m", "speccache", "capture", *flags, "--model", model, "--fsdp", 2]
    command += ["--out", tmp_path / "cache"]
    with (
        python(*command, **step, SLURM_PROCID=0, SLURM_LOCALID=0) as first,
        python(*command, **step, SLURM_PROCID=1, SLURM_LOCALID=1) as second,
    ):
        finish(first)
        finish(second)
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "alone")
