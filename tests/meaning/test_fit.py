"""A draft against a cache of 8 layers that holds 1, 3 and 4."""

import json
import re

import pytest

import speccache
from speccache import Draft
from tests.support.caches import REPOSITORY
from tests.support.commands import run, run_json
from tests.support.models import TOKENIZER_SIZE, VOCABULARY, WIDTH, make_tokenizer, save_model

UNUSED = TOKENIZER_SIZE + 1
SIZES = {"hidden_size": WIDTH, "vocab_size": VOCABULARY}
EAGLE3 = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 100, **SIZES}
ORIGINAL = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, **SIZES}
TORCHSPEC = {"architectures": ["DFlashDraftModel"], "model_type": "dflash", **SIZES}
INPUTS = REPOSITORY.parent / "shared" / "inputs"


def speculators(kind, **members):
    return {"speculators_model_type": kind, "transformer_layer_config": SIZES, **members}


def dspark(layers=(1, 3, 4), mask=UNUSED, **more):
    return (
        {"target_layer_ids": layers, "mask_token_id": mask, "num_target_layers": 8} | SIZES | more
    )


def refusal(cache, draft):
    with pytest.raises(speccache.PreflightError) as caught:
        speccache.check_fit(cache, draft)
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (dspark(), (1, 3, 4)),
        (dspark([4, 1]), (4, 1)),
        (SIZES | {"dflash_config": {"target_layer_ids": [1, 4], "mask_token_id": UNUSED}}, (1, 4)),
        ({"text_config": SIZES | {"dspark_target_layer_ids": [3, 4]}}, (3, 4)),
        (SIZES | {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 1}, (4,)),
        (EAGLE3, (1, 3, 4)),
        (EAGLE3 | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 4, 3]}}, (1, 4, 3)),
        (EAGLE3 | {"eagle_config": {"use_aux_hidden_state": False}}, ("final",)),
        (speculators("eagle3"), (1, 3, 4)),
        (speculators("eagle3", eagle_aux_hidden_state_layer_ids=[2, 4, 5]), (1, 3, 4)),
        (speculators("dspark", aux_hidden_state_layer_ids=[2, 5], mask_token_id=UNUSED), (1, 4)),
        (speculators("mtp"), ("final",)),
        (speculators("xpress"), (1, 3, 4)),
        (ORIGINAL | {"draft_vocab_size": 100}, (1, 3, 4)),
        (ORIGINAL | {"use_aux_hidden_state": False}, ("final",)),
        (ORIGINAL | {"architectures": ["LlamaEagleDraftModel"]}, ("final",)),
        (EAGLE3 | {"aux_hidden_states_layer_ids": [3, 1, 4]}, (3, 1, 4)),
        (EAGLE3 | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": []}}, (1, 3, 4)),
        (EAGLE3 | {"use_aux_hidden_state": False, "aux_layer_ids": [1, 3, 4]}, ("final",)),
        (TORCHSPEC | {"num_target_layers": 2, "target_layer_ids": [1, 4]}, (1, 4)),
        (TORCHSPEC | {"num_target_layers": 8, "target_layer_ids": [1, 4]}, (1, 4)),
        (TORCHSPEC | {"num_target_layers": 1, "target_num_hidden_layers": 8}, (4,)),
        (dspark([1, 4], num_target_layers=2, target_num_hidden_layers=8), (1, 4)),
        (dspark([1, 7]), (1, "final")),
    ],
)
def test_each_trainers_numbering_becomes_ours(cache, config, layers):
    assert speccache.check_fit(cache, config).layers == layers
    assert speccache.Dataset(cache, layers=layers).layers == layers


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (dspark([1, 3, 6]), "the cache lacks 6: it has 1,3,4,final. Capture with --layers 1,3,6"),
        (speculators("dflash", aux_hidden_state_layer_ids=[1, 3, 4]), "takes layers 0,2,3 (from"),
        (dspark([2, 4, 5]), "They are off by one"),
        (SIZES | {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 3}, "layers 1,3,5"),
        (EAGLE3 | {"num_aux_hidden_states": 4}, "takes 4 layers, and the cache has 3 (1,3,4)"),
        (EAGLE3 | {"num_aux_hidden_states": 2}, "takes 2 layers, and the cache has 3 (1,3,4)"),
        (EAGLE3 | {"aux_hidden_states_layer_ids": [2, 4, 6]}, "Capture with --layers 2,4,6"),
        (EAGLE3 | {"target_layer_ids": [1, 3, 7]}, "the cache lacks 7"),
        (speculators("dflash", aux_hidden_state_layer_ids=[2, 8]), "the cache lacks 7"),
        (TORCHSPEC | {"num_target_layers": 2, "num_hidden_layers": 1}, "takes layers 1,5 ("),
        (dspark(num_target_layers=3, target_num_hidden_layers=9), "9 layers deep"),
        (dspark(hidden_size=64), "that is 64 wide, and the cache's is 32"),
        (dspark(target_hidden_size=64), "that is 64 wide"),
        (dspark(num_target_layers=36), "36 layers deep, and the cache's is 8"),
        (
            dspark(vocab_size=TOKENIZER_SIZE),
            "272 (both hold all its tokens). Set vocab_size to 272",
        ),
        (EAGLE3 | {"draft_vocab_size": 32000}, "predicts 32,000 tokens"),
        (dspark(mask=0), "The mask token 0 is the pad token"),
        (SIZES | {"dflash_config": {"target_layer_ids": [1], "mask_token_id": 3}}, "the EOS token"),
        (speculators("peagle", mask_token_id=3), "the EOS token"),
        (dspark(mask=VOCABULARY), "outside the vocabulary"),
        (dspark(mask=-1), "outside the vocabulary"),
    ],
)
def test_each_misfit_is_named(cache, config, words):
    assert words in refusal(cache, config)


def test_a_mask_token_is_found_in_the_last_sample_of_any_selection(model, tmp_path):
    rows = [{"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}] * 50
    rows.append({"id": "late", "input_ids": [5, UNUSED, 7], "loss_mask": [0, 0, 1]})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    speccache.capture(model=model, data=tmp_path / "rows.jsonl", out=tmp_path / "cache")
    for cache in (tmp_path / "cache", speccache.Dataset(tmp_path / "cache", fields="last")):
        words = "occurs in the data, first in sample 50 ('late') at token 1"
        assert words in refusal(cache, Draft(mask_token_id=UNUSED))
        speccache.check_fit(cache, Draft(mask_token_id=UNUSED + 1))


def test_a_tokenizer_may_have_gained_the_mask_token_and_no_other(cache):
    tokens = make_tokenizer().get_vocab() | {"<mask>": UNUSED}
    speccache.check_fit(cache, Draft(tokens=tokens, mask_token_id=UNUSED))
    assert "'<mask>' is missing in the cache" in refusal(cache, Draft(tokens=tokens))


def test_the_flag_reads_a_folder_with_its_tokenizer(cache, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(dspark()), encoding="utf-16")
    text = run("validate", cache, "--draft", tmp_path).stdout
    assert "The draft fits." in text and "tokenizer: the draft comes with none" in text
    make_tokenizer().save_pretrained(tmp_path)
    assert run_json("validate", cache, "--draft", tmp_path)["fit"]["unchecked"] == []

    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    report = run_json("validate", cache, "--draft", tmp_path / "config.json", code=1)
    assert report["valid"] and "in 2 of 260 tokens: 'a' is" in report["fit"]["misfits"][0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model = dict(block_size=7)", "is not JSON"),
        ("[1]", "no JSON object"),
        (json.dumps(SIZES | {"architectures": ["LlamaForCausalLM"]}), "not the target's"),
        (json.dumps(dspark("1,3")), "target_layer_ids is '1,3'. Make it a list"),
        (json.dumps(dspark(mask="5")), "mask_token_id is '5'. Make it a whole number"),
        (json.dumps(dspark(dflash_config=[])), "Make it an object"),
        (json.dumps(dspark(aux_hidden_state_layer_ids=[1, 3, 4])), "lists different layers"),
        (json.dumps(dspark(num_aux_hidden_states=4)), "says that it takes 4"),
        (json.dumps(dspark(num_target_layers=10**400)), "a number from 1 to 10,000"),
        (json.dumps(EAGLE3 | {"layers_to_capture": [2, 5]}), "has layers_to_capture [2, 5]"),
        (json.dumps(EAGLE3 | {"new_config": {"target_layer_ids": [2]}}), "new_config.target_l"),
        (json.dumps(EAGLE3 | {"use_aux_hidden_state": "no"}), "Make it true or false"),
    ],
)
def test_a_config_that_cannot_be_read_is_a_usage_error(cache, tmp_path, text, words):
    (tmp_path / "draft.json").write_text(text)
    error = run_json("validate", cache, "--draft", tmp_path / "draft.json", code=2)["error"]
    assert words in error and "draft.json" in error


def test_the_order_of_the_slots_is_not_passed_over(cache, tmp_path):
    draft, dataset = dspark([4, 3, 1]), speccache.Dataset(cache)
    assert "gives 1,3,4. Open it with layers=[4, 3, 1]" in refusal(dataset, draft)
    speccache.check_fit(dataset.select(layers=[4, 3, 1]), draft)
    (tmp_path / "config.json").write_text(json.dumps(draft))
    text = run("validate", cache, "--draft", tmp_path).stdout
    assert "with layers=[4, 3, 1]: as stored, its slots are [1, 3, 4]" in text


def test_a_drafts_own_special_tokens_are_no_mask_and_a_missing_mask_is_told(cache):
    assert "is the pad token" in refusal(cache, dspark(pad_token_id=UNUSED))
    assert "is the EOS token" in refusal(cache, dspark(eos_token_id=[3, UNUSED]))
    unchecked = speccache.check_fit(cache, dspark(mask=None)).unchecked
    assert "mask token: the draft names none" in unchecked


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (EAGLE3, "lists no layers, so the default for a target of 8 layers was assumed: 1,3,4"),
        (ORIGINAL | {"draft_vocab_size": 100}, "default for a target of 8 layers was assumed"),
        (TORCHSPEC | {"num_target_layers": 1}, "default for a target of 8 layers was assumed: 4"),
        (dspark([1, 7]), "assumed to be the state after the final norm (final). Automodel"),
        (SIZES | {"dflash_config": {"target_layer_ids": [7, 1]}}, "layer 7 is the target's last"),
        (EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [2, 4, 5]}, "count a layer's input"),
        (
            EAGLE3
            | {"model_type": "kimi_k2", "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1]}},
            "TorchSpec adds 1",
        ),
        (dspark(capture_layers=[2]), "capture_layers [2] is an unknown key"),
        ({"target_layer_ids": [1]}, "width: the draft does not state it"),
    ],
)
def test_every_assumption_is_in_the_text_and_the_json(cache, tmp_path, config, words):
    (tmp_path / "draft.json").write_text(json.dumps(config))
    command = ("validate", cache, "--draft", tmp_path / "draft.json")
    assert words in " ".join(run(*command).stdout.split())
    assert any(words in entry for entry in run_json(*command)["fit"]["unchecked"])


def test_a_listed_layer_is_no_assumption_whatever_lists_the_target_has(cache):
    config = dspark(mlp_only_layers=[0], vision_feature_layer=[1], full_attention_layer_ids=[2])
    assert not [e for e in speccache.check_fit(cache, config).unchecked if e.startswith("layers")]


def capture(model, rows, folder, **flags):
    speccache.capture(model=model, data=rows, out=folder, **flags)
    return folder


def test_the_last_layer_and_unlisted_layers_follow_the_cache(model, rows, tmp_path):
    cache = capture(model, rows, tmp_path, layers="1,3,4,7")
    fit = speccache.check_fit(cache, dspark([1, 7]))
    assert fit.layers == (1, 7)
    assert "before the final norm" in fit.unchecked[0] and "refuses to evaluate" in fit.unchecked[0]
    after = speccache.Dataset(cache, layers=[1, "final"])
    assert speccache.check_fit(after, dspark([1, 7])).layers == (1, "final")
    fit = speccache.check_fit(cache, EAGLE3 | {"num_aux_hidden_states": 4})
    assert fit.layers == (1, 3, 4, 7) and "the cache's were assumed" in fit.unchecked[0]


@pytest.mark.parametrize(
    "config", [dspark([6, -1, 2]), dspark([2, 7]), speculators("mtp"), speculators("dflash")]
)
def test_the_advised_capture_makes_a_cache_that_fits(model, rows, tmp_path, config):
    first = capture(model, rows, tmp_path / "first", fields="aux", layers="0")
    advice = re.search(r"Capture with (.*), or change", refusal(first, config))[1].split()
    run("capture", "--model", model, "--data", rows, "--out", tmp_path / "second", *advice)
    assert speccache.check_fit(tmp_path / "second", config).misfits == []


@pytest.mark.parametrize(
    ("layers", "words"),
    [([1, 8], "has no layer 8"), ([1, -3], "has no layer -3"), ([2, 2], "each layer once")],
)
def test_layers_that_no_capture_gives_get_no_advice_to_capture(cache, layers, words):
    message = refusal(cache, dspark(layers))
    assert words in message and "--layers" not in message


@pytest.mark.parametrize("depth", [1, 3, 4, 6])
def test_a_shallow_target_has_no_default_to_advise(rows, tmp_path, depth):
    model = save_model(tmp_path / "model", num_hidden_layers=depth)
    message = refusal(capture(model, rows, tmp_path / "cache", layers="0"), EAGLE3)
    assert "no default gives 3 layers" in message and "--layers" not in message


@pytest.fixture(scope="module")
def deep_caches(rows, tmp_path_factory):
    if not INPUTS.is_dir():
        pytest.skip(f"{INPUTS} is absent")
    folder = tmp_path_factory.mktemp("deep")
    model = save_model(folder / "model", num_hidden_layers=12, hidden_size=64, vocab_size=384)
    layers = ("1,5,6,8,9", "1,5,final", "1,5,11", "2,6,10")
    return {chosen: capture(model, rows, folder / chosen, layers=chosen) for chosen in layers}


@pytest.mark.parametrize(
    ("name", "held", "layers", "code", "is_assumed"),
    [
        ("12-torchspec-dspark", "1,5,6,8,9", [1, 5, 9], 0, False),
        ("13-eagle3-original", "1,5,6,8,9", [1, 5, 8], 0, True),
        ("14-angelslim-layers", "1,5,6,8,9", [2, 6, 10], 1, False),
        ("14-angelslim-layers", "2,6,10", [2, 6, 10], 0, False),
        ("17-automodel-last-layer", "1,5,final", [1, 5, "final"], 0, True),
        ("17-automodel-last-layer", "1,5,11", [1, 5, 11], 0, True),
        ("21-eagle3-no-layers", "1,5,6,8,9", [1, 5, 8], 0, True),
    ],
)
def test_the_shared_configs(deep_caches, name, held, layers, code, is_assumed):
    draft = INPUTS / f"{name}.json"
    fit = run_json("validate", deep_caches[held], "--draft", draft, code=code)["fit"]
    assert fit["layers"] == layers
    assert any("assumed" in entry for entry in fit["unchecked"]) == is_assumed
