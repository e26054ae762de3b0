"""The prompts that the source builds under --generate-turns all, from answers that are given."""

import pytest
from transformers import AutoTokenizer

from speccache import Prompt, Reporter, UsageError
from speccache.plugin import TurnError
from tests.prompts.helpers import (
    HERMES,
    THINKING,
    assistant,
    call,
    chat,
    jsonl,
    needs_shared,
    prepare,
    source_for,
    system,
    user,
)
from tests.prompts.real_templates import TEMPLATES, real_model
from tests.prompts.test_real_templates import REFUSE_TOOLS, WEATHER

ALL = {"generate": True, "generate_turns": "all"}


def last_prompt(model, row, *answers, **settings):
    """Return the last turn's ids, after the target has written these texts."""
    (data := model.parent / "rows.jsonl").write_text(jsonl([row]))
    source = source_for(model, data, **ALL, **settings)
    source.identify({})
    prompts = list(source.read(Reporter()))
    assert [type(prompt) for prompt in prompts] == [Prompt] * (len(answers) + 1)
    tokenizer = AutoTokenizer.from_pretrained(model)
    # Pieces that a NUL parts are encoded one by one.
    pieces = [tokenizer(answer.split("\0"), add_special_tokens=False) for answer in answers]
    ids = [[token for piece in answer["input_ids"] for token in piece] for answer in pieces]
    return source.next_prompt(prompts[-1], ids).input_ids.tolist()


def served(model, *texts, **options):
    return AutoTokenizer.from_pretrained(model).apply_chat_template(
        chat(*texts)["messages"], add_generation_prompt=True, **options
    )["input_ids"]


@needs_shared
@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_joins_the_history_as_a_server_parses_it(tmp_path, name):
    model, (family, plain, thinking) = real_model(tmp_path, name), TEMPLATES[name]
    row = {"turns": ["France?", "Italy?"]}
    expected = served(model, "France?", "Paris.", "Italy?")
    assert last_prompt(model, row, f"{plain}Paris.{family.stop}") == expected
    assert last_prompt(model, row, f"{plain}Paris.") == expected
    if thinking is None:
        return
    options = {"enable_thinking": True, "thinking": True}

    def history(content):
        answer = assistant(content, reasoning_content="R", thinking="R")
        if name == "ministral-3-reasoning":
            parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": content}]
            answer = assistant(parts)
        if name == "qwen3-modelopt-training":  # It has no field for reasoning.
            answer = assistant(thinking + content)
        return served(model, "France?", answer, "Italy?", **options)

    whole, cut = f"{thinking}Paris.{family.stop}", thinking[: thinking.index("R") + 1]
    assert last_prompt(model, row, whole, template_options=options) == history("Paris.")
    assert last_prompt(model, row, cut, template_options=options) == history("")


@needs_shared
@pytest.mark.parametrize("name", ["qwen2.5", "qwen3", "llama3.1", "gpt-oss", "glm-4-moe", "gemma4"])
def test_no_turn_follows_a_call_under_the_real_templates(tmp_path, name):
    assert name not in REFUSE_TOOLS
    model, (family, plain, _) = real_model(tmp_path, name), TEMPLATES[name]
    asks = assistant("", tool_calls=[call("weather", {"city": "Oslo"}, "abcdefgh1")])
    ((written,),) = prepare(model, [chat("Oslo?", asks, tools=WEATHER)]).supervised
    row = {"turns": ["Oslo?", "Thanks"], "tools": WEATHER}
    with pytest.raises(TurnError, match="calls a tool"):
        last_prompt(model, row, written)
    expected = served(model, "Oslo?", "Fine weather.", "Thanks", tools=WEATHER)
    assert last_prompt(model, row, f"{plain}Fine weather.{family.stop}") == expected


def test_reasoning_and_special_tokens_stay_out_of_the_history(model_with):
    model = model_with(THINKING)
    answers = "<think>\nHm\n</think>\n\nA<|turn|>B<|end|>", "<think>\nNever done"
    expected = served(model, "1", "AB", "2", "", "3")
    assert last_prompt(model, {"prompt": ["1", "2", "3"]}, *answers) == expected


def test_text_that_spells_a_special_token_is_kept(model):
    found = last_prompt(model, {"turns": ["1", "2"]}, "Strike with <\0s>.<|end|>")
    assert found == served(model, "1", "Strike with <s>.", "2")


def test_no_turn_follows_a_call(model_with):
    written = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call><|end|>'
    with pytest.raises(TurnError, match="calls a tool"):
        last_prompt(model_with(HERMES), {"turns": ["1", "2"], "tools": WEATHER}, written)


@pytest.mark.parametrize(
    ("row", "history"),
    [
        (chat("1", "Old", "2", "Old"), ["1", "New", "2"]),
        (chat("1", "Old", "2"), ["1", "New", "2"]),
        (chat("1", "", "2", ""), ["1", "New", "2"]),
        (chat(user("1"), user("2")), ["1", "New", "2"]),
        ({"history": [["1", "Old"]], "prompt": "2"}, ["1", "New", "2"]),
        (
            chat(user("1"), system("S"), user("2"), system("T")),
            ["1", "New", system("S"), user("2"), system("T")],
        ),
        (
            chat(assistant("Hi"), user("1"), assistant("Old"), user("2")),
            [assistant("Hi"), user("1"), assistant("New"), user("2")],
        ),
        (chat("0", assistant("Kept", weight=0), "1", "Old", "2"), ["0", "Kept", "1", "New", "2"]),
    ],
)
def test_which_answers_are_written_anew(model, row, history):
    assert last_prompt(model, row, "New<|end|>") == served(model, *history)


def test_rows_that_cannot_be_regenerated_are_rejected_by_name(model):
    result = {"role": "tool", "content": "chilly"}
    asks = assistant("", tool_calls=[call("weather", {}, "a")])
    prefilled = [user("1"), assistant("Well", prefix=True), assistant(", yes"), user("2")]
    rows = [chat("1", asks, result, "Cold."), {"messages": prefilled}, {"text": "Once"}, chat("1")]
    found = prepare(model, rows, **ALL, max_reject_rate=1)
    calls, prefill = (reject.reason for reject in found.rejects)
    assert "tool calls or results" in calls and "prefill only for the last" in prefill
    assert [prompt.id for prompt in found.prompts] == ["row-3", "row-4"]


def test_the_plan_reserves_the_earlier_answers_and_drops_turns_without_room(model):
    row = {"turns": ["1", "2", "3", "long " * 99, "5"]}
    found = prepare(model, [row], **ALL, max_new_tokens=30, max_length=100)
    first, second, third = found.prompts
    assert [p.id for p in found.prompts] == ["row-1#1", "row-1#2", "row-1#3"]
    assert (first.planned_length, second.planned_length) == (len(first) + 30, len(second) + 60)
    assert third.planned_length == 100 and found.counts["rows_answers_cut_off"] == 1


def test_the_default_keeps_its_identity_and_names_the_flag(model):
    rows = [{"turns": ["1", "2"]}]
    default = prepare(model, rows, generate=True)
    assert "--generate-turns all" in default.warnings and "generate_turns" not in default.identity
    assert prepare(model, rows, generate=True, generate_turns="last").identity == default.identity
    assert prepare(model, rows, **ALL).identity == default.identity | {"generate_turns": "all"}
    with pytest.raises(UsageError, match="no effect without --generate"):
        prepare(model, rows, generate_turns="all")
    with pytest.raises(UsageError, match="Leave out --last-turn-only"):
        prepare(model, rows, **ALL, last_turn_only=True)
