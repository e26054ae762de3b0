"""Tries the longest sample before the first shard, and retries forwards that run out of memory."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from speccache import CaptureError, Prompt, Reporter
from speccache.plugin import Reject
from speccache_forward.internals import is_out_of_memory

Result = TypeVar("Result")
Compute = Callable[[Sequence[Prompt]], Iterable[Result]]

# More in one run mean that something else holds the memory, and good samples would be lost.
MAX_REJECTS = 8


def require_room(
    compute: Compute[Result], prompt: Prompt, length: int, device: torch.device, *, search: bool
) -> None:
    """Run a forward of `length` tokens. With `search`, a failure names a length that fits."""

    def fits(count: int) -> bool:
        trial = Prompt(prompt.id, np.resize(prompt.input_ids, count), np.ones(count, np.bool_))
        return sum(1 for _ in _until_out_of_memory(compute, [trial])) == 1

    if fits(length):
        return
    most, too_many = 0, length
    while search and too_many - most > max(1, most // 8):
        middle = (most + too_many) // 2
        most, too_many = (middle, too_many) if fits(middle) else (most, middle)
    limit = str(most or "N")
    found = f"{most:,} tokens fit" if most else f"Choose N below {length:,}"
    raise CaptureError(
        f"{device} ran out of memory on a trial of the longest sample, {prompt.id!r}, which has "
        f"{length:,} tokens. {found}. To leave out longer samples and keep all finished shards, "
        f"run the command again with --engine-option reject_longer_than={limit}. To cut them "
        f"instead, give --max-length {limit} and a new --out."
    )


class Retrier:
    """Halves a batch that runs out of memory, and rejects a sample that does so alone."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._rejected = 0
        self._has_warned = False

    def results(
        self, compute: Compute[Result], prompts: Sequence[Prompt]
    ) -> Iterator[Result | Reject]:
        done = 0
        for result in _until_out_of_memory(compute, prompts):
            done += 1
            yield result
        left = prompts[done:]
        if len(left) > 1:
            self._warn()
            yield from self.results(compute, left[: len(left) // 2])
            yield from self.results(compute, left[len(left) // 2 :])
        elif left:
            # Once more, now that the allocator has given back what it held.
            retried = list(_until_out_of_memory(compute, left))
            yield retried[0] if retried else self._reject(left[0])

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._reporter.warn(
                "A forward ran out of memory, so its samples run in smaller ones. Their last bits, "
                "and any generated answers, can differ from those of a run with more memory."
            )

    def _reject(self, prompt: Prompt) -> Reject:
        self._rejected += 1
        if self._rejected > MAX_REJECTS:
            raise torch.OutOfMemoryError
        return Reject(
            id=prompt.id, reason="out of memory", detail=f"{prompt.planned_length} tokens"
        )


def _until_out_of_memory(compute: Compute[Result], prompts: Sequence[Prompt]) -> Iterator[Result]:
    try:
        yield from compute(prompts)
        return
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback holds the forward's tensors.
    gc.collect()
    torch.cuda.empty_cache()
