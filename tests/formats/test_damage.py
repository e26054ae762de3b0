"""What `validate` finds in a peer's cache, and what the other readers do with it."""

import fractions
import json
import os
import re
import shlex

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

import speccache
from speccache import DamagedCacheError
from speccache_peers.formats import writing
from tests.formats.helpers import (
    DECLARED,
    EXPORTING,
    LAYERS,
    assert_same,
    edit_torch_file,
    topk,
    validate,
    write_ours,
    write_peers,
)
from tests.support.caches import flip_bit
from tests.support.commands import run_json

# With a shard for each sample, the file of sample 1.
SECOND = {
    "automodel": "shard-000001.safetensors",
    "deepspec": "shard-00001.bin",
    "specforge": "rows_0-2000/data_1.ckpt",
    "speculators": "hidden_states/hs_1.safetensors",
    "modelopt": "s1.pt",
}


@pytest.fixture(autouse=True)
def a_shard_for_each_sample(monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 1)


def put_nan(name, path):
    if name == "deepspec":
        path.write_bytes(path.read_bytes()[:-2] + b"\xc0\x7f")
    elif path.suffix == ".safetensors":
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        next(t for t in tensors.values() if t.is_floating_point()).view(-1)[3] = torch.nan
        save_file(tensors, path)
    else:
        edit_torch_file(path, lambda members: members["hidden_states"].view(-1)[3].fill_(torch.nan))


@pytest.mark.parametrize("name", SECOND)
@pytest.mark.parametrize("fault", ["NaN", "truncated"])
def test_one_bad_sample_is_named_and_a_conversion_keeps_the_others(name, fault, tmp_path):
    ours, theirs = write_peers(tmp_path, name)
    path, declared = theirs / SECOND[name], DECLARED[name]
    if fault == "NaN":
        put_nan(name, path)
    else:
        os.truncate(path, path.stat().st_size - 40)
        with pytest.raises(DamagedCacheError, match=f"{SECOND[name]}.*truncated"):
            list(speccache.Loader(speccache.Dataset(theirs, **declared), batch_size=1))
    (problem,) = validate(theirs, **declared).problems
    assert (problem.file, problem.sample) == (SECOND[name], 1)
    assert fault in problem.cause
    with pytest.raises(speccache.SpeccacheError, match="--max-reject-rate"):
        speccache.convert(theirs, tmp_path / "back", **declared)
    assert not (tmp_path / "back" / "manifest.json").exists()
    report = speccache.convert(theirs, tmp_path / "back", max_reject_rate=0.3, **declared)
    assert report["rejected"] == 1
    assert fault in (tmp_path / "back" / "rejects.jsonl").read_text()
    assert_same(
        speccache.Dataset(tmp_path / "back"), [speccache.Dataset(ours)[n] for n in (0, 2, 3)]
    )
    with pytest.raises(DamagedCacheError, match="An export leaves no sample out"):
        speccache.convert(theirs, tmp_path / "on", to=name, **declared | EXPORTING.get(name, {}))


@pytest.mark.parametrize("name", ["automodel", "deepspec", "specforge", "speculators"])
def test_a_missing_file_is_a_problem(name, tmp_path, caplog):
    _, theirs = write_peers(tmp_path, name)
    (theirs / SECOND[name]).unlink()
    (problem,) = validate(theirs, **DECLARED[name]).problems
    assert SECOND[name].endswith(problem.file) and "missing" in problem.cause
    if name in ("automodel", "deepspec"):
        with pytest.raises(DamagedCacheError, match="is missing"):
            speccache.Dataset(theirs, **DECLARED[name])
    else:
        # These two tools leave gaps by design.
        assert speccache.Dataset(theirs, **DECLARED[name]).ids == ("0", "2", "3")
        assert "left out" in caplog.text


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m: m["loss_mask"].zero_(), "loss mask is empty"),
        (lambda m: m.update(loss_mask=m["loss_mask"].tolist()), "no loss_mask that is a tensor"),
        (lambda m: m.update(loss_mask=m["loss_mask"][:0]), "no loss_mask that is a tensor"),
        (lambda m: m["loss_mask"].fill_(2), "neither 0 nor 1"),
        (lambda m: m["input_ids"][0].fill_(-1), "outside the vocabulary"),
        (lambda m: m["hidden_states"][2].zero_(), "all-zero"),
        (lambda m: m.update(hidden_states=m["hidden_states"][1:]), "9 tokens, and 8 states"),
        (lambda m: m.update(hidden_states=m["hidden_states"].float()), "torch.float32"),
        (lambda m: m.pop("aux_hidden_states"), "has no aux_hidden_states"),
        (lambda m: m.update(note=fractions.Fraction(1, 2)), "objects other than tensors"),
    ],
)
def test_a_fault_in_one_file_is_found(edit, cause, tmp_path):
    _, theirs = write_peers(tmp_path, "modelopt")
    edit_torch_file(theirs / "s1.pt", edit)
    (problem,) = run_json("validate", theirs, "--source-layers", "0,2", code=1)["problems"]
    assert problem["file"] == "s1.pt" and cause in problem["cause"]


@pytest.mark.parametrize("value", [torch.nan, 0])
@pytest.mark.parametrize(
    ("name", "file"), [("modelopt", "s0.pt"), ("specforge", "rows_0-2000/data_0.ckpt")]
)
def test_a_dead_first_sample_is_damage_and_no_sign_of_the_final_state(name, file, value, tmp_path):
    _, theirs = write_peers(tmp_path, name)

    def kill(members):
        for member in members.values():
            if isinstance(member, torch.Tensor) and member.is_floating_point():
                member.fill_(value)

    edit_torch_file(theirs / file, kill)
    assert {(p.file, p.sample) for p in validate(theirs, **LAYERS).problems} == {(file, 0)}


@pytest.mark.parametrize("name", ["automodel", "modelopt"])
def test_the_command_in_an_error_lists_the_damage(name, tmp_path):
    _, theirs = write_peers(tmp_path, name)
    os.truncate(theirs / SECOND[name], 100)
    with pytest.raises(DamagedCacheError) as raised:
        speccache.Dataset(theirs, source_format=name, **DECLARED[name])[1]
    command = shlex.split(re.search("`speccache (validate .*?)`", str(raised.value))[1])
    assert [p["file"] for p in run_json(*command, code=1)["problems"]] == [SECOND[name]]


def test_restored_files_convert_as_the_error_says(tmp_path):
    _, theirs = write_peers(tmp_path, "speculators")
    path = theirs / SECOND["speculators"]
    sound = path.read_bytes()
    path.write_bytes(sound[:-9])
    with pytest.raises(DamagedCacheError, match="Restore those files and convert into a new DST"):
        speccache.convert(theirs, tmp_path / "first", **LAYERS)
    path.write_bytes(sound)
    with pytest.raises(speccache.IdentityError):
        speccache.convert(theirs, tmp_path / "first", **LAYERS)
    assert speccache.convert(theirs, tmp_path / "second", **LAYERS)["samples"] == 4


def test_a_flipped_bit_in_a_torch_file_is_found_even_in_the_first(tmp_path):
    ours, theirs = write_peers(tmp_path, "modelopt")
    row = speccache.Dataset(ours)[0]["last_hidden"][1].view(torch.uint8).numpy().tobytes()
    flip_bit(theirs / "s0.pt", (theirs / "s0.pt").read_bytes().index(row))
    (problem,) = validate(theirs, **LAYERS).problems
    assert problem.sample == 0 and "CRC" in problem.cause


def test_speculators_states_must_be_finished_and_of_their_row(tmp_path):
    _, theirs = write_peers(tmp_path, "speculators", [4, 4, 4, 4])
    files = theirs / "hidden_states"
    (files / "hs_1.safetensors").write_bytes((files / "hs_0.safetensors").read_bytes())
    (files / "hs_2.safetensors.lock").touch()
    (files / "hs_3.safetensors").unlink()
    causes = {
        problem.file[-15:-12]: problem.cause for problem in validate(theirs, **LAYERS).problems
    }
    assert causes.keys() == {"s_1", "s_2", "s_3"}
    assert "other token_ids" in causes["s_1"] and ".lock" in causes["s_2"]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("automodel", "manifest.json"),
        ("automodel", "target_weights.safetensors"),
        ("deepspec", "manifest.json"),
        ("deepspec", "samples.idx"),
        ("speculators", "state.json"),
        ("speculators", "data-00000-of-00001.arrow"),
    ],
)
def test_a_truncated_index_or_manifest_is_named(name, file, tmp_path):
    _, theirs = write_peers(tmp_path, name)
    os.truncate(theirs / file, (theirs / file).stat().st_size * 3 // 4)
    assert [problem.file for problem in validate(theirs, **DECLARED[name]).problems] == [file]


def test_deepspecs_shards_stay_inside_its_folder(tmp_path):
    _, theirs = write_peers(tmp_path, "deepspec")
    manifest = json.loads((theirs / "manifest.json").read_text())
    manifest["shards"][0]["file_name"] = "../ours/index.arrow"
    (theirs / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DamagedCacheError, match="file_name"):
        speccache.Dataset(theirs)


def test_distillkits_gaps_damage_and_appended_pad_token(tmp_path):
    ours = write_ours(tmp_path / "ours", fields=topk(3, "float32", kind="raw", rows="all"))
    theirs = tmp_path / "theirs"
    speccache.convert(ours, theirs, to="distillkit")
    (theirs / ".speccache-export.json").unlink()
    last = pq.read_table(theirs / "data_0.parquet")["input_ids"][0][-1].as_py()
    trimmed = speccache.Dataset(theirs, pad_id=last)[0]
    assert_same([trimmed], [speccache.Dataset(ours).read(0, 0, -1)], ["input_ids", "topk_logprobs"])
    (theirs / "data_1.parquet").unlink()
    os.truncate(theirs / "data_2.parquet", 100)
    assert [p.file for p in validate(theirs, pad_id=0).problems] == [
        "data_1.parquet",
        "data_2.parquet",
    ]
    with pytest.raises(DamagedCacheError, match="1 of the 3 files"):
        speccache.Dataset(theirs, pad_id=0)
