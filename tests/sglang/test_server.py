"""Captures from the real SGLang, against the transformers producer."""

import json

import httpx
import pytest
import torch

import speccache
from speccache_server import ServerConnection
from tests.following.processes import assert_a_window_trains_the_same_draft
from tests.prompts.test_generate_turns import NEW_TOKENS, captured, regenerated, save_questions
from tests.server.checks import assert_agree, files_in, row_errors, save_tokens
from tests.sglang.conftest import API_KEY, LAYERS, SMOL
from tests.support.caches import REPOSITORY
from tests.support.commands import run, run_json
from tests.support.models import TOKENIZER_SIZE, VOCABULARY, conversations, load_model, save_rows

pytestmark = pytest.mark.sglang
both_transports = pytest.mark.parametrize("transport", ["files", "json"])


@pytest.fixture
def capture(stage, servers, tmp_path):
    """From these servers, or with none from transformers."""

    def run_capture(*names, out=None, options=None, **settings):
        settings = {"model": stage.dense, "data": stage.data, "max_length": 200} | settings
        if "aux" in settings.get("fields", "aux"):
            settings.setdefault("layers", LAYERS)
        if names:
            urls = [server.url for server in servers(*names)]
            settings |= {"engine": "sglang", "url": urls, "engine_options": options or {}}
        out = tmp_path / (out or ("served" if names else "reference"))
        speccache.capture(**settings, out=out)
        return out

    yield run_capture
    assert files_in(stage.spool) == []


@both_transports
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dense", {"fields": "aux,last,topk", "topk_rows": "all", "layers": (5, "final", 0, 3)}),
        ("moe", {"fields": "aux,last,topk,routes", "temperature": 0.7, "top_p": 0.9}),
    ],
)
def test_every_field_agrees_with_transformers(stage, capture, name, settings, transport):
    settings = settings | {"model": getattr(stage, name), "shard_tokens": 300}
    served = capture(name, options={"transport": transport}, **settings)
    reference = capture(**settings)
    assert_agree(served, reference)
    for file in ("weights.safetensors", "head.json", "config.json"):
        assert (served / "target" / file).read_bytes() == (reference / "target" / file).read_bytes()
    assert speccache.validate(served, teacher=settings["model"]).valid


@pytest.mark.parametrize("fields", ["last", "topk", "routes"])
def test_a_field_stands_alone(stage, capture, fields):
    settings = {"model": stage.moe, "fields": fields, "limit": 4}
    assert_agree(capture("moe", **settings), capture(**settings))


@both_transports
def test_repeated_and_shared_prefixes_lose_no_row(servers, capture, tmp_path, transport):
    prefix = list(range(10, 70))
    samples = [prefix, prefix, [*prefix, 7, 8], prefix[:30], [*prefix[:45], 9], prefix]
    (server,) = servers("dense")
    request = {"input_ids": prefix, "sampling_params": {"max_new_tokens": 1}}
    with httpx.Client(headers={"Authorization": f"Bearer {API_KEY}"}, trust_env=False) as client:
        replies = [client.post(f"{server.url}/generate", json=request, timeout=300) for _ in "ab"]
    assert replies[1].json()["meta_info"]["cached_tokens"] == len(prefix) - 1

    data = save_tokens(tmp_path / "rows.jsonl", samples)
    options = {"transport": transport, "concurrency": 1, "retries": 0}
    assert_agree(capture("dense", data=data, options=options), capture(data=data))


@both_transports
def test_rows_that_the_radix_cache_drops_are_noticed(capture, tmp_path, monkeypatch, transport):
    post = ServerConnection.post

    def with_one_key(self, route, request, max_bytes):
        is_sample = len(request["input_ids"]) == 40
        return post(
            self, route, request | {"extra_key": str(tmp_path)} if is_sample else request, max_bytes
        )

    monkeypatch.setattr(ServerConnection, "post", with_one_key)
    data = save_tokens(tmp_path / "rows.jsonl", [[*range(10, 49), 5], [*range(10, 49), 6]])
    with pytest.raises(speccache.CaptureError, match="gave 1 rows of states for 40 tokens"):
        capture("dense", data=data, options={"transport": transport, "concurrency": 1})


def test_chunked_prefill_loses_no_row_in_files(capture):
    # The server cuts chunks of 32 tokens, and gives a layer more than is asked for.
    served = capture("chunked", options={"retries": 0})
    assert min(speccache.Dataset(served).lengths) < 32 < max(speccache.Dataset(served).lengths)
    assert_agree(served, capture())


def test_rows_that_chunked_prefill_drops_from_json_are_noticed(capture, monkeypatch):
    with pytest.raises(speccache.PreflightError, match="start it with --chunked-prefill-size -1"):
        capture("chunked", options={"transport": "json"})
    get = ServerConnection.get

    async def hiding_the_chunks(self, route):
        return await get(self, route) | {"chunked_prefill_size": -1}

    monkeypatch.setattr(ServerConnection, "get", hiding_the_chunks)
    with pytest.raises(speccache.CaptureError, match="rows of states for"):
        capture("chunked", options={"transport": "json", "retries": 1, "concurrency": 1})


def test_a_sample_as_long_as_the_context_fits_the_printed_command(capture, tmp_path):
    data = save_tokens(tmp_path / "rows.jsonl", [[4 + n % 250 for n in range(512)], [5, 6]])
    settings = {"data": data, "max_length": None}
    assert_agree(capture("dense", **settings), capture(**settings))


def test_a_sample_past_the_servers_limit_is_never_sent(servers, capture, tmp_path, monkeypatch):
    get = ServerConnection.get

    async def shorter(self, route):
        return await get(self, route) | {"max_req_input_len": 100}

    monkeypatch.setattr(ServerConnection, "get", shorter)
    data = save_tokens(tmp_path / "rows.jsonl", [[5] * 100])
    with pytest.raises(speccache.PreflightError, match="Or give --max-length 99"):
        capture("dense", data=data)
    with pytest.raises(speccache.CaptureError, match="up to 99 tokens, not 100"):
        capture("dense", data=data, max_length=None)


def test_two_servers_share_the_work(servers, capture):
    def requests():
        return [s.log.read_text().count("POST /generate") for s in servers("dense", "chunked")]

    before = requests()
    assert_agree(capture("dense", "chunked", options={"concurrency": 2}), capture())
    # Each also gets two trials.
    assert all(now - then >= 4 for now, then in zip(requests(), before, strict=True))


def test_greedy_answers_equal_those_of_transformers(stage, capture):
    settings = {"model": stage.moe, "fields": "aux,last,topk,routes", "limit": 6}
    settings |= {"generate": True, "temperature": 0, "max_new_tokens": 12}
    served, reference = capture("moe", **settings), capture(**settings)
    assert_agree(served, reference)
    for number in range(6):
        assert speccache.Dataset(served).attributes(number) == speccache.Dataset(
            reference
        ).attributes(number)


def test_every_turn_follows_the_servers_own_answers(stage, capture, tmp_path):
    settings = {"data": save_questions(tmp_path / "rows.jsonl"), "shard_tokens": 400}
    settings |= {"generate": True, "generate_turns": "all", "max_new_tokens": NEW_TOKENS}
    served = capture("dense", temperature=0, **settings)
    assert captured(served) == regenerated(stage.dense)
    assert_agree(served, capture(temperature=0, **settings))


@pytest.mark.parametrize(
    "sampling",
    [
        # The five best hold far less than 0.6 here, so SGLang alone would draw from all five.
        {"topk_kind": "policy", "temperature": 1.5, "top_k": 5, "top_p": 0.6},
        {"topk_kind": "raw", "temperature": 0.5, "top_k": 5},
    ],
    ids=lambda sampling: sampling["topk_kind"],
)
def test_sampled_answers_follow_our_policy(stage, capture, tmp_path, sampling):
    served = capture(
        "dense", fields="aux,last,topk", generate=True, max_new_tokens=10, limit=8, **sampling
    )
    samples = list(speccache.Dataset(served))
    for sample in samples:
        rows = sample["loss_mask"][1:].nonzero()[:, 0]
        drawn = sample["topk_ids"][rows] == sample["input_ids"][rows + 1, None]
        assert (drawn & sample["topk_logprobs"][rows].isfinite()).any(1).all()
    rows = [{name: s[name].int().tolist() for name in ("input_ids", "loss_mask")} for s in samples]
    scoring = sampling if sampling["topk_kind"] == "policy" else {"top_k": 5}
    data = save_rows(tmp_path / "answers.jsonl", rows)
    assert_agree(served, capture(data=data, fields="aux,last,topk", **scoring))


def test_no_padding_token_is_drawn(stage, capture):
    # So hot that the 12 ids which pad the vocabulary would make 4% of some 200 draws.
    served = capture("dense", fields="last", generate=True, temperature=50, max_new_tokens=10)
    ids = torch.cat([s["input_ids"][s["loss_mask"]] for s in speccache.Dataset(served)])
    assert len(ids) > 100 and ids.max() < TOKENIZER_SIZE < VOCABULARY


def test_an_answer_ends_at_a_stop_token(stage, capture, tmp_path):
    model, end = load_model(stage.dense), 3
    starts = torch.cartesian_prod(torch.arange(4, 24), torch.arange(4, TOKENIZER_SIZE))
    with torch.no_grad():
        follows = model(starts).logits[:, -1, :TOKENIZER_SIZE].argmax(-1)
    prompt = starts[follows == end][0].tolist()
    data = save_rows(tmp_path / "rows.jsonl", [{"input_ids": [*prompt, 9], "loss_mask": [0, 0, 1]}])
    served = speccache.Dataset(capture("dense", data=data, generate=True, temperature=0))
    assert served[0]["input_ids"].tolist() == [*prompt, end]
    assert served.attributes(0)["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("name", "settings", "remedy"),
    [
        ("moe", {}, "Start it with --model-path"),
        ("dense", {"layers": (0, 4)}, "--return-aux-hidden-state-layer-ids 0 4."),
        ("dense", {"dtype": "bf16"}, "Start it with --dtype bfloat16"),
        ("dense", {"model": "moe", "fields": "routes"}, "with --enable-return-routed-experts"),
        ("speculative", {}, "Start it with --forward-hooks"),
    ],
)
def test_a_server_that_does_not_fit_is_refused(stage, capture, tmp_path, name, settings, remedy):
    with pytest.raises(speccache.PreflightError) as raised:
        capture(name, **settings | {"model": getattr(stage, settings.get("model", "dense"))})
    assert remedy in str(raised.value).partition("This command starts")[0]
    assert not (tmp_path / "served").exists()


def test_logprobs_without_the_temperature_are_refused(capture):
    with pytest.raises(speccache.PreflightError, match="without SGLANG_RETURN_ORIGINAL_LOGPROB"):
        capture("chunked", fields="topk", generate=True, temperature=0.7, max_new_tokens=4)


def test_the_dry_run_checks_a_running_server_and_its_key(stage, servers, tmp_path, monkeypatch):
    flags = ["capture", "--dry-run", "--model", stage.dense, "--data", stage.data]
    flags += ["--out", tmp_path / "cache", "--engine", "sglang", "--url", servers("dense")[0].url]
    assert run_json(*flags, "--layers", "3,0")["go"]
    report = run_json(*flags, "--layers", "1", code=1)
    assert "gives the layers [0, 3, 5]" in report["refusal"] and API_KEY not in json.dumps(report)
    monkeypatch.setenv("SGLANG_API_KEY", "another")
    assert "SGLANG_API_KEY" in run(*flags, "--layers", "3", code=2).output


def test_a_real_model_in_bf16_agrees_within_its_noise(capture):
    settings = {"model": SMOL, "data": REPOSITORY / "examples" / "conversations.jsonl", "limit": 3}
    settings |= {"layers": (14, 1, 26), "fields": "aux,last,topk"}
    exact = list(speccache.Dataset(capture(dtype="fp32", **settings)))
    truth = {name: torch.cat([sample[name] for sample in exact]) for name in exact[0]}
    for transport in ("files", "json"):
        served = capture("smol", out=transport, options={"transport": transport}, **settings)
        samples = list(speccache.Dataset(served))
        ours = {name: torch.cat([sample[name] for sample in samples]) for name in truth}
        assert torch.equal(ours["input_ids"], truth["input_ids"])
        for name in ("aux_hidden", "last_hidden"):
            errors = row_errors(ours[name], truth[name])
            assert ours[name].dtype == torch.bfloat16
            assert errors.median(0).values.max() < 0.03 and errors.max() < 0.25
        stored = truth["topk_logprobs"].isfinite()
        assert torch.equal(ours["topk_logprobs"].isfinite(), stored)
        assert (ours["topk_logprobs"] - truth["topk_logprobs"])[stored].abs().median() < 0.15
    assert speccache.validate(served, teacher=SMOL).valid


def test_a_draft_trains_through_a_window(servers, tmp_path):
    """One request at a time, since the bits depend on what the server batches together."""
    data = save_rows(tmp_path / "rows.jsonl", conversations(16))
    settings = {"model": SMOL, "data": data, "layers": "1,14,26", "max_length": 200}
    settings |= {"engine": "sglang", "url": servers("smol")[0].url}
    one_at_a_time = ("--engine-option", "concurrency=1")
    assert_a_window_trains_the_same_draft(tmp_path, tmp_path / "window", *one_at_a_time, **settings)


def test_a_server_killed_mid_run_leaves_a_cache_that_resumes(servers, capture, tmp_path):
    """It comes last, since it ends the server."""
    (doomed,) = servers("chunked")
    write, written = speccache.Writer.write, []

    def kill_at_the_sixth(self, prompt, values):
        written.append(prompt.id)
        if len(written) == 6:
            doomed.kill()
        write(self, prompt, values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speccache.Writer, "write", kill_at_the_sixth)
        with pytest.raises(speccache.CaptureError, match=r"If it has died.*it resumes"):
            capture("chunked", shard_tokens=120, options={"concurrency": 1})
    published = {file: file.read_bytes() for file in tmp_path.glob("served/shards/*")}
    assert published and not (tmp_path / "served" / "manifest.json").exists()

    assert_agree(capture("dense", shard_tokens=120), capture())
    assert all(file.read_bytes() == before for file, before in published.items())
    assert len(list(tmp_path.glob("served/shards/*"))) > len(published)
