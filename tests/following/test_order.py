"""The order under `shuffle_shards`, on finished caches."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import speccache
from speccache import Dataset, Loader, Prompt, UsageError
from speccache.format.shard_order import shard_order
from tests.following import reference
from tests.support.caches import write_cache

COUNT = 47


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Every token of a sample is its number, and about four samples make a shard."""
    folder = tmp_path_factory.mktemp("order")
    lengths = np.random.default_rng(0).integers(1, 12, COUNT)
    prompts = [
        Prompt(f"s{n}", np.full(length, n), np.ones(length, bool), source="ab"[n % 2])
        for n, length in enumerate(lengths)
    ]
    write_cache(folder, prompts, shard_tokens=22)
    return Dataset(folder, fields=())


def numbers(batch):
    if "attention_mask" in batch:
        return batch["input_ids"][:, 0].tolist()
    return batch["input_ids"][0, batch["cu_seqlens"][:-1].long()].tolist()


def shards_of(dataset):
    counts = [shard.samples for shard in dataset.manifest.shards]
    return [shard for shard, count in enumerate(counts) for _ in range(count)]


@pytest.mark.parametrize("count", [1, 2, 3, 7, 64, 1000])
def test_the_shards_come_as_the_specification_says(count):
    for epoch in range(3):
        assert shard_order(count, epoch).tolist() == reference.shard_order(count, epoch)
        assert sorted(shard_order(count, epoch)) == list(range(count))


def test_each_group_has_a_shard_from_every_part_of_the_data():
    for epoch in range(3):
        for group in shard_order(1024, epoch).reshape(-1, 16):
            assert sorted(group // 64) == list(range(16))
    assert set(shard_order(1024, 0)[:16]) != set(shard_order(1024, 1)[:16])


def test_samples_are_shuffled_within_their_group_of_shards(dataset):
    shards, loader = shards_of(dataset), Loader(dataset, 1, shuffle_shards=4)
    for epoch in range(2):
        order = (n for batch in list(map(numbers, loader)) for n in batch)
        for group in reference.groups(shards[-1] + 1, epoch, 4):
            members = [n for shard in group for n in range(COUNT) if shards[n] == shard]
            taken = list(itertools.islice(order, len(members)))
            assert sorted(taken) == sorted(members)
            assert taken != members
    other_seed = Loader(dataset, 1, seed=1, shuffle_shards=4)
    assert list(map(numbers, other_seed)) != list(
        map(numbers, Loader(dataset, 1, shuffle_shards=4))
    )


@settings(max_examples=40)
@given(
    size=st.sampled_from([{"batch_size": n} for n in (1, 3, 8)] + [{"max_tokens": 25}]),
    grouped=st.booleans(),
    drop_last=st.booleans(),
    shuffle_shards=st.sampled_from([1, 3, 64]),
    world_size=st.integers(1, 5),
    stop=st.integers(0, 12),
)
def test_ranks_take_equal_steps_and_resume_exactly(
    dataset, size, grouped, drop_last, shuffle_shards, world_size, stop
):
    options = size | {"group_by_length": grouped, "drop_last": drop_last, "threads": 1}
    options |= {"shuffle_shards": shuffle_shards, "world_size": world_size}
    epochs, states = [], []
    for rank in range(world_size):
        loader = Loader(dataset, rank=rank, **options)
        states.append([loader.state_dict()])
        epochs.append([])
        for batch in loader:
            epochs[-1].append(numbers(batch))
            states[-1].append(json.loads(json.dumps(loader.state_dict())))
        assert len(epochs[-1]) == len(Loader(dataset, rank=rank, **options))
    assert all(own == states[0] for own in states)

    batches = [batch for step in zip(*epochs, strict=True) for batch in step]
    seen = Counter(itertools.chain(*batches))
    if drop_last:
        assert max(seen.values()) == 1
        assert COUNT - len(seen) < world_size * size.get("batch_size", 25)
    else:
        assert seen.keys() == set(range(COUNT))
        # A sample repeats only where the last step has fewer samples than ranks.
        assert seen.total() == COUNT or all(len(batch) == 1 for batch in batches[-world_size:])
        assert seen.total() - COUNT < world_size
    if "max_tokens" in size:
        assert all(dataset.lengths[batch].sum() <= 25 for batch in batches)
    elif drop_last:
        assert {len(batch) for batch in batches} == {size["batch_size"]}

    stop, rank = min(stop, len(epochs[0]) - 1), world_size - 1
    resumed, skipped = (Loader(dataset, rank=rank, **options) for _ in range(2))
    resumed.load_state_dict(states[0][stop])
    skipped.set_epoch(0, step=stop)
    assert list(map(numbers, resumed)) == list(map(numbers, skipped)) == epochs[rank][stop:]


def test_a_state_resumes_on_other_ranks_with_the_samples_that_are_left(dataset):
    first = [Loader(dataset, 2, shuffle_shards=3, rank=n, world_size=3) for n in range(3)]
    seen = [n for loader in first for b in itertools.islice(loader, 4) for n in numbers(b)]
    resumed = Loader(dataset, 5, shuffle_shards=3)
    resumed.load_state_dict(first[0].state_dict())
    assert sorted(seen + [n for batch in resumed for n in numbers(batch)]) == list(range(COUNT))


@pytest.mark.parametrize("size", [7, 8, 9])
def test_a_pass_that_has_given_all_its_steps_is_over(dataset, size):
    loader = Loader(dataset, size, shuffle_shards=1, drop_last=True)
    list(itertools.islice(iter(loader), len(loader)))
    next(iter(loader))
    assert loader.epoch == 1


def test_a_state_of_another_order_is_refused(dataset):
    state = Loader(dataset, shuffle_shards=3).state_dict()
    for other in (None, 4):
        with pytest.raises(UsageError, match=f"shuffle_shards was 3 and is {other}"):
            Loader(dataset, shuffle_shards=other).load_state_dict(state)
    with pytest.raises(UsageError, match="not one of this order"):
        Loader(dataset, shuffle_shards=3).load_state_dict(state | {"group": 99})


def test_views_weights_and_several_caches_keep_their_meaning(dataset):
    views = [dataset.subset(slice(0, 10)), dataset.subset(slice(30, None))]
    loader = pickle.loads(pickle.dumps(Loader(views, 3, weights=[2, 1], shuffle_shards=2)))
    seen = Counter(n for batch in loader for n in numbers(batch))
    assert seen == dict.fromkeys(range(10), 2) | dict.fromkeys(range(30, COUNT), 1)


def test_first_shards_is_the_first_group(dataset):
    shards = shards_of(dataset)
    group = reference.groups(shards[-1] + 1, 0, 4)[0]
    assert dataset.first_shards(4).indices.tolist() == [
        n for n in range(COUNT) if shards[n] in group
    ]


def test_sorted_data_is_mixed_about_as_well_as_by_a_full_shuffle(tmp_path):
    """Eight sources lie one after another. The measure is a batch's distance from their shares."""
    prompts = [Prompt(f"s{n}", np.array([n // 256]), np.ones(1, bool)) for n in range(2048)]
    write_cache(tmp_path, prompts, [], shard_tokens=16)
    dataset = speccache.Dataset(tmp_path)

    def distance(**options):
        counts = [
            torch.bincount(b["input_ids"][:, 0], minlength=8)
            for b in Loader(dataset, 64, **options)
        ]
        return (torch.stack(counts) / 64 - 1 / 8).abs().sum(1).mean() / 2

    assert distance(shuffle_shards=16) < 1.1 * distance()
    assert distance(shuffle_shards=1) > 3 * distance()
