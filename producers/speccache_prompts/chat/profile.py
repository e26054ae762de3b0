"""Learns how a template takes messages and ends answers, by rendering probe conversations."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from speccache import UsageError
from speccache_prompts.chat.template import Template, Tools
from speccache_prompts.encoder import Encoder
from speccache_prompts.errors import BadRow
from speccache_prompts.inputs.raw_rows import parse_json
from speccache_prompts.rows.conversation import Message, ToolCall
from speccache_prompts.rows.dialects.sharegpt import OPEN_CALL, OPEN_RESULT
from speccache_prompts.rows.think_tags import CLOSE_THINK, OPEN_THINK
from speccache_prompts.rows.values import to_json

_ANSWER, _THOUGHT, _VALUE, _LATER = "Zq7answer", "Zq7thought", "Zq7value", "Zq7later"
_CALL_ID = "a1b2c3d4e"
QUESTION = {"role": "user", "content": "Zq7question"}
_REPLY = {"role": "assistant", "content": _ANSWER}
_FOLLOW_UP = {"role": "user", "content": _LATER}
_RESULT = {"role": "tool", "content": _LATER, "name": "look_up", "tool_call_id": _CALL_ID}
_INLINE = {"role": "assistant", "content": f"{OPEN_THINK}\n{_THOUGHT}\n{CLOSE_THINK}\n\n{_ANSWER}"}
_FIELD = {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOL = {"name": "look_up", "description": "Zq7tool", "parameters": _NO_PARAMETERS}
_TOOLS: Tools = [{"type": "function", "function": _TOOL}]
_EMPTY_BLOCK = re.compile(rf"\s*({OPEN_THINK})?\s*{CLOSE_THINK}\s*")
_TAG = re.compile(r"\s*(<[^<>]+>|\[[^\[\]]+\])")


@dataclass(frozen=True)
class Ending:
    """How an answer ends."""

    #: The stop token, which the target generates.
    stop: str
    #: What the template writes after the stop token, which the target does not generate.
    trailer: str = ""
    #: Whether the template leaves the stop token out after the last answer.
    appended: bool = False


class TemplateProfile:
    def __init__(self, template: Template, encoder: Encoder) -> None:
        self.template = template
        self._encoder = encoder
        self._tools: Tools = None
        if not self._try([QUESTION], prompt=True):  # A template for tool use may need some.
            self._tools = _TOOLS
        try:
            prompt = template.render([QUESTION], self._tools, prompt=True)
            finished, tagged = template.render_tagged([QUESTION, _REPLY], self._tools)
        except BadRow as error:
            raise _unusable(f"fails on one question and one answer ({error.detail})") from None
        if _ANSWER not in finished or QUESTION["content"] not in prompt:
            raise _unusable("does not print the 'content' of a 'user' and an 'assistant' message")
        start = finished.rindex(_ANSWER)
        #: What stands between a question and a plain answer in a finished conversation.
        self.header = finished[:start].rpartition(QUESTION["content"])[2]
        self._after_answer = finished[start + len(_ANSWER) :]
        #: The header that a template which ignores `add_generation_prompt` leaves to the answer.
        self.missing_header = ""
        if self._try([QUESTION]) == prompt and finished.startswith(prompt):
            self.missing_header = finished[len(prompt) : start].rstrip(" ")
            if CLOSE_THINK in self.missing_header:
                self.missing_header = self.missing_header.partition(OPEN_THINK)[0]
        #: Transformers misplaces tags that stand in a macro.
        self.tags_work = any(first <= start < last for first, last in tagged)
        self.answer_ending = self._answer_ending()

    def format(self, message: Message) -> dict[str, Any]:
        """Return the message in the form that this template reads."""
        formatted: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.role == "developer" and "developer" not in self.template.source:
            formatted["role"] = "system"
        if message.name is not None:
            formatted["name"] = message.name
        if message.call_id is not None:
            formatted["tool_call_id"] = message.call_id
        if message.calls:
            formatted["tool_calls"] = [_format_call(c, self._takes_objects) for c in message.calls]
        if message.value is not None and self._takes_value(message.value):
            formatted["content"] = message.value
        elif message.inline is not None and self._takes_inline:
            formatted["content"] = message.inline
        elif message.reasoning:
            formatted |= self._format_reasoning(message)
        return formatted

    def keeps_tags(self, message: Message) -> bool:
        """Whether Hermes tags stay text: they are this template's own form, or it has none."""
        calls, results = self._tool_texts
        if message.role == "tool":
            return _VALUE not in calls and OPEN_RESULT not in results
        return _VALUE not in calls or f'{OPEN_CALL}\n{{"name"' in calls

    @cached_property
    def matches_results_by_id(self) -> bool:
        """Whether the template, though it prints no ids, needs them to name each result's tool."""

        def render(*ids: str | None) -> str:
            calls = tuple(ToolCall(f"tool{n}", {}, id_) for n, id_ in enumerate(ids))
            results = [Message("tool", _LATER, call_id=id_) for id_ in ids]
            messages = map(self.format, [Message("assistant", "", calls=calls), *results])
            return self._try([QUESTION, *messages], prompt=True)

        text = render(_CALL_ID, _CALL_ID[::-1])
        return _CALL_ID not in text and text != render(None, None)

    @cached_property
    def call_only_reasoning(self) -> tuple[str, str] | None:
        """What stands around reasoning, if the template prints it only beside a tool call."""
        if self._reasoning_form != "field" or _THOUGHT in self._try([QUESTION, _REPLY | _FIELD]):
            return None
        prompt = self._try([QUESTION], prompt=True)
        bare, whole = (self._try([QUESTION, self._call | more]) for more in ({}, _FIELD))
        if not (bare.startswith(prompt) and whole.startswith(prompt)):  # Thinking is off.
            return None
        opener, found, rest = whole[len(prompt) :].partition(_THOUGHT)
        call = bare[len(prompt) :]
        return (opener, rest.removesuffix(call)) if found and rest.endswith(call) else None

    def reasoning_end(self, text: str, answer: Message, *, printed: bool) -> int:
        """Return where the rest of the answer begins, behind the reasoning and its delimiters."""
        reasoning = answer.reasoning.strip()
        if not reasoning or not printed:
            empty = _EMPTY_BLOCK.match(text)
            if empty or not (closer := self._leading_closer(text)):
                return empty.end() if empty else 0
            return len(closer)
        if answer.cut_in_reasoning:
            return len(text)
        start = text.find(reasoning)
        while start >= 0:
            rest = text[start + len(reasoning) :].lstrip()
            if closer := self._leading_closer(rest):
                return len(text) - len(rest[len(closer) :].lstrip())
            start = text.find(reasoning, start + 1)
        if reasoning in answer.content:  # Lost after all: the answer only repeats its words.
            return 0
        raise BadRow("--mask-reasoning cannot tell where the chat template ends the reasoning")

    def _leading_closer(self, text: str) -> str:
        return next((closer for closer in self._reasoning_closers if text.startswith(closer)), "")

    def drops_reasoning(self, message: Message) -> bool:
        """Whether the message has reasoning for which `format` finds no field."""
        if not message.reasoning.strip() or (message.inline is not None and self._takes_inline):
            return False
        return self._reasoning_form == "none"

    def prompt(self, messages: list[dict[str, Any]], tools: Tools) -> str:
        return self.template.render(messages, tools, prompt=True) + self.missing_header

    def ending(self, answer: Message) -> Ending:
        return self._call_ending if answer.calls else self.answer_ending

    @cached_property
    def prints_tools(self) -> bool:
        try:
            return "Zq7tool" in (text := self.prompt([QUESTION], _TOOLS)) or "look_up" in text
        except BadRow:
            return True  # The template failed on the tools, so it reads them.

    @cached_property
    def prints_parallel_calls(self) -> bool:
        """gpt-oss prints only the first call, whose text may hold the names of the others."""
        calls = tuple(ToolCall(name, {}, _CALL_ID) for name in (_VALUE, _LATER))
        return _LATER in self._try([QUESTION, self.format(Message("assistant", "", calls=calls))])

    @cached_property
    def tags_last_only(self) -> bool:
        """Whether the generation tags pass over every answer but the last."""
        if not self.tags_work:
            return False
        later = {"role": "assistant", "content": _VALUE}
        try:
            messages = [QUESTION, _REPLY, _FOLLOW_UP, later]
            text, tagged = self.template.render_tagged(messages, self._tools)
        except BadRow:
            return False
        at = text.find(_ANSWER)
        return at >= 0 and not any(start <= at < end for start, end in tagged)

    @cached_property
    def _reasoning_closers(self) -> tuple[str, ...]:
        """What may stand between reasoning and the rest of an answer, the longest first."""
        closers = [CLOSE_THINK]
        thinking = Message("assistant", _ANSWER, _THOUGHT)
        after = self._try([QUESTION, self.format(thinking)]).partition(_THOUGHT)[2]
        closers.append(after.partition(_ANSWER)[0].strip())
        after = self._try([QUESTION, {**self._call, **_FIELD}]).partition(_THOUGHT)[2]
        if tag := _TAG.match(after):
            closers.append(tag[1])
        return tuple(sorted(filter(None, dict.fromkeys(closers)), key=len, reverse=True))

    @cached_property
    def warnings(self) -> list[str]:
        found = []
        stop = self.answer_ending.stop.strip()
        if not any(self._encoder.decode_one(i) in stop for i in self._encoder.stop_ids):
            found.append(
                f"The chat template ends an answer with {stop!r}, which is not among the model's "
                "stop tokens. It is supervised all the same. Check that the template is this "
                "model's."
            )
        if self.template.has_generation_tags and not self.tags_work:
            found.append(
                "The chat template's generation tags do not cover the answer, so they are ignored."
            )
        return found

    def _try(self, messages: list[dict[str, Any]], *, prompt: bool = False, **options: Any) -> str:
        template = self.template
        if options:
            template = replace(template, variables={**template.variables, **options})
        try:
            return template.render(messages, self._tools, prompt=prompt)
        except BadRow:
            return ""

    def _answer_ending(self) -> Ending:
        after = self._after_answer
        if stop := self._stop_token_in(after):
            return Ending(stop, after.partition(stop)[2])
        if after.strip():
            return Ending(after.rstrip(), after[len(after.rstrip()) :])
        # Nothing closes the answer, so the model ends it by opening the next turn, or with EOS.
        history = self._try([QUESTION, _REPLY, _FOLLOW_UP], prompt=True)
        gap = history.partition(_ANSWER)[2].partition(_LATER)[0]
        if stop := self._opening_token(gap):
            return Ending(stop, after, appended=True)
        if not self._encoder.stop_ids:
            raise _unusable("ends an answer with no token, and the model names no EOS token")
        return Ending(self._encoder.decode_one(self._encoder.stop_ids[0]), after, appended=True)

    @cached_property
    def _call_ending(self) -> Ending:
        plain = self.answer_ending
        finished = self._try([QUESTION, self._call])
        # Generation ends at a stop token that closes the call, whatever the template adds to it.
        body = finished.removesuffix(plain.stop + plain.trailer).rstrip()
        for stop in map(self._encoder.decode_one, self._encoder.stop_ids):
            if stop.strip() and _VALUE in body and body.endswith(stop):
                return Ending(stop, finished[len(body) :])
        if not plain.appended:
            if finished.endswith(plain.stop + plain.trailer) or _VALUE not in finished:
                return plain
            return Ending("", finished[len(finished.rstrip()) :])
        history = self._try([QUESTION, self._call, _RESULT], prompt=True)
        if finished and history.startswith(finished):
            stop = self._opening_token(history[len(finished) :].partition(_LATER)[0])
            return Ending(stop, "", appended=True) if stop else plain
        return plain

    def _stop_token_in(self, text: str) -> str:
        """Return the first of the model's stop tokens, or else a token that opens `text`."""
        added = self._encoder.added
        stops = [added[number] for number in self._encoder.stop_ids if number in added]
        first = min((stop for stop in stops if stop in text), key=text.index, default="")
        # A stop token behind another token and a line break ends the document, not the turn.
        opening = self._opening_token(text)
        if first and not (opening and text[len(opening) :][:1].isspace()):
            return first
        return opening.lstrip()

    def _opening_token(self, text: str) -> str:
        """Return `text` up to the end of the added token with which it opens, or nothing."""
        body = text.lstrip()
        tokens = [token for token in self._encoder.added.values() if body.startswith(token)]
        return text[: len(text) - len(body)] + max(tokens, key=len) if tokens else ""

    @cached_property
    def _takes_objects(self) -> bool:
        """Whether tool arguments go in as an object. Given text, many templates escape it again."""
        as_object = self._try([QUESTION, _probe_call(as_object=True)])
        as_text = self._try([QUESTION, _probe_call(as_object=False)])
        python_repr = str({"key": _VALUE})
        return (_VALUE in as_object and python_repr not in as_object) or _VALUE not in as_text

    def _takes_value(self, value: Any) -> bool:
        """Whether a tool result goes in as a JSON value. If not, it goes in as JSON text."""
        objects, lists = self._printed_values
        return objects if isinstance(value, dict) else lists and not isinstance(value, bool)

    @cached_property
    def _printed_values(self) -> tuple[bool, bool]:
        """Whether the template prints an object whole and not as Python does, and a list."""
        mapping, items = {_THOUGHT: _LATER}, [_THOUGHT, {_LATER: None}]
        as_object, as_list = (
            self._try([QUESTION, self._call, {**_RESULT, "content": value}], prompt=True)
            for value in (mapping, items)
        )
        whole = _THOUGHT in as_object and _LATER in as_object
        return whole and str(mapping) not in as_object, to_json(items) in as_list

    @cached_property
    def _tool_texts(self) -> tuple[str, str]:
        """A conversation that ends in a tool call, and a prompt that ends in its result."""
        messages = [QUESTION, self._call]
        return self._try(messages), self._try([*messages, _RESULT], prompt=True)

    @property
    def _call(self) -> dict[str, Any]:
        return _probe_call(as_object=self._takes_objects)

    @cached_property
    def _reasoning_form(self) -> Literal["field", "part", "inline", "none"]:
        for answer in ({**_REPLY, **_FIELD}, {**self._call, **_FIELD}):
            messages = [QUESTION, _REPLY, _FOLLOW_UP, answer]
            # With thinking off, a template that reads the field may not print it.
            if _THOUGHT in self._try(messages) + self._try(
                messages, enable_thinking=True, thinking=True
            ):
                return "field"
        parts = self._try([QUESTION, {"role": "assistant", "content": _parts(_THOUGHT, _ANSWER)}])
        if _THOUGHT in parts and not re.search("['\"]type['\"]", parts):
            return "part"
        if CLOSE_THINK in self.template.source and _THOUGHT in self._try([QUESTION, _INLINE]):
            return "inline"
        return "none"

    @cached_property
    def _takes_inline(self) -> bool:
        """Whether think tags go in as written: the template parses them, or has no other way."""
        if _THOUGHT not in self._try([QUESTION, _INLINE]):
            return False
        parses = _THOUGHT not in self._try([QUESTION, _INLINE, _FOLLOW_UP], prompt=True)
        return parses or self._reasoning_form in ("inline", "none")

    def _format_reasoning(self, message: Message) -> dict[str, Any]:
        reasoning, content = message.reasoning, message.content
        match self._reasoning_form:
            case "field":
                return dict.fromkeys(_FIELD, reasoning)
            case "part":
                return {"content": _parts(reasoning, content)}
            case "inline":
                return {"content": f"{OPEN_THINK}\n{reasoning}\n{CLOSE_THINK}\n\n{content}"}
            case "none":
                return {}


def _unusable(cause: str) -> UsageError:
    return UsageError(
        f"The chat template {cause}. Check the template options, or give another template with "
        "--chat-template."
    )


def _parts(reasoning: str, content: str) -> list[dict[str, str]]:
    return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]


def _probe_call(*, as_object: bool) -> dict[str, Any]:
    call = _format_call(ToolCall("look_up", {"key": _VALUE}, _CALL_ID), as_object)
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _format_call(call: ToolCall, as_object: bool) -> dict[str, Any]:
    arguments = call.arguments
    if as_object and isinstance(arguments, str):
        arguments = parse_json(arguments, what="the 'arguments' text of a tool call")
        if not isinstance(arguments, dict):
            raise BadRow("a tool call's arguments are no object", str(call.arguments)[:80])
    elif not as_object and not isinstance(arguments, str):
        arguments = to_json(arguments)
    formatted = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return formatted if call.id is None else {"id": call.id, **formatted}
