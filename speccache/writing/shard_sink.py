"""Takes a rank's samples from host memory to published shards, in background threads.

One thread goes through the samples in order, rejects the invalid ones, and starts the workers on
the others. A second appends the results to the shard's file, in the same order. A thread for each
finished shard publishes it. A failure in one stage lets the later stages finish what they have.
"""

import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from speccache.errors import CaptureError
from speccache.format.description import Reject
from speccache.format.documents import Plan
from speccache.format.fields import columns_of
from speccache.format.hashing import column_hashes
from speccache.format.values import find_invalid_value
from speccache.reporting import Reporter, terms
from speccache.storage import Store
from speccache.threads import LEAST_THREADED_BYTES, ThreadPool
from speccache.writing.background import BackgroundQueue, avoid_preempting
from speccache.writing.coded_shard import CodedShardWriter
from speccache.writing.publisher import Publisher, ShardHooks
from speccache.writing.reject_limit import RejectLimit
from speccache.writing.runs import RunLog
from speccache.writing.shard_writer import Append, Sample, ShardWriter, Values
from speccache.writing.timing import Stopwatch

_WARNED_REJECTS = 10


class ShardSink:
    """The producer's thread queues work here, and waits only at the end."""

    def __init__(
        self,
        store: Store,
        plan: Plan,
        limit: RejectLimit,
        log: RunLog,
        reporter: Reporter,
        *,
        hooks: ShardHooks,
        threads: int,
        staged_shards: int,
        cached: bool,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._store = store
        self._plan = plan
        self._columns = columns_of(plan.fields)
        self._limit = limit
        self._reporter = reporter
        self._cached = cached
        self._rejected = 0
        self._is_closed = False
        self._on_failure = on_failure
        # Encoders that ran far ahead of the file would fill fresh memory with blocks.
        self._encoder_turns = threading.Semaphore(2 * threads + 2)
        #: The shard of the caller's samples, and the one whose file is open.
        self._shard: ShardWriter
        self._open_shard: ShardWriter | None = None
        #: The time in which the file's thread has not waited for a sample.
        self.storing = Stopwatch()
        self._workers = ThreadPool(threads, "speccache-encoder", initializer=avoid_preempting)
        self._publisher = Publisher(staged_shards, hooks, partial(log.count, shards=1), on_failure)
        self._file_queue = BackgroundQueue("speccache-writer", self._fail_file)
        try:
            self._sample_queue = BackgroundQueue("speccache-dispatcher", on_failure)
        except BaseException:
            self._file_queue.close()
            raise

    def begin(self, number: int, input_rejects: list[Reject], limit: int | None) -> None:
        kind = ShardWriter if self._plan.codec.name == "raw" else CodedShardWriter
        self._shard = kind(self._plan, number, self._workers)
        self.then(partial(self._open, self._shard, input_rejects, limit))

    def check(self, sample: Sample, summaries: Values | None = None) -> Sample | Reject:
        """Return a reject for a sample that no cache may hold. `summaries` stand in for columns."""
        vocab_size = self._plan.target.vocab_size if self._plan.target else None
        hashes = {}
        for name, column in self._columns.items():
            if name in sample.screened:
                continue
            rows = sample.values[name]
            checked = (summaries or {}).get(name, rows)
            if invalid := find_invalid_value(column, checked, vocab_size):
                reason = invalid.reason + (" in float16" if column.field.dtype == "float16" else "")
                return Reject(
                    id=sample.prompt.id, reason=reason, detail=invalid.place, stage="forward"
                )
            # While the rows are in the CPU's cache, unless a codec is yet to change them.
            if checked is rows and not (column.hidden and self._plan.codec.lossy):
                hashes[name] = column_hashes(column, rows)
        return dataclasses.replace(sample, hashes=hashes)

    def start_check(self, sample: Sample) -> Callable[[], Sample | Reject]:
        """Check a large sample in a worker. Return what gives the result."""
        unread = (rows for name, rows in sample.values.items() if name not in sample.screened)
        if sum(rows.nbytes for rows in unread) < LEAST_THREADED_BYTES:
            return partial(self.check, sample)
        return self._workers.submit(self.check, sample).result

    def add(self, checked: Callable[[], Sample | Reject]) -> None:
        """Queue a sample or a reject. `checked` may wait for it."""
        self._sample_queue.submit(partial(self._dispatch, self._shard, checked))

    def repeat(self, reject: Reject) -> None:
        """Queue a reject of the shard's first capture, which counted it."""
        self.then(partial(self._shard.reject, reject))

    def publish(self) -> None:
        self.then(partial(self._finish, self._shard))

    def then(self, step: Callable[[], None]) -> None:
        """Run a step in the file's thread, once all that came before is in the file."""
        self._sample_queue.submit(partial(self._file_queue.submit, partial(self._store_by, step)))

    def drain(self) -> None:
        """Wait until all that was queued is in a file. Nothing more can be queued."""
        self._sample_queue.close()
        self._file_queue.close()

    def await_published(self) -> None:
        self._publisher.close()

    def close(self) -> None:
        """Drop the shard that is not finished and, after a second Ctrl-C, what is still queued."""
        self._is_closed = True
        self._stop_dispatching()
        self._file_queue.stop()
        self._workers.shutdown(cancel_futures=True)
        if self._open_shard is not None:
            self._open_shard.close()

    def _dispatch(self, shard: ShardWriter, checked: Callable[[], Sample | Reject]) -> None:
        sample = checked()
        if isinstance(sample, Sample):
            # A wait behind quantised samples would keep the next forward's states on the GPU.
            takes_turn = isinstance(shard, CodedShardWriter) and not sample.quantised
            if takes_turn:
                self._encoder_turns.acquire()
            self._file_queue.submit(partial(self._append, shard.prepare(sample)))
            if takes_turn:
                self._file_queue.submit(self._encoder_turns.release)
            self._limit.accept()
            return
        self._file_queue.submit(partial(shard.reject, sample))
        self._limit.reject(sample)
        self._rejected += 1
        if self._rejected <= _WARNED_REJECTS:
            self._reporter.warn(f"Rejected sample {sample}")
        stop_if_hopeless(self._limit, self._plan)

    def _fail_file(self, error: BaseException) -> None:
        self._on_failure(error)
        self._stop_dispatching()

    def _stop_dispatching(self) -> None:
        self._sample_queue.stop()
        self._encoder_turns.release()

    def _open(self, shard: ShardWriter, input_rejects: list[Reject], limit: int | None) -> None:
        self._publisher.await_room()
        self._open_shard = shard
        shard.open(self._store, cached=self._cached, limit=limit)
        if self._is_closed:  # `close` does not wait for this thread, and found no file to delete.
            shard.close()
        for reject in input_rejects:
            shard.reject(reject)

    def _append(self, prepared: Future[Append]) -> None:
        self._store_by(prepared.result())

    def _finish(self, shard: ShardWriter) -> None:
        self._publisher.publish(shard.finish())

    def _store_by(self, step: Callable[[], None]) -> None:
        with self.storing:
            step()


def stop_if_hopeless(limit: RejectLimit, plan: Plan) -> None:
    if limit.hopeless or limit.reasons.total() / plan.totals.samples > limit.rate:
        remedy = f"Fix the cause (weights, engine or hardware) and give a new {terms().out}."
        if any(field.dtype == "float16" for field in plan.fields):
            remedy += " float16 ends at 65,504: if values leave its range, give --dtype bfloat16."
        raise CaptureError(
            f"{limit.describe()} {remedy} Or, to go on without those samples, run again with a "
            "higher --max-reject-rate."
        )
