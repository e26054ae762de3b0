"""Replies that a real server cannot be made to give, and settings that it cannot run with here."""

import json
import shutil
from collections import Counter

import pytest
import torch

import speccache
from tests.server.checks import assert_agree, files_in
from tests.support.commands import run, run_json
from tests.support.models import TOKENIZER_SIZE, conversations, load_model, save_model, save_rows
from tests.vllm.conftest import API_KEY
from tests.vllm.fake import LAYERS, Fake

SAMPLES = 3


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    settings = {
        "model": save_model(folder / "model", "qwen3_moe", torch.float32),
        "data": save_rows(folder / "rows.jsonl", conversations(SAMPLES)),
        "layers": LAYERS,
        "fields": "aux,last,prenorm,routes",
        "shard_tokens": 1,
    }
    speccache.capture(**settings, out=folder / "reference", device="cpu")
    return settings, folder / "reference"


@pytest.fixture
def fake(job, tmp_path, monkeypatch):
    monkeypatch.setattr("speccache_server.pool._FIRST_PAUSE_SECONDS", 0)
    with Fake(job[0]["model"], tmp_path / "spool") as server:
        yield server
    assert files_in(tmp_path / "spool") == []


@pytest.fixture
def capture(job, fake, tmp_path):
    def run_capture(urls=(fake.url,), settings=None, **options):
        settings = job[0] | {"out": tmp_path / "cache", "url": urls} | (settings or {})
        speccache.capture(**settings, engine="vllm", engine_options={"retries": 1} | options)
        return tmp_path / "cache"

    return run_capture


def spoil_sample(job, number, fault):
    ids = speccache.Dataset(job[1])[number]["input_ids"]
    return lambda forward: torch.equal(forward.ids, ids) and fault(forward)


def setting(**values):
    return lambda forward: vars(forward).update(values)


def changing(name, change):
    return lambda forward: setattr(forward, name, change(getattr(forward, name)))


def shift_the_middle_rows(forward):
    forward.states[1:-1] = forward.states[1:-1].roll(1, 0)


BUSY = setting(status=503, text=f"busy, Bearer {API_KEY}")
FAULTS = {
    r"states of \[\d+, 5, 32\] in torch.float32, not": changing("states", lambda s: s[5:]),
    r"states of \[\d+, 4, 32\]": changing("states", lambda s: s[:, 1:]),
    "in torch.bfloat16, not": changing("states", lambda s: s.bfloat16()),
    "the states of other tokens": changing("ids", lambda ids: ids.flip(0)),
    "not the tokens' embeddings": shift_the_middle_rows,
    "the head of --model does not make": changing("states", lambda s: s[:, [0, 1, 2, 4, 3]]),
    "a file that holds no states": setting(file_bytes=-4),
    "is there room": setting(file_name="failed"),
    "one expert twice": changing("routes", lambda routes: routes * 0),
    "expert ids, not 2 for each": changing("routes", lambda routes: routes[1:]),
    "no array of expert ids": setting(routes=None),
    "answered 503": BUSY,
    "a malformed reply": setting(text='{"id": "cmpl-1", "choices": [{"tok'),
}


def test_a_passing_fault_is_asked_again_under_a_new_salt(job, fake, capture):
    faults = iter([*FAULTS.values(), setting()])
    fake.spoil = spoil_sample(job, 1, lambda forward: next(faults)(forward))
    assert_agree(capture(retries=len(FAULTS)), job[1])
    assert len({request["cache_salt"] for request in fake.requests}) == SAMPLES + len(FAULTS)
    assert fake.keys == {f"Bearer {API_KEY}"}


@pytest.mark.parametrize("message", FAULTS)
def test_a_lasting_fault_stops_the_capture(job, fake, capture, tmp_path, message):
    fake.spoil = spoil_sample(job, 1, FAULTS[message])
    with pytest.raises(speccache.CaptureError, match=message) as raised:
        capture(concurrency=1)
    assert "attempt 2 for sample 'row1'" in str(raised.value)
    assert "it resumes" in str(raised.value) and API_KEY not in str(raised.value)
    assert len(list(tmp_path.glob("cache/shards/*"))) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "cmpl-another"}, "the reply to another request"),
        ({"prompt_token_ids": [1, 2]}, "read other tokens"),
        ({"finish_reason": "abort"}, r"gave a request up \(abort"),
        ({"token_ids": [5, 6]}, "gave 2 new tokens"),
        ({"logprobs": None}, "did not give 8 log-probabilities"),
        ({"kv_transfer_params": None}, "was restarted"),
    ],
)
def test_a_reply_must_fit_its_request(fake, capture, change, message):
    fake.edit = lambda reply: (reply.update(change), reply["choices"][0].update(change))
    with pytest.raises(speccache.CaptureError, match=message):
        capture(retries=0, concurrency=1)


def test_a_file_that_is_never_finished_is_never_read(fake, capture, monkeypatch):
    fake.spoil = setting(file_name="states.part")
    with pytest.raises(speccache.CaptureError, match="wrote no states within 2 s"):
        capture(retries=0, timeout=2)
    # If the server has died meanwhile, the capture does not wait for the timeout.
    monkeypatch.setattr("speccache_vllm.prefill._LIVENESS_SECONDS", 0.2)
    get = fake.get
    fake.get = lambda path: (503, "dead") if path == "/health" else get(path)
    with pytest.raises(speccache.CaptureError, match=r"answered 503 \(dead"):
        capture(retries=0)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda forward: forward.states[3, 1].zero_(), "an all-zero state"),
        (lambda forward: forward.states[2, 4, :1].fill_(torch.nan), "NaN or Inf values"),
        (
            setting(status=400, text="Out of range float values are not JSON compliant"),
            "NaN or Inf logits",
        ),
    ],
)
def test_a_sample_with_dead_values_is_listed(job, fake, capture, fault, reason):
    fake.spoil = spoil_sample(job, 1, fault)
    cache = capture(settings={"max_reject_rate": 0.5})
    (reject,) = map(json.loads, (cache / "rejects.jsonl").read_text().splitlines())
    assert (reject["id"], reject["reason"]) == ("row1", reason)
    assert len(speccache.Dataset(cache)) == SAMPLES - 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "0.34.0"}, "allow_untested_version=true"),
        ({"weights": {"model.safetensors": "0" * 64}}, "its weights differ in model.safetensors"),
        ({"config": "{}"}, "its config.json differs in"),
        ({"layer_ids": [0, 1, 2, 4]}, "layers [-1, 0, 1, 3], and the capture needs [-1, 0, 2, 3]"),
        ({"kv_cache_dtype": "fp8_e4m3"}, "Its KV cache is fp8_e4m3"),
        ({"harmful_flags": ["--quantization"]}, "with --quantization. Leave that out"),
        ({"routes": False}, "--enable-return-routed-experts"),
    ],
)
def test_a_server_that_does_not_fit_is_refused_at_first_and_after_a_restart(
    job, fake, capture, tmp_path, change, message
):
    fitting = fake.description
    fake.description = fitting | change
    with pytest.raises(speccache.PreflightError) as raised:
        capture()
    assert message in str(raised.value).partition("This command starts")[0]
    assert not (tmp_path / "cache").exists()

    # No request fails in this restart, and every route answers as before.
    fake.description = fitting
    fake.spoil = spoil_sample(job, 1, lambda _: setattr(fake, "description", fitting | change))
    with pytest.raises(speccache.CaptureError) as raised:
        capture(buffer_mb=0.001)
    assert message in str(raised.value)
    assert len(list(tmp_path.glob("cache/shards/*"))) == 1


def test_a_restart_on_more_layers_is_followed(job, fake, capture):
    fake.description["layer_ids"] = [0, 1, 3, 4]
    fake.spoil = lambda _: fake.description.update(layer_ids=[0, 1, 2, 3, 4])
    assert_agree(capture(), job[1])


def test_a_quantised_kv_cache_is_part_of_the_identity_once_it_is_accepted(fake, capture):
    fake.description["kv_cache_dtype"] = "fp8"
    identity = json.loads((capture(kv_cache_dtype="fp8") / "plan.json").read_text())["identity"]
    assert identity["engine_options"] == {"kv_cache_dtype": "fp8"}


def test_an_older_connector_and_an_unshared_spool_are_named(fake, capture, tmp_path):
    fake.protocol = 0
    with pytest.raises(speccache.PreflightError, match="lacks this version's connector"):
        capture()
    fake.protocol, fake.spool = 1, tmp_path / "elsewhere"
    with pytest.raises(speccache.PreflightError, match="no folder that both it and this process"):
        capture()


def test_partial_sums_are_refused(capture, tmp_path):
    model = save_model(tmp_path / "glm", "glm_moe_dsa", torch.float32)
    settings = {"model": model, "fields": "aux", "layers": [1]}
    with Fake(model, tmp_path / "spool") as glm:
        glm.description["tensor_parallel_size"] = 8
        with pytest.raises(speccache.PreflightError, match="before they are summed"):
            capture([glm.url], settings)
        glm.description["sequence_parallel"] = True
        assert len(speccache.Dataset(capture([glm.url], settings))) == SAMPLES


def test_a_sample_past_the_servers_limit_is_never_sent(job, fake, capture):
    shortest = min(speccache.Dataset(job[1]).lengths)
    fake.description["max_model_len"] = int(shortest)
    with pytest.raises(speccache.CaptureError, match=f"up to {shortest - 1} tokens, not"):
        capture()
    assert fake.requests == []


def test_the_buffer_bounds_the_spool(fake, capture, tmp_path):
    folders = []
    fake.spoil = lambda _: folders.append(len(list(tmp_path.glob("spool/*/*"))))
    capture(buffer_mb=0.001)
    assert folders == [1] * SAMPLES


def test_a_sick_server_leaves_its_work_to_the_other(job, fake, capture, tmp_path):
    with Fake(job[0]["model"], tmp_path / "spool") as sick:
        sick.spoil = BUSY
        assert_agree(capture([sick.url, fake.url]), job[1])
    assert sick.requests and len(fake.requests) == SAMPLES


@pytest.mark.parametrize("fields", ["aux", "last", "prenorm", "routes"])
def test_a_field_stands_alone_without_a_stored_head(job, capture, fields):
    settings = {"fields": fields, "layers": LAYERS if fields == "aux" else None}
    assert_agree(capture(settings=settings, store_head=False), job[1])


def test_repair_asks_the_server_for_a_damaged_shard(job, fake, capture):
    cache = capture()
    (cache / "shards" / "000001.arrow").write_bytes(b"lost")
    speccache.repair(cache, url=fake.url)
    assert_agree(cache, job[1])
    assert len(fake.requests) == SAMPLES + 1


@pytest.mark.parametrize(
    "policy", [{"temperature": 0}, {"temperature": 2}, {"temperature": 2, "top_k": 3}]
)
def test_answers_follow_our_policy_where_a_padding_id_is_the_servers_best(
    job, capture, tmp_path, policy
):
    prompt, draws = [1, 9, 3, 2], 40
    folder = shutil.copytree(job[0]["model"], tmp_path / "padded")
    model = load_model(folder).requires_grad_(False)
    logits = model(torch.tensor([prompt])).logits[0, -1, :TOKENIZER_SIZE]
    model.lm_head.weight[TOKENIZER_SIZE:] = 0
    model.lm_head.weight[-2:] = model.lm_head.weight[logits.argmax()] * 1.1
    model.save_pretrained(folder)
    rows = [{"input_ids": [*prompt, n + 4], "loss_mask": [0, 0, 0, 0, 1]} for n in range(draws)]
    settings = {"model": folder, "data": save_rows(tmp_path / "rows.jsonl", rows), **policy}
    settings |= {"generate": True, "max_new_tokens": 1, "shard_tokens": 1000}
    with Fake(folder, tmp_path / "spool") as server, torch.random.fork_rng():
        torch.manual_seed(0)
        cache = capture([server.url], settings, concurrency=1)
    drawn = Counter(sample["input_ids"][-1].item() for sample in speccache.Dataset(cache))
    assert drawn.total() == draws and max(drawn) < TOKENIZER_SIZE
    if top_k := policy.get("top_k", int(policy["temperature"] == 0)):
        # The server's three best hold only one real token.
        assert set(drawn) == set(logits.topk(top_k).indices.tolist())


def test_the_benchmark_sums_the_engines_counters_and_checks_them(job, fake):
    posts, post = [], fake.post
    fake.post = lambda request: posts.append(request) or post(request)

    def metrics():
        count = 100 + len(posts)
        lines = [("drafts", "", 4), ("accepted_tokens", "", accepted)]
        lines += [("accepted_tokens_per_pos", f',position="{n}"', 3 * (n < 2)) for n in range(3)]
        return "\n".join(
            f'vllm:spec_decode_num_{name}_total{{engine="{engine}"{label}}} {each * count:.5e}'
            for name, label, each in lines
            for engine in (0, 1)
        )

    flags = ["benchmark", "--url", fake.url, "--data", job[0]["data"], "--max-new-tokens", 2]
    assert run_json(*flags)["accept_length"] is None
    fake.metrics, accepted = metrics, 6
    report = run_json(*flags)
    assert (report["verify_steps"], report["accept_length"]) == (2 * 4 * SAMPLES, 2.5)
    assert report["acceptance_by_position"] == [0.75, 0.75, 0]
    accepted, code = 7, speccache.CaptureError.exit_code
    assert "contradict each other" in run(*flags, code=code).output
    fake.metrics = lambda: "python_info 1.0"
    assert "without --disable-log-stats" in run(*flags, code=code).output
    fake.get = lambda path: (404, "")
    assert "neither as SGLang 1.0 nor as vLLM 0.33" in run(*flags, code=code).output


def test_the_benchmark_warns_of_a_model_that_it_cannot_compare(job, fake):
    flags = ["benchmark", "--url", fake.url, "--data", job[0]["data"], "--max-new-tokens", 1]
    flags += ["--model", job[0]["model"]]
    assert "assumed" not in run(*flags).output
    fake.description["model"] = "someone/fine-tune"
    assert "someone/fine-tune, which is assumed to be the same model" in run(*flags).output
