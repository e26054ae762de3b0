"""No damage may pass validate, and none may reach a trainer as data."""

import contextlib
import os
import shutil

import pytest

import speccache
from speccache import DamagedCacheError, SpeccacheError
from speccache.plugin import Reject
from speccache.writing import shard_sink
from tests.support import caches
from tests.support.caches import (
    files_of,
    flip_bit,
    make_head,
    make_prompts,
    reseal,
    same_bits,
    write_cache,
)
from tests.support.commands import run, run_json

LENGTHS = [3, 5, 4]
FILES = [
    "manifest.json",
    "plan.json",
    "index.arrow",
    "rejects.jsonl",
    "shards/000000.arrow",
    "shards/000001.arrow",
    "target/head.json",
    "target/weights.safetensors",
]


def write(folder):
    entries = [*make_prompts(LENGTHS), Reject(id="bad", reason="no answer")]
    return write_cache(
        folder, entries, caches.hidden() + caches.topk(), head=make_head(), shard_tokens=8
    )


@pytest.fixture
def cache(tmp_path):
    write(tmp_path / "cache")
    assert sorted(files_of(tmp_path / "cache")) == sorted(FILES)
    return tmp_path / "cache"


def read_all(cache, mmap=False):
    """Return every tensor that can be read, by sample and field."""
    found = {}
    with contextlib.suppress(SpeccacheError):
        dataset = speccache.Dataset(cache, mmap=mmap)
        for number in range(len(dataset)):
            with contextlib.suppress(DamagedCacheError):
                found |= {(number, name): tensor for name, tensor in dataset[number].items()}
        found |= dataset.head.tensors()
    return found


def assert_caught(cache, name, truth, where):
    assert name in {problem.file for problem in speccache.validate(cache).problems}, where
    for key, tensor in read_all(cache, mmap=where % 2 == 1).items():
        assert same_bits(tensor, truth[key]), where


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 23])
@pytest.mark.parametrize("name", FILES)
def test_a_flipped_bit_is_reported_and_never_read(cache, name, step):
    truth = read_all(cache)
    assert len(truth) == 6 * len(LENGTHS) + 2
    size = (cache / name).stat().st_size
    for offset in [*range(0, size, step), size - 1]:
        flip_bit(cache / name, offset, offset % 8)
        assert_caught(cache, name, truth, offset)
        flip_bit(cache / name, offset, offset % 8)
    assert speccache.validate(cache).valid


@pytest.mark.parametrize("name", FILES)
def test_a_truncation_or_an_addition_is_reported_and_never_read(cache, name):
    truth, data = read_all(cache), (cache / name).read_bytes()
    for size in [*range(0, len(data), len(data) // 16), len(data) - 1, len(data) + 1]:
        (cache / name).write_bytes((data + b"\n")[:size])
        assert_caught(cache, name, truth, size)


@pytest.mark.parametrize("name", FILES)
def test_the_remedy_that_validate_names_restores_every_byte(cache, name):
    original = files_of(cache)
    flip_bit(cache / name, len(original[name]) // 2)
    assert "`speccache repair`" in run("validate", cache, code=1).stdout
    run("repair", cache, "--reopen")
    asked = write(cache)
    assert asked == {"shards/000000.arrow": ["s0", "s1"], "shards/000001.arrow": ["s2"]}.get(
        name, []
    )
    assert files_of(cache) == original


def test_validate_lists_all_faults_with_file_and_sample(cache):
    data = (cache / "shards/000000.arrow").read_bytes()
    state = speccache.Dataset(cache)[1]["last_hidden"]
    flip_bit(cache / "shards/000000.arrow", data.index(bytes(state.untyped_storage())))
    (cache / "rejects.jsonl").write_text("")
    dataset = speccache.Dataset(cache)
    (cache / "shards/000001.arrow").unlink()

    report = run_json("validate", cache, code=1)
    assert {(p["file"], p["sample"], p["sample_id"]) for p in report["problems"]} == {
        ("rejects.jsonl", None, None),
        ("shards/000000.arrow", 1, "s1"),
        ("shards/000001.arrow", None, None),
        ("shards/000001.arrow", 2, "s2"),
    }
    assert len(dataset[0]["input_ids"]) == LENGTHS[0]
    with pytest.raises(
        DamagedCacheError, match=r"000000.arrow: sample 1 \('s1'\): last_hidden fails"
    ):
        dataset[1]
    with pytest.raises(DamagedCacheError, match=r"000001\.arrow: is missing"):
        speccache.Dataset(cache)
    with pytest.raises(DamagedCacheError, match=r"000001\.arrow: is missing.*speccache repair"):
        write(cache)
    assert "missing" in run("inspect", cache, code=1).stderr


def test_damage_after_a_good_read_is_caught_by_the_next(cache):
    dataset = speccache.Dataset(cache)
    state = bytes(dataset[2]["last_hidden"].untyped_storage())
    shard = cache / "shards/000001.arrow"
    flip_bit(shard, shard.read_bytes().index(state))
    with pytest.raises(DamagedCacheError):
        dataset[2]


def test_a_sound_shard_of_another_cache_is_refused(tmp_path):
    for seed in (0, 1):
        write_cache(tmp_path / str(seed), make_prompts([9], seed))
    shutil.copy(tmp_path / "1/shards/000000.arrow", tmp_path / "0/shards/000000.arrow")
    assert not speccache.validate(tmp_path / "0").valid
    with pytest.raises(DamagedCacheError):
        speccache.Dataset(tmp_path / "0")[0]


def test_a_pipe_in_place_of_a_file_is_refused_without_waiting(cache):
    (cache / "index.arrow").unlink()
    os.mkfifo(cache / "index.arrow")
    with pytest.raises(DamagedCacheError, match="not a regular file"):
        speccache.Dataset(cache)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m: m.update(format_version=2), "format version 2"),
        (lambda m: m.update(required_features=["holograms"]), "holograms"),
        (lambda m: m["shards"][1]["codec"].update(name="wavelet"), "wavelet"),
    ],
)
def test_a_newer_cache_is_refused_by_name(cache, edit, words):
    reseal(cache / "manifest.json", edit)
    with pytest.raises(speccache.UnsupportedCacheError, match=f"{words}.*Upgrade"):
        speccache.Dataset(cache)
    assert words in run("validate", cache, code=2).stderr


def test_an_unknown_member_is_ignored(cache):
    reseal(cache / "manifest.json", lambda manifest: manifest.update(comment="from a later writer"))
    assert speccache.validate(cache).valid


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m: m.update(digest="0" * 32), "its digest"),
        (lambda m: m["totals"].update(tokens=1), "its totals"),
        (lambda m: m["totals"].update(samples=2), "does not list the manifest's samples"),
        (lambda m: m["shards"].reverse(), "does not list the manifest's samples"),
        (lambda m: m["shards"][0].update(path="../cache/shards/000000.arrow"), "breaks the format"),
        (lambda m: m["shards"][0].update(path="/etc/hostname"), "breaks the format"),
        (lambda m: m["fields"][2].update(layers=[2, 0]), "values do not give its hash"),
        (lambda m: m["fields"][2].update(layers=[0]), "does not fit the cache's fields"),
        (lambda m: m["fields"][0].update(dtype="int16"), "Arrow record batches"),
        (lambda m: m["files"].pop(0), "does not list index.arrow"),
    ],
)
def test_a_sealed_manifest_that_lies_is_invalid(cache, edit, words):
    reseal(cache / "manifest.json", edit)
    assert words in run("validate", cache, code=1).stdout


def test_bad_values_under_right_checksums_are_invalid(tmp_path, monkeypatch):
    def values(fields, prompt):
        made = caches.make_values(fields, prompt)
        if prompt.id == "s1":
            made["aux_hidden"][2, 1, 0] = float("nan")
        return made

    monkeypatch.setattr(shard_sink, "find_invalid_value", lambda *arguments: None)
    write_cache(tmp_path, make_prompts(LENGTHS), values=values)
    output = run("validate", tmp_path, code=1).stdout
    assert "sample 1 ('s1'): NaN or Inf values in aux_hidden.2, first at token 2" in output
    assert "capture again" in output
