"""The rank that a process takes from torchrun, Slurm and Open MPI."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch

from speccache import UsageError
from speccache.plugin import Rank
from speccache_draft.ranks import choose_device, process_group
from tests.support.commands import LATE_GLOO_THREAD

SBATCH = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16"
SRUN = "SLURM_PROCID=11 SLURM_LOCALID=3 SLURM_NTASKS=32 SLURM_STEP_NUM_TASKS=16"
MPIRUN = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2"


@pytest.fixture
def export(monkeypatch):
    def set_all(variables):
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))

    return set_all


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, 0)),
        ("RANK=2 WORLD_SIZE=3", (2, 3, 0)),
        ("RANK=0", (0, 1, 0)),
        ("LOCAL_RANK=-1", (0, 1, 0)),
        (SBATCH, (0, 1, 0)),
        (f"{SBATCH} SLURM_STEP_NUM_TASKS=1 LOCAL_RANK=2", (0, 1, 2)),
        (SRUN, (11, 16, 3)),
        (f"{SRUN} RANK= WORLD_SIZE=", (11, 16, 3)),
        # What an sbatch script exports reaches every task alike.
        (f"{SRUN} WORLD_SIZE=16 LOCAL_RANK=0", (11, 16, 3)),
        (f"{SRUN} RANK=11 WORLD_SIZE=16", (11, 16, 3)),
        (f"{SRUN} RANK=93 WORLD_SIZE=128 LOCAL_RANK=5", (93, 128, 5)),
        (f"{SRUN} RANK=0 WORLD_SIZE=1", (0, 1, 0)),
        ("SLURM_STEP_NUM_TASKS=4 RANK=1 WORLD_SIZE=2", (1, 2, 0)),
        (MPIRUN, (5, 6, 2)),
        (f"{SRUN} {MPIRUN}", (5, 6, 2)),
        (f"{MPIRUN} RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", (1, 2, 1)),
    ],
)
def test_the_rank_comes_from_the_innermost_launcher(export, variables, expected):
    export(variables)
    rank = Rank.find()
    assert (rank.number, rank.world_size, rank.local_rank) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=1", "RANK=1 and WORLD_SIZE=None name no rank"),
        ("WORLD_SIZE=2", "name no rank"),
        ("RANK=x WORLD_SIZE=2", "name no rank"),
        (f"{SRUN} WORLD_SIZE=128", "RANK=None and WORLD_SIZE=128 name no rank"),
        ("SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=4", "SLURM_PROCID=4 and SLURM_STEP_NUM_TASKS=4"),
        ("LOCAL_RANK=x", "LOCAL_RANK=x"),
    ],
)
def test_variables_that_name_no_rank_are_refused(export, variables, message):
    export(variables)
    with pytest.raises(UsageError, match=message):
        Rank.find()


@pytest.mark.parametrize(("has_terminal", "world_size"), [(True, 1), (False, 4)])
def test_the_shell_of_srun_pty_is_alone_and_tasks_started_from_it_are_not(
    export, monkeypatch, has_terminal, world_size
):
    export("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=40000")
    monkeypatch.setattr(os, "isatty", lambda descriptor: has_terminal)
    assert Rank.find().world_size == world_size


@pytest.mark.parametrize(
    ("name", "visible", "index"),
    [("cuda", 8, 3), ("cuda", 1, 0), ("cuda:1", 8, 1), ("cuda", 2, None)],
)
def test_train_takes_the_local_ranks_gpu_or_the_only_one(export, monkeypatch, name, visible, index):
    export(SRUN)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    if index is None:
        with pytest.raises(UsageError, match="cuda:3, and torch sees 2"):
            choose_device(name)
    else:
        assert choose_device(name) == torch.device("cuda", index)


SUM_RANKS = """
import torch
from speccache.plugin import Rank
from speccache_draft.ranks import process_group, sum_over_ranks
with process_group(rank := Rank.find(), torch.device("cpu")):
    print(sum_over_ranks(torch.tensor(10 + rank.number)).item())
"""
REPAIR_SUM_RANKS = """
import contextlib, torch
from speccache import CaptureSettings
from speccache.repairing.recapture import keep_process_group
with contextlib.ExitStack() as stack:
    settings = CaptureSettings(model="m", data=("d",), out="o", fsdp=2, device="cpu")
    keep_process_group(settings, stack)
    torch.distributed.all_reduce(total := torch.tensor(10 + torch.distributed.get_rank()))
    print(total.item())
"""


@pytest.mark.parametrize("script", [SUM_RANKS, REPAIR_SUM_RANKS], ids=["train", "repair"])
def test_sruns_tasks_form_a_process_group(export, script):
    with pytest.raises(UsageError, match="MASTER_PORT"), process_group(Rank(0, 2), None):
        pass
    with socket.create_server(("127.0.0.1", 0)) as free:
        export(f"MASTER_ADDR=127.0.0.1 MASTER_PORT={free.getsockname()[1]} SLURM_STEP_NUM_TASKS=2")
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", script + LATE_GLOO_THREAD],
            env=os.environ | {"SLURM_PROCID": number},
            stdout=subprocess.PIPE,
        )
        for number in "01"
    ]
    outputs = [task.communicate(timeout=120)[0] for task in tasks]
    assert [task.returncode for task in tasks] == [0, 0]
    # In torch 2.8, gloo prints a line of its own as it connects.
    assert [re.sub(rb"\[Gloo\] .*\n", b"", output) for output in outputs] == [b"21\n"] * 2
