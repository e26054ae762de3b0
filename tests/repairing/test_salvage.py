import json
import shutil

import pytest

import speccache
from tests.repairing import toy
from tests.repairing.toy import SHARDS, damage_state
from tests.support import caches
from tests.support.caches import files_of, flip_bit, make_prompts, same_bits, write_cache
from tests.support.commands import run, run_json


def assert_holds(cache, truth, ids):
    dataset = speccache.Dataset(cache)
    assert dataset.ids == tuple(ids)
    for name, sample in zip(ids, dataset, strict=True):
        assert sample.keys() == truth[name].keys()
        assert all(same_bits(sample[key], truth[name][key]) for key in sample)
    assert speccache.validate(cache).valid


def samples_of(cache):
    dataset = speccache.Dataset(cache)
    return dict(zip(dataset.ids, dataset, strict=True))


@pytest.mark.parametrize("lost", [None, "manifest.json", "plan.json"])
def test_the_intact_samples_are_copied_and_the_others_listed(cache, tmp_path, lost):
    truth, original = samples_of(cache), files_of(cache)
    damage_state(cache, 2)
    for path in filter(None, [SHARDS[2], "../model", "../cache.json", lost]):
        (cache / path).unlink()
    before = files_of(cache, runs=True)
    report = run_json("repair", cache, "--salvage", tmp_path / "new")
    assert [(entry["id"], entry["file"]) for entry in report["lost"]] == [
        ("s2", SHARDS[1]),
        ("s4", SHARDS[2]),
    ]
    assert_holds(tmp_path / "new", truth, ["s0", "s1", "s3"])
    lines = (tmp_path / "new/rejects.jsonl").read_text().splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["bad", "s2", "s4"]
    assert files_of(tmp_path / "new/target") == files_of(cache / "target")
    assert speccache.Dataset(tmp_path / "new").attributes(0) == {}
    assert files_of(cache, runs=True) == before != original
    # It is still of a kind with new captures.
    speccache.merge([tmp_path / "new", toy.capture(tmp_path, "more", rows=1)], tmp_path / "both")


@pytest.mark.parametrize("layers", [(0, "final", 2), ("final",)])
def test_the_index_finds_the_samples_of_a_shard_whose_description_is_damaged(layers, tmp_path):
    fields = caches.hidden(layers=layers) + caches.topk()
    write_cache(tmp_path / "old", make_prompts([3, 300, 5]), fields)
    truth, shard = samples_of(tmp_path / "old"), tmp_path / "old" / SHARDS[0]
    flip_bit(shard, shard.read_bytes().index(b'"id":"s0"'))
    saved = speccache.salvage(tmp_path / "old", tmp_path / "new")
    assert [reject.id for reject in saved.lost] == ["s0"]
    assert_holds(tmp_path / "new", truth, ["s1", "s2"])


def test_what_nothing_describes_is_counted_and_a_damaged_head_left_out(cache, tmp_path):
    truth = samples_of(cache)
    for name in ("index.arrow", SHARDS[0]):
        (cache / name).unlink()
    flip_bit(cache / "target/weights.safetensors", 300)
    result = run("repair", cache, "--salvage", tmp_path / "new")
    assert "all its 2 samples" in result.stdout and "0 by id, and 1 whole shard" in result.stdout
    assert "left out: target/weights.safetensors" in result.stderr
    assert_holds(tmp_path / "new", truth, ["s2", "s3", "s4"])
    assert speccache.inspect(tmp_path / "new")["head"] is None


def test_nothing_to_salvage_or_a_wrong_folder_is_refused(cache, tmp_path):
    assert "never changed" in run("repair", cache, "--salvage", cache / "new", code=2).stderr
    assert "no other flag" in run("repair", cache, "--salvage", "x", "--reopen", code=2).stderr
    shutil.rmtree(cache / "shards")
    assert "no intact sample" in run("repair", cache, "--salvage", tmp_path / "new", code=1).stderr
    assert not (tmp_path / "new").exists()


def test_an_unfinished_capture_keeps_its_tokenizer_and_config(cache, tmp_path, monkeypatch):
    make_values, part = caches.make_values, tmp_path / "part"

    def crash(fields, prompt):
        if prompt.id == "s4":
            raise caches.Crash
        return make_values(fields, prompt)

    monkeypatch.setattr(caches, "make_values", crash)
    with pytest.raises(caches.Crash):
        toy.capture(tmp_path, out=part)
    assert "tokenizer" not in run("repair", part, "--salvage", tmp_path / "new").stderr
    assert_holds(tmp_path / "new", samples_of(cache), ["s0", "s1", "s2", "s3"])
    assert files_of(tmp_path / "new/target") == files_of(cache / "target")
    flip_bit(next(part.glob("prepared/*.gz")), 20)
    assert "has none" in run("repair", part, "--salvage", tmp_path / "bare").stderr
    assert "as --salvage" in run("repair", part, "--salvage", tmp_path / "model", code=1).stderr
