"""Checks that a producer writes samples in the planned order."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from speccache.errors import UsageError
from speccache.writing.prompts import Prompt

#: Gets the token ids of a prompt's generated response, or None if it has none.
OnDone = Callable[[Sequence[int] | None], None]


class _Awaited(NamedTuple):
    prompt: Prompt
    on_done: OnDone
    next_steps: list[Callable[[], object]]


class WriteOrder:
    """Queues the prompts handed out, and between them the steps that begin and end their shards."""

    def __init__(self) -> None:
        self._queue: deque[_Awaited] = deque()

    def hand_out(self, prompt: Prompt, on_done: OnDone) -> None:
        self._queue.append(_Awaited(prompt, on_done, []))

    def then(self, step: Callable[[], object]) -> None:
        """Run the step once the prompts handed out before it are done."""
        if self._queue:
            self._queue[-1].next_steps.append(step)
        else:
            step()

    def advance(self, response: Sequence[int] | None) -> None:
        """Count the prompt that was due as done."""
        _, on_done, steps = self._queue.popleft()
        for step in steps:
            step()
        on_done(response)

    def require_due(self, prompt: Prompt) -> None:
        if not self._queue or self._queue[0].prompt is not prompt:
            awaited = f"sample {self._queue[0].prompt.id!r}" if self._queue else "no sample"
            raise UsageError(
                f"Got sample {prompt.id!r} where {awaited} was due. Write each prompt object "
                "that batches() yields once, in order."
            )

    def require_all_done(self) -> None:
        if self._queue:
            due = self._queue[0].prompt
            raise UsageError(f"Sample {due.id!r} was neither written nor rejected.")
