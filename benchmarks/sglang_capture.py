"""Capture from SGLang, as files and as JSON, against the same server prefilling with no capture.

    python benchmarks/sglang_capture.py --environment build/sglang [--data FILE] [--limit 40]

It starts the server that the dry run prints, on a CPU and in float32. The three ways take turns,
and each figure is the median of the rounds. A capture is timed from first request to manifest.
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


@contextlib.contextmanager
def serving(command: str, environment: Path, log: Path) -> Iterator[psutil.Process]:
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
        while "ready to roll" not in log.read_text():
            if server.poll() is not None:
                raise SystemExit(f"The server did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.5)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


async def prefill(url: str, samples: list[list[int]]) -> None:
    slots = asyncio.Semaphore(CONCURRENCY)
    async with httpx.AsyncClient(timeout=None, trust_env=False) as client:

        async def one(ids: list[int]) -> None:
            sampling = {"max_new_tokens": 1, "temperature": 0}
            request = {
                "input_ids": ids,
                "sampling_params": sampling,
                "extra_key": secrets.token_hex(),
            }
            async with slots:
                (await client.post(f"{url}/generate", json=request)).raise_for_status()

        await asyncio.gather(*map(one, samples))


def cpu_seconds(server: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.children(recursive=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environment", type=Path, default=Path("build/sglang"))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", default="examples/conversations.jsonl")
    parser.add_argument("--limit", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{probe.getsockname()[1]}"
    job = {"model": arguments.model, "data": arguments.data, "limit": arguments.limit}
    job |= {"dtype": "fp32", "max_length": 2048, "engine": "sglang", "url": url}
    timings = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:

        def capture(out: str, transport: str, stopwatch: Stopwatch) -> speccache.Capture:
            options = {"cpu": True, "concurrency": CONCURRENCY, "transport": transport}
            settings = {**job, "out": Path(name, out), "engine_options": options}
            return speccache.Capture(speccache.CaptureSettings.parse(settings), reporter=stopwatch)

        command = capture("unused", "auto", Stopwatch()).server_command
        with serving(command, arguments.environment, Path(name, "log")) as server:
            capture("warm", "files", Stopwatch()).run()
            dataset = speccache.Dataset(Path(name, "warm"), fields=[])
            samples = [sample["input_ids"].tolist() for sample in dataset]
            for number in range(arguments.rounds):
                for way in ("no capture", "files", "json"):
                    stopwatch, served = Stopwatch(), cpu_seconds(server)
                    if way == "no capture":
                        stopwatch.progress("capture", 0, None, "tokens")
                        asyncio.run(prefill(url, samples))
                    else:
                        capture(f"{way}-{number}", way, stopwatch).run()
                    wall, cpu = stopwatch.started
                    both = time.process_time() - cpu + cpu_seconds(server) - served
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
