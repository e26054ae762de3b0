"""Templates whose stop tokens, reasoning markers or handling of tools are unusual."""

import json

from tests.prompts.helpers import AGENT, PLAIN, assistant, call, chat, prepare

ASKS = assistant("", tool_calls=[call("f", {}, "c")])
WITH_CALL = chat("Q", ASKS, {"role": "tool", "content": "7"}, "A", tools=[{"name": "f"}])
REASONING = "{% if m.reasoning_content %}"


def test_a_template_for_tools_that_fails_without_any(model_with, tmp_path):
    listing = "{% for t in tools %}{{ t.function.name }}!{% endfor %}"
    named = {"default": PLAIN, "tool_use": listing + AGENT}
    listed = [{"name": name, "template": source} for name, source in named.items()]
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": listed}))
    for template, file in ((listed, None), (None, tmp_path / "t.json")):
        result = prepare(model_with(template), [chat("Q", "A"), WITH_CALL], chat_template=file)
        assert result.supervised == [["A<|end|>"], ["(f {})<|end|>", "A<|end|>"]]
        assert [text[:2] for text in result.texts] == ["<s", "f!"]


def test_a_call_that_ends_in_a_stop_token_gets_no_other(model_with):
    template = (
        "{% for m in messages %}{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}"
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}<|result|>"
        "{% else %}{{ '<|end|>' if m.role == 'assistant' and not loop.last }}{% endfor %}"
        "{% endfor %}{{ '<|bot|>' if add_generation_prompt }}"
    )
    result = prepare(model_with(template, stops=["<|end|>", "<|result|>"]), [WITH_CALL])
    assert result.marked == [
        '<|user|>Q<|bot|>[[{"name": "f", "arguments": {}}<|result|>]]<|user|>7<|bot|>[[A<|end|>]]'
    ]


def test_what_a_template_writes_behind_a_calls_stop_token_is_not_supervised(model_with):
    model = model_with(
        AGENT.replace("tojson }})", "tojson }}<|result|>"), stops=["<|end|>", "<|result|>"]
    )
    assert prepare(model, [WITH_CALL]).supervised == [["(f {}<|result|>", "A<|end|>"]]


def test_a_prompt_that_opens_reasoning_in_other_markers(model_with):
    model = model_with(AGENT.replace("assistant\n{% endif", "assistant\n<plan>{% endif"))
    rows = [WITH_CALL, chat("Q", assistant("A", reasoning="R"))]
    result = prepare(model, rows)
    assert result.supervised == [
        ["</plan>(f {})<|end|>"],
        ["</plan>A<|end|>"],
        ["R</plan>A<|end|>"],
    ]
    assert result.counts["rows_think_closed"] == 1
    masked = prepare(model, rows, mask_reasoning=True)
    assert masked.supervised == [["(f {})<|end|>"], ["A<|end|>"], ["A<|end|>"]]


def test_reasoning_that_is_printed_only_beside_a_call(model_with):
    template = AGENT.replace(REASONING, "{% if m.reasoning_content and m.tool_calls %}")
    model = model_with(
        template + "{{ '<plan></plan>' if add_generation_prompt and not enable_thinking }}"
    )
    rows = [chat("Q", assistant("A", reasoning="R"))]
    on = prepare(model, rows, template_options={"enable_thinking": True})
    assert on.supervised == [["<plan>R</plan>A<|end|>"]]
    assert "put back" in on.warnings and "enable_thinking" not in on.warnings
    off = prepare(model, rows)
    assert off.supervised == [["A<|end|>"]] and "enable_thinking" in off.warnings


def test_no_advice_to_turn_on_thinking_that_is_on(model):
    rows = [chat("Q", assistant("A", reasoning="R"))]
    warnings = prepare(model, rows, template_options={"enable_thinking": True}).warnings
    assert "loses the reasoning. To keep it, give a template" in warnings


def test_results_without_ids_are_matched_to_their_calls_in_order(model_with):
    naming = (
        "{% if m.role == 'tool' %}{% for c in messages[1].tool_calls "
        "if c.get('id') == m.get('tool_call_id') %}{{ c.function.name }}={% endfor %}{% endif %}"
    )
    asks = assistant("", tool_calls=[call(name, {}, None) for name in "fg"])
    results = [{"role": "tool", "content": text} for text in "12"]
    model = model_with(AGENT.replace(REASONING, naming + REASONING))
    (text,) = prepare(model, [chat("Q", asks, *results, assistant("A"))]).texts
    assert '\nf="1"' in text and '\ng="2"' in text


def test_parameters_that_are_no_json_schema_and_are_lost_are_reported(model_with):
    listing = (
        "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters.properties }}"
        "{% endfor %}"
    )
    city = {"city": {"type": "str"}}
    rows = [
        chat("Q", "A", tools=[{"name": "f", "parameters": p}]) for p in (city, {"properties": city})
    ]
    assert prepare(model_with(listing + PLAIN), rows).counts["rows_lost_tool_parameters"] == 1
