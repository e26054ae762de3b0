"""The benchmark's replay of cached answers counts what real speculative decoding does."""

import numpy as np
import pytest
import torch

import speccache
from benchmarks.replay import count_accepted, replay
from speccache_draft.algorithms import find_algorithm
from speccache_draft.decoding import DecodingTarget, Verifier, speculate
from speccache_topk import Policy
from tests.draft.helpers import TRAINED_ROWS
from tests.support.models import VOCABULARY, load_model, save_rows


def capture_answers(space, out, **more):
    given = {"data": space.data, "generate": True, "device": "cpu"} | more
    speccache.capture(model=space.target, out=out, **given)
    return speccache.Dataset(out)


@pytest.fixture(scope="module")
def greedy(space, tmp_path_factory):
    rows = {"split": f"train[{TRAINED_ROWS}:]", "layers": "-1,0,1,2,3"}
    out = tmp_path_factory.mktemp("greedy")
    return capture_answers(space, out, temperature=0, max_new_tokens=24, **rows)


def test_a_greedy_replay_has_the_counts_of_evaluate(algorithm, trained, greedy):
    folder, report = trained(algorithm)
    draft = find_algorithm(algorithm).load(str(folder), greedy.head.embedding).eval()
    expected = [count_accepted(a["accepted"], draft.draft_tokens) for a in report["answers"]]
    assert replay(draft, greedy, Policy(1, temperature=0), 20) == expected


@pytest.mark.slow
def test_a_sampled_replay_has_the_mean_counts_of_decoding(space, trained, tmp_path):
    runs, policy = 300, Policy(20, temperature=0.7)
    messages = [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "d"}]
    data = save_rows(
        tmp_path / "rows.jsonl", [{"id": n, "messages": messages} for n in range(runs)]
    )
    answers = capture_answers(
        space, tmp_path / "answers", data=data, fields="topk", max_new_tokens=10, **vars(policy)
    )
    draft = find_algorithm("external").load(str(trained("external")[0]), torch.empty(0)).eval()
    replayed = np.array(replay(draft, answers, policy, 6))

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
