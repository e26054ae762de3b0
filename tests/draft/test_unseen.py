"""`evaluate` leaves out the prompts that a draft was trained on, and no others."""

import pytest
import torch

import speccache
from speccache_draft.unseen import _KnownPrompts
from tests.prompts.helpers import chat, needs_shared, prepare
from tests.prompts.real_templates import TEMPLATES, real_model
from tests.support.models import TEMPLATE, save_rows


@pytest.fixture
def scored(space, tmp_path):
    """Trains on some rows, and gives the ids of those other rows that `evaluate` then scores."""

    def run(trained, others, **template):
        common = {"model": space.target, "layers": "0,1,2", "device": "cpu"} | template
        data = save_rows(tmp_path / "trained.jsonl", trained)
        speccache.capture(data=data, out=tmp_path / "cache", **common)
        space.train("eagle3", tmp_path / "draft", cache=tmp_path / "cache", max_steps=0)
        data = save_rows(tmp_path / "others.jsonl", others)
        report = space.evaluate(tmp_path / "draft", data=data, max_new_tokens=2, **template)
        return [answer["id"] for answer in report["answers"]]

    return run


def test_rows_without_ids_are_known_in_another_order(scored):
    trained = [chat("one", "1"), chat("two", "2", "three", "3"), {"text": "plain text"}]
    others = [chat("new"), chat("two", "2", "three"), chat("one", "other"), chat("on")]
    others += [chat("two"), {"text": "plain text"}, {"text": "plain test"}, chat("one", "1", "x")]
    assert scored(trained, others) == ["row-1", "row-4", "row-7", "row-8"]


def test_a_template_may_open_a_new_response_unlike_a_given_one(scored, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATE.replace("%}<assistant>", "%}<assistant><pad>{{ '\\n' }}"))
    others = [chat("new"), chat("one")]
    assert scored([chat("one", "1")], others, chat_template=template) == ["row-1"]


def test_an_id_alone_does_not_leave_out_a_row_of_other_data(scored):
    assert scored([chat("one", "1") | {"id": "a"}], [chat("two") | {"id": "a"}]) == ["a"]


@pytest.mark.parametrize(
    ("captured", "evaluated", "unseen"),
    [("train[:3]", "train[2:]", [2, 3, 4]), ("train[3:]", None, [1, 2, 3])],
)
def test_a_row_number_of_another_split_is_another_row(space, tmp_path, captured, evaluated, unseen):
    data = save_rows(tmp_path / "rows.jsonl", [chat(f"question {n}", "yes") for n in range(6)])
    cache, draft = tmp_path / "cache", tmp_path / "draft"
    speccache.capture(model=space.target, data=data, out=cache, layers="0,1,2", split=captured)
    space.train("eagle3", draft, cache=cache, max_steps=0)
    report = space.evaluate(draft, data=data, split=evaluated, max_new_tokens=2)
    assert [answer["id"] for answer in report["answers"]] == [f"row-{n}" for n in unseen]


def test_an_id_of_another_file_is_another_row(space, tmp_path):
    data = [save_rows(tmp_path / f"{n}.jsonl", [chat(n, "yes") | {"id": 0}]) for n in "ab"]
    cache, draft = tmp_path / "cache", tmp_path / "draft"
    speccache.capture(model=space.target, data=data, out=cache, layers="0,1,2", limit=1)
    space.train("eagle3", draft, cache=cache, max_steps=0)
    assert space.evaluate(draft, data=data, max_new_tokens=2)["prompts"] == 1


def test_a_date_in_the_template_hides_no_trained_prompt_in_silence(space, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    data = save_rows(tmp_path / "rows.jsonl", [chat(f"question {n}", "yes") for n in range(3)])
    common = {"model": space.target, "layers": "0,1,2"}
    for day in (1, 2):
        dated = {"chat_template": template, "template_date": f"2024-01-0{day}", "limit": day}
        speccache.capture(data=data, out=tmp_path / str(day), **common, **dated)
    speccache.capture(data=tmp_path / "1", out=tmp_path / "again", **common)
    speccache.merge([tmp_path / "1", tmp_path / "2"], tmp_path / "both")
    reports = {}
    for name in ("again", "both"):
        draft = tmp_path / f"{name}-draft"
        space.train("eagle3", draft, cache=tmp_path / name, max_steps=0)
        reports[name] = space.evaluate(draft, data=data, chat_template=template, max_new_tokens=2)
    assert [answer["id"] for answer in reports["again"]["answers"]] == ["row-2", "row-3"]
    assert not reports["again"]["warnings"]
    assert "in part with another date" in reports["both"]["warnings"][0]
    assert "another date" in space.replay(tmp_path / "again-draft", tmp_path / "2")["warnings"][0]


def test_a_damaged_training_cache_gives_a_warning(space, scored, tmp_path):
    scored([chat("one", "1")], [chat("new") | {"id": "new"}])
    (shard,) = (tmp_path / "cache" / "shards").iterdir()
    shard.write_bytes(bytes(shard.stat().st_size))
    report = space.evaluate(tmp_path / "draft", limit=1, max_new_tokens=2)
    assert "cannot be left out" in report["warnings"][0]


def test_validation_samples_are_scored_also_after_the_cache_has_moved(space, tmp_path):
    cache, draft = tmp_path / "cache", tmp_path / "draft"
    speccache.convert(space.cache, cache)
    space.train("eagle3", draft, cache=cache, max_steps=0, validation_share=0.2)
    held_out = list(speccache.Dataset(cache).split(0.2, seed=0)[1].ids)
    decoded = space.evaluate(draft, split="train[:48]", limit=48, max_new_tokens=2)
    assert [answer["id"] for answer in decoded["answers"]] == held_out
    replayed = space.replay(draft, cache.rename(tmp_path / "moved"), limit=48)
    assert [answer["id"] for answer in replayed["answers"]] == held_out
    assert not replayed["warnings"]


def test_a_replay_leaves_out_only_the_turns_that_were_trained_on(space, scored, tmp_path):
    scored([chat("one", "12345678")], [chat("new")])
    rows = [chat("one", "12345678"), chat("one", "12345678", "two", "ab")]
    data, cache = save_rows(tmp_path / "turns.jsonl", rows), tmp_path / "turns"
    speccache.capture(model=space.target, data=data, out=cache, layers="0,1,2", device="cpu")
    (answer,) = space.replay(tmp_path / "draft", cache)["answers"]
    # "ab<end>" has two tokens after its first.
    assert answer["id"] == "row-2" and 1 <= answer["counts"][0] <= 2


@needs_shared
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_prompt_is_known_under_every_real_template(tmp_path, name):
    model, rows = real_model(tmp_path, name), [chat("2+2?", "4"), chat("Hi", "Yo", "3+3?", "6")]
    given = prepare(model, rows)
    samples = [
        {"input_ids": torch.tensor(p.input_ids), "loss_mask": torch.tensor(p.loss_mask)}
        for p in given.prompts
    ]
    known = _KnownPrompts([samples], given.tokenizer.to_str(), speccache.Reporter())
    asked = prepare(model, [*rows, chat("2+3?"), chat("Hi", "Yo", "3+4?")], generate=True)
    assert [prompt.input_ids in known for prompt in asked.prompts] == [True, True, False, False]
