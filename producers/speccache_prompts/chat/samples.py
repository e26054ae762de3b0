"""Builds the fewest samples in which each answer follows the prompt that a server would send."""

import itertools
from array import array
from dataclasses import dataclass, field, replace

import numpy as np

from speccache import CaptureSettings
from speccache_prompts.chat.omissions import has_unparsed_call, lost_from_answer, lost_from_prompt
from speccache_prompts.chat.profile import TemplateProfile
from speccache_prompts.chat.template import Spans
from speccache_prompts.chat.turns import RenderedTurn, TurnRenderer
from speccache_prompts.encoder import Encoder, GrowingText, Ids, common_length
from speccache_prompts.errors import USE_GENERATE, BadRow
from speccache_prompts.notices import Notice
from speccache_prompts.rows.conversation import Conversation, Message
from speccache_prompts.rows.think_tags import CLOSE_THINK, split_at_any_closer
from speccache_prompts.rows.tokens import Tokens


@dataclass
class _PartialSample:
    ids: Ids
    last: RenderedTurn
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
    profile: TemplateProfile
    encoder: Encoder
    settings: CaptureSettings

    def samples(self, conversation: Conversation, notices: set[Notice]) -> dict[int, Tokens]:
        """Return the samples by the number of their last answer, from 1. Adds to `notices`."""
        messages = self._usable(conversation, notices)
        answers = [i for i, message in enumerate(messages) if message.role == "assistant"]
        indices = self._supervised(messages, answers, notices)
        limit = self.settings.max_length
        text = GrowingText(self.encoder, limit)
        samples: list[_PartialSample] = []
        skipped = "the tool calls"
        for turn in TurnRenderer(self.profile, messages, conversation.tools).at(indices):
            answer = messages[turn.index]
            lost = lost_from_answer(turn.completion, answer)
            if (
                self.profile.drops_reasoning(answer)
                and Notice.REASONING_RESTORED not in turn.notices
            ):
                lost.add(Notice.LOST_REASONING)
            notices.update(lost, turn.notices)
            if len(answer.calls) > 1 and not self.profile.prints_parallel_calls:
                notices.add(Notice.LOST_TOOL_CALL)
            if Notice.LOST_TOOL_CALL in lost and not _keeps_anything(turn, answer):
                continue
            if answer.cut_in_reasoning and not turn.completion:
                skipped = "the reasoning in which an answer was cut"
                continue
            turn = self._as_served(turn, answer, lost)
            prompt_ids = text.encode(turn.prompt)
            if not prompt_ids:
                raise BadRow("the prompt has no tokens")
            full = limit is not None and len(prompt_ids) >= limit
            if full and samples:
                notices.add(Notice.ANSWERS_CUT_OFF)
            if samples and prompt_ids[: len(samples[-1].ids)] == samples[-1].ids:
                samples[-1].last = turn
                self._add_answer(samples[-1], prompt_ids, text)
            elif not (full and samples):
                samples.append(_PartialSample(prompt_ids, turn))
                self._add_answer(samples[-1], prompt_ids, text)
            # A new question may shorten the history once, but after that it only grows.
            if full and messages[turn.index - 1].role == "user":
                break
        if not samples:
            raise BadRow(f"the chat template loses {skipped}, and no other answer is left")
        last = samples[-1].last
        history = messages[: last.index]
        notices |= lost_from_prompt(self.profile, last.prompt, history, conversation.tools)
        numbers = {index: number for number, index in enumerate(answers, 1)}
        return {numbers[sample.last.index]: sample.tokens() for sample in samples}

    def prompt(self, conversation: Conversation, notices: set[Notice]) -> Tokens:
        """Return what a server would give the target to answer the conversation."""
        messages = self._usable(conversation, notices)
        if conversation.later_turns:
            notices.add(Notice.LATER_TURNS)
        if messages[-1].role == "assistant":
            (turn,) = TurnRenderer(self.profile, messages, conversation.tools).at(
                [len(messages) - 1]
            )
            notices.update(lost_from_answer(turn.completion, messages[-1]), [Notice.PREFILLED])
            text = turn.prompt + turn.completion
        else:
            text = self.profile.prompt(list(map(self.profile.format, messages)), conversation.tools)
        notices |= lost_from_prompt(self.profile, text, messages, conversation.tools)
        ids = self.encoder.encode(self.encoder.clip(text, self.settings.max_length))
        return Tokens.unsupervised(np.array(ids, np.int32))

    def _usable(self, conversation: Conversation, notices: set[Notice]) -> list[Message]:
        messages: list[Message] = []
        for message in conversation.messages:
            if not (message.with_tags and self.profile.keeps_tags(message)):
                messages.append(message)
            elif not messages or messages[-1] is not message.with_tags:
                messages.append(message.with_tags)
        if has_unparsed_call(conversation.messages):
            notices.add(Notice.UNPARSED_CALL)
        if any(message.calls for message in messages) and self.profile.matches_results_by_id:
            messages = _with_call_ids(messages)
        if CLOSE_THINK in self.profile.template.source:
            messages = [split_at_any_closer(message) for message in messages]
        if any(self.encoder.holds_special_token(m.content + m.reasoning) for m in messages):
            notices.add(Notice.SPECIAL_TOKEN_TEXT)
        first = next(
            (i for i, m in enumerate(messages) if m.role not in ("system", "developer")), 0
        )
        question = next((i for i, m in enumerate(messages) if m.role == "user"), 0)
        if first < question:
            try:
                opening = [self.profile.format(message) for message in messages[: question + 1]]
                self.profile.prompt(opening, conversation.tools)
            except BadRow:
                notices.add(Notice.GREETING_DROPPED)
                return messages[:first] + messages[question:]
        return messages

    def _supervised(
        self, messages: list[Message], answers: list[int], notices: set[Notice]
    ) -> list[int]:
        if answers[-1] < len(messages) - 1:
            notices.add(Notice.UNANSWERED)
        # What the assistant says before any question is no answer, unless there is no question.
        question = next((i for i, message in enumerate(messages) if message.role == "user"), 0)
        asked = [index for index in answers if index > question]
        if not asked:
            raise BadRow(
                "the conversation has no answer that follows a question", remedy=USE_GENERATE
            )
        wanted = [index for index in asked if messages[index].supervised]
        if self.settings.last_turn_only or self.profile.tags_last_only:
            wanted = wanted[-1:]
        if not wanted:
            raise BadRow("every answer has a weight of 0, or is marked as not to be trained on")
        indices = [index for index in wanted if not messages[index].is_empty]
        if not indices:
            raise BadRow("the answer is empty", remedy=USE_GENERATE)
        if len(indices) < len(wanted):
            notices.add(Notice.EMPTY_ANSWER)
        return indices

    def _add_answer(self, sample: _PartialSample, prompt_ids: Ids, text: GrowingText) -> None:
        turn = sample.last
        ids = text.continuation(turn.prompt, prompt_ids, turn.completion)
        sample.ids, sample.trailer = prompt_ids + ids, array("i")
        if turn.trailer:
            served = text.encode(turn.prompt + turn.completion)
            whole = text.encode(turn.prompt + turn.completion + turn.trailer)
            if whole[: len(served)] == served:
                sample.trailer = whole[len(served) :]

        def token_at(character: int, *, round_up: bool = False) -> int:
            before = text.continuation(turn.prompt, prompt_ids, turn.completion[:character])
            # Cutting the text may have changed its last tokens, so these are measured as text.
            count, decode = common_length(before, ids), self.encoder.decode
            start = max(count - 1, 0)
            room = len(decode(before[start:]))
            while count < len(ids) and len(decode(ids[start : count + 1])) <= room:
                count += 1
            if round_up and count < len(ids) and len(decode(ids[start:count])) < room:
                count += 1
            return len(prompt_ids) + count

        at = len(prompt_ids)
        # As in axolotl, a token that reaches into a masked part is not supervised.
        for start, end in sorted([*turn.untagged, *turn.masked]):
            if start < end:
                sample.supervised.append((at, max(at, token_at(start))))
                at = max(at, token_at(end, round_up=(start, end) in turn.masked))
        sample.supervised.append((at, len(sample.ids)))

    def _as_served(self, turn: RenderedTurn, answer: Message, lost: set[Notice]) -> RenderedTurn:
        """Apply --mask-reasoning, and move a prefill from the completion to the prompt."""
        if self.settings.mask_reasoning:
            printed = Notice.LOST_REASONING not in lost
            end = self.profile.reasoning_end(turn.completion, answer, printed=printed)
            turn = replace(turn, untagged=[*turn.untagged, (0, end)])
        if not (size := turn.prefill):
            return turn
        return replace(
            turn,
            prompt=turn.prompt + turn.completion[:size],
            completion=turn.completion[size:],
            untagged=[(max(start - size, 0), end - size) for start, end in turn.untagged],
            masked=[(max(start - size, 0), end - size) for start, end in turn.masked],
            prefill=0,
        )


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Give ids to calls and to results that have none, where each call has its one result."""
    messages = list(messages)
    for index, message in enumerate(messages):
        following = (messages[i] for i in range(index + 1, len(messages) if message.calls else 0))
        results = list(itertools.takewhile(lambda m: m.role == "tool", following))
        if not results or len(results) != len(message.calls):
            continue
        pairs = list(zip(message.calls, results, strict=True))
        if all(r.call_id is None and r.name in (None, call.name) for call, r in pairs):
            calls = tuple(replace(call, id=str(n)) for n, call in enumerate(message.calls))
            messages[index] = replace(message, calls=calls)
            for n, result in enumerate(results):
                messages[index + 1 + n] = replace(result, call_id=str(n))
    return messages


def _keeps_anything(turn: RenderedTurn, answer: Message) -> bool:
    """An answer that lost its only content would teach the draft to stop at once."""
    return bool(answer.content.strip()) or any(c.name in turn.completion for c in answer.calls)
