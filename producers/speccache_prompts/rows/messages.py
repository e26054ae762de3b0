"""Parsing one message of the data, in whichever dialects it is written."""

from typing import Any

from speccache_prompts.errors import BadRow
from speccache_prompts.rows.conversation import ContentPart, Fragment
from speccache_prompts.rows.dialects import anthropic, harmony, openai, sharegpt, typed_parts
from speccache_prompts.rows.flags import ENDING_KEYS, loss_flag, outcome
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.media import refuse_media
from speccache_prompts.rows.values import is_blank, kind_of, same

_ROLES = {**openai.ROLES, **sharegpt.ROLES, **harmony.ROLES}
_PART_READERS = {**typed_parts.PART_READERS, **anthropic.PART_READERS}
_PLAIN_ROLES = ("system", "user", "assistant")
PREFILL_KEYS = ("prefix", "partial")
_HARMLESS_KEYS = ("id", "type", "index", "annotations", "cache_control")


def parse_message(given: Any, parent: Keys) -> Fragment:
    if not isinstance(given, dict):
        raise BadRow("a message is not an object", f"it is {kind_of(given)}")
    # Nearly every message is this plain, and the general way takes much longer.
    content = given.get("content")
    if len(given) == 2 and isinstance(content, str) and given.get("role") in _PLAIN_ROLES:
        return Fragment(given["role"], [ContentPart("text", content)])
    keys = parent.child(given)
    refuse_media(keys.values)
    role, name = _role(keys)
    fragment = _chat_message(role, name, keys) if name else openai.parse_item(keys)
    fragment.supervised = loss_flag(keys)
    if fragment.role == "assistant":
        fragment.finish_reason = outcome(keys, "a message")
        fragment.is_prefill = bool(keys.take_flag(*PREFILL_KEYS))
    elif any(part.kind in ("reasoning", "call") for part in fragment.parts):
        raise BadRow("a message that is not the assistant's has tool calls or reasoning", role)
    else:
        # These describe context, such as a tool's run, and the text is printed as it is.
        keys.ignore("status", "is_error", *ENDING_KEYS)
    keys.ignore(*_HARMLESS_KEYS)
    # Text under a key that is not read must not pass for an empty message.
    if not fragment.parts and (keys.unread() or fragment.role != "assistant"):
        if role == "user" and not keys.unread():
            raise BadRow("a user's message has no content")
        raise BadRow("a message has no 'content' or 'value'", f"it has {sorted(given)}")
    return fragment


def role_of(given: Any) -> str | None:
    """Return the role of what looks like a message, without parsing the rest of it."""
    try:
        role = _role(Keys(given))[0] if isinstance(given, dict) else None
    except BadRow:
        return None
    return "assistant" if role == sharegpt.CALL else role


def _role(keys: Keys) -> tuple[str, str]:
    """Return the role, and its name in the data, which a Responses item lacks."""
    names = [keys.take(key) for key in keys.filled("role", "from")]
    if not names and isinstance(kind := keys.values.get("type"), str) and kind in openai.ITEM_ROLES:
        return openai.ITEM_ROLES[kind], ""
    if not names or not isinstance(names[0], str):
        raise BadRow("a message has no 'role' or 'from'", f"it has {sorted(keys.values)}")
    name = names[0].strip().lower()
    if (role := "tool" if name.startswith(harmony.FUNCTIONS) else _ROLES.get(name)) is None:
        raise BadRow("a message has an unknown role", repr(names[0]))
    if isinstance(names[-1], str) and _ROLES.get(names[-1].strip().lower(), role) != role:
        raise BadRow("'role' and 'from' differ; keep one of them")
    return role, name


def _chat_message(role: str, role_name: str, keys: Keys) -> Fragment:
    body, name = keys.take_agreed("content", "value"), keys.take_text("name")
    if role == "tool":
        name = name or keys.take_text("tool_name")
    if role == "assistant" and is_blank(body) and keys.filled("refusal"):
        body = keys.take_text("refusal")
    if "text" in keys and same(keys.values["text"], body):  # ShareGPT's exports repeat it.
        keys.ignore("text")
    parts: list[ContentPart] = []
    if role == sharegpt.CALL:
        role, name = "assistant", None
        if not is_blank(body) or not keys.filled("tool_calls", "function_call"):
            parts = sharegpt.parse_call_message(body, keys)
    elif body is not None and role == "tool" and not anthropic.holds_results(body):
        parts = [ContentPart("result", result=typed_parts.parse_result(body, keys))]
    elif body is not None:
        parts = typed_parts.parse_content(body, keys, _PART_READERS)
    fragment = Fragment(role, parts, name)
    harmony.apply_channel(fragment, role_name, keys)
    fragment.parts = openai.with_fields(fragment.parts, keys)
    if role != "assistant":
        fragment.call_id = keys.take_id("tool_call_id", "tool_use_id", "call_id")
    return fragment
