"""Each fault that `validate --teacher` must name, planted in a capture of a random model."""

import json
import shutil

import pytest
import torch

import speccache
from speccache.checks.teacher.settings import Teacher
from speccache_forward.runner import Runner
from tests.meaning.helpers import NO_TOPK, causes, rewrite, shift, without
from tests.support import caches
from tests.support.commands import run, run_json
from tests.support.models import ARCHITECTURES, load_model, save_model

STATES = ("aux_hidden", "last_hidden", "last_hidden_prenorm")
PLAIN = NO_TOPK | without("last_hidden_prenorm")


@pytest.fixture
def named(cache, model, tmp_path):
    """Plant a fault, and return what the teacher alone makes of it."""

    def plant(*edit, **changes):
        folder = rewrite(cache, tmp_path / "planted", *edit, **changes)
        return [str(p) for p in speccache.validate(folder, meaning=False, teacher=model).problems]

    return plant


def test_a_sound_cache_passes_with_streamed_layers_too(cache, model):
    report = run_json("validate", cache, "--teacher", model, "--stream-layers", "--device", "cpu")
    assert report["judgements"][-1]["check"] == "teacher"
    assert report["judgements"][-1]["verdict"] == "passed"
    assert report["judgements"][-1]["detail"].startswith("6 samples")


@pytest.mark.parametrize(
    ("called", "expected"),
    [
        ((1, 3, 5), ["slot 2 is layer 4, not 5"]),
        ((2, 4, 5), [f"slot {s} is layer {n}, not {n + 1}" for s, n in enumerate((1, 3, 4))]),
        ((3, 1, 4), ["slot 0 is layer 1, not 3", "slot 1 is layer 3, not 1"]),
        ((-1, 3, 8), ["slot 0 is layer 1, not -1", "slot 2 is layer 4, not 8"]),
    ],
)
def test_a_slot_of_another_layer(named, called, expected):
    assert named(fields={"aux_hidden": {"layers": called}}) == expected


def test_the_last_layer_as_transformers_gives_it(named, model):
    whole = load_model(model)

    @torch.no_grad()
    def each(sample):
        states = whole(sample["input_ids"][None], output_hidden_states=True).hidden_states
        sample["aux_hidden"][:, 2], sample["last_hidden"] = states[8][0], states[7][0]

    assert named(each, fields={"aux_hidden": {"layers": (1, 3, 7)}}) == [
        "slot 2 is the final state after the norm, not layer 7",
        "last_hidden is layer 6, not the final state",
    ]


def test_a_final_state_from_before_the_norm_with_no_head_in_the_cache(named):
    def each(sample):
        sample["last_hidden"] = sample["last_hidden_prenorm"]

    assert named(each, fields=PLAIN, head=None) == ["the final state is from before the norm"]


def test_a_final_state_that_is_normed_twice(named, cache):
    norm = speccache.Dataset(cache).head.normalize
    assert named(lambda sample: sample.update(last_hidden=norm(sample["last_hidden"]))) == [
        "the final state is normed twice"
    ]


def test_a_prenorm_state_from_after_the_norm(named):
    assert named(lambda sample: sample.update(last_hidden_prenorm=sample["last_hidden"])) == [
        "last_hidden_prenorm is from after the norm"
    ]


@pytest.mark.parametrize(
    ("by", "names", "columns"),
    [
        (1, ["aux_hidden"], "aux_hidden.1, aux_hidden.3, aux_hidden.4"),
        (-1, ["last_hidden", "topk_ids", "topk_logprobs"], "last_hidden, top-k"),
    ],
)
def test_shifted_rows(named, by, names, columns):
    assert named(shift(by, *names)) == [
        f"rows are shifted by one in {columns}: row t holds what belongs in row t{by:+d}"
    ]


def cut_to_one_length(samples):
    length = min(len(sample["input_ids"]) for sample in samples)
    for sample in samples:
        sample.update({name: values[:length] for name, values in sample.items()})
        sample["loss_mask"][1:] = True


def test_two_replies_of_equal_length_that_were_swapped(named):
    def swap(samples):
        cut_to_one_length(samples)
        for name in STATES:
            samples[1][name], samples[4][name] = samples[4][name], samples[1][name]

    assert named(whole=swap) == [
        f"shards/000000.arrow: sample {own} ('s{own}'): these states belong to another sample, "
        f"and sample {other} ('s{other}') holds this one's"
        for own, other in ((1, 4), (4, 1))
    ]


def test_states_of_a_sample_whose_own_are_nowhere(named):
    def leak(samples):
        cut_to_one_length(samples)
        samples[5] |= {name: samples[0][name] for name in STATES}

    (cause,) = named(whole=leak)
    assert "sample 5 ('s5'): these states belong to another sample" in cause


def test_a_small_change_that_keeps_every_best_token(named, cache):
    dataset = speccache.Dataset(cache)
    random = torch.Generator().manual_seed(0)

    def nudge(sample):
        state = sample["last_hidden"].float()
        best, moved = dataset.logits(state).argmax(-1), state.clone()
        for _ in range(8):
            tried = state + 0.15 * torch.randn(state.shape, generator=random)
            keeps = dataset.logits(tried.bfloat16().float()).argmax(-1) == best
            moved[keeps] = tried[keeps]
        sample["last_hidden"] = moved

    (cause,) = named(nudge, fields=PLAIN)
    assert cause.startswith("last_hidden is up to 1") and "before a last step" in cause


def test_a_fault_in_a_samples_end_alone(named):
    def each(sample):
        if len(sample["input_ids"]) >= 64:
            sample["aux_hidden"][-24:, 1] *= -1

    found = named(each)
    assert found and all("slot 1 is up to" in cause for cause in found)


def test_a_cached_head_of_another_model(named, cache):
    head = speccache.Dataset(cache).head
    other = speccache.Head(
        head.info, head.embedding, head.weight.flip(0), bias=None, norm_weight=head.norm_weight
    )
    (cause,) = named(head=other)
    assert cause.startswith("the cached head is another model's")


def test_top_k_at_another_temperature(named):
    def each(sample):
        sample["topk_logprobs"] = (sample["topk_logprobs"] / 0.6).log_softmax(-1)

    policy = {"topk_logprobs": {"attributes": {"kind": "policy", "temperature": 1.0}}}
    assert named(each, fields=policy) == ["the top-k rows are at temperature 0.6, not 1.0"]


def tune(model):
    random = torch.Generator().manual_seed(1)
    for weight in model.model.layers.parameters():
        weight += 0.02 * torch.randn(weight.shape, generator=random)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seed": 1}, "last_hidden is up to"),
        ({"edit": tune}, "last_hidden is up to"),
        ({"num_hidden_layers": 6}, "its depth is 8, and the teacher's 6"),
        ({"hidden_size": 16}, "its width is 32, and the teacher's 16"),
    ],
)
def test_another_model(cache, tmp_path, changes, words):
    other = save_model(tmp_path, **{"num_hidden_layers": 8} | changes)
    text = run("validate", cache, "--teacher", other, code=1).stdout
    assert f"the cache is of another model: {words}" in text and "1 problem." in text


def test_the_same_weights_under_another_config(cache, model, tmp_path):
    file = shutil.copytree(model, tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    config["rope_parameters"]["rope_theta"] = 10.0
    file.write_text(json.dumps(config))
    (cause,) = causes(cache, teacher=file.parent)
    assert "the same weights but another config" in cause


def test_the_same_weights_in_other_files_are_the_same_model(cache, tmp_path):
    assert causes(cache, teacher=save_model(tmp_path, num_hidden_layers=8, shard_size="20kB")) == []


def test_routes(rows, tmp_path):
    model, cache = save_model(tmp_path / "model", "qwen3_moe"), tmp_path / "cache"
    speccache.capture(model=model, data=rows, out=cache, fields="routes")
    assert causes(cache, teacher=model) == []
    rewrite(cache, tmp_path / "late", shift(-1, "routed_experts"))
    assert causes(tmp_path / "late", teacher=model) == [
        "rows are shifted by one in routed_experts: row t holds what belongs in row t-1"
    ]


def test_a_float32_cache_is_held_to_its_own_precision(model, rows, tmp_path):
    cache = tmp_path / "cache"
    speccache.capture(model=model, data=rows, out=cache, dtype="float32")
    assert causes(cache, teacher=model) == []
    rewrite(cache, tmp_path / "off", lambda sample: sample["aux_hidden"][:, 0].mul_(1.01))
    assert causes(tmp_path / "off", teacher=model) == [
        "slot 0 is up to 1.0% from the teacher's layer 1, and is no other layer"
    ]
    assert causes(tmp_path / "off", teacher=Teacher(model, tolerance=0.02)) == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "cpu"], "--device has no effect without --teacher"),
        (["--teacher", "./absent"], "--teacher ./absent"),
        (["--teacher", "m", "--teacher-samples", 0], "Give at least 1"),
        (["--teacher", "m", "--tolerance", 5], "such as 0.1 for 10%"),
        (["--teacher", "m", "--device", "tpu"], "give cpu, cuda or cuda:N"),
    ],
)
def test_a_mistake_is_told_before_any_shard_is_read(cache, monkeypatch, flags, words):
    monkeypatch.setattr("speccache.checks.validation.IntegrityCheck", None)
    assert words in run_json("validate", cache, *flags, code=2)["error"]


def test_a_teacher_without_memory_gives_its_own_remedy(cache, model, monkeypatch):
    def fail(*arguments, **keywords):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Runner, "_call", fail)
    error = run_json("validate", cache, "--teacher", model, "--device", "cpu", code=2)["error"]
    assert error == "cpu ran out of memory. Give --stream-layers."


def test_each_slot_names_the_block_that_it_leaves(rows, tmp_path):
    def add_constants(model):
        for number, layer in enumerate(model.model.layers):
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
            layer.mlp.down_proj.bias.fill_(2.0**number)

    model = save_model(tmp_path / "model", dtype=torch.float32, edit=add_constants, mlp_bias=True)
    cache = tmp_path / "cache"
    speccache.capture(model=model, data=rows, out=cache, layers="3,-1,0,2")
    states = speccache.Dataset(cache)[0]["aux_hidden"]
    assert (states - states[:, 1:2]).mean((0, 2)).tolist() == pytest.approx([15, 0, 1, 7])
    assert causes(cache, teacher=model) == []


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_no_family_raises_an_alarm(rows, tmp_path, model_type):
    model, cache = save_model(tmp_path / "model", model_type), tmp_path / "cache"
    routes = ",routes" * (model_type in ("qwen3_moe", "granitemoe", "glm_moe_dsa", "deepseek_v4"))
    speccache.capture(
        model=model, data=rows, out=cache, fields=f"aux,last,topk{routes}", layers="-1,1,3,final"
    )
    found = speccache.validate(cache, teacher=model)
    assert (found.problems, found.warnings, found.judgements[-1].verdict) == ([], [], "passed")


def test_answers_that_the_target_wrote_raise_no_alarm(model, rows, tmp_path):
    speccache.capture(
        model=model, data=rows, out=tmp_path, fields="last,topk", generate=True, max_new_tokens=8
    )
    assert causes(tmp_path, teacher=model) == []


def test_a_merge_of_two_revisions_asks_for_one(tmp_path, monkeypatch):
    class AskedError(Exception):
        pass

    def recipe(runs, **settings):
        raise AskedError(runs._revision)

    for seed, revision in enumerate(("abc", "def")):
        origin = {"model": "org/model", "revision": revision}
        (prompt,) = caches.make_prompts([9], seed=seed)
        made = speccache.Recipe(caches.hidden(), {}, origin=origin, target=caches.TARGET)
        with speccache.Writer(tmp_path / revision, [prompt], made) as writer:
            for (planned,) in writer.batches():
                writer.write(planned, caches.make_values(made.fields, planned))
    speccache.merge([tmp_path / "abc", tmp_path / "def"], tmp_path / "both")
    monkeypatch.setattr("speccache.checks.teacher.runs.TeacherRuns.recipe", recipe)
    with pytest.raises(AskedError, match=r"^abc$"):
        speccache.validate(tmp_path / "both", teacher="org/model")
