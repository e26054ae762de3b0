"""The machine's trouble is never called damage: a command exits with 2, and changes nothing."""

import errno
import itertools
import json
import os
import shutil
import threading

import pytest
import torch
from typer.testing import CliRunner

import speccache
from speccache.cli import make_app
from speccache.storage import LocalFile
from tests.repairing.toy import SHARDS, damage_state
from tests.support.caches import files_of, make_head, make_prompts, write_cache
from tests.support.commands import run, run_python

COMMANDS = {
    "validate": "validate {0}",
    "inspect": "inspect {0} --sample 0 --html {0}.html",
    "diff": "diff {0} {0}",
    "repair": "repair {0} --reopen",
    "salvage": "repair {0} --salvage {0}-salvaged",
}
every_command = pytest.mark.parametrize("command", COMMANDS)

# Forks of one process that has imported everything, each under a real limit.
SWEEP = """
import json, os, resource, shutil, sys, psutil
from speccache.cli import main

def exit_code(words, kind, spare):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.dup2(2, 1)
    sys.argv[1:], me = words, psutil.Process()
    used = me.num_fds() - 1 if kind == resource.RLIMIT_NOFILE else me.memory_info().vms
    resource.setrlimit(kind, (used + spare, used + spare))
    try:
        main()
    except SystemExit as end:
        os._exit(end.code)
    finally:
        os._exit(1)

words, codes = sys.argv[1:], []
if "--salvage" in words:
    import torch
for kind, step in ((resource.RLIMIT_NOFILE, 1), (resource.RLIMIT_AS, 40 << 20)):
    codes.append([])
    while 0 not in codes[-1] and len(codes[-1]) < 100:
        codes[-1].append(exit_code(words, kind, step * len(codes[-1])))
        shutil.rmtree(words[1] + "-salvaged", ignore_errors=True)
print(json.dumps(codes))
"""


@pytest.fixture
def written(tmp_path):
    write_cache(tmp_path / "cache", make_prompts([30] * 6), head=make_head(), shard_tokens=60)
    return tmp_path / "cache"


def words(command, cache):
    return [word.format(cache) for word in COMMANDS[command].split()]


@every_command
def test_real_limits_on_files_and_memory(written, command):
    before = files_of(written, runs=True)
    for codes in json.loads(run_python("-c", SWEEP, *words(command, written))[0]):
        assert codes[-1] == 0 and set(codes[:-1]) == {2}, codes
    assert files_of(written, runs=True) == before


@every_command
@pytest.mark.parametrize("fault", ["EIO", "ESTALE", "EACCES", "memory", "outage"])
def test_a_fault_from_any_read_on(written, tmp_path, command, fault):
    before, original = files_of(written, runs=True), LocalFile.__init__
    away, lock = tmp_path / "away", threading.Lock()
    for first in itertools.count(1, 3):
        opened, struck = itertools.count(), []

        def failing(file, location, *rest, first=first, opened=opened, struck=struck):
            with lock:
                if location.is_relative_to(written) and next(opened) >= first:
                    struck.append(True)
                    if rest[1:]:
                        os.close(rest[1])
                    if fault != "outage":
                        code = getattr(errno, fault, None)
                        raise OSError(code, os.strerror(code)) if code else MemoryError
                    if not away.exists():
                        written.rename(away)
                        written.mkdir()
                    rest = rest[:1]
            original(file, location, *rest)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LocalFile, "__init__", failing)
            result = CliRunner().invoke(make_app("repair"), words(command, written))
        assert result.exit_code == (2 if struck else 0), result.output
        assert "Traceback" not in result.output
        if away.exists():
            written.rmdir()
            away.rename(written)
        shutil.rmtree(f"{written}-salvaged", ignore_errors=True)
        assert files_of(written, runs=True) == before
        if not struck:
            break
    assert first > 4


def test_a_file_that_is_back_before_the_check_ends_is_not_set_aside(written, tmp_path):
    before = files_of(written, runs=True)
    (written / SHARDS[0]).rename(tmp_path / "away")

    class Returning(speccache.Reporter):
        def progress(self, stage, done, total, unit):
            if done == total:
                (tmp_path / "away").rename(written / SHARDS[0])

    with pytest.raises(speccache.StorageError, match="came back"):
        speccache.repair(written, reopen=True, reporter=Returning())
    assert files_of(written, runs=True) == before


def test_a_lost_mount_is_not_skipped(written, tmp_path):
    loader = speccache.Loader(speccache.Dataset(written), skip_damaged=True)
    written.rename(tmp_path / "away")
    with pytest.raises(speccache.StorageError, match="vanished"):
        list(loader)
    assert not loader.damaged


def test_no_threads(written, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    before = files_of(written, runs=True)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    for command in ("validate", "diff", "repair"):
        assert "ulimit -u" in run(*words(command, written), code=2).output
    with pytest.raises(speccache.SpeccacheError, match="ulimit -u"):
        list(speccache.Loader(speccache.Dataset(written), skip_damaged=True))
    assert files_of(written, runs=True) == before


def test_a_path_that_is_not_utf8_works(cache, tmp_path):
    odd = shutil.copytree(cache, tmp_path / os.fsdecode(b"caf\xe9"))
    odd_written = tmp_path / os.fsdecode(b"\xff")
    write_cache(odd_written, make_prompts([30] * 2), head=make_head())
    for command in COMMANDS:
        run(*words(command, odd_written))
    run(*words("salvage", odd))
    assert speccache.diff(cache, f"{odd}-salvaged").same
    plain, mapped = speccache.Dataset(cache), speccache.Dataset(odd, mmap=True)
    assert torch.equal(mapped[1]["last_hidden"], plain[1]["last_hidden"])
    assert torch.equal(mapped.head.weight, plain.head.weight)
    damage_state(odd, 0)
    run("validate", odd, code=1)
    run("repair", odd)
    assert files_of(odd) == files_of(cache)
