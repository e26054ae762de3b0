import json
import pickle
import struct

import numpy as np
import pytest
import torch
import xxhash
from torch.utils.data import Subset

import speccache
from speccache import Dataset, Loader, Prompt, UsageError
from speccache_objectives import DraftVocabulary
from tests.support.caches import VOCABULARY, flip_bit, same_bits, write_cache


def conversations(count, seed=0):
    """Every third is three samples, whose later turns leave the earlier answers unsupervised."""
    random, prompts = np.random.default_rng(seed), []
    for row in range(1, count + 1):
        history, turns = [1], 1 if row % 3 else 3
        for turn in range(1, turns + 1):
            question, answer = (random.integers(2, VOCABULARY, n).tolist() for n in (6, 3))
            ids = np.array(history + question + answer)
            name = f"row-{row}#{turn}" if turns > 1 else f"row-{row}"
            prompts.append(Prompt(name, ids, np.arange(len(ids)) >= len(ids) - 3))
            history += question + answer[1:]
    return prompts


def tokens_of(dataset):
    return [tuple(sample["input_ids"].tolist()) for sample in dataset.select(())]


def is_held_out(tokens, share, seed):
    """All of a test conversation's samples begin with its first prompt, of seven tokens."""
    first = xxhash.xxh3_64_intdigest(struct.pack("<7q", *tokens[:7]))
    return xxhash.xxh3_64_intdigest(struct.pack("<Q", first), seed) / 2**64 < share


def assert_split_by_first_prompt(dataset, share=0.6, seed=3):
    train, validation = dataset.split(share, seed)
    everything = tokens_of(dataset)
    assert tokens_of(validation) == [t for t in everything if is_held_out(t, share, seed)]
    assert tokens_of(train) == [t for t in everything if not is_held_out(t, share, seed)]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    write_cache(folder, conversations(30), shard_tokens=100)
    return folder


@pytest.mark.parametrize(
    "spell",
    [list, iter, np.array, torch.tensor, lambda chosen: np.array(chosen, np.int8)],
)
def test_a_view_has_the_chosen_samples(dataset, spell):
    chosen = [5, -1, 2, 2, 0]
    view = pickle.loads(pickle.dumps(dataset.subset(spell(chosen)))).select(layers=[2, 0])
    whole = dataset.select(layers=[2, 0])
    assert view.indices.tolist() == [5, len(dataset) - 1, 2, 2, 0]
    for name in ("lengths", "supervised_counts", "ids", "sources"):
        assert list(getattr(view, name)) == [getattr(dataset, name)[n] for n in chosen]
    for sample, index in zip(view, chosen, strict=True):
        assert all(same_bits(sample[name], values) for name, values in whole[index].items())
    assert view.subset(slice(3, None)).ids == (dataset.ids[2], dataset.ids[0])
    with pytest.raises(IndexError, match="the view has 5 samples"):
        view[5]


def test_a_mask_chooses_and_mistakes_are_refused(dataset):
    mask = dataset.lengths > np.median(dataset.lengths)
    for given in (mask, mask.tolist(), torch.tensor(mask)):
        assert dataset.subset(given).indices.tolist() == [n for n, m in enumerate(mask) if m]
    for given, message in (
        (mask[1:], "The mask has"),
        (dataset.sources == "code", "are tuples"),
        ([len(dataset)], "out of range"),
        ([0.5], "float64"),
        (dataset.ids[:2], "list of indices"),
        (3, "list of indices"),
    ):
        with pytest.raises(UsageError, match=message):
            dataset.subset(given)
    for use in (Loader, lambda view: speccache.collate_for(view, "deepspec")):
        with pytest.raises(UsageError, match="no sample"):
            use(dataset.subset([]))


def test_a_subclass_that_numbers_its_samples_gets_no_view(chats):
    class Labelled(Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"label": index}

    with pytest.raises(UsageError, match="overrides __getitem__"):
        Labelled(chats).subset([1])


@pytest.mark.parametrize("layout", [None, "deepspec"])
def test_the_loader_reads_views_and_subsets(dataset, layout):
    chosen = [7, 1, 4]
    join = speccache.collate_for(dataset.subset(chosen), layout) if layout else speccache.collate
    expected = join([dataset[n] for n in chosen])
    for view in (
        dataset.subset(chosen),
        Subset(dataset.subset([1, 4, 7]), [2, 0, 1]),
        [dataset.subset([7]), dataset.subset([]), Subset(dataset, [1, 4])],
    ):
        (batch,) = Loader(view, 3, shuffle=False, layout=layout)
        assert all(same_bits(batch[name], values) for name, values in expected.items())


def test_a_saved_state_knows_its_view(dataset):
    loader = Loader(dataset.subset([0, 2, 4, 6]), 1)
    batches = iter(loader)
    next(batches)
    state = json.loads(json.dumps(loader.state_dict()))
    resumed = Loader(dataset.subset(slice(0, 8, 2)), 1)
    resumed.load_state_dict(state)
    assert [b["input_ids"].tolist() for b in resumed] == [b["input_ids"].tolist() for b in batches]
    for other in (dataset, dataset.subset([1, 3, 5, 7]), dataset.subset([6, 4, 2, 0])):
        with pytest.raises(UsageError, match="views was"):
            Loader(other, 1).load_state_dict(state)
    with pytest.raises(UsageError, match="views was None"):
        resumed.load_state_dict(Loader(dataset).state_dict())


def test_the_draft_vocabulary_counts_only_a_view(chats):
    view = Dataset(chats).subset([4])
    answer = sorted(set(view[0]["input_ids"][-3:].tolist()))
    assert DraftVocabulary.from_cache(view, len(answer)).token_ids.tolist() == answer


def test_a_split_goes_by_the_first_prompt(chats):
    dataset = Dataset(chats)
    assert_split_by_first_prompt(dataset)
    assert_split_by_first_prompt(dataset, 0.2, seed=0)
    assert_split_by_first_prompt(dataset.subset([name.endswith("#3") for name in dataset.ids]))


def test_a_sample_keeps_its_side_in_a_merge(chats, tmp_path):
    write_cache(tmp_path / "more", conversations(30, seed=1))
    speccache.merge([tmp_path / "more", chats], tmp_path / "merged")
    assert_split_by_first_prompt(Dataset(tmp_path / "merged"))


def test_plain_texts_are_not_one_conversation(tmp_path):
    texts = [Prompt(f"t{n}", np.array([1, n, n]), np.arange(3) > 0) for n in range(2, 42)]
    write_cache(tmp_path, texts)
    assert 10 < len(Dataset(tmp_path).split(0.5)[1]) < 30


def test_a_split_reads_no_hidden_state(tmp_path):
    write_cache(tmp_path, conversations(9))
    shard = tmp_path / "shards/000000.arrow"
    for sample in list(Dataset(tmp_path)):
        row = sample["last_hidden"][0].view(torch.uint8).numpy().tobytes()
        flip_bit(shard, shard.read_bytes().index(row))
    with pytest.raises(speccache.DamagedCacheError):
        Dataset(tmp_path)[0]
    assert_split_by_first_prompt(Dataset(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((2,), "below 1"), ((0,), "above 0"), ((0.5, -1), "seed"), ((1e-9,), "30 different conv")],
)
def test_an_impossible_split_is_refused(chats, arguments, message):
    with pytest.raises(UsageError, match=message):
        Dataset(chats).split(*arguments)
