"""Syncs or uploads finished shards, several at a time, while the next is written."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from speccache.format.description import Reject, SampleRecord, ShardHeader
from speccache.storage import StagedFile, Store
from speccache.writing.background import start_thread

#: One shard is being written, and the others are being published.
MAX_STAGED_SHARDS = 5


@dataclass(frozen=True)
class FinishedShard:
    """A shard whose bytes are all in its staged file."""

    header: ShardHeader
    records: Sequence[SampleRecord]
    rejects: Sequence[Reject]
    size: int
    staged: StagedFile


@dataclass(frozen=True)
class ShardHooks:
    """What runs for each shard. An error in any of these stops the capture."""

    #: In the order of writing. The shard is published even if this raises, but no later one is.
    finished: Callable[[FinishedShard], None] = lambda shard: None
    #: These two run in the shard's own thread, beside those of other shards.
    before_publishing: Callable[[FinishedShard], None] = lambda shard: None
    after_publishing: Callable[[FinishedShard], None] = lambda shard: None


def count_staged_shards(store: Store, shard_bytes: int, local_ranks: int) -> int:
    """Return how many shards a rank may stage. Beyond one, a node's ranks take half the room."""
    room = store.staging_room()
    if room is None:
        return MAX_STAGED_SHARDS
    return max(1, min(MAX_STAGED_SHARDS, room // (2 * local_ranks * max(1, shard_bytes))))


class Publisher:
    def __init__(
        self,
        staged_shards: int,
        hooks: ShardHooks,
        on_published: Callable[[], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._room = threading.Semaphore(staged_shards)
        self._hooks = hooks
        self._on_published = on_published
        self._on_failure = on_failure
        self._threads: list[threading.Thread] = []
        self._failure: BaseException | None = None

    def await_room(self) -> None:
        """Wait until one more shard may be staged."""
        self._room.acquire()
        if self._failure is not None:
            raise self._failure

    def publish(self, shard: FinishedShard) -> None:
        """Take over a shard's staged file, and return at once."""
        try:
            thread = start_thread("speccache-publisher", lambda: self._publish(shard))
        except BaseException:
            shard.staged.close()
            raise
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        self._hooks.finished(shard)

    def close(self) -> None:
        """Wait for the shards that are under way."""
        for thread in self._threads:
            thread.join()

    def _publish(self, shard: FinishedShard) -> None:
        try:
            with shard.staged:
                self._hooks.before_publishing(shard)
                shard.staged.publish()
            self._on_published()
            self._hooks.after_publishing(shard)
        except BaseException as error:
            self._failure = self._failure or error
            self._on_failure(error)
        finally:
            self._room.release()
