"""Measures time and peak memory in new processes."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import speccache


class Stopwatch(speccache.Reporter):
    """Starts at a capture's first sample."""

    started: tuple[float, float] | None = None

    def progress(self, stage: str, done: int, total: int | None, unit: str) -> None:
        if stage == "capture" and self.started is None:
            self.started = time.perf_counter(), time.process_time()


def measure_capture(ranks: int = 1, **settings: object) -> dict[str, float]:
    """Return rank 0's tokens, seconds, CPU seconds and peak bytes. Each rank has one thread."""
    command = [sys.executable, __file__, json.dumps(settings, default=str)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "WORLD_SIZE": str(ranks)}
    processes = [
        subprocess.Popen(command, env=environment | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(ranks)
    ]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit("A capture failed.")
    return dict(json.loads(outputs[0]))


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes() -> int:
    # Not getrusage, whose figure starts at that of the parent.
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


if __name__ == "__main__":
    stopwatch = Stopwatch()
    manifest = speccache.Capture(
        speccache.CaptureSettings.parse(json.loads(sys.argv[1])), reporter=stopwatch
    ).run()
    wall, cpu = stopwatch.started or (0, 0)
    seconds = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    print(json.dumps({"tokens": manifest.totals.tokens, "peak_bytes": peak_bytes(), **seconds}))
