"""Every layout, from the Loader and as a collate function, against a batch built by hand."""

import pickle

import pytest
import torch

import speccache
from speccache import Dataset, Loader, collate_for
from speccache_peers.layouts import LAYOUTS
from tests.layouts.by_hand import batch_by_hand
from tests.layouts.helpers import (
    differing,
    every_field,
    flatten,
    prenorm,
    routes,
    write_random,
)
from tests.support.caches import REPOSITORY, flip_bit, hidden
from tests.support.docs import code_blocks

LENGTHS = [9, 1, 14, 5, 8, 2, 1, 1, 1, 7, 3]


@pytest.fixture(scope="module", params=["bfloat16", "float32"])
def dataset(request, tmp_path_factory):
    return Dataset(write_random(tmp_path_factory.mktemp("c"), LENGTHS, every_field(request.param)))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("cache"), LENGTHS)


def options_of(name):
    return {"check_masks": False} if name in ("specforge-dflash", "specforge-dspark") else {}


def loader_of(dataset, name, **settings):
    return Loader(dataset, layout=name, layout_options=options_of(name), **settings)


def assert_as_by_hand(batch, expected):
    assert all(v.is_contiguous() for v in flatten(batch).values() if isinstance(v, torch.Tensor))
    batch, expected = dict(batch), dict(expected)
    if "target_probs" in expected:
        torch.testing.assert_close(batch.pop("target_probs"), expected.pop("target_probs"))
    assert differing(batch, expected) == []


@pytest.mark.filterwarnings("ignore:The layout speculators")
@pytest.mark.parametrize("max_length", [None, 1, 8, 13, 14, 40])
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_loader_and_the_collate_function_give_the_trainers_batch(dataset, name, max_length):
    loader = Loader(dataset, 3, False, 0, max_length, name, layout_options=options_of(name))
    collate = collate_for(dataset, name, max_length=max_length, **options_of(name))
    groups = [range(first, min(first + 3, len(LENGTHS))) for first in range(0, len(LENGTHS), 3)]
    for batch, numbers in zip(loader, groups, strict=True):
        expected = batch_by_hand(name, dataset, numbers, max_length)
        samples = [dataset[number] for number in numbers]
        assert_as_by_hand(batch, expected)
        assert_as_by_hand(collate(samples), expected)
        assert [differing(s, dataset[n]) for s, n in zip(samples, numbers, strict=True)] == [
            [] for _ in numbers
        ]


@pytest.mark.parametrize("name", ["speculators", "speculators-eagle3"])
@pytest.mark.parametrize("setting", ["max_tokens", "max_length"])
def test_a_packed_row_takes_the_samples_that_fit(dataset, name, setting):
    loader = Loader(dataset, shuffle=False, layout=name, **{setting: 16})
    rows = [[0, 1], [2], [3, 4, 5, 6], [7, 8, 9, 10]]
    for batch, numbers in zip(loader, rows, strict=True):
        assert_as_by_hand(batch, batch_by_hand(name, dataset, numbers, 16))


@pytest.mark.parametrize("name", ["speculators-eagle3", "modelopt", "automodel-dspark"])
def test_reused_memory_shows_nothing_of_an_earlier_batch(tmp_path, name):
    fields = hidden(layers=(1, 5, 8), width=1024) + prenorm(width=1024)
    dataset = Dataset(write_random(tmp_path, [40, 3, 17] * 4, fields, head=None, target=None))
    loader = Loader(dataset, 1, False, max_length=36, layout=name, prefetch=1)
    for number, batch in enumerate(loader):
        assert_as_by_hand(batch, batch_by_hand(name, dataset, [number], 36))
        for values in flatten(batch).values():
            if isinstance(values, torch.Tensor):
                values.fill_(1)


@pytest.mark.parametrize("name", ["modelopt", "speculators-eagle3"])
def test_ranks_and_resume_are_as_without_a_layout(cache, name):
    dataset = Dataset(cache)
    for rank in range(2):
        settings = {"batch_size": 2, "seed": 3, "rank": rank, "world_size": 2}
        plain, loader = Loader(dataset, **settings), loader_of(dataset, name, **settings)
        collate, batches, states = collate_for(dataset, name), [], []
        for theirs, batch in zip(plain, loader, strict=True):
            lengths = theirs.pop("attention_mask").sum(1).tolist()
            samples = [{k: v[b, :n] for k, v in theirs.items()} for b, n in enumerate(lengths)]
            assert differing(batch, collate(samples)) == []
            assert loader.state_dict() == plain.state_dict()
            batches.append(batch)
            states.append(loader.state_dict())
        resumed = loader_of(dataset, name, **settings)
        resumed.load_state_dict(states[0])
        assert [differing(*pair) for pair in zip(resumed, batches[1:], strict=True)] == [[], []]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_tensor_arrives_on_the_device(cache, name, device):
    here = flatten(next(iter(loader_of(Dataset(cache), name))))
    there = flatten(next(iter(loader_of(Dataset(cache), name, device=device))))
    for key, values in here.items():
        if isinstance(values, torch.Tensor):
            assert (there[key].device.type, there[key].shape) == (device, values.shape), key


def test_only_the_layouts_fields_are_read(tmp_path):
    last = Dataset(write_random(tmp_path, [6]))[0]["last_hidden"]
    (shard,) = tmp_path.glob("shards/*")
    flip_bit(shard, shard.read_bytes().index(last.view(torch.uint8).numpy().tobytes()))
    assert len(list(loader_of(Dataset(tmp_path), "specforge-dflash"))) == 1
    with pytest.raises(speccache.DamagedCacheError):
        list(loader_of(Dataset(tmp_path), "specforge-dspark"))


def test_chosen_layers_hold_in_every_cache_and_rows_fit_the_longest_of_all(cache, tmp_path):
    paths = (cache, write_random(tmp_path, [20]))
    datasets = [Dataset(path, layers=[8, "final", 1]) for path in paths]
    batches = list(Loader(datasets, 1, False, layout="automodel-dspark"))
    assert {batch["input_ids"].shape for batch in batches} == {(1, 20)}
    sample = Dataset(tmp_path)[0]
    parts = [sample["aux_hidden"][:, 2], sample["last_hidden"], sample["aux_hidden"][:, 0]]
    assert torch.equal(batches[-1]["target_hidden_states"][0], torch.cat(parts, 1))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_collate_function_travels_to_a_worker(cache, name):
    dataset = Dataset(cache)
    collate = pickle.loads(pickle.dumps(collate_for(dataset, name, **options_of(name))))
    batch = next(iter(torch.utils.data.DataLoader(dataset, 3, collate_fn=collate)))
    assert_as_by_hand(batch, batch_by_hand(name, dataset, range(3), None))


def test_a_trainer_can_set_the_epoch_through_a_sampler(cache):
    loader = Loader(Dataset(cache))
    loader.sampler.set_epoch(2)
    assert loader.epoch == 2
    loader.batch_sampler.set_epoch(5)
    assert loader.epoch == 5


def first_batch(dataset, name, **options):
    return collate_for(dataset, name, **options)([dataset[0], dataset[3]])


def test_a_draft_vocabulary_keeps_its_order_and_masks_rows_whose_best_it_lacks(cache):
    dataset, selected = Dataset(cache), list(range(49, 0, -2))
    sample = dataset[2] | {"loss_mask": torch.arange(14) > 2}
    batch = collate_for(dataset, "automodel-eagle3", selected_token_ids=selected)([sample])
    logits = sample["last_hidden"][1:].float() @ dataset.head.weight.float().T
    counted = sample["loss_mask"][1:] & (logits.argmax(1) % 2 == 1)
    assert 0 < counted.sum() < 11
    assert torch.equal(batch["position_mask"][0, :-1, 0], counted)
    expected = logits[:, selected].softmax(1).bfloat16()
    torch.testing.assert_close(batch["target_probs"][0, :-1], expected)


def test_options(cache):
    dataset = Dataset(cache)
    batch = first_batch(dataset, "automodel-dspark", pad_id=0, fixed_length=False)
    assert batch["input_ids"][1, 5:].tolist() == [0] * 4
    batch = first_batch(dataset, "modelopt", answer_only_loss=False)
    assert batch["loss_mask"].tolist() == [[1] * n + [0] * (14 - n) for n in (9, 5)]
    batch = first_batch(dataset.select("last"), "modelopt", aux_hidden_states_optional=True)
    assert batch["base_model_outputs"]["aux_hidden_states"].shape == (2, 14, 0)
    batch = first_batch(dataset, "speculators", dtype=torch.float32)
    assert {batch[key].dtype for key in batch if "hidden" in key} == {torch.float32}


def test_modelopt_is_told_of_a_state_before_the_norm(tmp_path):
    dataset = Dataset(write_random(tmp_path, LENGTHS, hidden()[:1] + prenorm(), head=None))
    outputs = first_batch(dataset, "modelopt")["base_model_outputs"]
    assert outputs["base_hidden_prenorm"] is True
    assert torch.equal(
        outputs["base_model_hidden_states"][0, :9], dataset[0]["last_hidden_prenorm"]
    )


@pytest.mark.parametrize(
    ("stored", "attributes", "dtype"),
    [
        ("int16", {"num_experts": 128}, torch.int8),
        ("int16", {"num_experts": 129}, torch.int16),
        ("int32", {"num_experts": 32769}, torch.int32),
        ("int8", {}, torch.int16),
        ("int32", {}, torch.int32),
    ],
)
def test_routes_have_the_narrowest_dtype_for_the_experts(tmp_path, stored, attributes, dtype):
    dataset = Dataset(write_random(tmp_path, LENGTHS, routes(stored, **attributes)))
    assert first_batch(dataset, "nemo-rl")["routed_experts"].dtype == dtype


def test_the_manuals_loader_runs_and_it_lists_every_layout(tmp_path, monkeypatch):
    write_random(tmp_path / "cache", LENGTHS, hidden(layers=(1, 8, 14, 26)), target=None)
    monkeypatch.chdir(tmp_path)
    names = {}
    (block,) = [block for block in code_blocks("docs/trainers.md", "python") if "layout=" in block]
    exec(block, names)
    assert next(iter(names["loader"])).keys() == names["collate_fn"]([names["dataset"][0]]).keys()
    page = (REPOSITORY / "docs/trainers.md").read_text()
    assert [name for name in LAYOUTS if f"\n| `{name}` |" not in page] == []
