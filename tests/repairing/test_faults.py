"""After any fault the cache is complete and right, or visibly not, and resumes to the same bytes.

tests/core has the writer's kills, full disks and races at each file operation.
"""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import signal
import tempfile
import traceback
from functools import partial
from pathlib import Path

import pytest

import speccache
from speccache import CaptureError, SpeccacheError
from tests.core import test_resume
from tests.core.test_ranks import as_ranks  # noqa: F401
from tests.repairing import toy
from tests.repairing.toy import SHARDS, damage_state
from tests.support.caches import files_of, flip_bit
from tests.support.commands import run

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
EVERY_OPERATION = pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 11])


def in_child(work):
    """Run a function in a fork of this process, and return its exit code."""
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def strike(work, count, fault):
    """Let a fault hit the count-th file operation. Return False if there were fewer."""
    struck = []

    def full():
        struck.append(True)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(test_resume, "FILE_OPERATIONS", [*test_resume.FILE_OPERATIONS, "rename"])
        if fault == "full disk":
            test_resume.at_operation(patch, count, full)
            try:
                work()
            except CaptureError as error:
                assert "No space left" in str(error) and "it resumes" in str(error)
            return bool(struck)

        def doomed():
            test_resume.at_operation(patch, count, lambda: os.kill(os.getpid(), signal.SIGKILL))
            work()

        code = in_child(doomed)
        assert code in (0, -signal.SIGKILL)
        return code != 0


@EVERY_OPERATION
@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("same values", "kill"),
        ("other values", "kill"),
        ("other values", "full disk"),
        ("other values, no manifest", "kill"),
    ],
)
def test_a_repair_survives_a_fault_at_any_file_operation(
    cache, tmp_path, engine, case, fault, step
):
    digest = speccache.inspect(cache)["digest"]
    damage_state(cache, 2)
    flip_bit(cache / "index.arrow", 0)
    if "no manifest" in case:
        (cache / "manifest.json").unlink()
    accept, before = "other values" in case, files_of(cache)
    engine.device = "H100" if accept else "A100"
    unbroken = shutil.copytree(cache, tmp_path / "unbroken")
    speccache.repair(unbroken, accept_new_digest=accept)
    for count in itertools.count(0, step):
        folder = shutil.copytree(cache, tmp_path / str(count))
        work = partial(speccache.repair, folder, accept_new_digest=accept)
        if not strike(work, count, fault):
            break
        if files_of(folder) != files_of(unbroken):
            assert not speccache.validate(folder).valid
            assert work().original_digest == digest
        work()
        assert files_of(folder) == files_of(unbroken)
        assert set(before.values()) <= set(files_of(folder, runs=True).values())
        assert not (folder / "runs/repair").exists()
    assert count > 50


@EVERY_OPERATION
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_merge_survives_a_fault_at_any_file_operation(cache, tmp_path, fault, step):
    sources = [cache, toy.capture(tmp_path, "more", rows=1)]
    before = [files_of(source, runs=True) for source in sources]
    speccache.merge(sources, tmp_path / "unbroken")
    unbroken = files_of(tmp_path / "unbroken")
    for count in itertools.count(0, step):
        folder = tmp_path / str(count)
        work = partial(speccache.merge, sources, folder)
        if not strike(work, count, fault):
            break
        assert files_of(folder) == unbroken or not (folder / "manifest.json").exists()
        work()
        assert files_of(folder) == unbroken
    assert count > 50
    assert [files_of(source, runs=True) for source in sources] == before


def test_a_disk_that_fills_in_the_middle_of_any_file_is_named(cache, tmp_path):
    unbroken = files_of(cache)
    # The kernel cuts a write short at this limit, and fails the next, as at the end of a disk.
    for most in sorted({len(data) - 1 for data in unbroken.values() if len(data) > 1000}):
        folder = tmp_path / str(most)

        def capture(most=most, folder=folder):
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
            with pytest.raises(CaptureError, match=r"File too large.*it resumes"):
                toy.capture(tmp_path, out=folder)

        assert in_child(capture) == 0
        assert files_of(folder).items() - unbroken.items() <= {
            item for item in files_of(folder).items() if item[0].startswith("prepared/")
        }
        assert not (folder / "manifest.json").exists()
        assert files_of(toy.capture(tmp_path, out=folder)) == unbroken


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_a_forward_keeps_what_was_published(cache, tmp_path, engine, sent):
    folder, forward = tmp_path / "stopped", toy.ToyProducer.forward
    places = ("--model", tmp_path / "model", "--data", tmp_path / "cache.json", "--out", folder)
    command = ("capture", *places, "--engine", "toy", "--layers", "0,2", "--shard-tokens", 24)

    def signalled(self, batch):
        if batch[0].id == "s4":
            # Shards are published side by side, so the second may come first.
            while not all((folder / shard).exists() for shard in SHARDS[:2]):
                os.sched_yield()
            signal.raise_signal(sent)
        return forward(self, batch)

    def capture():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        toy.ToyProducer.forward = signalled
        assert "run the same command again" in run(*command, code=130).stderr

    assert in_child(capture) == (-sent if sent == signal.SIGTERM else 0)
    assert "incomplete: 2 of 3 shards" in run("validate", folder, code=1).stdout
    run(*command)
    assert (engine.asked, files_of(folder)) == (["s4"], files_of(cache))


@contextlib.contextmanager
def read_only(*folders):
    """Root may write anywhere, so it becomes nobody meanwhile."""
    inner = [path for folder in folders for path in (folder, *folder.rglob("*")) if path.is_dir()]
    for path in inner:
        path.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        for path in inner:
            path.chmod(0o755)


def test_a_read_only_folder_is_read_and_never_half_written():
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        sound, more = toy.capture(home), toy.capture(home, "more", rows=1)
        damaged = shutil.copytree(sound, home / "damaged")
        damage_state(damaged, 0)
        begun = shutil.copytree(sound, home / "begun")
        for name in ("manifest.json", "index.arrow", SHARDS[2]):
            (begun / name).unlink()
        settings = {"model": home / "model", "data": home / "cache.json", "layers": [0, 2]}
        capture = partial(speccache.capture, engine="toy", shard_tokens=24, **settings)
        works = [
            partial(capture, out=home / "new"),
            partial(capture, out=begun),
            partial(speccache.repair, damaged),
            partial(speccache.merge, [sound, more], home / "both"),
        ]
        speccache.repair(sound), speccache.Dataset(sound)[0]  # Nobody may be unable to import.
        before = files_of(home, runs=True)
        with read_only(home):
            assert capture(out=sound).digest == speccache.repair(sound).digest
            assert len(speccache.Dataset(sound)[4]["input_ids"]) == 12
            for work in works:
                with pytest.raises(SpeccacheError, match=r"Permission denied.*(again|--out)"):
                    work()
        assert files_of(home, runs=True) == before
        for work in works:
            work()
        assert files_of(home / "new") == files_of(begun) == files_of(damaged) == files_of(sound)


@pytest.mark.parametrize("world_size", [2, 4])
def test_ranks_share_a_repair(cache, engine, as_ranks, world_size):  # noqa: F811
    original = files_of(cache)
    work = dict.fromkeys(range(world_size), partial(speccache.repair, cache, stall_timeout=60))
    for name in (SHARDS[1], SHARDS[2], "target/weights.safetensors"):
        (cache / name).unlink()
    # Other values first, so that the second job finds the messages of one that failed.
    engine.device = "H100"
    assert all(isinstance(error, SpeccacheError) for error in as_ranks(world_size, work))
    engine.device = "A100"
    engine.asked.clear()
    first, *others = as_ranks(world_size, work)
    assert [other.digest for other in others] == [first.original_digest] * (world_size - 1)
    assert (sorted(engine.asked), files_of(cache)) == (["s2", "s3", "s4"], original)
    assert [done.damage for done in as_ranks(world_size, work)] == [{}] * world_size
    assert not (cache / "runs/repair").exists()


def test_two_repairs_or_two_merges_on_one_folder_lose_nothing(cache, tmp_path, as_ranks):  # noqa: F811
    original, more = files_of(cache), toy.capture(tmp_path, "more", rows=1)
    orders = [[cache, more], [more, cache]]
    merges = {n: partial(speccache.merge, orders[n], tmp_path / "both") for n in (0, 1)}
    results = as_ranks(1, merges)
    (winner,) = (result for result in results if not isinstance(result, SpeccacheError))
    assert speccache.validate(tmp_path / "both").valid
    assert speccache.inspect(tmp_path / "both")["digest"] == winner.manifest.digest

    (cache / SHARDS[0]).unlink()
    for result in as_ranks(1, dict.fromkeys((0, 1), partial(speccache.repair, cache))):
        assert isinstance(result, SpeccacheError) or result.digest == result.original_digest
    speccache.repair(cache)
    assert files_of(cache) == original
