"""Training on several caches, each with a weight."""

import json

import pytest
import torch

import speccache
from tests.draft.helpers import assert_same_weights, read_metrics, weights
from tests.support.commands import run_json
from tests.support.models import save_model, save_rows


def capture(space, out, prompt, answer, count, **more):
    rows = [{"prompt": f"{prompt} {n}", "completion": answer} for n in range(count)]
    given = {"model": space.target, "layers": "0,1,2", "device": "cpu"} | more
    speccache.capture(data=save_rows(out.with_suffix(".jsonl"), rows), out=out, **given)
    return out


@pytest.fixture(scope="module")
def caches(space, tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    return [capture(space, root / "a", "a", "xx", 12), capture(space, root / "b", "b", "y" * 7, 4)]


@pytest.mark.parametrize(("given", "times"), [(None, (1, 1)), ("0.5,3", (0.5, 3))])
def test_an_epoch_holds_each_cache_by_its_weight(space, caches, tmp_path, given, times):
    report = space.train("eagle3", tmp_path, batch_size=1, cache=caches, cache_weights=given)
    assert report["step"] == 12 * times[0] + 4 * times[1]
    # Each answer ends with <end>.
    assert sum(e["positions"] for e in report["log"]) == 12 * 3 * times[0] + 4 * 8 * times[1]


@pytest.mark.parametrize(("given", "cache"), [("1,1", 1), ("2,1", 0)])
def test_the_draft_vocabulary_counts_every_cache_by_its_weight(
    space, caches, tmp_path, given, cache
):
    """The caches supervise 24 of x and 28 of y."""
    mixed = {"cache": caches, "cache_weights": given, "draft_vocab_size": 1}
    space.train("eagle3", tmp_path, max_steps=0, **mixed)
    assert weights(tmp_path)["d2t"] == speccache.Dataset(caches[cache])[0]["input_ids"][-2]


def test_a_mixed_run_resumes_and_is_evaluated_and_exported(space, caches, tmp_path):
    mixed = {"cache": caches, "cache_weights": "1,2.5", "validation_share": 0.4}
    space.train("dspark", tmp_path / "whole", max_steps=5, **mixed)
    for steps in (2, 5):
        space.train("dspark", tmp_path / "parts", max_steps=steps, **mixed)
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")
    for change, message in [
        ({"cache": caches[::-1]}, "the cache's digest was"),
        ({"cache_weights": "1,2"}, "--cache-weights was 1.0,2.5 and is 1.0,2.0"),
    ]:
        assert (
            message in space.train("dspark", tmp_path / "parts", code=2, **mixed | change)["error"]
        )

    totals = 0
    for cache, weight in zip(caches, (1, 2.5), strict=True):
        answers = space.replay(tmp_path / "whole", cache, limit=12)["answers"]
        assert [a["id"] for a in answers] == list(speccache.Dataset(cache).split(0.4)[1].ids)
        totals += weight * torch.tensor([answer["counts"] for answer in answers]).sum(0)
    validated = read_metrics(tmp_path / "whole")[-1]["acceptance_by_position"]
    assert validated == pytest.approx((totals[1:] / totals[0]).tolist())
    exported = run_json("export", tmp_path / "whole" / "best", tmp_path / "served", "--to", "vllm")
    assert exported["digest"].split(",") == [speccache.Dataset(c).manifest.digest for c in caches]


def test_every_cache_is_checked(space, caches, tmp_path):
    other = save_model(tmp_path / "other", dtype=torch.float32, seed=5)
    for number, (prompt, more, code, message) in enumerate(
        [
            ("c", {"model": other}, 2, "not of one target"),
            ("c", {"layers": "0,1"}, 1, "does not fit"),
            ("c", {"fields": "aux"}, 2, "cache2: "),
            ("~", {}, 1, "occurs in the data"),
        ]
    ):
        second = capture(space, tmp_path / f"cache{number}", prompt, "z", 1, **more)
        given = {"cache": [caches[0], second], "mask_token": "~"}
        assert message in space.train("dspark", tmp_path / "draft", code=code, **given)["error"]
    error = space.train("external", tmp_path / "draft", code=2, cache=[space.cache, caches[0]])
    assert f"{caches[0]} has none" in error["error"]
    assert not (tmp_path / "draft").exists()


def test_a_config_lists_the_caches_and_a_flag_replaces_them_all(caches, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(f"cache: [{caches[0]}, {caches[1]}]\nalgorithm: eagle3\nmax-steps: 0\n")
    for name, more, saved in [
        ("both", [], list(map(str, caches))),
        ("one", ["--cache", caches[1]], str(caches[1])),
    ]:
        run_json("train", "--config", config, "--out", tmp_path / name, *more)
        record = json.loads((tmp_path / name / "training.json").read_text())
        assert record["settings"]["cache"] == saved
