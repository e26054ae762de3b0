"""Each algorithm, trained and evaluated on a GPU."""

import pytest

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("algorithm", ["dspark", "eagle3", "external"])
def test_a_draft_learns_in_bf16_and_leaves_greedy_answers_as_they_are(space, tmp_path, algorithm):
    settings = {"max_steps": 40, "validation_share": 0.2, "validate_every": 20}
    report = space.train(algorithm, tmp_path, device="cuda", **settings)
    first, last = report["log"]
    assert last["loss"] < first["loss"]
    replayed = space.replay(tmp_path, space.cache, device="cuda", limit=48, max_new_tokens=40)
    assert replayed["accept_length"] == pytest.approx(
        report["validation"][-1]["accept_length"], 0.02
    )
    assert space.evaluate(tmp_path, device="cuda", limit=2)["mismatches"] == 0
    assert space.evaluate(tmp_path, device="cuda", limit=1, temperature=0.7)["verify_steps"] > 0
