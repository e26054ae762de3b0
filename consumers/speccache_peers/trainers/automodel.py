"""Runs Automodel's EAGLE-3 and DSpark recipes on a cache."""

import functools
from types import SimpleNamespace
from typing import Any

import torch

from speccache import Loader, UsageError
from speccache_peers.trainers.data import (
    DEFAULT_SHARE,
    Cache,
    DataOptions,
    Splits,
    Validation,
    last_as_final,
)
from speccache_peers.trainers.patching import import_peer, replaced


def train_automodel_eagle3(
    cache: Cache | None = None, *, validation: Validation = None, check_target: bool = True
) -> None:
    """Run the EAGLE-3 recipe with this process's command line, on its `cached_target_path`."""
    module = import_peer("nemo_automodel.recipes.llm.train_eagle3")
    base, options = module.TrainEagle3Recipe, DataOptions(cache, validation, check_target)

    class Recipe(base):  # type: ignore[misc,valid-type]
        def setup(self) -> None:
            self._splits = _open(self, options)
            super().setup()
            # A resume restores the checkpoint's vocabulary, and target_probs must follow it.
            self._make_loaders(self._module().selected_token_ids)

        def _setup_cached_target(self, args: Any, target: Any) -> Any:
            backend = import_peer("nemo_automodel.components.speculative.eagle.target")
            layers = args.get("aux_layer_ids", None) or backend.default_eagle3_aux_layer_ids(
                target.num_hidden_layers
            )
            self._splits, _ = self._splits.for_layout(
                "automodel-eagle3", layers, target.hidden_size
            )
            train = self._splits.train
            special = [f"{name}_token_id" for name in ("bos", "eos", "pad", "unk")]
            token_ids, mask = module.load_or_build_eagle3_token_mapping(
                Loader(train.select(()), 64, shuffle=False, max_length=args.seq_length),
                target_vocab_size=target.vocab_size,
                draft_vocab_size=args.get("draft_vocab_size", None),
                special_token_ids=[getattr(self.tokenizer, name, None) for name in special],
                cache_path=args.get("selected_token_ids_path", None),
            )
            self.target_model = self.target_wrapper = None
            self._cached_embed_source = SimpleNamespace(weight=train.head.embedding)
            self._make_loaders(token_ids)
            return token_ids, mask

        def _make_loaders(self, token_ids: torch.Tensor) -> None:
            train, held_out = _loaders(
                self, self._splits, "automodel-eagle3", selected_token_ids=token_ids
            )
            # The recipe's __setattr__ refuses a second loader of the same name.
            self.__dict__.update(train_dataloader=train, val_dataloader=held_out)

        def _forward_batch(self, batch: dict[str, torch.Tensor], *rest: Any) -> Any:
            states = batch["aux_hidden_states"].to(self.compute_dtype)
            return super()._forward_batch(batch | {"aux_hidden_states": states}, *rest)

    with replaced(module, TrainEagle3Recipe=Recipe):
        module.main()


def train_automodel_dspark(
    cache: Cache | None = None, *, validation: Validation = None, check_target: bool = True
) -> None:
    """Run the DSpark recipe with this process's command line, on its `cached_target_path`."""
    module = import_peer("nemo_automodel.recipes.llm.train_dspark")
    base, options = module.TrainDSparkRecipe, DataOptions(cache, validation, check_target)

    class Recipe(base):  # type: ignore[misc,valid-type]
        def setup(self) -> None:
            splits = _open(self, options)
            loaders: list[Loader | None] = []

            def fit(_path: str, _manifest: None, target: Any, ids: list[int], **_: Any) -> None:
                layers = last_as_final(ids, target.num_hidden_layers)
                chosen, _collate = splits.for_layout("automodel-dspark", layers, target.hidden_size)
                loaders.extend(_loaders(self, chosen, "automodel-dspark"))

            def weights(_path: str) -> list[SimpleNamespace]:
                head = splits.train.select(()).head
                return [SimpleNamespace(weight=weight) for weight in (head.embedding, head.weight)]

            with replaced(
                module,
                read_manifest=lambda path: None,
                _validate_cached_dspark_manifest=fit,
                ensure_supervision_options_match=lambda *_, **__: None,
                read_target_weight_modules=weights,
                build_cached_dspark_dataloader=lambda **_: loaders[0],
            ):
                super().setup()
            self.val_dataloader = loaders[1]

    with replaced(module, TrainDSparkRecipe=Recipe):
        module.main()


def _open(recipe: Any, options: DataOptions) -> Splits:
    args = recipe.cfg.recipe_args
    for name in ("mask_reasoning_content", "mask_generation_prompt"):
        if args.get(name, False):
            raise UsageError(
                f"recipe_args.{name} cannot apply: a cache's loss masks are fixed by its capture. "
                "Leave it out."
            )
    path = args.get("cached_target_path", None)
    splits = options.open(path, args.target_model_name_or_path, DEFAULT_SHARE)
    # Without this setting, the recipe would load the target and ignore the cache.
    args.cached_target_path = path or "speccache"
    return splits


def _loaders(
    recipe: Any, splits: Splits, layout: str, **options: Any
) -> tuple[Loader, Loader | None]:
    args = recipe.cfg.recipe_args
    load = functools.partial(
        Loader,
        batch_size=args.micro_batch_size,
        max_length=args.seq_length,
        layout=layout,
        layout_options=options,
        device=recipe.device,
    )
    return splits.loaders(load, int(args.get("shuffle_seed", 42)))
