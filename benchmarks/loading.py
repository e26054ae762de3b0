"""Speed and memory of loading, opening and validating, each beside its baseline.

    python benchmarks/loading.py [--data FILE] [--limit 200] [--deepspec CHECKOUT]

The values are random, in Qwen3-4B's shapes; the data gives the samples' lengths. Rates count the
bytes of real tokens' hidden states, in wall time, so run it on a quiet machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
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
    buffer = bytearray(1 << 20)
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


def rates(works: dict[str, Work], size: int, repeats: int, before: Work) -> dict[str, float]:
    """Return each work's median GB/s. Runs alternate, so that noise affects all equally."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats):
        for name, work in works.items():
            before()
            started = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - started)
    return {name: size / 1e9 / statistics.median(seconds) for name, seconds in times.items()}


def compare_speeds(cache: Path, size: int, options: argparse.Namespace) -> dict[str, float]:
    works: dict[str, Work] = {"plain": partial(read_plainly, cache)}
    for batch_size in (1, 4):
        works[f"batch {batch_size}"] = partial(drain, Loader(Dataset(cache), batch_size))
    cold = rates(works, size, options.repeats, partial(evict, cache))
    # The page cache stays as the Loader has filled it, as in a second epoch.
    works["validate"] = partial(check, cache)
    warm = rates(works, size, 3 * options.repeats, lambda: None)
    for name in ("batch 1", "batch 4"):
        rate_row(f"cold, {name}", cold[name], "plain sequential read", cold["plain"], 0.85)
    for name, least in (("batch 1", 0.55), ("batch 4", None), ("validate", 0.5)):
        rate_row(f"warm, {name}", warm[name], "bare preadv, one thread", warm["plain"], least)
    return warm


def compare_peer(
    peer: str, cache: Path, size: int, ours: dict[str, float], options: argparse.Namespace
) -> None:
    name, is_deepspec = PEER_NAMES[peer], peer == "deepspec"
    if is_deepspec and not options.deepspec:
        return row(f"warm, {name}", "not run", "give --deepspec, a checkout of it")
    cores = available_cores()
    workers = {0, 1, 2, 4, min(cores, 16)} if is_deepspec else {0}
    with tempfile.TemporaryDirectory(dir=cache.parent) as folder:
        command = [options.peer_python, Path(__file__).with_name("peer_readers.py"), peer, cache]
        command += [folder, "--workers", *workers]
        if is_deepspec:
            command += ["--checkout", options.deepspec]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        return row(f"warm, {name}", "failed", result.stderr.strip().rpartition("\n")[2])
    found = json.loads(result.stdout.splitlines()[-1])
    if "absent" in found:
        return row(f"warm, {name}", "not run", found["absent"])
    for batch_size, (seconds, best) in found.items():
        batch, theirs = f"batch {batch_size}", size / 1e9 / seconds
        label = f"{name}, {best} workers" + (" (its best)" if is_deepspec else "")
        rate_row(f"warm, {batch}", ours[batch], label, theirs, 3 if is_deepspec else None)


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
        ours = compare_speeds(cache, size, options)
        compare_opening(Path(folder), options.open_samples)
        compare_memory(cache)
        for peer in options.peers:
            compare_peer(peer, cache, size, ours, options)


if __name__ == "__main__":
    main()
