"""What a window has room for: how many shards are shuffled together, and how many stay resident."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.errors import UsageError
from speccache.format.documents import Plan
from speccache.format.fields import columns_of
from speccache.format.shard_order import DEFAULT_SHUFFLE_SHARDS, shard_order
from speccache.reporting import format_bytes

Numbers = NDArray[np.int64]

#: This share of a window holds the shards that come and go. The rest stays across epochs.
_STREAMING_SHARE = 0.25
# What a shard may take beyond the size that its prompts predict under `raw`.
_FRAMING_SHARE, _LONGER_TURNS_SHARE, _SHARD_BYTES, _SAMPLE_BYTES = 0.002, 0.02, 1024, 256
# A short sample's block can outgrow its raw values by a codec's side data.
_CHANNEL_BYTES, _BLOCK_BYTES = 8, 512


@dataclass(frozen=True)
class Window:
    """The most bytes of shards on disk, and how many epochs the trainers will read."""

    bytes: int
    epochs: int = 1

    def __post_init__(self) -> None:
        for name, value, limit in (("window", self.bytes, 2**53), ("epochs", self.epochs, 2**20)):
            if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < limit:
                raise UsageError(f"{name} must be a whole number from 1 to {limit - 1:,}.")


@dataclass(frozen=True)
class Budget:
    window: Window
    #: For each shard, the room that is reserved while it is written, and its expected size.
    bounds: Numbers
    estimates: Numbers
    #: That of the first run, since the trainers' order depends on it.
    earlier_shuffle_shards: int | None = None

    @staticmethod
    def of(
        window: Window, plan: Plan, raw_bytes: Numbers, earlier_shuffle_shards: int | None
    ) -> "Budget":
        samples = np.array([shard.samples for shard in plan.shards], np.int64)
        columns = columns_of(plan.fields).values()
        per_sample = _SAMPLE_BYTES
        estimates = raw_bytes
        if plan.codec.name != "raw":
            per_sample += sum(_CHANNEL_BYTES * c.field.width + _BLOCK_BYTES for c in columns)
            estimates = (raw_bytes * min(1.0, plan.planned_bytes / raw_bytes.sum())).astype(
                np.int64
            )
        share = _FRAMING_SHARE + _LONGER_TURNS_SHARE * plan.generates
        bounds = (raw_bytes * (1 + share)).astype(np.int64) + _SHARD_BYTES + per_sample * samples
        return Budget(window, bounds, estimates, earlier_shuffle_shards)

    @property
    def holds_everything(self) -> bool:
        return int(self.estimates.sum() + (self.bounds - self.estimates).max()) <= self.window.bytes

    @cached_property
    def shuffle_shards(self) -> int:
        """A trainer reads one group while the next is written, so two must fit."""
        if self.earlier_shuffle_shards:
            return self.earlier_shuffle_shards
        size = DEFAULT_SHUFFLE_SHARDS
        streaming = self.window.bytes * _STREAMING_SHARE
        while size > 1 and self._two_groups(self.bounds, size) > self.window.bytes:
            size //= 2
        while size > 1 and self._two_groups(self.estimates, size) > streaming:
            if int(self.bounds.sum()) <= self.window.bytes:
                break
            size //= 2
        return size

    @property
    def least_bytes(self) -> int:
        return self._two_groups(self.bounds, self.earlier_shuffle_shards or 1)

    @cached_property
    def streaming_bytes(self) -> int:
        groups = self._two_groups(self.estimates, self.shuffle_shards)
        writing = int((self.bounds - self.estimates).max())
        return max(int(self.window.bytes * _STREAMING_SHARE), groups + writing)

    def resident(self, sizes: Numbers) -> NDArray[np.bool_]:
        """Mark the first shards of the first epoch, which are spread evenly over every other."""
        order, resident = shard_order(len(sizes), 0), np.zeros(len(sizes), np.bool_)
        resident[order] = np.cumsum(sizes[order]) <= self.window.bytes - self.streaming_bytes
        return resident

    def recomputed_share(self) -> float:
        """Return the most of the data that each epoch after the first captures again."""
        if self.holds_everything:
            return 0.0
        return float(self.estimates[~self.resident(self.estimates)].sum() / self.estimates.sum())

    def describe(self) -> dict[str, Any]:
        return {
            "bytes": self.window.bytes,
            "epochs": self.window.epochs,
            "least_bytes": self.least_bytes,
            "shuffle_shards": self.shuffle_shards,
            "holds_everything": self.holds_everything,
            "recomputed_share": round(self.recomputed_share(), 4),
        }

    def refusal(self) -> str | None:
        if self.window.bytes >= self.least_bytes:
            return None
        if (size := self.earlier_shuffle_shards or 1) > 1:
            needs, smaller = f"two groups of the {size} shards that its trainers shuffle", ""
        else:
            needs, smaller = "its two largest shards", ", or a lower --shard-tokens in a new --out"
        return (
            f"A --window of {format_bytes(self.window.bytes)} is too small to make progress: the "
            f"capture needs room for {needs}. Give at least --window {self.least_bytes} "
            f"({format_bytes(self.least_bytes)}){smaller}."
        )

    def warnings(self, world_size: int, is_shuffled: bool) -> list[str]:
        found: list[str] = []
        if self.holds_everything or self.refusal():
            return found
        if self.shuffle_shards < 32 and not is_shuffled:
            found.append(
                f"The window has room to shuffle only {self.shuffle_shards} shard(s) together. If "
                "the data is sorted, give --seed, a lower --shard-tokens or a larger --window."
            )
        if (writers := self.streaming_bytes // int(self.bounds.max())) < 2 * world_size > 2:
            found.append(
                f"The window has room for {writers:,} shards that come and go, and {world_size} "
                "ranks need two each to stay busy. Lower --shard-tokens, or raise --window."
            )
        return found

    @staticmethod
    def _two_groups(sizes: Numbers, shuffle_shards: int) -> int:
        return int(np.sort(sizes)[-2 * shuffle_shards :].sum())
