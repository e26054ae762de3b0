"""What a batch holds, and whose memory it is."""

import gc
import os
import shutil
import threading

import numpy as np
import pytest
import torch

import speccache
from speccache import DamagedCacheError, Dataset, Field, Loader, UsageError
from speccache.loading.memory import BufferPool
from tests.support import caches
from tests.support.batches import assert_same_batch, epoch_of, flat, numbered_prompts, numbers_in
from tests.support.caches import flip_bit, make_head, make_values, same_bits, write_cache

FIELDS = [
    *caches.hidden(layers=(0, 2, 3), width=64),
    *caches.topk(),
    Field(name="routed_experts", dtype="int8", shape=(2, 2)),
    Field(name="score", dtype="float16"),
    Field(name="flag", dtype="bool"),
]
PROMPTS = numbered_prompts([5, 1024, 3, 300, 257, 1, 600, 256])


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    write_cache(folder, PROMPTS, FIELDS, shard_tokens=1000)
    return folder


def written(number, stop=None):
    """A sample as it was given to the Writer."""
    prompt = PROMPTS[number]
    values = make_values(FIELDS, prompt)
    values["topk_ids"][values["topk_logprobs"] == -torch.inf] = 0
    values["topk_logprobs"] = values["topk_logprobs"].float()
    values["routed_experts"] = values["routed_experts"].to(torch.int8)
    sample = {
        "input_ids": torch.tensor(prompt.input_ids),
        "loss_mask": torch.tensor(prompt.loss_mask),
        **{name: values[name] for name in [*list(values)[:-2], "flag", "score"]},
    }
    return {name: tensor[:stop] for name, tensor in sample.items()}


@pytest.mark.parametrize("max_length", [None, 270])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 3},
        {"max_tokens": 1100},
        {"max_tokens": 1100, "cp_size": 3},
    ],
)
def test_batches_are_those_of_collate_and_pack_in_fresh_and_in_reused_memory(
    cache, options, max_length
):
    loader, seen = Loader(Dataset(cache), max_length=max_length, prefetch=1, **options), []
    for _ in range(3):
        for batch in loader:
            seen += numbers_in(batch)
            samples = [written(number, max_length) for number in numbers_in(batch)]
            if "batch_size" in options:
                assert_same_batch(batch, speccache.collate(samples))
            else:
                assert_same_batch(batch, speccache.pack(samples, cp_size=options.get("cp_size")))
                assert batch["input_ids"].shape[1] <= 1100
            for name, tensor in batch.items():
                assert (tensor.movedim(2, 0) if name == "aux_hidden" else tensor).is_contiguous()
                tensor.fill_(1)
    assert sorted(seen) == sorted(3 * list(range(8)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_final_state_derived_from_before_the_norm_is_normed(tmp_path, dtype):
    fields = [caches.hidden(dtype)[0], Field(name="last_hidden_prenorm", dtype=dtype, shape=(8,))]
    write_cache(tmp_path, PROMPTS[:3], fields, head=make_head())
    dataset = Dataset(tmp_path, layers=[2, "final"])
    (batch,) = Loader(dataset, shuffle=False)
    assert_same_batch(batch, speccache.collate(list(dataset)))
    assert not torch.equal(batch["last_hidden"], batch["last_hidden_prenorm"])


@pytest.mark.parametrize(
    "keep",
    [
        lambda tensor: tensor,
        lambda tensor: tensor[0, 1:].detach(),
        lambda tensor: tensor.view(torch.int16).numpy()[:, ::2],
        lambda tensor: torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()),
    ],
)
def test_no_part_of_a_batch_that_is_held_is_overwritten(cache, keep):
    loader = Loader(Dataset(cache), 2, prefetch=1)
    held = []
    for batch in loader:
        part = keep(batch["aux_hidden"])
        held.append((part, torch.as_tensor(part).clone()))
    for _ in range(3):
        epoch_of(loader)
    assert all(same_bits(torch.as_tensor(part), copy) for part, copy in held)


def test_memory_that_is_let_go_is_used_again():
    # At this size, fresh memory comes from the kernel, zeroed.
    pool, shape = BufferPool(spares=1), (40 << 20,)
    pool.empty("x", shape, np.dtype(np.uint8))[:8] = 7
    again = pool.empty("x", shape, np.dtype(np.uint8))
    assert again[:8].tolist() == [7] * 8 and again.ctypes.data % 64 == 0
    assert pool.empty("x", shape, np.dtype(np.uint8))[:8].tolist() == [0] * 8


@pytest.mark.parametrize(
    ("selection", "max_length", "share"),
    [({}, None, 1), ({"layers": [2], "fields": "aux"}, None, 1 / 4), ({}, 256, 1 / 4)],
)
def test_a_selection_reads_about_its_share(tmp_path, monkeypatch, selection, max_length, share):
    write_cache(tmp_path, numbered_prompts([1024] * 2), FIELDS[:2])
    loader, sizes = Loader(Dataset(tmp_path, **selection), max_length=max_length), []
    for name, size_of in (("pread", int), ("preadv", lambda parts: sum(map(len, parts)))):
        monkeypatch.setattr(f"os.{name}", counting(getattr(os, name), size_of, sizes))
    epoch_of(loader)
    assert sum(sizes) / (2 * 1024 * 4 * 64 * 2) == pytest.approx(share, rel=0.06)


def counting(read, size_of, sizes):
    return lambda file, what, at: sizes.append(size_of(what)) or read(file, what, at)


def test_damage_is_raised_at_its_step_and_the_place_stays_before_it(cache, tmp_path):
    copy = shutil.copytree(cache, tmp_path / "copy")
    state = bytes(written(4)["aux_hidden"][200, 1].clone().untyped_storage())
    (shard,) = [path for path in copy.glob("shards/*") if state in path.read_bytes()]
    flip_bit(shard, shard.read_bytes().index(state))
    loader, seen = Loader(Dataset(copy), 2, shuffle=False), []
    with pytest.raises(DamagedCacheError, match=r"sample 4 \('s4'\): aux_hidden.2 fails"):
        for batch in loader:
            seen += numbers_in(batch)
    assert seen == [0, 1, 2, 3]
    mended = Loader(Dataset(cache), 2, shuffle=False)
    mended.load_state_dict(loader.state_dict())
    assert flat(epoch_of(mended)) == [4, 5, 6, 7]


def test_reading_runs_ahead_by_no_more_than_asked_and_ends_with_the_pass(dataset, monkeypatch):
    read, started = Dataset._read_into, threading.Semaphore(0)
    monkeypatch.setattr(Dataset, "_read_into", lambda *given: (started.release(), read(*given)))
    batches = iter(Loader(dataset, 2, prefetch=3))
    next(batches)
    assert all(started.acquire(timeout=60) for _ in range(2 * (1 + 3)))
    del batches
    gc.collect()
    assert not started.acquire(blocking=False)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("speccache")]


def test_every_key_goes_to_the_device(dataset):
    batch = next(iter(Loader(dataset, max_tokens=50, device="meta")))
    assert len(batch) == 8 and {tensor.device.type for tensor in batch.values()} == {"meta"}


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_missing_gpu_is_named(dataset, monkeypatch, options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match="needs a GPU"):
        Loader(dataset, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("pin_memory", [True, False])
def test_batches_reach_a_busy_gpu_whole(cache, pin_memory):
    copies = []
    for batch in Loader(Dataset(cache), 1, False, device="cuda", pin_memory=pin_memory):
        torch.cuda._sleep(20_000_000)
        copies.append({name: tensor.clone() for name, tensor in batch.items()})
    for number, batch in enumerate(copies):
        assert all(tensor.is_cuda for tensor in batch.values())
        on_host = {name: tensor.cpu() for name, tensor in batch.items()}
        assert_same_batch(on_host, speccache.collate([written(number)]))


@pytest.mark.cuda
def test_pinned_batches_are_pinned_in_every_key(dataset):
    batch = next(iter(Loader(dataset, max_tokens=50, pin_memory=True)))
    assert all(tensor.is_pinned() for tensor in batch.values())
