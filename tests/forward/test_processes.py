"""Real processes: torchrun, gloo ranks, and signals."""

import json
import signal
import time
from contextlib import ExitStack

import pytest

import speccache
from tests.support.caches import files_of
from tests.support.commands import (
    LATE_GLOO_THREAD,
    finish,
    python,
    run,
    run_json,
    torchrun,
    torchrun_arguments,
)
from tests.support.models import conversations, save_model, save_rows

GLOO_RANK = """
import os, sys, torch.distributed as dist, speccache
model, data, out, rendezvous, world_size, rank = sys.argv[1:]
assert "RANK" not in os.environ
dist.init_process_group("gloo", f"file://{rendezvous}", world_size=int(world_size), rank=int(rank))
try:
    digests = [None] * int(world_size)
    manifest = speccache.capture(model=model, data=data, out=out, shard_tokens=150, device="cpu")
    dist.all_gather_object(digests, manifest.digest)
    assert set(digests) == {manifest.digest}
finally:
    dist.destroy_process_group()
"""
SHARDED_RANK = """
import sys, speccache
model, data, out = sys.argv[1:]
speccache.capture(model=model, data=data, out=out, shard_tokens=150, device="cpu", fsdp=2)
"""
# A test run that was started in the background passes on its deafness to Ctrl-C.
INTERRUPTIBLE = """
import signal, speccache.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
speccache.cli.main()
"""


def flags(model, data, out, shard_tokens=150):
    return [
        "capture",
        "--model",
        model,
        "--data",
        data,
        "--out",
        out,
        "--shard-tokens",
        shard_tokens,
        "--device",
        "cpu",
    ]


def shards_by_rank(cache):
    records = [json.loads(path.read_text()) for path in cache.glob("runs/*.json")]
    return {record["rank"]: record.get("shards", 0) for record in records}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, model, data):
    folder = tmp_path_factory.mktemp("alone")
    run(*flags(model, data, folder))
    return files_of(folder)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_gloo_ranks_give_one_processs_bytes(tmp_path, model, data, alone, world_size):
    script = GLOO_RANK + LATE_GLOO_THREAD
    arguments = ["-c", script, model, data, tmp_path / "cache", tmp_path / "meet", world_size]
    with ExitStack() as stack:
        for process in [
            stack.enter_context(python(*arguments, rank)) for rank in range(world_size)
        ]:
            finish(process)
    assert files_of(tmp_path / "cache") == alone
    written = shards_by_rank(tmp_path / "cache")
    assert sorted(written) == list(range(world_size)) and all(written.values())


@pytest.mark.parametrize(("stop", "ranks"), [(signal.SIGKILL, 2), (signal.SIGINT, 1)])
def test_a_stopped_capture_resumes_to_the_same_bytes(tmp_path, model, stop, ranks):
    data = save_rows(tmp_path / "rows.jsonl", conversations(400))
    command = flags(model, data, tmp_path / "cache", shard_tokens=300)
    with python("-c", INTERRUPTIBLE, *command) as process:
        while not (tmp_path / "cache/shards/000002.arrow").exists():
            assert process.poll() is None, process.communicate()
            time.sleep(0.005)
        process.send_signal(stop)
        _, stderr = finish(process, -stop if stop == signal.SIGKILL else 130)
    assert "Traceback" not in stderr
    assert stop == signal.SIGKILL or "run the same command again" in stderr
    with pytest.raises(speccache.IncompleteCacheError):
        speccache.Dataset(tmp_path / "cache")
    published = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/shards/*")}
    for record in tmp_path.glob("cache/runs/*.json"):
        record.unlink()

    if ranks == 1:
        report = run_json(*command)
    else:
        report = json.loads(torchrun(ranks, "-m", "speccache", *command, "--json")[0])
    written = shards_by_rank(tmp_path / "cache")
    assert len(written) == ranks and sum(written.values()) == report["shards"] - len(published)
    assert published == {path: path.stat().st_mtime_ns for path in published}
    run(*flags(model, data, tmp_path / "unbroken", shard_tokens=300))
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "unbroken")


def test_sharded_ranks_exit_cleanly_though_gloo_is_late(tmp_path, model, data):
    script = tmp_path / "capture.py"
    script.write_text(SHARDED_RANK + LATE_GLOO_THREAD)
    torchrun(2, script, model, data, tmp_path / "cache")
    assert shards_by_rank(tmp_path / "cache").keys() == {0, 1}


def test_two_torchrun_agents_shard_one_model(tmp_path, data):
    model = save_model(tmp_path / "model", "qwen3_moe")
    run(*flags(model, data, tmp_path / "alone"))
    command = [
        "-m",
        "speccache",
        *flags(model, data, tmp_path / "cache"),
        "--fsdp",
        2,
        "--ep",
        2,
        "--json",
    ]
    launch = [*torchrun_arguments(1), "--nnodes", 2]
    with (
        python(*launch, "--node-rank", 0, *command) as first,
        python(*launch, "--node-rank", 1, *command) as second,
    ):
        assert json.loads(finish(first)[0])["complete"] and finish(second)[0] == ""
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "alone")
