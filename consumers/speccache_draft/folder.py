"""A draft's folder: the draft itself, a record of how it was made, and a checkpoint."""

import contextlib
import json
import os
import pickle
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from speccache import Dataset, UsageError
from speccache.plugin import HeadInfo, TargetInfo, read_text
from speccache_draft.data import TrainingData, identify
from speccache_draft.model import DraftModel
from speccache_draft.settings import TrainSettings, flag

CHECKPOINT, RECORD, _STAGING = "checkpoint.pt", "training.json", ".partial"
BEST, METRICS, TENSORBOARD = "best", "metrics.jsonl", "tensorboard"
#: What a resumed run may change. A cache is identified by its digest, not its path.
_FREE = {"cache", "out", "max_steps", "max_minutes", "save_every", "validate_every", "tensorboard"}
_FREE |= {"device", "dtype", "offload", "chunk_tokens", "batch_size", "accumulate"}
_FREE |= {"follow", "follow_timeout", "epochs"}


class CachePlan(BaseModel):
    """Where a part of the cache came from, and what identifies it."""

    origin: dict[str, str] = {}
    identity: dict[str, Any] = {}


class ValidationResult(BaseModel):
    loss: float
    accept_length: float
    acceptance_by_position: list[float]

    def beats(self, other: "ValidationResult") -> bool:
        return (self.accept_length, -self.loss) > (other.accept_length, -other.loss)


class TrainingRecord(BaseModel):
    step: int
    settings: TrainSettings
    #: Those of several caches are joined with commas. With --shuffle-shards, the plans' ids.
    digest: str
    #: Merged or mixed caches have several, which may differ in data, template and weights.
    plans: tuple[CachePlan, ...]
    #: As in the cache's manifest. Earlier releases did not record these two.
    target: TargetInfo | None = None
    head: HeadInfo | None = None
    #: Only in the folder of the best draft.
    validation: ValidationResult | None = None

    @property
    def target_plan(self) -> CachePlan:
        """The first plan that names its target, which one from another tool's cache may not."""
        return next((plan for plan in self.plans if "model" in plan.origin), CachePlan())

    def open_data(self, known: Dataset | None = None) -> TrainingData:
        """Open the caches that the draft was trained on. `known` may be one of them, moved."""
        caches, by_shards = [], self.settings.shuffle_shards
        for path, digest in zip(self.settings.cache, self.digest.split(","), strict=False):
            if known and identify(known, by_shards) == digest:
                cache = known
            else:
                cache = Dataset(path, fields=(), follow=self.settings.follow, follow_timeout=0)
                cache = cache.first_shards()
            if identify(cache, by_shards) != digest:
                raise UsageError(f"{path} holds another cache now.")
            caches.append(cache)
        return TrainingData(self.settings, caches)


def read_record(folder: str) -> TrainingRecord | None:
    if not (path := Path(folder, RECORD)).exists():
        return None
    try:
        return TrainingRecord.model_validate_json(read_text(path, what="draft's record"))
    except ValidationError as error:
        raise UsageError(
            f"{path} is damaged: {error.errors()[0]['msg']}. Run its `speccache train` again, "
            "which writes it anew from the checkpoint."
        ) from None


def read_checkpoint(settings: TrainSettings, data: TrainingData) -> dict[str, Any] | None:
    """Return the state to resume from, or None for a new run. Refuse any other folder."""
    out = Path(settings.out)
    if not (out / CHECKPOINT).exists():
        if out.is_file():
            raise UsageError(f"{out} is a file. Give a folder as --out.")
        # A run that ended before its first checkpoint leaves these.
        ours = {_STAGING, METRICS, TENSORBOARD} if (out / _STAGING).exists() else set()
        if out.exists() and {file.name for file in out.iterdir()} - ours:
            raise UsageError(f"{out} is not empty, and has no {CHECKPOINT}. Give a new --out.")
        return None
    try:
        state, record = _load(out / CHECKPOINT)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        raise unreadable(settings, error) from None
    saved, given = record.settings.model_dump(exclude=_FREE), settings.model_dump(exclude=_FREE)
    # With another algorithm, most other settings differ too.
    names = ["algorithm"] if saved["algorithm"] != given["algorithm"] else list(given)
    changes = [
        f"{flag(name)} was {_shown(saved[name])} and is {_shown(given[name])}"
        for name in names
        if saved[name] != given[name]
    ]
    if record.digest != data.digest:
        changes.append(f"the cache's digest was {record.digest} and is {data.digest}")
    if changes:
        raise UsageError(
            f"{out} holds another run: {'; '.join(changes)}. Give its settings to resume it, or "
            "a new --out."
        )
    return state


def _load(path: Path) -> tuple[dict[str, Any], TrainingRecord]:
    # torch writes a checksum of each tensor, and reads without checking it.
    with zipfile.ZipFile(path) as archive:
        if member := archive.testzip():
            raise ValueError(f"{member} fails its checksum")
    state = torch.load(path, "cpu", weights_only=True)
    if lacking := {"record", "step", "optimizer", "loader"} - state.keys():
        raise ValueError(f"it lacks {', '.join(sorted(lacking))}")
    return state, TrainingRecord.model_validate(state["record"])


def unreadable(settings: TrainSettings, error: Exception) -> UsageError:
    # torch's own text for a refused pickle advises loading it unchecked.
    is_plain = not isinstance(error, pickle.UnpicklingError | ValidationError)
    cause = str(error).partition("\n")[0] if is_plain else "it is no checkpoint of this trainer"
    return UsageError(
        f"{Path(settings.out, CHECKPOINT)} cannot be read ({cause}). If it is damaged, put a whole "
        "copy back, or give a new --out."
    )


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "not given" if value is None else str(value)


def prepare(out: str | Path) -> None:
    """Fail before any training if the folder cannot be written."""
    Path(out, _STAGING).mkdir(parents=True, exist_ok=True)


def make_record(settings: TrainSettings, data: TrainingData, step: int) -> TrainingRecord:
    local = [Path(cache).expanduser() for cache in settings.cache]
    caches = tuple(
        str(path.resolve()) if path.exists() else given
        for path, given in zip(local, settings.cache, strict=True)
    )
    plans = (plan for cache in data.caches for plan in cache.manifest.plans)
    return TrainingRecord(
        step=step,
        settings=settings.model_copy(update={"cache": caches}),
        digest=data.digest,
        plans=tuple(CachePlan(origin=plan.origin, identity=plan.identity) for plan in plans),
        target=data.first.manifest.target,
        head=data.first.manifest.head,
    )


def save(
    out: str | Path, record: TrainingRecord, draft: DraftModel, state: Mapping[str, Any] | None
) -> None:
    """Replace each file atomically. The checkpoint is first, since the others follow from it."""
    staging, values = Path(out, _STAGING), record.model_dump(mode="json")
    shutil.rmtree(staging, ignore_errors=True)
    prepare(out)
    if state is not None:
        with (staging / CHECKPOINT).open("wb") as file:
            torch.save({**state, "step": record.step, "record": values}, file)
    (staging / RECORD).write_text(json.dumps(values, indent=2) + "\n")
    draft.save(staging)
    publish(staging, last=RECORD)


def publish(staging: Path, last: str) -> None:
    """Move a folder's files into its parent: a checkpoint first, and `last` after all others."""
    # A tokenizer with several chat templates saves them in a folder.
    files = [path for path in staging.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: (path.name != CHECKPOINT, path.name == last)):
        with contextlib.suppress(OSError):  # Some mounts have no modes.
            shutil.copymode(staging / last, path)  # safetensors ignores the umask.
        with path.open("rb") as written:
            os.fsync(written.fileno())
        final = staging.parent / path.relative_to(staging)
        final.parent.mkdir(exist_ok=True)
        path.replace(final)
    shutil.rmtree(staging)
