"""Each answer as it is served: the prompt that the target gets, and the text that it writes."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from speccache_prompts.chat.dialect import QUESTION, Dialect
from speccache_prompts.chat.template import Spans, Tools
from speccache_prompts.faults import BadRow
from speccache_prompts.notices import Notice
from speccache_prompts.rows.messages import CLOSE_THINK, OPEN_THINK, Message

# Up to this many answers, rendering each one's whole history costs no more than the short cut.
_FEW_ANSWERS = 4
_EMPTY_THINK = re.compile(rf"\s*{OPEN_THINK}(?=\s*{CLOSE_THINK})")


@dataclass(frozen=True)
class Written:
    """What a template writes for an answer after the generation prompt."""

    text: str
    #: The stretches of `text` that lie outside the template's generation tags.
    untagged: Spans = field(default_factory=list)
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True)
class Turn:
    #: The answer's place among the messages.
    index: int
    prompt: str
    #: What the target generates, its stop token included.
    completion: str
    #: What the template writes after that.
    trailer: str
    untagged: Spans
    notices: tuple[Notice, ...]


class Turns:
    """The turns of one conversation."""

    def __init__(self, dialect: Dialect, messages: list[Message], tools: Tools) -> None:
        self._dialect = dialect
        self._messages = messages
        self._tools = tools
        self._spelt = [dialect.spell(message) for message in messages]

    def at(self, indices: list[int]) -> Iterator[Turn]:
        """Yield the turns of the answers at `indices`, which ascend."""
        known = self._from_pieces(indices[-1]) if len(indices) > _FEW_ANSWERS else None
        for index in indices:
            if known is not None and index in known[1]:
                length, written = known[1][index]
                yield self._turn(index, known[0][:length], written)
            else:
                last = known is not None and index == indices[-1]
                prompt = known[0] if known and last else self._prompt(self._spelt[:index])
                yield self._turn(index, prompt, self._written(index, prompt))

    def _from_pieces(self, last: int) -> tuple[str, dict[int, tuple[int, Written]]] | None:
        """Find the earlier turns in linear time, or return None if the template rewrites them.

        Each answer is rendered right behind the first prompt, once as the last message and once as
        history. The pieces count only if they add up to the real last prompt, to the character.
        Returns that prompt, and for each earlier answer its prompt's length and its text.
        """
        answers = [i for i in range(1, last + 1) if self._messages[i].role == "assistant"]
        opening = self._spelt[: answers[0]]
        whole = self._prompt(self._spelt[:last])
        found = {}
        try:
            first = self._prompt(opening)
            if not whole.startswith(first):
                return None
            length = len(first)
            for index, following in itertools.pairwise(answers):
                written = self._after(first, [*opening, self._spelt[index]])
                history = self._prompt(opening + self._spelt[index:following])
                if written is None or not history.startswith(first + written.text):
                    return None
                if not whole.startswith(history[len(first) :], length):
                    return None
                found[index] = (length, written)
                length += len(history) - len(first)
        except BadRow:
            return None
        return (whole, found) if length == len(whole) else None

    def _prompt(self, messages: list[dict[str, Any]]) -> str:
        return self._dialect.prompt(messages, self._tools)

    def _after(self, prompt: str, messages: list[dict[str, Any]]) -> Written | None:
        """Return what the finished conversation adds to `prompt`, if it begins with that."""
        text, tagged = self._dialect.template.render_tagged(messages, self._tools)
        if not text.startswith(prompt):
            return None
        untagged, at = [], len(prompt)
        if self._dialect.tags_work:
            for start, end in [*sorted(tagged), (len(text), len(text))]:
                if start > at:
                    untagged.append((at - len(prompt), start - len(prompt)))
                at = max(at, end)
        return Written(text[len(prompt) :], untagged)

    def _written(self, index: int, prompt: str) -> Written:
        answer = self._spelt[index]
        if written := self._after(prompt, [*self._spelt[:index], answer]):
            return written
        # Finishing the turn changed something. If it was the history, the answer alone will do.
        # If it was the reasoning, the prompt has turned thinking off and the target writes none.
        short = self._prompt([QUESTION])
        bare = self._dialect.spell(replace(self._messages[index], reasoning="", inline=None))
        if written := self._after(short, [QUESTION, answer]):
            return replace(written, notices=(Notice.PROMPT_DIFFERS,))
        if bare != answer and (written := self._after(short, [QUESTION, bare])):
            return written
        # So the header differs from the generation prompt: take what follows the header.
        head = short.rpartition(QUESTION["content"])
        written = self._after(head[0] + head[1] + self._dialect.header, [QUESTION, bare])
        if written is None:
            raise BadRow("the chat template starts the answer in a way that fits no prompt")
        written = replace(written, notices=(Notice.PROMPT_DIFFERS,))
        if not prompt.rstrip().endswith(OPEN_THINK):
            return written
        # The prompt opens a think block that the finished turn lacks, and the target must close.
        reasoning = self._messages[index].reasoning
        _, closer, after = self._dialect.header.rpartition(CLOSE_THINK)
        block = reasoning + (closer + after if closer else f"\n{CLOSE_THINK}\n\n")
        notice = Notice.REASONING_RESTORED if reasoning else Notice.THINK_CLOSED
        return _inserted(written, 0, block, notice)

    def _turn(self, index: int, prompt: str, written: Written) -> Turn:
        answer = self._messages[index]
        if answer.reasoning.strip() and (empty := _EMPTY_THINK.match(written.text)):
            # The block is the target's to write, so it is the template that emptied it.
            written = _inserted(written, empty.end(), answer.reasoning, Notice.REASONING_RESTORED)
        ending = self._dialect.ending(answer)
        text, trailer = written.text, ""
        if ending.trailer and text.endswith(ending.trailer):
            text, trailer = text[: -len(ending.trailer)], ending.trailer
        if ending.appended:
            body, trailer = text, ""
        elif text.endswith(ending.stop):
            body = text.removesuffix(ending.stop)
        else:
            raise BadRow("the chat template ends the answer without its stop token", text[-60:])
        # A stop token is generated whether or not the tags around its answer take it in.
        untagged = [(a, min(b, len(body))) for a, b in written.untagged if a < len(body)]
        if written.untagged == [(0, len(written.text))]:
            untagged = [(0, len(body + ending.stop))]
        if not answer.finished:
            return Turn(index, prompt, body, "", untagged, (*written.notices, Notice.UNFINISHED))
        return Turn(index, prompt, body + ending.stop, trailer, untagged, written.notices)


def _inserted(written: Written, at: int, text: str, notice: Notice) -> Written:
    moved = [
        (start + len(text) * (start >= at), end + len(text) * (end > at))
        for start, end in written.untagged
    ]
    return Written(written.text[:at] + text + written.text[at:], moved, (notice,))
