"""Checkpoints that transformers would load wrongly with no more than a log line, or not at all."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import speccache
from speccache_forward import StoredTarget, load_target, read_head
from tests.support.caches import files_of
from tests.support.commands import run, run_json
from tests.support.models import load_model, save_model

REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({witness!r}).touch()
class NovelConfig(LlamaConfig):
    model_type = "novel"
class NovelForCausalLM(LlamaForCausalLM):
    config_class = NovelConfig
"""


@pytest.fixture
def folder(tmp_path, model):
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture
def flags(tmp_path, folder, data):
    return [
        "capture",
        "--model",
        folder,
        "--data",
        data,
        "--out",
        tmp_path / "cache",
        "--device",
        "cpu",
    ]


def settings_of(folder):
    return speccache.CaptureSettings(model=folder, data="unused", out="unused", device="cpu")


def edit_config(folder, **members):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | members))


def edit_weights(folder, edit):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def to_fp8(scale_name, block=16):
    """Powers of two as scales, one for each block. A weight's last blocks may be cut short."""

    def edit(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            rows, columns = (-(-size // block) for size in tensors[name].shape)
            scales = 2.0 ** -(5 + torch.arange(rows * columns).view(rows, columns) % 3)
            narrow = tensors[name] / spread(scales, block, tensors[name])
            tensors |= {name: narrow.to(torch.float8_e4m3fn), name + scale_name: scales}

    return edit


def spread(scales, block, weight):
    rows, columns = (torch.arange(size) // block for size in weight.shape)
    return scales[rows[:, None], columns]


def quantise(folder, block):
    """Make the checkpoint an FP8 one, and return a bf16 one of the same values."""

    def widen(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            scales = spread(tensors.pop(name + "_scale_inv"), block, tensors[name])
            tensors[name] = (tensors[name].float() * scales).bfloat16()

    edit_weights(folder, to_fp8("_scale_inv", block))
    widened = shutil.copytree(folder, folder.with_name("widened"))
    edit_weights(widened, widen)
    stated = {"quant_method": "fp8", "weight_block_size": [block, block]}
    edit_config(folder, quantization_config=stated)
    return widened


# The weights' sides are 16, 32 and 48. Blocks of 20 make grids that divide them all the same.
@pytest.mark.parametrize("block", [16, 20, 7])
@pytest.mark.parametrize("mode", [[], ["--stream-layers"]])
def test_block_scaled_fp8_is_widened_on_a_cpu(tmp_path, folder, flags, mode, block):
    widened = quantise(folder, block)
    expected = run_json(*flags, "--model", widened, "--out", tmp_path / "expected")["digest"]
    report = run_json(*flags, *mode)
    assert (report["digest"], report["identity"]["fp8"]) == (expected, "widened")


def test_no_kernel_from_the_hub_stands_in_for_the_models_own_code(folder):
    assert not load_target(settings_of(folder))[0].use_kernels


def test_a_kernel_that_cannot_be_had_is_named(flags, monkeypatch):
    def lacking(*arguments):
        raise ImportError("no finegrained-fp8")

    monkeypatch.setattr("speccache_forward.introspection.probe", lacking)
    assert "(no finegrained-fp8). Its FP8 kernels" in run(*flags, code=2).stderr


def test_a_family_that_cannot_run_in_float16_is_named(tmp_path, flags):
    model = save_model(tmp_path / "mixed", "deepseek_v4")
    assert "--dtype bfloat16" in run(*flags, "--model", model, "--dtype", "fp16", code=2).stderr


def test_streaming_refuses_other_quantisations(folder, flags):
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4})
    assert "cannot load gptq" in run(*flags, "--stream-layers", "--dry-run", code=2).stderr


@pytest.mark.parametrize(
    ("mode", "remedy"),
    [
        ([], "--stream-layers"),
        (["--stream-layers"], "block_tokens"),
        (["--generate"], "decode_tokens"),
    ],
)
def test_a_lack_of_memory_names_the_setting_that_helps(flags, monkeypatch, mode, remedy):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("speccache_forward.recording.Recorder.record", exhausted)
    assert remedy in run(*flags, *mode, code=2).stderr.partition("ran out of memory")[2]


@pytest.mark.parametrize("stated", [{}, {"quantization_config": {"quant_method": "modelopt"}}])
def test_an_unknown_quantisation_is_a_no_go(folder, flags, stated):
    edit_weights(folder, to_fp8("_scale"))
    edit_config(folder, **stated)
    assert "F8_E4M3" in run(*flags, "--dry-run", code=1).stderr


@pytest.mark.parametrize("mode", [[], ["--stream-layers"]])
def test_a_tensor_that_would_be_ignored_stops_the_run(folder, flags, mode):
    edit_weights(
        folder, lambda tensors: tensors.update({"model.layers.4.mtp.weight": torch.ones(2)})
    )
    edit_weights(
        folder, lambda tensors: tensors.update({"model.layers.1.mlp.up_proj.bias": torch.ones(48)})
    )
    assert "would ignore 1 tensors" in run(*flags, *mode, code=2).stderr
    assert run_json(*flags, *mode, "--engine-option", "allow_unused_weights=true")["complete"]


def test_streaming_names_a_missing_weight(folder, flags):
    edit_weights(folder, lambda tensors: tensors.pop("model.layers.2.mlp.up_proj.weight"))
    assert "mlp.up_proj.weight of layer 2" in run(*flags, "--stream-layers", code=2).stderr


@pytest.mark.parametrize("mode", [[], ["--stream-layers"]])
def test_weights_overwritten_in_mid_run_reach_no_shard(
    tmp_path, folder, flags, model, monkeypatch, mode
):
    other, write = save_model(tmp_path / "other", seed=1), speccache.Writer.write

    def overwrite(source):
        with (folder / "model.safetensors").open("r+b") as file:
            file.write((source / "model.safetensors").read_bytes())

    def write_and_overwrite(writer, prompt, values):
        if prompt.id == "row5":
            overwrite(other)
        write(writer, prompt, values)

    flags = [*flags, "--shard-tokens", 150, "--engine-option", "pack=false", *mode]
    with monkeypatch.context() as patch:
        patch.setattr(speccache.Writer, "write", write_and_overwrite)
        assert "changed during the capture" in run(*flags, code=2).stderr
    overwrite(model)
    run(*flags)
    run(*flags, "--out", tmp_path / "unbroken")
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "unbroken")


def test_a_model_that_sees_later_tokens_is_refused(tmp_path, folder, flags):
    edit_config(folder, is_causal=False)
    assert "depends on later tokens" in run(*flags, code=2).stderr
    assert not list(tmp_path.glob("cache/shards/*"))


def test_packing_that_lets_samples_meet_is_refused(flags, monkeypatch):
    def attend_to_all(attend, module, query, key, value, mask, **options):
        return attend(module, query, key, value, None, **options)

    monkeypatch.setattr("speccache_forward.packing._attend_per_sample", attend_to_all)
    assert "pack=false" in run(*flags, code=2).stderr


def test_an_attention_kernel_that_is_not_there_is_a_no_go(flags):
    assert (
        "sdap"
        in run(*flags, "--dry-run", "--engine-option", "attn_implementation=sdap", code=2).stderr
    )


def test_an_unregistered_type_has_a_dry_run_and_its_code_needs_trust(
    tmp_path, folder, flags, monkeypatch
):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    known = run_json(*flags, "--out", tmp_path / "known")
    witness = tmp_path / "the code ran"
    (folder / "novel.py").write_text(REMOTE_CODE.format(witness=str(witness)))
    code = {"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": "novel.NovelForCausalLM"}
    edit_config(folder, model_type="novel", auto_map=code)

    dry = run(*flags, "--dry-run", "--json")
    assert json.loads(dry.stdout)["tokens"] == known["tokens"] and "cannot run it" in dry.stderr
    assert "has 4 layers" in run(*flags, "--dry-run", "--layers", 4, code=2).stderr
    assert "--trust-remote-code" in run(*flags, code=2).stderr
    assert not witness.exists()

    trusted = run_json(*flags, "--trust-remote-code")
    assert witness.exists() and trusted["digest"] == known["digest"]
    assert list(trusted["identity"]["remote_code"]) == ["novel.py"]


@pytest.mark.parametrize("registered", [True, False])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "cohere", "inkling_text"])
def test_a_head_is_read_without_holding_the_model(tmp_path, model_type, registered):
    folder = save_model(tmp_path, model_type, torch.float32, shard_size="100KB")
    target = load_model(folder)
    with torch.no_grad():
        output = target(torch.arange(5, 12)[None], output_hidden_states=True)
    if not registered:
        edit_config(folder, model_type="novel")
    head = read_head(StoredTarget(settings_of(folder)))
    torch.testing.assert_close(head.logits(output.hidden_states[-1]), output.logits)
    assert torch.equal(head.embedding, target.get_input_embeddings().weight)
    assert torch.equal(head.norm_weight, target.model.norm.weight)
    assert (head.info.norm is not None) == registered


def test_a_scale_of_unknown_meaning_is_never_guessed(folder):
    edit_config(folder, model_type="novel", logits_scaling=6.0)
    with pytest.raises(speccache.UsageError, match="what logits_scaling does"):
        read_head(StoredTarget(settings_of(folder)))
