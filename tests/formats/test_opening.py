"""A peer's cache in place: what must be declared, and what a Dataset makes of it."""

import gzip
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import speccache
from speccache import UsageError
from speccache.plugin import DamagedFileError
from speccache_peers.formats import torch_files, writing
from tests.formats.helpers import (
    DECLARED,
    LAYERS,
    assert_same,
    edit_torch_file,
    states,
    write_ours,
    write_peers,
)
from tests.support.caches import files_of, same_bits
from tests.support.commands import run, run_json


@pytest.mark.parametrize("name", DECLARED)
def test_the_loader_and_the_commands_take_a_peers_cache(name, tmp_path):
    ours, theirs = write_peers(tmp_path, name, range(2, 14))
    before = files_of(theirs)
    found = speccache.Dataset(theirs, layers=[2, 0], **DECLARED[name])
    wanted = speccache.Dataset(ours, found.fields, [2, 0])
    assert found.format == name
    for options in {"batch_size": 5, "max_length": 7}, {"max_tokens": 30}:
        batches = [list(speccache.Loader(dataset, **options)) for dataset in (found, wanted)]
        assert_same(*batches)
    flags = {"automodel": ["--pad-id", 49], "deepspec": []}.get(name, ["--source-layers", "0,2"])
    report = run_json("inspect", theirs, *flags)
    assert (report["format"], report["samples"], report["tokens"]) == (name, 12, 90)
    assert report["supervised_tokens"] == wanted.supervised_counts.sum()
    assert "aux_hidden" in run("inspect", theirs, *flags).stdout
    assert run_json("validate", theirs, *flags)["samples"] == 12
    assert files_of(theirs) == before


@pytest.mark.parametrize(
    ("name", "declared", "words"),
    [
        ("automodel", {}, "--pad-id.*runs of token 49"),
        ("automodel", {"pad_id": 0}, "not padded with --pad-id 0"),
        ("deepspec", {"source_layers": [1, 3]}, "holds the layers 0,2, not 1,3"),
        ("specforge", {}, "which 2 layers.*--source-layers"),
        ("specforge", {"source_layers": [0, 1, 2]}, "holds 2 layers, and --source-layers names 3"),
        ("specforge", {"source_layers": [0, 0]}, "each layer once"),
        ("speculators", {}, "--source-layers.*one higher"),
        ("speculators", {"source_layers": [0, "final"]}, "names final"),
        ("modelopt", {"source_layers": [2, 0]}, "ascending"),
        ("modelopt", {"source_layers": [0, "final"]}, "is not its state after the final norm"),
        ("deepspec", {"source_format": "automodel"}, "files of deepspec, not of automodel"),
        ("modelopt", {"source_format": "modelop"}, "no known format"),
    ],
)
def test_what_the_files_do_not_say_is_asked_for(name, declared, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        speccache.Dataset(write_peers(tmp_path, name)[1], **declared)


def test_modelopts_script_decides_the_side_of_the_norm(tmp_path):
    _, theirs = write_peers(tmp_path, "modelopt")
    for path in theirs.glob("*.pt"):
        edit_torch_file(path, lambda members: members.pop("hidden_states_prenorm"))
    torch.save(torch.arange(4), theirs / "d2t.pt")
    with pytest.raises(UsageError, match=r"--from modelopt .*--from modelopt-vllm"):
        speccache.Dataset(theirs, **LAYERS)
    after = speccache.Dataset(theirs, source_format="modelopt", **LAYERS)
    before = speccache.Dataset(theirs, source_format="modelopt-vllm", **LAYERS)
    assert after.ids == ("s0", "s1", "s2", "s3")
    assert same_bits(after[0]["last_hidden"], before[0]["last_hidden_prenorm"])
    with pytest.raises(UsageError, match="before the norm"):
        before.select(["last_hidden"])
    edit_torch_file(theirs / "s1.pt", lambda members: members.update(hidden_states_prenorm=True))
    with pytest.raises(speccache.DamagedCacheError, match="differs from the first file"):
        after[1]


def test_a_normed_last_layer_never_passes_for_a_numbered_one(tmp_path):
    ours = write_ours(tmp_path / "ours", fields=states(layers=(0, "final")))
    speccache.convert(ours, tmp_path / "a", to="automodel", pad_id=49, model_name="m")
    assert json.loads((tmp_path / "a" / "manifest.json").read_text())["target_layer_ids"] == [0, 3]
    with pytest.raises(UsageError, match="no layer 3"):
        speccache.Dataset(tmp_path / "a", layers=[3])
    speccache.convert(ours, tmp_path / "m", to="modelopt")
    (tmp_path / "m" / ".speccache-export.json").unlink()
    with pytest.raises(UsageError, match="Write final in its place"):
        speccache.Dataset(tmp_path / "m", source_layers=[0, 3])


@pytest.mark.parametrize(
    ("pad_id", "rows", "lengths"),
    [
        # A minus marks a supervised token.
        (1, [[5, -6, -2, 1, 1], [1, -6, 7, 8, 1], [5, 1, -6, -7, -2]], [3, 4, 5]),
        (2, [[5, -6, -2, 2, 2], [5, -6, 7, 2, 2], [5, 2, -6, -7, -8]], [3, 4, 5]),
    ],
)
def test_automodels_padding_is_trimmed_also_when_it_is_the_stop_token(
    pad_id, rows, lengths, tmp_path
):
    _, theirs = write_peers(tmp_path, "automodel", [5, 5, 5])
    shard, marked = theirs / "shard-000000.safetensors", torch.tensor(rows)
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    save_file(tensors | {"input_ids": marked.abs(), "loss_mask": (marked < 0).long()}, shard)
    assert speccache.Dataset(theirs, pad_id=pad_id).lengths.tolist() == lengths


def test_automodels_padding_is_judged_on_more_than_its_first_shard(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writing, "SHARD_BYTES", 1)
    _, theirs = write_peers(tmp_path, "automodel", [20, 20, 20, 3])
    with pytest.raises(UsageError, match="runs of token 49"):
        speccache.Dataset(theirs)
    assert speccache.Dataset(theirs, pad_id=49).lengths.tolist() == [20, 20, 20, 3]
    assert "--pad-id" not in caplog.text
    speccache.Dataset(theirs, pad_id=0)
    assert "may not be padded with --pad-id 0" in caplog.text


def test_automodels_mark_of_completion_may_be_absent_but_not_false(tmp_path):
    _, theirs = write_peers(tmp_path, "automodel")
    manifest = json.loads((theirs / "manifest.json").read_text())
    del manifest["complete"]
    (theirs / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8-sig")
    assert len(speccache.Dataset(theirs, pad_id=49)) == 4
    (theirs / "manifest.json").write_text(json.dumps(manifest | {"complete": False}))
    with pytest.raises(speccache.IncompleteCacheError, match="complete: false"):
        speccache.Dataset(theirs, pad_id=49)
    assert not run_json("validate", theirs, "--pad-id", 49, code=1)["complete"]


def test_specforges_files_come_by_number_zipped_or_not_and_unpadded(tmp_path):
    ours, theirs = write_peers(tmp_path, "specforge", range(2, 14))

    def pad(members):
        for key, tensor in members.items():
            is_states = tensor.dim() == 3
            padding = (0, 0, 0, 3) if is_states else (0, 3)
            members[key] = torch.nn.functional.pad(tensor, padding, value=0.5 * is_states)

    for number in range(12):
        path = theirs / "rows_0-2000" / f"data_{number}.ckpt"
        edit_torch_file(path, pad)
        moved = theirs / f"rows_{number // 2 * 2}-{number // 2 * 2 + 2}" / path.name
        moved.parent.mkdir(exist_ok=True)
        if number % 3:
            moved.with_suffix(".ckpt.gz").write_bytes(gzip.compress(path.read_bytes()))
            path.unlink()
        else:
            path.rename(moved)
    assert_same(speccache.Dataset(theirs, **LAYERS), speccache.Dataset(ours))


def test_opening_reads_one_file_and_lengths_are_counted_once(tmp_path, monkeypatch):
    _, theirs = write_peers(tmp_path, "specforge", [3, 4])
    for number in range(2, 12):
        shutil.copy(theirs / "rows_0-2000/data_1.ckpt", theirs / f"rows_0-2000/data_{number}.ckpt")
    loads, load = [], torch_files._load
    monkeypatch.setattr(torch_files, "_load", lambda *given: loads.append(1) or load(*given))
    monkeypatch.setattr("speccache.foreign.counting._SCAN_BLOCK", 5)
    dataset = speccache.Dataset(theirs, **LAYERS)
    assert len(loads) == 1
    assert dataset.lengths.sum() == speccache.Dataset(theirs, **LAYERS).lengths.sum() == 47
    assert len(loads) == 1 + 12 + 1
    shutil.copy(theirs / "rows_0-2000/data_0.ckpt", theirs / "rows_0-2000/data_5.ckpt")
    os.utime(theirs / "rows_0-2000/data_5.ckpt", (1, 1))
    assert speccache.Dataset(theirs, **LAYERS).lengths.sum() == 46


def test_only_unreadable_samples_are_counted_again(tmp_path, monkeypatch):
    _, theirs = write_peers(tmp_path, "specforge", [3, 4, 5])
    loads, failing, load = [], {"data_1.ckpt"}, torch_files._load

    def flaky_load(path, name, whole):
        loads.append(path.name)
        if path.name in failing:
            raise DamagedFileError(name, "is truncated")
        return load(path, name, whole)

    monkeypatch.setattr(torch_files, "_load", flaky_load)
    monkeypatch.setattr("speccache.foreign.counting._SCAN_BLOCK", 2)
    assert speccache.Dataset(theirs, **LAYERS).lengths.tolist() == [3, 0, 5]
    dataset = speccache.Dataset(theirs, **LAYERS)
    loads.clear()
    failing.clear()
    assert dataset.lengths.tolist() == [3, 4, 5]
    assert loads == ["data_1.ckpt"]


def test_a_folder_of_other_files_is_no_cache(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"messages": []}\n')
    torch.save({"weight": torch.ones(2)}, tmp_path / "model.pt")
    with pytest.raises(speccache.NotACacheError):
        speccache.Dataset(tmp_path)
    with pytest.raises(speccache.NotACacheError, match=r"no \.ckpt"):
        speccache.Dataset(tmp_path, source_format="specforge")
