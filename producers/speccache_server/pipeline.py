"""Requests that run in the background while the caller takes their results in order."""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class RequestPipeline:
    """An event loop in a thread. Unlike a pool of threads, it can cancel its requests at once."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="speccache-requests", daemon=True
        )
        self._thread.start()
        self._tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def map(
        self,
        work: Callable[[Item], Coroutine[Any, Any, Result]],
        items: Iterable[Item],
        *,
        share: Callable[[Item], float],
    ) -> Iterator[Result]:
        """Yield the results in order, with backpressure.

        The shares of the items that have started and not been yielded sum to at most 1. An item
        with a larger share runs alone.
        """
        pending: deque[tuple[Future[Result], float]] = deque()
        used = 0.0

        async def tracked(item: Item) -> Result:
            self._tasks.update(filter(None, [asyncio.current_task()]))
            return await work(item)

        for item in items:
            needed = share(item)
            while pending and (used + needed > 1 or pending[0][0].done()):
                used -= pending[0][1]
                yield pending.popleft()[0].result()
            pending.append((asyncio.run_coroutine_threadsafe(tracked(item), self._loop), needed))
            used += needed
        while pending:
            yield pending.popleft()[0].result()

    def close(self, last: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Cancel all work, and then run `last`."""

        async def end() -> None:
            # Our tasks go first, so that the HTTP library can finish the tasks that it has made.
            await _cancel(set(self._tasks))
            await _cancel(asyncio.all_tasks() - {asyncio.current_task()})
            await self._loop.shutdown_default_executor()
            await last()
            await self._loop.shutdown_asyncgens()

        try:
            self.run(end())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
