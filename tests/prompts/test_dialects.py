"""What each kind of row means, and the rows whose meaning is not plain."""

import json

import pytest

from speccache import PreflightError
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.parse import parse_row
from tests.prompts.helpers import (
    AGENT,
    HERMES,
    PLAIN,
    THINKING,
    assistant,
    call,
    chat,
    jsonl,
    prepare,
    read,
    system,
    user,
)

GOOD = chat("Q", "A")
F, G = ('{"name": "f", "arguments": {"a": 1}}', '{"name": "g", "arguments": {}}')
ASKS = assistant(None, tool_calls=[call("f", {"a": 1}, "c")])
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def text(content, **more):
    return {"type": "text", "text": content, **more}


def tagged(tag, *bodies):
    return "\n".join(f"<{tag}>\n{body}\n</{tag}>" for body in bodies)


def after_question(result):
    """The last sample from its first answer on."""
    return result.marked[-1].partition("<|turn|>assistant\n")[2].removesuffix("\n")


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ([said("tool_call", F), said("tool_call", G)], '[[(f {"a": 1})(g {})<|end|>]]'),
        ([assistant("Wait."), ASKS], '[[Wait.(f {"a": 1})<|end|>]]'),
        ([assistant("<think>\nR\n</think>"), assistant("A")], "[[<plan>R</plan>A<|end|>]]"),
        ([assistant(None, reasoning="Hmm"), assistant("A")], "[[<plan>Hmm</plan>A<|end|>]]"),
        ([assistant("One,"), assistant(" two")], "[[One, two<|end|>]]"),
        ([assistant("Bad\n", loss=False), assistant("Good")], "Bad\n[[Good<|end|>]]"),
        ([said("function_call", f"<think>R</think>\n\n{G}")], "[[<plan>R</plan>(g {})<|end|>]]"),
        ([said("function_call", tagged("tool_call", G, G))], "[[(g {})(g {})<|end|>]]"),
        ([said("function_call", [json.loads(G)])], "[[(g {})<|end|>]]"),
        ([assistant("So.\n" + tagged("tool_call", G))], "[[So.(g {})<|end|>]]"),
        ([assistant("Use <tool_call>x</tool_call>")], "[[Use <tool_call>x</tool_call><|end|>]]"),
        (
            [assistant("R", channel="analysis"), assistant("A", channel="final")],
            "[[<plan>R</plan>A<|end|>]]",
        ),
        (
            [said("assistant_analysis", "R"), said("assistant_final", "A")],
            "[[<plan>R</plan>A<|end|>]]",
        ),
        # Parts that are not to be trained on.
        ([assistant([text("5!", train=False), text(" No, 4")])], "5![[ No, 4<|end|>]]"),
        ([assistant([text("4"), text(" or 5", weight=0), text("!")])], "[[4]] or 5[[!<|end|>]]"),
        ([assistant([text("4"), text("?", weight=0)])], "[[4]]?[[<|end|>]]"),
        ([assistant([text("Hello the", weight=0), text("re!")])], "Hello there[[!<|end|>]]"),
        (
            [assistant([{"type": "reasoning", "value": "R", "train": False}, text("A")])],
            "<plan>R</plan>[[A<|end|>]]",
        ),
        (
            [assistant("A", reasoning_content=[text("!"), text("?", train=False), text("#")])],
            "[[<plan>!]]?[[#</plan>A<|end|>]]",
        ),
        ([assistant("", reasoning="R", weight=0), ASKS], '<plan>R</plan>[[(f {"a": 1})<|end|>]]'),
        (
            [assistant([text("plan", weight=0), text("!")], reasoning="plan")],
            "[[<plan>plan</plan>]]plan[[!<|end|>]]",
        ),
        # Answers that were cut.
        ([assistant(None, reasoning_content="So 1")], "[[<plan>So 1]]"),
        ([assistant("", thinking="So 1", finish_reason="length")], "[[<plan>So 1]]"),
        ([assistant("So 1", channel="analysis")], "[[<plan>So 1]]"),
        ([assistant("<think>\nSo 1", truncated=True)], "[[<plan>So 1]]"),
        ([assistant("<think>R</think>", stop_reason="max_tokens")], "[[<plan>R</plan>]]"),
        ([assistant("Cu", reasoning="R", finish_reason="MAX_TOKENS")], "[[<plan>R</plan>Cu]]"),
        ([assistant("", reasoning="R", finish_reason="stop")], "[[<plan>R</plan><|end|>]]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_turn(model_with, turn, expected):
    result = prepare(model_with(AGENT), [{"messages": [user("Q"), *turn]}])
    assert (len(result.prompts), after_question(result)) == (1, expected)
    assert "not read" not in result.warnings
    cut = result.prompts[0].attributes.get("finish_reason") == "length"
    assert cut == ("<|end|>" not in expected)


@pytest.mark.parametrize(
    "columns",
    [
        {"truncated": True},
        {"stop_reason": "max_tokens"},
        {"finish_reason": {"type": "length", "length": 2}},
        {"metadata": {"finish_reason": "length"}},
    ],
    ids=str,
)
def test_a_column_that_marks_the_last_answer_as_cut(model, columns):
    result = prepare(model, [chat("Q", "A", "Q", "Cu", **columns)])
    assert result.supervised == [["A<|end|>", "Cu"]]
    assert result.prompts[0].attributes == {"finish_reason": "length"}


def test_nothing_that_a_template_adds_follows_a_cut(model_with):
    rows = [chat("Q", assistant(None, reasoning="So 1")), chat("Q", "<think>\nSo 1", truncated=1)]
    assert prepare(model_with(THINKING), rows).supervised == [["<think>\nSo 1"]] * 2
    result = prepare(model_with(PLAIN), rows, max_reject_rate=1)
    assert result.supervised == [["<think>\nSo 1"]]
    assert "loses the reasoning in which an answer was cut" in result.rejects[0].reason


@pytest.mark.parametrize(
    ("start", "rest", "expected"),
    [
        ("It is", " Rome.", "<think>\n\n</think>\n\nIt is[[ Rome.<|end|>]]"),
        # A model that is given "the" cannot write the token "there".
        ("Hello the", "re", "<think>\n\n</think>\n\nHello the[[re<|end|>]]"),
        ("<think>\n", "R\n</think>\n\nA", "<think>\n[[R\n</think>\n\nA<|end|>]]"),
        ("<think>\nSo", " R\n</think>\n\nA", "<think>\nSo[[ R\n</think>\n\nA<|end|>]]"),
        ("<think>\nR\n</think>\n\n", "A", "<think>\nR\n</think>\n\n[[A<|end|>]]"),
    ],
)
def test_a_completion_continues_a_prefill(model_with, start, rest, expected):
    model, prompt = model_with(THINKING), [user("Q"), assistant(start)]
    rows = [
        {"prompt": prompt, "completion": [assistant(rest)]},
        {"prompt": prompt, "completion": rest},
        chat("Q", assistant(start, prefix=True), assistant(rest)),
    ]
    result = prepare(model, rows)
    assert after_question(result) == expected
    assert result.marked == result.marked[:1] * 3
    generated = prepare(model, rows, generate=True)
    assert generated.texts == [result.marked[0].partition("[[")[0]] * 3
    assert generated.counts["rows_prefilled"] == 3


@pytest.mark.parametrize("value", [["x", "y"], {"text": "x", "n": None}, [{"a": True}], 4, []])
@pytest.mark.parametrize("template", [AGENT, HERMES], ids=["takes values", "takes text"])
def test_a_tool_result_stays_json(model_with, template, value):
    result = prepare(model_with(template), [chat("Q", ASKS, said("tool", value), assistant("A"))])
    assert f"\n{json.dumps(value)}" in result.texts[0]
    assert not result.warnings


def test_a_result_block_in_a_tool_message_is_no_json_value(model_with):
    results = [[{"type": "tool_result", "content": [text("7")]}], "7"]
    rows = [chat("Q", ASKS, said("tool", result), assistant("A")) for result in results]
    block, plain = prepare(model_with(AGENT), rows).marked
    assert block == plain


def test_hermes_tags_are_written_once(model_with):
    calls = tagged("tool_call", '{"arguments":{},"name":"g"}', G)
    results = tagged("tool_response", 1, 2)
    row = chat("Q", calls, said("tool", results), assistant("A"))
    for template in (HERMES, PLAIN):
        result = prepare(model_with(template), [row])
        assert result.supervised == [[calls + "<|end|>", "A<|end|>"]]
        assert result.texts[0].count("<tool_response>\n") == 2
        assert tagged("tool_response", 2) in result.texts[0]


def test_tools_that_the_system_prompt_lists_too_are_reported(model_with):
    tools = [{"name": "f"}]
    rows = [chat(system(s), user("Q"), assistant("A"), tools=tools) for s in (str(tools), "Use f")]
    assert prepare(model_with(AGENT), rows).counts["rows_tools_repeated"] == 1


@pytest.mark.parametrize(
    "schema",
    [{"input_schema": SCHEMA}, {"inputSchema": SCHEMA}, {"parameters": json.dumps(SCHEMA)}],
)
def test_a_schema_reaches_the_template_as_parameters(model_with, schema):
    result = prepare(model_with(AGENT), [{**GOOD, "tools": [{"name": "f", **schema}]}])
    function = {"name": "f", "parameters": SCHEMA}
    assert json.dumps([{"type": "function", "function": function}]) in result.texts[0]


@pytest.mark.parametrize(
    "row",
    [
        chat(said("assistant_reasoning_effort", "Low"), user("Q"), assistant("A")),
        {**GOOD, "reasoning_effort": "low"},
    ],
)
def test_the_reasoning_effort_is_a_template_option(model_with, row):
    assert prepare(model_with(AGENT), [row]).texts[0].startswith("<|turn|>effort\nlow<|end|>")


@pytest.mark.parametrize(
    "row",
    [
        {**GOOD, "status": "success", "error": None, "truncated": False, "weight": 1},
        {"prompt": ["Q"], "response": ["A"], "label": True},
        {"prompt": user("Q"), "response": assistant("A")},
        {"prompt": [user("Q")], "completion": GOOD["messages"]},
        {"turns": GOOD["messages"]},
        chat({**user("Q"), "weight": 0, "text": "Q"}, assistant("A", prefix=False, id="m")),
        chat("Q", assistant("A", stop_reason=17, status="completed")),
    ],
)
def test_what_is_harmless(model, row):
    result = prepare(model, [row])
    assert (result.values, result.warnings) == (prepare(model, [GOOD]).values, "")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"query": "Q", "response": ["A", "B"]}, "'response' column is a list"),
        ({"prompt": ["Q", "R"], "response": "A"}, "'prompt' column is a list"),
        ({"question": "Q", "answer": 4}, "'answer' column is not text"),
        ({"question": "Q", "choices": ["x", "y"], "answer": "A"}, "not include 'choices'"),
        ({"prompt": [user("Q")], "completion": chat("R", "A")["messages"]}, "other than"),
        (chat("Q", assistant(["A", "B"])), "list of several texts"),
        (chat("Q", "A", assistant("B")), "adjacent assistant messages"),
        (chat("Q", ASKS, assistant("A")), "not in the order"),
        (chat("Q", assistant([text("A"), {"type": "thinking", "thinking": "R"}])), "the order"),
        (chat("Q", assistant("A"), {**ASKS, "weight": 0}), "a tool call is not to be trained"),
        (chat("Q", assistant([text("A", train=False)])), "every answer has a weight of 0"),
        (chat("Q", assistant([text("A", weight=0.5)])), "neither 0 nor 1"),
        (chat({**user("Q"), "train": True}, "A"), "only answers are supervised"),
        (chat("Q", assistant("A", train_detail=[{"train": False}])), "'train_detail'"),
        (chat("Q", assistant([text("A", channel="analysis")])), "'channel'"),
        (chat("Q", assistant("A", channel="summary")), "unknown 'channel'"),
        (chat("Q", assistant("A", channel="commentary")), "no call follows"),
        (chat("Q", assistant("1+1", recipient="python")), "'recipient'"),
        (chat("Q", assistant("A", refusal="No")), "'refusal'"),
        (chat("Q", assistant([{"type": "redacted_thinking", "data": "x"}])), "not text"),
        (chat("Q", assistant("A", finish_reason="content_filter")), "'finish_reason'"),
        (chat("Q", assistant("A", finish_reason="stop"), truncated=True), "contradicts"),
        (chat(said("system", "S", tools=[{"name": "f"}]), user("Q"), assistant("A")), "'tools'"),
        (chat("Q", ASKS, said("tool", [{"type": "image", "source": {}}])), "image input"),
        (chat("Q", ASKS, said("tool", [text("x"), {"type": "document"}])), "are not text"),
        (chat("Q", assistant("A", mood="calm")), "template reads a message's 'mood'"),
        *[({**GOOD, "status": s}, "'status'") for s in ("error", "skipped", 500, ["success"])],
        ({"input_ids": [5], "loss_mask": [1], "status": "error"}, "'status'"),
        ({**GOOD, "error": "Timed out"}, "'error'"),
        ({**GOOD, "truncated": "no"}, "'truncated'"),
        ({**GOOD, "weight": 0}, "'weight'"),
        ({**GOOD, "loss_mask": [0, 1]}, "loss_mask"),
        ({**GOOD, "label": False}, "'label'"),
        ({**GOOD, "history": [["Q", "A"]]}, "'history'"),
        ({**GOOD, "conversations": chat("Q", "B")["messages"]}, "'conversations' differ"),
        ({**GOOD, "tools": [{"name": "f", "args_schema": SCHEMA}]}, "'args_schema'"),
        ({**GOOD, "tools": [{"name": "f", "type": "web_search"}]}, "'type'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_without_one_plain_meaning_is_rejected_by_name(model_with, row, reason):
    model = model_with(AGENT.replace("<plan>", "{{ m.mood }}<plan>"))
    (reject,) = prepare(model, [GOOD, row], max_reject_rate=0.5).rejects
    assert reason in reject.reason


SEVERAL_TURNS = [
    {"prompt": ["Q", "R"]},
    {"turns": ["Q", "R"]},
    {"turns": [{"content": "Q"}, {"content": "R"}]},
    chat("Q", user("R")),
    chat("Q", "", "R", assistant(None)),
]


@pytest.mark.parametrize("row", SEVERAL_TURNS)
def test_only_the_first_of_several_unanswered_turns_is_asked(model, row):
    result = prepare(model, [row, row, {"turns": ["Q"]}], generate=True)
    assert result.texts == ["<s><|turn|>user\nQ<|end|>\n<|turn|>assistant\n"] * 3
    assert "In 2 row(s), first row-1, there are several user turns" in result.warnings
    (later,) = parse_row(Keys(row), needs_answer=False).content.later_turns
    assert (later.role, later.content) == ("user", "R")


def test_adjacent_questions_that_were_answered_together_stay_together(model):
    asked = [user("Q"), user("R")]
    rows = [
        chat(*asked, assistant("A")),
        chat(*asked, output="A"),
        {"prompt": asked, "output": "A"},
    ]
    result = prepare(model, rows, generate=True)
    assert ["user\nR" in text for text in result.texts] == [True] * 3 and not result.warnings


def test_a_failed_row_still_holds_a_prompt(model):
    assert len(prepare(model, [{**GOOD, "status": "error"}], generate=True).prompts) == 1


@pytest.mark.parametrize(
    "row", [chat("Q"), {"prompt": "Q"}, {"instruction": "Q", "output": ""}, *SEVERAL_TURNS]
)
def test_prompts_without_answers_are_told_of_generate(model, row):
    with pytest.raises(PreflightError, match="add --generate"):
        prepare(model, [row])


@pytest.mark.parametrize(
    "first", [{"from": "web"}, {"from": "human"}, {"role": "x"}, {"content": "x"}]
)
def test_a_minified_array_of_rows_is_no_list_of_messages(model, tmp_path, first):
    (tmp_path / "a.json").write_text(json.dumps([{**first, **GOOD}] * 3, separators=(",", ":")))
    assert read(model, tmp_path / "a.json").supervised == [["A<|end|>"]] * 3


def test_a_list_of_messages_on_each_line_may_begin_with_any_key(model, tmp_path):
    messages = [{"value": "Q", "from": "human"}, {"value": "A", "from": "gpt"}]
    (tmp_path / "a.jsonl").write_text(jsonl([messages] * 2))
    assert read(model, tmp_path / "a.jsonl").supervised == [["A<|end|>"]] * 2
