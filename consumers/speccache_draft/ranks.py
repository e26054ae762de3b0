"""A process's device, and what the ranks of a run do together."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from speccache import UsageError
from speccache.plugin import Rank, wait_for_gloo_at_exit


def choose_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return device
    count, index = torch.cuda.device_count(), device.index
    if index is None:
        # With `srun --gpus-per-task 1`, each rank sees only its own GPU.
        index = 0 if count == 1 else Rank.find().local_rank
    if index >= count:
        raise UsageError(
            f"This process would use cuda:{index}, and torch sees {count} GPUs. Start no more "
            "ranks on a node than it has GPUs, or give --device cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextlib.contextmanager
def process_group(rank: Rank, device: torch.device) -> Iterator[None]:
    if rank.world_size == 1 or dist.is_initialized():
        wait_for_gloo_at_exit()
        yield
        return
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise UsageError(
            "Ranks that train together need MASTER_ADDR and MASTER_PORT. Launch with torchrun, or "
            "set them to rank 0's host and a free port there."
        )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rank=rank.number, world_size=rank.world_size)
    wait_for_gloo_at_exit()
    yield
    # Not after an error: NCCL would wait for the ranks that are still in a collective.
    dist.destroy_process_group()


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor
