"""Training past damaged samples."""

import errno

import pytest
import torch

from speccache import DamagedCacheError, Dataset, Loader, collate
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
    loader = Loader(dataset, 1, weights={dropped: 0}, skip_damaged=True)
    assert dropped not in {dataset.sources[n] for n in flat(epoch_of(loader))}


def test_a_cache_with_nothing_sound_still_raises(tmp_path):
    loader = Loader(damaged_cache(tmp_path, range(12)), 2, skip_damaged=True)
    with pytest.raises(DamagedCacheError, match=r"tried in its place.*fails its checksum"):
        next(iter(loader))


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_a_bad_sector_is_damage_and_no_other_refusal_to_read(tmp_path, monkeypatch, code):
    dataset, read_into = damaged_cache(tmp_path, []), LocalFile.read_into
    first_shard = dataset.manifest.shards[0]

    def failing(file, target, offset):
        if file.name == first_shard.path:
            raise OSError(code, "No luck")
        read_into(file, target, offset)

    monkeypatch.setattr(LocalFile, "read_into", failing)
    loader = Loader(dataset, 12, shuffle=False, skip_damaged=True)
    if code == errno.EACCES:
        with pytest.raises(PermissionError):
            list(loader)
        return
    assert flat(epoch_of(loader)) == list(range(first_shard.samples, 12))
    assert f"{first_shard.path}: sample 0 ('s0'): cannot be read" in loader.damaged[0]
