"""Speed and memory of loading, opening and validating, each beside its baseline.

    python benchmarks/loading.py [--data FILE] [--limit 200] [--deepspec CHECKOUT] [--quick]

The values are random, in Qwen3-4B's shapes; the data gives the samples' lengths. Rates count the
bytes of real tokens' hidden states, in wall time, so run it on a quiet machine.
"""

import argparse
import contextlib
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import synthetic
from measuring import in_new_process, peak_bytes

import speccache
from speccache import Dataset, Loader
from speccache.plugin import available_cores

Work = Callable[[], object]
PEER_NAMES = {
    "deepspec": "DeepSpec",
    "specforge": "SpecForge",
    "speculators": "speculators",
    "litdata": "litdata",
    "automodel": "Automodel",
}


def row(what: str, ours: str, baseline: str = "", ratio: str = "", target: str = "") -> None:
    print(f"{what:<34} {ours:>11}  {baseline:<40} {ratio:>7}  {target}".rstrip(), flush=True)


def rate_row(what: str, ours: float, name: str, theirs: float, least: float | None = None) -> None:
    target = "" if least is None else f">= {least:g}x: {verdict(ours / theirs >= least)}"
    row(what, f"{ours:.2f} GB/s", f"{theirs:5.2f} GB/s {name}", f"{ours / theirs:.2f}x", target)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def read_plainly(cache: Path) -> None:
    """Read the shards in order, on one thread, into one buffer of 1 MiB, and check nothing."""
    # At the start of a page. To malloc's usual address, AMD's Zen 3 copies four times slower.
    buffer = mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE)
    for path in sorted(cache.glob("shards/*")):
        with path.open("rb", buffering=0) as file:
            offset = 0
            while count := os.preadv(file.fileno(), [buffer], offset):
                offset += count


def evict(cache: Path) -> None:
    for path in cache.glob("shards/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def drain(loader: Loader) -> None:
    for _ in loader:
        pass


def check(cache: Path) -> None:
    if not speccache.validate(cache).valid:
        raise RuntimeError(f"{cache} is not valid.")


def seconds_of(work: Work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def rates(
    works: dict[str, Work], size: int, repeats: int, before: Work | None = None
) -> dict[str, float]:
    """Return each work's median GB/s after a warm-up. Runs alternate, to share the host's noise."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(1 + repeats):
        for name, work in works.items():
            if before:
                before()
            times[name].append(seconds_of(work))
    return {name: size / 1e9 / statistics.median(seconds[1:]) for name, seconds in times.items()}


def epoch(cache: Path, batch_size: int | None = None, **options: Any) -> Work:
    return partial(drain, Loader(Dataset(cache), batch_size, **options))


def compare_speeds(cache: Path, size: int, options: argparse.Namespace) -> None:
    works = {"batch 1": epoch(cache, 1), "plain": partial(read_plainly, cache)}
    if not options.quick:
        works["batch 4"] = epoch(cache, 4)
        cold = rates(works, size, options.repeats, partial(evict, cache))
        for name in ("batch 1", "batch 4"):
            rate_row(f"cold, {name}", cold[name], "plain sequential read", cold["plain"], 0.85)
        works["packed"] = epoch(cache, max_tokens=4096)
        works["batch 1, DeepSpec's layout"] = epoch(cache, 1, layout="deepspec")
        works["validate"] = partial(check, cache)
    # The page cache stays as the Loader has filled it, as in a second epoch.
    warm = rates(works, size, 3 * options.repeats)
    plain = warm.pop("plain")
    for name, rate in warm.items():
        least = {"batch 1": 0.7, "validate": 0.5}.get(name)
        rate_row(f"warm, {name}", rate, "bare preadv, one thread", plain, least)


class PeerError(Exception):
    """Its arguments are a row's status and cause."""


@contextlib.contextmanager
def run_peer(
    peer: str, cache: Path, options: argparse.Namespace
) -> Iterator[Callable[[int, int], None]]:
    """Give a function that has the peer read an epoch, at a batch size and a number of workers."""
    with tempfile.TemporaryDirectory(dir=cache.parent) as folder, tempfile.TemporaryFile() as log:
        command = [options.peer_python, Path(__file__).with_name("peer_readers.py"), peer, cache]
        command += [folder, *(["--checkout", options.deepspec] if peer == "deepspec" else [])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, text=True, **pipes) as process:

            def wait() -> None:
                if not (answer := process.stdout.readline()):
                    log.seek(0)
                    raise PeerError("failed", log.read().decode().strip().rpartition("\n")[2])
                if absent := json.loads(answer).get("absent"):
                    raise PeerError("not run", absent)

            def read_epoch(batch_size: int, workers: int) -> None:
                print(batch_size, workers, file=process.stdin, flush=True)
                wait()

            wait()
            yield read_epoch


def compare_peer(peer: str, cache: Path, size: int, options: argparse.Namespace) -> None:
    name, is_deepspec = PEER_NAMES[peer], peer == "deepspec"
    if is_deepspec and not options.deepspec:
        return row(f"warm, {name}", "not run", "give --deepspec, a checkout of it")
    tries_workers = is_deepspec and not options.quick
    try:
        with run_peer(peer, cache, options) as read_epoch:
            for batch_size in (1,) if options.quick else (1, 4):
                workers = best_workers(partial(read_epoch, batch_size)) if tries_workers else 0
                works = {
                    "ours": epoch(cache, batch_size),
                    "theirs": partial(read_epoch, batch_size, workers),
                }
                warm = rates(works, size, options.repeats * (3 if is_deepspec else 1))
                label = f"{name}, {workers} workers" + (" (its best)" if tries_workers else "")
                least = 3.5 if is_deepspec else None
                rate_row(f"warm, batch {batch_size}", warm["ours"], label, warm["theirs"], least)
    except PeerError as error:
        row(f"warm, {name}", *error.args)


def best_workers(read_epoch: Callable[[int], None]) -> int:
    def second_epoch(workers: int) -> float:
        read_epoch(workers)
        return seconds_of(partial(read_epoch, workers))

    return min({0, 1, 2, 4, min(available_cores(), 16)}, key=second_epoch)


def _cost(work: Work) -> tuple[float, float]:
    Path("/proc/self/clear_refs").write_text("5")  # Lowers the peak to what is resident now.
    before, started = peak_bytes(), time.perf_counter()
    work()
    return time.perf_counter() - started, (peak_bytes() - before) / 1e6


def cost(work: Callable[..., object], *arguments: Any) -> tuple[float, float]:
    """Return the seconds and peak megabytes of a call in a new process, beyond its imports."""
    return in_new_process(_cost, partial(work, *arguments))


def first_sample(cache: Path) -> None:
    Dataset(cache)[0]


def first_batch(cache: Path) -> None:
    next(iter(Loader(Dataset(cache))))


def load_epochs(cache: Path, epochs: int) -> None:
    loader = Loader(Dataset(cache), 4)
    for _ in range(epochs):
        drain(loader)


def compare_opening(folder: Path, samples: int) -> None:
    seed = synthetic.write_cache(folder / "seed", [8] * 1000, width=8)
    small = synthetic.repeat_cache(seed, folder / "small", samples // 10_000)
    large = synthetic.repeat_cache(seed, folder / "large", samples // 1000)
    for what, work in (("first sample", first_sample), ("first batch", first_batch)):
        pairs = zip(cost(work, large), cost(work, small), ("s", "MB"), (1, 200), strict=True)
        for ours, tenth, unit, most in pairs:
            row(
                f"open {samples:,}, {what}",
                f"{ours:.3g} {unit}",
                f"{tenth:5.3g} {unit} for a tenth of the samples",
                f"{ours / tenth:.2f}x",
                f"< {most} {unit}, <= 10x: {verdict(ours < most and ours <= 10 * tenth)}",
            )


def compare_memory(cache: Path) -> None:
    tenfold = synthetic.repeat_cache(cache, cache.with_name("tenfold"), 10)
    # Equally many batches, so that both meet their largest.
    (_, large), (_, small) = cost(load_epochs, tenfold, 1), cost(load_epochs, cache, 10)
    row(
        "memory, batch 4, tenfold data",
        f"{large:.0f} MB",
        f"{small:5.0f} MB for the data once",
        f"{large / small:.2f}x",
        f"<= 1.2x: {verdict(large <= 1.2 * small)}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="Conversations. By default, lengths are drawn.")
    parser.add_argument("--limit", type=int, default=200, help="Samples.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Tokenizer.")
    parser.add_argument("--deepspec", help="A checkout of deepseek-ai/DeepSpec.")
    parser.add_argument("--peers", nargs="*", choices=PEER_NAMES, default=list(PEER_NAMES))
    parser.add_argument("--peer-python", default=sys.executable, help="Has them and speccache.")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="On the disk to time.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--open-samples", type=int, default=1_000_000)
    parser.add_argument(
        "--quick", action="store_true", help="Only warm batch 1, beside preadv and DeepSpec."
    )
    options = parser.parse_args()
    lengths = synthetic.sample_lengths(options.data, options.model, options.limit)
    size = sum(lengths) * (len(synthetic.LAYERS) + 1) * synthetic.WIDTH * 2
    print(
        f"{len(lengths):,} samples of {min(lengths):,} to {max(lengths):,} tokens, "
        f"{size / 1e9:.2f} GB; {available_cores()} cores, load {os.getloadavg()[0]:.1f}"
    )
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder.absolute()) as folder:
        cache = synthetic.write_cache(Path(folder, "cache"), lengths)
        row("What", "speccache", "Baseline", "Ratio", "Target")
        compare_speeds(cache, size, options)
        for peer in ["deepspec"] if options.quick else options.peers:
            compare_peer(peer, cache, size, options)
        if not options.quick:
            compare_opening(Path(folder), options.open_samples)
            compare_memory(cache)


if __name__ == "__main__":
    main()
