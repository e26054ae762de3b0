import json
import os
import pickle

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

import speccache
from speccache import Dataset, Field, UsageError
from speccache.storage import LocalFile
from tests.support import caches
from tests.support.caches import (
    files_of,
    make_head,
    make_prompts,
    make_values,
    same_bits,
    write_cache,
)

FIELDS = caches.hidden(layers=(0, 2, 3))
PROMPTS = make_prompts([5, 1024, 3, 17, 9, 2])


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    write_cache(folder, PROMPTS, FIELDS, head=make_head(), shard_tokens=20)
    return folder


@pytest.fixture
def bytes_read(monkeypatch):
    """Count what is read from each file."""
    counts = {}
    read, read_ranges = LocalFile.read, LocalFile.read_ranges

    def count(file, size):
        counts[file.name] = counts.get(file.name, 0) + size

    monkeypatch.setattr(LocalFile, "read", lambda f, at, size: count(f, size) or read(f, at, size))
    monkeypatch.setattr(
        LocalFile,
        "read_ranges",
        lambda f, ranges: count(f, sum(len(to) for _, to in ranges)) or read_ranges(f, ranges),
    )
    return counts


@pytest.mark.parametrize("mmap", [False, True])
def test_fields_and_layers_are_selected_in_the_order_asked(cache, mmap):
    values = make_values(FIELDS, PROMPTS[3])
    dataset = Dataset(cache, fields=["aux"], layers=[3, "final", 0], mmap=mmap)
    assert list(dataset[3]) == list(dataset.fields) == ["input_ids", "loss_mask", "aux_hidden"]
    assert dataset.layers == (3, "final", 0)
    slots = [values["aux_hidden"][:, 2], values["last_hidden"], values["aux_hidden"][:, 0]]
    assert same_bits(dataset[3]["aux_hidden"], torch.stack(slots, 1))
    assert dataset[3]["aux_hidden"].is_contiguous()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fields": ["topk"]}, "no field 'topk_ids'. It has: input_ids, loss_mask, aux_hidden"),
        ({"layers": [1]}, "no layer 1. It has: 0, 2, 3, final"),
        ({"layers": [0, 0]}, "each once"),
        ({"layers": "0;2"}, "takes a list"),
        ({"layers": 2}, "takes a list"),
        ({"fields": ["last_hidden"], "layers": [0]}, "leaves out"),
    ],
)
def test_what_a_cache_lacks_is_named(cache, options, words):
    with pytest.raises(UsageError, match=words):
        Dataset(cache, **options)


def test_fields_and_layers_may_be_spelt_as_flags_are(cache):
    dataset = Dataset(cache, "aux, last", "3, final")
    assert (dataset.fields[2:], dataset.layers) == (("aux_hidden", "last_hidden"), (3, "final"))


@pytest.mark.parametrize("wrong", [lambda sample: sample, lambda sample: sample["input_ids"]])
def test_logits_says_what_it_takes(cache, wrong):
    dataset = Dataset(cache)
    with pytest.raises(UsageError, match="last_hidden"):
        dataset.logits(wrong(dataset[0]))


def test_indices_work_as_a_lists_do(cache):
    dataset = Dataset(cache)
    assert [len(sample["input_ids"]) for sample in dataset] == list(map(len, PROMPTS))
    assert len(dataset[-1]["input_ids"]) == 2
    assert len(dataset[np.int64(2)]["input_ids"]) == len(dataset[torch.tensor(2)]["input_ids"]) == 3
    for index in (6, -7):
        with pytest.raises(IndexError):
            dataset[index]


def test_opening_reads_no_shard_and_a_read_pays_for_what_it_asks(cache, bytes_read):
    whole, one_layer = Dataset(cache), Dataset(cache, fields=["aux"], layers=[2])
    assert set(bytes_read) == {"manifest.json", "index.arrow"}
    costs = []
    for read in (lambda: whole[1], lambda: one_layer[1], lambda: whole.read(1, 256, 512)):
        bytes_read.clear()
        read()
        costs.append(sum(bytes_read.values()))
    assert costs[0] == pytest.approx(1024 * (4 * 16 + 3), abs=1200)
    assert costs[1] == pytest.approx(1024 * (16 + 3), abs=1200)
    assert costs[2] == pytest.approx(256 * (4 * 16 + 3), abs=1200)


@pytest.mark.parametrize("mmap", [False, True])
def test_writing_into_a_tensor_changes_nothing_else(cache, mmap):
    before = files_of(cache)
    dataset = Dataset(cache, layers=[0, "final"], mmap=mmap)
    held, scribbled = dataset[3], dataset[3]
    scribbled["aux_hidden"].zero_()
    assert same_bits(scribbled["last_hidden"], held["last_hidden"])
    for tensor in scribbled.values():
        tensor.zero_()
    expected = make_values(FIELDS, PROMPTS[3])["last_hidden"]
    assert same_bits(held["last_hidden"], expected)
    assert same_bits(dataset[3]["last_hidden"], expected)
    assert files_of(cache) == before


@pytest.mark.parametrize(("start", "mmap"), [("fork", False), ("fork", True), ("spawn", False)])
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_plain_dataloader_with_workers(cache, start, mmap):
    dataset = Dataset(cache, layers=[2], mmap=mmap)
    dataset[0]
    loader = DataLoader(
        dataset, 2, num_workers=2, multiprocessing_context=start, collate_fn=speccache.collate
    )
    rows = [
        row
        for batch in loader
        for row in zip(batch["aux_hidden"], batch["attention_mask"], strict=True)
    ]
    for (states, real), prompt in zip(rows, PROMPTS, strict=True):
        assert same_bits(states[real], make_values(FIELDS, prompt)["aux_hidden"][:, 1:2])
        assert not states[~real].any()


def test_collate_pads_with_what_means_nothing():
    sample = {
        "input_ids": torch.ones(2).long(),
        "topk_logprobs": torch.zeros(2, 1),
        "routed_experts": torch.ones(2, 1, 1).char(),
    }
    batch = speccache.collate([sample, {name: tensor[:1] for name, tensor in sample.items()}])
    assert {name: tensor[1].flatten().tolist() for name, tensor in batch.items()} == {
        "input_ids": [1, 0],
        "topk_logprobs": [0, -torch.inf],
        "routed_experts": [1, -1],
        "attention_mask": [True, False],
    }


def test_a_pickle_is_small_and_notices_another_cache(tmp_path):
    write_cache(tmp_path / "a", make_prompts([2] * 500), head=make_head())
    dataset = Dataset(tmp_path / "a")
    dataset.logits(dataset[0]["last_hidden"])
    assert len(dataset.ids) == 500
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 3000
    (tmp_path / "a").rename(tmp_path / "old")
    write_cache(tmp_path / "a", make_prompts([3]))
    with pytest.raises(speccache.DamagedCacheError, match="another cache"):
        pickle.loads(pickled)


@pytest.mark.parametrize("mmap", [False, True])
def test_held_samples_keep_no_file_open(tmp_path, mmap):
    write_cache(tmp_path, make_prompts([2] * 40), shard_tokens=1)
    before = psutil.Process().num_fds()
    held = list(Dataset(tmp_path, mmap=mmap))
    assert len(held) == len(list(tmp_path.glob("shards/*"))) == 40
    assert psutil.Process().num_fds() <= before


def test_a_read_only_cache_is_enough(tmp_path):
    folder = tmp_path / "cache"
    write_cache(folder, PROMPTS, FIELDS, head=make_head())
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    stamps = [path.stat().st_mtime_ns for path in paths]
    try:
        for dataset in (Dataset(folder), Dataset(folder, mmap=True)):
            assert dataset.logits(dataset[0]["last_hidden"]).shape == (5, caches.VOCABULARY)
        assert speccache.validate(folder).valid
        assert write_cache(folder, PROMPTS, FIELDS, head=make_head()) == []
        # Permissions do not bind root, so the times show that nothing was written.
        assert [path.stat().st_mtime_ns for path in paths] == stamps
    finally:
        for path in paths:
            path.chmod(0o755)


def test_a_relative_path_survives_a_change_of_folder(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(cache.parent)
    dataset = Dataset(cache.name)
    monkeypatch.chdir(tmp_path)
    assert len(dataset[0]["input_ids"]) == 5


def test_a_raw_shard_maps_through_pyarrow_and_numpy_without_a_copy(cache):
    expected = make_values(FIELDS, PROMPTS[1])["last_hidden"].view(torch.uint16).numpy()
    shard = cache / "shards" / "000001.arrow"
    with pa.memory_map(str(shard)) as source:
        whole = source.read_buffer()
        column = pa.ipc.open_file(whole).get_batch(0)["last_hidden"]
        through_arrow = column.flatten().to_numpy(zero_copy_only=True)
    offset = through_arrow.ctypes.data - whole.address
    assert 0 < offset < whole.size
    assert np.array_equal(through_arrow.reshape(expected.shape), expected)

    row = pa.ipc.open_file(cache / "index.arrow").read_all().to_pylist()[1]
    record = json.loads(shard.read_bytes()[row["record_offset"] :][: row["record_size"]])
    assert record["blocks"][0][-1][0] == offset
    assert np.array_equal(np.memmap(shard, np.uint16, "r", offset, expected.shape), expected)


@pytest.mark.skipif(not os.access("/proc/self/maps", os.R_OK), reason="needs /proc")
@pytest.mark.parametrize("mmap", [False, True])
def test_the_mmap_option_returns_views_of_the_shard(cache, mmap):
    sample = Dataset(cache, layers=[0, 2], mmap=mmap)[1]
    maps = [
        m for m in psutil.Process().memory_maps(grouped=False) if m.path.endswith("000001.arrow")
    ]
    ranges = [range(*(int(end, 16) for end in m.addr.split("-"))) for m in maps]
    for name in ("aux_hidden", "last_hidden"):
        assert any(sample[name].data_ptr() in mapped for mapped in ranges) == mmap


def test_the_state_before_the_norm_gives_the_final_state(tmp_path):
    fields = [FIELDS[0], Field(name="last_hidden_prenorm", dtype="bfloat16", shape=(caches.WIDTH,))]
    write_cache(tmp_path / "with", PROMPTS, fields, head=make_head())
    before = make_values(fields, PROMPTS[0])["last_hidden_prenorm"]
    weight = make_head().norm_weight.float()
    after = torch.nn.functional.rms_norm(before.float(), (caches.WIDTH,), weight, 1e-6).bfloat16()
    for mmap in (False, True):
        sample = Dataset(tmp_path / "with", layers=["final"], mmap=mmap)[0]
        assert same_bits(sample["last_hidden_prenorm"], before)
        torch.testing.assert_close(sample["last_hidden"], after)
        torch.testing.assert_close(sample["aux_hidden"][:, 0], after)
    write_cache(tmp_path / "without", PROMPTS, fields)
    with pytest.raises(UsageError, match="no field 'last_hidden'"):
        Dataset(tmp_path / "without", fields=["last_hidden"])


def test_logits_follow_the_dtype_and_pass_gradients_on(cache):
    dataset = Dataset(cache)
    state = dataset[0]["last_hidden"].float().requires_grad_()
    with torch.inference_mode():
        dataset.logits(state)
    dataset.logits(state).sum().backward()
    torch.testing.assert_close(state.grad[0], make_head().weight.float().sum(0))
    with pytest.raises(UsageError, match="width 8"):
        dataset.logits(state[:, :4])


def test_an_incomplete_cache_is_refused_with_the_way_to_finish_it(tmp_path):
    caches.write_until(tmp_path, PROMPTS, "s2", shard_tokens=20)
    with pytest.raises(
        speccache.IncompleteCacheError, match=r"2 of 4 shards.*same `speccache capture`"
    ):
        Dataset(tmp_path)


def test_what_is_no_cache_is_named(tmp_path):
    (tmp_path / "manifest.json").write_text('{"version": 2}')
    for path, words in {
        tmp_path / "absent": "does not exist",
        tmp_path / "manifest.json": "is a file",
        tmp_path: "not a speccache cache",
    }.items():
        with pytest.raises(speccache.NotACacheError, match=words):
            Dataset(path)


def test_training_the_head_does_not_change_the_targets_logits(cache):
    dataset = Dataset(cache)
    state = dataset[0]["last_hidden"]
    dataset.head.weight.zero_()
    assert torch.equal(dataset.logits(state), state @ make_head().weight.T)
