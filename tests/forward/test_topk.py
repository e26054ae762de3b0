"""Top-k rows, routes and generated answers, against plain forwards and transformers."""

import collections

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import speccache
import speccache_objectives
from speccache import Dataset
from speccache.capturing.topk_policy import CHUNK_LOGITS
from speccache_forward.decoding import cut_batches
from speccache_topk import Policy, Sampler, Scorer
from tests.support import caches
from tests.support.caches import files_of, same_bits
from tests.support.commands import run, run_json
from tests.support.models import (
    ARCHITECTURES,
    TOKENIZER_SIZE,
    conversations,
    load_model,
    make_tokenizer,
    routers_choices,
    save_model,
    save_rows,
)

END = make_tokenizer().eos_token_id


def real_logits(model, ids):
    with torch.no_grad():
        return model(ids[None]).logits[0, :, :TOKENIZER_SIZE].float()


def served(logits, top_k, temperature, top_p):
    """The dense distribution that transformers' generate samples from."""
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
    ):
        logits = warper(None, logits)
    return logits.softmax(-1)


def dense(sample):
    probabilities = torch.zeros(len(sample["input_ids"]), TOKENIZER_SIZE)
    return probabilities.scatter_add(1, sample["topk_ids"], sample["topk_logprobs"].exp())


def stored_rows(sample):
    return sample["topk_logprobs"][:, 0].isfinite()


@pytest.fixture(scope="module")
def exact_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("float32"), dtype=torch.float32, edit=talkative)


def talkative(model):
    """Make the stop token likely enough that some answers end with it."""
    model.get_output_embeddings().weight[END] *= 3


@pytest.mark.parametrize("rows", ["supervised", "all"])
def test_raw_rows_are_the_log_softmax_with_ties_to_the_lower_id(tmp_path, model, data, rows):
    speccache.capture(
        model=model, data=data, out=tmp_path, fields="topk", top_k=40, topk_rows=rows, device="cpu"
    )
    dataset, target, ties = Dataset(tmp_path), load_model(model), 0
    field = dataset.manifest.field("topk_logprobs")
    assert (field.dtype, field.attributes) == ("float16", {"kind": "raw", "rows": rows})
    for sample in dataset:
        best, ids = (
            real_logits(target, sample["input_ids"])
            .log_softmax(-1)
            .sort(descending=True, stable=True)
        )
        stored = stored_rows(sample)
        assert (
            stored.all() if rows == "all" else stored.tolist() == [*sample["loss_mask"][1:], False]
        )
        assert torch.equal(sample["topk_ids"][stored], ids[stored, :40])
        assert torch.equal(sample["topk_logprobs"][stored], best[stored, :40].half().float())
        ties += int((best[stored, 39] == best[stored, 40]).sum())
    assert ties > 0


def test_a_policy_is_what_serving_samples_from(tmp_path, exact_model, data):
    policy = {"top_k": 12, "temperature": 0.7, "top_p": 0.8}
    speccache.capture(
        model=exact_model, data=data, out=tmp_path, fields="last,topk", device="cpu", **policy
    )
    dataset, target, widths = Dataset(tmp_path), load_model(exact_model), set()
    attributes = dataset.manifest.field("topk_logprobs").attributes
    assert attributes == {"kind": "policy", "temperature": 0.7, "top_p": 0.8, "rows": "supervised"}
    for sample in dataset:
        stored = stored_rows(sample)
        expected = served(real_logits(target, sample["input_ids"]), **policy)
        torch.testing.assert_close(dense(sample)[stored], expected[stored], atol=1e-5, rtol=0)
        widths |= set(sample["topk_logprobs"][stored].isfinite().sum(1).tolist())
    assert len(widths) > 3

    # The target, put through the same policy, is its own perfect draft.
    batch = speccache.collate([dataset[0], dataset[1]])
    objective = speccache_objectives.SparseTVD(dataset, deployment=True)
    logits = dataset.logits(batch["last_hidden"])[..., :TOKENIZER_SIZE]
    assert objective(logits, batch).loss < 1e-4 < 0.5 < objective(logits.roll(1, 1), batch).loss


def test_padded_rows_never_appear_even_where_they_are_best(tmp_path, data):
    def favour_padding(model):
        model.lm_head.weight[TOKENIZER_SIZE:] *= 50

    folder = save_model(tmp_path / "model", edit=favour_padding)
    speccache.capture(
        model=folder, data=data, out=tmp_path / "cache", fields="topk", top_k=272, limit=2
    )
    sample = Dataset(tmp_path / "cache")[0]
    filled = sample["topk_logprobs"].isfinite()[stored_rows(sample)]
    assert (
        sample["topk_ids"].max() == TOKENIZER_SIZE - 1 and (filled.sum(1) == TOKENIZER_SIZE).all()
    )
    torch.testing.assert_close(
        dense(sample)[stored_rows(sample)].sum(1), torch.ones(len(filled)), atol=2e-3, rtol=0
    )


@given(
    st.lists(
        st.sampled_from([-torch.inf, -3.5, -0.0, 0.0, 1e-30, 2.0, 3e38]), min_size=1, max_size=12
    ),
    st.integers(1, 12),
    st.sampled_from([1, 100]),
)
def test_ties_break_as_a_stable_sort_does(values, top_k, repeats):
    values = values * repeats
    rows = Policy(top_k).rows(torch.tensor([values]))
    assert rows.ids[0].tolist() == sorted(range(len(values)), key=lambda n: -values[n])[:top_k]


@pytest.mark.parametrize("policy", [None, Policy(2), Policy(2, temperature=0)])
@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_a_nan_anywhere_spoils_its_row(policy, nan):
    rows = Scorer(2, policy=policy).rows(torch.tensor([[3.0, 2.0, nan], [3.0, 2.0, 1.0]]))
    assert rows.logprobs.isnan().any(1).tolist() == [True, False]


def test_the_head_runs_in_chunks_and_only_on_stored_rows():
    vocabulary, seen = 150_000, []
    weight = torch.randn(vocabulary, 2, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(4096) >= 4096 - 150

    def to_logits(states):
        seen.append(len(states))
        return states @ weight.T

    rows = Scorer(2, policy=None).score(torch.ones(4096, 2), mask, to_logits, vocabulary)
    assert sum(seen) == 150 and max(seen) * vocabulary <= CHUNK_LOGITS < 150 * vocabulary
    assert (rows.ids[-151:-1] == weight.sum(1).topk(2).indices).all()


def test_the_size_of_a_top_k_cache_is_foretold(tmp_path, model):
    data = save_rows(tmp_path / "rows.jsonl", conversations(100))
    flags = ["capture", "--model", model, "--data", data, "--fields", "topk"]
    sizes = {}
    for name, more in {"raw": [], "sparse": ["--top-p", 0.05]}.items():
        command = [*flags, *more, "--out", tmp_path / name]
        foretold, sizes[name] = run_json(*command, "--dry-run"), run_json(*command)["bytes"]
        assert foretold["bytes_are_upper_bound"] == (name == "sparse")
        assert foretold["bytes"] == pytest.approx(sizes["raw"], rel=0.01)
    empty_slots = sum(
        (s["topk_logprobs"][stored_rows(s)] == -torch.inf).sum()
        for s in Dataset(tmp_path / "sparse")
    )
    assert sizes["raw"] - sizes["sparse"] == pytest.approx(4 * int(empty_slots), rel=0.01)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--top-k", 5], "--top-k has no effect without --fields topk"),
        (
            ["--fields", "topk", "--topk-kind", "raw", "--temperature", 0.5],
            "--temperature has no effect",
        ),
        (["--max-new-tokens", 5], "without --generate"),
        (["--fields", "topk", "--top-k", 273], "past the model's 272"),
        (["--fields", "topk", "--top-p", 0], "--top-p"),
        (["--fields", "routes"], "has no experts"),
        (["--generate", "--mask-reasoning"], "Leave out --mask-reasoning"),
        (["--generate", "--stream-layers"], "every weight for each new token"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(tmp_path, model, data, flags, words):
    assert (
        words
        in run(
            "capture", "--model", model, "--data", data, "--out", tmp_path, *flags, code=2
        ).stderr
    )


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_generated_tokens_come_with_the_policy_that_drew_them(tmp_path, data, model_type):
    folder = save_model(tmp_path / "model", model_type, torch.float32, edit=talkative)
    policy = {"top_k": 6, "temperature": 1.5, "top_p": 0.9}
    options = {
        "generate": True,
        "max_new_tokens": 9,
        "fields": "last,topk",
        "limit": 5,
        "device": "cpu",
    }
    speccache.capture(model=folder, data=data, out=tmp_path / "cache", **options, **policy)
    dataset, target, tokenizer = Dataset(tmp_path / "cache"), load_model(folder), make_tokenizer()
    for number, (sample, row) in enumerate(zip(dataset, conversations(5), strict=True)):
        ids, mask = sample["input_ids"], sample["loss_mask"]
        assert (
            tokenizer.decode(ids[~mask]) == f"<user>{row['messages'][0]['content']}<end><assistant>"
        )
        reason = dataset.attributes(number)["finish_reason"]
        assert END not in ids[mask][:-1] and (reason == "stop") == (ids[-1] == END)
        assert reason == "stop" or mask.sum() == 9
        stored = stored_rows(sample)
        assert stored.tolist() == [*mask[1:], False]
        expected = served(real_logits(target, ids), **policy)
        torch.testing.assert_close(dense(sample)[stored], expected[stored], atol=1e-3, rtol=0)
        assert (dense(sample)[stored].gather(1, ids[mask, None]) > 0).all()
        with torch.no_grad():
            assert same_bits(
                sample["last_hidden"],
                target(ids[None], output_hidden_states=True).hidden_states[-1][0],
            )


def test_greedy_answers_are_transformers_own(tmp_path, exact_model, data):
    options = {
        "generate": True,
        "max_new_tokens": 20,
        "temperature": 0,
        "fields": "topk",
        "device": "cpu",
    }
    speccache.capture(model=exact_model, data=data, out=tmp_path, **options)
    dataset, target = Dataset(tmp_path), load_model(exact_model)
    padding = list(range(TOKENIZER_SIZE, 272))
    for sample in dataset:
        prompt = sample["input_ids"][~sample["loss_mask"]][None]
        expected = target.generate(
            prompt, do_sample=False, max_new_tokens=20, suppress_tokens=padding
        )
        assert sample["input_ids"].tolist() == expected[0].tolist()
    assert {dataset.attributes(n)["finish_reason"] for n in range(len(dataset))} == {
        "stop",
        "length",
    }


def test_seeds_belong_to_the_sample_and_a_resume_gives_the_same_bytes(tmp_path, exact_model, data):
    base = ["--model", exact_model, "--data", data, "--fields", "topk"]
    base += ["--generate", "--max-new-tokens", 8]

    def answers(name, *flags):
        command = ["capture", *base, "--out", tmp_path / name, *flags]
        foretold, report = run_json(*command, "--dry-run"), run_json(*command)
        assert foretold["bytes_are_upper_bound"] and foretold["bytes"] >= report["bytes"]
        dataset = Dataset(tmp_path / name)
        return {
            name: sample["input_ids"].tolist()
            for name, sample in zip(dataset.ids, dataset, strict=True)
        }

    first = answers("a", "--shard-tokens", 120)
    assert first == answers("b", "--seed", 5) != answers("c", "--sampling-seed", 1)
    whole = files_of(tmp_path / "a")
    for name in ("manifest.json", "shards/000001.arrow"):
        (tmp_path / "a" / name).unlink()
    answers("a")
    assert files_of(tmp_path / "a") == whole
    for flag, value in {
        "--sampling-seed": 1,
        "--temperature": 0.5,
        "--top-p": 0.5,
        "--top-k": 3,
    }.items():
        refusal = run("capture", *base, "--out", tmp_path / "a", flag, value, code=1).stderr
        assert f"{flag[2:].replace('-', '_')}: the cache has" in refusal


def test_an_answer_ends_at_the_context_while_its_batch_goes_on(tmp_path):
    folder = save_model(
        tmp_path / "model",
        "gpt2",
        max_position_embeddings=32,
        edit=lambda m: m.lm_head.weight[END].zero_(),
    )
    rows = [{"input_ids": [9] * length} for length in (30, 4)]
    options = {
        "generate": True,
        "max_new_tokens": 20,
        "temperature": 0,
        "fields": "last,topk",
        "topk_rows": "all",
    }
    speccache.capture(
        model=folder,
        data=save_rows(tmp_path / "rows.jsonl", rows),
        out=tmp_path / "cache",
        **options,
    )
    assert Dataset(tmp_path / "cache").lengths.tolist() == [32, 24]
    assert stored_rows(Dataset(tmp_path / "cache")[0]).all()


def test_an_answer_drawn_from_nan_is_rejected_whatever_the_fields(tmp_path):
    def overflow_in_the_last_layer(model):
        # Only a sample that holds token 200 has any of channel 0 to blow up.
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[200, 0] = 100
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.model.layers[-1].input_layernorm.weight[0] = 60_000

    folder = save_model(tmp_path / "model", dtype=torch.float16, edit=overflow_in_the_last_layer)
    data = save_rows(tmp_path / "rows.jsonl", [{"input_ids": [9, last]} for last in (10, 200, 11)])
    options = {
        "generate": True,
        "max_new_tokens": 2,
        "temperature": 0,
        "fields": "aux",
        "layers": [0],
    }
    speccache.capture(
        model=folder, data=data, out=tmp_path / "cache", max_reject_rate=0.5, **options
    )
    assert Dataset(tmp_path / "cache").ids == ("row-1", "row-3")
    assert "NaN or Inf logits" in (tmp_path / "cache/rejects.jsonl").read_text()


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama4_text", {"floor_scale": 4, "attn_scale": 1.0}),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "longrope",
                    "rope_theta": 1e4,
                    "original_max_position_embeddings": 40,
                    "short_factor": [1.0] * 4,
                    "long_factor": [9.0] * 4,
                }
            },
        ),
    ],
)
def test_drawn_rows_are_the_targets_where_positions_are_special(tmp_path, model_type, config):
    folder = save_model(tmp_path / "model", model_type, torch.float32, **config)
    data = save_rows(tmp_path / "rows.jsonl", [{"input_ids": [*range(9, 9 + n)]} for n in (3, 36)])
    job = {
        "model": folder,
        "data": data,
        "out": tmp_path / "cache",
        "fields": "topk",
        "generate": True,
    }
    if "rope_parameters" in config:
        with pytest.raises(speccache.UsageError, match="give --max-length 40"):
            speccache.capture(**job)
    speccache.capture(max_length=40, max_new_tokens=8, **job)
    for sample in Dataset(tmp_path / "cache"):
        stored, logits = stored_rows(sample), real_logits(load_model(folder), sample["input_ids"])
        torch.testing.assert_close(
            dense(sample)[stored], served(logits, 20, 1.0, 1.0)[stored], atol=1e-4, rtol=0
        )


def test_a_row_takes_at_most_120_bytes_where_half_the_tokens_are_supervised(tmp_path):
    fields = Scorer(20, policy=None).fields(
        caches.TARGET.model_copy(update={"vocab_size": 49_152}), "bfloat16"
    )
    prompts = [
        speccache.Prompt(f"gsm8k-{n}", np.ones(n, int), np.arange(n) > n // 2)
        for n in range(150, 350)
    ]

    def values(fields, prompt):
        rows = Scorer(20, policy=None).score(
            torch.eye(50)[prompt.input_ids], torch.tensor(prompt.loss_mask), lambda x: x, 50
        )
        return {"topk_ids": rows.ids, "topk_logprobs": rows.logprobs}

    caches.write_cache(tmp_path, prompts, fields, values=values)
    report = speccache.inspect(tmp_path)
    assert 80 < report["bytes"] / report["supervised_tokens"] <= 120


def test_decoding_batches_fit_their_budget_with_their_padding():
    sizes = [(2, 8), (8, 2), (1, 1), (40, 1), (3, 3), (3, 3)]
    prompts = [speccache.Prompt("", np.ones(n), None, max_new_tokens=new) for n, new in sizes]
    assert [len(batch) for batch in cut_batches(prompts, 32)] == [2, 1, 1, 2]


def test_tokens_are_drawn_in_proportion_to_the_policy():
    prompts = [
        speccache.Prompt(str(n), np.array([1]), np.array([False]), max_new_tokens=2)
        for n in range(2000)
    ]
    logits = torch.tensor([0.1, 0.5, 0.05, 0.3, 0.05]).log().expand(len(prompts), -1)
    answers = Sampler(Policy(4, top_p=0.9), seed=0).generate(
        prompts, lambda tokens: logits, (), None
    )
    pairs = collections.Counter(tuple(answer.token_ids) for answer in answers)
    chances = {0: 1 / 9, 1: 5 / 9, 3: 3 / 9}
    assert {token for pair in pairs for token in pair} == chances.keys()
    for (first, second), count in pairs.items():
        expected = 2000 * chances[first] * chances[second]
        assert abs(count - expected) < 4 * expected**0.5


@pytest.mark.parametrize(
    ("model_type", "config", "layers", "dtype"),
    [
        ("qwen3_moe", {}, [0, 2, 3], torch.int8),
        ("qwen3_moe", {"num_experts": 128}, [0, 2, 3], torch.int8),
        ("qwen3_moe", {"num_experts": 129}, [0, 2, 3], torch.int16),
        ("qwen3_moe", {"num_experts": 257}, [0, 2, 3], torch.int16),
        ("glm_moe_dsa", {}, [1, 2, 3], torch.int8),
        ("deepseek_v4", {}, [0, 1, 2, 3], torch.int8),
        ("granitemoe", {}, [0, 1, 2, 3], torch.int8),
    ],
)
def test_routes_are_the_routers_choices(tmp_path, data, model_type, config, layers, dtype):
    folder = save_model(tmp_path / "model", model_type, **config)
    speccache.capture(
        model=folder, data=data, out=tmp_path / "cache", fields="routes", device="cpu"
    )
    dataset, target = Dataset(tmp_path / "cache"), load_model(folder)
    experts = config.get("num_experts", 8)
    assert dataset.manifest.field("routed_experts").attributes == {
        "num_experts": experts,
        "moe_layers": layers,
    }
    for sample in dataset:
        assert sample["routed_experts"].dtype == dtype
        assert torch.equal(
            sample["routed_experts"].long(), routers_choices(target, sample["input_ids"])
        )
    assert (
        len(torch.cat([sample["routed_experts"] for sample in dataset]).unique())
        > min(experts, 100) / 2
    )


@pytest.mark.cuda
def test_generation_top_k_and_routes_on_a_gpu(tmp_path, data):
    folder = save_model(tmp_path / "model", "qwen3_moe", torch.float32)
    options = {
        "generate": True,
        "max_new_tokens": 6,
        "fields": "topk,routes",
        "top_k": 5,
        "device": "cuda",
    }
    speccache.capture(model=folder, data=data, out=tmp_path / "cache", **options)
    target = load_model(folder)
    for sample in Dataset(tmp_path / "cache"):
        stored, expected = (
            stored_rows(sample),
            served(real_logits(target, sample["input_ids"]), 5, 1.0, 1.0),
        )
        torch.testing.assert_close(dense(sample)[stored], expected[stored], atol=1e-3, rtol=0)
