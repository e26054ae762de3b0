"""Captures under --generate-turns all, against a plain loop over transformers' own functions."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import speccache
from speccache.plugin import Turn
from tests.repairing.toy import damage_state
from tests.sglang.fake import LAYERS, Fake
from tests.support.caches import files_of
from tests.support.commands import run, run_json
from tests.support.models import (
    TEMPLATE,
    TOKENIZER_SIZE,
    VOCABULARY,
    load_model,
    save_model,
    save_rows,
)
from tests.support.ranks import capture_on_ranks

END, NEW_TOKENS = 3, 8
# As a thinking template does, it shortens earlier answers and gives only the last a long header.
REWRITING = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif loop.last %}now:{{ m.content }}{% else %}{{ m.content[-3:] }}{% endif %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>now:{% endif %}"
)
QUESTIONS = {
    f"q{row}": [f"Question {row} of a kind, part {turn}?" for turn in range(1 + row % 3)]
    for row in range(9)
}


def save_questions(path):
    """Half of the rows have answers, which are to be replaced."""
    rows = []
    for number, (name, questions) in enumerate(QUESTIONS.items()):
        pairs = [
            [{"from": "human", "value": q}, {"from": "gpt", "value": "Old"}] for q in questions
        ]
        answered = {"conversations": [message for pair in pairs for message in pair]}
        rows.append({"id": name, **(answered if number % 2 else {"turns": questions})})
    return save_rows(path, rows)


def regenerated(folder, template=TEMPLATE, max_length=512):
    """Return each sample's prompt and answer by id."""
    model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)
    samples = {}
    for name, questions in QUESTIONS.items():
        messages = []
        for turn, question in enumerate(questions, 1):
            messages.append({"role": "user", "content": question})
            prompt = tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True
            )["input_ids"]
            if len(prompt) >= max_length:
                break
            answer = model.generate(
                torch.tensor([prompt]),
                attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
                do_sample=False,
                max_new_tokens=min(NEW_TOKENS, max_length - len(prompt)),
                suppress_tokens=list(range(TOKENIZER_SIZE, VOCABULARY)),
            )[0, len(prompt) :].tolist()
            samples[f"{name}#{turn}" if questions[1:] else name] = (prompt, answer)
            text = tokenizer.decode(answer, skip_special_tokens=True)
            messages.append({"role": "assistant", "content": text})
    return samples


def captured(cache):
    dataset, samples = speccache.Dataset(cache), {}
    for name, sample in zip(dataset.ids, dataset, strict=True):
        ids, mask = sample["input_ids"], sample["loss_mask"]
        samples[name] = (ids[~mask].tolist(), ids[mask].tolist())
        assert ids.tolist() == [*samples[name][0], *samples[name][1]]
    return samples


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    def favour_special_tokens(model):
        model.lm_head.weight[1:END] *= 2.5
        model.lm_head.weight[END] *= 1.8
        model.lm_head.weight[TOKENIZER_SIZE:] = 0

    folder = tmp_path_factory.mktemp("turns")
    return {
        "model": save_model(folder / "model", dtype=torch.float32, edit=favour_special_tokens),
        "data": save_questions(folder / "rows.jsonl"),
        "generate": True,
        "generate_turns": "all",
        "max_new_tokens": NEW_TOKENS,
        "temperature": 0,
        "layers": LAYERS,
        "shard_tokens": 400,
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def expected(job):
    samples = regenerated(job["model"])
    earlier = [samples[name][1] for name in samples if name.endswith("#1")]
    assert {answer[-1] == END for answer in earlier} == {True, False}
    assert any(token < END for answer in earlier for token in answer)
    return samples


@pytest.mark.parametrize("settings", [{}, {"seed": 3, "codec": "lossless", "shard_tokens": 9999}])
def test_each_answer_follows_the_targets_own(job, expected, cache, settings):
    speccache.capture(**job | settings, out=cache)
    assert captured(cache) == expected
    assert run_json("validate", cache)["valid"]
    model = load_model(job["model"])
    for sample in speccache.Dataset(cache):
        with torch.no_grad():
            states = model.model(sample["input_ids"][None]).last_hidden_state[0]
        torch.testing.assert_close(sample["last_hidden"], states, atol=1e-4, rtol=1e-4)


def test_a_template_that_rewrites_history(job, cache, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(REWRITING)
    speccache.capture(**job, chat_template=template, out=cache)
    assert captured(cache) == regenerated(job["model"], REWRITING)


def test_turns_that_earlier_answers_leave_no_room_are_listed_and_stop_nothing(job, cache):
    speccache.capture(**job, max_length=76, max_reject_rate=0, codec="lossless", out=cache)
    assert captured(cache) == regenerated(job["model"], max_length=76)
    rejects = list(map(json.loads, (cache / "rejects.jsonl").read_text().splitlines()))
    assert rejects and all("no room" in reject["detail"] for reject in rejects)


def test_no_turn_follows_one_that_the_producer_rejected(job, cache):
    source = speccache.Capture(speccache.CaptureSettings(**job, out=cache)).source
    recipe = speccache.Recipe([speccache.Field(name="reward", dtype="float32")], identity={})
    with speccache.Writer(cache, source, recipe, max_reject_rate=0.1) as writer:
        for prompt in (prompt for batch in writer.batches() for prompt in batch):
            if prompt.id == "q2#1":
                writer.reject(prompt, "unlucky")
            else:
                values = {"reward": np.ones(len(prompt) + 1)}
                writer.write(prompt, speccache.plugin.Completion([END], "stop", values))
    rejects = list(map(json.loads, (cache / "rejects.jsonl").read_text().splitlines()))
    lost = "turn 1 has no answer"
    assert {r["id"]: r["detail"] for r in rejects} == {"q2#1": "", "q2#2": lost, "q2#3": lost}


@pytest.mark.parametrize("turns", [[(1, 2)], [(1, 1), (1, 3)], [(1, 1), (1, 1)], [(1, 1), (2, 2)]])
def test_a_sources_turns_must_be_in_order(cache, turns):
    ids, mask = np.array([1]), np.array([False])
    prompts = [speccache.Prompt("p", ids, mask, max_new_tokens=1, turn=Turn(*t)) for t in turns]
    recipe = speccache.Recipe([speccache.Field(name="reward", dtype="float32")], identity={})
    with pytest.raises(speccache.UsageError, match="turns must follow each other"):
        speccache.Writer(cache, prompts, recipe).preview()


def test_ranks_kills_and_repairs_give_the_same_bytes(job, tmp_path):
    job = job | {"temperature": 0.8, "seed": 1, "fields": "last,topk", "layers": None}
    speccache.capture(**job, out=tmp_path / "alone")
    alone, cache = files_of(tmp_path / "alone"), tmp_path / "cache"
    assert capture_on_ranks(2, kill=(0, 7), **job, out=cache)[0] == "killed"
    assert 0 < len(list(cache.glob("shards/*"))) < len(list(tmp_path.glob("alone/shards/*")))
    with pytest.raises(speccache.IdentityError, match=r"generate.turns"):
        speccache.capture(**job | {"generate_turns": "last"}, out=cache)
    assert capture_on_ranks(2, **job, fsdp=2, out=cache) == ["done"] * 2
    assert files_of(cache) == alone
    assert capture_on_ranks(2, **job, fsdp=2, out=tmp_path / "sharded") == ["done"] * 2
    assert files_of(tmp_path / "sharded") == alone

    damage_state(cache, 0)
    shutil.rmtree(cache / "runs")
    (cache / "shards/000001.arrow").unlink()
    run("repair", cache)
    assert files_of(cache) == alone


def test_sglang_writes_the_same_conversations(job, expected, cache, tmp_path):
    with Fake(job["model"], tmp_path / "spool") as fake:
        settings = job | {"engine": "sglang", "url": fake.url, "top_k": 4, "device": None}
        speccache.capture(**settings, out=cache)
    assert captured(cache) == expected


def test_the_share_of_cut_answers_is_reported(job, expected, cache, tmp_path, monkeypatch):
    flags = ["--model", job["model"], "--data", job["data"], "--out", cache]
    flags += ["--generate", "--generate-turns", "all", "--temperature", 0, "--shard-tokens", 1]
    flags = ["capture", *flags, "--max-new-tokens", NEW_TOKENS]
    cut, total = sum(answer[-1] != END for _, answer in expected.values()), len(expected)
    text = f"{cut} of {total} ({cut / total:.1%})"
    for command in (flags, ["inspect", cache]):
        result = run(*command)
        assert text in result.stdout and "higher --max-new-tokens" in result.stderr
        report = run_json(*command)
        wanted = {"cut": cut, "answers": total, "share": cut / total, "sampled": False}
        assert report["cut_answers"] == wanted and text in report["warnings"][-1]
    run("inspect", cache, "--html", tmp_path / "page.html")
    assert f"<b>{cut / total:.1%}</b>of answers cut" in (tmp_path / "page.html").read_text()

    (cache / "manifest.json").unlink()
    assert text in run("inspect", cache).stdout
    # Each row is a shard, so the first and the last are q0 and q8.
    monkeypatch.setattr("speccache.checks.records._MOST_SHARDS", 2)
    ends = [expected[name][1][-1] for name in expected if name[:2] in ("q0", "q8")]
    found = speccache.inspect(cache)["cut_answers"]
    assert (found["cut"], found["answers"], found["sampled"]) == (4 - ends.count(END), 4, True)
    assert "in a sample of the shards" in run("inspect", cache).stdout


@pytest.mark.parametrize(("cut", "warns"), [(2, False), (3, True)])
def test_the_warning_begins_above_a_fifth(cache, cut, warns):
    ids, mask = np.array([1]), np.array([False])
    prompts = [speccache.Prompt(str(n), ids, mask, max_new_tokens=1) for n in range(10)]
    fields = [speccache.Field(name="reward", dtype="float32")]
    with speccache.Writer(cache, prompts, speccache.Recipe(fields, {"generate": True})) as writer:
        for prompt in (prompt for batch in writer.batches() for prompt in batch):
            ending = "length" if int(prompt.id) < cut else "stop"
            writer.write(prompt, speccache.plugin.Completion([2], ending, {"reward": np.ones(2)}))
    report = speccache.inspect(cache)
    assert (report["cut_answers"]["cut"], "warnings" in report) == (cut, warns)
