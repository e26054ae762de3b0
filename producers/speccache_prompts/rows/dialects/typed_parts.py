"""Content as a list of typed parts, as OpenAI, axolotl and LLaMA-Factory write it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from speccache_prompts.errors import BadRow
from speccache_prompts.rows.conversation import ContentPart, Message, text_of
from speccache_prompts.rows.flags import LOSS_KEYS, loss_flag
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.media import refuse_media, refuse_media_value
from speccache_prompts.rows.tools import parse_call, parse_calls
from speccache_prompts.rows.values import as_list, kind_of, to_json

PartReader = Callable[[Keys], list[ContentPart]]
_TEXT_TYPES = ("text", "input_text", "output_text")
_RESULT_TYPES = ("tool_result", "tool-result", "tool_response", "function_response")
_TEXT_KEYS = ("text", "value", "content")
_HARMLESS_KEYS = ("annotations", "cache_control", "citations", "logprobs", "signature", "closed")


def parse_content(
    content: Any, parent: Keys, readers: Mapping[str, PartReader]
) -> list[ContentPart]:
    if not isinstance(content, str | list | dict):
        raise BadRow("a message's content is not text", f"it is {kind_of(content)}")
    items = as_list(content)
    if len(items) == 1 and isinstance(items[0], str):
        return [ContentPart("text", items[0])]
    return [part for item in items for part in _part(item, parent, readers)]


def parse_reasoning(value: Any, parent: Keys) -> list[ContentPart]:
    parts = parse_content(value, parent, _TEXT_READERS)
    return [replace(part, kind="reasoning") for part in parts]


def parse_result(content: Any, parent: Keys) -> Message:
    """A tool returns text, text parts, or any other JSON value, which stays one."""
    items = as_list(content)
    if isinstance(content, str) or (items and all(map(_is_text_part, items))):
        parts = parse_content(content, parent, _TEXT_READERS)
        if any(part.supervised for part in parts):
            raise BadRow("a tool result is marked to be trained on; only answers are supervised")
        return Message("tool", text_of(parts))
    for item in items:
        refuse_media_value("content", item)
        if isinstance(item, dict) and isinstance(item.get("type"), str):
            refuse_media({item["type"].lower(): True})
            if item["type"] in _RESULT_TYPES or _is_text_part(item):
                raise BadRow("a tool result has content parts that are not text", item["type"])
    return Message("tool", to_json(content), value=content)


def _is_text_part(item: Any) -> bool:
    if not isinstance(item, dict) or item.get("type") not in _TEXT_TYPES:
        return False
    keys = {key for key, value in item.items() if value is not None}
    return keys <= {"type", *_TEXT_KEYS, *_HARMLESS_KEYS, *LOSS_KEYS}


def _part(item: Any, parent: Keys, readers: Mapping[str, PartReader]) -> list[ContentPart]:
    if isinstance(item, str):
        raise BadRow(
            "a message's content is a list of several texts, which may be alternatives or turns; "
            "give one text, or parts with a 'type'"
        )
    if not isinstance(item, dict):
        raise BadRow("a content part is neither text nor an object", kind_of(item))
    keys = parent.child(item)
    kind = (keys.take_text("type") or "text").lower()
    refuse_media({kind: True})
    refuse_media(keys.values)
    if kind not in readers:
        raise BadRow("a content part is not text", f"type {kind!r}, keys {sorted(item)}")
    keys.ignore(*_HARMLESS_KEYS)
    supervised = loss_flag(keys)
    parts = readers[kind](keys)
    return parts if supervised is None else [replace(p, supervised=supervised) for p in parts]


def _text_reader(kind: Literal["text", "reasoning"], *names: str) -> PartReader:
    def read(keys: Keys) -> list[ContentPart]:
        value = keys.take_agreed(*names)
        if kind == "reasoning" and isinstance(value, list):  # Mistral nests text parts.
            return parse_reasoning(value, keys)
        if not isinstance(value, str):
            found = f"type {keys.values.get('type', 'text')!r}, keys {sorted(keys.values)}"
            raise BadRow("a content part is not text", found)
        return [ContentPart(kind, value)]

    return read


def _call(keys: Keys) -> list[ContentPart]:
    nested = keys.take_agreed("value", "tool_call")
    return [parse_call(keys)] if nested is None else parse_calls(nested, keys)


_TEXT_READERS = {
    **dict.fromkeys(_TEXT_TYPES, _text_reader("text", *_TEXT_KEYS)),
    **{
        kind: _text_reader("reasoning", kind, *_TEXT_KEYS)
        for kind in ("reasoning", "reasoning_content", "reasoning_text", "thinking")
    },
}
PART_READERS = {
    **_TEXT_READERS,
    "refusal": _text_reader("text", "refusal"),
    **dict.fromkeys(("tool_call", "function_call"), _call),
}
