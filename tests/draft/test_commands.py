"""`train` and `evaluate`, from the command line."""

import json
import shutil

import pytest
import torch

import speccache
from speccache.plugin import load_config
from speccache_draft.config import derive_sizes
from speccache_draft.dspark import DSpark, DSparkConfig
from speccache_draft.external import External
from speccache_draft.optimizer import learning_rate
from speccache_draft.settings import TrainSettings
from tests.draft.helpers import TRAINED_ROWS, assert_same_weights, flags, weights
from tests.support.caches import REPOSITORY, flip_bit
from tests.support.commands import run, run_json, torchrun
from tests.support.models import load_model, make_tokenizer, save_model


def test_acceptance_rises_and_the_output_is_the_targets(space, algorithm, trained, tmp_path):
    space.train(algorithm, tmp_path, max_steps=0)
    before = space.evaluate(tmp_path, limit=2)
    _, after = trained(algorithm)
    assert before["accept_length"] < 1.15 and after["accept_length"] > 1.3
    assert after["accept_length"] == pytest.approx(1 + sum(after["acceptance_by_position"]))
    assert after["mismatches"] == 0

    unseen = list(map(json.loads, space.data.read_text().splitlines()))[TRAINED_ROWS:]
    assert [answer["id"] for answer in after["answers"]] == [row["id"] for row in unseen]
    prompt = make_tokenizer().apply_chat_template(
        unseen[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    own = load_model(space.target).generate(**prompt, do_sample=False, max_new_tokens=20)
    assert after["answers"][0]["token_ids"] == own[0, prompt["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("more", [{}, {"dtype": "bf16", "offload": True}], ids=["fp32", "bf16"])
def test_a_resumed_run_equals_an_unbroken_one(space, algorithm, more, tmp_path):
    # An epoch is three batches, so the stops fall within one and at its end.
    more = more | {"batch_size": 16, "max_length": 32}
    space.train(algorithm, tmp_path / "whole", max_steps=5, **more)
    runs = [space.train(algorithm, tmp_path / "parts", max_steps=n, **more) for n in (2, 3, 5, 5)]
    assert [run["steps_run"] for run in runs] == [2, 1, 2, 0]
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")
    masters = torch.load(tmp_path / "whole" / "checkpoint.pt")["optimizer"]["masters"]
    assert {master.dtype for master in masters} == {torch.float32}


@pytest.mark.slow
def test_two_ranks_equal_one_that_accumulates(space, tmp_path):
    settings = space.settings("dspark", out=tmp_path / "two", max_minutes=60, num_anchors=4)
    for steps in (2, 4):
        stdout, _ = torchrun(
            2, "-m", "speccache", "train", *flags(settings | {"max_steps": steps}), "--json"
        )
        assert json.loads(stdout)["steps_run"] == 2
    space.train("dspark", tmp_path / "one", max_steps=4, accumulate=2, num_anchors=4)
    torch.testing.assert_close(
        weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-4, rtol=0
    )


def test_ranks_that_resume_from_different_steps_are_refused(space, tmp_path, monkeypatch):
    # As if another rank had found a checkpoint where this one finds none.
    monkeypatch.setattr("speccache_draft.training.sum_over_ranks", lambda step: step + 500)
    assert "different checkpoints" in space.train("eagle3", tmp_path, code=2)["error"]


@pytest.mark.cuda
def test_offloading_changes_only_where_the_optimizer_lives(space, tmp_path):
    common = {"device": "cuda", "dtype": "fp32", "max_steps": 3, "learning_rate": 1e-4}
    space.train("dspark", tmp_path / "on", **common)
    space.train("dspark", tmp_path / "off", offload=True, **common)
    for name, device in [("on", "cuda"), ("off", "cpu")]:
        state = torch.load(tmp_path / name / "checkpoint.pt")["optimizer"]
        assert (
            state["masters"][0].device.type
            == state["adamw"]["state"][0]["exp_avg"].device.type
            == device
        )
    torch.testing.assert_close(
        weights(tmp_path / "on"), weights(tmp_path / "off"), atol=1e-4, rtol=0
    )


def test_a_run_stops_by_time_or_else_after_an_epoch(space, tmp_path):
    assert space.train("eagle3", tmp_path / "timed", max_minutes=1e-9)["step"] == 1
    assert space.train("eagle3", tmp_path / "epoch", accumulate=3)["step"] == TRAINED_ROWS // 12


def test_the_learning_rate_rises_and_falls_to_a_tenth():
    settings = TrainSettings(cache="-", out="-", learning_rate=2, warmup_steps=10, decay_steps=100)
    rates = [learning_rate(settings, step) for step in (5, 50, 100, 200)]
    assert rates == pytest.approx([0.955, 1.1, 0.2, 0.2])


def test_an_eagle3_checkpoint_has_the_engines_names(space, tmp_path):
    space.train("eagle3", tmp_path, max_steps=0, layers="2,0,1")
    config, saved = json.loads((tmp_path / "config.json").read_text()), weights(tmp_path)
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [0, 1, 2]
    assert saved["midlayer.self_attn.q_proj.weight"].shape == (32, 64)
    head = load_model(space.target).lm_head.weight
    assert torch.equal(saved["lm_head.weight"], head[saved["d2t"] + torch.arange(250)])


def test_sampling_is_seeded_and_confidence_cuts_the_block(space, tmp_path):
    space.train("dspark", tmp_path, max_steps=20)
    sampling = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "limit": 1}
    first, again, other = (space.evaluate(tmp_path, sampling_seed=n, **sampling) for n in (1, 1, 2))
    assert first == again and first["answers"] != other["answers"] and first["mismatches"] is None
    assert space.evaluate(tmp_path, confidence=1, limit=1)["accept_length"] == 1


def test_any_language_model_can_be_evaluated_as_a_draft(space):
    report = space.evaluate(space.target, model=space.target, limit=1, max_new_tokens=6)
    assert report["acceptance_by_position"] == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("name", "more", "code", "message"),
    [
        ("dspark", {"mask_token": None}, 2, "needs --mask-token"),
        ("dspark", {"mask_token": "<mask>"}, 2, "has no token '<mask>'"),
        ("dspark", {"mask_token": "<pad>"}, 1, "is the pad token"),
        ("dspark", {"mask_token": "<user>"}, 1, "occurs in the data"),
        ("dspark", {"layers": "1,9"}, 1, "the target has no layer 9"),
        ("dspark", {"num_heads": 3}, 2, "must divide the width"),
        ("dspark", {"unroll": 2}, 2, "--unroll has no effect"),
        ("dspark", {"max_steps": "many"}, 2, "--max-steps"),
        ("dspark", {"learning_rate": 1e30}, 2, "NaN or Inf"),
        ("dspark", {"validate_every": 5}, 2, "no effect without --validation-share"),
        ("dspark", {"validation_share": 2}, 2, "--validation-share: Input should be less than 1"),
        ("dspark", {"validation_share": 1e-9}, 2, "holds out none or all of the 48 samples"),
        ("dspark", {"cache_weights": "1,2"}, 2, "one weight for each cache"),
        ("dspark", {"cache_weights": "0"}, 2, "--cache-weights: Input should be greater than 0"),
        ("dflash", {"mask_token": None}, 2, "dflash needs --mask-token"),
        ("dflash", {"block_size": 1}, 2, "includes its anchor"),
        ("dflash", {"markov_rank": 8}, 2, "--markov-rank has no effect"),
        ("eagle3", {"swap_vocabulary": True}, 2, "--swap-vocabulary has no effect"),
        ("eagle3", {"layers": "0,1,3"}, 2, "three decoder layers"),
        ("eagle3", {"draft_vocab_size": 261}, 2, "past the target's 260"),
        ("external", {"draft_model": None}, 2, "needs --draft-model"),
    ],
)
def test_train_refuses(space, tmp_path, name, more, code, message):
    assert message in space.train(name, tmp_path, code=code, **more)["error"]
    assert not (tmp_path / "model.safetensors").exists()


def test_what_a_cache_lacks_is_named_with_a_remedy_that_works(space, tmp_path):
    def error(cache):
        return space.train("eagle3", tmp_path / "draft", cache=tmp_path / cache, code=2)["error"]

    speccache.convert(space.cache, tmp_path / "aux", fields="aux")
    assert "lacks last_hidden" in error("aux")
    refusal = space.train("external", tmp_path / "draft", cache=tmp_path / "aux", code=2)
    assert "needs a top-k policy" in refusal["error"]
    speccache.convert(space.cache, tmp_path / "theirs", to="specforge", layers="0,1,2")
    assert "convert --model" in error("theirs")
    speccache.convert(tmp_path / "theirs", tmp_path / "headless")
    assert "convert --model" in error("headless")
    assert not (tmp_path / "draft").exists()
    speccache.convert(tmp_path / "headless", tmp_path / "whole", model=space.target)
    space.train("eagle3", tmp_path / "draft", cache=tmp_path / "whole", max_steps=1)
    report = space.evaluate(tmp_path / "draft", limit=1, max_new_tokens=2)
    assert report["mismatches"] == 0 and "may not be left out" in report["warnings"][-1]


def test_a_tokenizer_with_several_templates_is_saved_whole(space, tmp_path):
    small, tokenizer = shutil.copytree(space.small, tmp_path / "small"), make_tokenizer()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "tools"}
    tokenizer.save_pretrained(small)
    for steps in (0, 1):
        space.train("external", tmp_path / "draft", draft_model=small, max_steps=steps)
    assert External(str(tmp_path / "draft")).tokenizer.chat_template == tokenizer.chat_template


def test_a_folder_of_anything_else_is_left_alone(space, tmp_path):
    assert "local folder" in space.train("eagle3", "memory://draft", code=2)["error"]
    assert "is a file" in space.train("eagle3", space.data, code=2)["error"]
    assert "is not empty" in space.train("eagle3", space.small, code=2)["error"]
    space.train("eagle3", tmp_path, max_steps=1)
    assert "--seed was 0 and is 1" in space.train("eagle3", tmp_path, seed=1, code=2)["error"]
    assert "was eagle3 and is dspark. Give" in space.train("dspark", tmp_path, code=2)["error"]
    checkpoint = tmp_path / "checkpoint.pt"
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    assert "cannot be read" in space.train("eagle3", tmp_path, code=2)["error"]


def test_evaluate_refuses_or_warns(space, tmp_path):
    draft, cache = tmp_path / "draft", shutil.copytree(space.cache, tmp_path / "cache")
    space.train("dspark", draft, max_steps=0, cache=cache)
    for more, message in [
        ({"split": "train[:5]"}, "no prompt that is not in the draft's cache"),
        ({"draft_tokens": 4}, "block gives 3"),
        ({"top_p": 0.9}, "Give a --temperature"),
        ({"data": None}, "Give either --data"),
        ({"cache": cache}, "Give either --data"),
        ({"model": space.small}, "the target has 1"),
        ({"model": save_model(tmp_path / "wide", hidden_size=64)}, "embedding is (272, 32)"),
    ]:
        assert message in space.evaluate(draft, code=2, **more)["error"]
    assert "is no folder" in space.evaluate(tmp_path / "nope", code=2)["error"]
    assert "name the target with --model" in space.evaluate(space.small, code=2)["error"]
    shutil.rmtree(cache)
    other = {"model": save_model(tmp_path / "other", seed=5), "limit": 1, "max_new_tokens": 2}
    result = run("evaluate", *flags({"draft": draft, "data": space.data} | other))
    assert "other weights" in result.stderr and "cannot be left out" in result.stderr


def test_every_plan_of_a_merged_cache_counts(space, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("!" + make_tokenizer().chat_template)
    parts = {"train[:2]": {}, "train[2:4]": {"chat_template": template}}
    for number, (split, more) in enumerate(parts.items()):
        common = {"model": space.target, "data": space.data, "layers": "0,1,2", "device": "cpu"}
        speccache.capture(out=tmp_path / str(number), split=split, **common, **more)
    speccache.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "both", allow="chat_template")
    space.train("eagle3", tmp_path / "draft", cache=tmp_path / "both", max_steps=0)
    given = {"draft": tmp_path / "draft", "data": space.data, "limit": 1, "max_new_tokens": 2}
    stderr = run("evaluate", *flags(given)).stderr
    assert "in part with another chat template" in stderr
    # Two of them have other tokens in the cache.
    assert "Left out 4 prompts" in stderr


def test_flags_win_over_a_config_file(space, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(f"cache: {space.cache}\nalgorithm: eagle3\nlayers: [0, 1, 2]\nmax-steps: 9\n")
    report = run_json("train", "--config", config, "--out", tmp_path / "draft", "--max-steps", 1)
    assert (report["algorithm"], report["step"]) == ("eagle3", 1)


def test_the_glm_config_fits_the_schema_and_its_comment(space):
    examples = REPOSITORY / "examples"
    values = load_config(examples / "drafts" / "glm-5.2-dspark.yaml", TrainSettings)
    settings = TrainSettings.parse(values).with_defaults()
    capture = load_config(examples / "configs" / "glm-5.2.yaml")
    assert (settings.cache, settings.max_length) == ((capture["out"],), capture["max_length"])
    dataset = speccache.Dataset(space.cache)
    with torch.device("meta"):
        vars(dataset)["head"] = speccache.Head(None, *[torch.empty(154_880, 6144)] * 2)
        config = DSparkConfig(
            **derive_sizes(settings, dataset) | {"draft_vocab_size": 154_880},
            **settings.model_dump(include={"block_size", "num_anchors", "markov_rank"}),
            num_hidden_layers=settings.num_layers,
            target_layer_ids=capture["layers"],
            mask_token_id=0,
        )
        draft = DSpark(config, dataset.head.embedding)
    assert round(sum(w.numel() for w in draft.parameters() if w.requires_grad), -8) == 1.7e9


def test_a_corrupt_checkpoint_is_named(space, tmp_path):
    space.train("eagle3", tmp_path, max_steps=0)
    checkpoint = tmp_path / "checkpoint.pt"
    whole, state = checkpoint.read_bytes(), torch.load(checkpoint)

    def refusal():
        return space.train("eagle3", tmp_path, code=2, max_steps=1)["error"]

    weight = whole.index(state["optimizer"]["masters"][0].numpy().tobytes())
    for place in (weight, 100):
        checkpoint.write_bytes(whole)
        flip_bit(checkpoint, place)
        assert "fails its checksum" in refusal()
    for other in ([1], {"record": state["record"]}, state | {"optimizer": {}}, {"a": tmp_path}):
        torch.save(other, checkpoint)
        assert "checkpoint.pt cannot be read" in refusal()


@pytest.mark.parametrize("name", ["num_layers", "block_size"])
def test_a_draft_that_no_machine_holds_is_refused(space, tmp_path, name):
    error = space.train("dspark", tmp_path, code=2, **{name: 2**31 - 1})["error"]
    assert "--" + name.replace("_", "-") in error
