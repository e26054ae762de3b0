"""The dtype of the server's KV cache, which SGLang may choose by itself."""

import json
import shutil

import pytest

import speccache
from speccache_server import pool
from tests.server.checks import assert_agree
from tests.sglang.test_faults import SAMPLES, be_busy, capture, fake, job  # noqa: F401

DECLARATIONS = {
    "fp8": {"quant_method": "fp8", "kv_cache_quant_algo": "FP8"},
    "scheme": {"quant_method": "modelopt", "kv_cache_scheme": {"type": "float", "num_bits": 8}},
    "beside the config": {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}},
}


def command(job, **settings):  # noqa: F811
    given = job[0] | {"out": "unused", "engine": "sglang", "dry_run": True} | settings
    return speccache.Capture(speccache.CaptureSettings(**given)).server_command


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"dtype": "bf16"}, "bfloat16"),
        ({"dtype": "fp16"}, "auto"),
        ({"dtype": "bf16", "engine_options": {"kv_cache_dtype": "fp8_e5m2"}}, "fp8_e5m2"),
    ],
)
def test_the_printed_command_states_it(job, settings, flag):  # noqa: F811
    assert f"--kv-cache-dtype {flag} " in command(job, **settings)


def test_one_that_the_server_chose_is_refused_or_joins_the_identity(fake, capture):  # noqa: F811
    fake.info["kv_cache_dtype"] = "fp8_e4m3"
    with pytest.raises(speccache.PreflightError, match="kv_cache_dtype=fp8_e4m3"):
        capture()
    identity = speccache.inspect(capture(kv_cache_dtype="fp8_e4m3"))["identity"]
    assert identity["engine_options"] == {"kv_cache_dtype": "fp8_e4m3"}


@pytest.mark.parametrize("kind", DECLARATIONS)
def test_one_that_the_checkpoint_declares_is_recorded(job, fake, capture, tmp_path, kind, caplog):  # noqa: F811
    model = shutil.copytree(job[0]["model"], tmp_path / "model")
    if kind == "beside the config":
        (model / "hf_quant_config.json").write_text(json.dumps(DECLARATIONS[kind]))
    else:
        config = json.loads((model / "config.json").read_text())
        config["quantization_config"] = DECLARATIONS[kind]
        (model / "config.json").write_text(json.dumps(config))
    fake.model_info["model_path"] = str(model)
    assert "--kv-cache-dtype fp8_e4m3 " in command(job, model=model)
    fake.info["kv_cache_dtype"] = "bf16"
    with pytest.raises(speccache.PreflightError, match="is bfloat16, and the capture's is fp8"):
        capture(settings={"model": model})
    # That is all that SGLang shows of this choice.
    fake.info["kv_cache_dtype"] = "auto"
    cache = capture(settings={"model": model})
    assert speccache.inspect(cache)["origin"]["kv_cache_dtype"] == "fp8_e4m3"
    assert "declares a KV cache in fp8_e4m3" in caplog.text


@pytest.mark.parametrize("fails_a_request", [True, False])
def test_a_restart_with_another_stops_the_capture(job, fake, capture, monkeypatch, fails_a_request):  # noqa: F811
    def restart(forward):
        fake.info["kv_cache_dtype"] = "fp8_e4m3"
        if fails_a_request:
            be_busy(forward)

    monkeypatch.setattr(pool, "_TRUST_SECONDS", 1e9 if fails_a_request else 0)
    fake.spoil = restart
    with pytest.raises(speccache.CaptureError, match="KV cache is fp8_e4m3"):
        capture(concurrency=1)
    assert len(fake.requests) == 1
    fake.info["kv_cache_dtype"], fake.spoil = "auto", lambda forward: None
    cache = capture()
    assert_agree(cache, job[1])
    report = speccache.inspect(cache)
    assert report["identity"]["engine_options"] == {} and "kv_cache_dtype" not in report["origin"]
