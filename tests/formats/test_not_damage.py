"""Files of an unknown kind, unread tensors and the machine's own limits: none is damage."""

import contextlib
import errno
import gzip
import json
import os
import pickle
import resource

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

import speccache
from speccache.foreign.record import RECORD
from speccache_peers.formats import torch_files, writing
from tests.formats.helpers import (
    DECLARED,
    EXPORTING,
    LAYERS,
    edit_torch_file,
    states,
    topk,
    validate,
    write_ours,
    write_peers,
)
from tests.support.commands import run_json

TOPK_KINDS = {"distillkit": {"kind": "raw", "rows": "all"}, "modelopt-sparse": {"kind": "policy"}}
SAMPLE_FILES = {
    "specforge": "*.ckpt",
    "modelopt": "*.pt",
    "speculators": "hs_*",
    "automodel": "shard-*",
    "distillkit": "*.parquet",
    "modelopt-sparse": "*.gz",
    "deepspec": "*.bin",
}


@pytest.fixture(autouse=True)
def a_shard_for_each_sample(monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 1)


def write(tmp_path, name):
    """Return a peer's cache, its files of samples, and the keywords that open it."""
    if name in TOPK_KINDS:
        ours = write_ours(tmp_path / "ours", fields=topk(3, "float32", **TOPK_KINDS[name]))
        theirs, declared = tmp_path / name, {"pad_id": 49, "local_cache": tmp_path / "decoded"}
        speccache.convert(ours, theirs, to=name)
        (theirs / RECORD).unlink()
    else:
        theirs, declared = write_peers(tmp_path, name)[1], DECLARED[name]
    return theirs, sorted(theirs.rglob(SAMPLE_FILES[name])), declared | {"source_format": name}


def edit_file(path, edit):
    """Change a file's members by key, and save it whole."""
    if path.suffix in (".ckpt", ".pt"):
        edit_torch_file(path, edit)
    elif path.suffix == ".safetensors":
        edit(members := {key: tensor.clone() for key, tensor in load_file(path).items()})
        save_file(members, path)
    elif path.suffix == ".parquet":
        edit(members := pq.read_table(path).to_pydict())
        pq.write_table(pa.table(members), path)
    elif path.suffix == ".arrow":
        edit(members := pa.ipc.open_stream(path.read_bytes()).read_all().to_pydict())
        with pa.ipc.new_stream(path, pa.table(members).schema) as stream:
            stream.write(pa.table(members))
    elif path.suffix == ".json":
        edit(members := json.loads(path.read_text()))
        path.write_text(json.dumps(members))
    else:
        records = list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))
        for record in records:
            edit(record)
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))


def rename(key, new="other"):
    return lambda members: members.update({new: members.pop(key)})


def change(key, how):
    return lambda members: members.update({key: how(members[key])})


def assert_not_recognised(folder, declared, out):
    for attempt in (validate, speccache.Dataset, lambda f, **d: speccache.convert(f, out, **d)):
        with pytest.raises(speccache.NotACacheError, match="is not recognised") as caught:
            attempt(folder, **declared)
        assert caught.value.exit_code == 2 and "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "pattern", "edit"),
    [
        ("specforge", None, rename("hidden_states")),
        ("specforge", None, rename("loss_mask")),
        ("specforge", None, rename("target_last_hidden_states", "aux_hidden_states")),
        ("specforge", None, change("hidden_states", lambda t: t.double())),
        ("specforge", None, change("hidden_states", lambda t: t[:, 1:])),
        ("specforge", None, change("hidden_states", lambda t: torch.cat([t, t]))),
        ("specforge", None, change("input_ids", lambda t: t.numpy())),
        ("specforge", None, change("input_ids", lambda t: t.tolist())),
        ("modelopt", None, change("hidden_states", lambda t: list(t))),
        ("modelopt", None, change("aux_hidden_states", lambda t: t[:, 1:])),
        ("speculators", None, rename("token_ids")),
        ("speculators", None, change("hidden_states", lambda t: t.to(torch.float8_e4m3fn))),
        ("speculators", None, lambda m: m.update(hidden_states_scales=torch.ones(2))),
        ("speculators", "*.arrow", rename("loss_mask")),
        ("speculators", "state.json", rename("_data_files")),
        ("automodel", None, rename("target_hidden_states")),
        ("automodel", "manifest.json", change("format_version", lambda _: 3)),
        ("deepspec", "manifest.json", change("version", lambda _: 3)),
        ("deepspec", "manifest.json", change("hidden_dtype", lambda _: "float8")),
        ("distillkit", None, rename("bytepacked_indices")),
        ("modelopt-sparse", None, rename("gen_ids")),
    ],
)
def test_intact_files_of_an_unknown_kind_are_not_recognised(name, pattern, edit, tmp_path):
    theirs, files, declared = write(tmp_path, name)
    for path in theirs.glob(pattern) if pattern else files:
        edit_file(path, edit)
    assert_not_recognised(theirs, declared, tmp_path / "out")


@pytest.mark.parametrize(
    ("file", "save"),
    [
        ("data_0.ckpt", lambda stream: torch.save([torch.ones(2)], stream)),
        ("data_0.ckpt", lambda stream: pickle.dump({"input_ids": [1]}, stream, 2)),
        ("data_0.ckpt", lambda stream: np.savez(stream, input_ids=[1])),
        ("shard-000000.safetensors", lambda stream: save_file({"a": torch.ones(2)}, stream.name)),
    ],
)
def test_another_programs_file_of_a_known_name_is_not_recognised(file, save, tmp_path):
    (tmp_path / "theirs").mkdir()
    with (tmp_path / "theirs" / file).open("wb") as stream:
        save(stream)
    assert "is not recognised" in run_json("validate", tmp_path / "theirs", code=2)["error"]


def test_a_training_checkpoint_beside_the_samples_is_left_out(tmp_path):
    theirs, _, _ = write(tmp_path, "specforge")
    torch.save({"state_dict": {"weight": torch.ones(2)}}, theirs / "last.ckpt")
    found = validate(theirs, **LAYERS)
    assert found.valid and found.samples == 4 and "last.ckpt is not recognised" in found.warnings[0]


@pytest.mark.parametrize("to", ["speccache", "same"])
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        *((name, None) for name in SAMPLE_FILES if name != "deepspec"),
        ("speculators", "*.arrow"),
        ("automodel", "target_weights.safetensors"),
    ],
)
def test_an_unread_tensor_is_warned_of_once_even_in_the_last_file(name, pattern, to, tmp_path):
    theirs, files, declared = write(tmp_path, name)

    def add(members):
        like = next(value for value in members.values() if not isinstance(value, str))
        members["teacher_logits"] = like.clone() if isinstance(like, torch.Tensor) else like

    edit_file(next(theirs.glob(pattern)) if pattern else files[-1], add)
    assert sum("teacher_logits" in text for text in validate(theirs, **declared).warnings) == 1
    options = {"to": name, **EXPORTING.get(name, {})} if to == "same" else {}
    report = speccache.convert(theirs, tmp_path / "out", **declared | options)
    assert sum("teacher_logits" in text for text in report["warnings"]) == 1


def test_deepspecs_attention_mask_is_warned_of_if_it_hides_a_token(tmp_path):
    theirs, files, _ = write(tmp_path, "deepspec")
    assert validate(theirs).warnings == []
    data = bytearray(files[0].read_bytes())
    data[5 * 4] = 0  # The mask follows the sample's five int32 ids.
    files[0].write_bytes(data)
    assert "attention_mask" in speccache.convert(theirs, tmp_path / "out")["warnings"][0]


@pytest.mark.parametrize("name", ["specforge", "speculators"])
def test_a_drafts_vocabulary_is_not_dropped_in_silence(name, tmp_path):
    speccache.convert(write_ours(tmp_path / "ours"), tmp_path / name, to=name, draft_vocab_size=3)
    (warning,) = speccache.convert(tmp_path / name, tmp_path / "back")["warnings"]
    assert {"specforge": "vocab_mapping.pt", "speculators": "d2t-3.npy"}[name] in warning


@pytest.mark.parametrize("name", [*SAMPLE_FILES, "modelopt-vllm", "specforge-dflash"])
def test_an_export_holds_each_tensor_or_names_it_in_a_warning(name, tmp_path):
    custom = speccache.Field(name="reward", dtype="float32", shape=(1,))
    kind = TOPK_KINDS.get(name, TOPK_KINDS["distillkit"])
    ours = write_ours(tmp_path / "ours", fields=[*states(), *topk(3, "float32", **kind), custom])
    report = speccache.convert(ours, tmp_path / "out", to=name, **EXPORTING.get(name, {}))
    back = speccache.Dataset(tmp_path / "out", local_cache=tmp_path / "decoded")
    lost = set(speccache.Dataset(ours).fields) - set(back.fields)
    lost.add("norm.weight" if name == "automodel" else "the target's head")
    said = " ".join(report["warnings"])
    assert "reward" in lost and [tensor for tensor in lost if tensor not in said] == []


@contextlib.contextmanager
def free_descriptors(count):
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[0], 512), limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(held.pop())
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("name", SAMPLE_FILES)
def test_too_few_file_descriptors_are_no_damage(name, tmp_path):
    theirs, _, declared = write(tmp_path, name)
    assert validate(theirs, **declared).valid
    dataset = speccache.Dataset(theirs, **declared)
    with free_descriptors(0), pytest.raises(OSError) as caught:
        dataset[3]
    assert caught.value.errno == errno.EMFILE
    for count in (1, 2):
        with free_descriptors(count), contextlib.suppress(OSError):
            assert validate(theirs, **declared).problems == []


@pytest.mark.parametrize("name", ["specforge", "modelopt", "speculators", "automodel"])
def test_a_file_that_cannot_be_reached_is_not_missing(name, tmp_path):
    theirs, files, declared = write(tmp_path, name)
    dataset = speccache.Dataset(theirs, **declared)
    files[1].unlink()
    files[1].symlink_to(files[1])
    with pytest.raises(OSError, match="symbolic links"):
        dataset[1]


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't allocate memory")])
def test_a_lack_of_memory_is_no_damage(error, tmp_path, monkeypatch):
    theirs, _, _ = write(tmp_path, "specforge")
    load = torch.load

    def load_without_memory(file, map_location, **options):
        if map_location != "meta":
            raise error
        return load(file, map_location, **options)

    monkeypatch.setattr(torch_files.torch, "load", load_without_memory)
    for command in (("validate", theirs), ("convert", theirs, tmp_path / "out")):
        assert "Free some memory" in run_json(*command, "--source-layers", "0,2", code=2)["error"]


@pytest.mark.parametrize("flag", ["--source-layers", "--seq-length", "--draft-vocab-size"])
def test_a_huge_number_is_a_usage_error(flag, tmp_path):
    theirs, _, _ = write(tmp_path, "specforge")
    value = f"0,{10**400}" if flag == "--source-layers" else 10**400
    flags = ["--to", "automodel-eagle3", "--source-layers", "0,2", flag, value]
    error = run_json("convert", theirs, tmp_path / "out", *flags, code=2)["error"]
    assert flag in error and "Unexpected" not in error
