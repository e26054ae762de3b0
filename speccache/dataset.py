"""A cache as a map-style torch dataset."""

import contextlib
import copy
import json
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.codecs.device import CodeRows
from speccache.errors import DamagedFileError, RejectedSampleError, UsageError
from speccache.following.reader import FollowedCache, open_followed
from speccache.following.watch import DEFAULT_TIMEOUT
from speccache.foreign.declared import Declared, parse_layers
from speccache.foreign.finding import is_foreign
from speccache.foreign.reader import ForeignReader, require_declared_layers
from speccache.format.documents import Manifest
from speccache.format.fields import HIDDEN_FIELDS, Layer
from speccache.format.following import TRAINER_NAME
from speccache.format.shard_order import DEFAULT_SHUFFLE_SHARDS, group_bounds, shard_order
from speccache.reading.cache import Cache
from speccache.reading.codec_errors import warn_of_coarse_logits
from speccache.reading.conversations import Conversations, checked_share, in_share
from speccache.reading.head import Head
from speccache.reading.indices import as_indices
from speccache.reading.reader import Reader
from speccache.reading.selection import Output, select
from speccache.reading.tensors import no_rows, to_tensor
from speccache.reading.work_stealing import Share
from speccache.storage import RangeCache
from speccache.storage.locations import is_url


class Dataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """The samples of a cache, ours or another tool's, unshifted and unpadded.

    Every read of a cache of ours is checksummed.

    Args:
        path: The cache's folder, or its fsspec URL.
        fields: The fields to read beside `input_ids` and `loss_mask`. By default, all.
        layers: The slots of `aux_hidden`, in order. By default, those captured.
        follow: Open a capture that is still running, or wait for its plan. A read then waits for
            its shard. A name in place of True tells this trainer from others that follow it.
        follow_timeout: Seconds to wait while no capture runs. None waits for ever.
        mmap: Return hidden states as views of a private map of the shard, not as copies.
        local_cache: A folder in which to keep what is read from a URL, or decoded from another
            tool's files. Processes may share it.
        local_cache_bytes: The most that this folder may hold of a URL.
        source_format: Which tool or script wrote the cache, where its files do not tell.
        source_layers: The layers that another tool's cache holds, in our numbering.
        pad_id: The token with which that tool padded its samples.
        source_temperature, source_top_p: The policy from which a sparse dump was sampled.
        max_reject_rate: Refuse a sparse dump with a larger share of bad records or shards.
    """

    #: In a view, each sample's index in the cache.
    _indices: NDArray[np.int64] | None = None
    #: With `follow`, the name by which the capture knows this trainer.
    _trainer: str | None = None
    #: With `follow`, how many shards a Loader shuffles together by default. Otherwise None.
    shuffle_shards: int | None = None
    #: With `follow`, the `--epochs` of a capture that has a window. Otherwise None.
    epochs: int | None = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        fields: Iterable[str] | str | None = None,
        layers: Iterable[Layer] | str | None = None,
        *,
        follow: bool | str = False,
        follow_timeout: float | None = DEFAULT_TIMEOUT,
        mmap: bool = False,
        local_cache: str | os.PathLike[str] | None = None,
        local_cache_bytes: float | None = None,
        source_format: str | None = None,
        source_layers: Iterable[Layer] | str | None = None,
        pad_id: int | None = None,
        source_temperature: float | None = None,
        source_top_p: float | None = None,
        max_reject_rate: float = 0.05,
    ) -> None:
        declared = Declared.parse(
            source_format=source_format,
            source_layers=source_layers,
            pad_id=pad_id,
            source_temperature=source_temperature,
            source_top_p=source_top_p,
            local_cache=local_cache,
            max_reject_rate=max_reject_rate,
        )
        if follow is False or follow is None:
            reader = open_reader(path, declared, mmap=mmap, local_cache_bytes=local_cache_bytes)
        else:
            if mmap or local_cache is not None or source_format not in (None, "speccache"):
                raise UsageError("follow takes no mmap, local_cache or source_format.")
            self._trainer = _trainer_name(follow)
            reader, state = open_followed(path, follow_timeout)
            require_declared_layers(reader, declared)
            self.shuffle_shards = state.shuffle_shards if state else DEFAULT_SHUFFLE_SHARDS
            self.epochs = state.epochs if state and state.state != "complete" else None
        self._start(reader, fields, layers)

    @classmethod
    def _over(
        cls,
        reader: Reader,
        fields: Iterable[str] | str | None,
        layers: Iterable[Layer] | str | None,
    ) -> Self:
        dataset = cls.__new__(cls)
        dataset._start(reader, fields, layers)
        return dataset

    def _start(
        self,
        reader: Reader,
        fields: Iterable[str] | str | None,
        layers: Iterable[Layer] | str | None,
    ) -> None:
        self._reader = reader
        layers = parse_layers(layers, "`layers`") if isinstance(layers, str) else layers
        self._outputs = select(reader.fields, reader.head, fields, layers)
        self._placed_head: tuple[tuple[torch.device, torch.dtype], Head] | None = None

    def select(
        self, fields: Iterable[str] | str | None = None, layers: Iterable[Layer] | str | None = None
    ) -> "Dataset":
        """Return the same samples with another choice among all the cache's fields and layers."""
        dataset = Dataset._over(self._reader, fields, layers)
        dataset._indices = self._indices
        dataset._trainer, dataset.shuffle_shards = self._trainer, self.shuffle_shards
        dataset.epochs = self.epochs
        return dataset

    def subset(self, indices: Iterable[int] | Iterable[bool] | slice) -> Self:
        """Return a view of these samples, in this order. Nothing is read or copied.

        Args:
            indices: Indices into this Dataset, a slice, or a mask with a bool for each sample.
        """
        self._refuse_following("subset")
        return self._view(as_indices(indices, len(self)))

    def first_shards(self, shuffle_shards: int | None = None) -> Self:
        """Return a view of the first group of shards that a Loader with `shuffle_shards` reads.

        That is a sample from all over the data, which is equal while its capture runs and after.
        With None, it is all that has been captured so far. Tokens stay readable after an eviction.
        """
        reader, count = self._reader, len(self.manifest.shards)
        shards = None
        if shuffle_shards is not None:
            if operator.index(shuffle_shards) < 1:
                raise UsageError(f"shuffle_shards must be at least 1; got {shuffle_shards}.")
            shards = shard_order(count, 0)[: group_bounds(count, shuffle_shards)[1]].tolist()
        if isinstance(reader, FollowedCache):
            numbers = reader.captured_shards() if shards is None else shards
            chosen = [i for n in numbers for i in reader.captured_samples(n).indices.tolist()]
            return self._view(np.flatnonzero(np.isin(self.indices, chosen)))
        if shards is None:
            return self
        return self._view(np.flatnonzero(np.isin(reader.shard_numbers()[self.indices], shards)))

    def _refuse_following(self, method: str) -> None:
        if self._trainer is not None:
            raise UsageError(
                f"A followed Dataset has no `{method}`, since its samples' numbers change if the "
                "capture rejects one. Capture each part into a cache of its own, with --split, or "
                "open a complete cache without follow."
            )

    def _view(self, indices: NDArray[np.int64]) -> Self:
        if name := self._overridden():
            raise UsageError(
                f"{type(self).__name__} overrides {name}, and a view would renumber its samples. "
                "Take the view of a plain Dataset, and give its `indices` to "
                "torch.utils.data.Subset."
            )
        chosen = self.indices[indices]
        view = copy.copy(self)
        view._indices = None if np.array_equal(chosen, np.arange(len(self._reader))) else chosen
        return view

    def split(self, share: float, seed: int = 0) -> tuple[Self, Self]:
        """Return views for training and validation, the second with about `share` of the samples.

        A sample's side depends only on the seed and its `conversation_hash`. This reads the tokens
        of each conversation's first sample, and no hidden state.
        """
        self._refuse_following("split")
        share, seed = checked_share(share, seed)
        hashes = self._conversations.hashes(self.indices)
        held_out = in_share(hashes, share, seed)
        if held_out.all() or not held_out.any():
            side, change = ("training", "Lower") if held_out.any() else ("validation", "Raise")
            raise UsageError(
                f"A share of {share:g} leaves no sample for {side}: the {len(self):,} samples "
                f"are of {len(np.unique(hashes)):,} different conversations. {change} the share, "
                "try another seed, or choose the samples with `subset`."
            )
        return self.subset(~held_out), self.subset(held_out)

    def conversation_hash(self, index: int) -> str:
        """Return the hash of the first prompt of a sample's conversation, as 16 hex digits."""
        return f"{self._conversations.hash_of(self._position(index)):016x}"

    @cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self._reader)

    @property
    def indices(self) -> NDArray[np.int64]:
        """Each sample's index in the whole cache."""
        indices = np.arange(len(self._reader)) if self._indices is None else self._indices.view()
        indices.flags.writeable = False
        return indices

    @property
    def format(self) -> str:
        """`"speccache"`, or the name of another tool's format."""
        return self._reader.format

    @property
    def manifest(self) -> Manifest:
        """That of the whole cache, also in a view.

        A running capture's has the planned counts, no sizes, and the plan's id as its digest.
        """
        return self._reader.manifest

    @property
    def fields(self) -> tuple[str, ...]:
        """The keys of each sample."""
        return tuple(self._outputs)

    @property
    def layers(self) -> tuple[Layer, ...]:
        """What each slot of `aux_hidden` holds."""
        aux = self._outputs.get("aux_hidden")
        return (aux.field.layers or ()) if aux else ()

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return self._numbers_in_view(self._reader.lengths())

    @cached_property
    def supervised_counts(self) -> NDArray[np.int64]:
        return self._numbers_in_view(self._reader.supervised_counts())

    @cached_property
    def ids(self) -> tuple[str, ...]:
        return self._names_in_view(self._reader.ids())

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return self._names_in_view(self._reader.sources())

    def _numbers_in_view(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._indices is not None:
            numbers = numbers[self._indices]
            numbers.flags.writeable = False
        return numbers

    def _names_in_view(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return names if self._indices is None else tuple(names[n] for n in self._indices.tolist())

    @cached_property
    def target_config(self) -> dict[str, Any] | None:
        """The target's config.json, if the cache has it."""
        text = self._reader.target_config()
        return None if text is None else dict(json.loads(text))

    @cached_property
    def tokenizer_json(self) -> str | None:
        """The target's tokenizer, for `tokenizers.Tokenizer.from_str`, if the cache has it."""
        return self._reader.tokenizer_json()

    @cached_property
    def head(self) -> Head:
        """The target's embedding, final norm and LM head, on the CPU. `logits` has its own."""
        return self._reader.read_head()

    def logits(self, last_hidden: torch.Tensor) -> torch.Tensor:
        """Return the target's logits, on the device and in the dtype of `last_hidden`."""
        if not (isinstance(last_hidden, torch.Tensor) and last_hidden.is_floating_point()):
            given = getattr(last_hidden, "dtype", type(last_hidden).__name__)
            raise UsageError(f'logits takes the tensor sample["last_hidden"], not {given} values.')
        placement = (last_hidden.device, last_hidden.dtype)
        placed = self._placed_head
        if placed is None or placed[0] != placement:
            warn_of_coarse_logits(self.manifest, self._reader.name)
            # Read anew, since `head` is the caller's to change, as by training it.
            # A copy made under inference mode could not take part in a later backward pass.
            with torch.inference_mode(False):
                head = self._reader.read_head().for_logits().to(*placement)
            self._placed_head = placed = (placement, head)
        return placed[1].logits(last_hidden)

    def __len__(self) -> int:
        return len(self._reader if self._indices is None else self._indices)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self.read(index)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for index in range(len(self)):
            with contextlib.suppress(RejectedSampleError):
                yield self.read(index)

    def read(self, index: int, start: int = 0, stop: int | None = None) -> dict[str, torch.Tensor]:
        """Return the tokens `[start:stop]` of a sample, reading only the chunks that hold them."""
        arrays = self._reader.read(self._position(index), self._outputs, slice(start, stop))
        sample = {}
        for name, output in self._outputs.items():
            sample[name] = to_tensor(output.field, arrays[name])
            self._normalize(output, sample[name])
        return sample

    def attributes(self, index: int) -> dict[str, Any]:
        """Return what a sample's record says of it, such as its `finish_reason`."""
        return self._reader.attributes(self._position(index))

    def _position(self, index: int) -> int:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            kind = "cache" if self._indices is None else "view"
            raise IndexError(f"Sample {index} is out of range: the {kind} has {len(self)} samples.")
        return index % len(self) if self._indices is None else int(self._indices.item(index))

    # Other modules of the core use the methods below, and also _over, _reader and _outputs.

    def _overridden(self) -> str | None:
        """Name a method by which a subclass gives other samples than the cache's."""
        names = ("__getitem__", "__len__", "read")
        return next((n for n in names if getattr(type(self), n) is not getattr(Dataset, n)), None)

    def _empty_sample(self) -> dict[str, torch.Tensor]:
        return {name: no_rows(output.field) for name, output in self._outputs.items()}

    def _coded_keys(self) -> set[str]:
        """Name the keys that `_read_into` can leave as `int8` codes, for a device to decode."""
        ready = (name for name, o in self._outputs.items() if o.slot_to_normalize is None)
        return set(ready).intersection(HIDDEN_FIELDS) if self._reader.has_codes else set()

    def _read_into(
        self, index: int, out: Mapping[str, NDArray[Any] | CodeRows], share: Share
    ) -> None:
        """Fill arrays for some of the keys with as many of a sample's tokens as they hold."""
        if self._indices is not None:
            index = self._indices.item(index)
        if coded := {name: rows for name, rows in out.items() if isinstance(rows, CodeRows)}:
            self._reader.read_codes(index, {name: self._outputs[name] for name in coded}, coded)
        targets = {name: rows for name, rows in out.items() if not isinstance(rows, CodeRows)}
        outputs = {name: self._outputs[name] for name in targets}
        self._reader.read_into(index, outputs, targets, share)
        for name, output in outputs.items():
            if output.slot_to_normalize is not None:
                self._normalize(output, to_tensor(output.field, targets[name]))

    def _normalize(self, output: Output, tensor: torch.Tensor) -> None:
        if output.slot_to_normalize is not None:
            slot = tensor[:, output.slot_to_normalize] if output.field.layers else tensor
            slot.copy_(self._norm.normalize(slot.contiguous()))

    @cached_property
    def _norm(self) -> Head:
        return self._reader.read_head(norm_only=True)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker opens the cache for itself. A subclass's attributes travel as usual.
        state = {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(Dataset, name, None), cached_property)
        }
        return state | {"_placed_head": None}

    def __repr__(self) -> str:
        return (
            f"Dataset({self._reader.name!r}, samples={len(self)}, "
            f"fields={list(self.fields)}, layers={list(self.layers)})"
        )


def _trainer_name(follow: object) -> str:
    name = "trainer" if follow is True else follow
    if not (isinstance(name, str) and re.fullmatch(TRAINER_NAME, name)):
        raise UsageError(
            f"follow takes True, or a name of up to 100 letters, digits, dots, hyphens and "
            f"underscores; got {follow!r}."
        )
    return name


def as_dataset(given: object) -> Any:
    """Turn torch's Subset of a Dataset into a view. Anything else is returned as it is."""
    if type(given) is torch.utils.data.Subset:
        whole = as_dataset(given.dataset)
        if isinstance(whole, Dataset) and not whole._overridden():
            return whole.subset(given.indices)
    return given


def open_reader(
    path: str | os.PathLike[str],
    declared: Declared,
    *,
    mmap: bool = False,
    local_cache_bytes: float | None = None,
) -> Reader:
    if mmap and is_url(os.fspath(path)):
        raise UsageError("A cache at a URL cannot be mapped. Leave out mmap=True.")
    if not is_foreign(path, declared):
        ranges = RangeCache.at(declared.local_cache, local_cache_bytes)
        cache = Cache(path, ranges, mmap)
        require_declared_layers(cache, declared)
        return cache
    if mmap:
        raise UsageError(
            "Only a speccache cache can be mapped. Convert it, or leave out mmap=True."
        )
    reader = ForeignReader(path, declared)
    if missing := reader.missing_files():
        others = f", as are {len(missing) - 1:,} more files" if missing[1:] else ""
        raise reader.damage_error(DamagedFileError(missing[0], f"is missing{others}"))
    reader.admit()
    return reader
