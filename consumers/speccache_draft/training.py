"""The training loop, for any draft, on one process or under torchrun."""

import contextlib
import math
import signal
import time
from collections.abc import Generator
from typing import Any

import torch

from speccache import Dataset, IncompleteCacheError, Loader, Reporter, UsageError
from speccache.plugin import Rank
from speccache_draft import folder
from speccache_draft.algorithms import find_algorithm
from speccache_draft.data import TrainingData
from speccache_draft.metrics import LOG_STEPS, Metrics, loss_sums
from speccache_draft.model import Batch, cast_states, seed_at
from speccache_draft.optimizer import Optimizer, learning_rate
from speccache_draft.ranks import choose_device, process_group, sum_over_ranks
from speccache_draft.settings import TrainSettings
from speccache_draft.signals import DeferredSignals, StoppedError
from speccache_draft.validation import BestDraft, Validator


def train(settings: TrainSettings, reporter: Reporter | None = None) -> dict[str, Any]:
    """Train or resume the draft in `settings.out`, and return what `--json` prints."""
    rank, device = Rank.find(), choose_device(settings.device)
    with process_group(rank, device):
        try:
            trainer = _Trainer(settings.with_defaults(), rank, device, reporter or Reporter())
            report, received = trainer.run()
        except torch.OutOfMemoryError:
            raise UsageError(
                f"{device} is out of memory. Lower --batch-size (and raise --accumulate) or "
                "--chunk-tokens, or give --offload. The run resumes from any checkpoint."
            ) from None
    if received:
        raise StoppedError(received, report["step"])
    return report


class _Trainer:
    def __init__(
        self, settings: TrainSettings, rank: Rank, device: torch.device, reporter: Reporter
    ) -> None:
        self.data = data = TrainingData(settings)
        settings = settings.model_copy(update={"shuffle_shards": data.shuffle_shards})
        self.settings, self.rank, self.device, self.reporter = settings, rank, device, reporter
        saved = folder.read_checkpoint(settings, data)
        torch.manual_seed(settings.seed)
        self.draft = draft = find_algorithm(settings.algorithm).create(settings, data)
        if data.first.tokenizer_json is None and settings.algorithm != "eagle3":
            reporter.warn("The cache has no tokenizer, so the draft's tokens are not checked.")
        datasets = list(map(self._select, settings.cache, data.train))
        self.objective = draft.objective(settings, datasets[0])
        self.optimizer = Optimizer(draft, torch.device("cpu") if settings.offload else device)
        dtype = settings.dtype or ("float32" if device.type == "cpu" else "bfloat16")
        self.dtype = getattr(torch, dtype)
        draft.move_to(device, self.dtype).train()
        self.loader = Loader(
            datasets,
            settings.batch_size,
            seed=settings.seed,
            max_length=settings.max_length,
            shuffle_shards=settings.shuffle_shards,
            weights=settings.cache_weights,
            device=device,
        )
        self.validator = None
        if data.validation:
            self.validator = Validator(
                settings, data, draft, self.objective, datasets[0].logits, rank, reporter
            )
        self.best = BestDraft(settings.out)
        self.metrics = Metrics(reporter, saved.get("metrics", {}) if saved else {})
        self.signals = DeferredSignals(device)
        self.step, self.has_checkpoint = saved["step"] if saved else 0, bool(saved)
        self.waited, self.is_finished = 0.0, False

        # Ranks that start from different weights would train on without any error.
        if sum_over_ranks(torch.tensor(self.step, device=device)) != self.step * rank.world_size:
            raise UsageError(
                f"The ranks find different checkpoints in {settings.out}. Give an --out that all "
                "share."
            )
        if saved:
            try:
                self.optimizer.load_state_dict(saved.pop("optimizer"))
            except (LookupError, RuntimeError, TypeError, ValueError) as error:
                raise folder.unreadable(settings, error) from None
            self.loader.load_state_dict(saved["loader"])
            reporter.note(f"Resuming at step {self.step:,}.")

    def run(self) -> tuple[dict[str, Any], signal.Signals | None]:
        """Return the report, and the signal that ended the run, if one did."""
        settings, first_step = self.settings, self.step
        with contextlib.closing(self.metrics), self.signals.installed():
            if self.rank.leads:
                folder.prepare(settings.out)
                self.metrics.write_to(settings.out, tensorboard=settings.tensorboard)
            started = time.perf_counter()
            self._loop(deadline=started + 60 * (settings.max_minutes or math.inf))
            seconds = time.perf_counter() - started
            self._save()
            # A rank that exited before rank 0 had saved would make its launcher kill the job.
            received = self.signals.on_any_rank()
            if self.is_finished and not received:
                self.loader.unfollow()
        log = self.metrics.of_this_run("train")
        if log and not any(entry["positions"] for entry in log):
            self.reporter.warn("No batch had a supervised token to predict. Raise --max-length.")
        report = {
            "path": settings.out,
            "algorithm": settings.algorithm,
            "parameters": sum(master.numel() for master in self.optimizer.masters),
            "step": self.step,
            "steps_run": self.step - first_step,
            "seconds": seconds,
            "data_wait_share": self.waited / seconds,
            "log": log,
            "validation": self.metrics.of_this_run("validation"),
            "best": self.best.describe(),
        }
        return report, received

    def _loop(self, deadline: float) -> None:
        settings, first_step, is_late = self.settings, self.step, False
        last_step, epochs = settings.max_steps, settings.epochs
        if (last_step, epochs, settings.max_minutes) == (None, None, None):
            if settings.shuffle_shards:  # A running capture does not know its steps yet.
                epochs = 1
            else:
                last_step = -(-len(self.loader) // settings.accumulate)
        expected = self._expected_steps(last_step, epochs)
        validate_every = settings.validate_every or settings.save_every
        with contextlib.closing(self._batches(epochs)) as batches:
            # What is due at a step comes first, so that a resume does what a signal put off.
            while not self.signals.on_any_rank():
                step = self.step
                self.is_finished |= last_step is not None and step >= last_step
                ends = is_late or self.is_finished
                if ends or step % LOG_STEPS == 0:
                    self.metrics.log_steps(step, learning_rate(settings, step))
                if step % settings.save_every == 0 and step > first_step and not ends:
                    self._save()
                if (ends or step % validate_every == 0) and not self._validate():
                    return
                if ends:
                    return
                self.is_finished = not self._train_step(batches)
                self.reporter.progress("Training", self.step, expected, "steps")
                late = torch.tensor(int(time.perf_counter() > deadline), device=self.device)
                is_late = bool(sum_over_ranks(late))

    def _expected_steps(self, last_step: int | None, epochs: int | None) -> int | None:
        """Also warn of a run that will outlast the epochs of the capture that it follows."""
        served = self.data.first.epochs
        if epochs is None and (served is None or last_step is None):
            return last_step
        per_epoch = len(self.loader) / self.settings.accumulate
        steps = min(last_step or math.inf, math.ceil((epochs or 2**31) * per_epoch))
        if served is not None and steps > math.ceil(served * per_epoch):
            self.reporter.warn(
                f"This run takes {math.ceil(steps / per_epoch)} epochs, and the capture has "
                f"--epochs {served}. Start the capture again with more, or this run stops there."
            )
        return int(steps)

    def _train_step(self, batches: Generator[Batch, None, None]) -> bool:
        """Return False if the last epoch has no batch left."""
        settings, rank, position = self.settings, self.rank, self.loader.state_dict()
        sums = torch.zeros(5, device=self.device)
        for part in range(settings.accumulate):
            asked = time.perf_counter()
            batch = self._next_batch(batches, position)
            self.waited += time.perf_counter() - asked
            if batch is None and not part:
                return False
            if batch is None:
                break
            seed_at(settings.seed, self.step + 1, part * rank.world_size + rank.number)
            loss = self.draft.loss(batch, self.objective)
            loss.total.backward()
            sums += loss_sums(loss)
        self.step += 1
        sum_over_ranks(sums)
        self.optimizer.step(learning_rate(settings, self.step), loss_weight=sums[1].item())
        self.metrics.add_step(sums)
        return True

    def _next_batch(
        self, batches: Generator[Batch, None, None], position: dict[str, Any]
    ) -> Batch | None:
        """If the wait for a capture is given up, save the run as it was before this step."""
        if not self.settings.follow:
            return next(batches, None)
        try:
            with self.signals.ending_a_wait(self.step if self.rank.leads else None):
                return next(batches, None)
        except (IncompleteCacheError, StoppedError):
            self.loader.load_state_dict(position)
            self._save()
            raise

    def _validate(self) -> bool:
        """Validate this step, unless that is done already. Return False if a signal stopped it."""
        if self.validator is None or self.step <= self.metrics.validated_step:
            return True
        if not self.has_checkpoint:  # Only a checkpoint says which run the best draft belongs to.
            self._save()
        if (result := self.validator.run(self.signals)) is None:
            return False
        self.metrics.log_validation(self.step, dict(result))
        if self.rank.leads:
            record = folder.make_record(self.settings, self.data, self.step)
            self.best.offer(record.model_copy(update={"validation": result}), self.draft)
        return True

    def _save(self) -> None:
        self.has_checkpoint = True
        if self.rank.leads:
            state = {
                "optimizer": self.optimizer.state_dict(),
                "loader": self.loader.state_dict(),
                "metrics": self.metrics.state_dict(),
            }
            record = folder.make_record(self.settings, self.data, self.step)
            folder.save(self.settings.out, record, self.draft, state)

    def _select(self, path: str, cache: Dataset) -> Dataset:
        try:
            return cache.select(self.draft.fields, self.draft.target_layers or None)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None

    def _batches(self, epochs: int | None) -> Generator[Batch, None, None]:
        while epochs is None or self.loader.epoch < epochs:
            for batch in self.loader:
                yield cast_states(batch, self.dtype)
