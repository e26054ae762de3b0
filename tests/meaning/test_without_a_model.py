"""What `validate` tells from the cache alone."""

import json

import pytest
import torch

import speccache
from speccache.checks.samples import open_samples
from speccache.errors import DamagedFileError
from speccache.reading.cache import Cache
from speccache.reading.head_arrays import HeadArrays
from tests.meaning.helpers import (
    ALL_FIELDS,
    NO_TOPK,
    causes,
    rewrite,
    shift,
    without,
    write_oracle,
)
from tests.support.caches import flip_bit
from tests.support.commands import run, run_json, run_python
from tests.support.models import save_model

STATES = ("last_hidden", "last_hidden_prenorm")
TOPK = ("topk_ids", "topk_logprobs")


def test_a_sound_cache_passes_every_check_without_torch(oracle):
    script = f"""
import json, sys, speccache
found = speccache.validate({str(oracle)!r})
print(json.dumps([found.warnings, [j.verdict for j in found.judgements], "torch" in sys.modules]))
"""
    assert json.loads(run_python("-c", script)[0]) == [[], ["passed"] * 6, False]


@pytest.mark.parametrize("by", [-2, -1, 1, 2])
def test_rows_that_predict_a_neighbour_are_named(oracle, tmp_path, by):
    rewrite(oracle, tmp_path, shift(by, *STATES, *TOPK))
    found = speccache.validate(tmp_path)
    words = f"rows are shifted by {['one', 'two'][abs(by) - 1]} in the final state"
    assert words in found.problems[0].cause and f"row t{by:+d}" in found.problems[0].cause
    assert "capture again" in found.remedy


@pytest.mark.parametrize("by", [-1, 1])
def test_a_shifted_dump_is_named_with_no_head_at_all(oracle, tmp_path, by):
    rewrite(oracle, tmp_path, shift(by, *TOPK), fields=without(*STATES), head=None)
    (cause,) = causes(tmp_path)
    assert cause.startswith(
        f"rows are shifted by one in top-k: row t holds what belongs in row t{by:+d}"
    )


def test_top_k_is_held_against_the_states_of_a_random_model(cache, tmp_path):
    rewrite(cache, tmp_path, shift(-1, *TOPK))
    assert causes(tmp_path) == [
        "rows are shifted by one in top-k: row t holds what belongs in row t-1, going by the "
        "final state"
    ]


def test_one_samples_foreign_states_give_a_warning(oracle, tmp_path):
    def swap(samples):
        for name in STATES:
            samples[3][name], samples[9][name] = samples[9][name], samples[3][name]

    found = speccache.validate(rewrite(oracle, tmp_path, whole=swap, fields=NO_TOPK))
    assert found.valid and "In sample 3 ('s3'), sample 9 ('s9'), the final" in found.warnings[0]


@pytest.mark.parametrize(
    ("name", "other", "kept", "words"),
    [
        (*STATES, 1, "the final state is from before the norm"),
        (*STATES, 2, "the final state is from before the norm"),
        (*STATES[::-1], 1, "last_hidden_prenorm is from after the norm"),
        (*STATES[::-1], 2, "last_hidden_prenorm is from after the norm"),
    ],
)
def test_the_wrong_side_of_the_norm_fails_on_a_random_model(
    cache, tmp_path, name, other, kept, words
):
    fields = NO_TOPK | (without(other) if kept == 1 else {})
    rewrite(cache, tmp_path, lambda sample: sample.update({name: sample[other]}), fields=fields)
    (problem,) = run_json("validate", tmp_path, code=1)["problems"]
    assert problem["cause"].startswith(words) and problem["sample"] is None
    assert speccache.validate(tmp_path, meaning=False).valid


def test_a_fault_of_one_sample_names_it(cache, tmp_path):
    def one(samples):
        samples[2]["last_hidden"] = samples[2]["last_hidden_prenorm"]

    rewrite(cache, tmp_path, whole=one, fields=NO_TOPK)
    assert (
        "shards/000000.arrow: sample 2 ('s2'): the final"
        in run("validate", tmp_path, code=1).stdout
    )


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("policy", lambda logprobs: logprobs - 0.1, "is called a policy, but sums to less than 1"),
        (
            "policy",
            lambda logprobs: (logprobs / 0.5).log_softmax(-1),
            "at temperature 0.5, not 1.0",
        ),
        ("raw", lambda logprobs: logprobs + 3, "these are not log-probabilities"),
        (
            "raw",
            lambda logprobs: (logprobs / 2).log_softmax(-1),
            "policy at temperature 2.0, not raw",
        ),
        ("raw", lambda logprobs: logprobs - 0.5, "nats from what the cached head makes"),
    ],
)
def test_top_k_rows_must_be_what_they_are_called(tmp_path, kind, change, words):
    sound = write_oracle(tmp_path / "sound", kind=kind)
    assert causes(sound) == []
    rewrite(sound, tmp_path / "bad", lambda s: s.update(topk_logprobs=change(s["topk_logprobs"])))
    assert words in " ".join(causes(tmp_path / "bad"))


def test_a_supervised_token_needs_the_row_before_it(oracle, tmp_path):
    def late(sample):
        sample["topk_logprobs"][:30] = -torch.inf

    attributes = {"attributes": {"kind": "raw", "rows": "supervised"}}
    rewrite(oracle, tmp_path, late, fields={"topk_logprobs": attributes})
    assert causes(tmp_path) == [
        "a supervised token has no top-k row before it: rows are missing or shifted"
    ]


def test_samples_need_supervised_tokens(oracle, tmp_path):
    rewrite(oracle, tmp_path / "one", whole=lambda samples: samples[5]["loss_mask"].zero_())
    found = speccache.validate(tmp_path / "one")
    assert found.valid and found.warnings == ["These samples have no supervised token: 5."]
    rewrite(oracle, tmp_path / "all", lambda sample: sample["loss_mask"].zero_())
    assert "no sample has a supervised token" in causes(tmp_path / "all")[0]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen3", {"initializer_range": 0.02}),
        ("gemma2", {}),
        ("gpt2", {}),
        ("granitemoe", {"tie_word_embeddings": True}),
    ],
)
def test_a_random_model_raises_no_alarm_and_its_head_is_applied_rightly(
    tmp_path, rows, model_type, config
):
    model, out = save_model(tmp_path / "model", model_type, **config), tmp_path / "cache"
    speccache.capture(
        model=model, data=rows, out=out, fields=ALL_FIELDS, temperature=0.1, top_p=0.9
    )
    found = speccache.validate(out, teacher=model)
    assert (found.problems, found.warnings) == ([], [])
    unjudged = {j.check for j in found.judgements if j.verdict != "passed"}
    assert unjudged == {"next token from the final state", "next token from top-k"}

    dataset = speccache.Dataset(out)
    state, head = dataset[0]["last_hidden_prenorm"].float(), dataset.head.to("cpu", torch.float32)
    with open_samples(out).head() as arrays:
        logits = arrays.logits(arrays.normalize(state.numpy()), torch.arange(200).numpy())
    expected = head.logits(head.normalize(state))[:, :200]
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=1e-4, rtol=1e-4)


def test_the_work_does_not_grow_with_the_cache(tmp_path, monkeypatch):
    products, logits = [], HeadArrays.logits

    def counting(head, states, tokens):
        products[-1] += len(states) * len(tokens)
        return logits(head, states, tokens)

    monkeypatch.setattr(HeadArrays, "logits", counting)
    for count, length in ((32, 80), (70, 300)):
        products.append(0)
        assert causes(write_oracle(tmp_path / str(count), count=count, length=length)) == []
    assert products[0] == products[1] > 0


def test_damage_is_listed_and_nothing_is_made_of_damaged_values(oracle, tmp_path):
    flip_bit(rewrite(oracle, tmp_path) / "target/weights.safetensors", 9)
    found = speccache.validate(tmp_path)
    assert [problem.file for problem in found.problems] == ["target/weights.safetensors"]
    assert [j.verdict for j in found.judgements] == ["could not be judged"]


def test_a_head_of_other_sizes_is_a_problem_and_no_crash(oracle, tmp_path, monkeypatch):
    # Our Writer refuses such a head, but another writer may not.
    monkeypatch.setattr("speccache.writing.finish.head_fits", lambda *arguments: True)
    head = speccache.Dataset(oracle).head
    rewrite(
        oracle,
        tmp_path,
        head=speccache.Head(head.info, head.weight, head.weight, bias=head.norm_weight),
    )
    assert causes(tmp_path) == ["its tensors do not have the manifest's sizes"]


@pytest.mark.parametrize("words", ["overlap", "does not end with its last tensor"])
def test_weights_with_an_invalid_layout_are_refused(oracle, tmp_path, words):
    folder = rewrite(oracle, tmp_path)
    cache, weights = Cache(folder), folder / "target/weights.safetensors"
    data = weights.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    if words == "overlap":
        header["copy"] = header["embedding.weight"]
    text = json.dumps(header).encode()
    weights.write_bytes(len(text).to_bytes(8, "little") + text + data[start:] + bytes(8))
    with pytest.raises(DamagedFileError, match=words), cache.open_weights(verify=False):
        pass
