"""The files through which a running capture and the trainers that follow it find each other."""

import base64
from collections.abc import Hashable, Iterable, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field

from speccache.format.description import Reject, Text, Tokens
from speccache.format.documents import WINDOW_FEATURE, Document
from speccache.format.model import Count, FileEntry, Hash128, JsonObject, Model, Positive

PLANNED_SCHEMA = pa.schema(
    [
        pa.field("id", pa.utf8(), nullable=False),
        pa.field("source", pa.utf8(), nullable=False),
        pa.field("length", pa.uint32(), nullable=False),
        pa.field("supervised", pa.uint32(), nullable=False),
    ]
)
#: How the window's state marks a shard: absent, present with the planned samples, or with others.
ABSENT, AS_PLANNED, NOT_AS_PLANNED = "012"
TRAINER_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"

TrainerName = Annotated[str, Field(pattern=f"^{TRAINER_NAME}$")]


class PlannedFiles(Document):
    """Vouches for the files that a follower reads before there is a manifest."""

    files: tuple[FileEntry, ...] = Field(description="By the paths that they have in the end.")
    raw_bytes: tuple[Count, ...] = Field(description="Each shard's expected size under `raw`.")


class CapturedSample(Model):
    """What outlives a sample's values."""

    id: Text
    source: Text
    length: Tokens
    hash: Hash128
    attributes: JsonObject
    input_ids: str = Field(description="Base64 of little-endian uint32.")
    loss_mask: str = Field(description="Base64 of bits, the highest of each byte first.")
    probe: str = Field(description="Base64 of a sketch of its float values, as float32.")

    def tokens(self) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        ids = from_base64(self.input_ids, "<u4").astype(np.int64)
        return ids, np.unpackbits(from_base64(self.loss_mask, "u1"), count=len(ids)).view(np.bool_)


class ShardSummary(Document):
    """window/NNNNNN.json: a shard as it was first captured. A recapture is held against it."""

    required_features: tuple[str, ...] = (WINDOW_FEATURE,)
    plan: Hash128
    number: Count
    samples: tuple[CapturedSample, ...]
    rejects: tuple[Reject, ...]


class RecaptureDifference(Document):
    """How a shard's latest recapture differs from its summary."""

    tail_checksum: Hash128 = Field(description="Of the recaptured shard.")
    samples: Count = Field(description="How many have another hash.")
    relative_difference: float = Field(ge=0, description="The largest, by their probes.")


class WindowState(Document):
    """runs/window/state.json: what the capture's rank 0 tells its other ranks and the trainers."""

    plan: Hash128
    window_bytes: Positive
    epochs: Positive
    shuffle_shards: Positive = Field(description="The most that a trainer may shuffle together.")
    state: Literal["capturing", "paused", "ended", "complete"]
    session: str = Field(description="Differs between the runs of the capture.")
    beat: Count = Field(description="Rises with every version of the file in a session.")
    time: float = Field(description="Seconds since 1970, by the capture's clock. For people.")
    shards: str = Field(pattern="^[012]*$", description="A digit for each shard of the plan.")
    bytes_on_disk: Count
    captured_up_to: Count = Field(description="The position of the next shard that is lacking.")
    waits_for: tuple[TrainerName, ...] = Field(description="While paused: the trainers behind.")
    expects_trainer: bool = Field(description="It was started again, and no trainer has come yet.")
    too_small_for: dict[TrainerName, Count] = Field(description="The window that each one needs.")
    stopping: tuple[str, ...] = Field(description="An earlier run's processes, which must stop.")
    tasks: dict[str, tuple[tuple[Count, Count], ...]] = Field(
        description="For each capturing process, the shards to write, each after a serial number."
    )


class FollowerState(Document):
    """runs/window/followers/*.json: one rank of a trainer.

    A position counts shards, through the orders of all epochs.
    """

    plan: Hash128
    trainer: TrainerName
    rank: Count
    world_size: Positive
    host: str
    start: Count = Field(description="The position at which this pass began.")
    position: Count = Field(description="It needs no shard before this position.")
    needs: Count = Field(description="Its next step needs every shard up to this position.")
    waiting: bool
    released: bool = Field(description="Whether the trainer needs no more shards.")
    time: float = Field(description="Seconds since 1970, by the trainer's clock. For people.")


def to_base64(values: NDArray[np.generic]) -> str:
    return base64.b64encode(values.tobytes()).decode()


def from_base64(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype)


def match_planned(planned: Iterable[Hashable], kept: Sequence[Hashable]) -> list[int] | None:
    """Return the position among a shard's planned samples of each that was not rejected."""
    positions: list[int] = []
    for position, key in enumerate(planned):
        if len(positions) < len(kept) and key == kept[len(positions)]:
            positions.append(position)
    return positions if len(positions) == len(kept) else None
