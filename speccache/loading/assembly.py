"""Prefetches batches, reading each sample straight to where `collate` or `pack` would put it."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.codecs.device import Codes
from speccache.errors import DamagedCacheError, ResourceError
from speccache.loading.caches import Caches
from speccache.loading.collate import attention_mask, padding_value
from speccache.loading.memory import Batch, Delivery, Destination
from speccache.loading.order import Numbers
from speccache.loading.packing import packed_filler, packed_layout, padded_lengths
from speccache.loading.shard_schedule import Position
from speccache.loading.skipping import DamagedSamplesError, Skipper
from speccache.reading import wide_rows
from speccache.reading.tensors import as_array
from speccache.reading.work_stealing import Readers, Share, Task


class _Key(NamedTuple):
    """What is the same for a key in every batch."""

    name: str
    #: The shape of one token's values.
    row: tuple[int, ...]
    dtype: torch.dtype
    #: Whether the device decodes it.
    as_codes: bool


@dataclass(frozen=True)
class Assembler:
    caches: Caches
    #: Tokens to read of each sample.
    lengths: Numbers
    packed: bool
    cp_size: int | None
    destination: Destination
    #: Rows are padded to at least this many tokens.
    min_width: int = 0
    #: Given the fields and the samples' lengths, makes the batch instead of `collate` or `pack`.
    arrange: Callable[[dict[str, torch.Tensor], list[int]], dict[str, torch.Tensor]] | None = None
    skipper: Skipper | None = None

    def prefetch(
        self,
        steps: Iterator[tuple[Numbers, Position] | None],
        wait: Callable[[], None],
        *,
        ahead: int,
        threads: int,
    ) -> Generator[tuple[dict[str, torch.Tensor], Position], None, None]:
        """Yield each step's batch with its position. An error is raised at its own step.

        At most `ahead` batches are in flight, which is the backpressure on the reading threads.
        A step of None is not known yet. `wait` is called for it once no batch is in flight.
        """
        if self._wide_keys:
            # Import them now: a child forked while a reading thread imports would wait forever.
            wide_rows.load_loops()
        with Readers(threads) as readers:
            pending = deque[tuple[Task[Delivery], Numbers, Position]]()

            def start_more() -> bool:
                """Return whether the next step has to be waited for."""
                for step in itertools.islice(steps, ahead - len(pending)):
                    if step is None:
                        return True
                    task = readers.submit(partial(self._deliver, step[0], readers.share))
                    pending.append((task, *step))
                return False

            while True:
                while not pending and start_more() and not pending:
                    wait()
                if not pending:
                    return
                task, samples, position = pending.popleft()
                delivery = task.result()
                if self.skipper is not None:
                    self.skipper.count(samples)
                start_more()
                yield delivery.receive(), position

    def _deliver(self, samples: Numbers, share: Share) -> Delivery:
        try:
            if self.skipper is not None:
                return self.skipper.assemble(samples, partial(self._assemble, share=share))
            return self._assemble(samples, share)
        except DamagedSamplesError as damage:
            raise next(iter(damage.errors.values())) from None
        except MemoryError as error:
            raise ResourceError(
                f"There is no memory for a batch ({error}). Make the batches smaller, or lower "
                "`prefetch`."
            ) from None

    def _assemble(self, samples: Numbers, share: Share) -> Delivery:
        lengths = self.lengths[samples].tolist()
        if self.packed:
            spans = padded_lengths(self.lengths[samples], self.cp_size).tolist()
            spans[-1] += max(0, self.min_width - sum(spans))
            shape, added = (1, sum(spans)), packed_layout(lengths, self.cp_size, "cpu")
        else:
            spans = [max(*lengths, self.min_width)] * len(samples)
            shape, added = (len(samples), spans[0]), {"attention_mask": attention_mask(lengths)}
        batch, tokens, coded = {}, {}, {}
        for name, row, dtype, as_codes in self._keys:
            if as_codes:
                size = (math.prod(row[:-1]), math.prod(shape), row[-1])
                coded[name] = Codes(name, size, dtype, self.destination.empty)
            elif name == "aux_hidden" and self.arrange is None:
                # Layer by layer, as on disk. Interleaving them would cost as much as the read.
                layers, width = row
                batch[name], array = self.destination.empty(
                    name, (layers, *shape, width), dtype, axes=(1, 2, 0, 3)
                )
                tokens[name] = array.reshape(layers, -1, width).swapaxes(0, 1)
            else:
                batch[name], array = self.destination.empty(name, shape + row, dtype)
                tokens[name] = array.reshape(-1, *row)
        self._fill(samples.tolist(), lengths, spans, tokens, coded, share)
        whole = self.arrange(batch, lengths) if self.arrange else batch | added
        if not coded:
            return self.destination.send(whole)
        parts = {key: part for codes in coded.values() for key, part in codes.tensors().items()}
        return self.destination.send(whole | parts, partial(self._decode, coded, shape, added))

    def _fill(
        self,
        samples: list[int],
        lengths: list[int],
        spans: list[int],
        tokens: dict[str, NDArray[Any]],
        coded: dict[str, Codes],
        share: Share,
    ) -> None:
        """Read each sample into the start of its span of tokens, and pad the rest.

        That is done in numpy: torch would start a team of threads beside each of ours.
        """
        damaged: dict[int, DamagedCacheError] = {}

        def fill(sample: int, start: int, length: int, span: int) -> None:
            out = {name: rows[start : start + length] for name, rows in (tokens | coded).items()}
            try:
                self.caches.read_into(sample, out, share)
            except DamagedCacheError as error:
                damaged[sample] = error
            if span > length:
                for name, rows in tokens.items():
                    gap, filler = rows[start + length : start + span], self._fillers[name]
                    if filler.any():
                        gap[...] = filler
                    elif not (name in self._wide_keys and wide_rows.clear(gap)):
                        gap.view(np.uint8).fill(0)

        starts = itertools.accumulate(spans[:-1], initial=0)
        share([partial(fill, *job) for job in zip(samples, starts, lengths, spans, strict=True)])
        if damaged:
            raise DamagedSamplesError({n: damaged[n] for n in samples if n in damaged})

    def _decode(
        self, coded: dict[str, Codes], shape: tuple[int, int], added: Batch, arrived: Batch
    ) -> Batch:
        for name, codes in coded.items():
            row = self.caches.empty_sample[name].shape[1:]
            arrived[name] = codes.decode(arrived).movedim(0, 1).reshape(*shape, *row)
        return {name: arrived[name] for name in (*self.caches.empty_sample, *added)}

    @cached_property
    def _keys(self) -> list[_Key]:
        coded = self.caches.coded_keys if self.destination.decodes and not self.arrange else set()
        return [
            _Key(name, tuple(like.shape[1:]), like.dtype, name in coded)
            for name, like in self.caches.empty_sample.items()
        ]

    @cached_property
    def _wide_keys(self) -> set[str]:
        return {
            name
            for name, like in self.caches.empty_sample.items()
            if wide_rows.is_wide(name, like.shape[-1] * like.element_size())
        }

    @cached_property
    def _fillers(self) -> dict[str, NDArray[Any]]:
        return {
            name: as_array(
                packed_filler(name, like) if self.packed else like.new_full((), padding_value(name))
            )
            for name, like in self.caches.empty_sample.items()
        }
