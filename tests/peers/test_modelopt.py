"""ModelOpt's recipes and drafts in the transformers Trainer. Its script is not in its package."""

from types import ModuleType

import pytest
import torch
import transformers

import speccache
from speccache import PreflightError, UsageError
from speccache_peers.trainers import modelopt_data_module, train_modelopt
from tests.peers.runs import (
    SHARE,
    assert_learns,
    assert_same_tensors,
    most_frequent,
    sides,
    token_rows,
)
from tests.support.docs import code_blocks

pytestmark = pytest.mark.peers
SMALL = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
EAGLE3 = SMALL | {"use_aux_hidden_state": True, "_attn_implementation": "eager"}


def load(name, model, *overrides):
    from modelopt.recipe import load_recipe

    given = [f"model.model_name_or_path={model}", "training.training_seq_len=64", *overrides]
    return load_recipe(f"general/speculative_decoding/{name}", overrides=given)


def converted(model, kind, config):
    import modelopt.torch.speculative as mtsp
    from modelopt.torch.speculative.utils import load_vlm_or_llm

    target = load_vlm_or_llm(str(model), use_offline_training=True, dtype=torch.float32)
    return mtsp.convert(target, [(kind, config)])


def stand_in_script(recipe, model, arguments, checkpoint):
    """Has the names of the example's main.py that the adapter uses."""

    class TrainingOnly(transformers.Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            return model(**inputs).loss

    def train():
        data = script.make_speculative_data_module(None, script.load_recipe("path").data)
        script.trainer = script.EagleTrainerWithAccLog(model=model, args=arguments, **data)
        script.trainer.train(resume_from_checkpoint=checkpoint)
        script.trainer.save_model()

    script = ModuleType("main")
    script.load_recipe, script.make_speculative_data_module = lambda path: recipe, None
    script.EagleTrainerWithAccLog, script.train = TrainingOnly, train
    return script


def test_eagle3_validates_and_resumes_to_the_same_weights(model, float32_cache, tmp_path):
    import modelopt.torch.opt as mto
    from modelopt.torch.speculative.utils import load_vlm_or_llm, patch_transformers5_params_loading

    mto.enable_huggingface_checkpointing()
    flags = [f"data.offline_data_path={float32_cache}", "training.eval_strategy=epoch"]
    with pytest.raises(UsageError, match="would drop all"):
        modelopt_data_module(None, load("eagle3", model, *flags), validation=SHARE)
    recipe = load("eagle3", model, *flags, "training.per_device_eval_batch_size=2")
    config = recipe.eagle.model_dump() | {"eagle_use_torch_compile": False, "eagle_ttt_steps": 2}
    config["eagle_architecture_config"] = EAGLE3

    def train(target, folder, checkpoint=None):
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            per_device_train_batch_size=3,
            num_train_epochs=24,
            learning_rate=0.01,
            logging_steps=1,
            save_steps=43,
            eval_strategy="epoch",
            remove_unused_columns=False,
            use_cpu=True,
        )
        script = stand_in_script(recipe, target, arguments, checkpoint)
        train_modelopt(script, validation=SHARE)
        trainer = script.trainer
        found = [token_rows(side) for side in (trainer.train_dataset, trainer.eval_dataset)]
        assert found == sides(float32_cache)
        return trainer.state.log_history

    whole = converted(model, "eagle", config)
    logs = train(whole, "whole")
    losses = [log["loss"] for log in logs if "loss" in log]
    assert_learns(losses, len(losses) // 24)
    assert sum("eval_loss" in log for log in logs) == 24
    checkpoint = str(tmp_path / "whole" / "checkpoint-43")
    with patch_transformers5_params_loading():
        saved = load_vlm_or_llm(checkpoint, dtype="auto")
    train(saved, "rest", checkpoint)
    resumed = load_vlm_or_llm(str(tmp_path / "rest"), dtype="auto")
    assert_same_tensors(resumed.eagle_module.state_dict(), whole.eagle_module.state_dict())


def test_the_manuals_d2t_file_loads(model, float32_cache, tmp_path, monkeypatch):
    (block,) = [block for block in code_blocks("docs/trainers.md", "python") if "d2t.pt" in block]
    monkeypatch.chdir(tmp_path)
    train, _ = speccache.Dataset(float32_cache).split(SHARE, seed=0)
    exec(block.replace("32000", "64"), {"train": train})
    draft = EAGLE3 | {"draft_vocab_size": 64}
    config = {"eagle_offline": True, "eagle_architecture_config": draft}
    target = converted(model, "eagle", config | {"eagle_use_torch_compile": False})
    target.load_draft_vocab_cache(target, "d2t.pt")
    assert (target.eagle_module.d2t + torch.arange(64)).tolist() == most_frequent(float32_cache, 64)


def test_dflash_gets_its_layers_and_cannot_validate(model, float32_cache):
    flags = [f"data.offline_data_path={float32_cache}", "dflash.dflash_mask_token_id=271"]
    recipe = load("dflash", model, *flags)
    draft = SMALL | {"num_hidden_layers": 2, "target_layer_ids": [1, 4], "head_dim": 8}
    config = recipe.dflash.model_dump() | {"dflash_architecture_config": draft}
    target = converted(model, "dflash", config | {"dflash_use_torch_compile": False}).train()
    data = modelopt_data_module(target, recipe)
    assert (data["train_dataset"].layers, data["eval_dataset"]) == ((1, 4), None)
    assert target(**data["data_collator"]([data["train_dataset"][0]])).loss > 0
    with pytest.raises(UsageError, match="cannot evaluate an offline DFlash"):
        modelopt_data_module(target, load("dflash", model, *flags, "training.eval_strategy=epoch"))


def test_a_sparse_recipe_gets_the_policy(model, other_model, cache):
    flags = [f"data.sparse_data_path={cache}", f"draft_model_name_or_path={other_model}"]
    data = modelopt_data_module(None, load("external_draft", model, *flags))
    batch = data["data_collator"]([data["train_dataset"][0]])
    sample = speccache.Dataset(cache)[0]
    first = int(sample["loss_mask"].nonzero()[0])
    assert batch["teacher_topk_tok"][0, first].tolist() == sample["topk_ids"][first - 1].tolist()
    with pytest.raises(PreflightError, match="weights files differ"):
        modelopt_data_module(None, load("external_draft", other_model, *flags))
    with pytest.raises(UsageError, match=r"does not apply data\.sample_size"):
        modelopt_data_module(None, load("external_draft", model, *flags, "data.sample_size=3"))
