"""What every adapter does first: open the cache, check its target, and split it."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from speccache import Dataset, Draft, Loader, PreflightError, UsageError, check_fit, collate_for
from speccache.plugin import Layout
from speccache_forward import weight_hashes
from speccache_peers.layouts.layers import Layer

Cache = Dataset | str | os.PathLike[str]
#: A share of the conversations to hold out, or another cache. None means the adapter's default.
Validation = float | Cache | None

DEFAULT_SHARE = 0.02


class Splits(NamedTuple):
    train: Dataset
    validation: Dataset | None

    def for_layout(
        self, layout: str, layers: Sequence[Layer] | None, width: int | None, **options: Any
    ) -> tuple["Splits", Layout]:
        """Check that both sides fit the draft, and select what the layout reads of them."""
        sides, collates = [], []
        for side in self:
            if side is not None:
                chosen = tuple(layers) if layers else None
                check_fit(side.select(()), Draft(layers=chosen, hidden_size=width))
                held = [name for name in side.select().fields if chosen or name != "aux_hidden"]
                collates.append(collate_for(side.select(held, chosen), layout, **options))
                sides.append(side.select(collates[-1].fields, chosen))
        return Splits(sides[0], sides[1] if sides[1:] else None), collates[0]

    def loaders(self, load: Callable[..., Loader], seed: int) -> tuple[Loader, Loader | None]:
        train = load(self.train, seed=seed)
        return train, None if self.validation is None else load(self.validation, shuffle=False)


@dataclass(frozen=True)
class DataOptions:
    """The keyword arguments that the adapters share."""

    cache: Cache | None
    validation: Validation
    check_target: bool

    def open(self, path: str | None, target: str | None, default: float | str) -> Splits:
        """`path`, `target` and the `default` validation come from the trainer's own settings."""
        if self.cache is None and not path:
            raise UsageError("The trainer's settings name no cache. Give one there, or as `cache`.")
        train = self._open(str(path) if self.cache is None else self.cache, target)
        validation = default if self.validation is None else self.validation
        if isinstance(validation, Dataset | str | os.PathLike):
            held_out = self._open(validation, target)
            same_cache = held_out.manifest.digest == train.manifest.digest
            if same_cache and not set(held_out.indices).isdisjoint(train.indices):
                raise UsageError(
                    "The validation samples are also among the training samples. Give a share as "
                    "`validation`, or the two sides of Dataset.split as `cache` and `validation`."
                )
            return Splits(train, held_out)
        if validation == 0:
            return Splits(train, None)
        # Not the trainer's seed, so that all runs validate on the same conversations.
        return Splits(*train.split(validation, seed=0))

    def _open(self, cache: Cache, target: str | None) -> Dataset:
        dataset = cache if isinstance(cache, Dataset) else Dataset(cache)
        if type(dataset) is not Dataset:
            raise UsageError(
                f"An adapter reads the cache itself, and would bypass {type(dataset).__name__}. "
                "Give a plain Dataset or a view."
            )
        if dataset.shuffle_shards is not None:
            raise UsageError(
                "An adapter cannot follow a capture, since these trainers count and split their "
                "samples first. Give it a complete cache without follow, or iterate "
                "speccache.Loader(dataset, layout=...) in the trainer's loop."
            )
        if self.check_target and target:
            require_target(dataset, str(target))
        return dataset


def require_target(dataset: Dataset, target: str) -> None:
    """Refuse a cache of another model: by its weights, or by its name if either side lacks them."""
    plans = dataset.manifest.plans
    stated = [plan.identity.get("weights") for plan in plans]
    cached = [set(map(str, files.values())) for files in stated if isinstance(files, dict)]
    names = sorted({plan.origin["model"] for plan in plans if "model" in plan.origin})
    try:
        weights = set(weight_hashes(target).values()) if cached else None
    except (UsageError, OSError):
        weights = None
    if weights is not None:
        if all(hashes == weights for hashes in cached):
            return
        cause = "their weights files differ"
    elif not names:
        warnings.warn(
            f"The cache does not name its target, so it could not be compared with {target}.",
            stacklevel=2,
        )
        return
    elif {os.path.normpath(name) for name in names} == {os.path.normpath(target)}:
        return
    else:
        cause = "their names differ, and their weights could not be compared"
    raise PreflightError(
        f"The cache is of {' and '.join(names) or 'another model'}, and the draft's target is "
        f"{target}: {cause}. Give the trainer the model that was captured, or capture this one. If "
        "they are the same model saved in two ways, give check_target=False."
    )


def last_as_final(layer_ids: Sequence[int], depth: int) -> list[Layer]:
    """Translate the ids of a trainer that takes the last layer from after the final norm."""
    return ["final" if layer == depth - 1 else layer for layer in layer_ids]
