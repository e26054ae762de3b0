"""A conversation with slots for the answers that the target writes under --generate-turns all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from pydantic import TypeAdapter

from speccache_prompts.errors import BadRow
from speccache_prompts.rows.conversation import Conversation, Message

# Short, so that it never costs a turn its room, and not empty, which some templates refuse.
_PLACEHOLDER = Message("assistant", "...")
_USE_LAST = "To keep earlier turns as they are, give --generate-turns last"


@dataclass(frozen=True)
class Script:
    #: Up to the last answer, which follows it.
    conversation: Conversation
    #: The positions of the earlier answers among its messages.
    slots: tuple[int, ...]

    @classmethod
    def of(cls, row: Conversation) -> Self:
        messages = list(row.messages)
        last = max((i for i, m in enumerate(row.later_turns) if _is_question(m)), default=-1)
        for index, message in enumerate(row.later_turns):
            if _is_question(messages[-1]) and index <= last:
                messages.append(_PLACEHOLDER)
            messages.append(message)
        if any(message.calls or message.role == "tool" for message in messages):
            raise BadRow(
                "--generate-turns all cannot regenerate a row with tool calls or results, since "
                "the target may make other calls",
                remedy=_USE_LAST,
            )
        # A greeting answers nothing, and an answer with a weight of 0 is given as history.
        first = next(i for i, message in enumerate(messages) if _is_question(message))
        slots = tuple(
            index
            for index in range(first, len(messages) - 1)
            if messages[index].role == "assistant" and messages[index].supervised
        )
        if any(messages[index].prefill for index in slots):
            raise BadRow(
                "--generate-turns all takes a prefill only for the last answer", remedy=_USE_LAST
            )
        script = cls(replace(row, messages=messages, later_turns=()), slots)
        return replace(script, conversation=script.answered([_PLACEHOLDER] * len(slots)))

    def turns(self) -> Iterator[Self]:
        """Yield the part that precedes each answer."""
        messages = self.conversation.messages
        for count, end in enumerate([*self.slots, len(messages)]):
            part = replace(self.conversation, messages=messages[:end])
            yield replace(self, conversation=part, slots=self.slots[:count])

    def answered(self, answers: Sequence[Message]) -> Conversation:
        messages = list(self.conversation.messages)
        for index, answer in zip(self.slots, answers, strict=True):
            messages[index] = answer
        return replace(self.conversation, messages=messages)

    def dumps(self) -> str:
        # A set's order changes from process to process, and the plan hashes this text.
        script = replace(self, conversation=replace(self.conversation, unread=frozenset()))
        try:
            text = _JSON.dump_json(script, exclude_defaults=True).decode()
            if self.loads(text) == script:
                return text
        except ValueError:
            pass
        raise BadRow("the row's tools or template options are not plain JSON")

    @staticmethod
    def loads(text: str) -> "Script":
        return _JSON.validate_json(text)


_JSON = TypeAdapter(Script)


def _is_question(message: Message) -> bool:
    return message.role == "user" and not message.is_empty
