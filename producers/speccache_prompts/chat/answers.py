"""Parsing a generated answer into a message, as a server does before the next request."""

import re
from array import array
from collections.abc import Sequence
from functools import cached_property, partial

from speccache_prompts.chat.profile import QUESTION, TemplateProfile
from speccache_prompts.chat.template import Tools
from speccache_prompts.chat.turns import TurnRenderer
from speccache_prompts.encoder import Encoder
from speccache_prompts.errors import BadRow
from speccache_prompts.rows.conversation import Message, ToolCall
from speccache_prompts.rows.think_tags import CLOSE_THINK, OPEN_THINK

_ANSWER, _THOUGHT, _TOOL, _CALL_ID = "Zq7answer", "Zq7thought", "Zq7tool", "Zq7callid"


class AnswerParser:
    """Learns the delimiters from the text that the template gives probe answers."""

    def __init__(self, profile: TemplateProfile, encoder: Encoder, tools: Tools) -> None:
        self._profile = profile
        self._encoder = encoder
        self._tools = tools

    def parse(self, token_ids: Sequence[int]) -> Message:
        ids, encoder = array("i", token_ids), self._encoder
        stop = encoder.decode_one(ids.pop()) if ids[-1] in encoder.stop_ids else ""
        text = encoder.decode(ids)
        reasoning, content = self._split(text)
        if self._tools and self._calls_tool(content or text, stop):
            raise BadRow("an earlier answer calls a tool, and there is no result to give it")
        # Left in, special tokens would become the template's own markers in the next prompt.
        clean = partial(encoder.without_special_tokens, ids=ids)
        if reasoning is None:
            return Message("assistant", clean(content.removeprefix(self._plain_opening)))
        return Message("assistant", clean(content), clean(reasoning))

    def _split(self, text: str) -> tuple[str | None, str]:
        """An answer that ends within its reasoning has no content."""
        opener, closer = self._delimiters
        if not closer.strip():
            return None, text
        reasoning, closed, content = text.partition(closer.strip())
        if not (closed or text.lstrip().startswith(opener.strip())):
            return None, text
        reasoning = reasoning.lstrip().removeprefix(opener.strip())
        return reasoning.strip("\n"), content.lstrip("\n") if closer[-1] == "\n" else content

    @cached_property
    def _delimiters(self) -> tuple[str, str]:
        """What the target writes before and after reasoning. The prompt may hold the first."""
        written = self._completion(Message("assistant", _ANSWER, _THOUGHT))
        opener, found, rest = written.partition(_THOUGHT)
        if found:
            return opener, rest.partition(_ANSWER)[0]
        if CLOSE_THINK in self._profile.template.source:
            return OPEN_THINK, f"{CLOSE_THINK}\n\n"
        return "", ""

    @cached_property
    def _plain_opening(self) -> str:
        """What the target writes before an answer without reasoning, such as its channel."""
        return self._completion(Message("assistant", _ANSWER)).partition(_ANSWER)[0]

    def _calls_tool(self, text: str, stop: str) -> bool:
        call = Message("assistant", "", calls=(ToolCall(_TOOL, {}, _CALL_ID),))
        if stop and stop == self._profile.ending(call).stop != self._profile.answer_ending.stop:
            return True
        opening, *rest = re.split(f"{_TOOL}|{_CALL_ID}", self._completion(call), maxsplit=1)
        opening = "".join(opening.removeprefix(self._plain_opening.rstrip()).split())
        return bool(rest and opening) and opening in "".join(text.split())

    def _completion(self, answer: Message) -> str:
        messages = [Message("user", QUESTION["content"]), answer]
        try:
            (turn,) = TurnRenderer(self._profile, messages, self._tools).at([1])
        except BadRow:
            return ""
        return turn.completion
