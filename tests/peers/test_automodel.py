"""The `main` of Automodel's two recipes on a cache."""

import sys
from types import SimpleNamespace

import pytest
import torch
import yaml

import speccache
from speccache import PreflightError, UsageError
from speccache_peers.trainers import train_automodel_dspark, train_automodel_eagle3
from tests.peers.runs import SHARE, Preempted, assert_learns, assert_same_tensors, sides, unpadded

pytestmark = pytest.mark.peers
EAGLE3 = {"draft_vocab_size": 16, "ttt_steps": 2}
DSPARK = {
    "target_layer_ids": [1, 7],
    "draft_num_hidden_layers": 1,
    "block_size": 4,
    "num_anchors": 8,
    "markov_rank": 8,
    "mask_token_id": 271,
}


@pytest.fixture
def run(model, float32_cache, monkeypatch, tmp_path):
    from nemo_automodel.recipes.llm.train_dspark import TrainDSparkRecipe
    from nemo_automodel.recipes.llm.train_eagle3 import TrainEagle3Recipe

    bases = {train_automodel_dspark: TrainDSparkRecipe, train_automodel_eagle3: TrainEagle3Recipe}
    forwards = {train: base._forward_batch for train, base in bases.items()}

    def run(train, folder, arguments, stop_at=None, **options):
        seen = SimpleNamespace(train=[], validation=[], losses=[])

        def record(recipe, batch, *rest):
            seen.recipe, is_training = recipe, recipe.trainer_module.training
            if is_training and len(seen.train) == stop_at:
                raise Preempted
            (seen.train if is_training else seen.validation).append(batch)
            metrics = forwards[train](recipe, batch, *rest)
            seen.losses += [metrics.loss.item()] if is_training else []
            return metrics

        common = {
            "target_model_name_or_path": str(model),
            "cached_target_path": str(float32_cache),
            "output_dir": str(tmp_path / folder),
            "seq_length": 96,
            "micro_batch_size": 4,
            "num_epochs": 2,
            "save_checkpoint_every_epoch": True,
        }
        config = {
            "recipe_args": common | arguments,
            "optimizer": {"lr": 0.01},
            "dist_env": {"backend": "gloo"},
            "checkpoint": {"checkpoint_dir": str(tmp_path / folder), "save_consolidated": True},
        }
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
        monkeypatch.setattr(sys, "argv", ["train.py", "-c", str(tmp_path / "run.yaml")])
        monkeypatch.setattr(bases[train], "_forward_batch", record)
        torch.manual_seed(0)
        try:
            train(**{"validation": SHARE} | options)
        except Preempted:
            assert stop_at is not None
        return seen

    return run


def assert_resumed_and_loads(rest, whole, folder):
    weights = whole.recipe.draft_model.state_dict()
    assert_same_tensors(rest.recipe.draft_model.state_dict(), weights)
    # The checkpoint for serving has the target's dtype.
    draft = type(whole.recipe.draft_model).from_pretrained(folder / "LATEST/model/consolidated")
    loaded = draft.state_dict()
    assert_same_tensors(loaded, {name: t.to(loaded[name].dtype) for name, t in weights.items()})


def test_eagle3_validates_and_resumes_to_the_same_weights(run, float32_cache, tmp_path):
    arguments = EAGLE3 | {"num_epochs": 5}
    whole = run(train_automodel_eagle3, "whole", arguments)
    # EAGLE-3's rows start at the second token.
    train, held_out = ([row[1:] for row in side] for side in sides(float32_cache))
    assert unpadded(batch["input_ids"] for batch in whole.train) == sorted(train * 5)
    assert unpadded(batch["input_ids"] for batch in whole.validation) == sorted(held_out * 5)
    steps = len(whole.train) // 5
    assert_learns(whole.losses, steps)
    assert (tmp_path / "whole" / "LOWEST_VAL").exists()
    run(train_automodel_eagle3, "parts", arguments, stop_at=3 * steps + 1)
    rest = run(train_automodel_eagle3, "parts", arguments)
    assert len(rest.train) == 2 * steps
    assert_resumed_and_loads(rest, whole, tmp_path / "parts")


def test_eagle3_keeps_its_vocabulary_when_it_resumes_on_other_samples(run, float32_cache):
    dataset = speccache.Dataset(float32_cache)
    one, others = dataset.subset([0]), dataset.subset(slice(1, None))
    first = run(train_automodel_eagle3, "out", EAGLE3, stop_at=1, cache=one, validation=0)
    token_ids = first.recipe._module().selected_token_ids
    no_path = EAGLE3 | {"cached_target_path": None}
    fresh = run(train_automodel_eagle3, "new", no_path, stop_at=0, cache=others, validation=0)
    assert not torch.equal(fresh.recipe._module().selected_token_ids, token_ids)
    batch = run(train_automodel_eagle3, "out", EAGLE3, cache=others, validation=one).validation[0]
    expected = dataset.logits(one[0]["last_hidden"])[1:, token_ids].softmax(-1)
    torch.testing.assert_close(batch["target_probs"][0, : len(expected)], expected)


def test_dspark_validates_and_resumes_to_the_same_weights(run, float32_cache, tmp_path, dense_flex):
    whole = run(train_automodel_dspark, "whole", DSPARK)
    train, held_out = sides(float32_cache)
    assert unpadded(batch["input_ids"] for batch in whole.train) == sorted(train * 2)
    assert unpadded(batch["input_ids"] for batch in whole.validation) == sorted(held_out * 2)
    # The recipe's layer 7, the last, is the state after the final norm.
    batch = whole.train[0]
    assert torch.equal(batch["target_hidden_states"][..., 32:], batch["target_last_hidden_states"])
    steps = len(whole.train) // 2
    run(train_automodel_dspark, "parts", DSPARK, stop_at=steps + 1)
    rest = run(train_automodel_dspark, "parts", DSPARK)
    assert len(rest.train) == steps
    assert_resumed_and_loads(rest, whole, tmp_path / "parts")


@pytest.fixture
def dense_flex(monkeypatch):
    """Flex attention has no backward pass on a CPU, so give its mask to plain attention."""
    from torch.nn.attention.flex_attention import create_mask
    from transformers.integrations import flex_attention

    def attend(query, key, value, *, block_mask, scale, **_):
        mask = create_mask(block_mask.mask_mod, len(query), 1, query.shape[2], key.shape[2], "cpu")
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=True
        )

    monkeypatch.setattr(flex_attention, "compile_friendly_flex_attention", attend)


def test_wrong_runs_are_refused(run, other_model):
    with pytest.raises(PreflightError, match="weights files differ"):
        run(train_automodel_dspark, "out", DSPARK | {"target_model_name_or_path": str(other_model)})
    with pytest.raises(UsageError, match="mask_reasoning_content cannot apply"):
        run(train_automodel_eagle3, "out", EAGLE3 | {"mask_reasoning_content": True})
