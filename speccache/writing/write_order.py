"""The order in which a producer owes its samples."""

from collections import deque
from collections.abc import Callable, Iterable

from speccache.errors import UsageError
from speccache.writing.prompts import Prompt


class WriteOrder:
    """The prompts handed out, and between them the steps that begin and end their shards."""

    def __init__(self) -> None:
        self._awaited: deque[Prompt | Callable[[], object]] = deque()

    def hand_out(self, prompts: Iterable[Prompt]) -> None:
        self._awaited.extend(prompts)

    def then(self, step: Callable[[], object]) -> None:
        """Take the step once the prompts handed out before it are done."""
        self._awaited.append(step)
        self._take_steps()

    def advance(self) -> None:
        """Count the prompt that was due as done."""
        self._awaited.popleft()
        self._take_steps()

    def require_due(self, prompt: Prompt) -> None:
        if (due := self._due) is not prompt:
            awaited = "no sample" if due is None else f"sample {due.id!r}"
            raise UsageError(
                f"Got sample {prompt.id!r} where {awaited} was due. Write each prompt object "
                "that batches() yields once, in order."
            )

    def require_all_done(self) -> None:
        if (due := self._due) is not None:
            raise UsageError(f"Sample {due.id!r} was neither written nor rejected.")

    @property
    def _due(self) -> Prompt | None:
        return next((entry for entry in self._awaited if isinstance(entry, Prompt)), None)

    def _take_steps(self) -> None:
        while self._awaited and not isinstance(step := self._awaited[0], Prompt):
            self._awaited.popleft()
            step()
