"""`export`, short of a server: the folder, the card, the command and the refusals."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import speccache
from speccache_draft.dspark import DSpark
from tests.draft.helpers import MASK, make_workspace
from tests.support.commands import run, run_json
from tests.support.models import TOKENIZER_SIZE, VOCABULARY, load_model, save_model

ENGINES = ["vllm", "sglang"]
INNER = {"layers": "0,1,2", "max_steps": 0}


def export(draft, engine, *flags, out=None, code=0):
    out = out or draft.with_name(engine)
    return run_json("export", draft, out, "--to", engine, *flags, code=code)


def read(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def edit_record(draft, edit):
    record = json.loads((draft / "training.json").read_text())
    edit(record)
    (draft / "training.json").write_text(json.dumps(record))


def as_released(record):
    del record["target"], record["head"], record["settings"]["swap_vocabulary"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["dspark", "dflash", "eagle3"])
def test_the_config_states_the_layers_and_the_card_the_rest(space, tmp_path, name, engine):
    space.train(name, tmp_path / "draft", **INNER)
    report, out = export(tmp_path / "draft", engine), tmp_path / engine
    assert speccache.check_fit(space.cache, out).layers == (0, 1, 2)
    files = sorted(out.iterdir())
    assert [file.name for file in files] == ["README.md", "config.json", "model.safetensors"]
    assert len({file.stat().st_mode for file in files}) == 1
    card = (out / "README.md").read_text()
    for fact in (space.target, speccache.Dataset(space.cache).manifest.digest, report["command"]):
        assert str(fact) in card
    assert "base_model" not in yaml.safe_load(card.split("---")[1])


@pytest.mark.parametrize(("name", "block"), [("dspark", 3), ("dflash", 4)])
def test_sglang_gets_a_block_draft_without_a_head(space, tmp_path, name, block):
    space.train(name, tmp_path / "draft", **INNER | {"max_steps": 2})
    command = export(tmp_path / "draft", "sglang")["command"]
    assert f"--speculative-algorithm {name.upper()} " in command and command.endswith("tokens 4")
    config, weights = read(tmp_path / "sglang")
    assert (config["block_size"], config["mask_token_id"]) == (block, MASK)
    assert not {"lm_head.weight", "d2t", "t2d"} & weights.keys()
    if name == "dspark":
        trained = read(tmp_path / "draft")[1]["markov_out.weight"]
        padded = torch.cat([trained, torch.zeros(VOCABULARY - TOKENIZER_SIZE, 32)])
        assert trained.any() and torch.equal(weights["markov_head.markov_w2.weight"], padded)


def test_layers_are_put_in_ascending_order(space, tmp_path):
    space.train("dspark", tmp_path / "draft", layers="3,-1,1", max_steps=0)
    export(tmp_path / "draft", "vllm")
    config, weights = read(tmp_path / "vllm")
    assert config["target_layer_ids"] == [-1, 1, 3]
    trained, served = (
        speccache.Dataset(space.cache, layers=layers)[0]["aux_hidden"].flatten(1)
        for layers in ([3, -1, 1], [-1, 1, 3])
    )
    expected = DSpark.read(tmp_path / "draft").fc(trained)
    torch.testing.assert_close(served @ weights["fc.weight"].T, expected, atol=1e-4, rtol=1e-4)


def test_d2t_is_left_out_only_if_the_draft_has_every_row_of_the_target(space, tmp_path):
    unpadded = make_workspace(tmp_path, vocab_size=TOKENIZER_SIZE)
    cases = [(unpadded, None, False), (unpadded, 200, True), (space, None, True)]
    for number, (workspace, size, has_map) in enumerate(cases):
        draft = tmp_path / str(number) / "draft"
        workspace.train("eagle3", draft, draft_vocab_size=size, max_steps=0)
        export(draft, "vllm")
        config, weights = read(draft.with_name("vllm"))
        assert ("d2t" in weights) == has_map
        assert config["eagle_aux_hidden_state_layer_ids"] == [1, 2, 3]


@pytest.mark.parametrize("rows", [TOKENIZER_SIZE, 300])
def test_an_external_draft_gets_the_targets_rows_and_drafts_no_padding(space, tmp_path, rows):
    small = save_model(tmp_path / "small", dtype=torch.float32, vocab_size=rows)
    space.train("external", tmp_path / "draft", draft_model=small, max_steps=0)
    export(tmp_path / "draft", "vllm")
    ids = torch.arange(TOKENIZER_SIZE)[None]
    before, after = (load_model(folder)(ids).logits for folder in (small, tmp_path / "vllm"))
    assert after.shape[-1] == VOCABULARY
    torch.testing.assert_close(after[..., :TOKENIZER_SIZE], before[..., :TOKENIZER_SIZE])
    assert after.argmax(-1).max() < TOKENIZER_SIZE


@pytest.mark.parametrize(
    ("name", "more", "engine", "message"),
    [
        ("dspark", {"layers": "1,final"}, "vllm", "after the final norm, and vLLM cannot"),
        ("dflash", {"layers": "1,final"}, "sglang", "after the final norm, and SGLang cannot"),
        ("dspark", {"layers": "-1,1"}, "sglang", "the embedding's output"),
        ("dflash", {"layers": "1,3"}, "sglang", "the target's last layer"),
        ("dspark", {"draft_vocab_size": 200}, "sglang", "smaller vocabulary"),
        ("dflash", {"draft_vocab_size": 200}, "sglang", "smaller vocabulary"),
        ("eagle3", {}, "tgi", "--to: Input should be 'vllm' or 'sglang'"),
    ],
)
def test_a_draft_that_an_engine_cannot_run_is_refused(space, tmp_path, name, more, engine, message):
    space.train(name, tmp_path / "draft", **INNER | more)
    error = export(tmp_path / "draft", engine, code=2)["error"]
    assert message in error and not (tmp_path / engine).exists()
    if "--to vllm" in error:
        export(tmp_path / "draft", "vllm")


def test_sglang_is_refused_a_dspark_draft_of_a_target_that_scales_its_logits(space, tmp_path):
    model = save_model(tmp_path / "cohere", "cohere")
    speccache.capture(model=model, data=space.data, out=tmp_path / "cache", layers="0,1,2", limit=2)
    space.train("dspark", tmp_path / "draft", cache=tmp_path / "cache", **INNER)
    assert "factor of 0.3" in export(tmp_path / "draft", "sglang", code=2)["error"]


@pytest.mark.parametrize(
    ("model_type", "name", "layers", "engine", "code", "message"),
    [
        ("glm_moe_dsa", "eagle3", "0,1,2", "sglang", 2, "unless the first layer is 1"),
        ("glm_moe_dsa", "dspark", "0,1,2", "sglang", 0, "DSPARK"),
        ("deepseek_v4", "dspark", "0,1,2", "sglang", 2, "each layer's input"),
        ("deepseek_v3", "dspark", "-1,1", "vllm", 2, "the embedding's output"),
        ("glm_moe_dsa", "dspark", "1,3", "vllm", 2, "the target's last layer"),
        ("glm_moe_dsa", "dspark", "0,1,2", "vllm", 0, "before their sum over ranks"),
    ],
)
def test_a_family_whose_layers_an_engine_records_otherwise(
    space, tmp_path, model_type, name, layers, engine, code, message
):
    draft = tmp_path / "draft"
    space.train(name, draft, layers=layers, max_steps=0)
    edit_record(draft, lambda record: record["target"].update(model_type=model_type))
    assert message in run("export", draft, tmp_path / "out", "--to", engine, code=code).output


def test_a_record_of_an_earlier_release_is_completed_from_its_cache(space, tmp_path):
    cache = shutil.copytree(space.cache, tmp_path / "cache")
    drafts = {"last": ("dspark", {"layers": "1,3"}), "inner": ("dspark", {"layers": "0,1"})}
    for folder, (name, more) in (drafts | {"external": ("external", {})}).items():
        space.train(name, tmp_path / folder, cache=cache, max_steps=0, **more)
        edit_record(tmp_path / folder, as_released)
    assert "last layer" in export(tmp_path / "last", "sglang", code=2)["error"]
    export(tmp_path / "inner", "sglang", out=tmp_path / "first")
    shutil.rmtree(cache)
    assert f"Put the cache back at {cache}" in export(tmp_path / "last", "sglang", code=2)["error"]
    export(tmp_path / "last", "vllm")
    assert "were not checked" in export(tmp_path / "external", "sglang")["warnings"][0]


def test_names_stay_text_in_the_command_and_the_card(space, tmp_path):
    draft, out = tmp_path / "draft", tmp_path / 'it\'s "café" $HOME'
    name, revision = "org/$(model)\n```\n# heading", "0" * 40
    space.train("eagle3", draft, max_steps=0)
    edit_record(draft, lambda r: r["plans"][0]["origin"].update(model=name, revision=revision))
    words = shlex.split(export(draft, "vllm", out=out)["command"])
    assert words[:6] == ["vllm", "serve", name, "--revision", revision, "--speculative-config"]
    assert json.loads(words[6]) == {
        "method": "eagle3",
        "model": str(out),
        "num_speculative_tokens": 3,
    }
    _, metadata, text = (out / "README.md").read_text().split("---\n")
    assert yaml.safe_load(metadata)["base_model"] == name
    assert [line for line in text.splitlines() if line.startswith(("#", "`"))] == [
        "# EAGLE-3 draft for vLLM"
    ]
    # The revision belongs to the cache's name for the target.
    assert "--revision" not in export(draft, "vllm", "--model", "/models/copy")["command"]
    card = (tmp_path / "vllm" / "README.md").read_text()
    assert "Target: org/" in card and f"Revision: {revision}" in card
    assert "vllm serve /models/copy" in card
    edit_record(draft, lambda record: record["plans"][0]["origin"].clear())
    assert "Name it with --model" in export(draft, "sglang", code=2)["error"]


def test_only_a_new_folder_or_an_unfinished_export_is_written(space, tmp_path, monkeypatch):
    draft, out = tmp_path / "draft", tmp_path / "vllm"
    space.train("eagle3", draft, max_steps=0)
    for taken in (draft, space.data):
        assert "Give a new OUT" in export(draft, "vllm", out=taken, code=2)["error"]
    assert "has no training.json" in export(space.small, "vllm", out=out, code=2)["error"]

    def fail_at_config(path, final, replace=Path.replace):
        if final.name == "config.json":
            raise KeyboardInterrupt
        replace(path, final)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_at_config)
        export(draft, "vllm", code=130)
    assert (out / "model.safetensors").exists() and not (out / "config.json").exists()
    assert "vllm serve" in run("export", draft, out, "--to", "vllm").stdout
    assert "Give a new OUT" in export(draft, "vllm", code=2)["error"]

    weights = draft / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    assert "does not hold a whole draft" in export(draft, "sglang", code=2)["error"]
