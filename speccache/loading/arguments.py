"""Checks of what a caller gives to the Loader and to its layouts."""

import math
import numbers
import sys
from collections.abc import Mapping, Sequence

from speccache.dataset import Dataset
from speccache.errors import UsageError
from speccache.writing.ranks import Rank

_INT64_MAX = 2**63 - 1
#: The largest values of the arguments that int64 does not bound.
_LARGEST = {
    **dict.fromkeys(("seed", "epoch", "limit"), math.inf),
    **dict.fromkeys(("cp_size", "world_size"), 2**24),
    "threads": 4096,
}


def require_whole(least: int, **settings: object) -> None:
    for name, value in settings.items():
        if value is None and name not in ("seed", "epoch", "samples_done"):
            continue
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise UsageError(f"{name} must be a whole number from {least} up; got {value!r}.")
        if int(value) > (largest := _LARGEST.get(name, _INT64_MAX)):
            raise UsageError(f"{name} must be at most {largest:,}.")


def checked_weights(
    weights: Mapping[str, float] | Sequence[float] | None, num_datasets: int
) -> dict[str, float] | list[float]:
    if weights is None:
        return {}
    values = weights.values() if isinstance(weights, Mapping) else weights
    is_listed = isinstance(weights, list | tuple) and len(weights) == num_datasets
    if not (isinstance(weights, Mapping) or is_listed) or not all(
        isinstance(weight, numbers.Real) and not weight < 0 and weight <= sys.float_info.max
        for weight in values
    ):
        raise UsageError(
            f'`weights` takes a number from 0 up for each source, as in {{"code": 2.5}}, or a '
            f"list of {num_datasets}, one for each Dataset; got {weights!r}."
        )
    if isinstance(weights, Mapping):
        return {name: float(weight) for name, weight in weights.items()}
    return list(map(float, weights))


def checked_skip_rate(rate: float | None, skip_damaged: bool) -> float | None:
    if rate is None:
        return None
    if not skip_damaged:
        raise UsageError("max_skip_rate has no effect without skip_damaged=True.")
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= rate <= 1:
        raise UsageError(f"max_skip_rate must be a share from 0 to 1; got {rate!r}.")
    return float(rate)


def given_rank(rank: int | None, world_size: int | None) -> Rank | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None or rank >= world_size:
        raise UsageError(
            f"Give both rank and world_size, with rank from 0 to world_size - 1, or neither; "
            f"got {rank} and {world_size}."
        )
    return Rank(int(rank), int(world_size))


def require_followable(datasets: Sequence[Dataset], **options: object) -> None:
    """A running capture serves each of its samples once an epoch, in its own order of shards."""
    if all(dataset.shuffle_shards is None for dataset in datasets):
        return
    if len(datasets) > 1 or datasets[0]._indices is not None:
        raise UsageError(
            "A Loader follows one whole capture. Give it that Dataset alone, and not a view. To "
            "mix data, capture it together, with --data repeated."
        )
    for name, value in options.items():
        if value is not None:
            raise UsageError(
                f"A followed capture gives every sample once an epoch, as it is written. Leave out "
                f"{name}, or open a complete cache without follow."
            )
