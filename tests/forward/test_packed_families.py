"""Packed forwards of each family, against transformers' own forward of one sample."""

import json

import numpy as np
import pytest
import torch
import transformers

import speccache
from speccache_forward import packed_families, packing
from speccache_forward.runner import Runner
from tests.families.overrides import OVERRIDES
from tests.families.sweep import PAGE
from tests.families.tiny import SIZES, auto_class, families, save_tiny
from tests.support.caches import files_of
from tests.support.models import save_rows
from tests.support.ranks import capture_on_ranks

PACKED = sorted((packed_families.IN_KERNEL | packed_families.IN_MODULE) & set(families()))
# One of each kind: MLA, indexers, compressors, sinks, soft caps, windows and linear attention.
QUICK = {"deepseek_v3", "deepseek_v4", "gemma2", "glm_moe_dsa", "gpt_oss", "llama", "qwen3_5_text"}
# What the tiny configs lack. Their windows are 16 tokens, and their indexers choose 8.
FEATURES = {
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}
    },
    "gemma2": {"attn_logit_softcapping": 0.05},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "per_layer_config": {},
        "num_kv_shared_layers": 2,
    },
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "minimax": {"block_size": 16},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 16,
        "layer_types": ["full_attention", "sliding_attention"] * 2,
    },
}
RANDOM = np.random.default_rng(0)
# Some pass linear attention's chunks of 64. The last two share a prefix that passes the windows.
SAMPLES = [
    [n + 4, *RANDOM.integers(4, 250, size).tolist()] for n, size in enumerate([69, 1, 10, 82, 40])
]
SAMPLES.append(SAMPLES[-1][:25] + RANDOM.integers(4, 250, 16).tolist())
ROWS = sum(map(len, SAMPLES)) - 25


@pytest.fixture
def job_for(tmp_path, monkeypatch):
    for name, features in FEATURES.items():
        monkeypatch.setitem(OVERRIDES, name, OVERRIDES.get(name, {}) | features)

    def make(family, samples=SAMPLES):
        rows = [{"input_ids": ids, "loss_mask": [1] * len(ids)} for ids in samples]
        return {
            "model": save_tiny(tmp_path / "model", family),
            "data": save_rows(tmp_path / "rows.jsonl", rows),
            "device": "cpu",
            "fields": "last",
        }

    return make


@pytest.fixture
def one_kernel(monkeypatch):
    """With AVX-512, torch gives oneDNN only the larger products, and the two round differently."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in PACKED]
)
@pytest.mark.usefixtures("one_kernel")
@torch.no_grad()
def test_packed_samples_have_the_states_of_single_ones(tmp_path, job_for, monkeypatch, family):
    job, final_state, rows = job_for(family), Runner.final_state, []

    def counting(runner, **inputs):
        rows.append(inputs["input_ids"].numel())
        return final_state(runner, **inputs)

    monkeypatch.setattr(Runner, "final_state", counting)
    speccache.capture(out=tmp_path / "cache", **job)
    assert rows[-1] == ROWS
    model = load(job["model"])
    for ids, sample in zip(SAMPLES, speccache.Dataset(tmp_path / "cache"), strict=True):
        output = model.base_model(input_ids=torch.tensor([ids]), use_cache=False)
        assert torch.equal(sample["last_hidden"], output.last_hidden_state[0])


def load(folder, dtype=torch.bfloat16):
    config = transformers.AutoConfig.from_pretrained(folder)
    return auto_class(config).from_pretrained(folder, dtype=dtype)


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in PACKED]
)
@torch.no_grad()
def test_samples_of_other_lengths_share_a_prefix(tmp_path, job_for, monkeypatch, family):
    """In float32, since a kernel's rounding can depend on the length."""
    monkeypatch.setattr(packed_families, "may_pack", lambda target: True)
    # With two heads many of an indexer's scores tie at 0, and the length decides which are kept.
    if not family.startswith("minimax"):
        monkeypatch.setitem(SIZES, "index_n_heads", 32)
    first = SAMPLES[3]
    samples = [first, first[:77] + [9] * 3, first[:1], first[:33] + SAMPLES[0], first]
    job = job_for(family, samples) | {"dtype": "float32"}
    speccache.capture(out=tmp_path / "cache", **job)
    model = load(job["model"], torch.float32)
    for ids, sample in zip(samples, speccache.Dataset(tmp_path / "cache"), strict=True):
        output = model.base_model(input_ids=torch.tensor([ids]), use_cache=False)
        torch.testing.assert_close(
            sample["last_hidden"], output.last_hidden_state[0], atol=1e-3, rtol=0
        )


def overflow_on(token, folder):
    model = load(folder)
    model.get_input_embeddings().weight[token] = torch.inf
    model.save_pretrained(folder.with_name("overflowing"))
    return folder.with_name("overflowing")


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in PACKED]
)
@pytest.mark.usefixtures("one_kernel")
@torch.no_grad()
def test_a_nan_stays_out_of_the_samples_that_share_its_prefix(tmp_path, job_for, family):
    samples = [[*SAMPLES[0], token, 9, 10] for token in (251, 20, 21)]
    job = job_for(family, samples) | {"max_reject_rate": 1}
    job["model"] = overflow_on(251, job["model"])
    speccache.capture(out=tmp_path / "cache", engine_options={"store_head": False}, **job)
    rejects = (tmp_path / "cache/rejects.jsonl").read_text().splitlines()
    assert [json.loads(line)["reason"] for line in rejects] == ["NaN or Inf values"]
    model = load(job["model"])
    for ids, sample in zip(samples[1:], speccache.Dataset(tmp_path / "cache"), strict=True):
        output = model.base_model(input_ids=torch.tensor([ids]), use_cache=False)
        assert torch.equal(sample["last_hidden"], output.last_hidden_state[0])


@torch.no_grad()
def test_the_first_packing_keeps_its_rejects(tmp_path, job_for):
    """A repair must give a shard its old bytes."""
    job = job_for("llama", [[4, 5, 251], [4, 5, 20], [6, 7, 20]]) | {"max_reject_rate": 1}
    job["model"] = overflow_on(251, job["model"])
    options = {"store_head": False, "packing": 1}
    manifest = speccache.capture(out=tmp_path / "cache", engine_options=options, **job)
    assert manifest.totals.rejected == 2


@torch.no_grad()
def test_longrope_in_one_kind_of_layer_is_not_packed(tmp_path, job_for, monkeypatch):
    longrope = {
        "rope_type": "longrope",
        "original_max_position_embeddings": 64,
        "short_factor": [1.0] * 4,
        "long_factor": [9.0] * 4,
    }
    monkeypatch.setitem(OVERRIDES, "gemma3_text", {"rope_parameters": {"full_attention": longrope}})
    job = job_for("gemma3_text")
    speccache.capture(out=tmp_path / "cache", **job)
    model = load(job["model"])
    for ids, sample in zip(SAMPLES, speccache.Dataset(tmp_path / "cache"), strict=True):
        output = model.base_model(input_ids=torch.tensor([ids]), use_cache=False)
        assert torch.equal(sample["last_hidden"], output.last_hidden_state[0])
    with pytest.raises(speccache.UsageError, match="give --max-length 64"):
        speccache.capture(out=tmp_path / "generated", generate=True, **job)


@pytest.mark.parametrize(
    ("family", "ep"),
    [
        ("glm_moe_dsa", 2),
        pytest.param("deepseek_v4", 1, marks=pytest.mark.slow),
        *(pytest.param(f, 2, marks=pytest.mark.slow) for f in ("deepseek_v4", "kimi_linear")),
    ],
)
def test_sharded_ranks_with_other_numbers_of_samples_give_the_same_files(
    tmp_path, job_for, family, ep
):
    job = job_for(family) | {"shard_tokens": 90}
    manifest = speccache.capture(out=tmp_path / "plain", **job)
    assert [shard.samples for shard in manifest.shards] == [3, 1, 2]
    outcomes = capture_on_ranks(2, out=tmp_path / "sharded", fsdp=2, ep=ep, timeout=60, **job)
    assert outcomes == ["done"] * 2
    assert files_of(tmp_path / "sharded") == files_of(tmp_path / "plain")


def leak_faintly(monkeypatch):
    """Each row past a sample's 20th gets a millionth of the pack's first row."""
    to_rows = packing.PackedRows.to_rows

    def leaking(rows, samples):
        samples[-1][:, 20:] += 1e-6 * samples[0][:, :1]
        return to_rows(rows, samples)

    monkeypatch.setattr(packing.PackedRows, "to_rows", leaking)


def forget_the_window(monkeypatch):
    monkeypatch.setattr(
        packing, "_mask_per_sample", lambda make, **options: per_sample(make, options)
    )

    def per_sample(make, options):
        if packing._pack.get() is None:
            return make(**options)
        causal = options | {"mask_function": transformers.masking_utils.causal_mask_function}
        return packing._SampleMasks(lambda **sizes: make(**causal | sizes))


def forget_the_indexers_choices(monkeypatch):
    """A layer that shares an earlier one's choices gets each sample's first tokens."""
    by_sample = packing._BySample.__init__

    def first_tokens(self, values):
        by_sample(self, tuple(v.sort(descending=True).values.clamp(max=7) for v in values))

    monkeypatch.setattr(packing._BySample, "__init__", first_tokens)


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        *((f, leak_faintly) for f in ("glm_moe_dsa", "gpt_oss", "qwen3_5_text")),
        ("mistral", forget_the_window),
        ("glm_moe_dsa", forget_the_indexers_choices),
    ],
)
def test_a_fault_that_only_long_samples_show_stops_the_capture(
    tmp_path, job_for, monkeypatch, family, fault
):
    job = job_for(family)
    fault(monkeypatch)
    speccache.capture(out=tmp_path / "short", max_length=8, **job)
    with pytest.raises(speccache.CaptureError, match="pack=false"):
        speccache.capture(out=tmp_path / "cache", **job)
    assert not list(tmp_path.glob("cache/shards/*"))
    speccache.capture(out=tmp_path / "single", engine_options={"pack": False}, limit=1, **job)


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", pytest.param("minimax", marks=pytest.mark.slow)]
)
def test_linear_attention_that_sees_the_whole_pack_stops_the_capture(
    tmp_path, job_for, monkeypatch, family
):
    monkeypatch.setattr(packing, "_call_per_sample", lambda call, *args, **kw: call(*args, **kw))
    with pytest.raises(speccache.CaptureError, match="pack=false"):
        speccache.capture(out=tmp_path / "cache", **job_for(family))


@pytest.mark.parametrize(
    ("family", "span"),
    [
        ("deepseek_v32", 2048),
        ("deepseek_v4", 512 * 4),
        ("gemma2", 4096),
        ("glm_moe_dsa", 2048),
        ("gpt_oss", 128),
        ("minimax_m3_vl", (16 + 1) * 128),
    ],
)
def test_the_check_passes_the_span_of_each_default_config(family, span):
    assert packed_families.attention_span(transformers.CONFIG_MAPPING[family]()) == span


def test_the_manual_lists_the_packed_families():
    section = PAGE.read_text().partition("## Packing")[2].partition("These run one")[0]
    assert sorted(set(section.split("`")[1::2]) & set(families())) == PACKED
