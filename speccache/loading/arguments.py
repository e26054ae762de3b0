"""Checks of what a caller gives to the Loader and to its layouts."""

import math
import numbers
from collections.abc import Mapping

from speccache.errors import UsageError
from speccache.writing.ranks import Rank


def require_whole(least: int, **settings: object) -> None:
    for name, value in settings.items():
        if value is None and name not in ("seed", "epoch", "samples_done"):
            continue
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise UsageError(f"{name} must be a whole number from {least} up; got {value!r}.")


def checked_weights(weights: Mapping[str, float] | None) -> dict[str, float]:
    if weights is None:
        return {}
    if not isinstance(weights, Mapping) or not all(
        isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf
        for weight in weights.values()
    ):
        raise UsageError(
            f'`weights` takes a number from 0 up for each source, as in {{"code": 2.5}}; '
            f"got {weights!r}."
        )
    return {name: float(weight) for name, weight in weights.items()}


def given_rank(rank: int | None, world_size: int | None) -> Rank | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None or rank >= world_size:
        raise UsageError(
            f"Give both rank and world_size, with rank from 0 to world_size - 1, or neither; "
            f"got {rank} and {world_size}."
        )
    return Rank(int(rank), int(world_size))
