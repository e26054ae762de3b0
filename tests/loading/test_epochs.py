"""Which samples each rank gets, and going on from a saved place."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from speccache import Loader, UsageError
from speccache.loading.order import permutation
from speccache.loading.schedule import Batching
from tests.support.batches import NUMBERED, epoch_of, flat, numbers_in

COUNT = len(NUMBERED)
MODES = [
    {"batch_size": 1},
    {"batch_size": 4, "weights": {"a": 2.5, "c": 0.5}, "limit": 40},
    {"batch_size": 3, "group_by_length": True},
    {"max_tokens": 48},
    {"max_tokens": 48, "group_by_length": True, "cp_size": 2},
]


def ranks(dataset, world_size, state=None, **options):
    loaders = [Loader(dataset, rank=r, world_size=world_size, **options) for r in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def steps_of(loaders, count=None):
    """Return the ranks' batches, step by step. It fails unless all have equally many."""
    passes = [map(numbers_in, itertools.islice(loader, count)) for loader in loaders]
    return [batch for step in zip(*passes, strict=True) for batch in step]


@settings(max_examples=300)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=40),
    batching=st.builds(Batching, st.integers(1, 6), st.booleans(), st.booleans(), st.booleans()),
    world_size=st.integers(1, 7),
)
def test_any_schedule_is_even_whole_and_resumable(lengths, batching, world_size):
    lengths = np.minimum(lengths, batching.size) if batching.packed else np.array(lengths)

    def steps(start):
        order = permutation(len(lengths), 0)
        schedule = batching.schedule(order, lengths, start, world_size, (0, 0))
        by_rank = [[(b.tolist(), at) for b, at in schedule.steps(r)] for r in range(world_size)]
        return list(zip(*by_rank, strict=True))

    whole = steps(0)
    batches = [batch for step in whole for batch, _ in step]
    for batch in batches:
        assert 0 < (lengths[batch].sum() if batching.packed else len(batch)) <= batching.size
    counts = Counter(flat(batches))
    if batching.drop_last:
        assert set(counts.values()) <= {1}
        assert len(lengths) - len(counts) < world_size * batching.size
        assert batching.packed or all(len(batch) == batching.size for batch in batches)
    else:
        repeats = counts.total() - len(lengths)
        assert len(counts) == len(lengths) and repeats < world_size
        assert repeats == 0 or all(len(batch) == 1 for batch in batches)
    for done, step in enumerate(whole, 1):
        (place,) = {place for _, place in step}
        assert steps(place) == whole[done:]


@pytest.mark.parametrize("options", MODES)
def test_a_saved_place_resumes_exactly_and_into_the_next_epoch(dataset, options):
    unbroken = ranks(dataset, 2, **options)
    steps = len(unbroken[0])
    expected = steps_of(unbroken)
    assert len(expected) == 2 * steps
    following = steps_of(unbroken)
    assert following != expected
    for done in (0, 3, steps):
        before = ranks(dataset, 2, **options)
        passes = [iter(loader) for loader in before]
        head = [numbers_in(next(batches)) for _ in range(done) for batches in passes]
        assert before[0].state_dict() == before[1].state_dict()
        after = ranks(dataset, 2, json.loads(json.dumps(before[0].state_dict())), **options)
        for loader in after:
            loader.set_epoch(0)
        assert head + steps_of(after) == expected
        assert steps_of(after) == following


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize(("was", "now"), [(1, 3), (4, 1), (3, 2)])
def test_other_ranks_get_just_the_samples_that_are_left(dataset, options, was, now):
    expected = flat(steps_of(ranks(dataset, 1, **options)))
    before = ranks(dataset, was, **options)
    head = steps_of(before, 2)
    rest = steps_of(ranks(dataset, now, before[0].state_dict(), **options))
    repeats = -(COUNT - 2 * was) % now if options == {"batch_size": 1} else 0
    assert flat(head + rest) == expected + expected[:repeats]


def test_the_batch_size_may_change_with_the_ranks(dataset):
    expected = flat(epoch_of(Loader(dataset)))
    before = ranks(dataset, 4, batch_size=2)
    head = steps_of(before, 3)
    rest = steps_of(ranks(dataset, 2, before[0].state_dict(), batch_size=4))
    assert flat(head + rest) == expected
    assert [len(batch) for batch in rest] == [4, 4, 4, 4, 4, 3]


def test_the_order_is_splitmix64_of_the_seed_and_epoch(dataset):
    def mixed(state):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state = (state ^ state >> shift) * factor % 2**64
        return state ^ state >> 31

    assert mixed(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # The generator's first value from 0.
    start = xxhash.xxh3_64_intdigest(b"7:epoch:2")
    loader = Loader(dataset, seed=7)
    loader.set_epoch(2)
    assert flat(epoch_of(loader)) == sorted(
        range(COUNT), key=lambda n: mixed((start + n * 0x9E3779B97F4A7C15) % 2**64)
    )
    assert flat(epoch_of(Loader(dataset, shuffle=False))) == list(range(COUNT))


def test_a_look_at_a_batch_costs_none_and_a_counted_pass_ends_the_epoch(dataset):
    reference, loader = Loader(dataset), Loader(dataset)
    first, second = epoch_of(reference), epoch_of(reference)
    assert numbers_in(next(iter(loader))) == first[0]
    assert epoch_of(itertools.islice(loader, len(loader))) == first
    assert epoch_of(loader) == second
    assert loader.epoch == 2


@pytest.mark.parametrize("mode", MODES)
def test_set_epoch_skips_steps(dataset, mode):
    def from_step(step):
        loaders = ranks(dataset, 3, **mode)
        for loader in loaders:
            loader.set_epoch(1, step=step)
        return steps_of(loaders)

    whole = from_step(None)
    for step in (0, 1, len(whole) // 3 - 1, len(whole) // 3, 1000):
        assert from_step(step) == whole[3 * step :]


def test_an_overtaken_pass_cannot_move_the_place(dataset):
    loader = Loader(dataset)
    old = iter(loader)
    next(old)
    loader.set_epoch(5)
    with pytest.raises(UsageError, match="ended by a newer one"):
        next(old)
    assert (loader.epoch, loader.state_dict()["samples_done"]) == (5, 0)


def test_the_rank_is_found_when_a_pass_starts(dataset, monkeypatch):
    loader = Loader(dataset, 4, shuffle=False)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert epoch_of(loader) == [[4, 5, 6, 7], [16, 17, 18, 19], [28, 29, 30, 31], [40, 41, 42, 43]]
    assert len(Loader(dataset, 4, rank=0, world_size=1)) == 12
    with pytest.raises(UsageError, match="data-parallel rank and world_size"):
        Loader(dataset, max_tokens=48, cp_size=2)


def test_grouping_saves_padding_and_rows_but_keeps_steps_in_random_order(dataset):
    def widths(**options):
        return [batch["input_ids"].shape[1] for batch in Loader(dataset, **options)]

    grouped = widths(batch_size=4, group_by_length=True)
    assert sum(grouped) < 0.8 * sum(widths(batch_size=4))
    assert sorted(grouped[:-1]) not in (grouped[:-1], grouped[-2::-1])
    fewest = -(-sum(NUMBERED) // 30)
    assert (
        len(widths(max_tokens=30, group_by_length=True)) <= fewest + 1 < len(widths(max_tokens=30))
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "seed was 0 and is 1"),
        ({"limit": 9}, "limit was None and is 9"),
        ({"weights": {"a": 2}}, "weights was {} and is"),
        ({"batch_size": 5}, "batch_size was 4 and is 5"),
        ({"group_by_length": False}, "group_by_length was True"),
    ],
)
def test_a_state_of_another_order_is_refused_by_name(dataset, change, words):
    state = Loader(dataset, group_by_length=True).state_dict()
    with pytest.raises(UsageError, match=words):
        Loader(dataset, **{"group_by_length": True, **change}).load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "Upgrade speccache"),
        ({"samples_done": COUNT + 1}, "into an epoch of 47"),
        ({"samples_done": -1}, "samples_done must be"),
    ],
)
def test_an_unsound_state_is_refused(dataset, change, words):
    loader = Loader(dataset)
    with pytest.raises(UsageError, match=words):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 2, "max_tokens": 50}, "batch_size for padded batches or max_tokens"),
        ({"batch_size": 0}, "batch_size must be a whole number from 1"),
        ({"seed": None}, "seed must be"),
        ({"max_tokens": 10}, "takes 24 tokens.*max_length=10"),
        ({"max_tokens": 10, "cp_size": 2}, "max_length=8"),
        ({"cp_size": 2}, "Give max_tokens"),
        ({"rank": 1}, "Give both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "from 0 to world_size - 1"),
        ({"weights": {"d": 2}}, "'d', which no sample has. The sources are: 'a', 'b', 'c'"),
        ({"weights": {"a": float("nan")}}, "a number from 0 up"),
        ({"weights": dict.fromkeys("abc", 0)}, "leave no sample"),
        ({"batch_size": 48, "drop_last": True}, "do not fill one step"),
        ({"device": "gpu"}, "names no device"),
    ],
)
def test_bad_settings_are_refused_at_once(dataset, options, words):
    with pytest.raises(UsageError, match=words):
        Loader(dataset, **options)
