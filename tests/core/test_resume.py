import errno
import itertools
import json
import logging
import os
import shutil
import signal
import traceback
import weakref

import pytest

import speccache
from speccache import IdentityError, PreflightError
from speccache.writing import finish
from tests.support.caches import (
    files_of,
    flip_bit,
    hidden,
    make_head,
    make_prompts,
    write_cache,
    write_until,
)
from tests.support.commands import run, run_json

PROMPTS = make_prompts([4] * 6)
OPTIONS = {"shard_tokens": 8, "head": make_head()}
FILE_OPERATIONS = ["fsync", "link", "unlink", "rmdir", "mkdir", "replace"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    write_cache(folder, PROMPTS, **OPTIONS)
    return files_of(folder)


def at_operation(patch, count, fault):
    """Call `fault` in place of the count-th operation on the file system."""
    calls = itertools.count()

    def guarded(operation):
        return lambda *args, **kwargs: (
            fault() if next(calls) == count else operation(*args, **kwargs)
        )

    for name in FILE_OPERATIONS:
        patch.setattr(os, name, guarded(getattr(os, name)))


def assert_resumes(folder, unbroken):
    published = {path.name for path in folder.glob("shards/*")}
    if (folder / "manifest.json").exists():
        assert files_of(folder) == unbroken
    asked = write_cache(folder, PROMPTS, **OPTIONS)
    assert asked == [p.id for n, p in enumerate(PROMPTS) if f"{n // 2:06d}.arrow" not in published]
    assert files_of(folder) == unbroken
    assert not list(folder.glob("prepared/*"))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_kill_at_any_file_operation_resumes_to_the_same_bytes(tmp_path, unbroken):
    for count in itertools.count():
        folder = tmp_path / str(count)
        if (child := os.fork()) == 0:
            try:
                at_operation(
                    pytest.MonkeyPatch(), count, lambda: os.kill(os.getpid(), signal.SIGKILL)
                )
                write_cache(folder, PROMPTS, **OPTIONS)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == 0:
            break
        assert code == -signal.SIGKILL
        assert_resumes(folder, unbroken)
        assert not list(folder.glob("runs/staging/*"))
    assert count > 50


def test_a_full_disk_at_any_file_operation_is_named_and_resumes(tmp_path, unbroken):
    for count in itertools.count():
        folder, struck = tmp_path / str(count), []

        def full(struck=struck):
            struck.append(True)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with pytest.MonkeyPatch.context() as patch:
            at_operation(patch, count, full)
            try:
                write_cache(folder, PROMPTS, **OPTIONS)
            except speccache.CaptureError as error:
                assert "No space left" in str(error) and "it resumes" in str(error)
        if not struck:
            break
        assert_resumes(folder, unbroken)
    assert count > 50


def test_a_file_system_without_hard_links_works(tmp_path, unbroken, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    write_cache(tmp_path, PROMPTS, **OPTIONS)
    assert files_of(tmp_path) == unbroken


def test_an_incomplete_cache_shows_its_progress(tmp_path):
    write_until(tmp_path, PROMPTS, "s3", **OPTIONS)
    report = run_json("inspect", tmp_path)
    assert (report["complete"], report["digest"], report["samples"], report["shards"]) == (
        False,
        None,
        6,
        3,
    )
    assert report["progress"] == {"shards": 1, "samples": 2, "tokens": 8, "missing_shards": [1, 2]}
    assert "1 of 3 shards" in run("inspect", tmp_path).stdout
    assert "incomplete: 1 of 3 shards" in run("validate", tmp_path, code=1).stdout
    assert "resumes" in run("diff", tmp_path, tmp_path, code=1).stderr


@pytest.mark.parametrize("pattern", ["shards/000000.arrow", "target/weights*", "plan.json"])
def test_a_damaged_file_stops_a_resume_with_a_remedy_that_works(tmp_path, unbroken, pattern):
    write_until(tmp_path, PROMPTS, "s3", **OPTIONS)
    for path in tmp_path.glob(pattern):
        path.write_bytes(b"")
    with pytest.raises(speccache.DamagedCacheError, match="Run `speccache repair"):
        write_cache(tmp_path, PROMPTS, **OPTIONS)
    assert "again: it resumes" in run("repair", tmp_path, code=1).stderr
    assert_resumes(tmp_path, unbroken)


def test_damaged_prompts_are_never_captured(tmp_path, unbroken):
    write_until(tmp_path, PROMPTS, "s3", **OPTIONS)
    for path in tmp_path.glob("prepared/*"):
        flip_bit(path, 25)
    with pytest.raises(speccache.DamagedCacheError, match="Delete the folder prepared/"):
        write_cache(tmp_path, PROMPTS, **OPTIONS)
    shutil.rmtree(tmp_path / "prepared")
    assert_resumes(tmp_path, unbroken)


def test_a_cache_can_move_between_runs_and_keeps_its_shards(tmp_path, unbroken):
    write_until(tmp_path / "old", PROMPTS, "s3", **OPTIONS)
    shutil.move(tmp_path / "old", tmp_path / "new")
    write_cache(tmp_path / "new", PROMPTS, **OPTIONS | {"shard_tokens": 100})
    assert files_of(tmp_path / "new") == unbroken


@pytest.mark.parametrize("complete", [False, True])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"identity": {"weights": {"a": "2"}}}, 'weights.a: the cache has "1", this run has "2"'),
        ({"seed": 3}, "seed: the cache has null, this run has 3"),
        (
            {"fields": hidden(layers=(0, 3))},
            r"layers: the cache has \[0, 2\], this run has \[0, 3\]",
        ),
        ({"fields": hidden("float32")}, "dtype: "),
        ({"fields": hidden(width=4)}, "aux_hidden.shape: "),
        ({"prompts": make_prompts([4] * 6, seed=1)}, "tokens: "),
        (
            {"prompts": [speccache.Prompt("x", p.input_ids, p.loss_mask) for p in PROMPTS]},
            "sample ids",
        ),
    ],
)
def test_another_identity_is_refused_by_name_and_changes_nothing(tmp_path, change, words, complete):
    first = {"prompts": PROMPTS, "identity": {"weights": {"a": "1"}}, **OPTIONS}
    write_cache(tmp_path, **first) if complete else write_until(tmp_path, sample_id="s3", **first)
    before = files_of(tmp_path, runs=True)
    with pytest.raises(IdentityError, match=words):
        write_cache(tmp_path, **first | change)
    assert files_of(tmp_path, runs=True) == before


def test_shards_of_another_capture_are_never_adopted(tmp_path):
    write_until(tmp_path, PROMPTS, "s3", **OPTIONS)
    (tmp_path / "plan.json").unlink()
    before = files_of(tmp_path)
    with pytest.raises(IdentityError, match=r"000000\.arrow belongs to another capture"):
        write_cache(tmp_path, make_prompts([4] * 6, seed=1), **OPTIONS)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize(
    "name",
    [
        "notes.txt",
        ".env",
        "manifest.json",
        "plan.json",
        "index.arrow",
        "runs/events.tfevents",
        "prepared/train.jsonl",
        "shards/000000.arrow",
        "target/config.json",
        "runs",
    ],
)
def test_a_folder_that_holds_something_else_is_never_written_into(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(PreflightError, match="holds something other"):
        write_cache(tmp_path, PROMPTS)
    assert sorted(tmp_path.rglob("*")) == before
    with pytest.raises(PreflightError, match="is a file"):
        write_cache(tmp_path / name / "inner", PROMPTS)


def test_a_fresh_volume_counts_as_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    assert len(write_cache(tmp_path, PROMPTS)) == 6


def test_a_resume_in_another_environment_warns_and_is_recorded(tmp_path, caplog):
    write_until(tmp_path, PROMPTS, "s3", environment={"device": "A100"}, **OPTIONS)
    write_until(tmp_path, PROMPTS, "s5", environment={"device": "A100"}, **OPTIONS)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    write_cache(tmp_path, PROMPTS, environment={"device": "H100"}, **OPTIONS)
    change = 'device was "A100" and is "H100"'
    assert change in caplog.text
    records = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*.json")]
    assert sorted(record["environment_changes"] for record in records) == [[], [], [change]]


def test_a_refusal_says_when_there_is_nothing_to_lose(tmp_path):
    write_until(tmp_path, PROMPTS, "s0", **OPTIONS)
    with pytest.raises(IdentityError, match="no shard yet"):
        write_cache(tmp_path, PROMPTS, seed=1, **OPTIONS)


def test_a_cache_is_known_by_its_head_when_plan_and_shards_are_gone(tmp_path, unbroken):
    write_cache(tmp_path, PROMPTS, **OPTIONS)
    for path in [*tmp_path.glob("*.json"), *tmp_path.glob("shards/*")]:
        path.unlink()
    assert_resumes(tmp_path, unbroken)


def test_a_resume_says_which_shards_it_did_not_check(tmp_path):
    class Notes(list, speccache.Reporter):
        note = list.append

    prompts, notes = make_prompts([4] * 4), Notes()
    notes.append("Begun.")
    write_cache(tmp_path / "fresh", prompts, shard_tokens=4, reporter=notes)
    assert notes == ["Begun."]
    write_until(tmp_path / "cache", prompts, "s3", shard_tokens=4)
    write_cache(tmp_path / "cache", prompts, shard_tokens=4, reporter=notes)
    assert "earlier runs: 3." in notes[-1]
    assert f"`speccache validate {tmp_path / 'cache'}`" in notes[-1]


def test_finishing_holds_few_large_descriptions_at_once(tmp_path, monkeypatch):
    """The limit is scaled down, so that 20 samples make a large description."""
    alive, counts, read = [], [], finish.read_description

    def counting(file):
        description = read(file)
        alive.append(weakref.ref(description))
        counts.append(sum(reference() is not None for reference in alive))
        return description

    monkeypatch.setattr(finish, "_DESCRIPTION_MEMORY", 64 << 10)
    monkeypatch.setattr(finish, "read_description", counting)
    write_cache(tmp_path, make_prompts([1] * 200), shard_tokens=20)
    assert len(counts) == 10
    assert max(counts) <= 3


@pytest.mark.parametrize(
    ("version", "fsdp", "warns"), [("0.1.0", 2, True), ("0.1.0", 1, False), ("0.2.0", 2, False)]
)
def test_shards_of_the_first_releases_fsdp_are_warned_of(tmp_path, caplog, version, fsdp, warns):
    write_until(tmp_path, PROMPTS, "s3", **OPTIONS)
    (record,) = tmp_path.glob("runs/*.json")
    changes = {"environment": {"speccache": version}, "settings": {"fsdp": fsdp}}
    record.write_text(json.dumps(json.loads(record.read_text()) | changes))
    write_cache(tmp_path, PROMPTS, **OPTIONS)
    assert ("--teacher MODEL --stream-layers" in caplog.text) == warns
    assert any("--fsdp" in warning for warning in speccache.validate(tmp_path).warnings) == warns
