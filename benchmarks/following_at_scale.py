"""Simulates 100 TB through a 10 TB window: file operations a second, and memory.

    python benchmarks/following_at_scale.py [--ranks 16 32 64] [--seconds 20]

Each rank is a thread that runs the product's own coordination on a real folder, in real time. Only
the values are left out: a shard is a sparse file, and nobody writes or reads its samples.
"""

import argparse
import contextlib
import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import pyarrow as pa
from measuring import in_new_process, peak_bytes

import speccache
from speccache.following.reader import open_followed
from speccache.format import paths
from speccache.format.codec import Codec
from speccache.format.documents import Plan, PlannedShard, Totals, seal
from speccache.format.following import PLANNED_SCHEMA, PlannedFiles
from speccache.format.shard_order import group_bounds, shard_order
from speccache.loading.follower import Follower, FollowerFile
from speccache.reading import folder
from speccache.storage.local import LocalStore
from speccache.writing.ranks import Rank
from speccache.writing.runs import RunLog
from speccache.writing.window import coordinator
from speccache.writing.window.budget import Window
from speccache.writing.window.capture import WindowCapture, find_budget

SHARD_BYTES, SHARD_SAMPLES, SAMPLE_TOKENS = 2 * 10**9, 64, 1024
#: An H100 captures about a shard a second, and we let a trainer's rank read half as fast.
CAPTURE_SECONDS, TRAIN_SECONDS = 1.0, 2.0
#: The requests that reading a shard's description takes.
DESCRIPTION_READS = 5


class CountingStore(LocalStore):
    """Counts what would be a request to an object store, and a file's opening on a disk."""

    counts: ClassVar[Counter[str]] = Counter()

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if name not in ("kind", "size", "names", "open", "overwrite", "delete"):
            return found

        def counted(*arguments: Any) -> Any:
            CountingStore.counts[name] += 1
            return found(*arguments)

        return counted


def make_plan(root: Path, shards: int) -> None:
    store, samples = LocalStore(str(root)), shards * SHARD_SAMPLES
    fields = [speccache.Field(name="last_hidden", dtype="bfloat16", shape=(15_000,))]
    shard = {"samples": SHARD_SAMPLES, "rejects": 0, "tokens": SHARD_SAMPLES * SAMPLE_TOKENS}
    tokens = samples * SAMPLE_TOKENS
    plan = Plan(
        id="1" * 32,
        identity={},
        origin={},
        fields=speccache.Recipe(fields, {}).stored_fields(),
        codec=Codec(),
        target=None,
        tokenizer=None,
        has_head=False,
        shard_tokens=shard["tokens"],
        forward_tokens=8192,
        totals=Totals(samples=samples, tokens=tokens, supervised_tokens=tokens, rejected=0),
        generates=False,
        planned_bytes=shards * SHARD_BYTES,
        bytes_are_upper_bound=False,
        input_counts={},
        input_reject_reasons={},
        input_warnings=(),
        shards=tuple(PlannedShard(prompts=f"{n:032x}", **shard) for n in range(shards)),
    ).with_window(True)
    lengths = pa.array(np.full(samples, SAMPLE_TOKENS, np.uint32))
    ids = pa.array(np.arange(samples) + 10**12).cast(pa.utf8())
    columns = [ids, pa.repeat("some-source", samples), lengths, lengths]
    with store.stage(paths.prepared_attachment(plan.id, paths.INDEX)) as staged:
        with pa.ipc.new_file(staged.stream, PLANNED_SCHEMA) as writer:
            writer.write_batch(pa.record_batch(columns, schema=PLANNED_SCHEMA))
        entry = staged.entry().model_copy(update={"path": paths.INDEX})
        staged.publish()
    planned = PlannedFiles(files=(entry,), raw_bytes=(SHARD_BYTES,) * shards)
    store.publish(paths.planned_files(plan.id), seal(planned))
    store.publish(paths.PLAN, seal(plan))
    for name in (paths.SHARDS, paths.SUMMARIES):
        (root / name).mkdir()
    # The window starts full, so that every shard that is captured takes an eviction.
    for number in shard_order(shards, 0)[: shards // 10 - shards // 2000].tolist():
        put_shard(root, number)


def put_shard(root: Path, number: int) -> None:
    (root / paths.summary(number)).touch()
    (root / paths.shard(number)).touch()
    os.truncate(root / paths.shard(number), SHARD_BYTES)


@contextlib.contextmanager
def described(store: LocalStore, plan: Plan, number: int) -> Iterator[SimpleNamespace]:
    CountingStore.counts["open"] += DESCRIPTION_READS
    header = SimpleNamespace(samples=SHARD_SAMPLES)
    yield SimpleNamespace(
        file=SimpleNamespace(size=SHARD_BYTES), description=SimpleNamespace(header=header)
    )


@contextlib.contextmanager
def capturing(root: Path, plan: Plan, rank: Rank) -> Iterator[WindowCapture]:
    store = CountingStore(str(root))
    log = RunLog(store, rank, {}, 1800)
    log.start()
    budget = find_budget(store, Window(plan.planned_bytes // 10), plan, None)
    with contextlib.closing(
        WindowCapture(store, plan, budget, rank, log, speccache.Reporter())
    ) as capture:
        yield capture
    log.stop(None)


def simulate(root: Path, ranks: int, seconds: float) -> dict[str, float]:
    plan, stop, done = folder.read_plan(LocalStore(str(root))), threading.Event(), Counter[str]()

    def capture(rank: Rank) -> None:
        with capturing(root, plan, rank) as window:
            for number in window.shards(lambda: False):
                if number is not None:
                    time.sleep(CAPTURE_SECONDS)
                    put_shard(root, number)
                    done["captured"] += 1

    def train(rank: Rank) -> None:
        file = FollowerFile.of(cache, "trainer", rank)
        with Follower(cache, file, 0, 64, 0, lambda *_: None, None) as follower:
            for group in range(len(group_bounds(len(plan.shards), 64)) - 1):
                while follower.samples(group) is None:
                    follower.wait()
                if stop.wait(64 * TRAIN_SECONDS / ranks):
                    break
                follower.move_to(group + 1)
            file.is_released = True
            file.write(0, 0, 0, waiting=False)

    def start(work: Any) -> list[threading.Thread]:
        threads = [threading.Thread(target=work, args=[Rank(n, ranks)]) for n in range(ranks)]
        for thread in threads:
            thread.start()
        return threads

    with mock.patch.object(coordinator, "open_shard", described):
        threads = start(capture)
        cache, _ = open_followed(root, None)
        cache.store = cache.watch._store = CountingStore(str(root))
        threads += start(train)
        while not done["captured"]:
            time.sleep(0.1)
        before, captured = CountingStore.counts.total(), done["captured"]
        cpu = time.process_time()
        time.sleep(seconds)
        figures = {
            "operations": (CountingStore.counts.total() - before) / seconds,
            "shards": (done["captured"] - captured) / seconds,
            "cores": (time.process_time() - cpu) / seconds,
        }
        stop.set()
        for thread in threads:
            thread.join()
    return figures


def memory(root: Path, side: str) -> int:
    """Return what one rank's process takes, beyond its imports."""
    loader_class, before = speccache.Loader, peak_bytes()
    if side == "trainer":
        loader = loader_class(speccache.Dataset(root, follow=True), 4, rank=0, world_size=64)
        len(loader)
    else:
        plan = folder.read_plan(LocalStore(str(root)))
        stand_in = mock.patch.object(coordinator, "open_shard", described)
        with stand_in, capturing(root, plan, Rank(0, 64)) as window:
            window.longest_shard()
            time.sleep(1)
    return peak_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 32, 64], help="on each side")
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory() as name:
            make_plan(Path(name), 50_000)
            found = in_new_process(simulate, Path(name), ranks, arguments.seconds)
        print(
            f"100 TB, {ranks} + {ranks} ranks: {found['operations']:.0f} file operations a second, "
            f"{found['operations'] / (2 * ranks):.1f} for each rank, while {found['shards']:.1f} "
            f"shards a second are captured. All ranks together take {found['cores']:.2f} cores."
        )
    for shards in (5_000, 50_000):
        with tempfile.TemporaryDirectory() as name:
            make_plan(Path(name), shards)
            capture, trainer = (
                in_new_process(memory, Path(name), s) for s in ("capture", "trainer")
            )
        print(
            f"{shards * SHARD_BYTES / 1e12:.0f} TB, {shards * SHARD_SAMPLES:,} samples: the "
            f"capture's rank 0 takes {capture / 1e6:.0f} MB, and a trainer's rank "
            f"{trainer / 1e6:.0f} MB."
        )


if __name__ == "__main__":
    main()
