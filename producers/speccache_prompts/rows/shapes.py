"""What a row holds, told by its columns: token ids, a conversation, or plain text."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from speccache_prompts.faults import BadRow
from speccache_prompts.rows.keys import Keys, same
from speccache_prompts.rows.media import refuse_media, refuse_media_value
from speccache_prompts.rows.messages import (
    Message,
    decoded,
    is_answer,
    is_switch,
    kind_of,
    parse_message,
    reasoning_in,
    to_json,
)
from speccache_prompts.rows.pairs import ANSWER_COLUMNS, answer_messages, paired_messages
from speccache_prompts.rows.tokens import Tokens, parse_tokens

MAX_MESSAGES = 10_000
_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
_LOOSE_REASONING_COLUMNS = ("reasoning", "thinking")
_ONE_WORD = re.compile(r"\s*[\w./-]{1,24}\s*", re.ASCII)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    #: The row's own variables for the template.
    options: dict[str, Any] = field(default_factory=dict)


Row = Tokens | Conversation | str


def parse_row(columns: Keys, *, needs_answer: bool = True) -> Row:
    """Without `needs_answer`, the row is a prompt: a last answer, if any, is left out."""
    refuse_media(columns.values)
    row = _shape(columns, needs_answer=needs_answer)
    for name in columns.unread():
        refuse_media_value(name, columns.values[name])
    return row


def _shape(columns: Keys, *, needs_answer: bool) -> Row:
    if "input_ids" in columns and "loss_mask" in columns:
        return parse_tokens(columns, needs_answer=needs_answer)
    listed = _listed_messages(columns, needs_answer=needs_answer)
    if given := listed or paired_messages(columns, needs_answer=needs_answer):
        return _conversation(given, columns, listed=bool(listed), needs_answer=needs_answer)
    if "input_ids" in columns:
        return parse_tokens(columns, needs_answer=needs_answer)
    if "text" in columns:
        if not isinstance(text := columns.take("text"), str):
            raise BadRow("the 'text' column is not text", f"it is {kind_of(text)}")
        return text
    raise BadRow(
        "the row has none of the known columns (messages, conversations, prompt and response, "
        "instruction and output, text, input_ids and loss_mask)",
        f"it has {', '.join(sorted(columns.values)) or 'none'}",
    )


def _listed_messages(columns: Keys, *, needs_answer: bool) -> list[Any] | None:
    if (name := columns.first(*_MESSAGE_COLUMNS)) is None:
        return None
    messages = decoded(columns.take(name), f"the {name!r} column")
    if not isinstance(messages, list):
        raise BadRow(f"the {name!r} column is not a list", f"it is {kind_of(messages)}")
    if not messages:
        raise BadRow("the conversation is empty")
    if needs_answer and columns.filled(*ANSWER_COLUMNS) and not is_answer(messages[-1]):
        return messages + answer_messages(columns)
    return messages


def _conversation(
    given: list[Any], columns: Keys, *, listed: bool, needs_answer: bool
) -> Conversation:
    if len(given) > MAX_MESSAGES:
        raise BadRow(f"the conversation has more than the limit of {MAX_MESSAGES:,} messages")
    end = len(given)
    # Dropped before it is parsed: a fault in an answer that is replaced costs no row.
    while not needs_answer and end and is_answer(given[end - 1]):
        end -= 1
    messages = [parse_message(message) for message in given[:end]]
    if needs_answer:
        _describe_last_answer(messages, columns, listed=listed)
    elif any(message.role == "user" and not message.is_empty for message in messages):
        columns.ignore(*ANSWER_COLUMNS, "reasoning_content", "finish_reason")
    else:
        raise BadRow("the conversation has no question")
    if prompt := columns.take_agreed(*_SYSTEM_COLUMNS):
        system = parse_message({"role": "system", "content": prompt})
        if messages[0].role != "system":
            messages.insert(0, system)
        elif not same(messages[0].content, system.content):
            raise BadRow("the row has two different system prompts, as a column and a message")
    return Conversation(messages, _tools(columns.take("tools", "functions")), _options(columns))


def _describe_last_answer(messages: list[Message], columns: Keys, *, listed: bool) -> None:
    """Move what the columns say of the last answer into it."""
    answers = [place for place, message in enumerate(messages) if message.role == "assistant"]
    if not answers:
        return
    answer = messages[answers[-1]]
    for name in columns.filled("reasoning_content", *_LOOSE_REASONING_COLUMNS):
        value, loose = columns.values[name], name in _LOOSE_REASONING_COLUMNS
        # One word is a setting or a category, whatever the word.
        if is_switch(value) or (
            loose and (not isinstance(value, str) or _ONE_WORD.fullmatch(value))
        ):
            continue
        reasoning = reasoning_in(value)
        if listed and loose:  # It may as well be a grader's.
            if answer.reasoning.strip() or reasoning.strip() in answer.content:
                continue
            raise BadRow(
                f"the {name!r} column beside messages may or may not be the last answer's; "
                "rename it to 'reasoning_content' if it is, or remove it"
            )
        if answers[-1] < len(messages) - 1:
            raise BadRow(f"the row has {name!r} but ends in no answer; move it into its message")
        if not answer.reasoning.strip():
            answer = replace(answer, reasoning=reasoning, inline=None)
        elif not same(answer.reasoning, reasoning):
            raise BadRow(f"an answer has two different reasonings, one in {name!r}; keep one")
        columns.ignore(name)
    if columns.filled("finish_reason") and answer.finished:
        answer = replace(answer, finish_reason=str(columns.take("finish_reason")))
    messages[answers[-1]] = answer


def _options(columns: Keys) -> dict[str, Any]:
    given: Any = {}
    if columns.filled("chat_template_kwargs"):
        given = decoded(columns.take("chat_template_kwargs"), "'chat_template_kwargs'") or {}
    if not isinstance(given, dict):
        raise BadRow("'chat_template_kwargs' is not an object", f"it is {kind_of(given)}")
    options = {name: value for name, value in given.items() if value is not None}
    if columns.filled("enable_thinking"):
        thinking = columns.take("enable_thinking")
        if options.setdefault("enable_thinking", thinking) != thinking:
            raise BadRow("'enable_thinking' and 'chat_template_kwargs' differ; keep one of them")
    return options


def _tools(given: Any) -> list[dict[str, Any]] | None:
    """Return the tools in OpenAI's form, which is what a server hands to the template."""
    given = decoded(given or [], "the 'tools' column") or []
    tools = []
    for item in given if isinstance(given, list) else [given]:
        tool = decoded(item, "a tool")
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool has no function name")
        if function is tool:
            tool = {"function": {key: value for key, value in tool.items() if key != "type"}}
        tools.append(tool if "type" in tool else {"type": "function", **tool})
    to_json(tools)
    return tools or None
