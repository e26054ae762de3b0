import json
import shutil

import pytest

import speccache
from speccache import DamagedCacheError, IdentityError, IncompleteCacheError, UsageError
from speccache.storage import open_store
from speccache.writing.runs import read_runs
from tests.repairing import toy
from tests.repairing.toy import SAMPLES, SHARDS, damage_state
from tests.support import caches
from tests.support.caches import files_of, flip_bit, make_prompts, reseal, write_cache
from tests.support.commands import run, run_json

DERIVED = ["manifest.json", "index.arrow", "rejects.jsonl"]
TARGET = [f"target/{n}" for n in ("head.json", "weights.safetensors", "config.json")]
FILES = [*DERIVED, "plan.json", *TARGET, "target/tokenizer.json.gz", *SHARDS]


def set_aside(cache):
    """Return the contents of runs/damaged/, by each file's path in the cache."""
    return {name.split("/", 1)[1]: data for name, data in files_of(cache / "runs/damaged").items()}


def remove_inputs(cache, *names):
    for name in names or ("model", "cache.json"):
        (cache.parent / name).unlink()


@pytest.mark.parametrize("harm", ["flipped", "truncated", "deleted"])
@pytest.mark.parametrize("name", FILES)
def test_any_one_file_comes_back_byte_for_byte(cache, engine, name, harm):
    original = files_of(cache)
    assert sorted(original) == sorted(FILES)
    if harm == "flipped":
        flip_bit(cache / name, len(original[name]) // 2)
    else:
        (cache / name).write_bytes(original[name][:-9])
    damaged = {name: (cache / name).read_bytes()}
    if harm == "deleted":
        (cache / name).unlink()
    done = speccache.repair(cache)
    assert files_of(cache) == original
    assert engine.asked == SAMPLES.get(name, [])
    assert done.digest == done.original_digest == json.loads(original["manifest.json"])["digest"]
    assert list(done.damage) == list(done.mended) == [name]
    assert set_aside(cache) == ({} if harm == "deleted" else damaged)
    assert not (cache / "runs/repair").exists()


def test_the_command_that_an_error_names_works(cache):
    original = files_of(cache)
    damage_state(cache, 3)
    with pytest.raises(DamagedCacheError, match="`speccache repair"):
        speccache.Dataset(cache)[3]
    assert "`speccache repair" in run("validate", cache, code=1).stdout
    before = files_of(cache, runs=True)
    report = run_json("repair", cache, "--dry-run", code=1)
    assert list(report["damage"]) == [SHARDS[1]]
    assert [found["layers"] for found in report["settings"].values()] == [[0, 2]]
    assert files_of(cache, runs=True) == before
    assert "has its original digest" in run("repair", cache).stdout
    assert files_of(cache) == original


def test_an_intact_cache_is_left_as_it_is(cache):
    remove_inputs(cache)
    before = files_of(cache, runs=True)
    assert "is intact" in run("repair", cache).stdout
    assert files_of(cache, runs=True) == before
    assert "does not exist" in run("repair", cache / "nothing", code=2).stderr


def test_all_that_derives_from_the_shards_needs_no_model_and_no_data(cache):
    original = files_of(cache)
    remove_inputs(cache)
    (cache / "manifest.json").unlink()
    with pytest.raises(IncompleteCacheError, match=r"`speccache repair .*` rebuilds a lost"):
        speccache.Dataset(cache)
    for name in DERIVED[1:]:
        (cache / name).unlink()
    speccache.repair(cache)
    assert files_of(cache) == original


@pytest.mark.parametrize(
    "edit", [lambda m: m["totals"].update(tokens=1), lambda m: m["files"].pop(0)]
)
def test_a_sealed_manifest_that_lies_is_derived_anew(cache, edit):
    original = files_of(cache)
    reseal(cache / "manifest.json", edit)
    speccache.repair(cache)
    assert files_of(cache) == original


@pytest.mark.parametrize("place", ["state", "footer"])
def test_a_shards_own_tokens_spare_the_data(cache, engine, place):
    original = files_of(cache)
    remove_inputs(cache, "cache.json")
    if place == "state":
        damage_state(cache, 0)
        damage_state(cache, 2)
    else:
        flip_bit(cache / SHARDS[0], len(original[SHARDS[0]]) - 1)
    speccache.repair(cache)
    assert files_of(cache) == original
    assert engine.asked == SAMPLES[SHARDS[0]] + SAMPLES[SHARDS[1]] * (place == "state")


def test_a_shard_with_a_sample_that_its_forward_rejected_needs_the_data(tmp_path, engine):
    engine.spoils = "s1"
    cache = toy.capture(tmp_path, max_reject_rate=0.3)
    original = files_of(cache)
    damage_state(cache, 0)
    engine.asked.clear()
    speccache.repair(cache)
    assert (engine.asked, files_of(cache)) == (["s0", "s1"], original)


def test_what_has_moved_is_named_and_can_be_given(cache, tmp_path):
    original = files_of(cache)
    (cache / SHARDS[2]).unlink()
    for name in ("model", "cache.json"):
        (tmp_path / name).rename(tmp_path / f"new-{name}")
    error = run("repair", cache, code=2).stderr
    assert f"--model {tmp_path}/model and --data {tmp_path}/cache.json" in error
    assert "--salvage" in error
    run("repair", cache, "--model", tmp_path / "new-model", "--data", tmp_path / "new-cache.json")
    assert files_of(cache) == original
    # The next repair knows the new places.
    (cache / SHARDS[0]).unlink()
    speccache.repair(cache)
    assert files_of(cache) == original


def test_relative_paths_are_found_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache = toy.capture(tmp_path, model="model", data="cache.json")
    original = files_of(cache)
    monkeypatch.chdir(cache)
    (cache / SHARDS[0]).unlink()
    speccache.repair(".")
    assert files_of(cache) == original


def test_the_plan_alone_has_the_settings(tmp_path):
    cache = toy.capture(tmp_path, seed=3, layers=[3], template_options={"enable_thinking": False})
    original = files_of(cache)
    shutil.rmtree(cache / "runs")
    (cache / SHARDS[1]).unlink()
    speccache.repair(cache)
    assert files_of(cache) == original


@pytest.mark.parametrize(("name", "member"), [("model", "weights"), ("cache.json", "data")])
def test_another_model_or_data_is_refused_by_name(cache, engine, name, member):
    (cache / SHARDS[0]).unlink()
    before = files_of(cache)
    with (cache.parent / name).open("a") as file:
        file.write(" ")
    with pytest.raises(IdentityError, match=f"{member}: the cache has .*\n.*--model") as caught:
        speccache.repair(cache, accept_new_digest=True)
    assert "--out" not in str(caught.value)
    assert (engine.asked, files_of(cache)) == ([], before)


@pytest.mark.parametrize("lost", [[], ["manifest.json"], ["manifest.json", "index.arrow"]])
def test_other_values_stop_it_until_they_are_accepted(cache, engine, lost):
    digest = speccache.inspect(cache)["digest"]
    damage_state(cache, 2)
    for name in lost:
        (cache / name).unlink()
    before, engine.device = files_of(cache), "H100"
    error = run("repair", cache, code=1).stderr
    for words in (
        f"{SHARDS[1]}: 2 of 2 samples have other values",
        f"the digest was {digest}",
        'device was "A100" and is "H100"',
    ):
        assert words in error
    assert files_of(cache) == before

    report = run_json("repair", cache, "--accept-new-digest")
    assert engine.asked == ["s2", "s3"]
    assert report["original_digest"] == digest != report["digest"]
    assert speccache.validate(cache).digest == report["digest"]
    assert speccache.validate(cache).valid
    replaced = before.keys() & {SHARDS[1], "index.arrow", "manifest.json"}
    assert sorted(set_aside(cache).values()) == sorted(before[name] for name in replaced)


@pytest.mark.parametrize("lost", [[SHARDS[0]], [SHARDS[0], "index.arrow"]])
def test_after_a_stop_the_captures_own_hardware_still_gives_the_original(cache, engine, lost):
    original = files_of(cache)
    for name in lost:
        (cache / name).unlink()
    engine.device = "H100"
    run("repair", cache, code=1)
    engine.device = "A100"
    speccache.repair(cache)
    assert files_of(cache) == original


def test_the_index_knows_the_digest_when_the_manifest_and_a_shard_are_gone(cache, engine):
    digest = speccache.inspect(cache)["digest"]
    for name in ("manifest.json", SHARDS[0]):
        (cache / name).unlink()
    engine.device = "H100"
    with pytest.raises(DamagedCacheError, match=f"the digest was {digest}"):
        speccache.repair(cache)


def test_another_head_is_no_more_accepted_than_other_values(cache, monkeypatch):
    (cache / "target/weights.safetensors").unlink()
    monkeypatch.setattr(toy.ToyProducer, "head", lambda self: caches.make_head(seed=1))
    assert "has other weights" in run("repair", cache, code=1).stderr
    speccache.repair(cache, accept_new_digest=True)
    assert speccache.validate(cache).valid
    head = json.loads((cache / "target/head.json").read_bytes())
    assert head["weights"] in json.loads((cache / "manifest.json").read_bytes())["files"]


def test_a_copy_that_is_damaged_elsewhere_spares_model_and_data(cache, tmp_path):
    original = files_of(cache)
    backup = shutil.copytree(cache, tmp_path / "backup")
    remove_inputs(cache)
    damage_state(backup, 4)
    names = [SHARDS[0], "plan.json", *TARGET]
    for name in names:
        (cache / name).unlink()
    run("repair", cache, "--backup", backup)
    assert files_of(cache) == original
    assert not any((cache / name).samefile(backup / name) for name in names)
    (cache / SHARDS[2]).unlink()
    run("repair", cache, "--backup", backup, code=2)
    assert not (cache / SHARDS[2]).exists()


def test_a_capture_that_never_was_complete_is_finished(cache, engine, tmp_path, monkeypatch):
    forward = toy.ToyProducer.forward

    def failing(self, batch):
        return forward(self, batch) if batch[0].id != "s4" else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(toy.ToyProducer, "forward", failing)
        toy.capture(tmp_path, out=tmp_path / "broken")
    flip_bit(tmp_path / "broken" / SHARDS[0], 900)
    engine.asked.clear()
    speccache.repair(tmp_path / "broken")
    assert engine.asked == ["s0", "s1", "s4"]
    assert files_of(tmp_path / "broken") == files_of(cache)


def test_without_manifest_and_plan_the_capture_command_is_the_remedy(cache, engine):
    original = files_of(cache)
    for name in ("manifest.json", "plan.json"):
        flip_bit(cache / name, 200)
    assert "Run the same `speccache capture`" in run("repair", cache, code=1).stderr
    toy.capture(cache.parent)
    assert (engine.asked, files_of(cache)) == ([], original)


@pytest.mark.parametrize("same", [True, False])
def test_a_programs_cache_is_reopened_for_that_program(tmp_path, same):
    def write(scale=1):
        def values(fields, prompt):
            return {name: scale * v for name, v in caches.make_values(fields, prompt).items()}

        return write_cache(tmp_path, make_prompts([4] * 4), values=values, shard_tokens=8)

    write()
    original, digest = files_of(tmp_path), speccache.inspect(tmp_path)["digest"]
    damage_state(tmp_path, 3)
    assert "give --reopen, and then run the program" in run("repair", tmp_path, code=1).stderr
    assert "is incomplete now" in run("repair", tmp_path, "--reopen").stdout
    if same:
        assert write() == ["s2", "s3"]
        assert files_of(tmp_path) == original
        return
    with pytest.raises(DamagedCacheError, match=f"had the digest {digest}"):
        write(scale=2)
    assert digest in run("repair", tmp_path, code=1).stderr
    assert speccache.repair(tmp_path, accept_new_digest=True).digest != digest
    assert speccache.validate(tmp_path).valid


def test_a_converted_cache_is_reopened_for_its_conversion(cache, tmp_path):
    speccache.convert(cache, tmp_path / "part", layers=[2], shard_tokens=24)
    original = files_of(tmp_path / "part")
    damage_state(tmp_path / "part", 0)
    assert f"`speccache convert {cache}`" in run("repair", tmp_path / "part", code=1).stderr
    speccache.repair(tmp_path / "part", reopen=True)
    speccache.convert(cache, tmp_path / "part", layers=[2], shard_tokens=24)
    assert files_of(tmp_path / "part") == original


def test_a_cache_cannot_give_itself_a_server_or_the_right_to_run_code(tmp_path, engine):
    given = {"trust_remote_code": True, "url": "http://127.0.0.1:9"}
    cache = toy.capture(tmp_path, engine_options={"kernel": "someone/code"}, **given)
    (record,) = cache.glob("runs/*.json")
    members = json.loads(record.read_text())
    members["settings"] |= given
    record.write_text(json.dumps(members))
    damage_state(cache, 0)
    with pytest.raises(UsageError, match="kernel=someone/code, which may name code"):
        speccache.repair(cache)
    run("repair", cache, "--engine-option", "kernel=someone/code")
    assert (engine.settings[-1].url, engine.settings[-1].trust_remote_code) == ((), False)


def test_a_cache_at_a_url_is_repaired_in_place(cache, tmp_path, remote):
    url = toy.capture(tmp_path, out="faulty://bucket/cache")
    files = remote()
    files.pipe_file(f"{url}/{SHARDS[0]}", b"damaged")
    files.rm_file(f"{url}/manifest.json")
    done = speccache.repair(url)
    assert {name: files.cat_file(f"{url}/{name}") for name in FILES} == files_of(cache)
    assert [files.cat_file(f"{url}/{name}") for name in done.set_aside] == [b"damaged"]
    assert not files.find(f"{url}/runs/repair")


@pytest.mark.parametrize("lost", ["index.arrow", "plan.json"])
def test_a_copy_knows_what_a_cache_without_its_manifest_held(cache, engine, tmp_path, lost):
    original, backup = files_of(cache), shutil.copytree(cache, tmp_path / "backup")
    engine.device = "H100"
    other_run = toy.capture(tmp_path, out=tmp_path / "other")
    engine.asked.clear()
    for name in ("manifest.json", lost, SHARDS[1], "target/config.json"):
        (cache / name).unlink()
    done = speccache.repair(cache, backups=[other_run, backup])
    assert (engine.asked, files_of(cache)) == ([], original)
    assert done.original_digest == speccache.inspect(backup)["digest"]


def test_the_index_tells_a_shard_of_other_values_when_the_manifest_is_gone(cache, engine, tmp_path):
    digest, engine.device = speccache.inspect(cache)["digest"], "H100"
    shutil.copy(toy.capture(tmp_path, out=tmp_path / "other") / SHARDS[1], cache / SHARDS[1])
    (cache / "manifest.json").unlink()
    with pytest.raises(DamagedCacheError, match=f"the digest was {digest}"):
        speccache.repair(cache)
    done = speccache.repair(cache, accept_new_digest=True)
    assert done.original_digest == digest != done.digest


def test_a_reopened_cache_keeps_no_damage_that_a_copy_did_not_mend(tmp_path):
    def write(name, scale):
        def values(fields, prompt):
            return {name: scale * v for name, v in caches.make_values(fields, prompt).items()}

        write_cache(tmp_path / name, make_prompts([4] * 4), values=values, shard_tokens=8)

    write("cache", 1)
    write("other", 2)
    original = files_of(tmp_path / "cache")
    for name, sample in (("cache", 0), ("cache", 3), ("other", 3)):
        damage_state(tmp_path / name, sample)
    speccache.repair(tmp_path / "cache", backups=[tmp_path / "other"], reopen=True)
    write("cache", 1)
    assert files_of(tmp_path / "cache") == original


def test_runs_of_one_second_are_ordered_by_their_start(tmp_path):
    (tmp_path / "runs").mkdir()
    names = [f"speccache-20260101T000000Z-rank0-{digit * 8}.json" for digit in "f0"]
    for number, name in enumerate(names):
        started = f"2026-01-01T00:00:00.{number}00000+00:00"
        (tmp_path / "runs" / name).write_text(json.dumps({"started": started}))
    assert list(read_runs(open_store(tmp_path))) == names
