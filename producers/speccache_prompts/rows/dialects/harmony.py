"""gpt-oss's Harmony messages, in which a channel says what the assistant's text is."""

from dataclasses import replace

from speccache_prompts.errors import BadRow
from speccache_prompts.rows.conversation import ContentPart, Fragment, ToolCall, text_of
from speccache_prompts.rows.keys import Keys

_CHANNELS = ("analysis", "commentary", "final")
FUNCTIONS = "functions."
#: Not a message: its content is the template's `reasoning_effort`.
EFFORT = "assistant_reasoning_effort"
# SpecForge writes the channel into the role.
ROLES = {EFFORT: EFFORT, **{f"assistant_{channel}": "assistant" for channel in _CHANNELS}}


def apply_channel(fragment: Fragment, role_name: str, keys: Keys) -> None:
    """Turn the message's text into what its channel and recipient make of it."""
    channel, recipient = keys.take_text("channel"), keys.take_text("recipient")
    channel = channel and channel.strip().lower()
    if (in_role := role_name.removeprefix("assistant_")) in _CHANNELS:
        if channel not in (None, in_role):
            raise BadRow("a message's 'channel' contradicts its role")
        channel = in_role
    if channel not in (None, *_CHANNELS):
        raise BadRow("a message has an unknown 'channel'", repr(channel))
    if fragment.role == "tool":
        if role_name.startswith(FUNCTIONS):
            fragment.name = keys.take("role", "from").strip()
        if fragment.name and (channel or recipient or role_name.startswith(FUNCTIONS)):
            fragment.name = fragment.name.removeprefix(FUNCTIONS)
    elif fragment.role != "assistant":
        if channel not in (None, "final") or recipient not in (None, "all", "assistant"):
            raise BadRow("a message that is not the assistant's has a 'channel' or 'recipient'")
    elif recipient not in (None, "all", "user"):
        fragment.parts = _as_call(fragment.parts, recipient or "", keys)
    elif channel == "analysis":
        fragment.parts = [
            replace(part, kind="reasoning") if part.kind == "text" else part
            for part in fragment.parts
        ]
    elif channel == "commentary":
        fragment.is_preamble = True


def _as_call(parts: list[ContentPart], recipient: str, keys: Keys) -> list[ContentPart]:
    if not recipient.startswith(FUNCTIONS):
        raise BadRow("a message's 'recipient' is not 'functions.NAME'", repr(recipient))
    if any(part.kind != "text" or part.supervised is not None for part in parts):
        raise BadRow("a message with a 'recipient' holds more than the call's arguments")
    if (keys.take_text("content_type") or "json").removeprefix("<|constrain|>").strip() != "json":
        raise BadRow("a tool call's 'content_type' is not JSON")
    arguments = text_of(parts) or "{}"
    call_id = keys.take_id("tool_call_id", "call_id")
    return [
        ContentPart("call", call=ToolCall(recipient.removeprefix(FUNCTIONS), arguments, call_id))
    ]
