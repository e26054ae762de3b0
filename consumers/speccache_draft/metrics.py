"""A run's metrics, for the terminal, a JSONL file and TensorBoard."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speccache import Reporter
from speccache_draft.folder import METRICS, TENSORBOARD
from speccache_draft.model import Loss

LOG_STEPS = 20
Entry = dict[str, Any]


def loss_sums(loss: Loss) -> Tensor:
    """The loss and its weight; and of the first drafted position the count, hits and TVD."""
    first = (
        values[..., 0].sum() for values in (loss.score.mask, loss.score.correct, loss.score.tvd)
    )
    return torch.stack([value.detach().float() for value in (loss.total, loss.weight, *first)])


class Metrics:
    """Checkpoints hold the whole history, and a resume writes the files again from there.

    So the files never keep a step that was lost, nor repeat one.
    """

    def __init__(self, reporter: Reporter, state: Mapping[str, Any]) -> None:
        self._reporter = reporter
        self._history: list[Entry] = list(state.get("history", ()))
        self._num_resumed = len(self._history)
        #: The `loss_sums` of the steps since the last entry.
        self._pending: list[Tensor] = list(state.get("pending", ()))
        self._path: Path | None = None
        self._tensorboard: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history, "pending": self._pending}

    def write_to(self, out: str, *, tensorboard: bool) -> None:
        self._path = Path(out, METRICS)
        self._path.write_text("".join(json.dumps(entry) + "\n" for entry in self._history))
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            for old in Path(out, TENSORBOARD).glob("events.out.tfevents.*"):
                old.unlink()
            # A TensorBoard that is running has read the old files, and must forget them too.
            self._tensorboard = SummaryWriter(Path(out, TENSORBOARD), purge_step=0)
            self._add_scalars(self._history)

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()

    def of_this_run(self, split: str) -> list[Entry]:
        return [entry for entry in self._history[self._num_resumed :] if entry["split"] == split]

    @property
    def validated_step(self) -> int:
        return next((e["step"] for e in reversed(self._history) if e["split"] == "validation"), 0)

    def add_step(self, sums: Tensor) -> None:
        self._pending.append(sums.cpu())

    def log_steps(self, step: int, learning_rate: float) -> None:
        """Log the means over the steps since the last entry."""
        if not self._pending:
            return
        total, weight, count, hits, tvd = torch.stack(self._pending).sum(0).tolist()
        self._pending.clear()
        means = {
            "loss": total / (weight or 1),
            "accuracy": hits / (count or 1),
            "acceptance": (count - tvd) / (count or 1),
        }
        self._add(
            "train", step, {"positions": round(count), **means, "learning_rate": learning_rate}
        )
        self._reporter.note(
            f"step {step:,}: " + ", ".join(f"{k} {v:.3f}" for k, v in means.items())
        )

    def log_validation(self, step: int, values: Entry) -> None:
        self._add("validation", step, values)
        self._reporter.note(
            f"step {step:,}: validation loss {values['loss']:.3f}, accepted length "
            f"{values['accept_length']:.3f}, by position "
            + " ".join(f"{share:.3f}" for share in values["acceptance_by_position"])
        )

    def _add(self, split: str, step: int, values: Entry) -> None:
        entry = {"step": step, "split": split, "time": time.time(), **values}
        self._history.append(entry)
        if self._path:
            with self._path.open("a") as file:
                file.write(json.dumps(entry) + "\n")
        if self._tensorboard:
            self._add_scalars([entry])

    def _add_scalars(self, entries: list[Entry]) -> None:
        for entry in entries:
            values = dict(entry)
            step, split, when = map(values.pop, ("step", "split", "time"))
            for position, share in enumerate(values.pop("acceptance_by_position", ()), 1):
                values[f"acceptance_by_position/{position}"] = share
            for name, value in values.items():
                self._tensorboard.add_scalar(f"{split}/{name}", value, step, walltime=when)
        self._tensorboard.flush()
