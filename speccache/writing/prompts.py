"""What goes into a capture: prompts, the rows that could not become one, and their source."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from speccache.errors import SpeccacheError
from speccache.format.description import Reject
from speccache.format.target import TokenizerInfo
from speccache.reporting import Reporter

#: The reason of every reject for a TurnError. These do not count towards `max_reject_rate`.
TURN_LEFT_OUT = "the turn cannot follow the earlier answers"


class TurnError(SpeccacheError):
    """A later turn cannot follow the answers that the target wrote. The message says why."""


@dataclass(frozen=True)
class Turn:
    """A prompt's position in a conversation whose answers the target writes one after another.

    A source yields a conversation's prompts together and in order. From turn 2 on their tokens
    only stand in for those that `PromptSource.next_prompt` gives during the capture.
    """

    #: The same for a conversation's turns, and higher for each later conversation.
    conversation: int
    #: From 1.
    number: int
    #: The most tokens that the earlier answers are expected to add to the prompt.
    answer_tokens: int = 0
    #: Whatever `next_prompt` needs, so that a resume reads no data.
    state: str = ""


@dataclass(frozen=True, eq=False)
class Prompt:
    """A sample before the target has seen it. Both arrays have one entry per token."""

    id: str
    input_ids: NDArray[np.integer]
    loss_mask: NDArray[np.bool_]
    _: KW_ONLY
    source: str = ""
    #: Facts to keep in the sample's record, such as `finish_reason`.
    attributes: Mapping[str, JsonValue] = field(default_factory=dict)
    #: Above 0, the target writes the answer: up to this many tokens, which are all supervised.
    max_new_tokens: int = 0
    turn: Turn | None = None

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def planned_length(self) -> int:
        return len(self) + self.max_new_tokens + (self.turn.answer_tokens if self.turn else 0)

    @property
    def turn_number(self) -> int:
        return self.turn.number if self.turn else 1


@dataclass(frozen=True, eq=False)
class Completion:
    """The answer that the target wrote for a prompt, and the values of both together."""

    token_ids: Sequence[int]
    finish_reason: Literal["stop", "length"]
    values: Mapping[str, Any]


@dataclass(frozen=True)
class SourceReport:
    """What a source noticed on its pass over the data. Equal inputs must give an equal report."""

    counts: Mapping[str, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


class PromptSource(ABC):
    """Prompts that can say what they are without being read, so a resume reads none of them."""

    #: Where the data came from, for people. A moved path is the same data. Under "row_parser" a
    #: source may give its version: a resume under another one reads the rows again, and compares.
    origin: Mapping[str, str] = {}
    tokenizer: TokenizerInfo | None = None

    @abstractmethod
    def identify(self, pinned: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
        """Return everything that decides the prompts, by name. Called before `read`.

        `pinned` is the identity of the cache being resumed, and empty for a new one. A value
        that the source would otherwise choose afresh, such as today's date, is taken from it.
        """

    @abstractmethod
    def read(self, reporter: Reporter) -> Iterator[Prompt | Reject]:
        """Yield the prompts and the rejected rows in the data's order, in bounded memory."""

    def next_prompt(self, planned: Prompt, answers: Sequence[Sequence[int]]) -> Prompt:
        """Return a later turn's prompt, given the token ids of each earlier answer.

        Raise TurnError if there is none. Called after `identify`, on any rank.
        """
        raise NotImplementedError(f"{type(self).__name__} gives turns, but no next_prompt().")

    def report(self) -> SourceReport:
        """Describe the pass that `read` has finished."""
        return SourceReport()

    def tokenizer_json(self) -> str | None:
        """Return the tokenizer in the `tokenizers` library's format, to be kept in the cache."""
        return None
