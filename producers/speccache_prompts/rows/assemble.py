"""Assembling parsed messages into turns: one for all that the assistant writes in one go."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from speccache_prompts.errors import BadRow
from speccache_prompts.rows.conversation import LENGTH, ContentPart, Fragment, Message, text_of
from speccache_prompts.rows.dialects import sharegpt
from speccache_prompts.rows.think_tags import CLOSE_THINK, split_reasoning

_ORDER = ("reasoning", "text", "call")


def assemble(fragments: list[Fragment]) -> list[Message]:
    messages: list[Message] = []
    for is_answer, group in itertools.groupby(fragments, lambda f: f.role == "assistant"):
        if is_answer:
            messages.append(_answer(list(group)))
        else:
            context = [message for fragment in group for message in _context(fragment)]
            if messages and messages[-1].calls:
                # Qwen's own logs give the results as a user's message in Hermes tags.
                context = [
                    result
                    for m in context
                    for result in (sharegpt.split_results(m) if m.role == "user" else [m])
                ]
            messages += context
    return messages


def mark_if_cut(answer: Message) -> Message:
    """A server returns reasoning and nothing else when the token limit falls within it."""
    if answer.content.strip() or answer.calls or not answer.reasoning.strip():
        return answer
    if answer.inline is not None or answer.finish_reason not in ("", LENGTH):
        return answer
    return replace(answer, content="", finish_reason=LENGTH, cut_in_reasoning=True)


def _context(fragment: Fragment) -> Iterator[Message]:
    """Anthropic's user message holds tool results, which templates take as messages."""
    for kind, group in itertools.groupby(fragment.parts, lambda part: part.kind):
        parts = list(group)
        if kind == "text":
            yield Message(
                fragment.role, text_of(parts), name=fragment.name, call_id=fragment.call_id
            )
        elif fragment.role not in ("user", "tool"):
            raise BadRow("a system prompt holds a tool result")
        for result in (part.result for part in parts if part.result):
            if fragment.role == "tool":
                name, call_id = result.name or fragment.name, result.call_id or fragment.call_id
                result = replace(result, name=name, call_id=call_id)
            yield from sharegpt.split_results(result)


def _answer(fragments: list[Fragment]) -> Message:
    parts = [part for fragment in fragments for part in fragment.parts]
    _check_order(parts)
    _check_joins(fragments)
    calls = tuple(part.call for part in parts if part.call)
    if not calls and any(fragment.is_preamble for fragment in fragments):
        raise BadRow("a message in the commentary 'channel' has no 'recipient' and no call follows")
    names = {fragment.name for fragment in fragments} - {None}
    if len(names) > 1:
        raise BadRow("adjacent assistant messages have different names")
    answer = Message(
        "assistant",
        content=text_of(parts, "text"),
        reasoning=text_of(parts, "reasoning"),
        calls=calls,
        name=next(iter(names), None),
        finish_reason=fragments[-1].finish_reason,
    )
    answer = sharegpt.split_calls(split_reasoning(_with_masks(answer, fragments)))
    # Calls from several messages have no one text in which they were written.
    return replace(answer, with_tags=None) if len(fragments) > 1 else answer


def _check_order(parts: list[ContentPart]) -> None:
    kinds = [part.kind for part in parts if part.text.strip() or part.call or part.result]
    if "result" in kinds:
        raise BadRow("an assistant's message holds a tool result")
    for first, second in itertools.pairwise(kinds):
        if _ORDER.index(first) > _ORDER.index(second):
            raise BadRow(
                "an assistant's turn is not in the order of reasoning, text and tool calls, the "
                "only one that a chat template prints",
                f"{second} follows {first}",
            )


def _check_joins(fragments: list[Fragment]) -> None:
    """Two messages are joined only where it is plain that nothing stood between their texts."""
    pieces = [(fragment, part) for fragment in fragments for part in fragment.parts if part.text]
    for (earlier, first), (later, second) in itertools.pairwise(pieces):
        if earlier is later or first.kind != second.kind or earlier.is_prefill:
            continue
        end = first.text.rstrip()
        if end.endswith(sharegpt.CLOSE_CALL):
            continues = second.text.lstrip().startswith(sharegpt.OPEN_CALL)
        else:
            continues = (
                end != first.text
                or end.endswith(CLOSE_THINK)
                or second.text[0].isspace()
                or second.text.startswith(sharegpt.OPEN_CALL)
            )
        if not continues:
            raise BadRow(
                "two adjacent assistant messages both have text, and may be alternatives or lack "
                "a turn between them; join them or remove one"
            )


def _with_masks(answer: Message, fragments: list[Fragment]) -> Message:
    if not any(
        fragment.is_prefill
        or False in (fragment.supervised, *(p.supervised for p in fragment.parts))
        for fragment in fragments
    ):
        return answer
    offsets = {"reasoning": 0, "text": len(answer.reasoning)}
    masked: list[tuple[int, int]] = []
    prefill, has_supervised_text, call_flags = None, False, set()
    for fragment in fragments:
        for part in fragment.parts:
            supervised = False not in (fragment.supervised, part.supervised)
            if part.call:
                call_flags.add(supervised and not fragment.is_prefill)
                continue
            start = offsets[part.kind]
            end = offsets[part.kind] = start + len(part.text)
            if fragment.is_prefill:
                prefill = end if part.text else prefill
            elif not supervised and part.text:
                joins = bool(masked) and masked[-1][1] == start
                masked.append((masked.pop()[0] if joins else start, end))
            elif supervised and part.text.strip():
                has_supervised_text = True
    if fragments[-1].is_prefill:
        if answer.calls:
            raise BadRow("the prompt ends in a tool call that has no result")
        # Nothing continues it yet, so it ends as an answer that was cut does.
        return replace(answer, prefill=prefill or 0, finish_reason=LENGTH)
    supervises = has_supervised_text or True in call_flags
    if not supervises and (masked or call_flags or prefill is None):
        return replace(answer, supervised=False)
    if False in call_flags:
        raise BadRow("a tool call is not to be trained on, but the rest of its turn is")
    return replace(answer, masked=tuple(masked), prefill=prefill)
