"""Anthropic's content blocks. Its text and thinking blocks are ordinary typed parts."""

from dataclasses import replace
from typing import Any

from speccache_prompts.rows.conversation import ContentPart
from speccache_prompts.rows.dialects.typed_parts import PartReader, parse_result
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.tools import parse_call


def holds_results(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and first.get("type") == "tool_result"


def _tool_result(keys: Keys) -> list[ContentPart]:
    # No chat template prints `is_error`; the content says what went wrong.
    keys.take_flag("is_error")
    content = keys.take("content")
    result = parse_result("" if content is None else content, keys)
    call_id, name = keys.take_id("tool_use_id"), keys.take_text("name")
    return [ContentPart("result", result=replace(result, call_id=call_id, name=name))]


PART_READERS: dict[str, PartReader] = {
    "tool_use": lambda keys: [parse_call(keys)],
    "tool_result": _tool_result,
}
