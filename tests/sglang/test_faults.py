"""Replies that a real server cannot be made to give, and settings that it cannot run with here."""

import json
import shutil
import threading

import pytest
import torch

import speccache
from tests.server.checks import assert_agree, files_in
from tests.sglang.conftest import API_KEY
from tests.sglang.fake import LAYERS, Fake
from tests.support.commands import run, run_json
from tests.support.models import conversations, save_model, save_rows

SAMPLES = 4
both_transports = pytest.mark.parametrize("transport", ["files", "json"])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    settings = {
        "model": save_model(folder / "model", "qwen3_moe", torch.float32),
        "data": save_rows(folder / "rows.jsonl", conversations(SAMPLES)),
        "layers": LAYERS[::-1],
        "fields": "aux,last,routes",
        "shard_tokens": 1,
    }
    speccache.capture(**settings, out=folder / "reference", device="cpu")
    return settings, folder / "reference"


@pytest.fixture
def fake(job, tmp_path):
    with Fake(job[0]["model"], tmp_path / "spool") as server:
        yield server
    assert files_in(tmp_path / "spool") == []


@pytest.fixture
def capture(job, fake, tmp_path):
    def run_capture(urls=(fake.url,), settings=None, **options):
        speccache.capture(
            **job[0] | (settings or {}),
            out=tmp_path / "cache",
            engine="sglang",
            url=urls,
            engine_options={"retries": 2} | options,
        )
        return tmp_path / "cache"

    return run_capture


def of_sample(job, number):
    ids = speccache.Dataset(job[1])[number]["input_ids"]
    return lambda forward: torch.equal(forward.ids, ids)


def zero_a_row(forward):
    forward.aux[1][3] = 0


def put_nan(forward):
    forward.final[2, 5] = torch.nan


def lose_the_first_rows(forward):
    forward.ids, forward.final = forward.ids[5:], forward.final[5:]
    forward.aux = [state[5:] for state in forward.aux]


def lose_a_layer(forward):
    forward.aux.pop()


def take_anothers_rows(forward):
    forward.ids, forward.final = forward.ids.flip(0), forward.final.flip(0)


def take_anothers_final_state(forward):
    forward.final = forward.final.roll(3, 0)


def leave_routes_unwritten(forward):
    forward.routes[-1] = 0


def lose_a_route(forward):
    forward.routes = forward.routes[1:]


def name_an_unknown_expert(forward):
    forward.routes[0, 0, 0] = 8


def be_busy(forward):
    forward.status, forward.text = 503, f"busy, Bearer {API_KEY}"


def cut_the_reply(forward):
    forward.text = '{"output_ids": [5], "meta_info": {"hidden_states": [[[0.5, 1'


def never_end(forward):
    forward.text = " " * 4_000_000


FAULTS = {
    lose_the_first_rows: "rows of states for",
    lose_a_layer: "rows of 68 values, not 100",
    take_anothers_rows: "the states of other tokens",
    take_anothers_final_state: "the head of --model does not make",
    leave_routes_unwritten: "one expert twice",
    lose_a_route: "expert ids, not 2 for each",
    name_an_unknown_expert: "an expert id out of range",
    be_busy: "answered 503",
    cut_the_reply: "a malformed reply",
    never_end: "more than such a reply takes",
}


@both_transports
def test_a_passing_fault_is_asked_again_under_a_new_key(job, fake, capture, transport):
    faults = [*FAULTS, zero_a_row]
    is_victim = of_sample(job, 1)

    def spoil(forward):
        if is_victim(forward) and forward.attempt < len(faults):
            faults[forward.attempt](forward)

    fake.spoil = spoil
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("speccache_server.pool._FIRST_PAUSE_SECONDS", 0)
        assert_agree(capture(transport=transport, retries=len(faults)), job[1])
    assert len({request["extra_key"] for request in fake.requests}) == SAMPLES + len(faults)


@pytest.mark.parametrize(
    ("transport", "fault"),
    [("files", fault) for fault in FAULTS]
    + [("json", fault) for fault in (lose_the_first_rows, lose_a_layer, take_anothers_rows)],
)
def test_a_lasting_fault_stops_the_capture(job, fake, capture, tmp_path, transport, fault):
    is_victim = of_sample(job, 2)
    fake.spoil = lambda forward: is_victim(forward) and fault(forward)
    with pytest.raises(speccache.CaptureError, match=FAULTS[fault]) as raised:
        capture(transport=transport, retries=1, concurrency=1)
    assert "attempt 2 for sample 'row2'" in str(raised.value)
    assert "it resumes" in str(raised.value) and API_KEY not in str(raised.value)
    assert len(list(tmp_path.glob("cache/shards/*"))) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "another"}, "the reply to another request"),
        ({"prompt_tokens": 3}, "read 3 of"),
        (
            {"finish_reason": {"type": "abort", "message": "no room"}},
            r"gave a request up \(no room",
        ),
        ({"weight_version": "step-7"}, "were updated during the capture"),
        ({"output_top_logprobs": []}, "did not give 8 log-probabilities"),
        ({"routed_experts": None}, "gave 0 expert ids"),
        ({"hidden_states": []}, "gave 0 rows"),
    ],
)
def test_a_reply_must_fit_its_request(fake, capture, change, message):
    fake.edit = lambda meta: meta.update(change)
    with pytest.raises(speccache.CaptureError, match=message):
        capture(transport="json", retries=0, concurrency=1)


@both_transports
@pytest.mark.parametrize(
    ("fault", "reason"), [(zero_a_row, "an all-zero state"), (put_nan, "NaN or Inf values")]
)
def test_a_sample_with_dead_values_is_listed(job, fake, capture, transport, fault, reason):
    is_victim = of_sample(job, 1)
    fake.spoil = lambda forward: is_victim(forward) and fault(forward)
    cache = capture(transport=transport, settings={"max_reject_rate": 0.5})
    (reject,) = map(json.loads, (cache / "rejects.jsonl").read_text().splitlines())
    assert (reject["id"], reject["reason"]) == ("row1", reason)
    assert len(speccache.Dataset(cache)) == SAMPLES - 1


def test_a_silent_server_times_out(fake, capture):
    fake.spoil = lambda forward: fake.closing.wait()
    with pytest.raises(speccache.CaptureError, match=r"no reply within 2 s"):
        capture(timeout=2, retries=0)


def test_requests_of_several_shards_are_in_flight_at_once(job, fake, capture):
    together = threading.Barrier(SAMPLES, timeout=120)
    fake.spoil = lambda forward: together.wait()
    assert_agree(capture(retries=0), job[1])


def test_the_buffer_bounds_the_spool(fake, capture, tmp_path):
    folders = []
    fake.spoil = lambda forward: folders.append(len(list(tmp_path.glob("spool/*/*"))))
    capture(buffer_mb=0.001)
    assert folders == [1] * SAMPLES


def test_a_sick_server_leaves_its_work_to_the_other(job, fake, capture, tmp_path, caplog):
    with Fake(job[0]["model"], tmp_path / "spool") as sick:
        sick.spoil = be_busy
        assert_agree(capture([sick.url, fake.url], retries=1), job[1])
    assert sick.requests and len(fake.requests) == SAMPLES
    assert f"{sick.url} answered 503" in caplog.text and API_KEY not in caplog.text


def test_a_server_that_comes_back_is_inspected_again(job, fake, capture):
    def restart_otherwise(forward):
        fake.info["dtype"] = "float16"
        be_busy(forward)

    fake.spoil = restart_otherwise
    with pytest.raises(speccache.CaptureError, match="--dtype float32"):
        capture(concurrency=1)
    fake.info["dtype"], fake.spoil = "float32", lambda forward: None
    assert_agree(capture(), job[1])


def test_a_spool_that_is_not_shared_falls_back_to_json(job, fake, capture, tmp_path, caplog):
    fake.info["forward_hooks"] = json.loads(json.dumps(fake.info["forward_hooks"]))
    fake.info["forward_hooks"][0]["config"]["spool"] = str(tmp_path / "spool" / "elsewhere")
    with pytest.raises(speccache.PreflightError, match="cannot travel as files"):
        capture(transport="files")
    assert_agree(capture(), job[1])
    assert "travel as JSON" in caplog.text


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        ({"version": "0.5.14"}, "SGLang 0.5.14"),
        ({"version": "1.1.0"}, "allow_untested_version=true"),
        ({"quantization": "fp8"}, "Leave out --quantization"),
        ({"kv_cache_dtype": "fp8_e4m3"}, "--kv-cache-dtype auto"),
        ({"json_model_override_args": '{"rope_theta": 1}'}, "--json-model-override-args"),
        ({"enable_two_batch_overlap": True}, "--enable-two-batch-overlap"),
        ({"aux_hidden_state_capture": "dspark"}, "--speculative-algorithm DFLASH"),
        ({"forward_hooks": [{"name": "speccache", "config": {"protocol": 0}}]}, "--forward-hooks"),
        (
            {"device": "cuda", "cuda_graph_config": {"prefill": {"backend": "breakable"}}},
            "--cuda-graph-backend-prefill disabled",
        ),
    ],
)
def test_a_setting_that_would_spoil_the_values_is_refused(fake, capture, tmp_path, change, flag):
    fake.info |= change
    with pytest.raises(speccache.PreflightError) as raised:
        capture()
    assert flag in str(raised.value).partition("This command starts")[0]
    assert not (tmp_path / "cache").exists()


@pytest.mark.cuda
def test_top_k_is_scored_on_a_gpu(job, capture, tmp_path):
    settings = {"fields": "aux,topk"}
    speccache.capture(**job[0] | settings, out=tmp_path / "reference", device="cpu")
    assert_agree(capture(settings=settings | {"device": "cuda"}), tmp_path / "reference")


def test_what_auto_came_to_is_read_from_the_first_reply(fake, capture):
    fake.info["dtype"] = "auto"
    with pytest.raises(speccache.PreflightError, match=r"in float32.*--dtype bfloat16"):
        capture(settings={"dtype": "bf16"})


def test_the_model_is_told_by_content_and_by_its_logits(job, fake, capture, tmp_path):
    copy = shutil.copytree(job[0]["model"], tmp_path / "copy")
    other = save_model(tmp_path / "other", "qwen3_moe", torch.float32, seed=1)
    with pytest.raises(speccache.PreflightError, match="which is not --model"):
        capture(settings={"model": other})
    fake.model_info["model_path"] = "/far/away"
    with pytest.raises(speccache.PreflightError, match="server_model=PATH"):
        capture()
    with pytest.raises(speccache.PreflightError, match="the head of --model does not make"):
        capture(settings={"model": other}, server_model="/far/away")
    shutil.rmtree(tmp_path / "cache")
    fake.model_info["model_path"] = str(copy)
    assert_agree(capture(), job[1])


def test_the_key_is_sent_and_kept_nowhere(job, fake, tmp_path):
    fake.info["api_key"] = API_KEY
    flags = ["--model", job[0]["model"], "--data", job[0]["data"], "--out", tmp_path / "cache"]
    flags += ["--engine", "sglang", "--layers", "0"]
    result = run("capture", *flags, "--url", f"{fake.url}/v1/")
    assert fake.keys == {f"Bearer {API_KEY}"} and API_KEY not in result.output
    assert not [file for file in files_in(tmp_path) if API_KEY.encode() in file.read_bytes()]
    # A finished cache needs no server, and the URL is no part of what it is.
    fake.info["version"] = "0"
    report = run_json("capture", *flags, "--url", fake.url.replace("127.0.0.1", "localhost"))
    assert report["complete"] and "127.0.0.1" not in json.dumps(report["identity"])


def test_an_id_outside_the_vocabulary_is_never_sent(job, fake):
    from speccache_sglang import make_producer

    settings = speccache.CaptureSettings(**job[0], out="unused", engine="sglang", url=fake.url)
    producer, ids = make_producer(settings), torch.tensor([5, 272]).numpy()
    producer.load()
    try:
        with pytest.raises(speccache.UsageError, match="outside the vocabulary"):
            list(producer.forward([speccache.Prompt("bad", ids, ids > 0)]))
    finally:
        producer.close()
    assert fake.requests == []


def test_repair_asks_the_server_for_a_damaged_shard(job, fake, capture):
    cache = capture()
    (cache / "shards" / "000001.arrow").write_bytes(b"lost")
    speccache.repair(cache, url=fake.url)
    assert_agree(cache, job[1])
    assert len(fake.requests) == SAMPLES + 1


def test_the_benchmark_adds_up_each_replys_counters_and_checks_them(job, fake):
    counters = {"spec_verify_ct": 4, "spec_num_correct_drafts": 6}
    fake.info |= {"speculative_algorithm": "DFLASH", "speculative_num_draft_tokens": 4}
    fake.edit = lambda meta: meta.update(counters, spec_correct_drafts_histogram=[1, 0, 3])
    flags = ["benchmark", "--url", fake.url, "--data", job[0]["data"]]
    report = run_json(*flags)
    assert (report["verify_steps"], report["accept_length"]) == (4 * SAMPLES, 2.5)
    assert report["acceptance_by_position"] == [0.75, 0.75, 0]
    counters["spec_verify_ct"] = 5
    assert "contradict each other" in run(*flags, code=speccache.CaptureError.exit_code).output
