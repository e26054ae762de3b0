"""Captures from the real vLLM, against the transformers producer."""

import asyncio
import json
import re
import shutil

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

import speccache
from speccache_server import BadValuesError, ServerConnection
from speccache_vllm.protocol import API, complete
from tests.following.processes import assert_a_window_trains_the_same_draft
from tests.server.checks import assert_agree, files_in, save_tokens
from tests.sglang.test_benchmark import DEPTH, NEW_TOKENS, PROMPTS, accepted_by_step
from tests.support.caches import REPOSITORY
from tests.support.commands import run, run_json
from tests.support.models import TOKENIZER_SIZE, conversations, load_model, save_rows
from tests.vllm.conftest import API_KEY, LAYERS, SMOL

pytestmark = pytest.mark.vllm


@pytest.fixture
def capture(stage, servers, tmp_path):
    """From this server, or with none from transformers."""

    def run_capture(name=None, *, out=None, options=None, **settings):
        settings = {"model": stage.dense, "data": stage.data, "max_length": 200} | settings
        if "aux" in settings.get("fields", "aux"):
            settings.setdefault("layers", LAYERS)
        if name:
            url = servers(name).url if isinstance(name, str) else name.url
            options = {"retries": 0} | (options or {})
            settings |= {"engine": "vllm", "url": url, "engine_options": options}
        out = tmp_path / (out or ("served" if name else "reference"))
        speccache.capture(**settings, out=out)
        return out

    yield run_capture
    assert files_in(stage.spool) == []


def post(server, **request):
    return httpx.post(
        f"{server.url}/v1/completions",
        json={"max_tokens": 1} | request,
        headers={"Authorization": f"Bearer {API_KEY}"},
        trust_env=False,
        timeout=300,
    ).json()


def counter(server, name):
    text = httpx.get(f"{server.url}/metrics", trust_env=False, timeout=300).text
    return float(re.search(rf"^vllm:{name}_total\S* (\S+)", text, re.MULTILINE)[1])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dense", {"fields": "aux,last,prenorm,topk", "layers": (5, "final", 7, -1, 0)}),
        ("moe", {"fields": "aux,last,topk,routes", "temperature": 0.7, "top_p": 0.9}),
    ],
)
def test_every_field_agrees_with_transformers(stage, capture, name, settings):
    settings = settings | {"model": getattr(stage, name), "shard_tokens": 300}
    served, reference = capture(name, **settings), capture(**settings)
    assert_agree(served, reference)
    for file in ("weights.safetensors", "head.json", "config.json"):
        assert (served / "target" / file).read_bytes() == (reference / "target" / file).read_bytes()
    assert speccache.validate(served, teacher=settings["model"]).valid


def test_a_draft_trains_through_a_window(stage, servers, tmp_path):
    """One request at a time, since the bits depend on what the server batches together."""
    data = save_rows(tmp_path / "rows.jsonl", conversations(24))
    settings = {"model": stage.dense, "data": data, "layers": "0,3,5", "max_length": 200}
    settings |= {"engine": "vllm", "url": servers("dense").url}
    one_at_a_time = ("--engine-option", "concurrency=1")
    assert_a_window_trains_the_same_draft(tmp_path, tmp_path / "window", *one_at_a_time, **settings)


def test_chunks_preemption_and_shared_prefixes_lose_no_row(stage, servers, capture, tmp_path):
    prefix, server = list(range(10, 200)), servers("moe")
    post(server, prompt=prefix), post(server, prompt=prefix)
    assert counter(server, "prefix_cache_hits") > 0
    samples = [prefix, prefix, [*prefix, 7, 8], prefix[:70], [*prefix[:150], 9], prefix[::-1]]
    settings = {"model": stage.moe, "fields": "aux,last,routes"}
    settings["data"] = save_tokens(tmp_path / "rows.jsonl", samples * 2)
    before = counter(server, "num_preemptions")
    assert_agree(capture("moe", **settings), capture(**settings))
    assert counter(server, "num_preemptions") > before


def test_the_connector_saves_only_into_a_folder_that_the_client_has_made(stage, servers):
    unknown = f"speccache-{'0' * 16}-{'1' * 16}"
    assert post(servers("dense"), prompt=[5, 6])["kv_transfer_params"] is None
    for name in (unknown, "..", None):
        reply = post(servers("dense"), prompt=[5], kv_transfer_params={"speccache": {"save": name}})
        assert reply["kv_transfer_params"]["speccache"]["saved"] is False
    assert list(stage.spool.glob("*")) == []


def test_a_sample_as_long_as_the_context_fits_the_printed_command(capture, tmp_path):
    data = save_tokens(tmp_path / "rows.jsonl", [[4 + n % 250 for n in range(512)], [5, 6]])
    settings = {"data": data, "max_length": None}
    assert_agree(capture("dense", **settings), capture(**settings))


def test_greedy_answers_equal_those_of_transformers(stage, capture):
    settings = {"model": stage.moe, "fields": "aux,last,topk,routes", "limit": 4}
    settings |= {"generate": True, "temperature": 0, "max_new_tokens": 6}
    assert_agree(capture("moe", **settings), capture(**settings))


def test_sampled_answers_follow_our_policy(stage, capture, tmp_path):
    sampling = {"temperature": 1.5, "top_k": 4, "top_p": 0.6, "fields": "aux,last,topk"}
    served = capture("dense", generate=True, max_new_tokens=6, limit=4, **sampling)
    samples = list(speccache.Dataset(served))
    for sample in samples:
        rows = sample["loss_mask"][1:].nonzero()[:, 0]
        drawn = sample["topk_ids"][rows] == sample["input_ids"][rows + 1, None]
        assert (drawn & sample["topk_logprobs"][rows].isfinite()).any(1).all()
        assert sample["input_ids"].max() < TOKENIZER_SIZE
    rows = [{name: s[name].int().tolist() for name in ("input_ids", "loss_mask")} for s in samples]
    assert_agree(served, capture(data=save_rows(tmp_path / "answers.jsonl", rows), **sampling))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("moe", {}, "its config.json differs in architectures"),
        ("dense", {"layers": (0, 4)}, "gives the layers [-1, 0, 3, 5, 7], and the capture needs"),
        ("dense", {"dtype": "bf16"}, "Start it with --dtype bfloat16"),
        ("dense", {"generate": True, "top_k": 30}, "Start it with --max-logprobs 46"),
        ("moe", {"model": "moe", "max_length": 201}, "Or give --max-length 200"),
        ("speculative", {}, "It lacks this version's connector"),
    ],
)
def test_a_server_that_does_not_fit_is_refused(stage, capture, tmp_path, name, settings, message):
    with pytest.raises(speccache.PreflightError) as raised:
        capture(name, **settings | {"model": getattr(stage, settings.get("model", "dense"))})
    assert message in str(raised.value).partition("This command starts")[0]
    assert not (tmp_path / "served").exists()


def test_the_dry_run_checks_a_running_server_and_its_key(stage, servers, tmp_path, monkeypatch):
    flags = ["capture", "--dry-run", "--model", stage.dense, "--data", stage.data]
    flags += ["--out", tmp_path / "cache", "--engine", "vllm", "--url", servers("dense").url]
    assert run_json(*flags, "--layers", "3,0")["go"]
    report = run_json(*flags, "--layers", "1", code=1)
    assert "gives the layers" in report["refusal"] and API_KEY not in json.dumps(report)
    monkeypatch.setenv("VLLM_API_KEY", "another")
    assert "VLLM_API_KEY" in run(*flags, "--layers", "3", code=2).output


def test_the_benchmark_reads_the_accepted_length_from_the_metrics(stage, servers, tmp_path):
    model = load_model(stage.dense)
    steps = [count for prompt in PROMPTS for count in accepted_by_step(model, prompt)]
    assert {0, DEPTH} < set(steps)
    rows = [{"input_ids": [*ids, 9], "loss_mask": [0] * len(ids) + [1]} for ids in PROMPTS]
    report = run_json(
        *("benchmark", "--data", save_rows(tmp_path / "rows.jsonl", rows), "--concurrency", 3),
        *("--url", servers("speculative").url, "--max-new-tokens", NEW_TOKENS),
    )
    servers("speculative").kill()
    assert (report["verify_steps"], report["output_tokens"]) == (len(steps), 3 * NEW_TOKENS)
    assert report["accept_length"] == pytest.approx(1 + sum(steps) / len(steps))
    assert report["acceptance_by_position"] == pytest.approx(
        [sum(count > position for count in steps) / len(steps) for position in range(DEPTH)]
    )


def test_a_real_model_in_bf16_passes_the_teacher(stage, capture):
    settings = {"model": SMOL, "layers": (14, 1, 26), "fields": "aux,last,prenorm,topk"}
    data = REPOSITORY / "examples" / "conversations.jsonl"
    # The server is offline, so it needs the files that this downloads.
    load_model(SMOL)
    with stage.start("smol", max_length=200, **settings) as server:
        served = capture(server, data=data, limit=3, **settings)
    assert speccache.Dataset(served)[0]["aux_hidden"].dtype == torch.bfloat16
    assert speccache.validate(served, teacher=SMOL).valid


def test_a_killed_server_leaves_a_cache_that_only_the_same_model_resumes(
    stage, servers, capture, tmp_path
):
    """It comes last, since it ends a server. The one that resumes has two ranks."""
    settings = {"model": stage.moe, "shard_tokens": 120}
    doomed, write, written = servers("moe"), speccache.Writer.write, []

    def kill_at_the_fourth(self, prompt, values):
        written.append(prompt.id)
        if len(written) == 4:
            doomed.kill()
        write(self, prompt, values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speccache.Writer, "write", kill_at_the_fourth)
        with pytest.raises(speccache.CaptureError, match=r"If it has died.*it resumes"):
            capture("moe", options={"concurrency": 1}, **settings)
    published = {file: file.read_bytes() for file in tmp_path.glob("served/shards/*")}
    assert published and not (tmp_path / "served" / "manifest.json").exists()

    # The head is unchanged, so the server's logits would still fit the checkpoint.
    tuned, copy = (shutil.copytree(stage.moe, tmp_path / name) for name in ("tuned", "copy"))
    weights = load_file(stage.moe / "model.safetensors")
    weights["model.layers.2.self_attn.o_proj.weight"] *= 1.01
    weights["model.embed_tokens.weight"][250] = torch.nan
    save_file(weights, tuned / "model.safetensors")
    overrides = """--hf-overrides '{"rms_norm_eps": 0.1}'"""
    with (
        stage.start("tuned", overrides, doomed.port, model=tuned, layers=LAYERS) as wrong,
        stage.start("copy", "--tensor-parallel-size 2", model=copy, layers=LAYERS) as right,
    ):
        with pytest.raises(speccache.PreflightError) as raised:
            capture(wrong, **settings)
        assert "its weights differ in model.safetensors" in str(raised.value)
        assert "corrupt the capture with --hf-overrides" in str(raised.value)
        # Only a real server shows how vLLM answers when its logits are NaN.
        with pytest.raises(BadValuesError, match="NaN or Inf logits"):
            asyncio.run(complete(ServerConnection(wrong.url, API, 300), [250], num_logprobs=2))
        cache = capture(right, **settings)
        assert all(file.read_bytes() == before for file, before in published.items())
        next(iter(published)).write_bytes(b"lost")
        # Two ranks sum in another order, so the last bits differ.
        speccache.repair(cache, url=right.url, accept_new_digest=True)
    assert_agree(cache, capture(**settings))
