import json
import os
import shutil

import pytest
import safetensors.torch
import typer.main

import speccache
from speccache.cli import make_app
from tests.support.caches import files_of
from tests.support.commands import run, run_json
from tests.support.models import TEMPLATE, conversations, save_model, save_rows


@pytest.fixture
def flags(tmp_path, model, data):
    return ["capture", "--model", model, "--data", data, "--out", tmp_path / "cache"]


def unfinish(cache):
    for name in ("manifest.json", "index.arrow", "shards/000001.arrow"):
        (cache / name).unlink()


def test_a_dry_run_foretells_the_capture_and_touches_nothing(
    tmp_path, flags, no_weights, monkeypatch
):
    with monkeypatch.context():
        no_weights()
        foretold, text = run_json(*flags, "--dry-run"), run(*flags, "--dry-run")
    monkeypatch.undo()
    assert not (tmp_path / "cache").exists()
    answer = conversations(12)[0]["messages"][1]["content"]
    assert f"<assistant>⟦{answer}<end>⟧" in text.stdout and "Go:" in text.stdout
    assert "0,1,2,3" in text.stderr

    captured = run_json(*flags)
    counts = ("samples", "tokens", "supervised_tokens", "rejected")
    assert [foretold[name] for name in counts] == [captured[name] for name in counts]
    assert captured["bytes"] == sum(map(len, files_of(tmp_path / "cache").values()))
    assert foretold["bytes"] == pytest.approx(captured["bytes"], rel=0.01)
    assert f"⟦{answer}<end>⟧" in run("inspect", tmp_path / "cache", "--sample", 0).stdout


def test_a_dry_run_that_says_no_exits_1_and_so_does_the_run(tmp_path, flags, no_weights):
    no_weights()
    report = run_json(*flags, "--dry-run", "--max-bytes", "1kB", code=1)
    assert not report["go"] and report["samples"] == 12
    assert report["refusal"] in run(*flags, "--max-bytes", "1kB", code=1).stderr
    assert not (tmp_path / "cache").exists()


def test_bad_rows_are_listed_and_too_many_stop_the_run(tmp_path, model, no_weights):
    rows = conversations(40)
    rows[4] = {"id": "odd", "dialogue": []}
    flags = ["capture", "--model", model, "--data", save_rows(tmp_path / "rows.jsonl", rows)]
    assert "odd (rows.jsonl:5)" in run(*flags, "--out", tmp_path / "a", "--dry-run").stdout
    assert run_json(*flags, "--out", tmp_path / "a")["samples"] == 39
    reject = json.loads((tmp_path / "a/rejects.jsonl").read_text())
    assert (reject["id"], reject["file"], reject["line"]) == ("odd", "rows.jsonl", 5)
    no_weights()
    assert (
        reject["reason"]
        in run(*flags, "--out", tmp_path / "b", "--max-reject-rate", 0.01, code=1).stderr
    )
    assert not (tmp_path / "b").exists()


def test_a_finished_cache_costs_no_forward_and_no_tokenising(
    tmp_path, flags, no_weights, monkeypatch
):
    first = run_json(*flags)
    before = files_of(tmp_path / "cache", runs=True)
    no_weights()
    monkeypatch.setattr("speccache_prompts.source.ConversationSource.read", None)
    assert run_json(*flags) == first | {"time": None}
    assert files_of(tmp_path / "cache", runs=True) == before


def test_moved_data_and_weights_are_the_same_data_and_weights(tmp_path, flags, model, data):
    run(*flags, "--shard-tokens", 200)
    whole = files_of(tmp_path / "cache")
    unfinish(tmp_path / "cache")
    moved = [
        "--model",
        shutil.copytree(model, tmp_path / "m"),
        "--data",
        shutil.copy(data, tmp_path / "d.jsonl"),
    ]
    notes = run("capture", *moved, "--out", tmp_path / "cache").stderr
    assert notes.count("the content is the same") == 2
    assert files_of(tmp_path / "cache") == whole


def one_word_changed(tmp_path):
    path = tmp_path / "rows.jsonl"
    status = path.stat()
    path.write_text(path.read_text().replace("draft", "graft", 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return []


def other_template(tmp_path):
    (tmp_path / "t.jinja").write_text("Be brief." + TEMPLATE)
    return ["--chat-template", tmp_path / "t.jinja"]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (one_word_changed, "data"),
        (other_template, "chat_template"),
        (
            lambda tmp_path: save_model(tmp_path / "model", seed=1) and [],
            "weights.model.safetensors",
        ),
        (lambda tmp_path: save_model(tmp_path / "model", rms_norm_eps=1e-3) and [], "config"),
        (["--split", "train[2:]"], "split"),
        (["--seed", 1], "seed"),
        (["--ignore-columns", "status"], "ignore_columns"),
        (["--mask-reasoning"], "mask_reasoning"),
        (["--template-option", "enable_thinking=False"], "template_options.enable_thinking"),
        (["--max-length", 99], "max_length"),
        (["--layers", "0,1"], "layers"),
        (["--fields", "last"], "fields"),
        (["--dtype", "fp32"], "dtype"),
        (["--engine-option", "attn_implementation=eager"], "engine_options.attn_implementation"),
    ],
)
def test_a_change_is_refused_by_name_before_the_model_loads(
    tmp_path, model, data, no_weights, monkeypatch, change, field
):
    # So that hashes are remembered even for files this fresh.
    monkeypatch.setattr("speccache.fingerprints._SETTLED_NS", 0)
    inputs = [
        "--model",
        shutil.copytree(model, tmp_path / "model"),
        "--data",
        shutil.copy(data, tmp_path / "rows.jsonl"),
    ]
    flags = ["capture", *inputs, "--out", tmp_path / "cache", "--shard-tokens", 200]
    run(*flags)
    unfinish(tmp_path / "cache")
    before = files_of(tmp_path / "cache", runs=True)
    no_weights()
    more = change(tmp_path) if callable(change) else change
    for dry_run in ([], ["--dry-run"]):
        assert f"  {field}: the cache has" in run(*flags, *more, *dry_run, code=1).stderr
    assert files_of(tmp_path / "cache", runs=True) == before


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (["--layers", "4"], "has 4 layers"),
        (["--layers", "-2"], "from 0 to 3"),
        (["--layers", "1,1"], "lists 1 twice"),
        (["--layers", "one"], "is no layer"),
        (["--layers", "final"], "--fields last"),
        (["--layers", "1", "--fields", "last"], "add aux to --fields"),
        (["--fields", "logits"], "Choose among aux, last"),
        (["--dtype", "int4"], "--dtype"),
        (["--codec", "zip"], "--codec"),
        (["--limit", "0"], "--limit"),
        (["--max-length", "513"], "at most 512"),
        (["--max-bytes", "lots"], "like 500GB"),
        (["--model", "./no/such/folder"], "no such folder"),
        (["--data", "./absent.jsonl"], "absent.jsonl"),
        (["--model", "https://huggingface.co/Qwen/Qwen3-4B/tree/main"], "Give Qwen/Qwen3-4B."),
        (["--engine-option", "pak=false"], "pak is unknown"),
        (["--device", "tpu"], "cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "GPU"),
        (["--engine", "abacus"], "Choose among: sglang, transformers, vllm"),
        (["--engine-option", "speed=9"], "This engine takes"),
        (["--template-option", "thinking"], "KEY=VALUE"),
        (["--revision", "main"], "is a folder"),
        (["--out", "nowhere://bucket/cache"], "Protocol not known"),
    ],
)
def test_a_mistake_is_named_with_exit_code_2(tmp_path, flags, no_weights, mistake, words):
    no_weights()
    assert words in run(*flags, *mistake, code=2).stderr
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("dropped", "words", "code"),
    [
        ("lm_head.weight", "lacks its LM head", 1),
        ("model.norm.weight", "no final norm", 1),
        ("model.layers.2.mlp.up_proj.weight", "lacks 1 of the model's weights", 2),
    ],
)
def test_a_missing_weight_is_never_filled_at_random(tmp_path, flags, model, dropped, words, code):
    file = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors[dropped]
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    dry_run = ["--dry-run"] if code == 1 else []
    assert words in run(*flags, "--model", file.parent, *dry_run, code=code).stderr
    assert not list(tmp_path.glob("cache/shards/*"))


def test_a_checkpoint_in_several_files(tmp_path, flags):
    folder = save_model(tmp_path / "model", shard_size="30KB")
    files = sorted(path.name for path in folder.glob("*.safetensors"))
    report = run_json(*flags, "--model", folder, "--out", tmp_path / "split")
    assert list(report["identity"]["weights"]) == files and len(files) > 2
    assert report["digest"] == run_json(*flags)["digest"]
    (folder / files[1]).write_bytes((folder / files[1]).read_bytes()[:-1])
    assert (
        "not a whole safetensors file" in run(*flags, "--model", folder, "--dry-run", code=2).stderr
    )


def test_flags_win_over_the_config_file(tmp_path, model, data):
    config = tmp_path / "run.yaml"
    config.write_text(
        f"model: {model}\ndata: {data}\nout: {tmp_path / 'cache'}\nlayers: [0, 2]\nlimit: 5\n"
        "mask-reasoning: true\ndry_run: true\ntemplate_options: {a: 1, b: 2}\n"
    )
    report = run_json(
        "capture",
        "--config",
        config,
        "--limit",
        3,
        "--no-mask-reasoning",
        "--template-option",
        "b=x",
    )
    assert (report["dry_run"], report["samples"], report["layers"]) == (True, 3, [0, 2])
    assert report["settings"]["mask_reasoning"] is False
    assert report["settings"]["template_options"] == {"a": 1, "b": "x"}
    config.write_text("modle: x\n")
    assert "model" in run("capture", "--config", config, code=2).stderr
    assert "--data is required" in run("capture", "--model", model, code=2).stderr


def test_every_setting_is_a_flag():
    parameters = {
        parameter.name
        for parameter in typer.main.get_command(make_app("capture")).commands["capture"].params
    }
    assert parameters - {"config", "as_json"} == set(speccache.CaptureSettings.model_fields)


def test_a_users_text_stays_text(tmp_path, model):
    rows = conversations(1)
    rows[0]["messages"][1]["content"] = "[bold]naïve[/x] \x1b[2J :smile: ⟧"
    flags = [
        "capture",
        "--model",
        model,
        "--data",
        save_rows(tmp_path / "rows.jsonl", rows),
        "--out",
        tmp_path / "c",
    ]
    shown = "⟦[bold]naïve[/x] \\x1b[2J :smile: \\u27e7<end>⟧"
    assert shown in run(*flags, "--dry-run").stdout
    run(*flags)
    assert shown in run("inspect", tmp_path / "c", "--sample", 0).stdout
