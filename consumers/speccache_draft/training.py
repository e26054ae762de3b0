"""The training loop, for any draft, on one process or under torchrun."""

import contextlib
import os
import time
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from speccache import Dataset, Loader, Reporter, UsageError
from speccache.plugin import Rank
from speccache_draft import folder
from speccache_draft.algorithms import find_algorithm
from speccache_draft.model import Batch, Loss
from speccache_draft.optimizer import Optimizer, learning_rate, sum_over_ranks
from speccache_draft.settings import TrainSettings

LOG_STEPS = 20


def train(settings: TrainSettings, reporter: Reporter | None = None) -> dict[str, Any]:
    """Train or resume the draft in `settings.out`, and return what `--json` prints."""
    rank, device = Rank.find(), choose_device(settings.device)
    with _process_group(rank, device):
        return _train(settings.with_defaults(), rank, device, reporter or Reporter())


def _train(
    settings: TrainSettings, rank: Rank, device: torch.device, reporter: Reporter
) -> dict[str, Any]:
    dataset = Dataset(settings.cache)
    saved = folder.read_checkpoint(settings, dataset)
    torch.manual_seed(settings.seed)
    draft = find_algorithm(settings.algorithm).create(settings, dataset)
    dataset = dataset.select(draft.fields, draft.target_layers or None)
    objective = draft.objective(settings, dataset)
    optimizer = Optimizer(draft, torch.device("cpu") if settings.offload else device)
    dtype = getattr(torch, settings.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    draft.place(device, dtype).train()
    loader = Loader(
        dataset,
        settings.batch_size,
        seed=settings.seed,
        max_length=settings.max_length,
        device=device,
    )

    step = first_step = saved["step"] if saved else 0
    if saved:
        optimizer.load_state_dict(saved.pop("optimizer"))
        loader.load_state_dict(saved["loader"])
        reporter.note(f"Resuming at step {step:,}.")
    last_step = settings.max_steps
    if last_step is None and settings.max_minutes is None:
        last_step = -(-len(loader) // settings.accumulate)

    def save() -> None:
        if rank.leads:
            state = {"optimizer": optimizer.state_dict(), "loader": loader.state_dict()}
            folder.save(settings, dataset, draft, state | {"step": step})

    log, started, waited, is_late = _Log(reporter), time.perf_counter(), 0.0, False
    with contextlib.closing(_endless(loader, dtype)) as batches:
        while not is_late and (last_step is None or step < last_step):
            step += 1
            sums = torch.zeros(5, device=device)
            for part in range(settings.accumulate):
                asked = time.perf_counter()
                batch = next(batches)
                waited += time.perf_counter() - asked
                # Seeded by the batch's place, so that a checkpoint needs no generator's state.
                place = [settings.seed, step, part * rank.world_size + rank.number]
                torch.manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))
                loss = draft.loss(batch, objective)
                loss.total.backward()
                sums += _sums(loss)
            sum_over_ranks(sums)
            optimizer.step(learning_rate(settings, step), loss_weight=sums[1].item())
            log.add(step, sums)
            reporter.progress("Training", step, last_step, "steps")
            if settings.max_minutes:
                late = time.perf_counter() - started > 60 * settings.max_minutes
                is_late = bool(sum_over_ranks(torch.tensor(int(late), device=device)))
            if step % settings.save_every == 0 and step != last_step:
                save()
    seconds = time.perf_counter() - started
    log.flush(step)
    save()
    if step > first_step and not any(entry["positions"] for entry in log.entries):
        reporter.warn("No batch had a supervised token to predict. Raise --max-length.")
    return {
        "out": settings.out,
        "algorithm": settings.algorithm,
        "parameters": sum(master.numel() for master in optimizer.masters),
        "step": step,
        "steps_run": step - first_step,
        "seconds": seconds,
        "data_wait_share": waited / seconds,
        "log": log.entries,
    }


def _endless(loader: Loader, dtype: torch.dtype) -> Generator[Batch, None, None]:
    while True:
        for batch in loader:
            yield {k: v.to(dtype) if k.endswith("_hidden") else v for k, v in batch.items()}


def _sums(loss: Loss) -> torch.Tensor:
    """The loss and its weight; and of the first drafted position the count, hits and TVD."""
    first = (
        values[..., 0].sum() for values in (loss.score.mask, loss.score.correct, loss.score.tvd)
    )
    return torch.stack([value.detach().float() for value in (loss.total, loss.weight, *first)])


class _Log:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._steps: list[torch.Tensor] = []
        self.entries: list[dict[str, float]] = []

    def add(self, step: int, sums: torch.Tensor) -> None:
        self._steps.append(sums)
        if step % LOG_STEPS == 0:
            self.flush(step)

    def flush(self, step: int) -> None:
        if not self._steps:
            return
        total, weight, count, hits, tvd = torch.stack(self._steps).sum(0).tolist()
        self._steps.clear()
        means = {
            "loss": total / (weight or 1),
            "accuracy": hits / (count or 1),
            "acceptance": (count - tvd) / (count or 1),
        }
        self.entries.append({"step": step, "positions": round(count), **means})
        self._reporter.note(
            f"step {step:,}: " + ", ".join(f"{k} {v:.3f}" for k, v in means.items())
        )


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
def _process_group(rank: Rank, device: torch.device) -> Iterator[None]:
    if rank.world_size == 1 or dist.is_initialized():
        yield
        return
    if "MASTER_ADDR" not in os.environ:
        raise UsageError("Ranks that train together need MASTER_ADDR. Launch with torchrun.")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
