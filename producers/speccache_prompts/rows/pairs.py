"""A conversation that is kept as a question column and an answer column."""

from typing import Any

from speccache_prompts.faults import BadRow
from speccache_prompts.rows.keys import Keys, is_blank, same

QUESTION_COLUMNS = ("instruction", "prompt", "question", "query", "input")
ANSWER_COLUMNS = ("response", "output", "completion", "answer")
_ALPACA_HEADER = "### instruction"


def paired_messages(columns: Keys, *, needs_answer: bool) -> list[Any] | None:
    """Return the messages, not yet parsed, or None if the row is of another shape."""
    asked, answered = columns.first(*QUESTION_COLUMNS), columns.first(*ANSWER_COLUMNS)
    if columns.filled("text"):
        if not columns.filled(*QUESTION_COLUMNS, *ANSWER_COLUMNS):
            return None
        _check_text_is_a_copy(columns, needs_answer=needs_answer)
    if asked is None or (answered is None and needs_answer):
        return None
    messages = _history(columns) + _as_messages("user", _question(columns, asked))
    if needs_answer:
        return messages + answer_messages(columns)
    # An answer that is a list of messages may hold whole turns before the last answer.
    turns = columns.values.get(answered or "")
    return messages + (_as_messages("assistant", turns) if _is_message_list(turns) else [])


def answer_messages(columns: Keys) -> list[Any]:
    # Beside a response, `answer` is usually the short truth that the response is graded by.
    responses = ANSWER_COLUMNS[:-1]
    if columns.filled(*responses) or "answer" not in columns:
        return _as_messages("assistant", columns.take_agreed(*responses))
    if name := columns.first(*responses):
        raise BadRow(f"the answer is empty in {name!r}; to use 'answer', remove that column")
    return _as_messages("assistant", columns.take("answer"))


def _question(columns: Keys, asked: str) -> Any:
    if asked in ("instruction", "input"):
        question = columns.take(asked)
    else:
        question = columns.take_agreed("prompt", "question", "query")
    if asked == "instruction" and columns.filled("prompt"):
        prompt = columns.values["prompt"]
        formatted = _holds(prompt, question) and _ALPACA_HEADER in prompt.lower()
        if not (formatted or same(prompt, question)):
            raise BadRow(
                "'instruction' and 'prompt' differ; keep one, or rename the first to 'system' or "
                "the second to 'input'"
            )
    additions = ("question", "query") if asked == "instruction" else ()
    parts = [question]
    for name in columns.filled(*additions, "input", "context"):
        addition = columns.take(name)
        if any(same(addition, part) for part in parts):
            continue
        if not isinstance(question, str) or not isinstance(addition, str):
            raise BadRow(f"the {asked!r} and {name!r} columns are not both text")
        parts.append(addition)
    return question if len(parts) == 1 else "\n\n".join(p for p in parts if not is_blank(p))


def _check_text_is_a_copy(columns: Keys, *, needs_answer: bool) -> None:
    """Alpaca repeats each row as `text`. Elsewhere that may be a question, passage or answer."""
    questions, answers = columns.filled(*QUESTION_COLUMNS), columns.filled(*ANSWER_COLUMNS)
    if not questions:
        raise BadRow(
            f"the row has 'text' and {answers[0]!r} but no question; rename 'text' to 'prompt', "
            f"or remove {answers[0]!r} to supervise the text"
        )
    text, question = columns.values["text"], columns.values[questions[0]]
    alpaca = "instruction" in columns and "input" in columns
    copy = (
        alpaca
        or _holds(text, question)
        or _holds(question, text)
        or any(same(text, columns.values[name]) for name in answers)
    )
    if not copy or (needs_answer and not answers):
        cause = "no answer" if needs_answer and not answers else "the text does not repeat it"
        raise BadRow(
            f"the row has {questions[0]!r} and 'text', but {cause}; rename 'text' to 'response' "
            "or 'context' if it is one, or remove one of the two"
        )


def _holds(whole: Any, part: Any) -> bool:
    return isinstance(whole, str) and isinstance(part, str) and part.strip() in whole


def _history(columns: Keys) -> list[Any]:
    history = columns.take("history") or []
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in history
    ):
        raise BadRow("the 'history' column is not a list of [question, answer] pairs")
    messages = []
    for question, answer in history:
        messages += _as_messages("user", question) + _as_messages("assistant", answer)
    return messages


def _is_message_list(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in first


def _as_messages(role: str, value: Any) -> list[Any]:
    return list(value) if _is_message_list(value) else [{"role": role, "content": value}]
