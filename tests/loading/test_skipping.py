"""Training past damaged samples."""

import errno

import pytest
import torch

from speccache import DamagedCacheError, Dataset, Loader, UsageError, collate
from speccache.storage import LocalFile
from tests.support import caches
from tests.support.batches import assert_same_batch, epoch_of, flat, numbered_prompts, numbers_in
from tests.support.caches import flip_bit, make_values, write_cache

PROMPTS = numbered_prompts([20 + n for n in range(12)])
FIELDS = caches.hidden()


def damaged_cache(folder, samples):
    write_cache(folder, PROMPTS, FIELDS, shard_tokens=70)
    dataset = Dataset(folder)
    for number in samples:
        rows = make_values(FIELDS, PROMPTS[number])["last_hidden"]
        stored = rows.view(torch.uint8).numpy().tobytes()
        (shard,) = [path for path in folder.glob("shards/*") if stored in path.read_bytes()]
        flip_bit(shard, shard.read_bytes().index(stored))
    return dataset


def test_damaged_samples_are_left_out_counted_and_logged_once(tmp_path, caplog):
    dataset = damaged_cache(tmp_path, [1, 2, 9])
    loader = Loader(dataset, 4, shuffle=False, skip_damaged=True)
    for _ in range(2):
        batches = list(loader)
        assert list(map(numbers_in, batches)) == [[0, 3], [4, 5, 6, 7], [8, 10, 11]]
        assert_same_batch(batches[0], collate([dataset[0], dataset[3]]))
    assert list(loader.damaged) == [1, 2, 9]
    assert "('s9'): last_hidden fails its checksum" in loader.damaged[9]
    assert len(caplog.records) == 3 and "(3 so far)" in caplog.records[-1].getMessage()


@pytest.mark.parametrize("size", [{"batch_size": 1}, {"batch_size": 2}, {"max_tokens": 50}])
def test_ranks_keep_their_steps_and_places_when_whole_batches_are_lost(tmp_path, size):
    lost = {0, 1, 2, 3, 4}
    dataset = damaged_cache(tmp_path, lost)
    states, seen = [], set()
    for rank in range(3):
        loader = Loader(dataset, shuffle=False, skip_damaged=True, rank=rank, world_size=3, **size)
        states.append([])
        for batch in loader:
            seen |= set(numbers_in(batch))
            states[-1].append(loader.state_dict())
        assert len(states[-1]) == len(loader)
    assert states[0] == states[1] == states[2]
    assert seen == set(range(12)) - lost


def test_a_stand_in_comes_from_the_samples_that_the_weights_leave(tmp_path):
    dataset = damaged_cache(tmp_path, [0, 2, 4, 6])
    dropped = dataset.sources[1]
    loader = Loader(dataset, 1, weights={dropped: 0}, skip_damaged=True, max_skip_rate=1)
    assert dropped not in {dataset.sources[n] for n in flat(epoch_of(loader))}


def test_a_cache_with_nothing_sound_still_raises(tmp_path):
    loader = Loader(damaged_cache(tmp_path, range(12)), 2, skip_damaged=True)
    with pytest.raises(DamagedCacheError, match=r"tried in its place.*fails its checksum"):
        next(iter(loader))


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ESTALE, errno.EMFILE])
def test_a_file_that_cannot_be_read_is_not_skipped(tmp_path, monkeypatch, code):
    loader = Loader(damaged_cache(tmp_path, []), 12, shuffle=False, skip_damaged=True)

    def failing(file, ranges):
        raise OSError(code, "No luck")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No luck") as raised:
        patch.setattr(LocalFile, "read_ranges", failing)
        list(loader)
    assert raised.value.errno == code and not loader.damaged
    assert flat(epoch_of(loader)) == list(range(12))


@pytest.fixture
def forty(tmp_path):
    """A cache with a shard for each sample, and a way to spoil and restore some of them."""
    write_cache(tmp_path, numbered_prompts([5] * 40), shard_tokens=5)
    dataset, shards = Dataset(tmp_path), sorted(tmp_path.glob("shards/*"))
    original = [shard.read_bytes() for shard in shards]

    def spoil(numbers):
        for number, (shard, data) in enumerate(zip(shards, original, strict=True)):
            shard.write_bytes(bytes(len(data)) if number in numbers else data)

    return dataset, spoil


def test_each_epoch_tries_the_damaged_samples_again(forty):
    dataset, spoil = forty
    loader = Loader(dataset, 8, shuffle=False, skip_damaged=True)
    for lost in ([3, 4, 20], [4], []):
        spoil(lost)
        assert flat(epoch_of(loader)) == [n for n in range(40) if n not in lost]
        assert list(loader.damaged) == lost


@pytest.mark.parametrize(("rate", "allowed"), [(None, 8), (0, 0), (0.05, 2), (0.35, 14)])
def test_damage_past_the_limit_raises_at_its_step(forty, rate, allowed):
    dataset, spoil = forty
    loader = Loader(dataset, 2, shuffle=False, skip_damaged=True, max_skip_rate=rate)
    spoil(range(0, 2 * allowed, 2))
    for _ in range(2):
        assert len(flat(epoch_of(loader))) == 40 - allowed
    spoil(range(0, 40, 2))
    with pytest.raises(DamagedCacheError, match=rf"allows {allowed}\..*max_skip_rate"):
        list(loader)
    assert loader.state_dict()["samples_done"] == 2 * allowed


@pytest.mark.parametrize(("lost", "passes"), [(2, True), (3, False)])
def test_a_few_bad_shards_of_a_large_cache_pass(tmp_path, lost, passes):
    prompts = [caches.Prompt(f"s{n}", [1, 2], [True, True]) for n in range(400)]
    write_cache(tmp_path, prompts, shard_tokens=40)
    loader = Loader(Dataset(tmp_path), 16, skip_damaged=True)
    shards = sorted(tmp_path.glob("shards/*"))
    assert len(shards) == 20
    for shard in shards[:lost]:
        shard.write_bytes(b"")
    if passes:
        assert sum(len(batch["input_ids"]) for batch in loader) == 360
    else:
        with pytest.raises(DamagedCacheError, match="allows 40"):
            list(loader)


@pytest.mark.parametrize(
    "options", [{"max_skip_rate": 0.1}, {"max_skip_rate": 5, "skip_damaged": True}]
)
def test_a_limit_that_means_nothing_is_refused(dataset, options):
    with pytest.raises(UsageError, match="max_skip_rate"):
        Loader(dataset, **options)
