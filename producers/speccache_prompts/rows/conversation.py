"""The typed conversation that every dialect is parsed into."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

#: The finish reason of an answer that ran into a token limit.
LENGTH = "length"


@dataclass(frozen=True)
class ToolCall:
    name: str
    #: As the data has them: an object, or its JSON.
    arguments: dict[str, Any] | str
    id: str | None = None


@dataclass(frozen=True)
class Message:
    """A system prompt, a user's turn, one tool result, or one whole turn of the assistant."""

    role: str
    #: Without the reasoning.
    content: str
    reasoning: str = ""
    #: The content as written, where it held its reasoning between think tags.
    inline: str | None = None
    calls: tuple[ToolCall, ...] = ()
    name: str | None = None
    call_id: str | None = None
    #: A tool result that is a JSON value other than text. `content` is then its JSON.
    value: Any = None
    #: The same message with its Hermes tags left in the text, where it had any. The results that
    #: one message held all share it.
    with_tags: "Message | None" = None
    #: False for an answer with a weight of 0, or the like.
    supervised: bool = True
    #: The spans of `reasoning + content` that are not supervised, in an answer that is.
    masked: tuple[tuple[int, int], ...] = ()
    #: How many characters of `reasoning + content` the prompt supplies, if it begins the answer.
    prefill: int | None = None
    finish_reason: str = ""
    #: Whether the answer was cut before its reasoning ended.
    cut_in_reasoning: bool = False

    @property
    def finished(self) -> bool:
        return self.finish_reason != LENGTH

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning.strip() or self.calls)

    @property
    def has_spans(self) -> bool:
        return bool(self.masked) or self.prefill is not None


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    #: The row's own variables for the template.
    options: dict[str, Any] = field(default_factory=dict)
    #: With --generate, in a row of several user turns and no answers: all after the first question.
    later_turns: tuple[Message, ...] = ()
    #: The keys of messages and parts that hold something and were not read.
    unread: frozenset[str] = frozenset()


@dataclass
class ContentPart:
    """One piece of a message's content."""

    kind: Literal["reasoning", "text", "call", "result"]
    text: str = ""
    call: ToolCall | None = None
    result: Message | None = None
    #: None where the data does not say.
    supervised: bool | None = None


def text_of(parts: Iterable[ContentPart], kind: str | None = None) -> str:
    """Join the texts of the parts, or of those of one kind."""
    return "".join(part.text for part in parts if kind in (None, part.kind))


@dataclass
class Fragment:
    """One message as the data has it. An assistant's turn may be split over several."""

    role: str
    parts: list[ContentPart]
    name: str | None = None
    call_id: str | None = None
    supervised: bool | None = None
    finish_reason: str = ""
    #: The start of an answer, which belongs to the prompt.
    is_prefill: bool = False
    #: Harmony's commentary, which is text only if a tool call follows it.
    is_preamble: bool = False
