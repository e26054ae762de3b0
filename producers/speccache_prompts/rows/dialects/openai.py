"""OpenAI's chat messages, with the reasoning keys that servers add, and its Responses items."""

import re
from typing import Any

from speccache_prompts.errors import IGNORE_COLUMN, BadRow
from speccache_prompts.rows.conversation import ContentPart, Fragment, text_of
from speccache_prompts.rows.dialects.typed_parts import parse_reasoning, parse_result
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.tools import parse_call, parse_calls
from speccache_prompts.rows.values import as_list, leaves, same

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("function", "ipython"), "tool"),
}
#: The Responses items that have no role, by their type.
ITEM_ROLES = {
    "function_call": "assistant",
    "reasoning": "assistant",
    "function_call_output": "tool",
}
SWITCH_KEYS = ("reasoning", "thinking")
_REASONING_KEYS = ("reasoning_content", *SWITCH_KEYS, "thinking_blocks", "reasoning_details")
_SWITCH = re.compile(
    r"\s*((detailed|reasoning|thinking|effort|very|extra)[ :=_-]+){0,3}(on|off|true|false|yes|no|"
    r"none|null|n/a|0|1|enabled?|disabled?|auto|default|minimal|low|medium|x?high|max)\s*",
    re.IGNORECASE,
)


def is_switch(value: Any) -> bool:
    """Whether a value under a name like `reasoning` says how much to think, and not what."""
    if isinstance(value, dict):
        return bool(value.keys() & {"effort", "enabled", "budget_tokens", "max_tokens"}) or (
            value.keys() == {"type"}
        )
    return value in (0, 1) or bool(isinstance(value, str) and _SWITCH.fullmatch(value))


def system_columns(columns: Keys) -> tuple[str, ...]:
    """In a Responses request, `instructions` is the system prompt for the `input`."""
    if not (columns.filled("instructions") and columns.filled("input")):
        return ()
    if not any(isinstance(columns.values.get(name), list) for name in ("input", "output")):
        raise BadRow(
            "'instructions' beside 'input' may be a system prompt or the question; rename it to "
            "'system' or 'instruction'",
            remedy=IGNORE_COLUMN,
        )
    return ("instructions",)


def parse_item(keys: Keys) -> Fragment:
    kind = keys.take("type")
    if kind == "function_call":
        return Fragment("assistant", [parse_call(keys)])
    if kind == "reasoning":
        if not keys.filled("content"):
            raise BadRow("a reasoning item has no 'content'; a summary is not what the model wrote")
        keys.ignore("summary", "encrypted_content")
        return Fragment("assistant", parse_reasoning(keys.take("content"), keys))
    if "output" not in keys:
        raise BadRow("a 'function_call_output' item has no 'output'")
    result = ContentPart("result", result=parse_result(keys.take("output"), keys))
    return Fragment("tool", [result], call_id=keys.take_id("call_id"))


def with_fields(parts: list[ContentPart], keys: Keys) -> list[ContentPart]:
    """Add the reasoning and the tool calls that a message holds beside its content."""
    known = text_of(parts, "reasoning")
    # Servers often send several copies of the one reasoning.
    for key in keys.filled(*_REASONING_KEYS):
        value = keys.values[key]
        if key == "reasoning_details":
            value = _detailed_reasoning(value)
        if value == [] or (key in SWITCH_KEYS and is_switch(value)):
            continue
        keys.ignore(key)
        reasoning = parse_reasoning(value, keys)
        if not known.strip():
            parts, known = reasoning + parts, text_of(reasoning)
        elif not same(known, text_of(reasoning)):
            raise BadRow(f"an answer has two different reasonings, one in {key!r}; keep one")
    for key in keys.filled("tool_calls", "function_call"):
        given = keys.take(key)
        if all(leaf is None for leaf in leaves(given)):  # As a table fills a message with no call.
            continue
        calls = parse_calls(given, keys)
        if not (earlier := [part for part in parts if part.call]):
            parts = parts + calls
        elif calls and _calls(calls) != _calls(earlier):
            raise BadRow(f"an answer has two different lists of tool calls, one in {key!r}")
    return parts


def _calls(parts: list[ContentPart]) -> list[tuple[str, Any]]:
    return [(part.call.name, part.call.arguments) for part in parts if part.call]


def _detailed_reasoning(details: Any) -> list[Any]:
    """OpenRouter's form. A summary or an encrypted block is not what the model wrote."""
    if not all(isinstance(part, dict) for part in as_list(details)):
        raise BadRow("'reasoning_details' is not a list of objects")
    return [
        {"text": part["text"]}
        for part in as_list(details)
        if part.get("type") == "reasoning.text" and part.get("text") is not None
    ]
