"""The write path behind a stand-in for a GPU: its CPU time, and how long the producer idles.

    python benchmarks/writing.py [--only cpu idle] [--codecs raw lossless int8 compact]

CPU time counts every thread and the kernel, from the first batch to the manifest. The baseline is
zstd at level 1 on the same states, from memory to memory.
"""

import argparse
import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import zstandard
from stand_in import TOKEN_BYTES, StandIn

import speccache
from speccache.capturing.run import produce
from speccache.format import paths
from speccache.reporting import format_shares
from speccache.storage import local

GPU_RATE, HOST_CORES = 2.1e9, 4
TARGETS = {"lossless": 1.0, "int8": 1.5, "compact": 1.5}


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    stored_bytes: int
    #: Where the Writer says that the time went.
    shares: str


def write(folder: Path, producer: StandIn, codec: str, forwards: int, per_shard: int) -> Run:
    shard_tokens = per_shard * producer.recipe.forward_tokens
    prompts = producer.prompts(forwards)
    with speccache.Writer(
        folder, prompts, producer.recipe, codec=codec, shard_tokens=shard_tokens, max_reject_rate=0
    ) as writer:
        wall, cpu = time.perf_counter(), time.process_time()
        produce(producer, writer, speccache.Reporter())
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    shutil.rmtree(folder)
    stored = sum(shard.bytes for shard in writer.manifest.shards)
    return Run(wall, cpu, stored, format_shares(writer._timeline.seconds()))


def zstd_seconds(producer: StandIn) -> float:
    """Return the CPU seconds for one forward's states."""
    compressor = zstandard.ZstdCompressor(level=1)
    started = time.process_time()
    for layer in producer.states:
        for rows in layer.split(256):
            compressor.compress(rows.view(torch.uint8).numpy().data)
    return time.process_time() - started


def cpu_time(scratch: Path, codecs: list[str], forwards: int, repeats: int) -> None:
    producer = StandIn(2048)
    size = forwards * producer.states.nbytes
    print(f"{size / 1e9:.1f} GB of states, the best of {repeats} runs:")
    for codec in codecs:
        write(scratch / "warm-up", producer, codec, 1, 1)
        runs, baselines = [], []
        for _ in range(repeats):
            baselines.append(forwards * zstd_seconds(producer))
            runs.append(write(scratch / "cache", producer, codec, forwards, 4))
        cpu, baseline = min(run.cpu_seconds for run in runs), min(baselines)
        cores = GPU_RATE * cpu / size
        target = f" (the target is {TARGETS[codec]}x)" if codec in TARGETS else ""
        print(
            f"{codec}: {cpu / baseline:.2f}x the CPU time of zstd{target}, {size / cpu / 1e9:.2f} "
            f"against {size / baseline / 1e9:.2f} GB a CPU second, "
            f"{size / runs[0].stored_bytes:.2f}x smaller. {GPU_RATE / 1e9} GB/s takes "
            f"{cores:.1f} cores, so {HOST_CORES} keep a GPU {min(1, HOST_CORES / cores):.0%} busy."
        )


@contextlib.contextmanager
def slow_storage(seconds: float) -> Iterator[None]:
    """Make each shard's publication take this long. Like a sync or an upload, it uses no core."""
    publish = local._LinkedFile.publish

    def slow_publish(file: local._LinkedFile) -> bool:
        done = time.perf_counter() + (seconds if file.path.startswith(paths.SHARDS) else 0)
        is_new = publish(file)
        time.sleep(max(0, done - time.perf_counter()))
        return is_new

    with mock.patch.object(local._LinkedFile, "publish", slow_publish):
        yield


def idle_share(scratch: Path, shards: int, forward_seconds: float) -> None:
    """The wait for the last shard counts, so a queue that only delays the work gains nothing."""
    producer = StandIn(1024, forward_seconds)
    write(scratch / "warm-up", producer, "raw", 1, 1)
    with slow_storage(2 * forward_seconds):
        run = write(scratch / "cache", producer, "raw", shards, 1)
    print(
        f"{shards} raw shards of {1024 * TOKEN_BYTES / 1e6:.0f} MB, each computed in "
        f"{forward_seconds} s and published in twice that: the producer idles "
        f"{1 - shards * forward_seconds / run.seconds:.1%} of the time (the target is 10%). "
        f"The Writer reports {run.shares}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["cpu", "idle"], default=["cpu", "idle"])
    parser.add_argument("--codecs", nargs="+", default=["raw", *TARGETS])
    parser.add_argument("--forwards", type=int, default=24, help="of 100 MB, for the CPU time")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shards", type=int, default=60, help="for the idle share")
    parser.add_argument("--forward-seconds", type=float, default=0.45, help="for the idle share")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        if "cpu" in arguments.only:
            cpu_time(Path(name), arguments.codecs, arguments.forwards, arguments.repeats)
        if "idle" in arguments.only:
            idle_share(Path(name), arguments.shards, arguments.forward_seconds)


if __name__ == "__main__":
    main()
