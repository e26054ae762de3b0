"""Capture from a server, against a server that prefills the same tokens with no capture.

    python benchmarks/server_capture.py sglang|vllm [--environment FOLDER] [--data FILE] [--limit N]

It starts the server that the dry run prints, on a CPU and in float32. SGLang captures only when a
request asks, so it is its own baseline. vLLM extracts states for every request, so its baseline is
a second, plain server. The ways take turns, and each figure is the median of the rounds. A capture
is timed from first request to manifest.
"""

import argparse
import asyncio
import contextlib
import os
import secrets
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil
from measuring import Stopwatch

import speccache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONCURRENCY = 64
READY_LINES = {"sglang": "ready to roll", "vllm": "Application startup complete"}
#: Each way to capture, with its engine options.
WAYS = {
    "sglang": {"files": {"transport": "files"}, "json": {"transport": "json"}},
    "vllm": {"files": {}},
}


@contextlib.contextmanager
def serving(
    command: str, environment: Path, log: Path, engine: str = "sglang"
) -> Iterator[psutil.Process]:
    variables = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "", "TMPDIR": str(log.parent)}
    variables["PATH"] = f"{environment.absolute() / 'bin'}:{os.environ['PATH']}"
    with log.open("wb") as output:
        server = psutil.Popen(
            command,
            shell=True,
            env=os.environ | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        while READY_LINES[engine] not in log.read_text():
            if server.poll() is not None:
                raise SystemExit(f"The server did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.5)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def plain_request(engine: str, ids: list[int]) -> tuple[str, dict[str, object]]:
    salt, greedy = secrets.token_hex(), {"temperature": 0}
    if engine == "vllm":
        return "/v1/completions", {"prompt": ids, "max_tokens": 1, "cache_salt": salt, **greedy}
    sampling = {"max_new_tokens": 1, **greedy}
    return "/generate", {"input_ids": ids, "sampling_params": sampling, "extra_key": salt}


async def prefill(engine: str, url: str, samples: list[list[int]]) -> None:
    slots = asyncio.Semaphore(CONCURRENCY)
    async with httpx.AsyncClient(timeout=None, trust_env=False) as client:

        async def one(ids: list[int]) -> None:
            route, request = plain_request(engine, ids)
            async with slots:
                (await client.post(url + route, json=request)).raise_for_status()

        await asyncio.gather(*map(one, samples))


def cpu_seconds(server: psutil.Process) -> float:
    processes = [server, *server.children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def free_url() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=WAYS)
    parser.add_argument("--environment", type=Path, help="Default: build/ENGINE.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", default="examples/conversations.jsonl")
    parser.add_argument("--limit", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    engine, url = arguments.engine, free_url()
    environment = arguments.environment or Path("build", engine)
    job = {"model": arguments.model, "data": arguments.data, "limit": arguments.limit}
    job |= {"dtype": "fp32", "max_length": 2048, "engine": engine, "url": url}
    timings = defaultdict(list)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:

        def capture(out: str, way: str, stopwatch: Stopwatch) -> speccache.Capture:
            options = {"cpu": True, "concurrency": CONCURRENCY, **WAYS[engine].get(way, {})}
            settings = {**job, "out": Path(name, out), "engine_options": options}
            return speccache.Capture(speccache.CaptureSettings.parse(settings), reporter=stopwatch)

        def start(command: str, log: str) -> psutil.Process:
            return running.enter_context(serving(command, environment, Path(name, log), engine))

        command = capture("unused", "any", Stopwatch()).server_command
        plain_url, plain_server = url, (server := start(command, "log"))
        if engine == "vllm":
            plain_url, plain_command = free_url(), command.partition("--speculative-config")[0]
            plain_server = start(f"{plain_command} --port {plain_url.split(':')[-1]}", "plain")
        capture("warm", "files", Stopwatch()).run()
        dataset = speccache.Dataset(Path(name, "warm"), fields=[])
        samples = [sample["input_ids"].tolist() for sample in dataset]
        asyncio.run(prefill(engine, plain_url, samples[:1]))
        for number in range(arguments.rounds):
            for way in ("no capture", *WAYS[engine]):
                busy = plain_server if way == "no capture" else server
                stopwatch, served = Stopwatch(), cpu_seconds(busy)
                if way == "no capture":
                    stopwatch.progress("capture", 0, None, "tokens")
                    asyncio.run(prefill(engine, plain_url, samples))
                else:
                    capture(f"{way}-{number}", way, stopwatch).run()
                wall, cpu = stopwatch.started
                both = time.process_time() - cpu + cpu_seconds(busy) - served
                timings[way].append((time.perf_counter() - wall, both))
    tokens = sum(map(len, samples))
    medians = {way: [*map(statistics.median, zip(*t, strict=True))] for way, t in timings.items()}
    print(f"{tokens:,} tokens in {len(samples)} samples; CPU time is the server's and the client's")
    for way, (wall, cpu) in medians.items():
        bare_wall, bare_cpu = medians["no capture"]
        print(
            f"{way}: {tokens / wall:.0f} tokens/s, {bare_wall / wall:.0%} of no capture "
            f"({bare_cpu / cpu:.0%} by CPU time)"
        )


if __name__ == "__main__":
    main()
