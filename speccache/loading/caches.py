"""Presents several caches as one sequence of samples."""

import bisect
import importlib
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speccache.codecs.device import CodeRows
from speccache.dataset import Dataset, as_dataset
from speccache.errors import UsageError
from speccache.format import paths
from speccache.format.hashing import checksum, field_meaning
from speccache.format.identity import differences
from speccache.reading.identity import joint_identity, joint_origin
from speccache.reading.work_stealing import Share
from speccache.reporting import name_some


class Caches:
    def __init__(self, given: Dataset | Sequence[Dataset]) -> None:
        several: Any = given if isinstance(given, list | tuple) else [given]
        self.datasets: list[Dataset] = [*map(as_dataset, several)]
        if not self.datasets:
            raise UsageError("The Loader needs at least one Dataset.")
        for dataset in self.datasets:
            _require_plain(dataset)
        if len(self.datasets) > 1:
            _require_all_alike(self.datasets)
        codecs = {shard.codec.name for one in self.datasets for shard in one.manifest.shards}
        if codecs - {"raw"}:
            # Import it now: a child forked while a reading thread imports it would wait forever.
            importlib.import_module("speccache.codecs.hidden")
        self._starts = list(itertools.accumulate(map(len, self.datasets), initial=0))
        if not self._starts[-1]:
            raise UsageError("The view has no sample. Give the Loader one that has some.")
        self.lengths = np.concatenate([dataset.lengths for dataset in self.datasets])
        self.digests = [dataset._reader.digest for dataset in self.datasets]
        #: For each dataset, a checksum of its indices, or None if it is a whole cache.
        self.views = [
            None if one._indices is None else checksum(one._indices.astype("<i8").tobytes())
            for one in self.datasets
        ]
        self.empty_sample = self.datasets[0]._empty_sample()
        self.coded_keys = set.intersection(*(dataset._coded_keys() for dataset in self.datasets))

    def groups(self, weights: dict[str, float] | list[float]) -> tuple[list[str], dict[str, float]]:
        """Name each sample's group, which is its source or its dataset, and each weight's."""
        if isinstance(weights, dict):
            return [name for one in self.datasets if weights for name in one.sources], weights
        groups, named = list[str](), {}
        for number, (dataset, weight) in enumerate(zip(self.datasets, weights, strict=True)):
            if len(dataset):
                groups += [str(number)] * len(dataset)
                named[str(number)] = weight
        return groups, named

    def shard_numbers(self) -> tuple[NDArray[np.int64], int]:
        """Return each sample's shard, counted through all caches, and the number of shards."""
        parts, count = [], 0
        for dataset in self.datasets:
            parts.append(count + dataset._numbers_in_view(dataset._reader.shard_numbers()))
            count += len(dataset.manifest.shards)
        return np.concatenate(parts), count

    def plan_ids(self) -> list[str]:
        """Identify each cache by what it had before its first shard, and keeps once complete."""
        return [",".join(plan.id for plan in one.manifest.plans) for one in self.datasets]

    def read_into(
        self, sample: int, targets: Mapping[str, NDArray[Any] | CodeRows], share: Share
    ) -> None:
        number = bisect.bisect_right(self._starts, sample) - 1
        self.datasets[number]._read_into(sample - self._starts[number], targets, share)


def _require_plain(dataset: object) -> None:
    kind = type(dataset)
    if not isinstance(dataset, Dataset):
        raise UsageError(
            f"The Loader takes a speccache.Dataset or a list of them, not a {kind.__name__}. "
            "Open a path with speccache.Dataset(path); for a part of it, use its `subset`."
        )
    if name := dataset._overridden():
        raise UsageError(
            f"{kind.__name__} overrides {name}, which the Loader would bypass. Change the "
            "batches instead, or use torch's DataLoader with collate_fn=speccache.collate."
        )


class _Described(NamedTuple):
    dataset: Dataset
    teacher: dict[str, Any]
    keys: dict[str, Any]
    model_name: str | None


def _require_all_alike(datasets: Sequence[Dataset]) -> None:
    """Compare in linear time. Of the caches that record the same facts, one stands for all."""
    firsts: dict[tuple[frozenset[str], bool], _Described] = {}
    seen: list[_Described] = []
    for dataset in datasets:
        name = joint_origin(dataset.manifest).get("model")
        this = _Described(dataset, _teacher(dataset), _keys(dataset), name)
        kind = (frozenset(this.teacher), bool(name))
        # Caches of equal weights may differ in their heads, so a new kind is compared with all.
        for earlier in firsts.values() if kind in firsts else seen:
            _require_alike(earlier, this)
        firsts.setdefault(kind, this)
        seen.append(this)


def _require_alike(first: _Described, second: _Described) -> None:
    teachers = [first.teacher, second.teacher]
    known = teachers[0].keys() & teachers[1].keys()
    if "weights" in known:
        # The checkpoint's hashes say more than the bytes of a file derived from it.
        known.discard("head")
    for (one, other), remedy in (
        (
            [{name: teacher[name] for name in known} for teacher in teachers],
            "They are not of one target. Mix only caches of the same target.",
        ),
        (
            [first.keys, second.keys],
            "Open them with the `fields` and `layers` that they share.",
        ),
    ):
        if changes := [f"{name} is {a} and {b}" for name, a, b in differences(one, other)]:
            raise UsageError(
                f"{first.dataset!r} and {second.dataset!r} cannot be read as one: "
                f"{name_some(changes, 4)}. {remedy}"
            )
    # Another tool's cache has only a name to go by, and one model can have several.
    names = [first.model_name, second.model_name]
    if "weights" not in known and all(names) and names[0] != names[1]:
        warnings.warn(
            f"{first.dataset!r} is of {names[0]!r}, and {second.dataset!r} of {names[1]!r}. Read "
            "them as one only if those are the same model.",
            stacklevel=5,
        )


def _teacher(dataset: Dataset) -> dict[str, Any]:
    """What the cache knows of the model that made it."""
    manifest = dataset.manifest
    identity, head = joint_identity(manifest), manifest.file(paths.WEIGHTS)
    facts = {
        "target": manifest.target and manifest.target.model_dump(mode="json"),
        "head": head and head.checksum,
        **{name: identity.get(name) for name in ("weights", "config", "tokenizer")},
    }
    return {name: fact for name, fact in facts.items() if fact is not None}


def _keys(dataset: Dataset) -> dict[str, Any]:
    sample = dataset._empty_sample()
    return {"fields": sorted(sample)} | {
        name: field_meaning(output.field) | {"dtype": str(sample[name].dtype)}
        for name, output in dataset._outputs.items()
    }
