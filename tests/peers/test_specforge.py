"""`specforge train` and `specforge export` on a cache."""

import functools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import speccache
from speccache import PreflightError, UsageError
from speccache_peers.trainers import train_specforge
from tests.peers.runs import (
    SHARE,
    Preempted,
    assert_learns,
    assert_same_tensors,
    most_frequent,
    sides,
    unpadded,
)

pytestmark = pytest.mark.peers
BLOCKS = {"block_size": 4, "num_target_layers": 8, "layer_types": ["full_attention"]}
LAYERS = {"target_layer_ids": [1, 3, 4], "mask_token_id": 271}
DRAFTS = {
    "dflash": BLOCKS | {"architectures": ["DFlashDraftModel"], "dflash_config": LAYERS},
    "dspark": BLOCKS
    | {
        "architectures": ["DSparkDraftModel"],
        "dflash_config": LAYERS | {"projector_type": "dspark", "markov_rank": 8},
    },
    "eagle3": {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "draft_vocab_size": 64,
        "layer_types": None,
    },
}


def soft_cross_entropy(logits, target, mask):
    return -(mask * target * logits.float().log_softmax(-1)).sum(-1).mean()


@pytest.fixture
def run(model, float32_cache, monkeypatch, tmp_path):
    # EAGLE-3's loss is a Triton kernel.
    loss = SimpleNamespace(LogSoftmaxLoss=SimpleNamespace(apply=soft_cross_entropy))
    monkeypatch.setitem(sys.modules, "specforge.core.loss", loss)
    from specforge.runtime.data_plane import FeatureDataLoader
    from specforge.training import assembly

    own_batch = FeatureDataLoader._make_batch

    def run(strategy, folder, *overrides, stop_at=None, validation=SHARE, **model_settings):
        seen = SimpleNamespace(train=[], validation=[], logs=[])

        def record(loader, refs):
            if loader.drop_last and len(seen.train) == stop_at:
                raise Preempted
            batch = own_batch(loader, refs)
            (seen.train if loader.drop_last else seen.validation).append(batch.tensors)
            return batch

        draft = json.loads((model / "config.json").read_text()) | DRAFTS[strategy]
        draft |= {"num_hidden_layers": 1, "tie_word_embeddings": False}
        (tmp_path / "draft.json").write_text(json.dumps(draft))
        config = {
            "model": {
                "target_model_path": str(model),
                "draft_model_config": str(tmp_path / "draft.json"),
                "torch_dtype": "float32",
                "lm_head_key": "model.embed_tokens.weight",
                **model_settings,
            },
            "data": {
                "hidden_states_path": str(float32_cache),
                "eval_hidden_states_path": str(float32_cache),
                "cache_dir": str(tmp_path / "scratch"),
                "dataloader_num_workers": 0,
            },
            "training": {
                "strategy": strategy,
                "attention_backend": "sdpa",
                "fsdp_sharding": "NO_SHARD",
                "batch_size": 1,
                "learning_rate": 0.01,
                "num_epochs": 1,
                "ttt_length": 2,
                "log_interval": 1,
                "eval_interval": len(sides(float32_cache)[0]),
            },
            "run_id": "test",
            "output_dir": str(tmp_path / folder),
        }
        (tmp_path / "run.json").write_text(json.dumps(config))
        command = ["specforge", "train", "-c", str(tmp_path / "run.json"), *overrides]
        monkeypatch.setattr(sys, "argv", command)
        monkeypatch.setattr(FeatureDataLoader, "_make_batch", record)
        monkeypatch.setattr(assembly, "_logger", lambda metrics, step: seen.logs.append(metrics))
        try:
            train_specforge(validation=validation)
        except Preempted:
            assert stop_at is not None
        return seen

    return run


def exported(folder, to="hf"):
    from specforge import cli

    flags = ["--checkpoint", folder / "test-latest", "--output-dir", folder / "export"]
    flags += ["--draft-config", folder.parent / "draft.json"]
    assert cli.main(["export", "--to", to, *map(str, flags)]) == 0
    return load_file(folder / "export" / "model.safetensors")


def test_dflash_validates_resumes_to_the_same_weights_and_exports(run, float32_cache, tmp_path):
    from specforge.modeling.draft.dflash import DFlashDraftModel

    train, held_out = sides(float32_cache)
    flags = ["training.num_epochs=4", "training.save_interval=5"]
    whole = run("dflash", "whole", *flags)
    assert unpadded(batch["input_ids"] for batch in whole.train) == sorted(train * 4)
    assert unpadded(batch["input_ids"] for batch in whole.validation) == sorted(held_out * 4)
    losses = [log.get("train/loss", log.get("loss")) for log in whole.logs]
    assert_learns([loss for loss in losses if loss is not None], len(train))
    run("dflash", "parts", *flags, stop_at=16)
    rest = run("dflash", "parts", *flags, f"training.resume_from={tmp_path / 'parts'}")
    assert 0 < len(rest.train) < len(whole.train)
    weights = exported(tmp_path / "whole")
    assert_same_tensors(exported(tmp_path / "parts"), weights)
    draft = DFlashDraftModel.from_pretrained(tmp_path / "parts" / "export", dtype=torch.float32)
    assert_same_tensors(draft.state_dict(), weights)


@pytest.mark.parametrize("strategy", ["dspark", "eagle3"])
def test_the_others_get_their_layouts_batches_and_resume(run, strategy, float32_cache, tmp_path):
    run = functools.partial(run, strategy, torch_dtype="bfloat16")
    seen = run("out")
    _, held_out = speccache.Dataset(float32_cache).split(SHARE, seed=0)
    expected = speccache.Loader(held_out, 1, shuffle=False, layout=f"specforge-{strategy}")
    for found, batch in zip(seen.validation, expected, strict=True):
        cast = {name: t.bfloat16() for name, t in batch.items() if t.is_floating_point()}
        assert_same_tensors(found, batch | cast)
    run("parts", "training.save_interval=3", stop_at=4)
    rest = run("parts", f"training.resume_from={tmp_path / 'parts'}")
    assert len(rest.train) == len(seen.train) - 3
    to = "sglang" if strategy == "eagle3" else "hf"
    weights = exported(tmp_path / "out", to)
    assert_same_tensors(exported(tmp_path / "parts", to), weights)
    if strategy == "eagle3":
        assert (weights["d2t"] + torch.arange(64)).tolist() == most_frequent(float32_cache, 64)


def test_samples_that_would_end_the_run_are_left_out(run, float32_cache):
    train, _ = speccache.Dataset(float32_cache).split(SHARE, seed=0)
    usable = sum(sample["loss_mask"][:24].sum() >= 2 for sample in train)
    with pytest.warns(UserWarning, match=f"Left out {len(train) - usable} of {len(train)}"):
        assert len(run("dflash", "out", "data.max_length=24").train) == usable


def test_wrong_runs_are_refused(run, other_model):
    with pytest.raises(PreflightError, match="weights files differ"):
        run("dflash", "out", f"model.target_model_path={other_model}")
    with pytest.raises(PreflightError, match="the cache lacks 2"):
        run("eagle3", "out", aux_hidden_state_layer_ids=[1, 2, 4])
    with pytest.raises(UsageError, match="disagree on whether to validate"):
        run("dflash", "out", validation=0)


def test_ranks_that_specforge_would_start_itself_are_refused(run):
    with pytest.raises(UsageError, match="Start this script with torchrun"):
        run("dflash", "out", "deployment.trainer.nproc_per_node=2")
