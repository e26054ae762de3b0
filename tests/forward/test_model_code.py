"""Which code and kernels run a checkpoint, and how the identity records that."""

import json
import re
import shutil
import sys
import types

import pytest
import torch
import transformers

import speccache
from speccache_forward import choose_device, internals, kernels, recipe
from speccache_forward.runner import Runner
from speccache_forward.target import StoredTarget
from tests.families.tiny import save_tiny, tiny_config
from tests.forward.test_checkpoints import edit_config
from tests.support.caches import REPOSITORY, files_of
from tests.support.models import make_tokenizer

OWN_CODE = """
import transformers
class Config(transformers.DeepseekV3Config):
    model_type = {model_type!r}
class DeepseekV3ForCausalLM(transformers.DeepseekV3ForCausalLM):
    config_class = Config
    def __init__(self, config):
        raise ImportError("written for an older transformers")
"""


@pytest.fixture
def job(data):
    return {"data": data, "device": "cpu", "shard_tokens": 150}


def save_with_tokenizer(folder, family):
    make_tokenizer().save_pretrained(save_tiny(folder, family))
    return folder


def add_code(folder, model_type, code):
    (folder / "own.py").write_text(code)
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.DeepseekV3ForCausalLM"}
    edit_config(folder, model_type=model_type, auto_map=auto_map)


@pytest.fixture(autouse=True)
def private_modules(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))


def capture_one_shard(monkeypatch, **job):
    write = speccache.Writer.write

    def write_or_stop(writer, prompt, values):
        if prompt.id == "row6":
            raise KeyboardInterrupt
        write(writer, prompt, values)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(speccache.Writer, "write", write_or_stop)
        speccache.capture(**job)


@pytest.mark.parametrize(
    ("model_type", "more"),
    [
        ("kimi_k2", {}),
        ("unheard_of", {}),
        ("kimi_k2", {"trust_remote_code": True, "stream_layers": True}),
        ("deepseek_v3", {"trust_remote_code": True}),
    ],
)
def test_transformers_own_class_is_preferred(tmp_path, job, model_type, more):
    plain = save_with_tokenizer(tmp_path / "plain", "deepseek_v3")
    model = shutil.copytree(plain, tmp_path / "model")
    add_code(model, model_type, OWN_CODE.format(model_type=model_type))
    expected = speccache.capture(model=plain, out=tmp_path / "expected", **job)
    manifest = speccache.capture(model=model, out=tmp_path / "cache", **job, **more)
    assert (manifest.digest, manifest.target.model_type) == (expected.digest, model_type)
    assert "remote_code" not in manifest.plans[0].identity


@pytest.mark.parametrize(
    "name", ["DeepseekV3ForCausalLM", "Glm4MoeForCausalLM", "Gemma3ForConditionalGeneration"]
)
def test_an_unknown_type_gets_the_defaults_of_the_class_that_it_names(tmp_path, name):
    """Other families run on these classes too, with defaults of their own."""
    model = save_tiny(tmp_path / "model", "llama")
    raw = {"model_type": "unheard_of", "auto_map": {"AutoModelForCausalLM": f"own.{name}"}}
    (model / "config.json").write_text(json.dumps(raw))
    settings = speccache.CaptureSettings(model=str(model), data="d", out="o", device="cpu")
    assert type(StoredTarget(settings).config) is getattr(transformers, name).config_class


def test_a_capture_begun_with_the_checkpoints_code_goes_on_with_it(tmp_path, job, monkeypatch):
    model = save_with_tokenizer(tmp_path / "model", "deepseek_v3")
    changed = "super().__init__(config); self.model.norm.variance_epsilon = 0.5"
    code = re.sub("raise .*", changed, OWN_CODE.format(model_type="deepseek_v3"))
    add_code(model, "deepseek_v3", code)
    job |= {"model": model, "trust_remote_code": True}
    remote = {"engine_options": {"prefer_remote_code": True}}
    expected = speccache.capture(out=tmp_path / "remote", **job, **remote).digest
    assert speccache.capture(out=tmp_path / "own", **job).digest != expected
    capture_one_shard(monkeypatch, out=tmp_path / "cache", **job, **remote)
    assert speccache.capture(out=tmp_path / "cache", **job).digest == expected


def install_fla(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", types.SimpleNamespace(__version__="0.4.1"))


def test_a_resume_with_other_kernel_packages_is_refused(tmp_path, job, model, monkeypatch):
    hybrid = save_with_tokenizer(tmp_path / "hybrid", "qwen3_next")
    capture_one_shard(monkeypatch, model=hybrid, out=tmp_path / "cache", **job)
    install_fla(monkeypatch)
    with pytest.raises(speccache.IdentityError, match=r'kernel_packages.* \[\].* \["fla"\]'):
        speccache.capture(model=hybrid, out=tmp_path / "cache", **job)
    dense = speccache.capture(model=model, out=tmp_path / "dense", **job)
    assert "kernel_packages" not in dense.plans[0].identity


def test_a_capture_that_recorded_no_kernel_packages_resumes(tmp_path, job, monkeypatch):
    job["model"] = save_with_tokenizer(tmp_path / "hybrid", "qwen3_next")
    with monkeypatch.context() as released:
        released.setattr(recipe, "kernel_packages", lambda model: {})
        speccache.capture(out=tmp_path / "whole", **job)
        capture_one_shard(monkeypatch, out=tmp_path / "cache", **job)
    install_fla(monkeypatch)
    warnings, reporter = [], speccache.Reporter()
    reporter.warn = warnings.append
    speccache.capture(out=tmp_path / "cache", reporter=reporter, **job)
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "whole")
    assert any("does not record kernel_packages" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("settings", "has_triton", "widens"),
    [
        ({}, True, False),
        ({}, False, True),
        ({"fsdp": 2}, True, True),
        ({"fields": "last,routes"}, True, True),
    ],
)
def test_when_a_gpu_widens_mxfp4(monkeypatch, settings, has_triton, widens):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(kernels, "is_triton_available", lambda version: has_triton)
    monkeypatch.setattr(kernels, "is_kernels_available", lambda: True)
    settings = speccache.CaptureSettings.parse({"model": "m", "data": "d", "out": "o"} | settings)
    assert kernels.must_widen("mxfp4", settings, torch.device("cuda", 0)) == widens


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (8, 3)])
@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": 11, "WORLD_SIZE": 16, "LOCAL_RANK": 3},
        {"SLURM_PROCID": 11, "SLURM_STEP_NUM_TASKS": 16, "SLURM_LOCALID": 3},
    ],
)
def test_a_rank_takes_its_own_gpu_or_the_only_one_it_sees(monkeypatch, variables, visible, index):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    settings = speccache.CaptureSettings(model="m", data="d", out="o", device="cuda")
    assert choose_device(settings) == torch.device("cuda", index)


def test_rounding_that_depends_on_the_shape_is_no_leak(tmp_path, job, model, monkeypatch):
    init = Runner.__init__

    def round_by_shape(module, args, output):
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(output.numel()))
        return (output * (1 + 0.05 * noise)).to(output.dtype)

    def noisy(runner, model):
        model.model.layers[-1].register_forward_hook(round_by_shape)
        init(runner, model)

    monkeypatch.setattr(Runner, "__init__", noisy)
    assert speccache.capture(model=model, out=tmp_path / "cache", **job).totals.samples == 12


def test_private_names_are_used_in_one_module():
    private = re.compile(r"unittest|core_model_loading|(?<!self)(?<!cls)(?<!\(\))\._[a-z]")
    for file in (REPOSITORY / "producers/speccache_forward").glob("*.py"):
        assert file.name == "internals.py" or not private.search(file.read_text()), file


def test_the_private_names_are_still_there():
    from transformers import core_model_loading as loader

    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama"))
    # Each of these raises AttributeError if what it replaces has moved.
    with (
        internals.loading_through(print),
        internals.sharding_on(torch.device("cpu")),
        internals.keeping_expert_rules(dict),
        internals.wrapping_fp8_widening(print),
    ):
        assert internals.renamed_keys(model, ["norm.weight"]) == {
            "norm.weight": "model.norm.weight"
        }
    assert internals.attention_kernel(model.config) == "sdpa"
    assert not internals.may_be_missing(model, "lm_head.weight")
    assert not internals.stays_float32(model, "lm_head.weight", torch.bfloat16)
    assert internals.changed_axes(loader.Transpose(1, 2)) == {1, 2}
    assert internals.stacks_experts(loader.MergeModulelist(0))
    assert not model.is_custom_code()
    kept = torch.ones(2)
    internals.mark_loaded(kept)
    assert transformers.initialization.zeros_(kept).all()
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert internals.is_out_of_memory(refusal.value)
