"""Renders each answer as it is served: the target's prompt, and the text that it generates."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from speccache_prompts.chat.profile import QUESTION, TemplateProfile
from speccache_prompts.chat.template import Spans, Tools
from speccache_prompts.errors import BadRow
from speccache_prompts.notices import Notice
from speccache_prompts.rows.conversation import Message
from speccache_prompts.rows.think_tags import CLOSE_THINK, OPEN_THINK, with_texts

# Up to this many answers, rendering each one's whole history costs no more than the short cut.
_FEW_ANSWERS = 4
_EMPTY_THINK = re.compile(rf"\s*{OPEN_THINK}(?=\s*{CLOSE_THINK})")
# RenderedText within an answer, to find where the template puts that position.
_MARK = "Zq7mark{}Zq7"
_ANY_MARK = re.compile(_MARK.format(r"(\d+)"))


@dataclass(frozen=True)
class RenderedText:
    """What a template writes for an answer after the generation prompt."""

    text: str
    #: The spans of `text` that lie outside the template's generation tags.
    untagged: Spans = field(default_factory=list)
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True)
class RenderedTurn:
    #: The answer's position among the messages.
    index: int
    prompt: str
    #: What the target generates, its stop token included.
    completion: str
    #: What the template writes after that.
    trailer: str
    untagged: Spans
    notices: tuple[Notice, ...]
    #: The spans of `completion` that the data marks as not supervised.
    masked: Spans = field(default_factory=list)
    #: How many characters of `completion` the data gives the target as part of the prompt.
    prefill: int = 0


class TurnRenderer:
    """The turns of one conversation."""

    def __init__(self, profile: TemplateProfile, messages: list[Message], tools: Tools) -> None:
        self._profile = profile
        self._messages = messages
        self._tools = tools
        self._formatted = [profile.format(message) for message in messages]

    def at(self, indices: list[int]) -> Iterator[RenderedTurn]:
        """Yield the turns of the answers at `indices`, which ascend."""
        known = self._from_pieces(indices[-1]) if len(indices) > _FEW_ANSWERS else None
        for index in indices:
            if known is not None and index in known[1]:
                length, written = known[1][index]
                yield self._turn(index, known[0][:length], written)
            else:
                last = known is not None and index == indices[-1]
                prompt = known[0] if known and last else self._prompt(self._formatted[:index])
                yield self._turn(index, prompt, self._written(index, prompt, self._messages[index]))

    def _from_pieces(self, last: int) -> tuple[str, dict[int, tuple[int, RenderedText]]] | None:
        """Find the earlier turns in linear time, or return None if the template rewrites them.

        Each answer is rendered right behind the first prompt, once as the last message and once as
        history. The pieces count only if they add up to the real last prompt, to the character.
        Returns that prompt, and for each earlier answer its prompt's length and its text.
        """
        answers = [i for i in range(1, last + 1) if self._messages[i].role == "assistant"]
        opening = self._formatted[: answers[0]]
        whole = self._prompt(self._formatted[:last])
        found = {}
        try:
            first = self._prompt(opening)
            if not whole.startswith(first):
                return None
            length = len(first)
            for index, following in itertools.pairwise(answers):
                written = self._after(first, [*opening, self._formatted[index]])
                history = self._prompt(opening + self._formatted[index:following])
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
        return self._profile.prompt(messages, self._tools)

    def _after(self, prompt: str, messages: list[dict[str, Any]]) -> RenderedText | None:
        """Return what the finished conversation adds to `prompt`, if it begins with that."""
        text, tagged = self._profile.template.render_tagged(messages, self._tools)
        if not text.startswith(prompt):
            return None
        untagged, at = [], len(prompt)
        if self._profile.tags_work:
            for start, end in [*sorted(tagged), (len(text), len(text))]:
                if start > at:
                    untagged.append((at - len(prompt), start - len(prompt)))
                at = max(at, end)
        return RenderedText(text[len(prompt) :], untagged)

    def _written(self, index: int, prompt: str, message: Message) -> RenderedText:
        """Render `message` as the answer at `index`."""
        answer = self._profile.format(message)
        if written := self._after(prompt, [*self._formatted[:index], answer]):
            return written
        # Finishing the turn changed something. If it was the history, the answer alone will do.
        # If it was the reasoning, the prompt has turned thinking off and the target writes none.
        short = self._prompt([QUESTION])
        bare = self._profile.format(replace(message, reasoning="", inline=None))
        if written := self._after(short, [QUESTION, answer]):
            return replace(written, notices=(Notice.PROMPT_DIFFERS,))
        if bare != answer and (written := self._after(short, [QUESTION, bare])):
            return written
        opens_think = prompt.rstrip().endswith(OPEN_THINK)
        if not opens_think and (written := self._closed_empty(short, message)):
            return written
        # So the header differs from the generation prompt: take what follows the header.
        head = short.rpartition(QUESTION["content"])
        written = self._after(head[0] + head[1] + self._profile.header, [QUESTION, bare])
        if written is None:
            if written := self._closed_empty(short, message):
                return written
            raise BadRow("the chat template starts the answer in a way that fits no prompt")
        written = replace(written, notices=(Notice.PROMPT_DIFFERS,))
        if not opens_think:
            return written
        # The prompt opens a think block that the finished turn lacks, and the target must close.
        _, closer, after = self._profile.header.rpartition(CLOSE_THINK)
        block = message.reasoning + (closer + after if closer else f"\n{CLOSE_THINK}\n\n")
        notice = Notice.REASONING_RESTORED if message.reasoning else Notice.THINK_CLOSED
        return _inserted(written, 0, block, notice)

    def _closed_empty(self, prompt: str, message: Message) -> RenderedText | None:
        """Close a reasoning block that the prompt opens, in whatever markers the template has."""
        mark = _MARK.format("")
        answer = self._profile.format(replace(message, reasoning=mark, inline=None))
        try:
            written = self._after(prompt, [QUESTION, answer])
        except BadRow:
            return None
        if message.reasoning.strip() or written is None or mark not in written.text:
            return None
        at = written.text.index(mark)

        def moved(offset: int) -> int:
            return offset if offset <= at else max(offset - len(mark), at)

        untagged = [(moved(start), moved(end)) for start, end in written.untagged]
        return RenderedText(written.text.replace(mark, "", 1), untagged, (Notice.THINK_CLOSED,))

    def _with_reasoning(self, written: RenderedText, answer: Message) -> RenderedText:
        """Put back reasoning that the target generates and the template does not print."""
        if not answer.reasoning.strip():
            return written
        if empty := _EMPTY_THINK.match(written.text):
            # The block is the target's to write, so it is the template that emptied it.
            return _inserted(written, empty.end(), answer.reasoning, Notice.REASONING_RESTORED)
        if not answer.calls and (around := self._profile.call_only_reasoning):
            return _inserted(written, 0, answer.reasoning.join(around), Notice.REASONING_RESTORED)
        return written

    def _turn(self, index: int, prompt: str, written: RenderedText) -> RenderedTurn:
        answer = self._messages[index]
        written = self._with_reasoning(written, answer)
        ending = self._profile.ending(answer)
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
        turn = RenderedTurn(index, prompt, body + ending.stop, trailer, untagged, written.notices)
        if answer.has_spans:
            turn = self._with_spans(turn, answer)
        if answer.finished:
            return turn
        if not answer.calls:
            # The template closes blocks and opens channels that the target never reached.
            end = len(answer.reasoning + answer.content)
            lost = 0 if answer.cut_in_reasoning else len(body)
            body = body[: self._locate(turn, answer, [end]).get(end, lost)]
        return replace(
            turn, completion=body, trailer="", notices=(*turn.notices, Notice.UNFINISHED)
        )

    def _with_spans(self, turn: RenderedTurn, answer: Message) -> RenderedTurn:
        wanted = {offset for start, end in answer.masked for offset in (start or end, end)}
        wanted |= set() if answer.prefill is None else {answer.prefill}
        found = {}
        boundary = len(answer.reasoning)
        if boundary in wanted and answer.calls and not answer.content:
            # A mark would give the answer text, which templates print in another way.
            printed = answer.reasoning.strip() in turn.completion
            found[boundary] = self._profile.reasoning_end(turn.completion, answer, printed=printed)
        found |= self._locate(turn, answer, sorted(wanted - found.keys()))
        # Positions in reasoning that the template loses all lie before the rest.
        found |= {offset: 0 for offset in wanted - found.keys() if offset < boundary}
        if wanted - found.keys():
            raise BadRow("the chat template alters an answer that is supervised in part")
        masked = [(found[start] if start else 0, found[end]) for start, end in answer.masked]
        prefill = 0 if answer.prefill is None else found[answer.prefill]
        return replace(turn, masked=masked, prefill=prefill)

    def _locate(self, turn: RenderedTurn, answer: Message, offsets: list[int]) -> dict[int, int]:
        """Map ascending offsets in `reasoning + content` to the completion, where it has them.

        A search could find the answer's words in a header, so it is rendered again with marks.
        """
        if not offsets:
            return {}
        boundary = len(answer.reasoning)
        first = [offset for offset in offsets if offset < boundary or answer.cut_in_reasoning]
        marked = with_texts(
            answer,
            _with_marks(answer.reasoning, first, 0),
            _with_marks(answer.content, offsets[len(first) :], boundary),
        )
        written = self._with_reasoning(self._written(turn.index, turn.prompt, marked), marked)
        pieces = _ANY_MARK.split(written.text)
        found, at = {}, 0
        for piece, offset in zip(pieces[::2], pieces[1::2], strict=False):
            # A mark keeps the white space beside it from being trimmed.
            forms = (piece, piece.rstrip(), piece.lstrip(), piece.strip())
            form = next((form for form in forms if turn.completion.startswith(form, at)), None)
            if form is None:
                break
            at = found[int(offset)] = at + len(form)
        return found


def _with_marks(text: str, offsets: list[int], base: int) -> str:
    pieces, at = [], 0
    for offset in offsets:
        pieces += [text[at : offset - base], _MARK.format(offset)]
        at = offset - base
    return "".join(pieces) + text[at:]


def _inserted(written: RenderedText, at: int, text: str, notice: Notice) -> RenderedText:
    moved = [
        (start + len(text) if start >= at else start, end + len(text) if end > at else end)
        for start, end in written.untagged
    ]
    return RenderedText(written.text[:at] + text + written.text[at:], moved, (notice,))
