"""Runs the tutorial's own commands, with a tiny random model saved under the hub model's name."""

import contextlib
import json
import shlex
from pathlib import Path

import pytest
import torch

import speccache
from tests.draft.servers import serve_on_cpu
from tests.support.commands import run_json
from tests.support.docs import code_blocks, command_lines
from tests.support.models import TOKENIZER_SIZE, load_model, make_tokenizer, save_model

PAGE = "docs/tutorial.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_, *STEPS, SERVE, BENCHMARK = command_lines(PAGE)  # The first line installs speccache.


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The JSON result of each step before serving. The tests run in the tutorial's folder."""
    with contextlib.chdir(tmp_path_factory.mktemp("tutorial")):
        save_model(MODEL, "qwen3", torch.float32, num_hidden_layers=8, vocab_size=TOKENIZER_SIZE)
        (script,), (config,) = code_blocks(PAGE, "python"), code_blocks(PAGE, "yaml")
        exec(script, {})
        Path("capture.yaml").write_text(config)
        yield [run_json(*words[1:]) for words in STEPS]


def test_the_steps_lead_from_prompts_to_a_draft_that_is_accepted(results):
    preview, _, dry_run, capture, validation, training, evaluation, _ = results
    assert (preview["samples"], dry_run["samples"], capture["samples"]) == (2, 92, 92)
    assert validation["valid"]
    assert [entry["step"] for entry in training["validation"]] == [50, 100, 150]
    assert len(evaluation["answers"]) == 8
    assert evaluation["accept_length"] > 1.05


def test_the_serving_command_is_the_one_that_export_prints(results):
    printed = shlex.split(results[-1]["command"])
    # The tiny model is a folder, which a cache names by its absolute path.
    printed[printed.index("--model-path") + 1] = MODEL
    assert [*printed, "--dtype", "float32"] == SERVE


def test_the_cache_holds_the_response_that_transformers_generates(results):
    row = json.loads(Path("prompts.jsonl").read_text().splitlines()[0])
    prompt = make_tokenizer()(f"<user>{row['prompt']}<end><assistant>", return_tensors="pt")
    expected = load_model(MODEL).generate(prompt.input_ids, max_new_tokens=32, do_sample=False)
    assert speccache.Dataset("cache")[0]["input_ids"].tolist() == expected[0].tolist()


@pytest.mark.sglang
def test_the_served_draft_is_accepted_as_evaluate_says(results):
    with serve_on_cpu(shlex.join(SERVE), Path.cwd() / "server.log") as server:
        words = BENCHMARK[1:]
        words[words.index("--url") + 1] = server.url
        served = run_json(*words)
    assert served["accept_length"] == pytest.approx(results[-2]["accept_length"], abs=0.02)
