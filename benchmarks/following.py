"""Training while capturing: who waits for whom, and how well the order mixes sorted data.

    python benchmarks/following.py [--only rates mixing] [--data FILE]

Both sides are real processes, and sleep for their forwards as if a GPU ran them.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from stand_in import TOKEN_BYTES, StandIn

import speccache
from speccache.capturing.run import produce
from speccache.loading.order import permutation
from speccache.loading.schedule import Batching
from speccache.loading.shard_schedule import Position, ShardSchedule, known_groups
from speccache.writing.planning import cut_shards

SHARD_TOKENS, EPOCHS = 256, 2
SAMPLES, SHARDS, BATCH = 200_000, 4096, 256


def capture(folder: Path, shards: int, forward_seconds: float) -> float:
    """Return the share of the time from the first forward to the last that is in none."""
    torch.set_num_threads(1)
    producer, spans = StandIn(SHARD_TOKENS, forward_seconds), []
    forward = producer.forward

    def timed(batch: list[speccache.Prompt]) -> list[object]:
        started = time.perf_counter()
        results = list(forward(batch))
        spans.append((started, time.perf_counter()))
        return results

    producer.forward = timed
    window = shards * SHARD_TOKENS * TOKEN_BYTES // 2
    options = {"shard_tokens": SHARD_TOKENS, "window": window, "epochs": EPOCHS}
    with speccache.Writer(folder, producer.prompts(shards), producer.recipe, **options) as writer:
        produce(producer, writer, speccache.Reporter())
    return 1 - sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])


def train(folder: Path, shard_seconds: float) -> float:
    """Return the share of the time after the first batch that is spent waiting for one."""
    torch.set_num_threads(1)
    loader = speccache.Loader(speccache.Dataset(folder, follow=True), 4)
    started, busy = None, 0.0
    for _ in range(EPOCHS):
        for batch in loader:
            begun = time.perf_counter()
            started = started or begun
            time.sleep(shard_seconds * int(batch["attention_mask"].sum()) / SHARD_TOKENS)
            busy += time.perf_counter() - begun
    return 1 - busy / (time.perf_counter() - started)


def rates(shards: int) -> None:
    size = shards * SHARD_TOKENS * TOKEN_BYTES
    print(f"{EPOCHS} epochs of {shards} shards, {size / 1e9:.1f} GB, through a window of half:")
    for name, capture_seconds, train_seconds in (("faster", 0.2, 0.4), ("slower", 0.5, 0.2)):
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
            idle = pool.submit(capture, Path(folder), shards, capture_seconds)
            waiting = pool.submit(train, Path(folder), train_seconds)
            target = "the trainer's is 2%" if name == "faster" else "the producer's is 5%"
            print(
                f"  a {name} producer ({capture_seconds} s a shard against {train_seconds} s): the "
                f"trainer waits {waiting.result():.1%}, and the producer idles {idle.result():.1%} "
                f"(the target for {target})"
            )


def draw_rows(data: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Return sources and lengths: drawn from the data's rows, at four characters a token."""
    random = np.random.default_rng(0)
    if data is None:
        sources = random.integers(0, 8, SAMPLES)
        return sources, 1 + random.lognormal(5 + sources / 4, 0.7).astype(np.int64)
    rows = [json.loads(line) for line in data.read_bytes().strip().splitlines()]
    sources = np.unique([str(row.get("source")) for row in rows], return_inverse=True)[1]
    lengths = np.array([1 + len(json.dumps(row["messages"])) // 4 for row in rows])
    drawn = random.integers(0, len(rows), SAMPLES)
    return sources[drawn], lengths[drawn]


def distance(order: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean total variation between a step's labels and those of all the data."""
    steps = labels[order[: len(order) // BATCH * BATCH]].reshape(-1, BATCH)
    shares = np.bincount(labels) / len(labels)
    found = np.stack([(steps == label).mean(1) for label in range(len(shares))], 1)
    return float(np.abs(found - shares).sum(1).mean() / 2)


def mixing(data: Path | None) -> None:
    sources, lengths = draw_rows(data)
    octiles = np.argsort(np.argsort(lengths, kind="stable")) * 8 // SAMPLES
    print(
        f"{SAMPLES:,} samples of {len(Counter(sources))} sources in about {SHARDS:,} shards. The "
        f"distance of a step of {BATCH} from the whole, as a multiple of a full shuffle's:"
    )
    for name, labels in (("source", sources), ("length", octiles)):
        by = np.argsort(sources if name == "source" else lengths, kind="stable")
        labels, sizes = labels[by], lengths[by]
        cuts = list(cut_shards(sizes.tolist(), int(sizes.sum()) // SHARDS, 1))
        shards, count = np.searchsorted(cuts, np.arange(SAMPLES), "right"), len(cuts) + 1
        full, figures = distance(permutation(SAMPLES, 0), labels), []
        for size in (64, 32, 8, 1):
            groups = known_groups(np.arange(SAMPLES), shards, count, 0, size)
            batching = Batching(BATCH, False, False, False)
            schedule = ShardSchedule(batching, -(-count // size), sizes, 1, (0, 0), True)
            order = np.concatenate([own for own, _ in schedule.steps(groups, Position(), 0)])
            figures.append(f"{distance(order, labels) / full:.2f}x at {size}")
        print(
            f"  sorted by {name} (a full shuffle has {full:.3f}): {', '.join(figures)} shards "
            f"together; {distance(np.arange(SAMPLES), labels) / full:.1f}x unshuffled"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=["rates", "mixing"])
    parser.add_argument("--data", type=Path, help="JSON lines with `messages` and `source`.")
    parser.add_argument("--shards", type=int, default=48, help="for the rates")
    arguments = parser.parse_args()
    if "mixing" in (arguments.only or ["mixing"]):
        mixing(arguments.data)
    if "rates" in (arguments.only or ["rates"]):
        rates(arguments.shards)


if __name__ == "__main__":
    main()
