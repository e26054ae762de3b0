import errno
import itertools
import os
import shutil

import pytest

import speccache
from speccache import DamagedCacheError, IdentityError, IncompleteCacheError, PreflightError
from speccache.plugin import Reject
from speccache.storage.local import LocalStore
from tests.repairing import toy
from tests.repairing.toy import SHARDS, damage_state
from tests.support import caches
from tests.support.caches import files_of, make_prompts, same_bits, write_cache
from tests.support.commands import run, run_json


@pytest.fixture
def more(tmp_path):
    return toy.capture(tmp_path, "more", rows=1)


@pytest.fixture
def both(cache, more, tmp_path, engine):
    speccache.merge([cache, more], tmp_path / "both")
    engine.asked.clear()
    return tmp_path / "both"


def test_a_merge_is_what_one_capture_of_all_would_be(tmp_path):
    prompts = make_prompts([5, 9, 300, 7, 8, 6])
    options = {"fields": caches.hidden() + caches.topk(), "head": caches.make_head()}
    write_cache(tmp_path / "whole", prompts, **options)
    for name, part in zip("abc", (prompts[:1], prompts[1:4], prompts[4:]), strict=True):
        entries = [*part, Reject(id=name, reason="bad")]
        write_cache(tmp_path / name, entries, shard_tokens=10, **options)
    run("merge", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "ab")
    report = run_json("merge", tmp_path / "ab", tmp_path / "c", "--out", tmp_path / "abc")
    for name in ("a", "b", "c", "ab"):
        shutil.rmtree(tmp_path / name)
    assert report["digest"] == speccache.inspect(tmp_path / "whole")["digest"]
    assert (report["samples"], report["rejected"]) == (6, 3)
    assert speccache.validate(tmp_path / "abc").valid
    merged, whole = speccache.Dataset(tmp_path / "abc"), speccache.Dataset(tmp_path / "whole")
    assert merged.ids == whole.ids and same_bits(merged.head.weight, whole.head.weight)
    for one, other in zip(merged, whole, strict=True):
        assert all(same_bits(one[name], other[name]) for name in other)
    assert sum(len(batch["input_ids"]) for batch in speccache.Loader(merged, batch_size=4)) == 6


@pytest.mark.parametrize("listing", range(3))
def test_the_same_merge_may_overtake_this_one(cache, more, tmp_path, monkeypatch, listing):
    names, out, listings = LocalStore.names, tmp_path / "both", itertools.count()

    def overtaken(store, *folder):
        if store.root == out and next(listings) == listing:
            speccache.merge([cache, more], out)
        return names(store, *folder)

    monkeypatch.setattr(LocalStore, "names", overtaken)
    speccache.merge([cache, more], out)
    assert next(listings) > listing and speccache.validate(out).valid


@pytest.mark.parametrize("way", ["link", "--copy", "another device"])
def test_shards_are_linked_where_they_can_be_and_never_rewritten(cache, more, tmp_path, way):
    link = os.link

    def link_within(source, target):
        if "staging" not in str(source):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        link(source, target)

    before = files_of(cache, runs=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("speccache.storage.local.LocalFile.clone_into", lambda *arguments: False)
        patch.setattr(os, "link", link_within if way == "another device" else link)
        flags = ["--copy"] * (way == "--copy")
        report = run_json("merge", cache, more, "--out", tmp_path / "both", *flags)
    assert list(report["transfers"]) == ["linked" if way == "link" else "copied"]
    fourth = tmp_path / "both/shards/000003.arrow"
    assert fourth.read_bytes() == (more / SHARDS[0]).read_bytes()
    assert fourth.samefile(more / SHARDS[0]) == (way == "link")
    assert files_of(cache, runs=True) == before


def test_caches_that_differ_only_in_enable_thinking_do_not_merge_silently(tmp_path):
    on = toy.capture(tmp_path, "on", template_options={"enable_thinking": True})
    off = toy.capture(tmp_path, "off", rows=1, template_options={"enable_thinking": False})
    error = run("merge", on, off, "--out", tmp_path / "both", code=1).stderr
    assert f"template_options.enable_thinking: {on} has true, {off} has false" in error
    assert "give --allow template_options." in error
    assert not (tmp_path / "both").exists()
    report = run_json("merge", on, off, "--out", tmp_path / "both", "--allow", "template_options")
    plans = speccache.Dataset(report["path"]).manifest.plans
    assert [plan.identity["template_options"]["enable_thinking"] for plan in plans] == [True, False]
    assert (
        "no cache's identity" in run("merge", on, off, "--out", "x", "--allow", "y", code=2).stderr
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"fields": caches.hidden(layers=(0, 3))}, r"aux_hidden.layers: .* \[0, 2\], .* \[0, 3\]"),
        ({"fields": caches.hidden("float16")}, 'last_hidden.dtype: .* "bfloat16", .* "float16"'),
        ({"fields": caches.hidden() + caches.topk()}, "fields: .*topk_ids"),
        ({"head": caches.make_head(seed=1)}, "head_weights: "),
        ({"head": None}, "head: .* has null"),
        ({"identity": {"weights": "b"}}, 'weights: .* has "a", .* has "b"'),
        ({"identity": {"weights": "a", "new": 1}}, "new: .* has nothing, .* has 1"),
    ],
)
def test_a_mismatch_is_refused_by_field_with_both_values(tmp_path, change, words):
    options = {"head": caches.make_head(), "identity": {"weights": "a"}}
    write_cache(tmp_path / "a", make_prompts([9]), **options)
    write_cache(tmp_path / "b", make_prompts([9], seed=1), **options | change)
    with pytest.raises(IdentityError, match=words) as caught:
        speccache.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "c")
    assert ("--allow" in str(caught.value)) == ("identity" in change)
    assert not (tmp_path / "c").exists()


def test_the_same_data_is_noticed_under_other_names_order_and_values(tmp_path, both, cache):
    with pytest.raises(PreflightError, match="hold the same capture"):
        speccache.merge([both, cache], tmp_path / "again", allow=["duplicates"])
    prompts = make_prompts([9] * 24)
    renamed = [speccache.Prompt(f"x{p.id}", p.input_ids, p.loss_mask) for p in prompts]
    write_cache(tmp_path / "a", prompts[:12])
    write_cache(tmp_path / "half", renamed[17:5:-1])
    write_cache(tmp_path / "one", renamed[11:])
    command = ("merge", tmp_path / "a", tmp_path / "half", "--out", tmp_path / "x")
    assert "6 of the 12 samples" in run(*command, code=1).stderr
    assert run_json(*command, "--allow", "duplicates")["duplicates"] == 6
    assert speccache.merge([tmp_path / "a", tmp_path / "one"], tmp_path / "y").duplicates == 1


def test_only_a_new_folder_or_the_same_merge_is_written_into(both, cache, more, tmp_path):
    before = files_of(tmp_path, runs=True)
    assert "all were there" in run("merge", cache, more, "--out", both).stdout
    assert "in another order" in run("merge", more, cache, "--out", both, code=1).stderr
    assert "never changed" in run("merge", cache, more, "--out", cache, code=2).stderr
    assert "left as it is" in run("merge", cache, more, "--out", tmp_path, code=1).stderr
    assert "is a file" in run("merge", cache, more, "--out", tmp_path / "model", code=1).stderr
    assert "at least two" in run("merge", cache, "--out", tmp_path / "x", code=2).stderr
    with pytest.raises(PreflightError, match="is a merged cache"):
        toy.capture(tmp_path, out=both)
    assert files_of(tmp_path, runs=True) == before


def test_an_incomplete_or_truncated_cache_is_not_merged(cache, more, tmp_path):
    os.truncate(more / SHARDS[1], 100)
    with pytest.raises(DamagedCacheError, match=r"more/shards/000001.arrow: is truncated"):
        speccache.merge([cache, more], tmp_path / "both")
    (more / "manifest.json").unlink()
    with pytest.raises(IncompleteCacheError):
        speccache.merge([cache, more], tmp_path / "both")
    assert not (tmp_path / "both").exists()


@pytest.mark.parametrize("lost", ["manifest.json", "merge.json", "plans/*", "target/*"])
def test_a_merged_cache_is_repaired_plan_by_plan(both, cache, more, engine, lost):
    original = files_of(both)
    for folder in (cache, more):
        shutil.rmtree(folder)
    for path in [both / SHARDS[2], both / "shards/000003.arrow", *both.glob(lost)]:
        path.unlink()
    speccache.repair(both)
    assert (sorted(engine.asked), files_of(both)) == (["s0", "s1", "s4"], original)


def test_damage_under_a_hard_link_is_mended_in_one_cache_and_then_from_it(
    cache, more, tmp_path, engine, monkeypatch
):
    monkeypatch.setattr("speccache.storage.local.LocalFile.clone_into", lambda *arguments: False)
    both, original = tmp_path / "both", files_of(more)
    speccache.merge([cache, more], both)
    damage_state(more, 0)
    assert "Hard links to shards/000003.arrow lie elsewhere" in run("repair", both).stderr
    assert speccache.validate(both).valid and not speccache.validate(more).valid
    engine.asked.clear()
    speccache.repair(more, backups=[both])
    assert (engine.asked, files_of(more)) == ([], original)


def test_a_merge_goes_to_and_from_a_url(both, cache, more, tmp_path, remote):
    third = toy.capture(tmp_path, "third", rows=2)
    speccache.merge([cache, more], "faulty://bucket/both")
    speccache.merge(["faulty://bucket/both", third], tmp_path / "all")
    speccache.merge([cache, more, third], tmp_path / "at-once")
    assert files_of(tmp_path / "all") == files_of(tmp_path / "at-once")


@pytest.mark.parametrize("lost", [[], ["manifest.json", "index.arrow"]])
def test_a_merged_cache_is_mended_from_all_its_sources(both, cache, more, engine, lost):
    original = files_of(both)
    for name in (SHARDS[0], "shards/000004.arrow", *lost):
        (both / name).unlink()
    speccache.repair(both, backups=[more, cache])
    assert (engine.asked, files_of(both)) == ([], original)


def test_other_tools_caches_of_two_models_do_not_merge_silently(tmp_path):
    for seed, name in enumerate(("chat", "base")):
        write_cache(tmp_path / f"{name}-bare", make_prompts([9, 8], seed=seed))
        theirs = tmp_path / f"{name}-deepspec"
        speccache.convert(tmp_path / f"{name}-bare", theirs, to="deepspec", model_name=name)
        speccache.convert(theirs, tmp_path / name)
    command = ("merge", tmp_path / "chat", tmp_path / "base", "--out", tmp_path / "both")
    error = run(*command, code=1).stderr
    assert f'model: {tmp_path}/chat has "chat", {tmp_path}/base has "base"' in error
    run(*command, "--allow", "model")
    bare = run("merge", tmp_path / "chat-bare", tmp_path / "base-bare", "--out", tmp_path / "x")
    assert "do not name their model" in bare.stderr


def test_the_same_weights_merge_under_any_name(cache, tmp_path):
    moved = shutil.copy(tmp_path / "model", tmp_path / "moved")
    more = toy.capture(tmp_path, "more", rows=1, model=moved)
    assert speccache.merge([cache, more], tmp_path / "both").manifest.totals.samples == 10


def test_links_are_not_passed_off_as_copies(cache, more, tmp_path, monkeypatch):
    monkeypatch.setattr("speccache.storage.local.LocalFile.clone_into", lambda *arguments: False)
    command = ("merge", cache, more, "--out")
    assert "hard links" not in run(*command, tmp_path / "copied", "--copy").stderr
    run(*command, tmp_path / "linked")
    assert "hard links already" in run(*command, tmp_path / "linked", "--copy").stderr
