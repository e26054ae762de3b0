"""Several caches, weights by source, and limits."""

import warnings
from collections import Counter

import pytest
import torch

import speccache
from speccache import Dataset, Loader, UsageError
from speccache.loading import caches as loading_caches
from tests.support import caches
from tests.support.batches import (
    assert_same_batch,
    epoch_of,
    flat,
    numbered_prompts,
    numbers_in,
    source_of,
)
from tests.support.caches import make_head, write_cache


def test_weights_give_exact_counts_and_fractions_take_turns(dataset):
    loader = Loader(dataset, 16, weights={"a": 2.5, "b": 0.25})
    epochs = [Counter(flat(epoch_of(loader))) for _ in range(4)]
    for counts in epochs:
        assert Counter(map(source_of, counts.elements())) == {"a": 25, "b": 5, "c": 17}
        assert {counts[number] for number in range(10)} == {2, 3}
    assert sum(epochs, Counter()) == {n: {"a": 10, "b": 1, "c": 4}[source_of(n)] for n in range(47)}


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_limit_is_one_draw_from_the_whole_cache(dataset, shuffle):
    draws = []
    for seed in range(30):
        loader = Loader(dataset, 16, shuffle, seed, limit=12)
        draws.append(sorted(flat(epoch_of(loader))))
        assert len(set(draws[-1])) == 12 and draws[-1] != list(range(12))
    assert sorted(flat(epoch_of(loader))) == draws[-1]
    assert set(flat(draws)) == set(range(47))
    assert len(flat(epoch_of(Loader(dataset, limit=1000)))) == 47


def test_a_list_of_weights_is_by_dataset_and_not_by_source(dataset):
    parts = [dataset.subset(range(4)), dataset.subset([]), dataset.subset(range(4, 12))]
    loader = Loader(parts, 5, weights=[3, 1, 0.5])
    counts = Counter(flat(epoch_of(loader))) + Counter(flat(epoch_of(loader)))
    assert counts == {number: 6 if number < 4 else 1 for number in range(12)}
    with pytest.raises(UsageError, match=r"weights was \[3.0, 1.0, 0.5\] and is"):
        Loader(parts, 5, weights=(3, 1, 1)).load_state_dict(loader.state_dict())
    for weights in ([3, 1], [3, 1, -1], [3, 1, "1"], "311"):
        with pytest.raises(UsageError, match="a list of 3, one for each Dataset"):
            Loader(parts, weights=weights)


def test_caches_with_other_layers_read_as_one_through_those_they_share(tmp_path):
    write_cache(tmp_path / "a", numbered_prompts([3, 9, 4], 8), caches.hidden(layers=(0, 2)))
    write_cache(tmp_path / "b", numbered_prompts([7, 2], 11), caches.hidden(layers=(2, 3, 0)))
    with pytest.raises(UsageError, match=r"aux_hidden.layers is \[0, 2\] and \[2, 3, 0\].*share"):
        Loader([Dataset(tmp_path / name) for name in "ab"])
    parts = [Dataset(tmp_path / name, layers=[0, 2]) for name in "ab"]
    samples, seen = dict(enumerate([*parts[0], *parts[1]], 8)), []
    loader = Loader(parts, 3, weights={"b": 2})
    for batch in loader:
        seen += numbers_in(batch)
        assert_same_batch(batch, speccache.collate([samples[n] for n in numbers_in(batch)]))
    assert sorted(seen) == [8, 9, 10, 10, 11, 11, 12, 12]
    with pytest.raises(UsageError, match="caches was"):
        Loader(parts[::-1], 3, weights={"b": 2}).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"identity": {"weights": "1"}}, {"identity": {"weights": "2"}}, "weights is.*one target"),
        ({"head": make_head(1)}, {"head": make_head(2)}, "head is.*one target"),
        ({}, {"fields": caches.hidden("float16")}, "dtype is"),
        ({}, {"fields": caches.hidden()[1:]}, "fields is"),
    ],
)
def test_caches_that_mean_different_things_are_not_mixed(tmp_path, first, second, words):
    for name, options in zip("ab", (first, second), strict=True):
        write_cache(tmp_path / name, numbered_prompts([3]), **options)
    with pytest.raises(UsageError, match=words):
        Loader([Dataset(tmp_path / name) for name in "ab"])


def test_a_dataset_whose_own_reading_would_be_bypassed_is_refused(tmp_path):
    class Noisy(Dataset):
        def __getitem__(self, index):
            return {}

    write_cache(tmp_path, numbered_prompts([3]))
    with pytest.raises(UsageError, match="Noisy overrides __getitem__"):
        Loader(Noisy(tmp_path))
    for other in (str(tmp_path), torch.utils.data.Subset(Noisy(tmp_path), [0])):
        with pytest.raises(UsageError, match=r"takes a speccache\.Dataset"):
            Loader(other)


def test_other_tools_caches_that_name_two_models_give_a_warning(tmp_path):
    write_cache(tmp_path / "ours", numbered_prompts([9, 8]))
    for name in ("chat", "base"):
        speccache.convert(tmp_path / "ours", tmp_path / name, to="deepspec", model_name=name)
    chat, base = Dataset(tmp_path / "chat"), Dataset(tmp_path / "base")
    with pytest.warns(UserWarning, match=r"is of 'chat', and .* of 'base'"):
        Loader([chat, base])
    with warnings.catch_warnings(action="error"):
        Loader([chat, chat])


def test_many_caches_are_compared_in_linear_time(dataset, monkeypatch):
    compared, differences = [], loading_caches.differences
    monkeypatch.setattr(
        loading_caches, "differences", lambda *both: compared.append(1) or differences(*both)
    )
    assert len(Loader([dataset] * 100, 47)) == 100
    assert len(compared) == 2 * 99


@pytest.mark.parametrize("order", ["abc", "acb", "cab", "cba", "bac"])
def test_a_mismatch_is_found_between_any_two_caches(tmp_path, order):
    """a and b agree by their weights, and a and c by their heads. b and c do not."""
    for name, weights, seed in (("a", "1", 1), ("b", "1", 2), ("c", None, 1)):
        identity = {"weights": weights} if weights else {}
        write_cache(tmp_path / name, numbered_prompts([3]), identity=identity, head=make_head(seed))
    with pytest.raises(UsageError, match="head is"):
        Loader([Dataset(tmp_path / name) for name in order])
