"""How a batch is divided into forwards, and what happens between two of them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import speccache
from speccache.capturing.topk_policy import best_first
from speccache_forward import make_producer, pack_sizes
from speccache_forward.pack_sizes import consecutive_packs, even_packs
from speccache_forward.prefixes import PrefixTree
from speccache_forward.sharding import ShardedRunner
from tests.families.tiny import save_tiny
from tests.support.caches import files_of
from tests.support.models import save_rows
from tests.support.ranks import capture_on_ranks

BATCHES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), max_size=25)


def tree_of(samples, shares=True):
    return PrefixTree([np.array(ids) for ids in samples], shares=shares)


def prefixes_of(samples):
    return [tuple(ids[: n + 1]) for ids in samples for n in range(len(ids))]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(samples=BATCHES, budget=st.integers(1, 40))
def test_each_sample_is_in_one_pack_and_each_prefix_has_one_row(samples, budget):
    packs = list(even_packs(tree_of(samples), budget))
    assert sorted(n for pack in packs for n in pack.numbers) == list(range(len(samples)))
    for pack in packs:
        rows = {}
        prefixes = prefixes_of(samples[n] for n in pack.numbers)
        assert pack.row_of_token().tolist() == [rows.setdefault(p, len(rows)) for p in prefixes]
        assert (pack.rows, pack.tokens) == (len(rows), len(prefixes))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(samples=BATCHES, budget=st.integers(1, 40))
def test_the_first_versions_packs_are_runs_that_fit_without_the_shared_prefix(samples, budget):
    expected = []
    for number, ids in enumerate(samples):
        held = set(prefixes_of(samples[n] for n in expected[-1])) if expected else set()
        own = set(prefixes_of([ids]))
        if expected and len(held | own) - len(held & own) <= budget:
            expected[-1].append(number)
        else:
            expected.append([number])
    assert [pack.numbers for pack in consecutive_packs(tree_of(samples), budget)] == expected


@pytest.mark.parametrize("cut", [even_packs, consecutive_packs])
def test_a_prefix_longer_than_a_pack_is_still_shared_within_bounds(cut):
    def packs(prefix, own):
        ids = [np.r_[np.zeros(prefix, int), np.full(own, n + 1)] for n in range(20)]
        return [len(pack.numbers) for pack in cut(tree_of(ids), 1000)]

    assert packs(0, 200) == [5] * 4
    assert max(packs(2000, 200)) == 5 and len(packs(2000, 200)) <= 5
    assert packs(10_000, 10) == [3] * 6 + [2]


@pytest.mark.parametrize("count", [70, 200, 3000])
def test_packs_are_even_and_few_values_wait_for_an_earlier_sample(count):
    lengths = np.random.default_rng(count).lognormal(5.2, 0.9, count).astype(int).clip(1, 7000)
    packs = list(even_packs(tree_of(map(np.zeros, lengths), shares=False), 8192))
    rows = [pack.rows for pack in packs]
    assert max(rows) <= 8192 * 9 / 8 and np.mean(rows) / max(rows) > 0.95
    for done in range(len(packs)):
        due = min(n for pack in packs[done:] for n in pack.numbers)
        assert sum(max(pack.numbers) > due for pack in packs[:done]) <= 2


def check_share_at_the_end():
    close = ShardedRunner.close

    def noting(runner):
        # Rank 0 runs its larger shard first, beside rank 1's 90 rows.
        expected = [(80 + 30) / (90 + 30), 1.0][torch.distributed.get_rank()]
        assert runner.useful_share() == expected
        close(runner)

    ShardedRunner.close = noting


def test_sharded_ranks_know_how_much_they_wait(tmp_path, model):
    rows = [
        {"input_ids": [5 + n] * length, "loss_mask": [1] * length}
        for n, length in enumerate([30, 90, 80])
    ]
    job = {"model": model, "data": save_rows(tmp_path / "rows.jsonl", rows), "device": "cpu"}
    job |= {"out": tmp_path / "cache", "shard_tokens": 1, "fsdp": 2}
    assert capture_on_ranks(2, setup=check_share_at_the_end, **job) == ["done"] * 2


def small_packs():
    pack_sizes.PACK_TOKENS["cpu"] = 100


def test_samples_keep_their_order_and_values_on_any_ranks(tmp_path, model, monkeypatch):
    lengths = [60, 70, 20, 50, 15, 40, 30, 95, 5, 45, 45, 8]
    rows = [
        {"input_ids": list(range(5 + n, 5 + n + length)), "loss_mask": [1] * length}
        for n, length in enumerate(lengths)
    ]
    job = {"model": model, "data": save_rows(tmp_path / "rows.jsonl", rows), "device": "cpu"}
    job |= {"fields": "aux,last,topk", "shard_tokens": 290}
    first = next(even_packs(tree_of(row["input_ids"] for row in rows[:7]), 100))
    assert first.numbers == [0, 2]
    monkeypatch.setitem(pack_sizes.PACK_TOKENS, "cpu", 100)
    packed = speccache.capture(out=tmp_path / "packed", **job)
    single = speccache.capture(out=tmp_path / "single", engine_options={"pack": False}, **job)
    assert packed.digest == single.digest
    outcomes = capture_on_ranks(2, out=tmp_path / "sharded", fsdp=2, setup=small_packs, **job)
    assert outcomes == ["done"] * 2
    assert files_of(tmp_path / "sharded") == files_of(tmp_path / "packed")


class HostReads(TorchFunctionMode):
    """Notes the calls that would wait for a GPU, except on the loss mask, which is on the host."""

    NAMES = frozenset(
        {"__bool__", "__float__", "__int__", "__index__", "cpu", "equal", "item", "masked_select"}
        | {"nonzero", "numpy", "tolist", "unique", "new_tensor"}
    )

    def __init__(self, masks):
        super().__init__()
        self.calls, self.masks = [], masks

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name in self.NAMES and not (name == "nonzero" and len(args[0]) + 1 in self.masks):
            self.calls.append(name)
        return function(*args, **kwargs or {})


def three_forwards(folder, family, device):
    """Return a loaded producer, and a batch of two packs that share prefixes and a long sample."""
    size = pack_sizes.PACK_TOKENS[device]
    options = {"model": save_tiny(folder, family), "device": device, "fields": "aux,last,topk"}
    producer = make_producer(speccache.CaptureSettings(data="unused", out="unused", **options))
    producer.load()
    samples = [np.r_[[7, 8, 9], np.full(size // 2 - 9, 10 + n)] for n in range(4)]
    samples.append(np.full(size, 5))
    return producer, [speccache.Prompt(str(n), ids, ids > 0) for n, ids in enumerate(samples)]


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_nothing_reads_the_device_between_forwards(tmp_path, monkeypatch, family):
    monkeypatch.setitem(pack_sizes.PACK_TOKENS, "cpu", 100)
    producer, batch = three_forwards(tmp_path, family, "cpu")
    with HostReads(masks={88, 100}) as reads:
        assert len(list(producer.forward(batch))) == len(batch)
    assert reads.calls == []


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_nothing_waits_for_the_gpu_between_forwards(tmp_path, family):
    producer, batch = three_forwards(tmp_path, family, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(values["topk_ids"].is_cuda for values in producer.forward(batch))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    row=st.lists(st.sampled_from([-np.inf, -1.0, -0.0, 0.0, 2.0]), min_size=1, max_size=90),
    count=st.integers(1, 50),
)
def test_ties_go_to_the_lower_id(row, count):
    ids, _ = best_first(torch.tensor([row, row[::-1]], dtype=torch.bfloat16), count)
    for found, values in zip(ids.tolist(), (row, row[::-1]), strict=True):
        assert found == sorted(range(len(row)), key=lambda n: -values[n])[:count]
