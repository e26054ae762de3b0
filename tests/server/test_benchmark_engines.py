"""Which engine `speccache benchmark` takes a server for, and which API key it then sends."""

import json

import pytest

import speccache
from tests.server.fake import FakeServer
from tests.support.commands import run

KEYS = {"sglang": "Bearer of-sglang", "vllm": "Bearer of-vllm"}
FAILED = speccache.CaptureError.exit_code


class Fake(FakeServer):
    """It answers only /version, so a benchmark ends at the engine's first own request."""

    def __init__(self, status):
        super().__init__()
        self.status = status

    def get(self, path):
        if path != "/version":
            return 404, ""
        return self.status, json.dumps({"version": "0.33.0"})


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for engine, header in KEYS.items():
        monkeypatch.setenv(f"{engine.upper()}_API_KEY", header.removeprefix("Bearer "))


def benchmark(*flags, code=FAILED):
    return run("benchmark", "--data", "unused", *flags, code=code).output


@pytest.mark.parametrize(
    ("status", "engine"), [(200, "vllm"), (404, "sglang"), (401, "sglang"), (503, None)]
)
def test_a_key_goes_only_to_its_own_engine(status, engine):
    with Fake(status) as server:
        benchmark("--url", f"{server.url}/v1/completions")
    assert server.keys == {None, KEYS.get(engine)}


def test_servers_of_two_engines_get_no_key():
    with Fake(200) as vllm, Fake(401) as sglang:
        assert "must run the same engine" in benchmark("--url", sglang.url, "--url", vllm.url)
    assert vllm.keys == sglang.keys == {None}


def test_a_named_engine_is_not_detected():
    with Fake(401) as proxy:
        assert "as vLLM 0.33 does" in benchmark("--url", proxy.url, "--engine", "vllm")
        assert "takes sglang or vllm" in benchmark("--url", proxy.url, "--engine", "tgi", code=2)
    assert proxy.keys == {KEYS["vllm"]}
