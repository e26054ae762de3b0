"""The interface of a producer: the one part of a capture that knows an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue

from speccache.format.description import Reject
from speccache.format.target import TokenizerInfo
from speccache.reporting import Reporter
from speccache.writing.prompts import Completion, Prompt
from speccache.writing.recipe import Recipe

if TYPE_CHECKING:
    from speccache.reading.head import Head


class Producer(ABC):
    """Turns token ids into tensors. Making one must be cheap: a dry run does it, and no more."""

    recipe: Recipe
    #: The prompt source's tokenizer, set before `load`: its size and its stop tokens.
    tokenizer: TokenizerInfo | None = None

    #: Whether the ranks compute together, so that all load the model if any has work.
    collective: bool = False
    #: Whether to call `stream` in place of `forward` for each batch.
    looks_ahead: bool = False

    def resume(self, pinned: Mapping[str, JsonValue]) -> None:  # noqa: B027
        """Gets the identity of the cache being resumed, and may change `recipe` to follow it.

        That is for choices which the producer makes by itself. Called first, if there is a plan.
        """

    def check(self, reporter: Reporter) -> None:  # noqa: B027
        """Raise PreflightError if something outside, such as a server, is unfit.

        Called in a dry run too, before any data is read, unless the cache is complete.
        """

    def load(self) -> None:  # noqa: B027
        """Load the weights, or connect. Called once, and only on a rank that has work."""

    def check_memory(self, prompts: Iterable[Prompt]) -> None:  # noqa: B027
        """Gets all of this rank's prompts after `load`, so as to try the longest before any."""

    @abstractmethod
    def forward(self, batch: Sequence[Prompt]) -> Iterable[Mapping[str, Any] | Completion | Reject]:
        """Give each prompt's values by field, in order. They may depend on this batch alone.

        Only a prompt with `max_new_tokens` gets an answer: a window gives a kept one as tokens.
        """

    def stream(
        self, prompts: Iterable[Prompt]
    ) -> Iterable[Mapping[str, Any] | Completion | Reject]:
        """As `forward`, for all of this rank's prompts. It may take many before it gives one.

        It is called once, or again whenever a later turn has to wait for an earlier answer.
        """
        raise NotImplementedError(f"{type(self).__name__} looks ahead, but defines no stream().")

    def head(self) -> "Head":
        """Return the target's embedding, norm and head. Called if the recipe has head_bytes."""
        raise NotImplementedError(f"{type(self).__name__} sets head_bytes, but defines no head().")

    def read_head(self) -> "Head":
        """Return what `head` does, with no `load` before it. Override this to read less."""
        self.load()
        return self.head()

    def useful_share(self) -> float:
        """Return the share of the time in `forward` so far that was not a wait for other ranks."""
        return 1.0

    def idle(self) -> bool:
        """Called while a window is full. A collective producer serves one step of the others here.

        Return whether any other rank is at work.
        """
        return False

    def finish(self) -> None:  # noqa: B027
        """Called after this rank's last batch. A collective producer serves the others here."""

    def close(self) -> None:  # noqa: B027
        """Release the model. Called before this rank waits for the others."""
