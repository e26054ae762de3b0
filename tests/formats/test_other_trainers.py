"""Files laid out as AngelSlim, the original EAGLE and the FP8 connector of speculators do."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import speccache
from speccache.checks.samples import open_samples
from speccache.foreign.declared import Declared
from tests.formats.helpers import LAYERS, Listener, assert_same, validate, write_ours, write_peers
from tests.support.caches import REPOSITORY, same_bits
from tests.support.commands import run_json
from tests.support.models import save_model

INPUTS = REPOSITORY.parent / "shared" / "inputs"
needs_inputs = pytest.mark.skipif(not INPUTS.is_dir(), reason=f"{INPUTS} is absent")


@pytest.fixture
def samples(tmp_path):
    samples = list(speccache.Dataset(write_ours(tmp_path / "ours"), "aux,last"))
    for sample in samples:
        # A real token, which SpecForge's padding would look like.
        sample["input_ids"][-1], sample["loss_mask"][-1], sample["loss_mask"][1] = 0, False, True
    return samples


def save(path, **members):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(members, path)


def batched(sample):
    return {
        "input_ids": sample["input_ids"][None],
        "loss_mask": sample["loss_mask"].long()[None],
        "hidden_states": sample["aux_hidden"].flatten(1)[None],
    }


def assert_reads_as(folder, format, wanted, out, **declared):
    report = speccache.convert(folder, out, **declared)
    assert report["from"] == format
    for dataset in speccache.Dataset(folder, **declared), speccache.Dataset(out):
        assert dataset[0].keys() == wanted[0].keys()
        assert_same(dataset, wanted)
    found = validate(folder, **declared)
    assert (found.problems, found.warnings, found.digest) == ([], [], report["digest"])
    return report


def test_angelslims_eagle3_files(samples, tmp_path):
    folder = tmp_path / "theirs"
    for number, sample in enumerate(samples):
        path = folder / f"rank_{number // 2}/rows_0-5000/data_{number % 2}.ckpt"
        save(path, **batched(sample), target_hiddens=sample["last_hidden"][None], position_ids=None)
    assert (
        assert_reads_as(folder, "angelslim", samples, tmp_path / "out", **LAYERS)["warnings"] == []
    )
    assert "last_hidden" in speccache.Dataset(folder, source_format="specforge", **LAYERS).fields


@pytest.mark.parametrize("shard", ["", "shard_00000/"])
def test_angelslims_dflash_files(samples, tmp_path, shard):
    folder = tmp_path / "theirs"
    paths = [folder / f"{shard}sample_{n:08d}_rank{n // 3}.ckpt" for n in range(4)]
    for padding, (path, sample) in enumerate(zip(paths, samples, strict=True)):
        del sample["last_hidden"]
        padded = {key: torch.cat([rows, rows[:padding]]) for key, rows in sample.items()}
        attended = torch.arange(len(padded["input_ids"])) < len(sample["input_ids"])
        save(path, **batched(padded), attention_mask=attended.long()[None])
    assert (
        assert_reads_as(folder, "angelslim", samples, tmp_path / "out", **LAYERS)["warnings"] == []
    )
    paths[0].unlink()
    assert [problem.file for problem in validate(folder, **LAYERS).problems] == [paths[0].name]


def test_the_original_eagles_files(samples, tmp_path):
    for number, sample in enumerate(samples):
        del sample["aux_hidden"]
        sample["last_hidden"] = sample["last_hidden"].half()
        save(
            tmp_path / f"theirs/{number // 2}/data_{number % 2}.ckpt",
            input_ids=sample["input_ids"],
            hidden_state=sample["last_hidden"],
            loss_mask=sample["loss_mask"].long(),
        )
    assert_reads_as(tmp_path / "theirs", "eagle1", samples, tmp_path / "out")
    with pytest.raises(speccache.UsageError, match="holds no layers"):
        speccache.Dataset(tmp_path / "theirs", **LAYERS)


def dequantized(folder, count):
    for number in range(count):
        file = load_file(folder / f"hidden_states/hs_{number}.safetensors")
        states = file["hidden_states"].bfloat16() * file["hidden_states_scales"].bfloat16()
        yield {"aux_hidden": states[:, :-1], "last_hidden_prenorm": states[:, -1]}


def test_the_fp8_files_of_speculators(tmp_path):
    ours, theirs = write_peers(tmp_path, "speculators")
    for path in (theirs / "hidden_states").iterdir():
        file = {key: tensor.clone() for key, tensor in load_file(path).items()}
        scales = file["hidden_states"].float().abs().amax((1, 2), keepdim=True) / 448
        states = (file["hidden_states"] / scales).to(torch.float8_e4m3fn)
        save_file(file | {"hidden_states": states, "hidden_states_scales": scales}, path)
    exact = speccache.Dataset(ours, "aux,prenorm")
    wanted = [sample | states for sample, states in zip(exact, dequantized(theirs, 4), strict=True)]
    report = assert_reads_as(theirs, "speculators", wanted, tmp_path / "out", **LAYERS)
    assert report["lossy_codecs"] == ["fp8"]
    stored, true = (torch.cat([s["aux_hidden"][:, 0] for s in d]).float() for d in (wanted, exact))
    error = ((stored - true).norm(dim=1) / true.norm(dim=1)).mean()
    allowed = open_samples(tmp_path / "out", Declared.parse()).codec_error("last_hidden_prenorm")
    assert error <= allowed < 2 * error
    part = speccache.Dataset(theirs, **LAYERS).read(1, 2, 6)["aux_hidden"]
    assert same_bits(part, wanted[1]["aux_hidden"][2:6])
    assert torch.allclose(part, exact[1]["aux_hidden"][2:6], rtol=0.08, atol=0.01)


def test_speculators_gets_its_maps_under_both_names(tmp_path):
    listener, folder = Listener(), tmp_path / "out"
    ours = write_ours(tmp_path / "ours")
    speccache.convert(ours, folder, to="speculators", draft_vocab_size=3, reporter=listener)
    for name in ("d2t", "t2d"):
        assert np.array_equal(np.load(folder / f"{name}-3.npy"), np.load(folder / f"{name}.npy"))
    assert "trainer of speculators --draft-vocab-size 3" in listener


@needs_inputs
@pytest.mark.parametrize(
    ("name", "key", "lengths"),
    [
        ("15-angelslim", "target_hiddens", [10, 12, 11, 13]),
        ("19-eagle1", "hidden_state", [8, 9, 10, 11]),
        ("16-speculators-fp8", None, [8, 9, 10]),
    ],
)
def test_the_shared_caches(name, key, lengths, tmp_path):
    flags = [] if name == "19-eagle1" else ["--source-layers", "1,5,8"]
    assert run_json("validate", INPUTS / name, *flags)["valid"]
    assert run_json("convert", INPUTS / name, tmp_path / "out", *flags)["warnings"] == []
    dataset = speccache.Dataset(tmp_path / "out")
    assert dataset.lengths.tolist() == lengths
    assert dataset.layers == ((1, 5, 8) if flags else ())
    wanted = [
        {"last_hidden": torch.load(path)[key].flatten(0, -2)}
        for path in sorted((INPUTS / name).rglob("*.ckpt"))
    ]
    assert_same(wanted if key else list(dequantized(INPUTS / name, 3)), dataset)


@needs_inputs
def test_the_shared_rows_give_their_vocabulary(tmp_path):
    model, data = save_model(tmp_path / "model"), INPUTS / "20-vocab-rows.jsonl"
    speccache.capture(model=model, data=data, out=tmp_path / "a", fields="aux,prenorm", layers="0")
    speccache.convert(tmp_path / "a", tmp_path / "b", to="speculators", draft_vocab_size=4)
    assert np.load(tmp_path / "b/d2t-4.npy").tolist() == [40, 40, 88, 117]
    assert np.flatnonzero(np.load(tmp_path / "b/t2d-4.npy")).tolist() == [40, 41, 90, 120]
