"""Rows as API logs and public data sets have them, and columns that mean something else."""

import json

import pytest

from speccache import PreflightError
from tests.prompts.helpers import AGENT, HERMES, PLAIN, assistant, call, chat, prepare, system, user
from tests.prompts.test_dialects import ASKS, GOOD, F, G, said, tagged


@pytest.mark.parametrize(
    "keys",
    [
        {"meta_info": {"finish_reason": {"type": "length", "length": 2}}},
        {"metadata": json.dumps({"finish_reason": "length"})},
        {"response_metadata": {"stop_reason": "max_tokens"}},
        {"meta": {"finishReason": "MAX_TOKENS"}},
        {"metadata": {"finish_details": {"type": "max_tokens"}}},
    ],
    ids=str,
)
def test_a_nested_finish_reason_adds_no_stop_token(model, keys):
    rows = [chat("Q", "Cu", **keys), chat("Q", assistant("Cu", **keys))]
    assert prepare(model, rows).supervised == [["Cu"]] * 2


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**GOOD, "kto_tag": False}, "'kto_tag'"),
        ({**GOOD, "kto_tag": 0}, "'kto_tag'"),
        ({**GOOD, "status_code": 500}, "'status_code'"),
        (chat("Q", assistant("A", metadata={"error": "Timed out"})), "'error'"),
        ({"instructions": "S", "input": "Q", "output": "A"}, "'instructions'"),
        (chat("Q", said("function_call", {"name": None}), assistant("A")), "no function name"),
    ],
)
def test_what_is_rejected(model, row, reason):
    (reject,) = prepare(model, [GOOD, row], max_reject_rate=0.5).rejects
    assert reason in reject.reason


def test_what_is_kept(model):
    nulls = {"name": None, "arguments": None}
    rows = [
        {**GOOD, "kto_tag": True, "status_code": 200.0, "metadata": "{not JSON"},
        chat("Q", assistant("A", function_call=nulls, tool_calls=[{"function": nulls}])),
        {"text": "A", "label": False},
    ]
    assert prepare(model, rows).supervised == [["A<|end|>"], ["A<|end|>"], ["A"]]


@pytest.mark.parametrize("question", ["Q", [user("Q")]])
@pytest.mark.parametrize("generate", [False, True])
def test_a_responses_request_keeps_its_instructions(model, question, generate):
    answer = assistant([{"type": "output_text", "text": "A"}], type="message", status="completed")
    logged = {"instructions": "S", "input": question, "output": [answer], "text": {"format": {}}}
    rows = [logged, chat(system("S"), user("Q"), assistant("A"))]
    first, second = prepare(model, rows, generate=generate).marked
    assert first == second


@pytest.mark.parametrize("flag", [{"prefix": 1}, {"Partial": True}])
def test_a_prefill_is_kept_however_its_flag_is_written(model, flag):
    (text,) = prepare(model, [chat("Q", assistant("It is", **flag))], generate=True).texts
    assert text.endswith("assistant\nIt is")


def test_results_in_a_users_message_reach_the_template_as_results(model_with):
    calls, results = tagged("tool_call", F, G), tagged("tool_response", 1, 2)
    rows = [chat("Q", calls, said(role, results), assistant("A")) for role in ("user", "tool")]
    as_user, as_tool = prepare(model_with(AGENT), rows).marked
    assert as_user == as_tool and "tool_response" not in as_user
    # A template that knows no tools gets the one message as it was written.
    assert f"<|turn|>user\n{results}<|end|>" in prepare(model_with(PLAIN), rows).texts[0]


def test_a_call_in_another_syntax_is_reported(model_with):
    answers = [f"<functioncall> {F}", tagged("tool_call", json.loads(F)), tagged("tool_call", F)]
    rows = [chat("Q", answer, said("tool", "1"), assistant("A")) for answer in [*answers, ASKS]]
    assert prepare(model_with(HERMES), rows).counts["rows_unparsed_call"] == 2


def test_a_lost_call_is_reported_though_the_first_one_holds_its_name(model_with):
    rows = [chat("Q", assistant("", tool_calls=[call("tides", {}, "a"), call("tide", {}, "b")]))]
    assert not prepare(model_with(AGENT), rows).warnings
    first_only = AGENT.replace("c in m.tool_calls", "c in (m.tool_calls or [])[:1]")
    assert prepare(model_with(first_only), rows).counts["rows_lost_tool_call"] == 1


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({**GOOD, "Status": "published"}, "status"),
        ({**GOOD, "weight": 0.73}, "Weight"),
        ({**GOOD, "error": 0.02, "success": False}, "error,success"),
        ({**GOOD, "truncated": "no"}, "truncated"),
        ({**GOOD, "history": "long"}, "history"),
        ({**GOOD, "metadata": '{"error": "A typo"}'}, "metadata.error"),
        ({"question": "Q", "answer": "A", "choices": ["x", "y"]}, "choices"),
        (chat({**user("Q"), "weight": 1}, assistant("A", weight=1)), "messages.weight"),
        (chat({**user("Q"), "prefix": "Bob"}, "A"), "messages.prefix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_remedy_for_a_column_of_another_meaning_works(model, row, name):
    with pytest.raises(PreflightError, match="--ignore-columns"):
        prepare(model, [row])
    result, plain = prepare(model, [row], ignore_columns=name), prepare(model, [GOOD])
    assert result.values == plain.values
    assert result.identity["ignore_columns"] == name.lower().split(",")
    assert "ignore_columns" not in plain.identity
