"""The producer's side of the write path, which copies each sample and waits if there is no room."""

import contextlib
import dataclasses
import os
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue

from speccache.codecs import prefixes
from speccache.errors import UsageError
from speccache.format.codec import Codec
from speccache.format.description import Reject
from speccache.format.documents import Plan
from speccache.format.fields import columns_of
from speccache.threads import rank_cores
from speccache.writing.forecast import Forecast
from speccache.writing.host_memory import HostMemory
from speccache.writing.job import Job
from speccache.writing.prompts import Prompt
from speccache.writing.publisher import ShardHooks, count_staged_shards
from speccache.writing.ranks import count_local_ranks
from speccache.writing.shard_sink import ShardSink
from speccache.writing.shard_writer import Sample
from speccache.writing.timing import Stopwatch

if TYPE_CHECKING:
    import torch

    from speccache.writing.device_batch import DeviceBatch, Transfer
    from speccache.writing.gpu import Gpu
    from speccache.writing.sample_values import SampleLayout

# The queue holds this many forwards, within these limits.
_QUEUED_FORWARDS, _LEAST_QUEUE_BYTES, _MOST_QUEUE_BYTES = 4, 256 << 20, 4 << 30
# Of a producer that does not state its forward's size, but takes a whole shard at once.
_USUAL_FORWARD_TOKENS = 8192
# What a queued sample holds beside its values.
_SAMPLE_OVERHEAD = 2048
# Storage holds the others back if its thread has less time than this to spare.
_SPARE_SHARE = 0.1
_QUANTISE_SETTING = "SPECCACHE_QUANTISE_ON"
# With this many cores, the host keeps up with a GPU, whose time is better spent on the forward.
_AMPLE_CORES = 8


class Pipeline:
    """Used by the producer's thread. `cached` keeps new shards in the page cache for a reader."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        own_shards: Collection[int],
        hooks: ShardHooks,
        *,
        cached: bool = False,
    ) -> None:
        self._plan = plan
        self._reporter = job.reporter
        self._timeline = job.log.timeline
        self._failure: BaseException | None = None
        recipe = job.planner.recipe
        token_bytes = sum(column.token_bytes for column in columns_of(plan.fields).values())
        self._forward_tokens = min(
            recipe.pack_tokens or min(plan.forward_tokens, _USUAL_FORWARD_TOKENS),
            _MOST_QUEUE_BYTES // _QUEUED_FORWARDS // token_bytes,
        )
        wanted = max(_LEAST_QUEUE_BYTES, _QUEUED_FORWARDS * self._forward_tokens * token_bytes)
        all_bytes = plan.totals.tokens * token_bytes + plan.totals.samples * _SAMPLE_OVERHEAD
        self._memory = HostMemory(min(wanted, 2 * all_bytes), self._waiting)
        local_ranks = count_local_ranks(job.rank)
        self._cores = rank_cores(local_ranks)
        shard_bytes = Forecast(plan, recipe.head_bytes, None).largest_shard(own_shards)
        self._sink = ShardSink(
            job.store,
            plan,
            job.new_limit(),
            job.log,
            job.reporter,
            hooks=hooks,
            threads=self._cores,
            staged_shards=count_staged_shards(job.store, shard_bytes, local_ranks),
            cached=cached,
            on_failure=self._fail,
        )
        #: Where the shard's coming samples are cut into chunks, and the prefixes so far.
        self._cuts: deque[tuple[int, ...]] = deque()
        self._prefixes: set[bytes] = set()
        self._gpus: dict[torch.device, Gpu] = {}
        self._batch: DeviceBatch | None = None
        self._copying = Stopwatch()
        self._has_warned = False

    def begin(
        self, number: int, input_rejects: list[Reject], prompts: list[Prompt], limit: int | None
    ) -> None:
        self.raise_failure()
        self._prefixes.clear()
        if self._plan.codec.name == "raw":
            self._cuts = deque([()] * len(prompts))
        else:
            with self._timeline.pause("encode"):
                self._cuts = deque(prefixes.find_cuts([prompt.input_ids for prompt in prompts]))
        self._sink.begin(number, input_rejects, limit)

    def add(
        self, prompt: Prompt, given: Mapping[str, Any], attributes: Mapping[str, JsonValue]
    ) -> None:
        """Once this returns, the producer may queue work that changes the given values."""
        from speccache.writing import gpu

        self.raise_failure()
        with self._timeline.pause("copy"):
            tensors = self._layout.tensors(prompt, given)
            # A later turn's cuts come from its stand-in, which may be longer than the sample.
            cuts = [cut for cut in self._cuts[0] if cut <= len(prompt)]
            sample = Sample(prompt, {}, attributes, list(prefixes.spans(prompt.input_ids, cuts)))
            on_gpu = {name: tensor for name, tensor in tensors.items() if gpu.is_on_gpu(tensor)}
            if not (on_gpu and self._add_on_gpu(sample, tensors, on_gpu)):
                self.flush()
                self._add_on_host(sample, self._layout.states_of(tensors), tensors)
            self._cuts.popleft()
            self._prefixes.update(key for _, _, key in sample.spans if key)
            if self._batch is not None and self._batch.tokens >= self._forward_tokens:
                self.flush()

    def reject(self, reject: Reject, *, is_repeat: bool = False) -> None:
        self.raise_failure()
        self.flush()
        self._cuts.popleft()
        if is_repeat:
            self._sink.repeat(reject)
        else:
            self._sink.add(lambda: reject)

    def publish(self) -> None:
        self.flush()
        self._sink.publish()
        self.raise_failure()

    def flush(self) -> None:
        """Start the copy of the samples that are still on a GPU."""
        batch, self._batch = self._batch, None
        if batch is None:
            return
        import torch

        with self._timeline.pause("copy"), batch.gpu.using(batch.stream):
            transfer = None
            with contextlib.suppress(torch.OutOfMemoryError):
                transfer = batch.pack()
            if transfer is not None:
                batch.snapshots.clear()
                self._send(batch.gpu, transfer)
                return
            self._warn_of_memory()
            for snapshot in batch.snapshots:
                self._add_on_host(snapshot.sample, [snapshot.states], snapshot.others)

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """Publish the shards that are complete, and drop the one that is not."""
        self._batch = None
        try:
            try:
                self._timeline.leave_gpu()
            finally:
                # A CUDA error that shows only now must not cost the shards that have left the GPU.
                self._timeline.drop_events()
                with self._waiting():
                    self._sink.drain()
                with self._timeline.pause("storage"):
                    self._sink.await_published()
        finally:
            self._sink.close()
            for gpu in self._gpus.values():
                gpu.close()
            self._memory.close()

    @cached_property
    def _layout(self) -> "SampleLayout":
        from speccache.writing.sample_values import SampleLayout

        return SampleLayout(self._plan.fields)

    @cached_property
    def _gpu_codec(self) -> Codec | None:
        if not self._plan.codec.lossy:
            return None
        from speccache.codecs.quantising import has_device_stage

        codec = self._plan.codec
        # Both places give the same bytes, so the files do not depend on the cores.
        default = "host" if self._cores >= _AMPLE_CORES else "gpu"
        is_on_gpu = (quantising_place() or default) == "gpu"
        return codec if is_on_gpu and has_device_stage(codec) else None

    def _add_on_host(
        self, sample: Sample, parts: list["torch.Tensor"], tensors: Mapping[str, "torch.Tensor"]
    ) -> None:
        from speccache.writing.sample_values import copy_states

        layout, tokens = self._layout, len(sample.prompt)
        values = layout.other_columns(tensors)
        extra = _SAMPLE_OVERHEAD + sum(rows.nbytes for rows in values.values())
        lease = self._memory.take(tokens * layout.token_bytes, extra)
        try:
            states = layout.states_in(lease.buffer, tokens)
            # Only a codec is worth numba's start-up.
            if self._plan.codec.name == "raw":
                copy_states(parts, states)
            else:
                sample = dataclasses.replace(sample, screened=layout.copy_screened(parts, states))
            sample = dataclasses.replace(sample, values=values | layout.hidden_columns(states))
            self._sink.add(self._sink.start_check(sample))
        finally:
            self._sink.then(lease.release)

    def _add_on_gpu(
        self,
        sample: Sample,
        tensors: Mapping[str, "torch.Tensor"],
        on_gpu: Mapping[str, "torch.Tensor"],
    ) -> bool:
        """Return False if the GPU has no room for a copy."""
        import torch

        from speccache.writing.device_batch import DeviceBatch
        from speccache.writing.gpu import Gpu

        if self._batch is not None and not self._batch.takes(on_gpu):
            self.flush()
        device = next(iter(on_gpu.values())).device
        if device not in self._gpus:
            self._gpus[device] = Gpu(device)
            self._timeline.record_event = self._gpus[device].record_timed_event
        batch = self._batch or DeviceBatch(self._gpus[device], self._layout, self._gpu_codec)
        repeated = {start for start, _, key in sample.spans if key in self._prefixes}
        try:
            batch.add(sample, tensors, on_gpu, repeated)
        except torch.OutOfMemoryError:
            self._warn_of_memory()
            return False
        self._batch = batch
        return True

    def _send(self, gpu: "Gpu", transfer: "Transfer") -> None:
        extra = len(transfer) * _SAMPLE_OVERHEAD + transfer.other_bytes
        lease = self._memory.take(transfer.host_bytes, extra, gpu.pin)
        await_copy = transfer.start(lease.buffer)

        def receive() -> Iterator[Sample | Reject]:
            with self._copying:
                await_copy()
            for sample, summaries in transfer.receive():
                yield self._sink.check(sample, summaries)

        received = receive()
        for _ in range(len(transfer)):
            self._sink.add(partial(next, received))
        self._sink.then(lease.release)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Count a wait for the last stage that is busy throughout. The earlier ones wait for it."""
        storing, copying = self._sink.storing, self._copying
        with self._timeline.pause("encode"):
            started, stored, copied = perf_counter(), storing.seconds, copying.seconds
            yield
            waited = perf_counter() - started
            stored, copied = storing.seconds - stored, copying.seconds - copied
            if stored > (1 - _SPARE_SHARE) * waited:
                self._timeline.charge("storage", waited)
            elif copied > (1 - _SPARE_SHARE) * waited:
                self._timeline.charge("copy", waited)

    def _warn_of_memory(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._reporter.warn(
                "The GPU has no room for a copy of a forward's values, so it waits while they go "
                "to the host. The cache is the same, but the capture is slower."
            )

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._memory.fail(self._failure)


def quantising_place() -> str:
    """Return where the user wants a lossy codec's first stage to run, or "" for the default."""
    place = os.environ.get(_QUANTISE_SETTING, "")
    if place not in ("", "gpu", "host"):
        raise UsageError(f"{_QUANTISE_SETTING}={place}: set it to gpu or host, or unset it.")
    return place
