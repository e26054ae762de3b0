"""Reasoning that an answer's text holds between think tags."""

from dataclasses import replace

from speccache_prompts.errors import BadRow
from speccache_prompts.rows.conversation import Message

OPEN_THINK, CLOSE_THINK = "<think>", "</think>"


def split_reasoning(answer: Message) -> Message:
    """Move the reasoning out of the content. The opening tag may have been the prompt's."""
    opened = answer.content.lstrip().startswith(OPEN_THINK)
    head, closed, rest = answer.content.partition(CLOSE_THINK)
    if opened and not closed:
        if answer.finished or answer.calls:
            raise BadRow(f"an answer opens {OPEN_THINK} and never closes it")
        # Templates take only a closed block. The sample ends before the tag.
        content = f"{answer.content}\n{CLOSE_THINK}\n\n"
        return split_reasoning(replace(answer, content=content, cut_in_reasoning=True))
    # Without an opening tag, only a tag that ends a line is one: prose may mention it.
    if not opened and (not closed or OPEN_THINK in head or not rest.startswith("\n")):
        return answer
    reasoning = (head.partition(OPEN_THINK)[2] if opened else head).lstrip("\n")
    start, reasoning, rest = len(head) - len(reasoning), reasoning.rstrip("\n"), rest.lstrip("\n")
    if answer.reasoning.strip() not in ("", reasoning.strip()):
        if not opened:
            return answer
        if reasoning.strip():
            raise BadRow("an answer has two different reasonings, as a field and inline")
    if answer.reasoning and answer.has_spans:
        raise BadRow("an answer that is supervised in part has both think tags and reasoning")
    if answer.reasoning.strip() and not reasoning.strip():
        return replace(answer, content=rest)
    return _split(answer, start, reasoning, rest)


def split_at_any_closer(message: Message) -> Message:
    """Read `reasoning</think>answer` as a model that thinks in these tags means it."""
    reasoning, closed, rest = message.content.partition(CLOSE_THINK)
    known = message.reasoning or message.inline is not None
    if message.role != "assistant" or known or not closed or OPEN_THINK in reasoning:
        return message
    return _split(message, 0, reasoning, rest)


def _split(answer: Message, start: int, reasoning: str, content: str) -> Message:
    """`reasoning` lies at `start` of the answer's text, and `content` at its end."""
    content_start = len(answer.content) - len(content)

    def moved(offset: int) -> int:
        return min(max(offset - start, 0), len(reasoning)) + max(offset - content_start, 0)

    return replace(
        answer,
        content=content,
        reasoning=reasoning,
        inline=answer.content,
        masked=tuple((moved(first), moved(last)) for first, last in answer.masked),
        prefill=None if answer.prefill is None else moved(answer.prefill),
    )


def with_texts(answer: Message, reasoning: str, content: str) -> Message:
    """Replace the reasoning and the content, in the inline form too."""
    inline = answer.inline
    if inline is not None:
        head = inline[: len(inline) - len(answer.content)]
        block, closer, gap = head.partition(CLOSE_THINK)
        end = len(block.rstrip("\n")) if answer.reasoning else len(block.removesuffix("\n"))
        before = block[: end - len(answer.reasoning)]
        inline = before + reasoning + block[end:] + closer + gap + content
    return replace(answer, reasoning=reasoning, content=content, inline=inline)
