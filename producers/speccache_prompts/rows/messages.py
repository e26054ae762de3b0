"""One form for messages, from the many in which people keep them."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from speccache_prompts.faults import BadRow
from speccache_prompts.inputs.records import parse_json
from speccache_prompts.rows.keys import Keys, same
from speccache_prompts.rows.media import refuse_media, refuse_media_value

OPEN_THINK, CLOSE_THINK = "<think>", "</think>"
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
    "system": "system",
    "developer": "developer",
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_SWITCH = re.compile(
    r"\s*((detailed|reasoning|thinking|effort|very|extra)[ :=_-]+){0,3}(on|off|true|false|yes|no|"
    r"none|null|n/a|0|1|enabled?|disabled?|auto|default|minimal|low|medium|x?high|max)\s*",
    re.IGNORECASE,
)
#: Keys that say whether to train on a message, and the value that means yes.
_LOSS_KEYS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    "masked": False,
}
_BARE_KEYS = {"role", "from", "name", "tool_call_id", "tool_calls", *_LOSS_KEYS}


@dataclass(frozen=True)
class ToolCall:
    name: str
    #: As the data has them: an object, or its JSON.
    arguments: dict[str, Any] | str
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    #: Without the reasoning.
    content: str
    reasoning: str = ""
    #: The content as written, where it held its reasoning between think tags.
    inline: str | None = None
    calls: tuple[ToolCall, ...] = ()
    name: str | None = None
    call_id: str | None = None
    #: False for an answer with a weight of 0, or the like.
    wanted: bool = True
    finish_reason: str = ""
    #: The keys that hold something and were not read.
    unread: tuple[str, ...] = ()

    @property
    def finished(self) -> bool:
        """False for an answer that ran into a token limit, and so never stopped."""
        return self.finish_reason != "length"

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning.strip() or self.calls)


def parse_message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise BadRow("a message is not an object", f"it is {kind_of(given)}")
    keys = Keys(given)
    refuse_media(keys.values)
    message = _message(given, keys)
    unread = keys.unread()
    for key in unread:
        refuse_media_value(key, keys.values[key])
    return replace(message, unread=tuple(unread)) if unread else message


def is_answer(given: Any) -> bool:
    return isinstance(given, dict) and _role(Keys(given)) in ("assistant", "call")


def is_switch(value: Any) -> bool:
    """Whether a value under a name like `reasoning` says how much to think, and not what."""
    if isinstance(value, dict):
        return bool(value.keys() & {"effort", "enabled", "budget_tokens", "max_tokens"}) or (
            value.keys() == {"type"}
        )
    return isinstance(value, int | float) or bool(
        isinstance(value, str) and _SWITCH.fullmatch(value)
    )


def reasoning_in(value: Any) -> str:
    return "".join(_flatten(value))


def _role(keys: Keys) -> str:
    name = keys.take("role", "from")
    if not isinstance(name, str):
        raise BadRow("a message has no 'role' or 'from'", f"it has {sorted(keys.values)}")
    if (role := _ROLES.get(name.strip().lower())) is None:
        raise BadRow("a message has an unknown role", repr(name))
    return role


def _message(given: dict[str, Any], keys: Keys) -> Message:
    role = _role(keys)
    body = keys.take("content", "value")
    content, reasoning = _flatten("" if body is None else body)
    reasoning = _reasoning(keys, reasoning)
    name = _label(keys.take("name"))
    if role == "call":
        role, content, calls, name = "assistant", "", _calls(content), None
    else:
        calls = _calls(keys.take("tool_calls", "function_call") or [])
    if role != "assistant" and (calls or reasoning):
        raise BadRow("a message that is not the assistant's has tool calls or reasoning", role)
    if body is None and not (calls or reasoning):
        content = _content_of_bare_message(given, keys)
    if role != "assistant":
        # Only answers are supervised, so a key that asks for more is reported as not read.
        keys.ignore(*(k for k, yes in _LOSS_KEYS.items() if keys.values.get(k) == (not yes)))
        return Message(role, content, name=name, call_id=_label(keys.take("tool_call_id")))
    inline = None
    if split := _split_inline(content):
        if reasoning.strip() in ("", split[0].strip()):
            inline, (reasoning, content) = content, split
        elif content.lstrip().startswith(OPEN_THINK):
            if split[0].strip():
                raise BadRow("an answer has two different reasonings, as a field and inline")
            content = split[1]
    ending = _label(keys.take("finish_reason")) or ""
    return Message(role, content, reasoning, inline, calls, name, None, _wanted(keys), ending)


def _reasoning(keys: Keys, reasoning: str) -> str:
    """Return the one reasoning, of which servers often send several copies."""
    for key in keys.filled(*_REASONING_KEYS, "thinking_blocks", "reasoning_details"):
        value = keys.values[key]
        if key == "reasoning_details":
            value = _detailed_reasoning(value)
        if not value or (key != "reasoning_content" and is_switch(value)):
            continue
        text = reasoning_in(value)
        if reasoning.strip() and not same(reasoning, text):
            raise BadRow(f"an answer has two different reasonings, one in {key!r}; keep one")
        reasoning = reasoning if reasoning.strip() else text
        keys.ignore(key)
    return reasoning


def _detailed_reasoning(details: Any) -> list[Any]:
    """OpenRouter's form. A summary or an encrypted block is not what the model wrote."""
    return [
        part.get("text") or ""
        for part in (details if isinstance(details, list) else [details])
        if isinstance(part, dict) and part.get("type") == "reasoning.text"
    ]


def _wanted(keys: Keys) -> bool:
    wishes = {}
    for key in keys.filled(*_LOSS_KEYS):
        if (value := keys.take(key)) not in (0, 1):
            raise BadRow(f"a message's {key} is neither 0 nor 1", repr(value))
        wishes[key] = value == _LOSS_KEYS[key]
    if len(set(wishes.values())) > 1:
        raise BadRow(f"a message's {' and '.join(wishes)} contradict each other; keep one")
    return all(wishes.values())


def split_at_any_closer(message: Message) -> Message:
    """Read `reasoning</think>answer` as a model that thinks in these tags means it."""
    reasoning, closed, answer = message.content.partition(CLOSE_THINK)
    known = message.reasoning or message.inline is not None
    if message.role != "assistant" or known or not closed or OPEN_THINK in reasoning:
        return message
    return replace(message, content=answer, reasoning=reasoning, inline=message.content)


def kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
    if type(value) in (int, float):
        return "a number"
    return "null" if value is None else kinds.get(type(value), type(value).__name__)


def decoded(value: Any, what: str) -> Any:
    """Tables often keep free-form JSON as text."""
    return parse_json(value, what=what) if isinstance(value, str) else value


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise BadRow("the row holds a value that JSON cannot express", str(error)) from None


def _content_of_bare_message(given: dict[str, Any], keys: Keys) -> str:
    if "refusal" in keys:
        return _flatten(keys.take("refusal"))[0]
    # Text under a key that is not read must not pass for an empty message.
    if not keys.values.keys() <= _BARE_KEYS:
        raise BadRow("a message has no 'content' or 'value'", f"it has {sorted(given)}")
    if _role(keys) == "user":
        raise BadRow("a user's message has no content")
    return ""


def _label(value: Any) -> str | None:
    return None if value in (None, "") else str(value)


def _flatten(content: Any) -> tuple[str, str]:
    """Return the text and the reasoning. Many templates lose parts, or print them as a list."""
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list | dict):
        raise BadRow("a message's content is not text", f"it is {kind_of(content)}")
    texts, thoughts = [], []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, str):
            texts.append(part)
            continue
        if not isinstance(part, dict):
            raise BadRow("a content part is neither text nor an object", kind_of(part))
        kind = str(part.get("type", "text")).lower()
        refuse_media({kind: True, **part} if kind not in part else {**part, kind: True})
        if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind in _REASONING_KEYS and (thought := part.get(kind, part.get("text"))) is not None:
            thoughts.append(_flatten(thought)[0])
        else:
            raise BadRow("a content part is not text", f"type {kind!r}, keys {sorted(part)}")
    return "".join(texts), "".join(thoughts)


def _split_inline(content: str) -> tuple[str, str] | None:
    """Return the reasoning and the answer. The opening tag may have been the prompt's."""
    opened = content.lstrip().startswith(OPEN_THINK)
    reasoning, closed, answer = content.partition(CLOSE_THINK)
    if opened and not closed:
        raise BadRow(f"an answer opens {OPEN_THINK} and never closes it")
    # Without an opening tag, only a tag that ends a line is one: prose may mention it.
    if not opened and (not closed or OPEN_THINK in reasoning or not answer.startswith("\n")):
        return None
    if opened:
        reasoning = reasoning.partition(OPEN_THINK)[2]
    return reasoning.strip("\n"), answer.lstrip("\n")


def _calls(given: Any) -> tuple[ToolCall, ...]:
    given = decoded(given, "a tool call")
    return tuple(_call(item) for item in (given if isinstance(given, list) else [given]))


def _call(given: Any) -> ToolCall:
    given = decoded(given, "a tool call")
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no function name")
    arguments = function.get("arguments", function.get("parameters"))
    if arguments is None and not function.keys() <= {"name", "id", "type", "arguments"}:
        raise BadRow("a tool call has no 'arguments'", f"it has {sorted(function)}")
    if arguments in (None, ""):
        arguments = {}
    if not isinstance(arguments, dict | str):
        raise BadRow("a tool call's arguments are no object", f"they are {kind_of(arguments)}")
    to_json(arguments)
    return ToolCall(function["name"], arguments, _label(given.get("id")))
