import json

import numpy as np
import pytest
import torch

import speccache
from speccache import CaptureError, Dataset, Field, Prompt, UsageError, Writer
from speccache.plugin import Reject
from speccache.writing import planning
from tests.support import caches
from tests.support.caches import (
    files_of,
    hidden,
    make_head,
    make_prompts,
    make_values,
    write_cache,
)

RECIPE = speccache.Recipe(hidden(), {}, target=caches.TARGET)


def spoiling(ids, spoil):
    def values(fields, prompt):
        made = {
            name: t.float() if t.is_floating_point() else t
            for name, t in make_values(fields, prompt).items()
        }
        if prompt.id in ids:
            spoil(made)
        return made

    return values


def put(name, index, value):
    return lambda values: values[name].__setitem__(index, torch.tensor(value))


def rejects_of(folder):
    return [json.loads(line) for line in (folder / "rejects.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("dtype", "spoil", "reason", "place"),
    [
        (
            "bfloat16",
            put("aux_hidden", (2, 1, 3), np.nan),
            "NaN or Inf",
            "aux_hidden.2, first at token 2",
        ),
        (
            "float32",
            put("last_hidden", (1, 0), -np.inf),
            "NaN or Inf",
            "last_hidden, first at token 1",
        ),
        (
            "float16",
            put("last_hidden", (3, 7), 70_000.0),
            "NaN or Inf values in float16",
            "token 3",
        ),
        ("bfloat16", put("last_hidden", ..., 0.0), "all-zero", "token 0"),
        ("bfloat16", put("last_hidden", 2, [0.0, -0.0] * 4), "all-zero", "token 2"),
        ("float16", put("last_hidden", 2, 1e-10), "all-zero", "token 2"),
        ("float32", put("aux_hidden", (1, 1), 0.5), "constant", "aux_hidden.2"),
        ("bfloat16", put("aux_hidden", (slice(None), 0), 0.0), "all-zero", "aux_hidden.-1"),
        ("bfloat16", put("topk_logprobs", 1, [-2.0, -1.0, -3.0]), "best first", "token 1"),
        ("bfloat16", put("topk_logprobs", 1, [-np.inf, -1.0, -3.0]), "best first", "token 1"),
        ("bfloat16", put("topk_logprobs", (1, 0), np.nan), "NaN", "token 1"),
    ],
)
def test_one_bad_sample_in_a_hundred_is_listed_and_left_out(tmp_path, dtype, spoil, reason, place):
    prompts, fields = make_prompts([4] * 100), hidden(dtype, (-1, 2)) + caches.topk()
    write_cache(tmp_path, prompts, fields, values=spoiling({"s7"}, spoil), shard_tokens=200)
    (reject,) = rejects_of(tmp_path)
    assert (reject["id"], reject["stage"]) == ("s7", "forward")
    assert reason in reject["reason"] and place in reject["detail"]
    assert Dataset(tmp_path).ids == tuple(p.id for p in prompts if p.id != "s7")


def test_outliers_and_a_padding_tokens_zero_embedding_are_data(tmp_path):
    def spoil(values):
        values["aux_hidden"][1, 0] = 0
        values["last_hidden"][0, 0] = 70_000

    write_cache(tmp_path, make_prompts([4]), hidden(layers=(-1, 2)), values=spoiling({"s0"}, spoil))
    assert Dataset(tmp_path)[0]["last_hidden"][0, 0] == torch.tensor(70_000).bfloat16()


def test_past_the_reject_rate_the_run_stops_and_a_higher_rate_resumes(tmp_path):
    prompts = make_prompts([4] * 100)
    values = spoiling({p.id for p in prompts[1::2]}, put("last_hidden", 0, np.nan))
    with pytest.raises(
        CaptureError, match=r"past the limit of 5%.*NaN or Inf.*s1.*--max-reject-rate"
    ):
        write_cache(tmp_path, prompts, values=values, shard_tokens=16)
    assert speccache.inspect(tmp_path)["progress"]["shards"] == 2
    assert (
        len(write_cache(tmp_path, prompts, values=values, shard_tokens=16, max_reject_rate=0.5))
        == 92
    )
    assert len(Dataset(tmp_path)) == len(rejects_of(tmp_path)) == 50


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_only_a_float16_cache_is_advised_to_use_another_dtype(tmp_path, dtype):
    recipe = speccache.Recipe(hidden(dtype), {}, target=caches.TARGET)
    with (
        pytest.raises(CaptureError, match="past the limit") as raised,
        Writer(tmp_path, make_prompts([4]), recipe) as writer,
    ):
        for (prompt,) in writer.batches():
            writer.reject(prompt, "a bfloat16 kernel failed")
    assert ("--dtype bfloat16" in str(raised.value)) == (dtype == "float16")


def test_rejects_of_earlier_runs_count_towards_the_rate(tmp_path):
    prompts = make_prompts([4] * 100)
    values = spoiling({"s1", "s2", "s3", "s96", "s97", "s98"}, put("last_hidden", 0, np.nan))
    for _ in range(2):
        with pytest.raises(CaptureError, match="past the limit"):
            write_cache(tmp_path, prompts, values=values, shard_tokens=16)
    assert not speccache.inspect(tmp_path)["complete"]


def test_a_long_run_of_nothing_but_rejects_stops_early(tmp_path):
    prompts = make_prompts([2] * 5000)
    values = spoiling({p.id for p in prompts}, put("last_hidden", 0, 0.0))
    with pytest.raises(CaptureError, match="32 of 32 samples"):
        write_cache(tmp_path, prompts, values=values)


def test_a_cache_of_no_sample_is_never_complete(tmp_path):
    values = spoiling({"s0"}, put("last_hidden", 0, 0.0))
    with pytest.raises(CaptureError, match="Every sample was rejected"):
        write_cache(tmp_path / "a", make_prompts([2]), values=values, max_reject_rate=1)
    with pytest.raises(speccache.PreflightError, match="no sample"):
        write_cache(tmp_path / "b", [Reject(id="x", reason="y")])
    assert not (tmp_path / "a/manifest.json").exists() and not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda v: v.update(last_hidden=v["last_hidden"][1:]), r"shape \(3, 8\), not \(4, 8\)"),
        (lambda v: v.update(aux_hidden=v["aux_hidden"].flatten(1)), r"not \(4, 2, 8\)"),
        (lambda v: v.pop("last_hidden"), "has the fields"),
        (lambda v: v.update(logits=v["last_hidden"]), "has the fields"),
        (lambda v: v.update(last_hidden=v["last_hidden"].long()), "given as torch.int64"),
        (lambda v: v["routed_experts"].fill_(128), "int8 cannot hold"),
    ],
)
def test_values_that_do_not_fit_their_field_are_an_error(tmp_path, spoil, words):
    fields = [*hidden(), Field(name="routed_experts", dtype="int8", shape=(2, 2))]
    with pytest.raises(UsageError, match=words):
        write_cache(tmp_path, make_prompts([4]), fields, values=spoiling({"s0"}, spoil))


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        (Prompt("a", [], []), "row of 1 to"),
        (Prompt("a", [1.5], [1]), "integers"),
        (Prompt("a", [1, 2], [1]), "loss_mask"),
        (Prompt("a", [1], [-100]), "loss_mask"),
        (Prompt("a", [caches.VOCABULARY], [1]), "from 0 to 49"),
        (Prompt(7, [1], [1]), "Unicode strings"),
        (Prompt("\ud800", [1], [1]), "Unicode strings"),
        ({"input_ids": [1]}, "not dict"),
    ],
)
def test_a_malformed_prompt_is_refused_before_the_plan(tmp_path, prompt, words):
    with pytest.raises(UsageError, match=words):
        write_cache(tmp_path / "cache", [prompt])
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda w: None, "did not write all of batches"),
        (lambda w: list(w.batches()), "'s0' was neither written nor rejected"),
        (
            lambda w: w.reject(next(w.batches())[1], "why"),
            "Got sample 's1' where sample 's0' was due",
        ),
    ],
)
def test_no_sample_can_be_skipped_in_silence(tmp_path, misuse, words):
    with (
        pytest.raises(UsageError, match=words),
        Writer(tmp_path, make_prompts([2, 3]), RECIPE) as writer,
    ):
        misuse(writer)
    assert not speccache.inspect(tmp_path)["complete"]


def test_a_seed_shuffles_alike_every_time(tmp_path):
    prompts = make_prompts([2] * 30)
    orders = [
        write_cache(tmp_path / name, prompts, seed=seed)
        for name, seed in zip("abcd", [None, 0, 0, 1], strict=True)
    ]
    assert orders[0] == [prompt.id for prompt in prompts]
    assert orders[0] != orders[1] == orders[2] != orders[3]
    assert sorted(orders[1]) == sorted(orders[0])
    assert list(Dataset(tmp_path / "b").ids) == orders[1]


def test_shards_are_cut_from_token_counts():
    assert list(planning.cut_shards([4, 4, 0, 3, 20, 0, 1], 8, parts=1)) == [3, 4, 6]
    assert list(planning.cut_shards([0] * 70_000 + [1], 8, parts=1)) == [65_536]
    token = 30 * 1024
    for tokens, shard_bytes in {10**4: 64 << 20, 10**7: 10**7 * 30, 10**9: 2 << 30}.items():
        assert planning.default_shard_tokens(tokens, tokens * token) == shard_bytes // token


@pytest.mark.parametrize(
    ("lengths", "shard_tokens", "width"),
    [
        ([8, 64, 4096], None, 16),
        (range(30, 50), None, 32),
        (range(1, 400, 3), 500, 8),
        ([9] * 300, 9, 8),
    ],
)
def test_the_size_is_foretold_within_one_percent(tmp_path, lengths, shard_tokens, width):
    fields, prompts = hidden(width=width), [*make_prompts(lengths), Reject(id="x", reason="y")]
    recipe = speccache.Recipe(fields, {}, target=caches.TARGET)
    preflight = Writer(tmp_path / "cache", prompts, recipe, shard_tokens=shard_tokens).preview()
    assert not (tmp_path / "cache").exists()
    write_cache(tmp_path / "cache", prompts, fields, shard_tokens=shard_tokens)
    size = sum(map(len, files_of(tmp_path / "cache").values()))
    assert preflight.plan.planned_bytes == pytest.approx(size, rel=0.01)
    assert speccache.inspect(tmp_path / "cache")["bytes"] == size


def test_too_little_room_is_refused_up_front(tmp_path, monkeypatch):
    prompts = make_prompts([1000])
    with pytest.raises(speccache.PreflightError, match=r"--max-bytes allows 10\.0 kB"):
        write_cache(tmp_path / "cache", prompts, max_bytes=10_000)
    monkeypatch.setattr("speccache.storage.local.LocalStore.free_bytes", lambda store: 50_000)
    with pytest.raises(speccache.PreflightError, match=r"has 50\.0 kB free"):
        write_cache(tmp_path / "cache", prompts)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    "fields",
    [
        hidden()[:1] + hidden("float16")[1:],
        hidden(layers=(0, "final"))[:1],
        caches.topk()[:1],
        hidden() + hidden(),
    ],
)
def test_fields_that_cannot_stand_together_are_refused(tmp_path, fields):
    with pytest.raises(UsageError, match="cannot make a cache"):
        write_cache(tmp_path, make_prompts([2]), fields)


def test_a_head_of_another_width_is_refused_before_any_sample(tmp_path):
    with pytest.raises(speccache.UsageError, match="not all as wide as the hidden states"):
        write_cache(tmp_path, make_prompts([3]), head=make_head(width=16))
    assert not list(tmp_path.glob("shards/*"))
