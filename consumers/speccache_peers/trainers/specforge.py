"""Runs `specforge train` on a cache.

SpecForge lists feature files and loads each by its path. Here a path is a split's name and a
sample's index, so its own sampler, resume and evaluation work unchanged.
"""

import warnings
from typing import Any

import torch

from speccache import Dataset, UsageError
from speccache_objectives import DraftVocabulary
from speccache_peers.trainers.data import DEFAULT_SHARE, Cache, DataOptions, Splits, Validation
from speccache_peers.trainers.patching import import_peer, replaced


def train_specforge(
    cache: Cache | None = None, *, validation: Validation = None, check_target: bool = True
) -> None:
    """Run `specforge` with this process's command line, on `data.hidden_states_path`."""
    cli, launch = import_peer("specforge.cli"), import_peer("specforge.launch")
    assembly = import_peer("specforge.training.assembly")
    own_run, own_runtime = assembly.build_training_run, launch.build_offline_runtime
    features = _Features(DataOptions(cache, validation, check_target))

    def build_run(config: Any, *, algorithm: Any) -> Any:
        features.open(config, algorithm)
        return own_run(config, algorithm=algorithm)

    def build_runtime(**settings: Any) -> Any:
        held_out = settings["eval_hidden_states_path"] and "validation"
        paths = {"hidden_states_path": "train", "eval_hidden_states_path": held_out}
        return own_runtime(**settings | paths)

    with (
        replaced(import_peer("specforge.launch_plan"), run_commands=_refuse_child_processes),
        replaced(
            assembly, build_training_run=build_run, _ensure_offline_vocab_mapping=features.fit_draft
        ),
        replaced(launch, build_offline_runtime=build_runtime),
        replaced(
            import_peer("specforge.runtime.data_plane.offline_reader"),
            list_feature_files=features.paths,
            load_feature_file=features.load,
        ),
        replaced(
            import_peer("specforge.runtime.data_plane.feature_store"),
            load_feature_file=features.load,
        ),
    ):
        if status := cli.main():
            raise SystemExit(status)


def _refuse_child_processes(plan: Any) -> None:
    raise UsageError(
        "With this config SpecForge starts processes of its own, which could not read the cache. "
        "Start this script with torchrun, on as many ranks as deployment.trainer names."
    )


class _Features:
    """Serves a cache's samples as the contents of SpecForge's feature files."""

    _splits: Splits

    def __init__(self, options: DataOptions) -> None:
        self._options = options

    def open(self, config: Any, algorithm: Any) -> None:
        if config.mode != "offline" or config.deployment.mode == "disaggregated":
            raise UsageError(
                "speccache feeds SpecForge's colocated offline training. Set "
                "data.hidden_states_path, and leave out deployment.mode."
            )
        path, eval_path = config.data.hidden_states_path, config.data.eval_hidden_states_path
        default = DEFAULT_SHARE if eval_path == path else eval_path or 0
        self._splits = self._options.open(path, config.model.target_model_path, default)
        if bool(eval_path) != (self._splits.validation is not None):
            raise UsageError(
                "`validation` and the config disagree on whether to validate. To validate, set "
                "training.eval_interval, and data.eval_hidden_states_path to the cache. Otherwise "
                "leave out all three."
            )
        self._schema = algorithm.providers.offline_for(config.model.input_modality).capture_layout
        self._dtype = getattr(torch, config.model.torch_dtype)

    def fit_draft(self, config: Any, bundle: Any, algorithm: Any) -> None:
        """Select the draft's layers and the samples that it can train on, and its vocabulary."""
        model, draft = algorithm.providers.model, bundle.draft_model
        target = import_peer("specforge.modeling.target.target_utils").load_target_config(
            config.model.target_model_path,
            cache_dir=config.model.cache_dir,
            trust_remote_code=config.model.trust_remote_code,
        )
        layers = model.resolve_capture_layers(config, bundle.draft_config, target)
        layout = f"specforge-{self._schema.capture_method}"
        (train, held_out), _ = self._splits.for_layout(layout, layers, bundle.target_hidden_size)
        if is_usable := model.loss_mask_filter:
            train = _usable(train, is_usable, config.data.max_length)
            held_out = held_out and _usable(held_out, is_usable, config.data.max_length)
        self._splits = Splits(train, held_out)
        is_smaller = bundle.draft_vocab_size != bundle.target_vocab_size
        if is_smaller and hasattr(draft, "d2t") and not config.model.vocab_mapping_path:
            vocabulary = DraftVocabulary.from_cache(train, bundle.draft_vocab_size)
            draft.d2t.copy_(vocabulary.d2t)
            draft.t2d.copy_(vocabulary.t2d)
            draft.vocab_mapping_loaded = True

    def paths(self, split: str) -> list[str]:
        return [f"{split}/{index}" for index in range(len(getattr(self._splits, split)))]

    def load(self, path: str) -> Any:
        split, index = path.split("/")
        sample = getattr(self._splits, split)[int(index)]
        sources = {
            "input_ids": sample["input_ids"],
            "loss_mask": sample["loss_mask"].long(),
            "aux_hidden_states": sample["aux_hidden"].flatten(1)[None].to(self._dtype),
        }
        if "last_hidden" in sample:
            sources["last_hidden_states"] = sample["last_hidden"][None].to(self._dtype)
        return self._schema.materialize(sources)


def _usable(dataset: Dataset, is_usable: Any, max_length: int) -> Dataset:
    """Leave out what SpecForge's own capture does: such a sample would end the run at its step."""
    masks = dataset.select(())
    keep = [is_usable(masks.read(n, 0, max_length)["loss_mask"]) for n in range(len(masks))]
    cause = f"no two adjacent supervised tokens within data.max_length ({max_length:,})"
    if not any(keep):
        raise UsageError(f"All {len(keep):,} samples of a split have {cause}. Raise that length.")
    if dropped := keep.count(False):
        warnings.warn(f"Left out {dropped:,} of {len(keep):,} samples with {cause}.", stacklevel=2)
    return dataset.subset(keep)
