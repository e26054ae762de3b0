"""ShareGPT's roles, with LLaMA-Factory's and ms-swift's for tools, and Hermes's tags."""

import re
from dataclasses import replace
from typing import Any

from speccache_prompts.errors import BadRow
from speccache_prompts.rows.conversation import ContentPart, Message
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.think_tags import CLOSE_THINK, OPEN_THINK, with_texts
from speccache_prompts.rows.tools import parse_calls

#: The role of a message whose content is a tool call.
CALL = "call"
ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), CALL),
    **dict.fromkeys(("observation", "tool_response", "function_response"), "tool"),
}
OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
OPEN_RESULT, CLOSE_RESULT = "<tool_response>", "</tool_response>"


def parse_call_message(body: Any, keys: Keys) -> list[ContentPart]:
    """Read a call's JSON, which may stand in Hermes tags and follow a think block."""
    if not isinstance(body, str):
        return parse_calls(body, keys)
    parts = []
    if body.lstrip().startswith(OPEN_THINK) and CLOSE_THINK in body:
        reasoning, _, body = body.partition(CLOSE_THINK)
        parts.append(ContentPart("text", f"{reasoning}{CLOSE_THINK}\n"))
    for block in _blocks(body, OPEN_CALL, CLOSE_CALL) or [body]:
        parts += parse_calls(block, keys)
    return parts


def split_calls(answer: Message) -> Message:
    """Read the calls in Hermes tags with which an answer ends. Any other such tag stays text."""
    if answer.has_spans or not answer.content.rstrip().endswith(CLOSE_CALL):
        return answer
    text, tag, rest = answer.content.partition(OPEN_CALL)
    keys = Keys({})
    try:
        blocks = _blocks(tag + rest, OPEN_CALL, CLOSE_CALL)
        calls = tuple(p.call for block in blocks for p in parse_calls(block, keys) if p.call)
    except BadRow:
        calls = ()
    if answer.calls and [call.name for call in calls] != [call.name for call in answer.calls]:
        raise BadRow(f"an answer has both 'tool_calls' and other calls in {OPEN_CALL} tags")
    if not calls or any(child.unread() for child in keys.descendants()):
        return answer
    parsed = with_texts(answer, answer.reasoning, text.rstrip())
    return replace(parsed, calls=answer.calls or calls, with_tags=None if answer.calls else answer)


def split_results(result: Message) -> list[Message]:
    """Take results out of their Hermes tags, which a template that wants them writes itself."""
    blocks = _blocks(result.content, OPEN_RESULT, CLOSE_RESULT)
    texts = [block.removeprefix("\n").removesuffix("\n") for block in blocks]
    return [replace(result, role="tool", content=t, with_tags=result) for t in texts] or [result]


def _blocks(text: str, opener: str, closer: str) -> list[str]:
    """Return what each pair of tags holds, if the text is nothing but such pairs."""
    text = text.strip()
    if not (text.startswith(opener) and text.endswith(closer)):
        return []
    return re.split(rf"{closer}\s*{opener}", text[len(opener) : -len(closer)])
