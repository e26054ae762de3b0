"""The trainers that follow a capture: where each one is, and how to stop waiting for one."""

import os
import shlex
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from speccache.errors import UsageError
from speccache.following.files import read_followers
from speccache.format import paths
from speccache.format.documents import seal
from speccache.format.following import FollowerState, WindowState
from speccache.reading import folder
from speccache.reporting import name_some
from speccache.storage import Store, open_store

#: A pause is the usual state of a capture that is faster than its trainer, until it lasts so long.
LONG_PAUSE_SECONDS = 60.0


@dataclass(frozen=True)
class Trainer:
    """All ranks of one trainer. Positions are as in FollowerState."""

    name: str
    position: int
    needs: int
    world_size: int
    #: Those that hold the trainer at its position.
    slowest_ranks: tuple[int, ...]
    waiting: bool
    released: bool
    #: When the slowest rank last wrote its state.
    time: float


def as_trainers(states: Iterable[FollowerState]) -> list[Trainer]:
    by_name = defaultdict[str, list[FollowerState]](list)
    for state in states:
        by_name[state.trainer].append(state)
    return [_as_trainer(name, ranks) for name, ranks in sorted(by_name.items())]


def _as_trainer(name: str, states: list[FollowerState]) -> Trainer:
    world_size = max(state.world_size for state in states)
    absent = set(range(world_size)) - {state.rank for state in states}
    active = [state for state in states if not state.released]
    states = active or states
    # A rank that has yet to report will begin where the others did.
    position = min(state.start if absent else state.position for state in states)
    slowest = [state for state in states if state.position == position]
    return Trainer(
        name=name,
        position=position,
        needs=max((state.needs for state in slowest), default=position),
        world_size=world_size,
        slowest_ranks=tuple(sorted(absent | {state.rank for state in slowest})),
        waiting=not absent and all(state.waiting for state in slowest),
        released=not active,
        time=min(state.time for state in slowest or states),
    )


def how_to_unfollow(store: Store, trainer: str) -> str:
    return f"speccache unfollow {shlex.quote(store.name)} --trainer {trainer}"


def describe_pause(store: Store, state: WindowState, trainers: Sequence[Trainer]) -> str:
    behind = [trainer for trainer in trainers if trainer.name in state.waits_for]
    if not behind:
        return (
            "The capture waits for a trainer to follow it: `speccache train --follow`, or a Loader "
            "of Dataset(path, follow=True)."
        )
    trainer = behind[0]
    epoch, shard = divmod(trainer.position, len(state.shards))
    return (
        f"The window is full, and the capture waits for {name_some(state.waits_for)}: rank "
        f"{name_some(trainer.slowest_ranks)} of {trainer.name} has passed {shard:,} of "
        f"{len(state.shards):,} shards in epoch {epoch + 1}, and reported that "
        f"{max(0, time.time() - trainer.time):,.0f} s ago. If it has died, start it again, or let "
        f"go of it with `{how_to_unfollow(store, trainer.name)}`."
    )


def unfollow(path: str | os.PathLike[str], trainer: str) -> None:
    """Let a capture with a window go on without a trainer that has died or is no longer wanted.

    The trainer follows again when it runs again. The capture ends once no trainer is left.
    """
    store = open_store(path)
    folder.require_cache(store)
    states = read_followers(store, folder.read_plan(store).id)
    if trainer not in (names := sorted({state.trainer for state in states.values()})):
        known = f"Give one of {name_some(names, 16)}." if names else "It has no follower."
        raise UsageError(f"No trainer named {trainer!r} follows {store.name}. {known}")
    for name, state in states.items():
        if state.trainer == trainer:
            released = state.model_copy(
                update={"released": True, "waiting": False, "time": time.time()}
            )
            store.overwrite(f"{paths.FOLLOWERS}/{name}", seal(released))
