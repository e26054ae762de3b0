"""The shapes of a row, and the rows that are refused."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from speccache import PreflightError, UsageError
from speccache_prompts.inputs import raw_rows
from tests.prompts.helpers import (
    TOOLS,
    assistant,
    call,
    chat,
    jsonl,
    numbered_rows,
    prepare,
    read,
    system,
    user,
)

GOOD = chat("Q", "A")
BRIEFED = chat(system("Brief"), user("Add\n\n1 2"), assistant("3"))


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


@pytest.mark.parametrize(
    "row",
    [
        sharegpt(("System", "Brief"), ("HUMAN", "Add\n\n1 2"), ("Gpt", "3")),
        {"system": "Brief", **sharegpt(("human", "Add\n\n1 2"), ("gpt", "3"))},
        {"Conversations": BRIEFED["messages"], "messages": None, "images": []},
        {"messages": json.dumps(BRIEFED["messages"])},
        BRIEFED["messages"],
        chat(
            {"role": "developer", "content": "Brief"},
            user([{"type": "text", "text": "Add\n\n"}, {"type": "input_text", "text": "1 2"}]),
            assistant([{"type": "text", "text": "3"}], tool_calls=None),
        ),
        {"system": "Brief", "prompt": "Add\n\n1 2", "response": "3"},
        {"system": "Brief", "instruction": "Add", "input": "1 2", "output": "3", "text": "other"},
        {"system": "Brief", "instruction": "Add\n\n1 2", "input": "", "output": "3"},
        {"prompt": BRIEFED["messages"][:2], "completion": BRIEFED["messages"][2:]},
    ],
)
def test_every_shape_of_one_conversation(model, row):
    result = prepare(model, [row])
    assert result.texts == [
        "<s><|turn|>system\nBrief<|end|>\n<|turn|>user\nAdd\n\n1 2<|end|>\n"
        "<|turn|>assistant\n3<|end|>\n"
    ]
    assert result.supervised == [["3<|end|>"]]


def test_sharegpt_tool_turns(model_with):
    row = sharegpt(
        ("human", "Q"),
        ("function_call", '{"name": "f", "arguments": {"a": 1}}'),
        ("observation", "2"),
        ("gpt", "Two"),
    )
    result = prepare(model_with(TOOLS), [{**row, "tools": '[{"name": "f"}]'}])
    assert result.supervised == [['[ f {"a": 1}]<|end|>', "Two<|end|>"]]
    assert '[{"type": "function", "function": {"name": "f"}}]' in result.texts[0]


def test_ids_and_sources_are_kept_and_made_fit(model):
    labels = [{"id": 0}, {"conversation_id": "c", "source": "web"}, {"uuid": "u"}, {}]
    labels += [{"id": "x" * 2000 + end} for end in "ab"]
    rows = [{**GOOD, **label} for label in labels] + [json.dumps({**GOOD, "id": "\ud800"})]
    prompts = prepare(model, rows).prompts
    assert [(p.id, p.source) for p in prompts[:4]] == [
        *[("0", ""), ("c", "web"), ("u", ""), ("row-4", "")]
    ]
    assert prompts[4].id != prompts[5].id and len(prompts[4].id) <= 1024
    assert prompts[6].id == "\\ud800"


def test_plain_text_has_one_bos_and_the_rest_supervised(model_with):
    rows = [{"text": text} for text in ("Hello there", "<s>Hello there", "<s><s>Hello there")]
    result = prepare(model_with(None), rows)
    assert result.texts == ["<s>Hello there"] * 3
    assert result.supervised == [["Hello there"]] * 3
    assert result.counts["rows_doubled_bos"] == 1


def test_text_formatted_as_a_chat_is_supervised_whole_with_a_warning(model):
    text = "<|user|>Q<|bot|>A<|end|>"
    result = prepare(model, [{"text": text}])
    assert result.supervised == [[text]]
    assert "the user's turns too" in result.warnings


def test_token_ids_pass_through_even_if_they_would_not_survive_decoding(model):
    tokenizer = prepare(model, [GOOD]).tokenizer
    ids = [tokenizer.token_to_id(piece) for piece in ("<s>", "<s>", *"Paris.")]
    assert tokenizer.encode("Paris.", add_special_tokens=False).ids != ids[2:]
    mask = [0, 0, 0, 0, 1, 1, 1, 0]
    result = prepare(model, [{**GOOD, "input_ids": ids, "loss_mask": mask}])
    assert result.values == [("row-1", "", ids, mask)]
    assert "two BOS" in result.warnings


def test_a_model_without_a_tokenizer_takes_token_ids_alone(tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text('{"model_type": "qwen3"}')
    result = prepare(model, [{"input_ids": [5, 6.0], "loss_mask": [False, True]}])
    assert result.values == [("row-1", "", [5, 6], [False, True])]
    with pytest.raises(UsageError, match="has no tokenizer"):
        prepare(model, [GOOD])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ('{"messages": [}', "not valid JSON"),
        ("42", "not a JSON object"),
        ('{"text": "a", "text": "b"}', "occurs twice"),
        ('{"text": "\\ud800"}', "surrogate"),
        ('{"text": ' + "9" * 5000 + "}", "digits"),
        ('{"a": ' + "[" * 101 + "]" * 101 + "}", "limit of 100 levels"),
        ('{"a": ' + "[" * 200_000, "limit of 100 levels"),
        ({"dialog": GOOD["messages"]}, "none of the known columns"),
        ({"messages": []}, "empty"),
        ({"text": " "}, "empty"),
        (chat("Q"), "no answer"),
        (chat("Q", " "), "answer is empty"),
        (chat("Q", assistant(None)), "answer is empty"),
        (chat("Q", "<think>cut"), "never closes"),
        (chat({"role": "narrator", "content": "Q"}, "A"), "unknown role"),
        (chat({"role": "user", "text": "Q"}, "A"), "no 'content'"),
        (chat(user(5), "A"), "not text"),
        (chat(user([{"type": "image_url", "image_url": {"url": "x"}}]), "A"), "(image_url)"),
        (chat(user([{"type": "input_audio"}]), "A"), "audio input"),
        (chat(user([{"image": "x.png"}]), "A"), "image input"),
        (chat(user([{"type": "file"}]), "A"), "part is not text"),
        ({**GOOD, "image": "x.png"}, "image input"),
        (chat("Q", assistant("", tool_calls=[{"id": "1"}])), "no function name"),
        (chat("Q", assistant("", tool_calls=[call("f", "{oops", "1")])), "not valid JSON"),
        (chat(*["Q", "A"] * 5001), "limit of 10,000 messages"),
        ({"input_ids": [1, 2]}, "no 'loss_mask'"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "differ in length"),
        ({"input_ids": [1, 2.5], "loss_mask": [1, 1]}, "whole numbers"),
        ({"input_ids": [1, 2], "loss_mask": [0, 0.5]}, "0 and 1"),
        ({"input_ids": [1, 2], "loss_mask": [0, 0]}, "no token is supervised"),
        ({"input_ids": [1, 1000], "loss_mask": [1, 1]}, "outside the target's vocabulary"),
        ({"input_ids": [-1, 2], "loss_mask": [1, 1]}, "outside the target's vocabulary"),
        ({"input_ids": [2**70], "loss_mask": [1]}, "outside the target's vocabulary"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_listed_with_file_line_and_reason(model, row, reason):
    result = prepare(model, [GOOD, "", row, GOOD], max_reject_rate=0.5)
    (reject,) = result.rejects
    assert reason in reject.reason
    assert (reject.id, reject.file, reject.line) == ("row-2", "rows.jsonl", 3)
    assert [prompt.id for prompt in result.prompts] == ["row-1", "row-3"]


@pytest.mark.parametrize("length", [5_000, 3_000_000])
def test_a_line_past_the_limit_is_skipped(model, monkeypatch, length):
    monkeypatch.setattr(raw_rows, "MAX_ROW_CHARACTERS", 1000)
    result = prepare(model, [GOOD, {"text": "x" * length}, "{", GOOD], max_reject_rate=0.5)
    assert [reject.line for reject in result.rejects] == [2, 3]
    assert "longer than the limit" in result.rejects[0].reason
    assert len(result.prompts) == 2


def test_the_reject_rate_is_a_limit_that_can_be_moved(model):
    rows = [*numbered_rows(19), chat("Q")]
    assert prepare(model, rows).counts["rows_rejected"] == 1
    with pytest.raises(PreflightError, match=r"2 of 21 rows.*no answer.*--max-reject-rate"):
        prepare(model, [*rows, chat("Q")])
    assert len(prepare(model, [*rows, chat("Q")], max_reject_rate=0.1).prompts) == 19


def test_a_renamed_column_stops_the_run_once_no_later_row_can_save_it(model):
    rows = [{"dialog": GOOD["messages"]}] * 1000
    with pytest.raises(PreflightError, match=r"^51 of 51 rows.*it has dialog.*of all 1,000 rows"):
        prepare(model, rows)
    for seed in (None, 1):
        with pytest.raises(PreflightError, match=r"^41 of 41 rows.*of all 800 rows"):
            prepare(model, rows, limit=800, seed=seed)


def test_bad_rows_at_the_start_count_against_all_the_rows(model):
    bad, good = [chat("Q")] * 40, [{"text": "Q"}] * 760
    assert len(prepare(model, bad + good).prompts) == 760
    with pytest.raises(PreflightError, match="over 5% of all 799 rows"):
        prepare(model, bad + good[1:])


_WORDS = st.sampled_from(
    [
        *("messages", "role", "content", "user", "assistant", "tool", "system", "tools"),
        *("tool_calls", "function", "name", "arguments", "type", "text", "thinking", "prompt"),
        *("output", "input", "history", "weight", "id", "input_ids", "loss_mask", "<think>"),
    ]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _WORDS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=6,
)
_FIELDS = st.dictionaries(_WORDS, _VALUES, max_size=2)
_ROWS = _FIELDS | st.builds(
    lambda row, question, answer: chat(user("Q") | question, assistant("A") | answer) | row,
    *[_FIELDS] * 3,
)


@settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(_ROWS, min_size=10, max_size=10))
def test_any_row_is_a_sample_or_a_reject(model, rows):
    data = model.parent / "any.jsonl"
    data.write_text(jsonl(json.dumps(row) for row in [GOOD, *rows]))
    result = read(model, data, max_reject_rate=1)
    assert len(result.prompts) + len(result.rejects) == 11
