"""Columns and keys that change a row's meaning are honoured, refused or reported."""

import json

import pytest

from speccache import UsageError
from tests.prompts.helpers import (
    PLAIN,
    THINKING,
    TOOLS,
    assistant,
    chat,
    prepare,
    system,
    user,
)

GOOD = chat("Q", "A")
PAIR = {"prompt": "Q", "response": "A"}
IDS = {"input_ids": [0, 5, 6, 7, 0], "loss_mask": [0, 0, 1, 1, 0]}
ALPACA_TEXT = "### Instruction:\nQ\n\n### Response:\nA"
THOUGHT = "<think>\nI add\n</think>\n\nA"
DETAILS = [{"type": "reasoning.text", "text": text} for text in ("I ", "add")]


@pytest.mark.parametrize("column", ["reasoning", "thinking"])
@pytest.mark.parametrize(
    "flag",
    ["on", "OFF", True, False, 1, "high", "detailed thinking off", "multi-hop", {"effort": "low"}],
    ids=str,
)
def test_a_reasoning_flag_is_no_reasoning(model_with, column, flag):
    rows = [{"input": [user("Q")], "output": answer, column: flag} for answer in ("A", THOUGHT)]
    result = prepare(model_with(THINKING), [*rows, {**GOOD, column: flag}])
    plain = ["<think>\n\n</think>\n\nA<|end|>"]
    assert result.supervised == [plain, [THOUGHT + "<|end|>"], plain]
    assert f"'{column}' (3)" in result.warnings


@pytest.mark.parametrize(
    "row",
    [
        {**PAIR, "reasoning": "I add"},
        {**PAIR, "reasoning": "on", "reasoning_content": "I add"},
        {"prompt": [user("Q")], "completion": [assistant("A")], "thinking": "I add"},
        {**GOOD, "reasoning_content": "I add"},
        chat("Q", THOUGHT, reasoning_content="I add\n"),
        chat("Q", THOUGHT, reasoning="A grader's remark"),
        chat("Q", assistant(THOUGHT, reasoning="on", thinking=True)),
        chat("Q", assistant("A", reasoning_details=DETAILS)),
        chat("Q", assistant("A", reasoning="I add", reasoning_details=DETAILS)),
        chat("Q", assistant("A", thinking_blocks=[{"type": "thinking", "thinking": "I add"}])),
    ],
)
def test_every_place_for_reasoning(model_with, row):
    assert prepare(model_with(THINKING), [row]).supervised == [[THOUGHT + "<|end|>"]]


@pytest.mark.parametrize(
    ("row", "meant"),
    [
        ({"instruction": "Brief", "question": "Q", "answer": "A"}, chat("Brief\n\nQ", "A")),
        ({"instruction": "Brief", "query": "Q", "output": "A"}, chat("Brief\n\nQ", "A")),
        ({"instruction": "", "question": "Q", "response": "", "output": "A"}, GOOD),
        ({**PAIR, "instruction": "Q", "question": "Q", "output": "A"}, GOOD),
        ({"instruction": "Q", "output": "A", "text": ALPACA_TEXT}, GOOD),
        ({"instruction": "Q", "input": "", "output": "A", "prompt": ALPACA_TEXT}, GOOD),
        ({**PAIR, "answer": "42"}, GOOD),
        ({**GOOD, "prompt": "Q", "text": "other", "answer": "42"}, GOOD),
        (chat("Q", "A", "Q2", response="B"), chat("Q", "A", "Q2", "B")),
        ({**PAIR, "system_message": "S"}, chat(system("S"), user("Q"), assistant("A"))),
        ({**GOOD, "image_id": 3, "profile_image_url": "x", "image_1": None, "img": ""}, GOOD),
        ({"text": "Q", "input": "", "output": None}, {"text": "Q"}),
    ],
)
def test_a_row_with_one_clear_meaning(model, row, meant):
    assert prepare(model, [row]).values == prepare(model, [meant]).values


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**PAIR, "instruction": "Brief"}, "'instruction' and 'prompt' differ"),
        ({**PAIR, "question": "Other"}, "'prompt' and 'question' differ"),
        ({**PAIR, "output": "B"}, "'response' and 'output' differ"),
        ({**PAIR, "response": "", "answer": "42"}, "empty in 'response'"),
        ({**PAIR, "system": "S", "system_message": "T"}, "'system' and 'system_message' differ"),
        ({"text": "Q", "response": "A"}, "rename 'text' to 'prompt'"),
        ({"instruction": "Q", "output": None, "text": ALPACA_TEXT}, "'text', but no answer"),
        ({"instruction": "Sum up", "text": "Passage", "output": "A"}, "does not repeat"),
        ({**GOOD, "reasoning": "It is right"}, "rename it to 'reasoning_content'"),
        (chat("Q", THOUGHT, reasoning_content="Other"), "two different reasonings"),
        (chat("Q", "A", "Q2", reasoning_content="I add"), "ends in no answer"),
        (chat("Q", assistant("A", reasoning="I add", thinking="I guess")), "two different"),
        (chat("Q", assistant("A", loss="false")), "loss is neither 0 nor 1"),
        (chat("Q", assistant("A", loss=False, weight=1)), "contradict"),
        ({**GOOD, "chat_template_kwargs": [1]}, "not an object"),
        ({**IDS, "attention_mask": [0, 1, 0, 1, 0]}, "not one run of 1"),
        ({**IDS, "attention_mask": [1, 1, 1, 0, 0]}, "where 'attention_mask' is 0"),
        ({**IDS, "attention_mask": [1, 1, 2, 2, 0]}, "'attention_mask' is not a flat list"),
        ({**IDS, "attention_mask": [1]}, "differ in length"),
        ({**IDS, "position_ids": [0, 1, 0, 1, 2]}, "one sequence a row"),
        ({**IDS, "pixel_values": [[0.1]]}, "image input is not supported (pixel_values)"),
        *[
            ({**PAIR, name: "x"}, f"image input is not supported ({name})")
            for name in ("image_1", "image2", "decoded_image", "image_base64", "img", "img_path")
        ],
        ({**PAIR, "audio_bytes": "x"}, "audio input"),
        ({**PAIR, "figure": {"bytes": "x", "path": None}}, "(figure)"),
        ({**PAIR, "figures": ["data:image/png;base64,AA"]}, "(figures)"),
        (chat({**user("Q"), "attachment": "iVBORw0KGgoAAA"}, "A"), "(attachment)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_row_is_rejected_by_name(model, row, reason):
    (reject,) = prepare(model, [GOOD, row], max_reject_rate=0.5).rejects
    assert reason in reject.reason


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"train": False}, {"loss_mask": 0}, {"masked": True}], ids=str
)
def test_an_answer_that_is_marked_off_is_only_history(model_with, mark):
    asks = {"from": "function_call", "value": '{"name": "f"}', **mark}
    rows = [chat("Q", answer, "Q2", "Good") for answer in (assistant("Bad", **mark), asks)]
    result = prepare(model_with(TOOLS), rows)
    assert result.supervised == [["Good<|end|>"]] * 2
    assert "Bad" in result.texts[0]
    assert not result.warnings


def test_padding_is_removed(model):
    row = {**IDS, "attention_mask": [0, 1, 1, 1, 0], "position_ids": [1, 0, 1, 2, 1]}
    result = prepare(model, [row])
    assert result.values == [("row-1", "", [5, 6, 7], [False, True, True])]
    assert not result.warnings


def test_a_row_sets_its_own_template_options(model_with):
    model, off = model_with(THINKING), {"enable_thinking": False}
    forms = [{"chat_template_kwargs": off}, {"chat_template_kwargs": json.dumps(off)}, off, {}]
    result = prepare(model, [{**GOOD, **form} for form in forms])
    assert result.supervised == [["A<|end|>"]] * 3 + [["<think>\n\n</think>\n\nA<|end|>"]]
    assert result.values[0] == prepare(model, [GOOD], template_options=off).values[0]

    rows = [{**GOOD, "enable_thinking": value} for value in (False, True, "no")]
    result = prepare(model, rows, template_options=off, max_reject_rate=1)
    other, text = (reject.reason for reject in result.rejects)
    assert "another value than --template-option" in other
    assert "takes for true" in text


def test_rows_may_all_have_other_options(model_with):
    rows = [{**GOOD, "chat_template_kwargs": {"tag": f"T{n}."}} for n in range(70)]
    result = prepare(model_with("{{ tag }}" + PLAIN), rows)
    assert [text.partition(".")[0] for text in result.texts] == [f"T{n}" for n in range(70)]


def test_what_is_not_read_is_counted(model):
    summary = [{"type": "reasoning.summary", "summary": "Adds"}]
    rows = [
        chat({**user("Q"), "lang": "en"}, assistant("A", reasoning_details=summary), score=0),
        chat("Q", "A", id="a", source="web", score=1, note="", chat_template_kwargs={"tone": 1}),
    ]
    columns, keys, options = prepare(model, rows).warnings.split("\n")
    assert "columns are not read (rows in brackets): 'score' (2)." in columns
    assert "'lang' (1), 'reasoning_details' (1)." in keys
    assert "'tone' (1)." in options


def test_the_list_of_unread_columns_is_bounded(model):
    rows = [{**GOOD, "score": 1, f"{n}" + "x" * 500: 1} for n in range(100)]
    warning = prepare(model, rows).warnings
    assert "'score' (100)" in warning
    assert "and more. If one belongs" in warning


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        (chat("Q", "A", finish_reason="stop"), {}, ["stop"]),
        (chat("Q", assistant("A", finish_reason="stop")), {}, ["stop"]),
        (chat("Q", "A", "Q2", "B", finish_reason="length"), {}, [None, "length"]),
        (chat("Q", "A", "Q2", finish_reason="length"), {}, ["length"]),
        ({**IDS, "finish_reason": "stop"}, {}, ["stop"]),
        (GOOD, {}, [None]),
        # The sample does not end where that answer did.
        ({**IDS, "finish_reason": "stop"}, {"max_length": 3}, [None]),
        (chat("Q", "A", "Q2", assistant("B", weight=0), finish_reason="length"), {}, [None]),
        (chat("Q", "A", "Q2 " * 99, "B", finish_reason="length"), {"max_length": 60}, [None]),
    ],
)
def test_the_finish_reason_stays_with_its_answer(model_with, row, settings, expected):
    result = prepare(model_with(THINKING), [row], **settings)
    assert [prompt.attributes.get("finish_reason") for prompt in result.prompts] == expected
    assert "not read" not in result.warnings
    if expected[-1] == "length":
        assert not result.supervised[-1][-1].endswith("<|end|>")


@pytest.mark.parametrize("text", ["no", "off", "None"])
def test_a_switch_that_is_still_text_is_refused(model, text):
    with pytest.raises(UsageError, match="takes for true"):
        prepare(model, [GOOD], template_options={"enable_thinking": text})
