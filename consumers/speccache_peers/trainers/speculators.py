"""Runs `speculators train` on a cache."""

import functools
from argparse import Namespace
from typing import Any

import torch

from speccache import Dataset, Loader, UsageError
from speccache_objectives import DraftVocabulary
from speccache_peers.trainers.data import Cache, DataOptions, Validation
from speccache_peers.trainers.patching import import_peer, replaced


def train_speculators(
    cache: Cache | None = None, *, validation: Validation = None, check_target: bool = True
) -> None:
    """Run `speculators train` with this process's command line, on the cache at `--data-path`."""
    cli = import_peer("speculators.train.cli")
    config = cli.TrainConfig.resolve()
    args = Namespace(**config.flatten())
    if args.speculator_type == "mtp":
        raise UsageError("speccache has no layout for MTP. Choose another --speculator-type.")
    options = DataOptions(cache, validation, check_target)
    splits = options.open(args.data_path, args.verifier_name_or_path, 1 - args.train_data_ratio)
    if args.save_best and splits.validation is None:
        raise UsageError(
            "--save-best saves a checkpoint only after a validation, so this run would save none. "
            "Leave out --save-best, or validation=0."
        )
    own_vocabulary, own_build = cli.parse_vocab_mappings, cli.build_draft_model
    layers: list[int] = []

    def vocabulary(args: Namespace) -> Any:
        if not args.draft_vocab_size or args.d2t_path or args.t2d_path or args.token_freq_path:
            return own_vocabulary(args)
        chosen = DraftVocabulary.from_cache(splits.train, args.draft_vocab_size)
        return chosen.d2t, chosen.t2d, len(chosen)

    def build_draft(*arguments: Any) -> Any:
        draft = own_build(*arguments)
        layers.extend(layer - 1 for layer in draft.target_layer_ids)
        return draft

    def loaders(*, hidden_size: int, preprocess: Any, **_: Any) -> tuple[Loader, Loader | None]:
        layout = "speculators-eagle3" if preprocess else "speculators"
        chosen, _collate = splits.for_layout(layout, layers, hidden_size)
        return chosen.loaders(functools.partial(_loader, args, layout), args.seed)

    with replaced(
        cli,
        parse_vocab_mappings=vocabulary,
        build_draft_model=build_draft,
        create_train_val_loaders=loaders,
    ):
        cli.main(config)


def _loader(args: Namespace, layout: str, dataset: Dataset, **order: Any) -> Loader:
    ranks = import_peer("speculators.train.distributed")
    return _SkippingLoader(
        dataset,
        max_length=args.total_seq_len,
        layout=layout,
        layout_options={"dtype": getattr(torch, args.hidden_states_dtype)},
        group_by_length=True,
        rank=ranks.get_dp_rank(),
        world_size=ranks.get_dp_size(),
        device=ranks.get_local_rank() if torch.cuda.is_available() else None,
        **order,
    )


class _SkippingLoader(Loader):
    """To resume within an epoch, the trainer slices its sampler's batches and assigns the rest."""

    def _generate_batches(self, epoch: int) -> range:
        return range(len(self))

    @property
    def _cached_generated_batches(self) -> tuple[int, range]:
        return self.epoch, range(len(self))

    @_cached_generated_batches.setter
    def _cached_generated_batches(self, remaining: tuple[int, range]) -> None:
        epoch, steps = remaining
        self.set_epoch(epoch, step=steps.start)
