"""`evaluate --cache` counts what real speculative decoding does."""

import numpy as np
import pytest
import torch

import speccache
from speccache_draft.decoding import DecodingTarget, Verifier, speculate
from speccache_draft.external import External
from speccache_topk import Policy
from tests.draft.helpers import TRAINED_ROWS, sharpen
from tests.support.models import TOKENIZER_SIZE, VOCABULARY, load_model, save_model, save_rows


def capture_answers(space, out, **more):
    given = {"model": space.target, "data": space.data, "generate": True, "device": "cpu"} | more
    speccache.capture(out=out, **given)
    return out


def count_accepted(accepted, draft_tokens):
    return [sum(count >= least for count in accepted) for least in range(draft_tokens + 1)]


def counts(report):
    return [answer["counts"] for answer in report["answers"]]


def assert_equal_counts(replayed, decoded):
    size = len(decoded["acceptance_by_position"])
    assert counts(replayed) == [count_accepted(a["accepted"], size) for a in decoded["answers"]]
    for name in ("accept_length", "acceptance_by_position", "verify_steps", "prompts"):
        assert replayed[name] == pytest.approx(decoded[name])


@pytest.fixture(scope="module")
def greedy(space, tmp_path_factory):
    """Its first rows were trained on."""
    rows = {"split": f"train[{TRAINED_ROWS - 2}:]", "layers": "-1,0,1,2,3"}
    out = tmp_path_factory.mktemp("greedy")
    return capture_answers(space, out, temperature=0, max_new_tokens=26, **rows)


def test_a_greedy_replay_has_the_counts_of_decoding(space, algorithm, trained, greedy, monkeypatch):
    folder, decoded = trained(algorithm)
    monkeypatch.setattr("speccache_draft.replay._CHUNK_ROWS", 20)
    replayed = space.replay(folder, greedy)
    assert replayed["exact"] and not replayed["warnings"]
    assert_equal_counts(replayed, decoded)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("eagle3", {"draft_tokens": 5}),
        ("dflash", {"draft_tokens": 1}),
        ("dspark", {"confidence": 0.4}),
    ],
)
def test_a_replay_drafts_as_many_tokens_as_decoding(space, trained, greedy, name, more):
    folder, usual = trained(name)
    decoded = space.evaluate(folder, limit=3, **more)
    assert len(decoded["acceptance_by_position"]) == more.get("draft_tokens", 3)
    assert "confidence" not in more or decoded["answers"] != usual["answers"][:3]
    assert_equal_counts(space.replay(folder, greedy, limit=3, **more), decoded)


def test_an_external_draft_stops_at_the_end_of_its_context(space, greedy, tmp_path):
    short = save_model(tmp_path, dtype=torch.float32, edit=sharpen, max_position_embeddings=30)
    decoded = space.evaluate(
        short, model=space.target, split=f"train[{TRAINED_ROWS - 2}:]", limit=3
    )
    assert 1 < decoded["accept_length"] < 4
    assert_equal_counts(space.replay(short, greedy, limit=3), decoded)


@pytest.mark.parametrize("fields", ["last", "topk"])
@pytest.mark.parametrize("generate", [True, False])
def test_the_chance_of_a_first_step_follows_from_both_models(space, tmp_path, fields, generate):
    """With two tokens of a response there is one step, whose first slot is the second token."""
    policy = {"temperature": 2, "top_k": 50}
    stored = policy if generate or fields == "topk" else {}
    stored = stored | {"max_new_tokens": 2} if generate else stored
    cache = capture_answers(space, tmp_path, fields=fields, generate=generate, limit=4, **stored)
    report = space.replay(space.small, cache, max_new_tokens=2, **policy)
    assert report["exact"] == generate and bool(report["warnings"]) != generate

    def distribution(model, ids):
        best = load_model(model)(ids[None]).logits[0, -1, :TOKENIZER_SIZE].detach().topk(50)
        return torch.zeros(TOKENIZER_SIZE).scatter(0, best.indices, (best.values / 2).softmax(0))

    expected = []
    for sample in speccache.Dataset(cache):
        ids, second = sample["input_ids"], int(sample["loss_mask"].nonzero()[1])
        p, q = (distribution(model, ids[:second]) for model in (space.target, space.small))
        chance = min(1, (q / p)[ids[second]]) if generate else torch.minimum(p, q).sum()
        expected.append(float(chance))
    assert any(0.01 < chance < 0.99 for chance in expected)
    assert [row[1] for row in counts(report)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("more", [{}, {"temperature": 0}, {"temperature": 1.3}])
def test_the_target_as_its_own_draft_is_always_accepted(space, more):
    report = space.replay(space.target, space.cache, limit=2, max_new_tokens=6, **more)
    assert report["acceptance_by_position"] == pytest.approx([1] * 4, abs=1e-2)
    assert report["exact"] == (not more)
    assert report["policy"]["temperature"] == more.get("temperature", 0.7)


def test_a_replay_refuses_or_warns(space, trained, greedy, tmp_path):
    draft = trained("eagle3")[0]
    speccache.convert(greedy, tmp_path / "aux", fields="aux")
    speccache.convert(greedy, tmp_path / "last", fields="last")
    for cache, more, message in [
        (space.cache, {}, "no response to a prompt that the draft was not trained on"),
        (greedy, {"model": space.target}, "--model has no effect with --cache"),
        (greedy, {"dtype": "int8"}, "--dtype int8 is none of"),
        (tmp_path / "aux", {"temperature": 1}, "capture with `last` among --fields"),
        (tmp_path / "last", {}, "needs aux_hidden"),
    ]:
        assert message in space.replay(draft, cache, code=2, **more)["error"]
    other = {"model": save_model(tmp_path / "other", seed=5), "split": "train[-1:]"}
    cache = capture_answers(space, tmp_path / "c", layers="0,1,2", max_new_tokens=3, **other)
    assert "other weights" in space.replay(draft, cache)["warnings"][0]


@pytest.mark.slow
def test_a_sampled_replay_has_the_mean_counts_of_decoding(space, trained, tmp_path):
    runs, policy, folder = 300, Policy(20, temperature=0.7), trained("external")[0]
    messages = [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "d"}]
    data = save_rows(
        tmp_path / "rows.jsonl", [{"id": n, "messages": messages} for n in range(runs)]
    )
    cache = capture_answers(
        space, tmp_path / "answers", data=data, fields="topk", max_new_tokens=10, **vars(policy)
    )
    replayed = np.array(counts(space.replay(folder, cache, limit=runs, max_new_tokens=6)))

    answers, draft = speccache.Dataset(cache), External(str(folder)).eval()
    target, prompt = DecodingTarget(load_model(space.target), [], ()), answers[0]
    prompt = prompt["input_ids"][~prompt["loss_mask"]]
    verifier = Verifier(policy, VOCABULARY, torch.Generator().manual_seed(0))
    options = {"draft_tokens": 4, "max_new_tokens": 6}
    options["stop_ids"] = answers.manifest.tokenizer.eos_ids
    decoded = np.array(
        [
            count_accepted(speculate(target, draft, verifier, prompt, **options).accepted, 4)
            for _ in range(runs)
        ]
    )
    errors = np.sqrt((replayed.var(0) + decoded.var(0)) / runs)
    assert (abs(replayed.mean(0) - decoded.mean(0)) < 4 * errors).all()
    assert (decoded.mean(0)[:3] > 5 * errors[:3]).all(), "too few were accepted to tell"


def test_a_copy_of_partly_generated_text_is_replayed_as_an_estimate(space, tmp_path):
    policy = {"fields": "aux,last,topk", "layers": "0,1,2", "temperature": 0.7, "limit": 2}
    parts = [
        capture_answers(space, tmp_path / "own", split="train[48:]", max_new_tokens=8, **policy),
        capture_answers(space, tmp_path / "given", split="train[50:]", generate=False, **policy),
    ]
    allow = ["generate", "max_new_tokens", "top_k", "temperature", "top_p"]
    speccache.merge(parts, tmp_path / "merged", allow=allow)
    speccache.convert(tmp_path / "merged", tmp_path / "copy")
    space.train("eagle3", tmp_path / "draft", max_steps=0, layers="0,1,2")
    merged, copy = (space.replay(tmp_path / "draft", tmp_path / n) for n in ("merged", "copy"))
    assert not copy["exact"] and counts(copy) == counts(merged)
