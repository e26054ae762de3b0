"""Batches for a trainer, on any number of ranks."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from speccache.dataset import Dataset
from speccache.errors import ResourceError, UsageError
from speccache.loading.arguments import (
    checked_skip_rate,
    checked_weights,
    given_rank,
    require_followable,
    require_whole,
)
from speccache.loading.assembly import Assembler
from speccache.loading.caches import Caches
from speccache.loading.layout import Layout, make_layout
from speccache.loading.lengths import SampleLengths
from speccache.loading.memory import Destination, choose_device
from speccache.loading.order import Mixture, permutation
from speccache.loading.schedule import Batching, Schedule
from speccache.loading.shard_epochs import Batches, ShardEpochs
from speccache.loading.shard_schedule import Position
from speccache.loading.skipping import Skipper, skip_limit
from speccache.reading.codec_errors import warn_of_coarse_logits
from speccache.threads import available_cores
from speccache.writing.ranks import Rank

_STATE_VERSION = 1
_DEFAULT_BATCH_SIZE = 4
_MAX_DEFAULT_THREADS = 4


class Loader:
    """Batches equal to those of `collate` or `pack`, read ahead in threads and checksummed.

    Each pass is an epoch, and every rank gets the same number of steps in it.

    Args:
        dataset: A Dataset or a view of one, or several of one target to read as one.
        batch_size: Samples in a padded batch. 4 unless `max_tokens` is given.
        shuffle: Give each epoch an order of its own.
        seed: Decides every draw. All ranks need the same.
        max_length: Read only each sample's first tokens.
        layout: The name of a trainer whose batches to yield instead, such as `"deepspec"`.
        layout_options: That layout's own settings.
        shuffle_shards: Read the shards in turn, and shuffle only so many together. That is the
            order of a followed Dataset, whose own `shuffle_shards` is the default.
        max_tokens: Pack samples into one row of at most this many tokens.
        cp_size: Pad packed samples for `cp_slice`, as `pack` does.
        group_by_length: Choose a batch's samples so that it has less padding, or is fuller.
        weights: How often an epoch holds each sample of a source, such as `{"code": 2.5}`.
            Or a list, with a weight for each Dataset.
        limit: Use only this many samples, drawn once from all.
        drop_last: Leave out an epoch's last step unless it is full.
        skip_damaged: Log a sample that fails its checks and leave it out, instead of raising.
        max_skip_rate: Raise once a rank has skipped more than this share of its samples in an
            epoch. By default a tenth, or 8 samples if that is more.
        rank, world_size: The data-parallel ones. By default those of the job.
        device: Where the batches arrive. The copy to a GPU runs beside the training step.
        pin_memory: Read into pinned memory. By default, if `device` is a GPU.
        threads: How many read at once. By default one a core, from 2 to 4.
        prefetch: Batches held ready. By default one more than `threads`.
    """

    def __init__(
        self,
        dataset: Dataset | Sequence[Dataset],
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        max_length: int | None = None,
        layout: str | None = None,
        *,
        layout_options: Mapping[str, Any] | None = None,
        shuffle_shards: int | None = None,
        max_tokens: int | None = None,
        cp_size: int | None = None,
        group_by_length: bool = False,
        weights: Mapping[str, float] | Sequence[float] | None = None,
        limit: int | None = None,
        drop_last: bool = False,
        skip_damaged: bool = False,
        max_skip_rate: float | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool | None = None,
        threads: int | None = None,
        prefetch: int | None = None,
    ) -> None:
        require_whole(1, batch_size=batch_size, max_tokens=max_tokens, max_length=max_length)
        require_whole(1, cp_size=cp_size, limit=limit, threads=threads, prefetch=prefetch)
        require_whole(1, shuffle_shards=shuffle_shards)
        require_whole(0, seed=seed, rank=rank, world_size=world_size)
        if batch_size and max_tokens:
            raise UsageError("Give batch_size for padded batches or max_tokens for packed ones.")
        if cp_size and not max_tokens:
            raise UsageError("cp_size pads packed samples. Give max_tokens, and no batch_size.")
        if cp_size and layout is not None:
            raise UsageError("A layout pads as its trainer does. Leave out cp_size, or the layout.")
        if layout_options and layout is None:
            raise UsageError("layout_options are a layout's settings. Give its name as `layout`.")
        self._max_skip_rate = checked_skip_rate(max_skip_rate, skip_damaged)
        self.dataset = dataset
        self._made_in_worker = torch.utils.data.get_worker_info() is not None
        self._given_rank = given_rank(rank, world_size)
        self._caches = Caches(dataset)
        require_followable(
            self._caches.datasets, weights=weights, limit=limit, skip_damaged=skip_damaged or None
        )
        self._follows = self._caches.datasets[0].shuffle_shards is not None
        shuffle_shards = shuffle_shards or self._caches.datasets[0].shuffle_shards
        weights = checked_weights(weights, len(self._caches.datasets))
        lengths = self._caches.lengths
        self._layout: Layout | None = None
        if layout is not None:
            datasets = self._caches.datasets
            self._layout = make_layout(
                layout,
                datasets[0],
                int(lengths.max()),
                max_length,
                max_tokens,
                layout_options or {},
            )
            self._caches = Caches([self._layout.select(one) for one in datasets])
            max_tokens = None if batch_size else self._layout.max_tokens
            if (
                self._follows
                and self._layout.min_width
                and not self._layout.packed
                and not max_length
            ):
                raise self._layout.refusal(
                    "pads to the longest sample, which a running capture does not know yet. Give "
                    "max_length."
                )
        # The layout or `logits` warns of the first, whose head serves them all.
        for other in self._caches.datasets[1:]:
            if any(name.startswith("last_hidden") for name in other.fields):
                warn_of_coarse_logits(other.manifest, repr(other))
        lookahead = self._layout.lookahead if self._layout else 0
        self._lengths = SampleLengths(lengths, max_length, lookahead, cp_size, max_tokens)
        if batch_size and self._layout and self._layout.max_tokens:
            _warn_of_cuts(self._layout, int(np.sort(self._lengths.spans)[-batch_size:].sum()))
        self._seed, self._shuffle, self._cp_size = int(seed), bool(shuffle), cp_size
        self._mixture = Mixture(len(lengths), *self._caches.groups(weights), limit, self._seed)
        size = int(max_tokens or batch_size or _DEFAULT_BATCH_SIZE)
        self._batching = Batching(size, bool(max_tokens), bool(group_by_length), drop_last)
        self._device, self._pin_memory = choose_device(device, pin_memory)
        # More threads than cores only queue for the GIL, and each batch held takes memory.
        self._threads = threads or min(_MAX_DEFAULT_THREADS, max(2, available_cores()))
        self._prefetch = prefetch or self._threads + 1
        #: All that decides an epoch's order, without which a position in it means nothing.
        self._order_settings: dict[str, Any] = {
            "caches": self._caches.digests,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "weights": weights,
            "limit": limit and int(limit),
            "group_by_length": bool(group_by_length),
        }
        if any(self._caches.views):
            self._order_settings["views"] = self._caches.views
        self._by_shards: ShardEpochs | None = None
        if shuffle_shards:
            self._order_settings |= {
                "caches": self._caches.plan_ids(),
                "shuffle_shards": int(shuffle_shards),
            }
            self._by_shards = ShardEpochs(
                self._caches,
                self._mixture,
                self._batching,
                int(shuffle_shards),
                self._seed,
                self._shuffle,
                self._lengths,
            )
        if group_by_length:
            self._order_settings |= {
                "max_tokens" if max_tokens else "batch_size": size,
                "max_length": max_length and int(max_length),
                "cp_size": cp_size and int(cp_size),
            }
        self._planned: tuple[tuple[int, int, int], Schedule] | None = None
        self._destination: Destination | None = None
        self._go_to(0)
        self._damaged: dict[int, str] = {}
        try:
            samples = self._mixture.order(0, shuffle=False)
            self._samples = len(samples)
            self._stand_ins = (
                samples[permutation(len(samples), "stand-ins")] if skip_damaged else None
            )
            self._require_steps()
        except MemoryError as error:
            raise ResourceError(
                f"There is no memory for an epoch's order ({error}). Lower `weights` or `limit`."
            ) from None

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the next. It moves on when a pass ends."""
        return self._epoch

    @property
    def damaged(self) -> dict[int, str]:
        """The samples that this rank skipped when it last met them, each with its cause."""
        return dict(sorted(self._damaged.copy().items()))

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Choose the next pass's epoch, and how many of its steps to skip without reading them.

        Without `step`, a position loaded for that same epoch is kept.
        """
        require_whole(0, epoch=epoch, step=step)
        self._go_to(int(epoch), self._start if epoch == self._epoch else None)
        if step is not None and self._by_shards:
            world_size = self._rank().world_size
            self._go_to(self._epoch, self._by_shards.position_after(self._epoch, world_size, step))
        elif step is not None:
            self._go_to(self._epoch, Position(self._schedule(0).position(step)))

    def unfollow(self) -> None:
        """Tell a followed capture that this trainer needs no more shards. Call it on every rank.

        A capture with a window waits for its trainers, also for one that has exited, until they
        have read all its epochs or called this. Another pass follows it again.
        """
        if self._by_shards:
            self._by_shards.unfollow(self._epoch, self._position, self._rank())

    @property
    def sampler(self) -> Self:
        """The Loader itself, for trainers that call `set_epoch` on a DataLoader's sampler."""
        return self

    batch_sampler = sampler

    def __len__(self) -> int:
        """Steps in the whole of the current epoch. Packed epochs can differ by a few.

        Of a running capture these are the planned steps. Rejects and short answers make fewer.
        """
        if self._by_shards:
            return self._by_shards.count_steps(self._epoch, self._rank().world_size)
        return len(self._schedule(0))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Start the epoch, from its beginning or from the position that was loaded."""
        self._require_own_share()
        # The last pass may have been given its last batch, and never asked for another.
        if self._start < self._position and self._is_at_end():
            self._go_to(self._epoch + 1)
        else:
            self._go_to(self._epoch, self._start)
        if self._start.samples == 0:
            self._require_steps()
        if self._destination is None:
            self._destination = Destination(
                self._device, self._pin_memory, min(self._prefetch, self._samples) + 2
            )
        layout, rank, skipper = self._layout, self._rank(), None
        if self._stand_ins is not None:
            limit = skip_limit(self._max_skip_rate, self._samples, rank.world_size)
            skipper = Skipper(self._stand_ins, self._damaged, limit)
        assembler = Assembler(
            self._caches,
            self._lengths.read,
            layout.packed if layout else self._batching.packed,
            self._cp_size,
            self._destination,
            min_width=layout.min_width if layout else 0,
            arrange=layout.arrange if layout else None,
            skipper=skipper,
        )
        prefetch = partial(assembler.prefetch, ahead=self._prefetch, threads=self._threads)
        if self._by_shards:
            batches = self._by_shards.batches(self._epoch, self._start, rank, prefetch)
        else:
            steps = self._schedule(self._start.samples).steps(rank.number)
            batches = prefetch(((own, Position(done)) for own, done in steps), lambda: None)
        return self._hand_out(batches, self._current_pass, os.getpid())

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as plain JSON. It is equal on all ranks."""
        done, group, before = self._position
        return {
            "version": _STATE_VERSION,
            "epoch": self._epoch,
            "samples_done": done,
            "order": copy.deepcopy(self._order_settings),
        } | ({"group": group, "samples_before_group": before} if self._by_shards else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved position, on any number of ranks."""
        keys = ("version", "epoch", "samples_done", "order")
        if (
            not isinstance(state, Mapping)
            or any(key not in state for key in keys)
            or not isinstance(state["order"], Mapping)
        ):
            raise UsageError("load_state_dict takes what a Loader's state_dict() returned.")
        if state["version"] != _STATE_VERSION:
            raise UsageError(f"The state has version {state['version']}. Upgrade speccache.")
        saved, ours = state["order"], self._order_settings
        if changes := [
            f"{name} was {saved.get(name)!r} and is {ours.get(name)!r}"
            for name in {**ours, **saved}
            if saved.get(name) != ours.get(name)
        ]:
            raise UsageError(
                f"The state is a position in another order of samples: {'; '.join(changes)}. Make "
                "the Loader as it was, or start an epoch afresh with set_epoch instead."
            )
        require_whole(0, epoch=state["epoch"], samples_done=state["samples_done"])
        if state["samples_done"] > self._samples:
            raise UsageError(
                f"The state is {state['samples_done']:,} samples into an epoch of "
                f"{self._samples:,}. Load one that state_dict() returned, unchanged."
            )
        position = Position(int(state["samples_done"]))
        if self._by_shards:
            position = self._by_shards.saved_position(position.samples, state)
        self._go_to(int(state["epoch"]), position)

    def _hand_out(self, batches: Batches, this_pass: object, pid: int) -> Iterator[dict[str, Any]]:
        with contextlib.closing(batches):
            _require_process(pid)
            for batch, position in batches:
                if this_pass is not self._current_pass:
                    raise UsageError(
                        "This pass over the Loader was ended by a newer one, or by set_epoch or "
                        "load_state_dict. Iterate again, or make a Loader for each pass."
                    )
                finished = self._layout.finish(batch) if self._layout else batch
                self._position = position
                yield finished
                _require_process(pid)
        if this_pass is self._current_pass:
            self._go_to(self._epoch + 1)

    def __getstate__(self) -> dict[str, Any]:
        # A copy makes its own buffers, stream and schedule.
        return vars(self) | {"_destination": None, "_planned": None, "_damaged": self.damaged}

    def _require_own_share(self) -> None:
        """In a DataLoader's worker, allow only a Loader that was made there for that worker."""
        if (worker := torch.utils.data.get_worker_info()) is None:
            return
        rank, workers = self._rank(), worker.num_workers
        per_worker, rest = divmod(rank.world_size, workers)
        is_split = not rest and worker.id in (rank.number % workers, rank.number // per_worker)
        if not (self._made_in_worker and is_split and (workers == 1 or self._given_rank)):
            raise UsageError(
                "A Loader cannot be iterated in a DataLoader's workers: each would yield the same "
                "samples, and none could report its epoch or state_dict back. It already reads "
                "ahead in threads, so iterate it directly, or give the DataLoader num_workers=0."
            )

    def _go_to(self, epoch: int, position: Position | None = None) -> None:
        self._epoch = epoch
        self._start = self._position = position or Position()
        self._current_pass: object = object()

    def _is_at_end(self) -> bool:
        if self._by_shards:
            return self._by_shards.has_ended(self._epoch, self._position, self._rank().world_size)
        return self._position.samples == self._samples

    def _rank(self) -> Rank:
        # This is not cached, since the process group may be made after the Loader.
        rank = self._given_rank or Rank.find()
        if self._given_rank is None and rank.world_size > 1 and (self._cp_size or 1) > 1:
            raise UsageError(
                "The ranks of a context-parallel group need the same batch. Give the Loader "
                "the data-parallel rank and world_size."
            )
        return rank

    def _schedule(self, start: int) -> Schedule:
        world_size = self._rank().world_size
        key = (self._epoch, start, world_size)
        if self._planned is None or self._planned[0] != key:
            order = self._mixture.order(self._epoch, shuffle=self._shuffle)
            draw = (self._seed, self._epoch if self._shuffle else 0)
            self._planned = (
                key,
                self._batching.schedule(order, self._lengths.spans, start, world_size, draw),
            )
        return self._planned[1]

    def _require_steps(self) -> None:
        if not self._samples:
            raise UsageError("These `weights` leave no sample. Raise one of them.")
        # Counting the steps of a shard order takes a pass over it, and only these can lack any.
        if (self._batching.drop_last or not self._by_shards) and not len(self):
            raise UsageError(
                f"{self._samples:,} samples do not fill one step on {self._rank().world_size} "
                "ranks. Leave out drop_last, or make the batches smaller."
            )


def _require_process(pid: int) -> None:
    if os.getpid() != pid:
        raise UsageError(
            "This pass over the Loader began before this process was forked, and its reading "
            "threads stayed in the parent. Iterate the Loader anew here."
        )


def _warn_of_cuts(layout: Layout, fullest: int) -> None:
    if layout.max_tokens and fullest > layout.max_tokens:
        warnings.warn(
            f"The layout {layout.name} cuts a batch at {layout.max_tokens:,} tokens, and one may "
            f"hold {fullest:,}. Leave out batch_size, so that each row takes the samples that fit.",
            stacklevel=3,
        )
