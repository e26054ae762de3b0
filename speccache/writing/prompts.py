"""What goes into a capture: prompts, the rows that could not become one, and their source."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from speccache.format.description import Reject
from speccache.format.target import TokenizerInfo
from speccache.reporting import Reporter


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

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def planned_length(self) -> int:
        return len(self) + self.max_new_tokens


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

    #: Where the data came from, for people. A moved path is the same data.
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

    def report(self) -> SourceReport:
        """Describe the pass that `read` has finished."""
        return SourceReport()

    def tokenizer_json(self) -> str | None:
        """Return the tokenizer in the `tokenizers` library's format, to be kept in the cache."""
        return None
