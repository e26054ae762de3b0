"""Caches that the peers' own code wrote, against the tensors that went into them."""

import json

import pytest
import safetensors
import torch
from safetensors.torch import load_file

import speccache
from tests.formats.helpers import validate
from tests.support.caches import REPOSITORY, files_of, same_bits

FIXTURES = REPOSITORY.parent / "shared" / "fixtures"
LAYERS = {"source_layers": [1, 3, 5]}
DECLARED = {
    "automodel_dspark": {"pad_id": 1},
    "deepspec": {},
    "specforge_eagle3": LAYERS,
    "specforge_eagle3_padded": LAYERS,
    "specforge_dflash": LAYERS,
    "specforge_dspark": LAYERS,
    "speculators": LAYERS,
    "modelopt": LAYERS | {"source_format": "modelopt"},
    "modelopt_sparse": {},
    "distillkit": {"pad_id": 1},
    "distillkit_lossy": {"pad_id": 1},
}

pytestmark = pytest.mark.skipif(not FIXTURES.is_dir(), reason=f"{FIXTURES} is absent")


def expected_of(name):
    with safetensors.safe_open(FIXTURES / name / "expected.safetensors", "pt") as file:
        info = json.loads(file.metadata()["info"])
    tensors = load_file(FIXTURES / name / "expected.safetensors")
    samples = []
    for number in range(info["num_samples"]):
        stored = {k.partition("/")[2]: t for k, t in tensors.items() if k.startswith(f"{number}/")}
        ids = stored["input_ids"]
        sample = {"input_ids": ids, "loss_mask": stored.get("loss_mask", ids * 0 + 1).bool()}
        sample |= {key: stored[key] for key in ("aux_hidden", "last_hidden") if key in stored}
        if info.get("last_hidden") == "pre_norm":
            sample["last_hidden_prenorm"] = sample.pop("last_hidden")
        if "top_k" in info:
            values, order = stored["topk_logprobs"].float().sort(descending=True, stable=True)
            rows, shape = stored["topk_positions"], (len(ids), info["top_k"])
            sample["topk_ids"] = torch.zeros(shape, dtype=torch.int64)
            sample["topk_ids"][rows] = stored["topk_ids"].gather(1, order) * values.isfinite()
            sample["topk_logprobs"] = torch.full(shape, -torch.inf)
            sample["topk_logprobs"][rows] = values
        samples.append(sample)
    return info, samples


@pytest.mark.parametrize("name", DECLARED)
def test_a_fixture_equals_its_expected_tensors_in_place_and_converted(name, tmp_path):
    info, expected = expected_of(name)
    folder, declared = FIXTURES / name / "cache", DECLARED[name]
    before = files_of(folder)
    report = speccache.convert(folder, tmp_path / "ours", **declared)
    for dataset in speccache.Dataset(folder, **declared), speccache.Dataset(tmp_path / "ours"):
        assert list(dataset.layers) == info.get("layer_ids", [])
        assert list(dataset.ids) == info.get("ids", list("012345"))
        assert dataset.lengths.tolist() == [13, 17, 11, 20, 14, 12]
        for sample, wanted in zip(dataset, expected, strict=True):
            assert sample.keys() == wanted.keys()
            assert [key for key in wanted if not same_bits(sample[key], wanted[key])] == []
    found = validate(folder, **declared)
    assert (found.problems, found.digest) == ([], report["digest"])
    assert files_of(folder) == before


def test_automodels_head_gives_the_teachers_logits():
    dataset = speccache.Dataset(FIXTURES / "automodel_dspark" / "cache", pad_id=1)
    states = dataset[0]["last_hidden"].float()
    weight = load_file(FIXTURES / "teacher.safetensors")["lm_head.weight"]
    torch.testing.assert_close(dataset.logits(states), states @ weight.bfloat16().float().T)


@pytest.mark.parametrize("name", ["automodel_eagle3", "automodel_eagle3_topk"])
def test_automodels_eagle3_cache_is_refused_with_its_reason(name):
    with pytest.raises(speccache.UsageError, match=r"first token and its final hidden state"):
        speccache.Dataset(FIXTURES / name / "cache", pad_id=1)


@pytest.mark.parametrize("name", ["automodel_eagle3", "automodel_eagle3_topk"])
def test_the_eagle3_export_of_the_same_samples_is_automodels_own(name, tmp_path):
    theirs = json.loads((FIXTURES / name / "cache" / "manifest.json").read_text())
    speccache.convert(
        FIXTURES / "automodel_dspark" / "cache",
        tmp_path / "out",
        to="automodel-eagle3",
        pad_id=1,
        draft_vocab_size=32,
        top_k=theirs["target_probs_topk"] or None,
    )
    ours = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert ours.keys() == theirs.keys()
    shard = load_file(tmp_path / "out" / "shard-000000.safetensors")
    wanted = load_file(FIXTURES / name / "cache" / "shard-000000.safetensors")
    assert {k: (t.dtype, t.shape[1:]) for k, t in shard.items()} == {
        k: (t.dtype, t.shape[1:]) for k, t in wanted.items()
    }
    for key in ("input_ids", "attention_mask", "loss_mask"):
        assert torch.equal(shard[key][:4], wanted[key])
    real = wanted["attention_mask"].bool()
    assert same_bits(shard["aux_hidden_states"][:4][real], wanted["aux_hidden_states"][real])
