"""Speculative decoding changes nothing about what the target writes."""

import collections

import pytest
import torch

import speccache
from speccache_draft.decoding import DecodingTarget, Verifier, speculate
from speccache_draft.evaluation import count_deviations
from speccache_draft.external import External
from speccache_forward import load_target
from speccache_topk import Policy
from tests.support.models import VOCABULARY, load_model, save_model

PROMPT = torch.arange(40, 60)


def decode(model, draft, verifier, count, stop_ids=()):
    options = {"draft_tokens": 3, "max_new_tokens": count, "stop_ids": stop_ids}
    return speculate(DecodingTarget(model, [], ()), draft, verifier, PROMPT, **options)


def make_verifier(policy, size=VOCABULARY):
    return Verifier(policy, size, torch.Generator().manual_seed(0))


def noisy_copy(folder, noise):
    draft = External(str(folder)).eval()
    torch.manual_seed(0)
    for weight in draft.parameters():
        weight.data += noise * torch.randn_like(weight)
    return draft


def silence_padding(model):
    model.get_output_embeddings().weight[260:] = 0


@torch.no_grad()
def plain_greedy(model, count):
    ids = PROMPT
    for _ in range(count):
        ids = torch.cat([ids, model(ids[None], use_cache=False).logits[0, -1:].argmax(-1)])
    return ids[len(PROMPT) :].tolist()


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "glm_moe_dsa", "deepseek_v4"])
def test_greedy_output_is_the_targets_own(tmp_path, model_type):
    sizes = {"tie_word_embeddings": False, "edit": silence_padding}
    folder = save_model(tmp_path, model_type, torch.float32, **sizes)
    model = load_model(folder)
    answer = decode(model, noisy_copy(folder, 0.02), make_verifier(Policy(1, temperature=0)), 24)
    assert answer.token_ids == plain_greedy(model, 24)
    assert min(answer.accepted) < 3 and max(answer.accepted) > 0, "the rollback was not tried"


def test_a_perfect_draft_is_accepted_up_to_the_stop_token(space):
    model, draft = load_model(space.target), noisy_copy(space.target, 0)
    expected = plain_greedy(model, 7)
    assert expected[6] not in expected[:6]
    answer = decode(
        model, draft, make_verifier(Policy(1, temperature=0)), 99, stop_ids=expected[6:]
    )
    assert (answer.token_ids, answer.accepted) == (expected, [3, 2])


def test_a_wrong_token_is_told_from_a_near_tie(tmp_path):
    def twin_rows(model):
        head = model.get_output_embeddings().weight
        head[1::2] = head[::2] * (1 - 1e-5)

    model = load_model(save_model(tmp_path, dtype=torch.float32, edit=twin_rows))
    *start, last = plain_greedy(model, 4)
    for token, expected in [(last, (0, 0)), (last + 1, (1, 0)), (last ^ 2, (0, 1))]:
        assert count_deviations(model, PROMPT, torch.tensor([*start, token])) == expected


def test_rejection_sampling_keeps_the_policys_distribution():
    # At temperature 0.5 these are .4, .3, .15, .1, .05. Top-k drops one, and top-p another.
    target = 0.5 * torch.tensor([0.15, 0.4, 0.05, 0.3, 0.1]).log()
    expected = torch.tensor([0.15, 0.4, 0, 0.3, 0]) / 0.85
    # The draft likes what the policy drops, and lacks token 3.
    draft, token_ids = torch.tensor([1.0, 0.6, 1.0, 0.8]), torch.tensor([0, 1, 2, 4])
    verifier, counts = (
        make_verifier(Policy(4, temperature=0.5, top_p=0.8), size=5),
        torch.zeros(2, 5),
    )
    for _ in range(3000):
        drafted = [verifier.draft(draft, token_ids)]
        for place, token in enumerate(
            verifier.verify(drafted, torch.stack([target, target.flip(0)]))
        ):
            counts[place, token] += 1
    shares = counts / counts.sum(1, keepdim=True)
    # Over four standard deviations. Drawing from p after a rejection would be off by 0.1.
    assert (shares[0] - expected).abs().max() < 0.04 and not counts[0, [2, 4]].any()
    assert (shares[1] - expected.flip(0)).abs().max() < 0.08


def test_sampled_answers_have_the_targets_distribution(tmp_path):
    folder = save_model(tmp_path, dtype=torch.float32, num_hidden_layers=1, edit=silence_padding)
    model, draft, verifier = (
        load_model(folder),
        noisy_copy(folder, 0.02),
        make_verifier(Policy(2, temperature=0.5)),
    )
    expected = {(): 1.0}
    for _ in range(3):
        longer = {}
        for start, chance in expected.items():
            best = model(torch.tensor([[*PROMPT, *start]])).logits[0, -1].detach().topk(2)
            for token, share in zip(best.indices, (best.values / 0.5).softmax(0), strict=True):
                longer[*start, int(token)] = chance * float(share)
        expected = longer
    runs = 120
    counts = collections.Counter(
        tuple(decode(model, draft, verifier, 3).token_ids) for _ in range(runs)
    )
    assert counts.keys() <= expected.keys()
    # Chi-squared with 7 degrees of freedom passes 30 once in 10,000 times.
    assert sum((counts[k] - runs * p) ** 2 / (runs * p) for k, p in expected.items()) < 30


@torch.no_grad()
def test_the_states_of_decoding_are_those_of_the_cache(space):
    layers = (2, -1, "final", 3)
    sample = speccache.Dataset(space.cache, layers=layers)[0]
    settings = speccache.CaptureSettings(model=space.target, data="-", out="-", device="cpu")
    target = DecodingTarget(*load_target(settings), layers)
    target.model(sample["input_ids"][None])
    torch.testing.assert_close(target.aux(), sample["aux_hidden"], atol=1e-3, rtol=1e-3)
