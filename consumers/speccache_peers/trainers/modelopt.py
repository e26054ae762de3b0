"""Runs ModelOpt's speculative-decoding script on a cache."""

from typing import Any

from speccache import UsageError
from speccache.plugin import Rank
from speccache_peers.trainers.data import (
    DEFAULT_SHARE,
    Cache,
    DataOptions,
    Validation,
    last_as_final,
)
from speccache_peers.trainers.patching import import_peer, replaced


def train_modelopt(
    script: Any,
    cache: Cache | None = None,
    *,
    validation: Validation = None,
    check_target: bool = True,
) -> None:
    """Run `script`, the module `main` of ModelOpt's example, with this process's command line."""
    plain, own_load = import_peer("transformers").Trainer, script.load_recipe
    recipes = []

    def load_recipe(*arguments: Any, **options: Any) -> Any:
        recipes.append(own_load(*arguments, **options))
        return recipes[-1]

    class Trainer(script.EagleTrainerWithAccLog):  # type: ignore[misc]
        def __init__(self, *, model: Any, **settings: Any) -> None:
            data = modelopt_data_module(
                model, recipes[-1], cache, validation=validation, check_target=check_target
            )
            super().__init__(model=model, **settings, **data)

        def compute_loss(self, model: Any, *arguments: Any, **options: Any) -> Any:
            if not options.get("return_outputs"):
                return super().compute_loss(model, *arguments, **options)
            # The script's method fails on this option, which every evaluation gives.
            return plain.compute_loss(self, model, *arguments, return_outputs=True)

    with replaced(
        script,
        load_recipe=load_recipe,
        make_speculative_data_module=lambda *_, **__: {},
        EagleTrainerWithAccLog=Trainer,
    ):
        script.train()


def modelopt_data_module(
    model: Any,
    recipe: Any,
    cache: Cache | None = None,
    *,
    validation: Validation = None,
    check_target: bool = True,
) -> dict[str, Any]:
    """Return the `Trainer`'s data arguments for the converted model and its recipe.

    The cache is at the recipe's `data.offline_data_path` or `data.sparse_data_path`.
    """
    data, training = recipe.data, recipe.training
    if data.mode not in ("offline", "sparse"):
        raise UsageError("The recipe is not offline. Set data.offline_data_path to the cache.")
    if getattr(training, "remove_unused_columns", True):
        raise UsageError(
            "The Trainer would drop the hidden states. Set training.remove_unused_columns to false."
        )
    for name in ("sample_size", "sparse_source_weights"):
        if getattr(data, name, None) not in (None, -1):
            raise UsageError(
                f"speccache does not apply data.{name}. Leave it out, and give a view from "
                "Dataset.subset as `cache`."
            )
    evaluates = getattr(training, "eval_strategy", "no") != "no"
    if evaluates and hasattr(model, "dflash_config"):
        raise UsageError(
            "ModelOpt cannot evaluate an offline DFlash draft. Leave out training.eval_strategy."
        )
    splits = DataOptions(cache, validation, check_target).open(
        data.offline_data_path or data.sparse_data_path,
        recipe.model.model_name_or_path,
        DEFAULT_SHARE if evaluates else 0,
    )
    if evaluates != (splits.validation is not None):
        raise UsageError(
            "`validation` and the recipe disagree on whether to validate. To validate, set "
            "training.eval_strategy. Otherwise leave out both."
        )
    if splits.validation is not None and getattr(training, "dataloader_drop_last", False):
        step = getattr(training, "per_device_eval_batch_size", 8) * Rank.find().world_size
        if len(splits.validation) < step:
            raise UsageError(
                f"The Trainer would drop all {len(splits.validation):,} validation samples, since "
                f"they do not fill a step of {step:,}. Lower training.per_device_eval_batch_size, "
                "or raise `validation`."
            )
    length = training.training_seq_len
    if data.mode == "sparse":
        splits, collate = splits.for_layout("modelopt-sparse", None, None, max_length=length)
    else:
        config = model.config.get_text_config()
        depth = getattr(model.config, "num_orig_hidden_layers", None) or config.num_hidden_layers
        splits, collate = splits.for_layout(
            "modelopt",
            last_as_final(_layer_ids(model), depth),
            config.hidden_size,
            max_length=length,
            answer_only_loss=training.answer_only_loss,
            aux_hidden_states_optional=True,
        )
    return {
        "train_dataset": splits.train,
        "eval_dataset": splits.validation,
        "data_collator": collate,
    }


def _layer_ids(model: Any) -> list[int]:
    """EAGLE-1 and a standalone draft take none."""
    if hasattr(model, "dflash_config"):
        return list(model.target_layer_ids)
    if (eagle := getattr(model, "eagle_config", None)) and eagle.use_aux_hidden_state:
        # Its hooks collect the layers in the order in which they run.
        return sorted(eagle.eagle_aux_hidden_state_layer_ids)
    return []
