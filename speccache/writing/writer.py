"""The Writer, through which every capture, conversion and salvage writes its cache."""

import contextlib
import os
import shlex
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from pydantic import JsonValue

from speccache.errors import (
    DamagedCacheError,
    DamagedFileError,
    UsageError,
    explaining_stops,
)
from speccache.format.codec import Codec
from speccache.format.description import Reject
from speccache.format.documents import Manifest, Plan
from speccache.format.limits import MAX_TEXT_LENGTH
from speccache.reporting import Reporter, terms
from speccache.storage import open_store
from speccache.writing import finish
from speccache.writing.job import Job, Rewrite
from speccache.writing.later_turns import Conversations, planned_batches
from speccache.writing.pipeline import Pipeline, quantising_place
from speccache.writing.planning import Planner
from speccache.writing.preflight import Preflight
from speccache.writing.prompts import TURN_LEFT_OUT, Completion, Prompt, PromptSource, TurnError
from speccache.writing.publisher import ShardHooks
from speccache.writing.ranks import Rank
from speccache.writing.recipe import Recipe
from speccache.writing.runs import RunLog
from speccache.writing.window.budget import Window
from speccache.writing.window.capture import HOW_TO_FIX
from speccache.writing.window.summaries import Recapture
from speccache.writing.write_order import WriteOrder

if TYPE_CHECKING:
    from speccache.reading.head import Head


class Writer:
    """Plans a cache, hands out the prompts that it still lacks, and publishes their values.

        with Writer(folder, prompts, recipe) as writer:
            for batch in writer.batches():
                for prompt in batch:
                    writer.write(prompt, {"last_hidden": compute(prompt.input_ids)})

    Every rank of a job runs the same lines, and leaves the block once the cache is complete.
    After any interruption they resume it.

    Args:
        path: The cache's folder or URL: new, empty, or holding the same capture.
        prompts: A source, or any iterable of prompts and rejects.
        recipe: What will be written for each prompt, and what decides it.
        codec: `raw`, `lossless`, `int8`, `compact`, or `compact` with an error, as `compact:2%`.
        seed: Shuffle the samples with this seed.
        shard_tokens: Tokens per shard. By default from the cache's size.
        max_reject_rate: Stop when a larger share of the samples is rejected.
        max_bytes: Refuse to plan a larger cache, and stop one that outgrows its estimate.
        window: Keep at most so many bytes of shards, for trainers that follow. `batches` then
            pauses while the window is full, and gives a shard's prompts again after its eviction.
        epochs: With a window, how many the trainers read. By default one.
        stall_timeout: Seconds without progress by any rank, after which waiting ranks give up.
        reporter: Gets notes, warnings and progress.
        on_preflight: Called on rank 0 with the plan's figures, before anything is published.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        prompts: PromptSource | Iterable[Prompt | Reject],
        recipe: Recipe,
        *,
        codec: str | Codec = "raw",
        seed: int | None = None,
        shard_tokens: int | None = None,
        max_reject_rate: float = 0.05,
        max_bytes: int | None = None,
        window: int | None = None,
        epochs: int | None = None,
        stall_timeout: float = 1800,
        reporter: Reporter | None = None,
        on_preflight: Callable[[Preflight], None] = lambda preflight: None,
        # The rest is not public. `Job` explains the first two.
        rewrite: Rewrite | None = None,
        shards_verified: bool = False,
        # The capture's settings, which runs/ records for a later repair.
        _settings: Mapping[str, JsonValue] | None = None,
        # The command that starts the capture again, for the trainers that follow it.
        _command: str | None = None,
        _lockstep: bool = False,
    ) -> None:
        if (
            (shard_tokens is not None and not 1 <= shard_tokens < 2**53)
            or not 0 <= max_reject_rate <= 1
            or stall_timeout <= 0
        ):
            raise UsageError(
                "shard_tokens must be from 1 to 2**53 - 1, stall_timeout positive, and "
                "max_reject_rate from 0 to 1."
            )
        quantising_place()  # Refuses a mistyped setting before anything is written.
        if epochs is not None and window is None:
            raise UsageError(
                "--epochs has no effect without --window: a whole cache serves any number."
            )
        if max_bytes is not None and window is not None:
            raise UsageError("--window limits the shards on disk. Leave out --max-bytes.")
        self._store = open_store(path)
        rank = Rank.find()
        self._job = Job(
            store=self._store,
            planner=Planner(
                self._store.name, prompts, recipe, seed, shard_tokens, Codec.parse(codec), window
            ),
            rank=rank,
            log=RunLog(self._store, rank, recipe.environment, stall_timeout, _settings),
            reporter=reporter or Reporter(),
            max_reject_rate=max_reject_rate,
            max_bytes=max_bytes,
            rewrite=rewrite,
            shards_verified=shards_verified,
            window=None if window is None else Window(window, 1 if epochs is None else epochs),
            lockstep=_lockstep,
        )
        if _command is not None:
            self._job.log.note(command=_command)
        self._has_peers = rank.world_size > 1
        self._timeline = self._job.log.timeline
        self._on_preflight = on_preflight
        self._plan: Plan | None = None
        self._manifest: Manifest | None = None
        self._own_shards: deque[int] = deque()
        self._write_order = WriteOrder()
        #: The prompts that are out, and that their shard's first capture has rejected.
        self._rejected_before: dict[Prompt, Reject] = {}
        self._tokens_done = 0

    def preview(self) -> Preflight:
        """Make the checks that entering would make, and write nothing."""
        with self._explaining():
            return self._job.preview()

    def __enter__(self) -> Self:
        if self._plan is not None:
            raise UsageError("A Writer is entered once. Make a new one to resume.")
        job = self._job
        with self._explaining():
            self._plan = plan = job.start(self._on_preflight)
        missing, windowed = job.missing_shards(plan), job.windowed
        self._own_shards.extend(() if plan.has_window else job.own_shards(plan, missing))
        self._tokens_done = plan.totals.tokens - sum(plan.shards[n].tokens for n in missing)
        hooks = ShardHooks(
            finished=lambda shard: job.note_published(shard.header.number, shard.size)
        )
        try:
            if windowed:
                every_shard = range(len(plan.shards))
                self._pipeline = Pipeline(job, plan, every_shard, windowed.hooks, cached=True)
            else:
                self._pipeline = Pipeline(job, plan, self._own_shards, hooks)
        except BaseException as error:
            job.stop(error)
            raise
        self._captures = bool(missing) and not windowed
        #: Whether any rank of the job had work when this one entered.
        self.job_has_work = bool(missing or windowed) or job.lacks_head(plan)
        return self

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            raise UsageError("Enter the Writer first: `with Writer(...) as writer:`.")
        return self._plan

    @property
    def manifest(self) -> Manifest:
        """That of a window which has ended has the planned counts, and the plan's id as digest."""
        if self._manifest is None:
            raise UsageError("There is no manifest until the `with` block has ended.")
        return self._manifest

    @property
    def needs_head(self) -> bool:
        """Whether this rank must call `write_head`."""
        return self._job.rank.is_rank_zero and self._job.lacks_head(self.plan)

    @property
    def has_work(self) -> bool:
        """Whether this rank needs its model at all."""
        windowed = self._job.windowed
        return self.needs_head or bool(self._own_shards or (windowed and not windowed.is_over))

    def busy(self) -> contextlib.AbstractContextManager[None]:
        """Show waiting ranks that this one is alive through a long step, such as a model's load."""
        return self._job.log.busy()

    def write_head(self, head: "Head") -> None:
        if not self.plan.has_head:
            raise UsageError("The recipe promises no head. Set its head_bytes.")
        with self._explaining(), self.busy():
            finish.publish_head(self._store, head, self.plan.fields)

    def pending_prompts(self) -> Iterator[Prompt]:
        """Yield the prompts that `batches` has yet to give, for a look ahead of the work.

        With a window those are not known, and it yields the shard of the longest sample.
        """
        with self._explaining():
            windowed = self._job.windowed
            numbers = [windowed.longest_shard()] if windowed else list(self._own_shards)
        for number in numbers:
            with self._explaining():
                entries = self._job.read_entries(self.plan, number)
            yield from (entry for entry in entries or () if isinstance(entry, Prompt))

    def batches(
        self, *, ahead: bool = False, on_idle: Callable[[], bool] = lambda: False
    ) -> Iterator[list[Prompt]]:
        """Yield this rank's unpublished prompts, grouped by the plan alone.

        Each prompt of a batch must be written or rejected, in order, before the next batch.
        With `ahead`, later batches may be taken first, up to an empty one: the next prompts then
        need the answers to those that have been given.

        `on_idle` is called while a window is full, and again at once if it returns True.
        """
        plan = self.plan
        self._write_order.require_all_done()
        self._timeline.start()
        for number in self._shards(on_idle):
            if number is None:
                if ahead:  # The shards under way must be written, or the window never moves on.
                    yield []
                    self._write_order.require_all_done()
                continue
            self._report_progress()
            with self._explaining(), self._timeline.pause("storage"):
                entries = self._job.read_entries(plan, number)
            if entries is None:
                self._tokens_done += plan.shards[number].tokens
            else:
                rejects = [entry for entry in entries if isinstance(entry, Reject)]
                prompts = [entry for entry in entries if isinstance(entry, Prompt)]
                limit = earlier = None
                if windowed := self._job.windowed:
                    with self._explaining(), self._timeline.pause("storage"):
                        earlier = Recapture.of(self._store, plan, number, prompts)
                    limit = windowed.limit_of(number)
                begin = partial(self._pipeline.begin, number, rejects, prompts, limit)
                self._write_order.then(partial(self._submit, begin))
                conversations = Conversations(self._job.planner.source)
                for planned in planned_batches(prompts, plan.forward_tokens):
                    if not (earlier or all(map(conversations.is_ready, planned))):
                        yield []
                        self._write_order.require_all_done()
                    if batch := self._hand_out(planned, conversations, earlier):
                        self._write_order.then(partial(self._submit, self._pipeline.flush))
                        yield batch
                    if not ahead:
                        self._write_order.require_all_done()
                self._write_order.then(partial(self._submit, self._pipeline.publish))
            if not self._job.windowed:
                self._write_order.then(partial(self._own_shards.remove, number))

    def write(
        self,
        prompt: Prompt,
        values: Mapping[str, Any] | Completion,
        attributes: Mapping[str, JsonValue] | None = None,
    ) -> None:
        """Queue a copy of a sample's values: tensors on any device, or arrays, by field.

        A sample with NaN, Inf or dead hidden states is listed as rejected instead. `attributes` are
        kept in the sample's record. A prompt with `max_new_tokens` takes a Completion. CUDA tensors
        are copied in the order of the current stream, on which they may then be changed.
        """
        from speccache.writing.sample_values import complete, join_attributes

        self._write_order.require_due(prompt)
        if prompt in self._rejected_before:
            return self.reject(prompt, "")
        sample, answer = prompt, None
        if isinstance(values, Completion):
            sample, answer, values = complete(prompt, values), values.token_ids, values.values
        elif prompt.max_new_tokens:
            raise UsageError(f"Sample {prompt.id!r} awaits a generated answer: write a Completion.")
        facts = join_attributes(sample, attributes or {})
        self._submit(partial(self._pipeline.add, sample, values, facts))
        self._write_order.advance(answer)

    def reject(self, prompt: Prompt, reason: str, detail: str = "") -> None:
        """List a sample as rejected. It counts towards `max_reject_rate`."""
        self._write_order.require_due(prompt)
        if before := self._rejected_before.pop(prompt, None):
            self._repeat_reject(before)
        else:
            self._submit_reject(prompt, reason, detail)
        self._write_order.advance(None)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is not None:
                self._timeline.drop_events()
            # Also after an error: a shard whose last sample is in the queue is not lost.
            self._pipeline.close()
            if error is None:
                with self._explaining():
                    self._pipeline.raise_failure()
                    if self.has_work:
                        task = "call write_head" if self.needs_head else "write all of batches()"
                        raise UsageError(
                            f"The cache is incomplete: the `with` block did not {task}."
                        )
                    with self._timeline.pause("ranks" if self._has_peers else "storage"):
                        self._manifest = self._job.complete(self.plan, self._report_progress)
                    self._timeline.stop()
                    self._tokens_done = self.plan.totals.tokens
                    self._report_progress()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._job.stop(error)

    def _shards(self, on_idle: Callable[[], bool]) -> Iterator[int | None]:
        """Yield the shards to write, and None before a wait for a window."""
        if (windowed := self._job.windowed) is None:
            with self._explaining():
                yield from self._job.in_turn(self.plan, list(self._own_shards))
            return
        if self.needs_head:
            raise UsageError("With a window, call write_head before batches().")

        def idle() -> bool:
            self._pipeline.raise_failure()
            return on_idle()

        with self._explaining():
            yield from windowed.shards(idle)

    def _submit(self, task: Callable[[], None]) -> None:
        with self._explaining():
            task()

    def _submit_reject(self, prompt: Prompt, reason: str, detail: str) -> None:
        reject = Reject(
            id=prompt.id,
            reason=reason[:MAX_TEXT_LENGTH],
            detail=detail[:MAX_TEXT_LENGTH],
            stage="forward",
        )
        self._submit(partial(self._pipeline.reject, reject))

    def _repeat_reject(self, reject: Reject) -> None:
        self._submit(partial(self._pipeline.reject, reject, is_repeat=True))

    def _hand_out(
        self, planned: list[Prompt], conversations: Conversations, earlier: Recapture | None
    ) -> list[Prompt]:
        batch = []
        for entry in planned:
            done = partial(self._count_done, conversations, entry)
            if earlier and (reject := earlier.reject_of(entry)):
                # Where it can, it runs again, so that its forward has the same shape.
                if entry.max_new_tokens:
                    self._write_order.then(partial(self._repeat_reject, reject))
                    self._write_order.then(partial(done, None))
                    continue
                self._rejected_before[entry] = reject
            try:
                prompt = earlier.prompt_of(entry) if earlier else conversations.prompt(entry)
            except TurnError as error:
                self._write_order.then(
                    partial(self._submit_reject, entry, TURN_LEFT_OUT, str(error))
                )
                self._write_order.then(partial(done, None))
            else:
                self._write_order.hand_out(prompt, done)
                batch.append(prompt)
        return batch

    def _count_done(
        self, conversations: Conversations, planned: Prompt, answer: Sequence[int] | None
    ) -> None:
        conversations.record(planned, answer)
        self._tokens_done += planned.planned_length
        self._job.log.count(samples=1, tokens=planned.planned_length)
        self._report_progress()

    def _report_progress(self) -> None:
        if self._job.rank.is_rank_zero and self._captures:
            total = self.plan.totals.tokens
            done = min(total, self._tokens_done + self._job.log.peer_tokens)
            unit = "planned tokens" if self.plan.generates else "tokens"
            if spent := self._timeline.seconds():
                self._job.reporter.time_spent(spent)
            self._job.reporter.progress("capture", done, total, unit)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Add to file and disk errors the remedy that fits a capture."""
        try:
            with explaining_stops(f"The {terms().work} into {self._store.name}"):
                yield
        except DamagedFileError as error:
            if self._job.window:
                raise DamagedCacheError(f"{self._store.name}/{error}. {HOW_TO_FIX}") from None
            raise DamagedCacheError(
                f"{self._store.name}/{error}. Run `speccache repair "
                f"{shlex.quote(self._store.name)}`: it keeps all that is intact."
            ) from None
