"""Detects what a template leaves out of the text, or prints a second time."""

import itertools
import json
from collections import Counter
from typing import Any

from speccache_prompts.chat.profile import TemplateProfile
from speccache_prompts.chat.template import Tools
from speccache_prompts.notices import Notice
from speccache_prompts.rows.conversation import Message
from speccache_prompts.rows.values import leaves

_BY_ROLE = {
    "system": Notice.LOST_SYSTEM_PROMPT,
    "developer": Notice.LOST_SYSTEM_PROMPT,
    "user": Notice.LOST_USER_TEXT,
    "tool": Notice.LOST_TOOL_RESULT,
}


def lost_from_prompt(
    profile: TemplateProfile, prompt: str, history: list[Message], tools: Tools
) -> set[Notice]:
    """Earlier answers are not looked for: a template may rewrite them as it likes."""
    lost = set()
    at = 0
    for message in history:
        if message.value is not None:  # The template may print it in a syntax of its own.
            first = next((leaf for leaf in leaves(message.value) if isinstance(leaf, str)), "")
            if _find(prompt, first, 0) < 0:
                lost.add(Notice.LOST_TOOL_RESULT)
        elif message.role != "assistant":
            # Going on from the last find keeps this linear; a system prompt may have been moved.
            found = _find(prompt, message.content, at)
            if found < 0 and _find(prompt, message.content, 0) < 0:
                lost.add(_BY_ROLE[message.role])
            at = max(at, found)
    if not tools:
        return lost
    if not profile.prints_tools:
        lost.add(Notice.LOST_TOOLS)
    elif _lists_tools(history, tools):
        lost.add(Notice.TOOLS_REPEATED)
    elif _loses_parameters(prompt, tools):
        lost.add(Notice.LOST_TOOL_PARAMETERS)
    return lost


def lost_from_answer(completion: str, answer: Message) -> set[Notice]:
    lost = set()
    if _find(completion, answer.content, 0) < 0:
        lost.add(Notice.LOST_ANSWER_TEXT)
    if _find(completion, answer.reasoning, 0) < 0:
        lost.add(Notice.LOST_REASONING)
    if answer.calls:
        # An answer often names the tool that it is about to call.
        rest = completion.replace(answer.reasoning.strip(), "", 1)
        rest = rest.replace(answer.content.strip(), "", 1)
        names = Counter(call.name for call in answer.calls)
        if any(rest.count(name) < count for name, count in names.items()):
            lost.add(Notice.LOST_TOOL_CALL)
    return lost


def has_unparsed_call(messages: list[Message]) -> bool:
    """Whether a tool replies to an answer's text, which then holds a call in another syntax."""
    return any(
        answer.role == "assistant" and not answer.calls and following.role == "tool"
        for answer, following in itertools.pairwise(messages)
    )


def _lists_tools(history: list[Message], tools: list[dict[str, Any]]) -> bool:
    """Whether the system prompt already defines the tools, as Hermes's does."""
    system = "".join(m.content for m in history if m.role in ("system", "developer"))
    names = [tool["function"]["name"] for tool in tools]
    return any(
        f'"name": "{name}"' in system.replace("'", '"').replace('":"', '": "') for name in names
    )


def _loses_parameters(prompt: str, tools: list[dict[str, Any]]) -> bool:
    """Some templates print only the `properties` of a JSON Schema, which xLAM's tools lack."""
    for tool in tools:
        schema = tool["function"].get("parameters") or {}
        names = [name for name, value in schema.items() if isinstance(value, dict)]
        if "properties" not in schema and any(_find(prompt, name, 0) < 0 for name in names):
            return True
    return False


def _find(text: str, content: str, start: int) -> int:
    content = content.strip()
    found = text.find(content, start)
    return found if found >= 0 else text.find(json.dumps(content, ensure_ascii=False)[1:-1], start)
