"""A row's meaning does not depend on its dialect, and a value of a wrong type is never coerced."""

import copy
import random

import pytest

from tests.prompts import dialects
from tests.prompts.helpers import AGENT, HERMES, THINKING, chat, make_model, needs_shared, prepare
from tests.prompts.real_templates import TEMPLATES, real_model
from tests.prompts.test_real_templates import LOSE_CALLS, REFUSE_TOOLS

OWN = {"agent": AGENT, "hermes": HERMES, "thinking": THINKING}
REAL = [pytest.param(name, marks=needs_shared) for name in TEMPLATES]
ONE_CALL = ("llama3.1", "llama3.2")


def model_for(folder, name):
    return make_model(folder / "model", OWN[name]) if name in OWN else real_model(folder, name)


def outcomes(model, rows):
    """For each row, its samples' tokens and masks, or None if it is rejected."""
    named = [{**row, "id": f"r{n}"} for n, row in enumerate(rows)]
    options = {"enable_thinking": True}
    result = prepare(model, [*named, chat("Q", "A")], max_reject_rate=1, template_options=options)
    found = {}
    for name, _, ids, mask in result.values:
        found.setdefault(name.partition("#")[0], []).append((ids, mask))
    return [found.get(row["id"]) for row in named]


@pytest.mark.parametrize("name", [*OWN, *REAL])
def test_every_dialect_gives_the_same_tokens_and_mask(tmp_path, name):
    draw, model = random.Random(name), model_for(tmp_path, name)
    # A template without calls keeps Hermes's tags as text, where it loses the other dialects'.
    tools = name not in (*REFUSE_TOOLS, *LOSE_CALLS, "thinking")
    rows, references = [], []
    for _ in range(25 if name in OWN else 4):
        drawn = dialects.random_chat(draw, tools=tools, parallel=name not in ONE_CALL)
        for ids, writers in ((True, dialects.WITH_IDS), (False, dialects.WITHOUT_IDS)):
            references += [len(rows)] * (len(writers) + 1)
            rows += [dialects.openai(drawn, ids=ids), *(write(drawn) for write in writers)]
    found = outcomes(model, rows)
    for row, outcome, reference in zip(rows, found, references, strict=True):
        assert outcome == found[reference], row
    # Mistral's templates refuse a call without an id.
    assert all(found[:: 2 + len(dialects.WITH_IDS + dialects.WITHOUT_IDS)])
    assert all(found) or name.startswith("mistral")


def paths(value, path=()):
    """Yield the path of every value whose type the dialect fixes."""
    free = ("arguments", "input", "parameters", "input_schema")
    is_result = isinstance(value, dict) and (
        (value.get("role") or value.get("from")) in ("tool", "observation")
        or value.get("type") in ("tool_result", "function_call_output")
    )
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        if is_result and key in ("content", "value", "output"):  # Any JSON is a result.
            continue
        yield (*path, key)
        if isinstance(child, dict | list) and key not in free:
            yield from paths(child, (*path, key))


def other_types(key, value):
    """Null is left out, since it means that the key is absent."""
    forms = [7, 0.5, [value], [[value]]]
    if key != "arguments":  # Any object is valid there.
        forms.append({"other": value})
    if not str(value).startswith('{"name"'):  # A list of two calls is valid, and is two calls.
        forms.append([value, value])
    if key not in ("content", "value", 0):  # There any text is valid, and is other content.
        forms.append(str(value))
    if isinstance(value, int):
        forms += [bool(value), float(value), int(value)]
    return [form for form in forms if type(form) is not type(value)]


@pytest.mark.parametrize(
    "name",
    [
        "agent",
        "hermes",
        *(p for p in REAL if p.values[0] in ("qwen3", "gpt-oss", "llama3.1", "gemma4")),
    ],
)
def test_a_value_of_another_type_gives_the_same_or_a_reject(tmp_path, name):
    draw, model = random.Random(name), model_for(tmp_path, name)
    rows, origins = [], []
    for write in (dialects.openai, *dialects.WITH_IDS, *dialects.WITHOUT_IDS) * 2:
        row = write(dialects.random_chat(draw, parallel=name not in ONE_CALL))
        origins.append((len(rows), None))
        rows.append(row)
        original = len(rows) - 1
        for *parents, key in draw.choices(list(paths(row)), k=80 if name in OWN else 20):
            box = changed = copy.deepcopy(row)
            for step in parents:
                box = box[step]
            box[key] = draw.choice(other_types(key, box[key]))
            origins.append((original, (*parents, key, box[key])))
            rows.append(changed)
    found = outcomes(model, rows)
    for outcome, (original, change) in zip(found, origins, strict=True):
        assert found[original] is not None
        assert outcome in (None, found[original]), (change, rows[original])
    assert 0.5 < found.count(None) / len(found) < 1
