"""One rank's pass over a running capture: it waits for shards, and reports its position."""

import contextlib
import logging
import math
import os
import platform
import secrets
import threading
import time
from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np

from speccache.errors import IncompleteCacheError, UsageError
from speccache.following.files import read_followers
from speccache.following.reader import FollowedCache, ShardAbsentError, ShardSamples
from speccache.following.trainers import LONG_PAUSE_SECONDS, as_trainers, describe_pause
from speccache.following.watch import FIRST_POLL_SECONDS, slower
from speccache.format import paths
from speccache.format.documents import Plan, seal
from speccache.format.following import ABSENT, AS_PLANNED, FollowerState, WindowState
from speccache.format.shard_order import group_bounds, shard_order
from speccache.loading.order import Numbers
from speccache.reporting import format_bytes
from speccache.storage import Store
from speccache.threads import ThreadPool, starting_threads
from speccache.writing.ranks import Rank

_HEARTBEAT_SECONDS = 10.0
# A state that has not changed for so long may be a dead capture's, and lack its last shards.
_STALE_SECONDS = 5.0
_READS_AT_ONCE = 8
_log = logging.getLogger("speccache")


class FollowerFile:
    """Holds one rank's position in the folder. It outlives a pass, and the process too."""

    _by_key: ClassVar[dict[tuple[object, ...], "FollowerFile"]] = {}

    def __init__(self, store: Store, plan: Plan, trainer: str, rank: Rank) -> None:
        self._store, self._plan_id, self._has_window = store, plan.id, plan.has_window
        self.trainer, self.rank = trainer, rank
        self._path = paths.follower(trainer, rank.number, rank.world_size, secrets.token_hex(4))
        self._lock = threading.Lock()
        self.is_released = False
        #: The pass that was last asked for a batch. One that was left behind must not report.
        self.owner: object = None

    @classmethod
    def of(cls, cache: FollowedCache, trainer: str, rank: Rank) -> "FollowerFile":
        """A process's Loaders share a file, so that a look at one batch holds no window back."""
        key = (
            os.getpid(),
            cache.store.address,
            cache.plan.id,
            cache.plan.has_window,
            trainer,
            rank,
        )
        return cls._by_key.setdefault(key, cls(cache.store, cache.plan, trainer, rank))

    def write(self, start: int, position: int, needs: int, waiting: bool) -> None:
        if not self._has_window:
            return
        # One at a time, so that an older state never replaces a newer one.
        with self._lock:
            state = FollowerState(
                plan=self._plan_id,
                trainer=self.trainer,
                rank=self.rank.number,
                world_size=self.rank.world_size,
                host=platform.node(),
                start=start,
                position=position,
                needs=needs,
                waiting=waiting,
                released=self.is_released,
                time=time.time(),
            )
            self._store.overwrite(self._path, seal(state))

    def remove_earlier(self) -> None:
        """Take over from this trainer's earlier run. A live namesake soon writes its file again."""
        names, rank = self._store.names(paths.FOLLOWERS) if self._has_window else [], self.rank
        for match in map(paths.FOLLOWER_NAME.fullmatch, names):
            if match and match["trainer"] == self.trainer:
                is_of_this_size = int(match["size"]) == rank.world_size
                is_ours = int(match["rank"]) == rank.number if is_of_this_size else rank.leads
                if is_ours and (path := f"{paths.FOLLOWERS}/{match[0]}") != self._path:
                    self._store.delete(path)


class Follower:
    """A thread looks for the next groups of shards, so that the trainer never waits for a poll.

    `on_lengths` is told each group's real lengths, before the group is given out.
    """

    def __init__(
        self,
        cache: FollowedCache,
        file: FollowerFile,
        epoch: int,
        shuffle_shards: int,
        group: int,
        on_lengths: Callable[[Numbers, Numbers], None],
        doubted: int | None,
    ) -> None:
        self._cache, self._file, self._on_lengths = cache, file, on_lengths
        count = len(cache.plan.shards)
        self._order, self._first = shard_order(count, epoch), epoch * count
        self._bounds = group_bounds(count, shuffle_shards)
        self._start = self._group = self._wanted = self._next = group
        self._ready: dict[int, Numbers] = {}
        self._found: dict[int, ShardSamples] = {}
        self._state: WindowState | None = None
        self._state_changed = time.monotonic()
        #: A shard that the state lists, although a read has not found it.
        self._doubted = doubted
        self._is_waiting = self._is_closed = False
        self._token = object()
        self._failure: BaseException | None = None
        self._woken, self._answered = threading.Event(), threading.Event()
        self._reported: tuple[tuple[int, int, bool], float] | None = None
        self._thread = threading.Thread(target=self._run, name="speccache-follower", daemon=True)
        self._require_epoch(epoch, shuffle_shards)

    def __enter__(self) -> Self:
        self._claim()
        self._report()
        self._file.remove_earlier()
        with starting_threads():
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed, self._is_waiting = True, False
        self._woken.set()
        # The garbage collector may end a forgotten pass on this very thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()
        with contextlib.suppress(OSError):
            self._report()

    def samples(self, group: int) -> Numbers | None:
        """Return a group's samples, or None if a shard of it is not there yet."""
        if group != self._wanted:
            self._wanted = group
            self._woken.set()
        return self._ready.pop(group, None)

    def move_to(self, group: int) -> None:
        """Say that no sample before this group is needed any more."""
        self._claim()
        if group != self._group:
            self._group = group
            self._woken.set()

    def wait(self) -> None:
        """Wait for the group that `samples` was last asked for."""

        def is_ready() -> bool:
            self._answered.clear()
            if self._failure is not None:
                raise self._failure
            return self._wanted in self._ready

        def lacking() -> list[int]:
            return [n for n in self._shards(self._wanted) if n not in self._found]

        def awaited() -> str:
            return f"shard {numbers[0]}" if (numbers := lacking()) else "the next shards"

        def is_absent() -> bool:
            return not all(self._cache.store.exists(paths.shard(n)) for n in lacking())

        warn_at = time.monotonic() + LONG_PAUSE_SECONDS

        def on_alive(state: WindowState) -> None:
            nonlocal warn_at
            self._require_room(state)
            if state.waits_for and time.monotonic() > warn_at:
                warn_at, store = math.inf, self._cache.store
                trainers = as_trainers(read_followers(store, state.plan).values())
                _log.warning(
                    "Waiting for %s. %s", awaited(), describe_pause(store, state, trainers)
                )

        self._claim()
        self._is_waiting = True
        self._woken.set()
        try:
            self._cache.watch.wait(is_ready, awaited, self._answered.wait, on_alive, is_absent)
        finally:
            self._is_waiting = False

    def _claim(self) -> None:
        if self._file.owner is not self._token:
            self._file.owner, self._reported = self._token, None
            self._woken.set()

    def _require_epoch(self, epoch: int, shuffle_shards: int) -> None:
        state = self._cache.watch.window_state()
        if state is None or ABSENT not in state.shards:
            return
        if epoch >= state.epochs:
            raise IncompleteCacheError(
                f"The capture into {self._cache.name} has --epochs {state.epochs}, and the trainer "
                f"has begun epoch {epoch + 1}. Stop the capture if it still runs. "
                + self._cache.watch.how_to_restart(f"--epochs {epoch + 1}")
            )
        if shuffle_shards > state.shuffle_shards:
            raise UsageError(
                f"The window of {self._cache.name} has room to shuffle {state.shuffle_shards} "
                f"shards together, and shuffle_shards is {shuffle_shards}. Leave it out, or "
                "lower it."
            )

    def _require_room(self, state: WindowState) -> None:
        if needed := state.too_small_for.get(self._file.trainer):
            raise IncompleteCacheError(
                f"One step of this trainer takes more shards than the window of "
                f"{self._cache.name} holds, which is {format_bytes(state.window_bytes)}. Make the "
                "steps smaller, or stop the capture and give it more room. "
                + self._cache.watch.how_to_restart(f"--window {2 * needed}")
            )

    def _run(self) -> None:
        pause = FIRST_POLL_SECONDS
        try:
            with ThreadPool(_READS_AT_ONCE, "speccache-follower") as pool:
                while not self._is_closed:
                    # A capture that starts may take the staged file for a dead process's.
                    with contextlib.suppress(FileNotFoundError):
                        self._report()
                    known = len(self._found), self._next
                    self._look(pool)
                    has_news = known != (len(self._found), self._next)
                    pause = FIRST_POLL_SECONDS if has_news and self._is_waiting else slower(pause)
                    if self._woken.wait(max(pause, self._least_pause)):
                        self._woken.clear()
                        pause = FIRST_POLL_SECONDS
        except BaseException as error:
            self._failure = error
            self._answered.set()

    @property
    def _least_pause(self) -> float:
        """Many ranks poll more slowly, so that their polls together stay few."""
        return min(1.0, self._file.rank.world_size / 64)

    def _look(self, pool: ThreadPool) -> None:
        """Find the shards of the wanted group and of the one after it."""
        is_first = True
        while self._next <= self._wanted + 1 and self._next < len(self._bounds) - 1:
            if is_first:
                self._read_state()
                is_first = False
            shards = self._shards(self._next)
            self._find([n for n in shards if n not in self._found], pool)
            if any(number not in self._found for number in shards):
                return
            parts = [self._found.pop(number) for number in shards]
            indices = np.concatenate([part.indices for part in parts])
            self._on_lengths(indices, np.concatenate([part.lengths for part in parts]))
            self._ready[self._next] = indices
            self._next += 1
            self._answered.set()

    def _read_state(self) -> None:
        if (state := self._cache.watch.window_state()) != self._state:
            self._state, self._state_changed = state, time.monotonic()

    def _find(self, lacking: list[int], pool: ThreadPool) -> None:
        """The window's state tells of all shards in one read. Without it each is opened."""
        state, unknown = self._state, lacking
        if state is not None:
            is_stale = time.monotonic() - self._state_changed > _STALE_SECONDS
            unknown = []
            for number in lacking:
                mark = state.shards[number]
                if mark == AS_PLANNED and number != self._doubted:
                    self._found[number] = self._cache.planned_samples(number)
                elif mark != ABSENT or is_stale:
                    unknown.append(number)
        if unknown and self._cache.store.exists(paths.shard(unknown[0])):
            for number, samples in zip(unknown, pool.map(self._describe, unknown), strict=True):
                if samples is not None:
                    self._found[number] = samples

    def _describe(self, number: int) -> ShardSamples | None:
        try:
            return self._cache.present_samples(number)
        except ShardAbsentError:
            return None

    def _shards(self, group: int) -> list[int]:
        return list(self._order[self._bounds[group] : self._bounds[group + 1]].tolist())

    def _report(self) -> None:
        last = len(self._bounds) - 1
        position = self._first + self._bounds[self._group]
        needed = max(self._group, self._wanted if self._is_waiting else 0) + 1
        facts = (position, self._first + self._bounds[min(needed, last)], self._is_waiting)
        now, reported = time.monotonic(), self._reported
        is_due = reported is None or reported[0] != facts or now - reported[1] > _HEARTBEAT_SECONDS
        if is_due and self._file.owner is self._token:
            self._file.write(self._first + self._bounds[self._start], *facts)
            self._reported = facts, now
