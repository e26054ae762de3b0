"""A conversation that is kept as a prompt column and a completion column."""

import re
from typing import Any

from speccache_prompts.errors import IGNORE_COLUMN, USE_GENERATE, BadRow
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.messages import PREFILL_KEYS, role_of
from speccache_prompts.rows.values import as_list, is_blank, kind_of, same

QUESTION_COLUMNS = ("instruction", "prompt", "question", "query", "input")
ANSWER_COLUMNS = ("response", "output", "completion", "answer")
# A question needs these, and only the data set's author knows how to print them.
_MATERIAL_COLUMNS = ("choices", "options", "passage")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from)["']\s*:.*\}\s*\]\s*""", re.DOTALL)
_ALPACA_HEADER = "### instruction"


def paired_messages(columns: Keys, *, needs_answer: bool) -> list[Any] | None:
    """Return the messages, not yet parsed, or None if the row is of another shape."""
    asked, answered = columns.first(*QUESTION_COLUMNS), columns.first(*ANSWER_COLUMNS)
    # In a Responses request, `text` is an object that sets the answer's format.
    if columns.filled("text") and not (
        asked == "input" and isinstance(columns.values["text"], dict)
    ):
        if not columns.filled(*QUESTION_COLUMNS, *ANSWER_COLUMNS):
            return None
        _check_text_is_a_copy(columns, needs_answer=needs_answer)
    if asked is None and isinstance(columns.values.get("turns"), list):
        asked = "turns"
    if asked is None or (answered is None and needs_answer and "input_ids" in columns):
        return None
    question = _question(columns, asked)
    _check_material_is_quoted(columns, question)
    if _is_turn_list(question) and not (needs_answer and answered):
        return _history(columns) + [{"role": "user", **_as_content(turn)} for turn in question]
    prompt, answer = _as_messages("user", question, asked), columns.values.get(answered or "")
    if needs_answer and answered:
        completion = answer_messages(columns)
    elif _is_message_list(answer):  # It may hold whole turns before the answer that is replaced.
        completion = as_list(answer)
    else:
        completion = [] if is_blank(answer) else [{"role": "assistant", "content": answer}]
    # A list of turns is a whole conversation, so its last answer is no prefill.
    return _history(columns) + (
        prompt + completion if asked == "turns" else _joined(prompt, completion)
    )


def _joined(prompt: list[Any], completion: list[Any]) -> list[Any]:
    """As in TRL, a completion continues an answer that the prompt begins."""
    if completion and role_of(completion[0]) in ("system", "developer", "user"):
        if completion[: len(prompt)] == prompt:
            return completion
        if role_of(prompt[-1]) == "user":
            raise BadRow("the answer column begins with a question other than the prompt")
    if completion and role_of(completion[0]) != "assistant":
        return prompt + completion
    start = len(prompt)
    while start and role_of(prompt[start - 1]) == "assistant":
        start -= 1
    prefill = [{**message, PREFILL_KEYS[0]: True} for message in prompt[start:]]
    return prompt[:start] + prefill + completion


def answer_messages(columns: Keys) -> list[Any]:
    # Beside a response, `answer` is usually the short truth that the response is graded by.
    responses = ANSWER_COLUMNS[:-1]
    if columns.filled(*responses) or "answer" not in columns:
        column = columns.first(*responses) or "response"
        return _as_messages("assistant", columns.take_agreed(*responses), column)
    if name := columns.first(*responses):
        raise BadRow(f"the answer is empty in {name!r}; to use 'answer', remove that column")
    return _as_messages("assistant", columns.take("answer"), "answer")


def _question(columns: Keys, asked: str) -> Any:
    if asked in ("instruction", "input", "turns"):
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
            "or 'context' if it is one, or remove one of the two",
            remedy=USE_GENERATE if copy else "",
        )


def _holds(whole: Any, part: Any) -> bool:
    return isinstance(whole, str) and isinstance(part, str) and part.strip() in whole


def _history(columns: Keys) -> list[Any]:
    history = columns.take("history")
    if is_blank(history):
        return []
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in history
    ):
        raise BadRow("the 'history' column is not a list of [question, answer] pairs")
    messages = []
    for question, answer in history:
        messages += _as_messages("user", question, "history")
        messages += _as_messages("assistant", answer, "history")
    return messages


def _check_material_is_quoted(columns: Keys, question: Any) -> None:
    for name in columns.filled(*_MATERIAL_COLUMNS) if isinstance(question, str) else ():
        value = columns.values[name]
        items = list(value.values()) if isinstance(value, dict) else as_list(value)
        texts = [text for item in items for text in as_list(item) if isinstance(text, str)]
        if not all(_holds(question, text) for text in texts):
            raise BadRow(
                f"the question does not include {name!r}; add it, or remove that column",
                remedy=IGNORE_COLUMN,
            )


def _is_message_list(value: Any) -> bool:
    """Whether the value is a message or a list of them, and not content."""
    items = as_list(value)
    if not items or not isinstance(items[0], dict):
        return False
    return "role" in items[0] or all(map(role_of, items))


def _is_turn_list(value: Any) -> bool:
    """MT-Bench lists the user's turns as texts, and Arena-Hard as objects with only `content`."""
    return isinstance(value, list) and bool(value) and all(map(_as_content, value))


def _as_content(turn: Any) -> dict[str, Any]:
    if isinstance(turn, str):
        return {"content": turn}
    return turn if isinstance(turn, dict) and turn.keys() == {"content"} else {}


def _as_messages(role: str, value: Any, column: str) -> list[Any]:
    if _is_message_list(value):
        return list(as_list(value))
    if isinstance(value, list) and len(value) > 1 and any(isinstance(v, str) for v in value):
        raise BadRow(
            f"the {column!r} column is a list of several texts, which may be alternatives or "
            "turns; keep one, or write the row as messages"
        )
    if isinstance(value, str) and _MESSAGES_AS_TEXT.fullmatch(value):
        raise BadRow(f"the {column!r} column is a list of messages saved as text; make it a list")
    if not isinstance(value, str | list | dict | None):
        raise BadRow(f"the {column!r} column is not text", f"it is {kind_of(value)}")
    return [{"role": role, "content": value}]
