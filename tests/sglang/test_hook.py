"""The hook and the spool, with no server between them."""

import asyncio
import subprocess
import sys

import pytest
import torch

from speccache_server import RetryableError, SpoolFolder
from speccache_sglang.launch import SERVER_FILES
from speccache_sglang.server.speccache_hook import PROTOCOL, make_hook
from speccache_sglang.spool_files import collect
from tests.server.checks import files_in
from tests.sglang.fake import run_hook
from tests.support.commands import python

IDS = torch.tensor([0, 255, 257, 154_879, 9, 70_000])
STATES = torch.randn(6, 3, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
WIDTH = 3 * 8 + 4


@pytest.fixture
def spool(tmp_path):
    spool = SpoolFolder(tmp_path)
    yield spool
    spool.close()
    assert list(tmp_path.iterdir()) == []


def hook_of(folder):
    return make_hook({"protocol": PROTOCOL, "spool": str(folder)})


def send(hook, name, start, stop, device="cpu"):
    """Behind another request's two tokens, as in a batch."""
    states = torch.cat([STATES[:2] + 1, STATES[start:stop]]).to(device)
    samples = [IDS[:2].to(device), IDS[start:stop].to(device)]
    run_hook(hook, ["other", name], samples, states[:, 2], states[:, :2].flatten(1), [0, start])


def test_the_hook_imports_nothing_but_torch():
    code = (
        "import sys, torch; before = set(sys.modules); import speccache_hook; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} "
        "- set(sys.stdlib_module_names))"
    )
    found = subprocess.check_output([sys.executable, "-B", "-c", code], cwd=SERVER_FILES, text=True)
    assert found.split() == ["speccache_hook"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_of_several_ranks_one_writes_each_chunk(tmp_path, spool, device):
    ranks = [hook_of(tmp_path), hook_of(tmp_path)]
    with spool.request() as (name, folder):
        send(ranks[0], name, 0, 4, device)
        (first,) = folder.glob("*.bfloat16")
        inode = first.stat().st_ino
        for rank, start, stop in ((1, 0, 4), (1, 4, 6), (0, 4, 6)):
            send(ranks[rank], name, start, stop, device)
        assert first.stat().st_ino == inode
        rows = asyncio.run(collect(folder, 6, WIDTH, timeout=0))
    assert torch.equal(rows[:, :24], STATES.flatten(1))
    assert torch.equal(rows[:, 24:27].long() @ torch.tensor([65_536, 256, 1]), IDS)


@pytest.mark.parametrize(
    ("chunks", "cut", "message"),
    [
        ([(0, 2), (4, 6)], False, "4 rows of states for 6 tokens"),
        ([(0, 4), (2, 4)], False, "no rows from token 4"),
        ([(0, 6)], True, "wrong size"),
    ],
)
def test_files_that_are_not_the_whole_sample_are_refused(tmp_path, spool, chunks, cut, message):
    with spool.request() as (name, folder):
        for start, stop in chunks:
            send(hook_of(tmp_path), name, start, stop)
        for file in folder.glob("*.bfloat16") if cut else ():
            file.write_bytes(file.read_bytes()[:-2])
        with pytest.raises(RetryableError, match=message):
            asyncio.run(collect(folder, 6, WIDTH, timeout=0))


def test_the_hook_writes_only_where_a_client_waits(tmp_path, spool):
    with spool.request() as (given_up, _):
        pass
    before = files_in(tmp_path)
    for name in (given_up, "..", f"{given_up}/..", str(tmp_path)):
        send(hook_of(tmp_path), name, 0, 6)
    assert files_in(tmp_path) == before


def test_the_files_of_a_killed_client_go_and_those_of_a_living_one_stay(tmp_path):
    code = (
        "import pathlib, sys, time; from speccache_server import SpoolFolder\n"
        "with (spool := SpoolFolder(pathlib.Path(sys.argv[1]))).request() as (name, _):\n"
        "    print(name, flush=True); time.sleep(600)"
    )
    (tmp_path / "notes.lock").write_text("someone else's")
    with python("-c", code, tmp_path) as client:
        send(hook_of(tmp_path), client.stdout.readline().strip(), 0, 6)
        SpoolFolder(tmp_path).close()
        assert len(list(tmp_path.rglob("*.bfloat16"))) == 1
    SpoolFolder(tmp_path).close()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.lock"]
