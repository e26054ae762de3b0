"""A process's device, and what the ranks of a run do together."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from speccache import UsageError
from speccache.plugin import Rank


def choose_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK") or 0) if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"This process would use cuda:{index}, and torch sees {count} GPUs. Start no more "
            "ranks on a node than it has GPUs, or give --device cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextlib.contextmanager
def process_group(rank: Rank, device: torch.device) -> Iterator[None]:
    if rank.world_size == 1 or dist.is_initialized():
        yield
        return
    if "MASTER_ADDR" not in os.environ:
        raise UsageError("Ranks that train together need MASTER_ADDR. Launch with torchrun.")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield
    # Not after an error: NCCL would wait for the ranks that are still in a collective.
    dist.destroy_process_group()


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor
