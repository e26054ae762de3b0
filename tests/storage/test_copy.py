"""`speccache copy` between disks and URLs. test_hub.py and test_s3.py have those storages."""

import os
import re
import shutil
import tempfile
import threading
import tracemalloc

import pytest
import yaml

import speccache
from speccache import DamagedCacheError, PreflightError
from speccache.storage.local import LocalStore
from tests.support.caches import (
    REPOSITORY,
    Crash,
    files_of,
    flip_bit,
    hidden,
    make_head,
    make_prompts,
    make_values,
    reseal,
    write_cache,
    write_until,
)
from tests.support.commands import run, run_json

PROMPTS = make_prompts([3, 5, 4])
GOLDEN = sorted(path.parent for path in (REPOSITORY / "spec/golden").glob("*/manifest.json"))


@pytest.fixture
def cache(tmp_path):
    write_cache(tmp_path / "cache", PROMPTS, head=make_head(), shard_tokens=1)
    return tmp_path / "cache"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("golden", GOLDEN, ids=lambda path: path.name)
def test_every_kind_of_cache_arrives_byte_for_byte(golden, remote, out):
    speccache.copy(golden, "faulty://a")
    speccache.copy("faulty://a", "faulty://b")
    speccache.copy("faulty://b", out)
    assert files_of(out) == files_of(golden)


def test_the_command_shares_no_file_and_a_second_run_keeps_all(cache, out):
    first, second = run_json("copy", cache, out), run_json("copy", cache, out)
    assert files_of(out, runs=True) == files_of(cache, runs=True)
    assert {path.stat().st_nlink for path in out.rglob("*.*")} == {1}
    listed = [data for path, data in files_of(cache).items() if path != "manifest.json"]
    counts = ("copied_files", "copied_bytes", "kept_files")
    assert [first[key] for key in counts] == [len(listed), sum(map(len, listed)), 0]
    assert [second[key] for key in counts] == [0, 0, len(listed)]


def test_a_stop_at_any_file_leaves_an_incomplete_cache_that_resumes(cache, tmp_path, monkeypatch):
    link, files = os.link, files_of(cache, runs=True)
    for stop in range(len(files)):
        out, published = tmp_path / str(stop), []

        def link_until(source, target, stop=stop, published=published):
            if len(published) == stop:
                raise Crash
            published.append(link(source, target))

        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(os, "link", link_until)
            speccache.copy(cache, out, workers=1)
        assert not (out / "manifest.json").exists()
        if stop:
            with pytest.raises(speccache.IncompleteCacheError):
                speccache.Dataset(out)
        before = len(files_of(out))
        assert speccache.copy(cache, out).kept_files == before
        assert files_of(out, runs=True) == files


def test_no_flipped_bit_is_published(cache, out):
    speccache.copy(cache, out)
    (out / "manifest.json").unlink()
    for path, data in files_of(out).items():
        (out / path).unlink()
        for offset in range(0, len(data), 47 if path == "shards/000001.arrow" else 997):
            flip_bit(cache / path, offset)
            with pytest.raises(DamagedCacheError, match=f"damaged in {path}"):
                speccache.copy(cache, out)
            assert not (out / path).exists() and not (out / "manifest.json").exists()
            flip_bit(cache / path, offset)
        shutil.copy(cache / path, out / path)


@pytest.mark.parametrize("url", [False, True])
def test_a_damaged_source_is_copied_as_far_as_it_is_intact(cache, out, tmp_path, remote, url):
    backup, destination = shutil.copytree(cache, tmp_path / "backup"), "faulty://a" if url else out
    flip_bit(cache / "shards/000000.arrow", 900)
    assert "speccache repair" in run("copy", cache, destination, code=1).stderr
    speccache.repair(cache, backups=[backup])
    # The shard, and the three files that wait for all shards.
    assert speccache.copy(cache, destination).copied_files == 4
    assert speccache.validate(destination, meaning=False).valid


@pytest.mark.parametrize("lost", [[], ["manifest.json"], ["manifest.json", "index.arrow"]])
@pytest.mark.parametrize("other", ["prompts", "values"])
def test_another_cache_is_left_as_it_is(cache, out, other, lost):
    def doubled(fields, prompt):
        return {name: 2 * value for name, value in make_values(fields, prompt).items()}

    prompts = make_prompts([3, 5, 4], seed=other == "prompts")
    write_cache(out, prompts, values=doubled, head=make_head(), shard_tokens=1)
    assert (files_of(out)["plan.json"] == files_of(cache)["plan.json"]) == (other == "values")
    for name in [*lost, "shards/000002.arrow"]:
        (out / name).unlink()
    before = files_of(out, runs=True)
    with pytest.raises(PreflightError, match="left as it is"):
        speccache.copy(cache, out)
    assert files_of(out, runs=True) == before


def test_a_rival_that_publishes_first_is_noticed(cache, out, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda a, b: (b.write_bytes(b"theirs"), link(a, b)))
    with pytest.raises(PreflightError, match=r"plan\.json is not the file"):
        speccache.copy(cache, out)
    assert files_of(out) == {"plan.json": b"theirs"}


def test_a_file_that_another_tool_cut_short_is_named(cache, out):
    shutil.copytree(cache, out)
    os.truncate(out / "shards/000001.arrow", 100)
    with pytest.raises(PreflightError, match=r"000001\.arrow.*truncated.*delete that file"):
        speccache.copy(cache, out)
    (out / "shards/000001.arrow").unlink()
    assert speccache.copy(cache, out).copied_files == 1


def test_what_cannot_work_is_refused_before_a_write(cache, out, tmp_path, remote, monkeypatch):
    write_until(tmp_path / "unfinished", PROMPTS, "s2", shard_tokens=1)
    speccache.copy(cache, "faulty://a")
    before = files_of(tmp_path, runs=True)
    for words, code, cause in [
        ((tmp_path / "unfinished", out), 1, "is incomplete"),
        ((out, cache), 2, "does not exist"),
        ((cache, cache), 2, "is the source"),
        ((cache, cache / "inner"), 2, "lies in"),
        ((cache, tmp_path), 1, "holds cache, unfinished"),
        ((cache, tmp_path / "unfinished/plan.json"), 1, "is a file"),
        ((cache, out, "--workers", 0), 2, "from 1 up"),
    ]:
        assert cause in run("copy", *words, code=code).stderr
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    assert "1.0 kB free" in run("copy", cache, out, code=1).stderr
    assert "fewer --workers" in run("copy", "faulty://a", "faulty://b", code=1).stderr
    assert files_of(tmp_path, runs=True) == before
    run("copy", cache, "faulty://b")  # From a disk, it needs no temporary file.


def test_files_are_copied_at_once(cache, out, monkeypatch):
    receive, all_shards = LocalStore.receive, threading.Barrier(3, timeout=60)

    def receive_together(store, file, verify):
        if file.name.startswith("shards/"):
            all_shards.wait()
        return receive(store, file, verify)

    monkeypatch.setattr(LocalStore, "receive", receive_together)
    speccache.copy(cache, out, workers=3)
    assert files_of(out) == files_of(cache)


def test_no_shard_is_held_in_memory(out, tmp_path):
    write_cache(tmp_path / "cache", make_prompts([4000]), hidden(width=1000))  # One shard of 24 MB.
    tracemalloc.start()
    try:
        speccache.copy(tmp_path / "cache", out)
        assert tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()


def test_each_worker_keeps_one_temporary_file(cache, out, on_request, monkeypatch):
    speccache.copy(cache, "faulty://a")
    out.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(out))
    counts = []
    on_request(lambda *request: counts.append(len(list(out.iterdir()))))
    speccache.copy("faulty://a", "faulty://b", workers=2)
    assert 1 <= max(counts) <= 2 and not list(out.iterdir())


def test_the_card_states_the_manifest_and_its_text_stays_text(cache, out):
    origin = {"model": "owner/m", "data": "/home/someone/a.jsonl, <b>`|\n# x"}
    reseal(cache / "manifest.json", lambda members: members["plans"][0].update(origin=origin))
    digest = run_json("copy", cache, out, "--card")["digest"]
    card = (out / "README.md").read_text()
    assert "speccache" in yaml.safe_load(card.split("---\n")[1])["tags"]
    rows = dict(re.findall(r"(?m)^\| ([^|]*) \| ([^|]*) \|$", card))
    supervised = sum(int(prompt.loss_mask.sum()) for prompt in PROMPTS)
    assert rows["Tokens"] == f"12, of which {supervised} are supervised"
    assert (rows["Target"], rows["Samples"], rows["Digest"]) == ("`owner/m`", "3", f"`{digest}`")
    assert rows["Data"] == r"`a.jsonl`, `<b>\x60\x7c\n# x`"
    assert rows["`aux_hidden`"] == "`bfloat16 [T, 2, 8]`; layers 0, 2"


def test_the_card_names_all_data_of_a_converted_merge_and_no_folder(cache, out):
    origin = {"data": "owner/chats; /home/someone/a.jsonl; /home/someone/b.jsonl"}
    reseal(cache / "manifest.json", lambda members: members["plans"][0].update(origin=origin))
    speccache.copy(cache, out, card=True)
    assert "| Data | `owner/chats`, `a.jsonl`, `b.jsonl` |" in (out / "README.md").read_text()


def test_an_edited_card_is_kept_and_travels_with_the_cache(cache, out, tmp_path):
    speccache.copy(cache, out)
    assert not (out / "README.md").exists()
    (out / "README.md").write_text("mine")
    assert "was kept" in run("copy", cache, out, "--card").stderr
    speccache.copy(out, tmp_path / "next")
    assert (tmp_path / "next/README.md").read_text() == "mine"
