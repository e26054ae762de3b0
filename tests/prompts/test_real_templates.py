"""All the real templates, against transformers' own prompts and answers that are written down."""

import datetime
import json
import random

import pytest
from transformers import AutoTokenizer

from speccache_prompts.chat import turns
from tests.prompts.helpers import (
    SHARED,
    assistant,
    call,
    chat,
    needs_shared,
    prepare,
    stretches,
    system,
    user,
)
from tests.prompts.real_templates import TEMPLATES, real_model

pytestmark = needs_shared
each_template = pytest.mark.parametrize("name", TEMPLATES)
THINK = {"enable_thinking": True}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
WEATHER = [
    {"type": "function", "function": {"name": "weather", "description": "Now", "parameters": CITY}}
]
REFUSE_TOOLS = ("gemma3", "kimi-k2-instruct", "kimi-k2-thinking")
LOSE_CALLS = (
    *("qwen2.5-vl", "llama3", "llama3-training"),
    *("deepseek-r1-distill-llama", "qwen3-modelopt-training"),
)


def answers(result):
    return [text for sample in result.supervised for text in sample]


def assert_served_prompts(model, result, messages, tools=None, **options):
    """Every supervised stretch follows the very tokens that a server would build for it."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    served = [
        tokenizer.apply_chat_template(
            messages[:place], tools, add_generation_prompt=True, **options
        )["input_ids"]
        for place, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    ours = [p.input_ids[:start].tolist() for p in result.prompts for start, _ in stretches(p)]
    assert ours == served


def test_every_template_has_expected_values():
    assert {file.stem for file in (SHARED / "templates").glob("*.jinja")} == set(TEMPLATES)


@each_template
@pytest.mark.parametrize("kind", ["bytes", "gpt2"])
def test_each_answer_follows_its_served_prompt(tmp_path, name, kind):
    family, lead, _ = TEMPLATES[name]
    model = real_model(tmp_path, name, kind)
    tokenizer = AutoTokenizer.from_pretrained(model)
    # The quote is a whole served prompt, with header and special tokens, and the next answer.
    quote = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, tokenize=False)
    said = ["Paris.", "It is Rome \U0001f600", "Paris.", "Paris.", "yes", "the answer", "Done"]
    asked = ["France?", "Italy?", f"Why {quote}Paris.{family.stop}?", "Again", "Sure?", "So", "Ok"]
    history = [m for q, a in zip(asked, said, strict=True) for m in (user(q), assistant(a))]
    messages = [system("Be brief."), *history]
    result = prepare(model, [{"messages": messages}])
    assert answers(result) == [lead + text + family.stop for text in said]
    assert_served_prompts(model, result, messages)
    assert all("Be brief." in text for text in result.texts)
    assert "stop tokens" not in result.warnings
    assert not any(key.startswith("rows_lost") for key in result.counts)


@each_template
def test_one_sample_per_answer_only_where_history_is_rewritten(tmp_path, name):
    rewriting = (
        *("qwen3", "qwen3.5-think", "qwen3-modelopt-training", "gpt-oss", "gpt-oss-training"),
        *("deepseek-v3-trl", "deepseek-r1-distill-llama", "deepseek-v3.2"),
        *("glm-4.7-flash", "gemma4"),
    )
    model = real_model(tmp_path, name)
    result = prepare(model, [chat("France?", "Paris.", "Italy?", "Rome.", id="c")])
    assert [p.id for p in result.prompts] == (["c#1", "c#2"] if name in rewriting else ["c"])
    if bos := TEMPLATES[name][0].bos:
        writes_bos = not name.startswith(("gpt-oss", "kimi"))
        assert {text.count(bos) for text in result.texts} == {int(writes_bos)}


@each_template
def test_reasoning_is_supervised_or_reported_and_can_be_masked(tmp_path, name):
    family, lead, thinking = TEMPLATES[name]
    model = real_model(tmp_path, name)
    said = [assistant(text, reasoning_content="R") for text in ("Paris.", "Milan.")]
    row = chat("France?", said[0], "Italy?", said[1])
    result = prepare(model, [row], template_options=THINK)
    assert answers(result) == [(thinking or lead) + m["content"] + family.stop for m in said]
    assert ("loses the reasoning" in result.warnings) == (thinking is None)
    if name not in ("ministral-3-reasoning", "qwen3-modelopt-training"):  # Not read as a field.
        assert_served_prompts(model, result, row["messages"], **THINK)

    masked = prepare(model, [row], template_options=THINK, mask_reasoning=True)
    assert answers(masked) == [m["content"] + family.stop for m in said]
    assert masked.texts == result.texts


@pytest.mark.parametrize("name", ["glm-4.7-flash", "glm-5.2", "deepseek-v3.2", "deepseek-v4"])
def test_an_answer_saved_as_generated_lacks_the_opening_tag(tmp_path, name):
    model, rows = real_model(tmp_path, name), [chat("France?", "Hmm</think>Paris.")]
    stop = TEMPLATES[name][0].stop
    assert answers(prepare(model, rows, template_options=THINK)) == ["Hmm</think>Paris." + stop]
    masked = prepare(model, rows, template_options=THINK, mask_reasoning=True)
    assert answers(masked) == ["Paris." + stop]


@each_template
def test_inline_reasoning_can_be_masked(tmp_path, name):
    row = chat("France?", "<think>\nthink\n</think>\n\nfinal")
    model = real_model(tmp_path, name)
    result = prepare(model, [row], template_options=THINK, mask_reasoning=True)
    assert answers(result) == ["final" + TEMPLATES[name][0].stop]


@each_template
def test_cut_answers_prefills_and_masked_parts(tmp_path, name):
    family, lead, thinking = TEMPLATES[name]
    parts = [{"type": "text", "text": "final!", "train": False}, {"type": "text", "text": " Rome"}]
    rows = [
        chat("Q", assistant("Cu", reasoning="R"), truncated=True),
        {"prompt": [user("Q"), assistant("It is")], "completion": " Rome"},
        chat("Q", assistant(parts)),
        chat("Q", assistant(None, reasoning="R")),
    ]
    result = prepare(real_model(tmp_path, name), rows, template_options=THINK, max_reject_rate=1)
    in_reasoning = [[thinking[: thinking.index("R") + 1]]] if thinking else []
    rest = [" Rome" + family.stop]
    assert result.supervised == [[(thinking or lead) + "Cu"], rest, rest, *in_reasoning]
    assert result.texts[0].endswith("Cu") and "It is[[" in result.marked[1]


@pytest.mark.parametrize("name", [n for n in TEMPLATES if n not in REFUSE_TOOLS + LOSE_CALLS])
def test_a_json_result_is_printed_as_json(tmp_path, name):
    asks = assistant(None, tool_calls=[call("weather", {}, "abcdefgh1")])
    values = [["Oslo", "Rome"], {"text": "chilly", "content": None}]
    results = [{"role": "tool", "content": v, "tool_call_id": "abcdefgh1"} for v in values]
    rows = [chat("Q", asks, result, assistant("A"), tools=WEATHER) for result in results]
    result = prepare(real_model(tmp_path, name), rows, last_turn_only=True)
    assert [json.dumps(v) in t for v, t in zip(values, result.texts, strict=True)] == [True] * 2
    assert "loses a tool result" not in result.warnings


@each_template
def test_tool_calls(tmp_path, name):
    family, lead, _ = TEMPLATES[name]
    model = real_model(tmp_path, name)

    def row(arguments, content=None):
        asks = assistant(content, tool_calls=[call("weather", arguments, "abcdefgh1")])
        result = {"role": "tool", "content": "chilly", "tool_call_id": "abcdefgh1"}
        return chat("Oslo?", asks, result, assistant("Cold."), tools=WEATHER)

    as_object, as_text = {"city": "Oslo"}, json.dumps({"city": "Oslo"})
    if name in REFUSE_TOOLS:
        result = prepare(model, [row(as_object), chat("Hi", "Hello")], max_reject_rate=1)
        assert [r.reason for r in result.rejects] == ["the chat template refuses the conversation"]
        return
    result = prepare(model, [row(as_object)])
    assert prepare(model, [row(as_text)]).values == result.values
    *calls, final = answers(result)
    assert final in (lead + "Cold." + family.stop, "Cold." + family.stop)
    assert ("loses a tool call" in result.warnings) == (name in LOSE_CALLS) == (not calls)
    assert ("loses the list of tools" in result.warnings) == ("Where" not in result.texts[-1])
    if calls:
        assert "weather" in calls[0] and "Oslo" in calls[0] and '\\"' not in calls[0]
        assert "chilly" not in calls[0] and calls[0].endswith(family.call_stop or family.stop)
        native = row(as_text if name in ("deepseek-v3", "deepseek-v3-trl") else as_object, "")
        assert_served_prompts(model, result, native["messages"], WEATHER)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5-think", "glm-4.7-flash", "qwen3-training"])
def test_thinking_off_leaves_the_empty_block_to_the_prompt(tmp_path, name):
    model, options = real_model(tmp_path, name), {"enable_thinking": False}
    row = chat("France?", "Paris.", "Italy?", assistant("Rome.", reasoning="Hidden"))
    result = prepare(model, [row], template_options=options)
    assert answers(result) == [text + TEMPLATES[name][0].stop for text in ("Paris.", "Rome.")]
    assert_served_prompts(model, result, row["messages"], **options)
    assert result.counts["rows_lost_reasoning"] == 1


def test_a_second_parallel_call_that_gpt_oss_drops_is_reported(tmp_path):
    calls = [call("weather", {"city": city}, city) for city in ("Oslo", "Rome")]
    result = prepare(real_model(tmp_path, "gpt-oss"), [chat("Hi", assistant("", tool_calls=calls))])
    assert result.counts["rows_lost_tool_call"] == 1


@pytest.mark.parametrize(
    ("name", "printed"),
    [("gpt-oss", "2031-02-03"), ("llama3.2", "03 Feb 2031"), ("mistral-small-3.2", "2031-02-03")],
)
def test_the_pinned_date_is_printed(tmp_path, name, printed):
    model = real_model(tmp_path, name)
    result = prepare(model, [chat("Day?", "Monday")], pinned={"template_date": "2031-02-03"})
    assert printed in result.texts[0]
    assert str(datetime.date.today()) not in result.texts[0]


def random_conversation(draw):
    def answer(content, **more):
        return assistant(content, reasoning=draw.choice(thoughts), **more)

    thoughts = draw.choice([[None], ["R"], [None, "R"]])
    texts = draw.choice([["Yes."], ["Yes.", " padded\n", "a </think> b", "<think>T</think>A"]])
    messages = [system("Brief")] * draw.randint(0, 1)
    tool_share = draw.choice([0, 0.4])
    for number in range(5):
        messages.append(user(f"Q{number}"))
        while draw.random() < tool_share:
            name = f"call{len(messages):05}"
            messages.append(answer("", tool_calls=[call("weather", {"city": name}, name)]))
            messages.append({"role": "tool", "content": "chilly", "tool_call_id": name})
        text = draw.choice(texts)
        messages.append(assistant(text) if "think>" in text else answer(text))
    return {"messages": messages, "tools": WEATHER if tool_share else None}


@each_template
def test_the_short_cut_for_long_conversations_changes_nothing(tmp_path, monkeypatch, name):
    draw = random.Random(name)
    model, rows = real_model(tmp_path, name), [random_conversation(draw) for _ in range(8)]
    settings = {"template_options": THINK, "max_reject_rate": 1}
    quick = prepare(model, rows, **settings)
    monkeypatch.setattr(turns, "_FEW_ANSWERS", 1000)
    thorough = prepare(model, rows, **settings)
    assert (quick.values, quick.rejects) == (thorough.values, thorough.rejects)
