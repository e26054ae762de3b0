"""Parsing a row into token ids, a conversation or plain text, as its columns say."""

import re
from dataclasses import dataclass, replace
from typing import Any

from speccache_prompts.errors import IGNORE_COLUMN, USE_GENERATE, BadRow
from speccache_prompts.rows import flags
from speccache_prompts.rows.assemble import assemble, mark_if_cut
from speccache_prompts.rows.conversation import Conversation, Fragment, Message, text_of
from speccache_prompts.rows.dialects import harmony, openai
from speccache_prompts.rows.dialects.pairs import (
    ANSWER_COLUMNS,
    QUESTION_COLUMNS,
    answer_messages,
    paired_messages,
)
from speccache_prompts.rows.dialects.typed_parts import parse_reasoning
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.media import refuse_media, refuse_media_value
from speccache_prompts.rows.messages import PREFILL_KEYS, parse_message, role_of
from speccache_prompts.rows.segments import Segments, parse_segments
from speccache_prompts.rows.tokens import Tokens, parse_tokens
from speccache_prompts.rows.tools import parse_tools
from speccache_prompts.rows.values import decoded, is_blank, kind_of, same

MAX_MESSAGES = 10_000
_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
_OPTION_COLUMNS = ("enable_thinking", "reasoning_effort", "documents")
_ONE_WORD = re.compile(r"\s*[\w./-]{1,24}\s*", re.ASCII)
Content = Tokens | Segments | Conversation | str


@dataclass(frozen=True)
class Row:
    content: Content
    #: How the last answer ended, where the row says so.
    finish_reason: str = ""


def parse_row(columns: Keys, *, needs_answer: bool = True) -> Row:
    """Without `needs_answer`, the row is a prompt: a last answer, if any, is left out."""
    refuse_media(columns.values)
    ending = ""
    if needs_answer:
        ending = flags.outcome(columns, "the row")
        flags.require_trainable(columns)
    else:
        columns.ignore(*flags.STATUS_KEYS, *flags.ENDING_KEYS, *flags.LOSS_KEYS)
    content = _content(columns, ending, needs_answer=needs_answer)
    if needs_answer and not isinstance(content, str):  # Plain text has no answer to label.
        flags.require_desirable(columns)
    for name in columns.unread():
        refuse_media_value(name, columns.values[name])
        flags.refuse_unsupported_column(name, columns.values[name])
    if needs_answer and isinstance(content, Conversation):
        last = next(m for m in reversed(content.messages) if m.role == "assistant")
        ending = last.finish_reason if last.supervised and not last.is_empty else ""
    return Row(content, ending)


def is_message(value: Any) -> bool:
    """Tell a message from a row that has a column such as `from`."""
    if role_of(value) is None:
        return False
    return not Keys(value).filled(*_MESSAGE_COLUMNS, *QUESTION_COLUMNS, "turns", "input_ids")


def _content(columns: Keys, ending: str, *, needs_answer: bool) -> Content:
    if "input_ids" in columns and "loss_mask" in columns:
        return parse_tokens(columns, needs_answer=needs_answer)
    listed = _listed_messages(columns, needs_answer=needs_answer)
    if given := listed or paired_messages(columns, needs_answer=needs_answer):
        if len(given) > MAX_MESSAGES:
            raise BadRow(f"the conversation has more than the limit of {MAX_MESSAGES:,} messages")
        if needs_answer:
            return _answered(given, columns, ending, listed=bool(listed))
        return _prompt(given, columns)
    if "input_ids" in columns:
        return parse_tokens(columns, needs_answer=needs_answer)
    if "text" in columns:
        if not isinstance(text := columns.take("text"), str):
            raise BadRow("the 'text' column is not text", f"it is {kind_of(text)}")
        return text
    if "segments" in columns:
        return parse_segments(columns)
    raise BadRow(
        "the row has none of the known columns (messages, conversations, prompt and response, "
        "instruction and output, text, segments, input_ids and loss_mask)",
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
    for other in columns.filled(*_MESSAGE_COLUMNS)[1:]:
        copy = columns.values[other]
        if isinstance(copy, list) and _texts(copy) != _texts(messages):
            raise BadRow(f"{name!r} and {other!r} differ; keep one of them")
    unanswered = role_of(messages[-1]) != "assistant" or _is_prefill(messages[-1])
    if not (unanswered and (answers := columns.filled(*ANSWER_COLUMNS))):
        return messages
    if needs_answer:
        return messages + answer_messages(columns)
    return [*messages, {"role": "assistant", "content": columns.values[answers[0]]}]


def _texts(given: list[Any]) -> list[tuple[str, str]]:
    messages = assemble([parse_message(message, Keys({})) for message in given])
    return [(m.role, m.content.strip()) for m in messages if m.role != "system"]


def _is_prefill(message: dict[str, Any]) -> bool:
    return any(Keys(message).values.get(key) == 1 for key in PREFILL_KEYS)


def _answered(given: list[Any], columns: Keys, ending: str, *, listed: bool) -> Conversation:
    fragments = [parse_message(message, columns) for message in given]
    answers = [fragment for fragment in fragments if fragment.role == "assistant"]
    if not answers or answers[-1].is_prefill:
        raise BadRow("the conversation has no answer", remedy=USE_GENERATE)
    for fragment in fragments:
        asked = fragment.supervised or any(part.supervised for part in fragment.parts)
        if asked and fragment.role != "assistant":
            raise BadRow(
                "a message that is not the assistant's has a 'weight', 'train' or 'loss' that "
                "asks for training, but only answers are supervised; set it to 0 or remove it",
                fragment.role,
                IGNORE_COLUMN,
            )
    last = answers[-1]
    last.finish_reason = flags.finish_reason(Keys({"finish_reason": ending}), last.finish_reason)
    conversation = _conversation(fragments, columns)
    messages = conversation.messages
    _add_reasoning_column(messages, columns, listed=listed)
    messages[:] = [mark_if_cut(message) for message in messages]
    return conversation


def _prompt(given: list[Any], columns: Keys) -> Conversation:
    end = len(given)
    # Dropped before it is parsed, so that an error in an answer that is replaced costs no row.
    while end and role_of(given[end - 1]) == "assistant" and not _is_prefill(given[end - 1]):
        end -= 1
    has_answer = not all(map(_is_placeholder, given[end:]))
    columns.ignore(*ANSWER_COLUMNS, "reasoning_content")
    conversation = _conversation([parse_message(m, columns) for m in given[:end]], columns)
    messages = conversation.messages
    questions = [i for i, m in enumerate(messages) if m.role == "user" and not m.is_empty]
    if not questions:
        raise BadRow("the conversation has no question")
    rest = [m for m in messages[questions[0] + 1 :] if not (m.role == "assistant" and m.is_empty)]
    if len(questions) > 1 and not has_answer and all(m.role != "assistant" for m in rest):
        return replace(conversation, messages=messages[: questions[0] + 1], later_turns=tuple(rest))
    if messages[-1].role == "assistant":
        messages[-1] = mark_if_cut(messages[-1])
    return conversation


def _is_placeholder(answer: dict[str, Any]) -> bool:
    return all(is_blank(value) for key, value in answer.items() if key not in ("role", "from"))


def _conversation(fragments: list[Fragment], columns: Keys) -> Conversation:
    messages = assemble([fragment for fragment in fragments if fragment.role != harmony.EFFORT])
    stated = assemble([fragment for fragment in fragments if fragment.role == harmony.EFFORT])
    efforts = [message.content.strip().lower() for message in stated]
    prompt = columns.take_agreed(*_SYSTEM_COLUMNS, *openai.system_columns(columns))
    if prompt not in (None, "", [], [""], {}) and prompt == prompt:  # NaN is a gap in a table.
        (system,) = assemble([parse_message({"role": "system", "content": prompt}, columns)])
        if not messages or messages[0].role != "system":
            messages.insert(0, system)
        elif not same(messages[0].content, system.content):
            raise BadRow("the row has two different system prompts, as a column and a message")
    tools = parse_tools(columns.take_agreed("tools", "functions"))
    return Conversation(messages, tools, _options(columns, efforts), unread=_unread_keys(columns))


def _unread_keys(columns: Keys) -> frozenset[str]:
    unread = set()
    for keys in columns.descendants():
        for name in keys.unread():
            value = keys.values[name]
            refuse_media_value(name, value)
            if not (name in openai.SWITCH_KEYS and openai.is_switch(value)):
                flags.refuse_unsupported_key(name, value)
            unread.add(name)
    return frozenset(unread)


def _add_reasoning_column(messages: list[Message], columns: Keys, *, listed: bool) -> None:
    """Move reasoning that the row keeps in a column into the last answer."""
    last = max(i for i, message in enumerate(messages) if message.role == "assistant")
    for name in columns.filled("reasoning_content", *openai.SWITCH_KEYS):
        answer, value, loose = messages[last], columns.values[name], name in openai.SWITCH_KEYS
        if loose and isinstance(value, list) and not listed:
            raise BadRow(f"the {name!r} column is a list; give the reasoning as one text")
        # One word is a setting or a category, whatever the word.
        if loose and (
            not isinstance(value, str) or openai.is_switch(value) or _ONE_WORD.fullmatch(value)
        ):
            continue
        reasoning = text_of(parse_reasoning(value, Keys({})))
        if listed and loose:  # It may as well be a grader's.
            if answer.reasoning.strip() or reasoning.strip() in answer.content:
                continue
            raise BadRow(
                f"the {name!r} column beside messages may or may not be the last answer's; "
                "rename it to 'reasoning_content' if it is, or remove it"
            )
        if last < len(messages) - 1:
            raise BadRow(f"the row has {name!r} but ends in no answer; move it into its message")
        if not answer.reasoning.strip():
            if answer.has_spans:
                raise BadRow(f"the answer is supervised in part; move {name!r} into its message")
            tagged = answer.with_tags and replace(
                answer.with_tags, reasoning=reasoning, inline=None
            )
            messages[last] = replace(answer, reasoning=reasoning, inline=None, with_tags=tagged)
        elif not same(answer.reasoning, reasoning):
            raise BadRow(f"an answer has two different reasonings, one in {name!r}; keep one")
        columns.ignore(name)


def _options(columns: Keys, efforts: list[str]) -> dict[str, Any]:
    given: Any = {}
    if columns.filled("chat_template_kwargs"):
        given = decoded(columns.take("chat_template_kwargs"), "'chat_template_kwargs'")
    if not isinstance(given, dict | None):
        raise BadRow("'chat_template_kwargs' is not an object", f"it is {kind_of(given)}")
    options = {name: value for name, value in (given or {}).items() if value is not None}
    stated = [(name, columns.take(name)) for name in columns.filled(*_OPTION_COLUMNS)]
    for name, value in [*stated, *(("reasoning_effort", effort) for effort in efforts)]:
        if options.setdefault(name, value) != value:
            raise BadRow(f"the row has two different values of {name!r}; keep one of them")
    # Templates test for `is false`, which 0 is not. Text gets its own reason later.
    if not isinstance(options.get("enable_thinking", ""), str):
        options["enable_thinking"] = Keys(options).take_flag("enable_thinking")
    return {name: value for name, value in options.items() if value is not None}
