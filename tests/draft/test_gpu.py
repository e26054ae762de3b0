"""Each algorithm, trained and evaluated on a GPU."""

import pytest

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("algorithm", ["dspark", "eagle3", "external"])
def test_a_draft_learns_in_bf16_and_leaves_greedy_answers_as_they_are(space, tmp_path, algorithm):
    first, last = space.train(algorithm, tmp_path, device="cuda", max_steps=40)["log"]
    assert last["loss"] < first["loss"]
    assert space.evaluate(tmp_path, device="cuda", limit=2)["mismatches"] == 0
    assert space.evaluate(tmp_path, device="cuda", limit=1, temperature=0.7)["verify_steps"] > 0
