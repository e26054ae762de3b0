"""What `convert` selects, what it counts, and that a sample keeps its side of a split."""

import json
import shutil

import numpy as np
import pytest

import speccache
from speccache import Dataset, Prompt, UsageError
from speccache.checks import repeats
from speccache.format.documents import Merge, seal
from speccache.reporting import format_bytes
from tests.loading.test_views import assert_split_by_first_prompt, conversations, tokens_of
from tests.support.caches import files_of, flip_bit, write_cache
from tests.support.commands import run, run_json

TARGETS = [{}, {"to": "deepspec", "model_name": "toy"}]
#: Id, source, tokens and the first supervised position. `d` and `f` repeat `a`.
ROWS = [
    ("a", "code", [1, 2, 3], 2),
    ("b#1", "chat, long", [1, 2, 4], 2),
    ("b#2", "chat, long", [1, 2, 4, 5, 6], 4),
    ("d", "math", [1, 2, 3], 2),
    ("é", "math", [1, 2, 3], 1),
    ("f", "math", [1, 2, 3], 2),
]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    prompts = [
        Prompt(name, np.array(ids), np.arange(len(ids)) >= start, source=source)
        for name, source, ids, start in ROWS
    ]
    write_cache(folder := tmp_path_factory.mktemp("rows"), prompts)
    return folder


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    """Two caches whose ids are row numbers, and their merge."""
    root = tmp_path_factory.mktemp("captures")
    for seed, name in enumerate("ab"):
        write_cache(root / name, conversations(12, seed), shard_tokens=100)
    speccache.merge([root / "a", root / "b"], root / "merged", copy=True)
    return root


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (["--sources", "code,math"], "a d é f"),
        (["--sources", "chat, long", "--sources", "code"], "a b#1 b#2"),
        (["--min-tokens", 5], "b#2"),
        (["--max-tokens", 3, "--samples", "1:4"], "b#1 d"),
        (["--ids", "b,f"], "b#1 b#2 f"),
        (["--ids", "b#2"], "b#2"),
        (["--drop-repeats"], "a b#1 b#2 é"),
        (["--drop-repeats", "--sources", "math"], "d é"),
    ],
)
def test_filters(cache, tmp_path, flags, kept):
    run("convert", cache, tmp_path, *flags)
    assert Dataset(tmp_path).ids == tuple(kept.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ids_come_from_a_file_as_editors_save_it(cache, tmp_path, encoding):
    (tmp_path / "ids").write_bytes("é \r\n\r\na".encode(encoding))
    speccache.convert(cache, tmp_path / "out", ids_file=tmp_path / "ids")
    assert Dataset(tmp_path / "out").ids == ("a", "é")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": "cod"}, "The sources are: 'chat, long', 'code', 'math'"),
        ({"ids": ["a", "z"]}, "1 of the given ids: 'z'"),
        ({"ids": []}, "--ids leaves none"),
        ({"min_tokens": 6}, "--min-tokens leaves none"),
        ({"share": 2}, "below 1"),
        ({"share": 0.5, "drop_share": 0.5}, "either"),
        ({"seed": 1}, "no effect"),
        ({"to": "jsonl", "codec": "raw"}, "no effect"),
        ({"to": "deepspec", "temperature": 1}, "no effect"),
        ({"device": "cpu"}, "no effect"),
    ],
)
def test_a_mistaken_selection_writes_nothing(cache, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        speccache.convert(cache, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_dry_run_and_inspect_count_repeats(cache, tmp_path, monkeypatch):
    assert run_json("inspect", cache)["repeats"] == {"samples": 2, "exact": True}
    report = run_json("convert", cache, tmp_path / "out", "--dry-run")
    assert (report["samples"], report["repeats"]["samples"]) == (6, 2)
    assert "2, left out" in run("convert", cache, tmp_path, "--dry-run", "--drop-repeats").output
    # Of these repeats, only the one with the same id has the same values.
    prompts = [Prompt(name, np.arange(4), np.ones(4, bool)) for name in "aab"]
    write_cache(tmp_path / "large", prompts)
    monkeypatch.setattr(repeats, "_MOST_READS", 2)
    assert "at least 1" in run("inspect", tmp_path / "large").output


def test_decompressing_is_announced_with_both_sizes(tmp_path):
    write_cache(tmp_path / "small", conversations(6), codec="lossless")
    stored = sum(len(d) for n, d in files_of(tmp_path / "small").items() if n != "manifest.json")
    for to in TARGETS:
        report = speccache.convert(tmp_path / "small", tmp_path / "out", dry_run=True, **to)
        (warning,) = (text for text in report["warnings"] if "decompresses" in text)
        assert format_bytes(stored) in warning and format_bytes(report["bytes"]) in warning
    assert "decompresses" in run("convert", tmp_path / "small", tmp_path / "out").output
    assert not speccache.convert(tmp_path / "small", tmp_path / "raw", codec="raw")["warnings"]


def test_a_share_is_a_side_of_the_split(captures, tmp_path):
    sides = Dataset(captures / "a").split(0.4, seed=3)
    for flag, side in zip(("--drop-share", "--share"), sides, strict=True):
        run("convert", captures / "a", tmp_path / flag[2:], flag, 0.4, "--seed", 3)
        assert tokens_of(Dataset(tmp_path / flag[2:])) == tokens_of(side)


@pytest.mark.parametrize("to", TARGETS)
def test_later_turns_keep_their_side_without_the_first(captures, tmp_path, to):
    speccache.convert(captures / "merged", tmp_path / "later", min_tokens=11, **to)
    speccache.convert(tmp_path / "later", tmp_path / "again")
    for name in ("later", "again"):
        assert_split_by_first_prompt(Dataset(tmp_path / name))


def test_equal_ids_of_two_sources_keep_their_sides_in_an_export(tmp_path):
    prompts = [
        Prompt(str(n // 2), p.input_ids, p.loss_mask, source=f"source {n % 2}")
        for n, p in enumerate(p for p in conversations(24) if "#" not in p.id)
    ]
    write_cache(tmp_path / "cache", prompts)
    speccache.convert(tmp_path / "cache", tmp_path / "export", to="modelopt")
    assert_split_by_first_prompt(Dataset(tmp_path / "export"))


def test_joined_jsonl_files_keep_their_sides_also_after_a_merge(captures, tmp_path):
    prompts = []
    for name in "ab":
        speccache.convert(captures / name, tmp_path / name, to="jsonl")
        for row in map(json.loads, (tmp_path / name).read_text().splitlines()):
            name, ids, mask = map(row.pop, ("id", "input_ids", "loss_mask"))
            prompts.append(Prompt(name, np.array(ids), np.array(mask, bool), attributes=row))
    write_cache(tmp_path / "joined", prompts)
    write_cache(tmp_path / "other", conversations(1, seed=2))
    speccache.merge([tmp_path / "joined", tmp_path / "other"], tmp_path / "merged")
    for name in ("joined", "merged"):
        assert_split_by_first_prompt(Dataset(tmp_path / name))


def numbered_ids(captures):
    return tuple(f"{n}:{i}" for n, name in enumerate("ab", 1) for i in Dataset(captures / name).ids)


def test_a_merge_makes_ids_unique(captures, tmp_path):
    merged, expected = captures / "merged", numbered_ids(captures)
    assert Dataset(merged).ids == expected
    assert run_json("inspect", merged, "--sample", -1)["sample"]["id"] == "2:row-12#3"
    speccache.convert(merged, tmp_path / "copy")
    assert Dataset(tmp_path / "copy").ids == expected
    write_cache(tmp_path / "c", conversations(1, seed=2))
    speccache.merge([tmp_path / "c", merged], tmp_path / "more")
    assert Dataset(tmp_path / "more").ids[:2] == ("1:row-1", "2:row-1")


@pytest.mark.parametrize("lost", ["manifest.json", "merge.json"])
def test_a_repair_keeps_the_numbered_ids(captures, tmp_path, lost):
    copy = shutil.copytree(captures / "merged", tmp_path / "copy")
    (copy / lost).unlink()
    run("repair", copy)
    assert files_of(copy) == files_of(captures / "merged")


def test_a_salvage_keeps_the_numbered_ids(captures, tmp_path):
    copy = shutil.copytree(captures / "merged", tmp_path / "copy")
    flip_bit(copy / "index.arrow", 100)
    run("repair", copy, "--salvage", tmp_path / "salvaged")
    assert Dataset(tmp_path / "salvaged").ids == numbered_ids(captures)


def test_a_merge_that_the_last_release_began_keeps_its_ids_and_sides(captures, tmp_path):
    old = shutil.copytree(captures / "merged", tmp_path / "old")
    (old / "manifest.json").unlink()
    plans = tuple(plan.id for plan in Dataset(captures / "merged").manifest.plans)
    (old / "merge.json").write_bytes(seal(Merge(plans=plans)))
    speccache.merge([captures / "a", captures / "b"], old)
    speccache.convert(old, tmp_path / "copy")
    for dataset in (Dataset(old), Dataset(tmp_path / "copy")):
        assert dataset.ids == Dataset(captures / "a").ids * 2
        assert_split_by_first_prompt(dataset)
