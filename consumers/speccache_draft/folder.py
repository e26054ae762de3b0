"""A draft's folder: the draft itself, a record of how it was made, and a checkpoint."""

import contextlib
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from speccache import Dataset, UsageError
from speccache.plugin import HeadInfo, TargetInfo, read_text
from speccache_draft.model import DraftModel
from speccache_draft.settings import TrainSettings, flag

CHECKPOINT, RECORD, _STAGING = "checkpoint.pt", "training.json", ".partial"
#: What a resumed run may change. The cache is identified by its digest, not its path.
_FREE = {"cache", "out", "max_steps", "max_minutes", "save_every"}
_FREE |= {"device", "dtype", "offload", "chunk_tokens", "batch_size", "accumulate"}


class CachePlan(BaseModel):
    """Where a part of the cache came from, and what identifies it."""

    origin: dict[str, str] = {}
    identity: dict[str, Any] = {}


class TrainingRecord(BaseModel):
    step: int
    settings: TrainSettings
    digest: str
    #: A merged cache has several, which may differ in their data, template and even weights.
    plans: tuple[CachePlan, ...]
    #: As in the cache's manifest. Earlier releases did not record these two.
    target: TargetInfo | None = None
    head: HeadInfo | None = None

    @property
    def target_plan(self) -> CachePlan:
        """The first plan that names its target, which one from another tool's cache may not."""
        return next((plan for plan in self.plans if "model" in plan.origin), CachePlan())

    def open_cache(self) -> Dataset:
        """Open the tokens of the cache that the draft was trained on."""
        cache = Dataset(self.settings.cache, fields=())
        if cache.manifest.digest != self.digest:
            raise UsageError(f"{self.settings.cache} holds another cache now.")
        return cache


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


def read_checkpoint(settings: TrainSettings, dataset: Dataset) -> dict[str, Any] | None:
    """Return the state to resume from, or None for a new run. Refuse any other folder."""
    out = Path(settings.out)
    if not (out / CHECKPOINT).exists():
        if out.is_file():
            raise UsageError(f"{out} is a file. Give a folder as --out.")
        if out.exists() and {file.name for file in out.iterdir()} - {_STAGING}:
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
    if record.digest != dataset.manifest.digest:
        changes.append(f"the cache's digest was {record.digest} and is {dataset.manifest.digest}")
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


def prepare(out: str) -> None:
    """Fail before any training if the folder cannot be written."""
    Path(out, _STAGING).mkdir(parents=True, exist_ok=True)


def save(
    settings: TrainSettings, dataset: Dataset, draft: DraftModel, state: dict[str, Any]
) -> None:
    """Replace each file atomically. The checkpoint is first, since the others follow from it."""
    cache = Path(settings.cache).expanduser()
    record = TrainingRecord(
        step=state["step"],
        settings=settings.model_copy(
            update={"cache": str(cache.resolve())} if cache.exists() else {}
        ),
        digest=dataset.manifest.digest,
        plans=tuple(
            CachePlan(origin=p.origin, identity=p.identity) for p in dataset.manifest.plans
        ),
        target=dataset.manifest.target,
        head=dataset.manifest.head,
    ).model_dump(mode="json")
    staging = Path(settings.out, _STAGING)
    shutil.rmtree(staging, ignore_errors=True)
    prepare(settings.out)
    with (staging / CHECKPOINT).open("wb") as file:
        torch.save(state | {"record": record}, file)
    (staging / RECORD).write_text(json.dumps(record, indent=2) + "\n")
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
