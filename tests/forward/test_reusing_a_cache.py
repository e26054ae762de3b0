"""A cache as data, as text, and as the source of top-k."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import speccache
from speccache import Dataset, PreflightError, UsageError
from speccache_server.measuring import _read_prompts
from tests.support.caches import files_of, same_bits
from tests.support.commands import run, run_json
from tests.support.models import (
    TOKENIZER_SIZE,
    VOCABULARY,
    conversations,
    load_model,
    save_model,
    save_rows,
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A cache of generated answers. A random model writes bytes that are no UTF-8."""
    root = tmp_path_factory.mktemp("generated")
    model = save_model(root / "model", "gemma2", torch.float32)
    rows = conversations(4)
    rows[0]["messages"] *= 2
    rows[1]["source"] = "chat"
    data = save_rows(root / "rows.jsonl", rows)
    options = {"generate": True, "generate_turns": "all", "max_new_tokens": 8, "layers": [0]}
    speccache.capture(model=model, data=data, out=root / "cache", **options)
    return root


def samples_of(path):
    dataset = Dataset(path, fields=())
    return [
        (
            dataset.ids[n],
            dataset.sources[n],
            dataset.attributes(n)["finish_reason"],
            dataset.conversation_hash(n),
            {name: values.tolist() for name, values in sample.items()},
        )
        for n, sample in enumerate(dataset)
    ]


def test_another_layer_needs_no_second_generation(root, tmp_path):
    out = tmp_path / "other"
    run("capture", "--model", root / "model", "--data", root / "cache", "--layers", 2, "--out", out)
    assert samples_of(out) == samples_of(root / "cache")
    model = load_model(root / "model")
    for sample in Dataset(out):
        states = model(sample["input_ids"][None], output_hidden_states=True).hidden_states
        torch.testing.assert_close(sample["aux_hidden"][:, 0], states[3][0], atol=1e-3, rtol=1e-3)
    whole = files_of(out)
    for name in ("plan.json", "shards/000000.arrow"):
        (out / name).unlink()
    run("repair", out)
    assert files_of(out) == whole


def test_another_tokenizer_and_mask_settings_are_refused(root, tmp_path):
    job = {"data": root / "cache", "out": tmp_path / "out"}
    with pytest.raises(UsageError, match="--last-turn-only has no effect on a cache"):
        speccache.capture(model=root / "model", last_turn_only=True, **job)
    other = shutil.copytree(root / "model", tmp_path / "model")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(PreflightError, match=r"another tokenizer.*the id of 'a'"):
        speccache.capture(model=other, **job)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("pattern", ["caches", "caches/*"])
def test_a_folder_of_caches_is_refused_by_name(root, tmp_path, pattern):
    shutil.copytree(root / "cache", tmp_path / "caches/first")
    with pytest.raises(UsageError, match=r"includes the cache .*first.*a --data of its own"):
        speccache.capture(model=root / "model", data=tmp_path / pattern, out=tmp_path / "out")


def test_evaluate_takes_a_caches_prompts(root):
    words = ("evaluate", "--draft", root / "model", "--model", root / "model", "--limit", 2)
    answers = [
        [a["token_ids"] for a in run_json(*words, "--max-new-tokens", 3, *data)["answers"]]
        for data in (
            ("--data", root / "cache", "--split", "train[1:3]"),
            ("--data", root / "rows.jsonl", "--split", "train[1:3]"),
        )
    ]
    assert answers[0] == answers[1] and len(answers[0]) == 2


def test_jsonl_reads_back_to_the_same_samples(root, tmp_path):
    file = tmp_path / "samples.jsonl"
    report = run_json("convert", root / "cache", file, "--to", "jsonl", "--samples", "1:")
    assert [path.name for path in tmp_path.iterdir()] == [file.name]
    rows = [json.loads(line) for line in file.read_bytes().splitlines()]
    question = conversations(4)[1]["messages"][0]["content"]
    assert rows[0]["segments"][0] == {"label": False, "text": f"<user>{question}<end><assistant>"}
    assert any("input_ids" in row["segments"][-1] for row in rows)
    assert (report["samples"], report["bytes"]) == (4, file.stat().st_size)
    speccache.capture(model=root / "model", data=file, out=tmp_path / "again")
    assert samples_of(tmp_path / "again") == samples_of(root / "cache")[1:]
    assert "exists" in run("convert", root / "cache", file, "--to", "jsonl", code=1).output


def test_topk_is_added_without_the_target(root, tmp_path):
    run("convert", root / "cache", tmp_path / "raw", "--top-k", 5)
    flags = ("--fields", "topk", "--temperature", 0.5, "--topk-rows", "all")
    run("convert", tmp_path / "raw", tmp_path / "policy", *flags)
    model = load_model(root / "model")
    caches = [Dataset(path) for path in (root / "cache", tmp_path / "raw", tmp_path / "policy")]
    for before, raw, policy in zip(*caches, strict=True):
        assert all(same_bits(raw[name], values) for name, values in before.items())
        logits = model(before["input_ids"][None]).logits[0, :, :TOKENIZER_SIZE].detach()
        stored = torch.cat([before["loss_mask"][1:], torch.tensor([False])])
        best = logits.log_softmax(-1).topk(5)
        assert torch.equal(raw["topk_ids"][stored], best.indices[stored])
        assert torch.allclose(raw["topk_logprobs"][stored], best.values[stored], atol=1e-3)
        assert raw["topk_logprobs"][~stored].isneginf().all()
        assert set(policy) == {"input_ids", "loss_mask", "topk_ids", "topk_logprobs"}
        expected = (logits / 0.5).topk(20).values.log_softmax(-1)
        assert torch.allclose(policy["topk_logprobs"], expected, atol=1e-3)
    run("validate", tmp_path / "raw")
    assert (
        "another identity"
        in run("convert", root / "cache", tmp_path / "raw", "--top-k", 6, code=1).output
    )
    assert (
        "from last_hidden"
        in run("convert", tmp_path / "policy", tmp_path / "x", "--top-k", 2, code=1).output
    )


def test_topk_that_may_hold_vocabulary_padding_gives_a_warning(root, tmp_path):
    speccache.convert(root / "cache", tmp_path / "theirs", to="modelopt")
    options = {"model": root / "model", "top_k": 5, "topk_rows": "all"}
    assert not speccache.convert(root / "cache", tmp_path / "ours", **options)["warnings"]
    (warning,) = speccache.convert(tmp_path / "theirs", tmp_path / "out", **options)["warnings"]
    assert f"all {VOCABULARY} rows" in warning
    sample = Dataset(tmp_path / "out")[0]
    best = load_model(root / "model")(sample["input_ids"][None]).logits[0].log_softmax(-1).topk(5)
    assert torch.allclose(sample["topk_logprobs"], best.values, atol=1e-3)


def test_a_repair_of_an_older_capture_adds_no_sources(root, tmp_path, monkeypatch):
    files = [save_rows(tmp_path / f"{n}.jsonl", conversations(2, seed=n)) for n in (1, 2)]
    with monkeypatch.context() as patch:
        patch.setattr("speccache_prompts.source.default_sources", lambda parts: [])
        speccache.capture(model=root / "model", data=files, out=tmp_path / "old")
    whole = files_of(tmp_path / "old")
    for name in ("plan.json", "shards/000000.arrow"):
        (tmp_path / "old" / name).unlink()
    run("repair", tmp_path / "old")
    assert files_of(tmp_path / "old") == whole


def test_benchmark_takes_the_prompts_of_a_cache_at_a_url(root):
    url = "memory://reusing-a-cache/cache"
    speccache.convert(root / "cache", url)
    server = SimpleNamespace(longest=512, model_path=root / "model", model_problem=lambda _: None)
    given = {"data": [url], "model": root / "model", "trust_remote_code": False}
    prompts, _ = _read_prompts(given | {"template_options": []}, [server], speccache.Reporter())
    # In a generated sample, only the last answer is supervised.
    expected = [sample["input_ids"][~sample["loss_mask"]] for sample in Dataset(root / "cache")]
    assert [prompt.input_ids.tolist() for prompt in prompts] == [ids.tolist() for ids in expected]
