"""A conversation's samples: as few as keep every answer behind the tokens it is served with."""

import re
from array import array
from dataclasses import dataclass, field

import numpy as np

from speccache_prompts.chat.dialect import Dialect
from speccache_prompts.chat.omissions import lost_from_answer, lost_from_prompt
from speccache_prompts.chat.template import Spans
from speccache_prompts.chat.turns import Turn, Turns
from speccache_prompts.encoder import Encoder, GrowingText, Ids, common_length
from speccache_prompts.faults import BadRow
from speccache_prompts.notices import Notice
from speccache_prompts.rows.messages import CLOSE_THINK, OPEN_THINK, Message, split_at_any_closer
from speccache_prompts.rows.shapes import Conversation
from speccache_prompts.rows.tokens import Tokens

_EMPTY_BLOCK = re.compile(rf"\s*({OPEN_THINK})?\s*{CLOSE_THINK}\s*")


@dataclass
class _Sample:
    ids: Ids
    last: Turn
    supervised: Spans = field(default_factory=list)
    trailer: Ids = field(default_factory=lambda: array("i"))

    def tokens(self) -> Tokens:
        ids = np.array(self.ids + self.trailer, np.int32)
        mask = np.zeros(len(ids), np.bool_)
        for start, end in self.supervised:
            mask[start:end] = True
        return Tokens(ids, mask)


@dataclass(frozen=True)
class SampleBuilder:
    dialect: Dialect
    encoder: Encoder
    max_length: int | None
    mask_reasoning: bool
    last_turn_only: bool

    def samples(self, conversation: Conversation, notices: set[Notice]) -> dict[int, Tokens]:
        """Return the samples by the number of their last answer, from 1. Adds to `notices`."""
        messages = self._usable(conversation, notices)
        answers = [i for i, message in enumerate(messages) if message.role == "assistant"]
        indices = self._supervised(messages, answers, notices)
        text = GrowingText(self.encoder, self.max_length)
        samples: list[_Sample] = []
        for turn in Turns(self.dialect, messages, conversation.tools).at(indices):
            answer = messages[turn.index]
            lost = lost_from_answer(turn.completion, answer)
            if (
                self.dialect.drops_reasoning(answer)
                and Notice.REASONING_RESTORED not in turn.notices
            ):
                lost.add(Notice.LOST_REASONING)
            notices.update(lost, turn.notices)
            if Notice.LOST_TOOL_CALL in lost and not _keeps_anything(turn, answer):
                continue
            prompt_ids = text.encode(turn.prompt)
            if not prompt_ids:
                raise BadRow("the prompt has no tokens")
            full = self.max_length is not None and len(prompt_ids) >= self.max_length
            if full and samples:
                notices.add(Notice.ANSWERS_CUT_OFF)
            if samples and prompt_ids[: len(samples[-1].ids)] == samples[-1].ids:
                samples[-1].last = turn
                self._add_answer(samples[-1], prompt_ids, self._hidden(turn, answer, lost), text)
            elif not (full and samples):
                samples.append(_Sample(prompt_ids, turn))
                self._add_answer(samples[-1], prompt_ids, self._hidden(turn, answer, lost), text)
            # A new question may shorten the history once, but after that it only grows.
            if full and messages[turn.index - 1].role == "user":
                break
        if not samples:
            raise BadRow("the chat template loses the tool calls, and no other answer is left")
        last = samples[-1].last
        notices |= self._lost(last.prompt, messages[: last.index], conversation)
        numbers = {index: number for number, index in enumerate(answers, 1)}
        return {numbers[sample.last.index]: sample.tokens() for sample in samples}

    def prompt(self, conversation: Conversation, notices: set[Notice]) -> Tokens:
        """Return what a server would give the target to answer the conversation."""
        messages = self._usable(conversation, notices)
        spelt = [self.dialect.spell(message) for message in messages]
        text = self.dialect.prompt(spelt, conversation.tools)
        notices |= self._lost(text, messages, conversation)
        ids = self.encoder.encode(self.encoder.clip(text, self.max_length))
        return Tokens.unsupervised(np.array(ids, np.int32))

    def _lost(self, prompt: str, history: list[Message], conversation: Conversation) -> set[Notice]:
        lost = lost_from_prompt(prompt, history)
        if conversation.tools and not self.dialect.prints_tools:
            lost.add(Notice.LOST_TOOLS)
        return lost

    def _usable(self, conversation: Conversation, notices: set[Notice]) -> list[Message]:
        messages = conversation.messages
        if CLOSE_THINK in self.dialect.template.source:
            messages = [split_at_any_closer(message) for message in messages]
        if any(self.encoder.holds_special_token(m.content + m.reasoning) for m in messages):
            notices.add(Notice.SPECIAL_TOKEN_TEXT)
        first = next(
            (i for i, m in enumerate(messages) if m.role not in ("system", "developer")), 0
        )
        question = next((i for i, m in enumerate(messages) if m.role == "user"), 0)
        if first < question:
            try:
                opening = [self.dialect.spell(message) for message in messages[: question + 1]]
                self.dialect.prompt(opening, conversation.tools)
            except BadRow:
                notices.add(Notice.GREETING_DROPPED)
                return messages[:first] + messages[question:]
        return messages

    def _supervised(
        self, messages: list[Message], answers: list[int], notices: set[Notice]
    ) -> list[int]:
        if not answers:
            raise BadRow("the conversation has no answer")
        if answers[-1] < len(messages) - 1:
            notices.add(Notice.UNANSWERED)
        # What the assistant says before any question is no answer, unless there is no question.
        question = next((i for i, message in enumerate(messages) if message.role == "user"), 0)
        asked = [index for index in answers if index > question]
        if not asked:
            raise BadRow("the conversation has no answer that follows a question")
        wanted = [index for index in asked if messages[index].wanted]
        wanted = wanted[-1:] if self.last_turn_only or self.dialect.tags_last_only else wanted
        if not wanted:
            raise BadRow("every answer has a weight of 0, or is marked as not to be trained on")
        indices = [index for index in wanted if not messages[index].is_empty]
        if not indices:
            raise BadRow("the answer is empty")
        if len(indices) < len(wanted):
            notices.add(Notice.EMPTY_ANSWER)
        return indices

    def _add_answer(
        self, sample: _Sample, prompt_ids: Ids, hidden: Spans, text: GrowingText
    ) -> None:
        turn = sample.last
        ids = text.continuation(turn.prompt, prompt_ids, turn.completion)
        sample.ids, sample.trailer = prompt_ids + ids, array("i")
        if turn.trailer:
            served = text.encode(turn.prompt + turn.completion)
            whole = text.encode(turn.prompt + turn.completion + turn.trailer)
            if whole[: len(served)] == served:
                sample.trailer = whole[len(served) :]

        def token_at(character: int) -> int:
            before = text.continuation(turn.prompt, prompt_ids, turn.completion[:character])
            # Cutting the text may have changed its last tokens, so these are measured as text.
            count, decode = common_length(before, ids), self.encoder.decode
            start = max(count - 1, 0)
            room = len(decode(before[start:]))
            while count < len(ids) and len(decode(ids[start : count + 1])) <= room:
                count += 1
            return len(prompt_ids) + count

        at = len(prompt_ids)
        for start, end in sorted(hidden):
            if start < end:
                sample.supervised.append((at, max(at, token_at(start))))
                at = max(at, token_at(end))
        sample.supervised.append((at, len(sample.ids)))

    def _hidden(self, turn: Turn, answer: Message, lost: set[Notice]) -> Spans:
        """Return the characters of the completion that are not supervised."""
        if not self.mask_reasoning:
            return turn.untagged
        return [*turn.untagged, (0, self._reasoning_end(turn, answer, lost))]

    def _reasoning_end(self, turn: Turn, answer: Message, lost: set[Notice]) -> int:
        """Return where the answer proper begins, behind the reasoning and its delimiters."""
        text, reasoning = turn.completion, answer.reasoning.strip()
        if not reasoning or Notice.LOST_REASONING in lost:
            empty = _EMPTY_BLOCK.match(text)
            return empty.end() if empty else 0
        start = text.find(reasoning)
        while start >= 0:
            rest = text[start + len(reasoning) :].lstrip()
            for closer in self.dialect.reasoning_closers:
                if rest.startswith(closer):
                    return len(text) - len(rest[len(closer) :].lstrip())
            start = text.find(reasoning, start + 1)
        if reasoning in answer.content:  # Lost after all: the answer only repeats its words.
            return 0
        raise BadRow("--mask-reasoning cannot tell where the chat template ends the reasoning")


def _keeps_anything(turn: Turn, answer: Message) -> bool:
    """An answer that lost its only content would teach the draft to stop at once."""
    return bool(answer.content.strip()) or any(c.name in turn.completion for c in answer.calls)
