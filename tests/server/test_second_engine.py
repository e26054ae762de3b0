"""speccache_server under a tiny protocol that is not SGLang's, on real sockets."""

import contextlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

import speccache
import speccache_server
from speccache_server import (
    BadValuesError,
    RequestPipeline,
    ServerApi,
    ServerOptions,
    ServerPool,
    SpoolFolder,
    compare_servers,
)
from tests.support.models import save_model, save_rows

API = ServerApi(
    name="Toy",
    version="2",
    key_variable="TOY_KEY",
    example_url="http://127.0.0.1:8",
    url_suffixes=("/run",),
)


class Toy(ThreadingHTTPServer):
    """POST /run multiplies ids by its factor. GET /about and /metrics describe the server."""

    def __init__(self, **about):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.about = {"factor": 2, "longest": 50, "draft": None} | about
        self.statuses, self.requests, self.keys = [], [], set()
        # Like vLLM's, these counters run from the server's start.
        self.steps = Counter({"0": 100} if self.about["draft"] else {})
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"/about": self.server.about, "/metrics": self.server.steps}[self.path])

    def do_POST(self):
        toy = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        toy.requests.append(request)
        result = [toy.about["factor"] * n for n in request["ids"]]
        if "folder" in request:
            Path(request["folder"], "result").write_text(json.dumps(result))
        if toy.about["draft"]:
            toy.steps.update(["0", "2", "2"])
        self.send(toy.statuses.pop() if toy.statuses else 200, result)

    def send(self, status, value):
        self.server.keys.add(self.headers["Authorization"])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *arguments):
        pass


class ToyInspector:
    async def read_settings(self, connection):
        return await connection.get("/about")

    async def inspect(self, connection, settings):
        if settings["factor"] != 2:
            raise speccache.PreflightError(f"Its factor is {settings['factor']}.")
        return connection, settings["longest"]

    def length_problem(self, server, length):
        return f"It takes {server[1]}." if length > server[1] else None


@pytest.fixture
def double(tmp_path, monkeypatch):
    monkeypatch.setattr("speccache_server.pool._FIRST_PAUSE_SECONDS", 0)

    def run(toys, samples, **options):
        urls = API.parse_urls([f"{toy.url}/run" for toy in toys])
        pool = ServerPool(urls, API, ToyInspector(), ServerOptions(**options), speccache.Reporter())

        async def request(ids):
            async def attempt(server):
                with spool.request() as (_, folder):
                    await server[0].post("/run", {"ids": ids, "folder": str(folder)}, 1000)
                    result = json.loads((folder / "result").read_text())
                if not any(result):
                    raise BadValuesError("all zero")
                return result

            return await pool.call(attempt, str(ids[0]), len(ids))

        with contextlib.closing(SpoolFolder(tmp_path)) as spool:
            pipeline = RequestPipeline()
            try:
                pipeline.run(pool.connect("toy --factor 2"))
                return list(pipeline.map(request, samples, share=lambda _: 0.25))
            finally:
                pipeline.close(pool.close)

    yield run
    assert list(tmp_path.iterdir()) == []


def test_the_package_names_no_engine():
    for file in Path(speccache_server.__file__).parent.glob("*.py"):
        assert not re.search("sglang|vllm", file.read_text(), re.IGNORECASE), file


def test_two_servers_share_the_work_and_a_failure_is_retried(double, monkeypatch):
    monkeypatch.setenv("TOY_KEY", "secret")
    with Toy() as first, Toy() as second:
        first.statuses = [503]
        results = double([first, second], [[n, 1] for n in range(12)])
    assert results == [[2 * n, 2] for n in range(12)]
    assert len(first.requests) + len(second.requests) == 13
    assert first.keys == second.keys == {"Bearer secret"}


def test_a_server_that_does_not_fit_is_refused_with_the_command(double):
    with (
        Toy(factor=3) as toy,
        pytest.raises(speccache.PreflightError, match=r"(?s)is 3.*--factor 2"),
    ):
        double([toy], [[1]])
    assert toy.requests == []


def test_a_restart_with_other_settings_is_noticed(double, monkeypatch):
    monkeypatch.setattr("speccache_server.pool._TRUST_SECONDS", 0)

    def samples():
        toy.about["factor"] = 5
        yield [1]

    with Toy() as toy, pytest.raises(speccache.PreflightError, match="factor is 5"):
        double([toy], samples())
    assert toy.requests == []


@pytest.mark.parametrize(
    ("ids", "statuses", "error", "message", "attempts"),
    [
        ([7], [503] * 9, speccache.CaptureError, "answered 503.*attempt 4 for sample '7'", 4),
        ([7], [401], speccache.CaptureError, "variable TOY_KEY", 1),
        ([7] * 51, [], speccache.CaptureError, "cannot take sample '7'. It takes 50", 0),
        ([0], [], BadValuesError, "all zero", 2),
    ],
)
def test_each_failure_gets_its_number_of_attempts(double, ids, statuses, error, message, attempts):
    with Toy() as toy, pytest.raises(error, match=message):
        toy.statuses = list(statuses)
        double([toy], [ids], retries=3)
    assert len(toy.requests) == attempts


def test_the_benchmark_subtracts_what_the_counters_held_before(tmp_path):
    model = save_model(tmp_path / "model", "qwen3", torch.float32)
    rows = [{"input_ids": [1, n, 9], "loss_mask": [0, 0, 1]} for n in (4, 5, 6)]

    class Client:
        model_path, depth = str(model), 3

        def __init__(self, url, about):
            self.url, self.draft, self.longest = url, about["draft"], about["longest"]

        def model_problem(self, target):
            return None

        async def generate(self, connection, input_ids, **sampling):
            return json.loads(await connection.post("/run", {"ids": input_ids}, 1000))

        async def count_steps(self, connection):
            return Counter({int(n): c for n, c in (await connection.get("/metrics")).items()})

    async def describe(connection):
        return Client(connection.url, await connection.get("/about"))

    with Toy(draft="toy") as drafted, Toy() as plain:
        given = {
            "url": [drafted.url, plain.url],
            "data": [str(save_rows(tmp_path / "rows.jsonl", rows))],
            "model": None,
            "max_new_tokens": 4,
            "temperature": 0,
            "template_options": [],
            "trust_remote_code": False,
        }
        report = compare_servers(
            API, describe, given, concurrency=1, timeout=60, reporter=speccache.Reporter()
        )
    assert (report["baseline"], report["equal_answers"]) == (plain.url, 3)
    assert (report["verify_steps"], report["output_tokens"]) == (9, 6)
    assert report["accept_length"] == pytest.approx(1 + 4 / 3)
    assert report["acceptance_by_position"] == pytest.approx([2 / 3, 2 / 3, 0])
