"""Finds this process's rank and the world size, from torchrun, srun or mpirun."""

import contextlib
import os
import re
from dataclasses import dataclass, field
from typing import Self

from speccache.errors import UsageError
from speccache.process_group import initialized_distributed

# Each launcher's variables for the rank, the world size and the local rank.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
# Not SLURM_NTASKS, which sbatch and salloc also give to their one shell.
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


@dataclass(frozen=True)
class Rank:
    number: int = 0
    world_size: int = 1
    #: This process's number among the job's ranks on its node.
    local_rank: int = field(default=0, compare=False)

    @classmethod
    def find(cls) -> Self:
        """Take the rank from RANK, or else from the process group, Open MPI or srun."""
        if os.environ.get("RANK"):
            rank = cls._from_variables(*_TORCHRUN)
        elif distributed := initialized_distributed():
            rank = cls(distributed.get_rank(), distributed.get_world_size(), _local("LOCAL_RANK"))
        else:
            task = cls._from_task_launcher()
            if task and os.environ.get("WORLD_SIZE", "") in ("", str(task.world_size)):
                return task
            return cls._from_variables(*_TORCHRUN)
        # A script may hand on its task's rank, and leave the local rank out.
        with contextlib.suppress(UsageError):
            task = None if os.environ.get("LOCAL_RANK") else cls._from_task_launcher()
            if task and task == rank:
                return task
        return rank

    @classmethod
    def _from_task_launcher(cls) -> Self | None:
        # mpirun starts its daemons with srun, so its ranks inherit Slurm's variables.
        if os.environ.get(_OPEN_MPI[0]):
            task = cls._from_variables(*_OPEN_MPI)
        # Of `srun --ntasks 8 --pty bash`, only the task with the terminal runs what is typed.
        elif os.environ.get(_SLURM[1]) and not ("SLURM_PTY_PORT" in os.environ and os.isatty(0)):
            task = cls._from_variables(*_SLURM)
        else:
            return None
        return task if task.world_size > 1 else None

    @classmethod
    def _from_variables(cls, rank_name: str, size_name: str, local_name: str) -> Self:
        number, world_size = os.environ.get(rank_name) or None, os.environ.get(size_name) or None
        local_rank = _local(local_name)
        try:
            rank = cls(int(number or 0), int(world_size or 1), local_rank)
            if 0 <= rank.number < rank.world_size and (number or rank.world_size == 1):
                return rank
        except ValueError:
            pass
        raise UsageError(
            f"{rank_name}={number} and {size_name}={world_size} name no rank of a job. Launch with "
            f"torchrun, srun or mpirun, set both ({rank_name} from 0 to {size_name} - 1), or "
            "unset both."
        )

    @property
    def is_rank_zero(self) -> bool:
        """Rank 0 prepares the data, writes the head and finishes the cache."""
        return self.number == 0

    #: An alias, for existing programs.
    leads = is_rank_zero


def count_local_ranks(rank: Rank) -> int:
    """Return how many ranks share this node, as far as the launcher tells."""
    for name in _LOCAL_SIZES:
        # Slurm lists the nodes' counts, as in "8(x2),4".
        if counts := re.findall(r"(?:^|,)([0-9]+)", os.environ.get(name, "")):
            return max(1, min(rank.world_size, max(map(int, counts))))
    return rank.local_rank + 1


def _local(name: str) -> int:
    # Trainers set LOCAL_RANK to -1 in a process that is no rank.
    value = os.environ.get(name) or "0"
    try:
        return max(0, int(value))
    except ValueError:
        raise UsageError(f"{name}={value} is no whole number. Correct it, or unset it.") from None
