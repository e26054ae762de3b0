"""Every way to run the target on GPUs. Kernels round as they like, so values need only be close."""

import pytest
import torch

import speccache
from tests.forward.test_checkpoints import quantise
from tests.server.checks import row_errors
from tests.support.caches import files_of
from tests.support.commands import run_json, torchrun
from tests.support.models import save_model

pytestmark = pytest.mark.cuda

STATES = ("aux_hidden", "last_hidden", "last_hidden_prenorm")
# A sample that has seen another is off by about 1.
BF16_ERROR = 0.1


@pytest.fixture
def job(data):
    return {"data": data, "fields": "aux,last,prenorm,topk", "layers": "-1,0,2"}


def assert_close_to_the_cpus(cache, tolerance, **job):
    reference = cache.with_name("reference")
    speccache.capture(**job, out=reference, device="cpu", dtype="fp32")
    assert speccache.validate(cache).valid
    for sample, truth in zip(speccache.Dataset(cache), speccache.Dataset(reference), strict=True):
        for name in STATES:
            # The median, since rounding can send a token to another expert.
            assert row_errors(sample[name], truth[name]).median() < tolerance, name


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "qwen3_moe", "glm_moe_dsa"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("fp32", 1e-3), ("bf16", BF16_ERROR), ("fp16", BF16_ERROR)]
)
def test_a_capture_is_close_to_the_cpus(tmp_path, job, model_type, dtype, tolerance):
    job["model"] = save_model(tmp_path / "model", model_type)
    speccache.capture(**job, out=tmp_path / "cache", device="cuda", dtype=dtype)
    assert_close_to_the_cpus(tmp_path / "cache", tolerance, **job)


def test_flash_attention_keeps_packed_samples_apart(tmp_path, job, model):
    pytest.importorskip("flash_attn")
    options = {"attn_implementation": "flash_attention_2"}
    speccache.capture(
        **job, model=model, out=tmp_path / "cache", device="cuda", engine_options=options
    )
    assert_close_to_the_cpus(tmp_path / "cache", BF16_ERROR, model=model, **job)


def test_fp8_is_close_to_its_widened_self(tmp_path, job):
    """From compute capability 8.9 on, this fetches kernels from the hub."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    folder = save_model(tmp_path / "model", initializer_range=0.02, **sizes)
    widened = quantise(folder, 128)
    speccache.capture(**job, model=folder, out=tmp_path / "cache", device="cuda")
    assert_close_to_the_cpus(tmp_path / "cache", 2 * BF16_ERROR, model=widened, **job)


def test_streaming_gives_the_ordinary_files(tmp_path, job):
    job |= {"model": save_model(tmp_path / "model", "qwen3_moe"), "device": "cuda"}
    speccache.capture(**job, out=tmp_path / "ordinary")
    speccache.capture(**job, out=tmp_path / "streamed", stream_layers=True)
    assert files_of(tmp_path / "streamed") == files_of(tmp_path / "ordinary")


@pytest.mark.parametrize("ep", [1, 2])
def test_sharding_over_nccl_is_close_to_the_cpus(tmp_path, job, ep):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    job["model"] = save_model(tmp_path / "model", "qwen3_moe")
    flags = [f"--{name}={value}" for name, value in job.items()]
    flags += ["--out", tmp_path / "cache", "--shard-tokens", 150, "--fsdp", 2, "--ep", ep]
    torchrun(2, "-m", "speccache", "capture", *flags)
    assert_close_to_the_cpus(tmp_path / "cache", BF16_ERROR, **job)


def test_a_teacher_on_a_gpu_accepts_a_cpus_cache(tmp_path, job, model):
    speccache.capture(**job, model=model, out=tmp_path / "cache", device="cpu")
    report = run_json("validate", tmp_path / "cache", "--teacher", model, "--device", "cuda")
    assert report["valid"]
