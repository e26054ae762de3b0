"""The training loop, for any draft, on one process or under torchrun."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from speccache import Dataset, Loader, NotACacheError, Reporter, UsageError
from speccache.plugin import Rank
from speccache_draft import folder
from speccache_draft.algorithms import find_algorithm
from speccache_draft.model import Batch, Loss
from speccache_draft.optimizer import Optimizer, learning_rate
from speccache_draft.ranks import choose_device, process_group, sum_over_ranks
from speccache_draft.settings import TrainSettings

LOG_STEPS = 20


def train(settings: TrainSettings, reporter: Reporter | None = None) -> dict[str, Any]:
    """Train or resume the draft in `settings.out`, and return what `--json` prints."""
    rank, device = Rank.find(), choose_device(settings.device)
    with process_group(rank, device):
        try:
            return _train(settings.with_defaults(), rank, device, reporter or Reporter())
        except torch.OutOfMemoryError:
            raise UsageError(
                f"{device} is out of memory. Lower --batch-size (and raise --accumulate) or "
                "--chunk-tokens, or give --offload. The run resumes from any checkpoint."
            ) from None


def _train(
    settings: TrainSettings, rank: Rank, device: torch.device, reporter: Reporter
) -> dict[str, Any]:
    dataset = _open(settings.cache)
    saved = folder.read_checkpoint(settings, dataset)
    torch.manual_seed(settings.seed)
    draft = find_algorithm(settings.algorithm).create(settings, dataset)
    if dataset.tokenizer_json is None and settings.algorithm != "eagle3":
        reporter.warn("The cache has no tokenizer, so the draft's tokens are not checked.")
    dataset = dataset.select(draft.fields, draft.target_layers or None)
    objective = draft.objective(settings, dataset)
    optimizer = Optimizer(draft, torch.device("cpu") if settings.offload else device)
    dtype = getattr(torch, settings.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    draft.move_to(device, dtype).train()
    loader = Loader(
        dataset,
        settings.batch_size,
        seed=settings.seed,
        max_length=settings.max_length,
        device=device,
    )

    step = first_step = saved["step"] if saved else 0
    # Ranks that start from different weights would train on without any error.
    if sum_over_ranks(torch.tensor(step, device=device)) != step * rank.world_size:
        raise UsageError(
            f"The ranks find different checkpoints in {settings.out}. Give an --out that all share."
        )
    if rank.leads:
        folder.prepare(settings.out)
    if saved:
        try:
            optimizer.load_state_dict(saved.pop("optimizer"))
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise folder.unreadable(settings, error) from None
        loader.load_state_dict(saved["loader"])
        reporter.note(f"Resuming at step {step:,}.")
    last_step = settings.max_steps
    if last_step is None and settings.max_minutes is None:
        last_step = -(-len(loader) // settings.accumulate)

    def save() -> None:
        if rank.leads:
            state = {"optimizer": optimizer.state_dict(), "loader": loader.state_dict()}
            folder.save(settings, dataset, draft, state | {"step": step})

    log, started, waited, stops = _Log(reporter), time.perf_counter(), 0.0, False
    deadline = started + 60 * (settings.max_minutes or math.inf)
    with contextlib.closing(_endless(loader, dtype)) as batches, _deferred_ctrl_c() as interrupted:
        while not stops and (last_step is None or step < last_step):
            step += 1
            sums = torch.zeros(5, device=device)
            for part in range(settings.accumulate):
                asked = time.perf_counter()
                batch = next(batches)
                waited += time.perf_counter() - asked
                # The seed is deterministic in the batch's position, so no RNG state is saved.
                position = [settings.seed, step, part * rank.world_size + rank.number]
                torch.manual_seed(int(np.random.SeedSequence(position).generate_state(1)[0]))
                loss = draft.loss(batch, objective)
                loss.total.backward()
                sums += _sums(loss)
            sum_over_ranks(sums)
            optimizer.step(learning_rate(settings, step), loss_weight=sums[1].item())
            log.add(step, sums)
            reporter.progress("Training", step, last_step, "steps")
            wants_stop = interrupted.is_set() or time.perf_counter() > deadline
            stops = bool(sum_over_ranks(torch.tensor(int(wants_stop), device=device)))
            if step % settings.save_every == 0 and step != last_step and not stops:
                save()
        seconds = time.perf_counter() - started
        log.flush(step)
        save()
    if step > first_step and not any(entry["positions"] for entry in log.entries):
        reporter.warn("No batch had a supervised token to predict. Raise --max-length.")
    return {
        "path": settings.out,
        "algorithm": settings.algorithm,
        "parameters": sum(master.numel() for master in optimizer.masters),
        "step": step,
        "steps_run": step - first_step,
        "seconds": seconds,
        "data_wait_share": waited / seconds,
        "log": log.entries,
    }


def _open(cache: str) -> Dataset:
    try:
        return Dataset(cache, source_format="speccache")
    except NotACacheError:
        if not Path(cache).is_dir():
            raise
        raise NotACacheError(
            f"{cache} is not a speccache cache. Give the --out of a capture. Another tool's cache "
            "must first go through `speccache convert --model`."
        ) from None


@contextlib.contextmanager
def _deferred_ctrl_c() -> Iterator[threading.Event]:
    """Hold back a first Ctrl-C until the block ends, so that it can save. A second acts at once."""
    pressed = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return

    def defer(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    before = signal.signal(signal.SIGINT, defer)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)
    if pressed.is_set():
        raise KeyboardInterrupt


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
