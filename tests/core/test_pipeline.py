"""The write path's stages run beside each other, within their bounds, and fail together."""

import errno
import itertools
import threading

import numpy as np
import pytest
import torch

import speccache
from speccache import CaptureError, Dataset, Writer
from speccache.storage import local, open_store, remote
from speccache.writing import coded_shard, host_memory, pipeline, shard_sink, shard_writer
from speccache.writing.publisher import MAX_STAGED_SHARDS, Publisher, count_staged_shards
from tests.support import caches
from tests.support.caches import (
    files_of,
    hidden,
    make_prompts,
    make_values,
    same_bits,
    write_cache,
)

RECIPE = speccache.Recipe(hidden(), {}, target=caches.TARGET)
PROMPTS = make_prompts([4] * 12)


def before(monkeypatch, owner, name, step):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (step(*a), original(*a, **k))[1])


def before_publishing(monkeypatch, step):
    def for_shards(file):
        if file.path.startswith("shards/"):
            step(int(file.path[7:13]))

    before(monkeypatch, local._LinkedFile, "publish", for_shards)


def lead_over_a_slow_disk(monkeypatch, folder, prompts, recipe):
    """The most forwards that the producer gets ahead, if none is stored before it has to wait."""
    monkeypatch.setattr(pipeline, "_LEAST_QUEUE_BYTES", 0)
    is_full, stored, leads = threading.Event(), [], []
    before(monkeypatch, pipeline.Pipeline, "_waiting", lambda _: is_full.set())
    before(
        monkeypatch,
        shard_writer.ShardWriter,
        "_add_record",
        lambda *a: (is_full.wait(60), stored.append(1)),
    )
    with Writer(folder, prompts, recipe) as writer:
        for number, (prompt,) in enumerate(writer.batches()):
            leads.append(number - len(stored))
            writer.write(prompt, make_values(recipe.fields, prompt))
    return max(leads)


def published(folder):
    return sorted(int(path.stem) for path in folder.glob("shards/*"))


def test_shards_are_published_at_once_and_no_more_than_five_are_staged(tmp_path, monkeypatch):
    write_cache(tmp_path / "plain", PROMPTS, shard_tokens=4)
    # None of the first five is published until all are finished, and the sixth wants room.
    barrier, rooms, staged = threading.Barrier(MAX_STAGED_SHARDS + 1), itertools.count(), []
    before_publishing(monkeypatch, lambda n: n < MAX_STAGED_SHARDS and barrier.wait(60))
    before(
        monkeypatch,
        Publisher,
        "await_room",
        lambda _: next(rooms) == MAX_STAGED_SHARDS and barrier.wait(60),
    )
    before(
        monkeypatch,
        shard_writer.ShardWriter,
        "open",
        lambda shard, _: staged.append(len(staged) + 1 - len(published(tmp_path / "cache"))),
    )
    write_cache(tmp_path / "cache", PROMPTS, shard_tokens=4)
    assert max(staged) == MAX_STAGED_SHARDS
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "plain")


@pytest.mark.parametrize(("room", "ranks", "count"), [(10**6, 8, 5), (4800, 8, 3), (100, 1, 1)])
def test_a_small_tmpdir_gets_fewer_shards(monkeypatch, room, ranks, count):
    monkeypatch.setattr(remote.RemoteStore, "staging_room", lambda store: room)
    assert count_staged_shards(open_store("memory://any"), 100, ranks) == count


def test_a_producer_may_reuse_its_buffers(tmp_path, monkeypatch):
    release = threading.Event()
    before(monkeypatch, shard_sink.ShardSink, "check", lambda *a: release.wait(60))
    buffers = make_values(hidden(), PROMPTS[0])
    with Writer(tmp_path, PROMPTS, RECIPE) as writer:
        for prompt in itertools.chain.from_iterable(writer.batches()):
            for name, tensor in make_values(hidden(), prompt).items():
                buffers[name].copy_(tensor)
            writer.write(prompt, buffers)
        # Nothing has been stored yet: the loop ran beside the writing, not behind it.
        release.set()
    for sample, prompt in zip(Dataset(tmp_path), PROMPTS, strict=True):
        assert same_bits(sample["aux_hidden"], make_values(hidden(), prompt)["aux_hidden"])


def test_a_slow_disk_holds_the_producer_back_four_forwards_ahead(tmp_path, monkeypatch):
    fields, prompts = hidden(width=1024), make_prompts([16] * 20)
    recipe = speccache.Recipe(fields, {}, target=caches.TARGET, forward_tokens=17)
    monkeypatch.setattr(host_memory, "_LEAST_POOLED_BYTES", 0)
    assert lead_over_a_slow_disk(monkeypatch, tmp_path, prompts, recipe) == 4
    for sample, prompt in zip(Dataset(tmp_path), prompts, strict=True):
        assert same_bits(sample["last_hidden"], make_values(fields, prompt)["last_hidden"])


def test_lent_memory_never_overlaps_and_grows_for_a_large_sample(monkeypatch):
    monkeypatch.setattr(host_memory, "_LEAST_POOLED_BYTES", 100)
    random, leases = np.random.default_rng(0), []

    def release_one():
        mark, lease = leases.pop(random.integers(len(leases)))
        assert (lease.buffer == mark).all()
        lease.release()

    memory = host_memory.HostMemory(4096, threading.Lock)
    monkeypatch.setattr(memory._changed, "wait", release_one)
    for number in range(1000):
        lease = memory.take(6000 if number == 500 else int(random.integers(1, 1500)))
        lease.buffer[:] = number % 251
        leases.append((number % 251, lease))
        held = sum(len(lease.buffer) for _, lease in leases)
        assert held <= memory.capacity == (4096 if number < 500 else 16384)


STAGES = {
    "check": (shard_sink.ShardSink, "check"),
    "encode": (coded_shard.CodedShardWriter, "_encode"),
    "hash": (shard_writer.ShardWriter, "_hash_columns"),
    "open": (shard_writer.ShardWriter, "open"),
    "append": (shard_writer.ShardWriter, "_add_record"),
    "finish": (shard_writer.ShardWriter, "finish"),
    "publish": None,
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_in_any_stage_wakes_the_producer_and_keeps_earlier_shards(tmp_path, stage):
    options = {"shard_tokens": 4, "codec": "lossless"}

    def fail_at_three(number):
        if number == 3:
            raise OSError(errno.EIO, "the disk broke")

    with pytest.MonkeyPatch.context() as patch:
        # The queue holds two samples, so the producer is waiting when the failure comes.
        patch.setattr(pipeline, "_LEAST_QUEUE_BYTES", 0)
        patch.setattr(pipeline, "_USUAL_FORWARD_TOKENS", 1)
        if stage == "publish":
            before_publishing(patch, fail_at_three)
        elif stage == "check":
            before(patch, *STAGES[stage], lambda _, s: fail_at_three(int(s.prompt.id[1:])))
        else:
            before(patch, *STAGES[stage], lambda shard, *a: fail_at_three(shard._number))
        with pytest.raises(CaptureError, match=r"the disk broke.*it resumes"):
            write_cache(tmp_path / "cache", PROMPTS, **options)
    kept = published(tmp_path / "cache")
    assert kept[:3] == [0, 1, 2] and 3 not in kept
    assert not list(tmp_path.glob("cache/runs/staging/*"))
    assert len(write_cache(tmp_path / "cache", PROMPTS, **options)) == 12 - len(kept)
    write_cache(tmp_path / "plain", PROMPTS, **options)
    assert files_of(tmp_path / "cache") == files_of(tmp_path / "plain")


def test_encoders_stay_near_a_stalled_file_and_its_failure_frees_them(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "rank_cores", lambda ranks: 1)
    checked, is_fifth, prepared = itertools.count(1), threading.Event(), []

    def stall_and_fail(*arguments):
        is_fifth.wait(60)
        raise OSError(errno.EIO, f"{len(prepared)} samples were ahead")

    before(
        monkeypatch, shard_sink.ShardSink, "check", lambda *a: next(checked) == 5 and is_fifth.set()
    )
    before(monkeypatch, coded_shard.CodedShardWriter, "prepare", lambda *a: prepared.append(1))
    before(monkeypatch, shard_writer.ShardWriter, "open", stall_and_fail)
    with pytest.raises(CaptureError, match="4 samples were ahead"):
        write_cache(tmp_path, PROMPTS, codec="lossless")


def test_ctrl_c_publishes_the_complete_shards_that_are_still_queued(tmp_path, monkeypatch):
    release = threading.Event()
    before(monkeypatch, shard_sink.ShardSink, "check", lambda *a: release.wait(60))

    def values(fields, prompt):
        if prompt.id == "s11":
            release.set()
            raise KeyboardInterrupt
        return make_values(fields, prompt)

    with pytest.raises(KeyboardInterrupt):
        write_cache(tmp_path, PROMPTS, values=values, shard_tokens=8)
    assert published(tmp_path) == [0, 1, 2, 3, 4]
    assert not list(tmp_path.glob("runs/staging/*"))


def test_a_second_ctrl_c_leaves_no_file_of_a_shard_that_waited_for_room(tmp_path, monkeypatch):
    is_waiting, release = threading.Event(), threading.Event()

    def interrupt(sink):
        is_waiting.wait(60)
        raise KeyboardInterrupt

    before(monkeypatch, Publisher, "await_room", lambda _: (is_waiting.set(), release.wait(60)))
    monkeypatch.setattr(shard_sink.ShardSink, "drain", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_cache(tmp_path, PROMPTS)
    release.set()
    for thread in threading.enumerate():
        if thread.name.startswith("speccache"):
            thread.join(60)
    assert not list(tmp_path.glob("runs/staging/*"))


def test_an_array_may_be_reversed_along_an_axis_of_one(tmp_path):
    def values(fields, prompt):
        made = {name: tensor.numpy() for name, tensor in make_values(fields, prompt).items()}
        return made | {"aux_hidden": made["aux_hidden"][:, ::-1]}

    fields = hidden("float32", layers=(0,))
    write_cache(tmp_path / "reversed", PROMPTS, fields, values=values)
    write_cache(tmp_path / "plain", PROMPTS, fields)
    assert files_of(tmp_path / "reversed") == files_of(tmp_path / "plain")


def test_the_default_device_does_not_matter(tmp_path):
    fields = [*hidden(), *caches.topk()]
    made = {prompt.id: make_values(fields, prompt) for prompt in PROMPTS}
    with torch.device("meta"):
        write_cache(tmp_path / "meta", PROMPTS, fields, values=lambda _, prompt: made[prompt.id])
    write_cache(tmp_path / "plain", PROMPTS, fields)
    assert files_of(tmp_path / "meta") == files_of(tmp_path / "plain")


def test_a_shard_that_has_lost_a_sample_is_never_published(tmp_path, monkeypatch):
    add, calls = shard_sink.ShardSink.add, itertools.count()
    monkeypatch.setattr(shard_sink.ShardSink, "add", lambda *a: next(calls) == 5 or add(*a))
    with pytest.raises(CaptureError, match="Shard 2 does not account for each of its inputs"):
        write_cache(tmp_path, PROMPTS, shard_tokens=8)
    assert published(tmp_path) == [0, 1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_screening_during_the_copy_rejects_what_the_full_check_does(tmp_path, dtype):
    fields, prompts = hidden(dtype, (-1, 2), width=37), make_prompts([5] * 60)
    rows = [np.nan, np.inf, -np.inf, 0.0, -0.0, 2.5, 60_000.0]

    def values(fields, prompt):
        made, number = make_values(fields, prompt), int(prompt.id[1:])
        channels = [slice(None), slice(3), number % 37][number % 3]
        made["aux_hidden"][number % 5, number % 2, channels] = rows[number % 7]
        return made

    for codec in ("raw", "lossless"):
        write_cache(
            tmp_path / codec, prompts, fields, values=values, codec=codec, max_reject_rate=1
        )
    raw, coded = (speccache.inspect(tmp_path / codec) for codec in ("raw", "lossless"))
    assert 20 < raw["samples"] < 40 and coded["digest"] == raw["digest"]
    rejects = [(tmp_path / codec / "rejects.jsonl").read_text() for codec in ("raw", "lossless")]
    assert rejects[0] == rejects[1]


def test_a_row_that_would_decode_to_zeros_stops_the_capture(tmp_path, monkeypatch):
    encode = coded_shard.ChunkEncoder.encode

    def lose_a_row(encoder, rows, quantised):
        encoded = encode(encoder, rows, quantised)
        rows["last_hidden"][149:] = 0
        return encoded

    monkeypatch.setattr(coded_shard.ChunkEncoder, "encode", lose_a_row)
    with pytest.raises(
        CaptureError, match="'s1' an all-zero state in last_hidden, first at token 149"
    ):
        write_cache(tmp_path, make_prompts([4, 300]), codec="int8", shard_tokens=4)
    assert published(tmp_path) == [0]
