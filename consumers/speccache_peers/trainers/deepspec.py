"""Makes a DeepSpec trainer read a cache, and validate at each checkpoint."""

from typing import Any
from unittest import mock

import torch

from speccache import Dataset, Loader
from speccache_peers.trainers.data import DEFAULT_SHARE, Cache, DataOptions, Validation
from speccache_peers.trainers.patching import import_peer, replaced


def deepspec_trainer(
    trainer_cls: type,
    cache: Cache | None = None,
    *,
    validation: Validation = None,
    check_target: bool = True,
) -> type:
    """Return a subclass for a config's `trainer_cls`, which reads `data.target_cache_path`."""
    module = import_peer("deepspec.trainer.base_trainer")
    options = DataOptions(cache, validation, check_target)

    class SpeccacheTrainer(trainer_cls):  # type: ignore[misc]
        def __init__(self, local_rank: int, args: Any) -> None:
            target = args.model.target_model_name_or_path
            splits = options.open(args.data.target_cache_path, target, DEFAULT_SHARE)

            def open_cache(**_: Any) -> Dataset:
                draft = self.draft_model
                (train, held_out), collate = splits.for_layout(
                    "deepspec", draft.target_layer_ids, draft.config.hidden_size
                )
                self.data_collator_cls = lambda: collate
                self.val_dataloader = None
                if held_out is not None:
                    size = int(args.train.local_batch_size)
                    self.val_dataloader = Loader(
                        held_out, size, shuffle=False, layout="deepspec", device=self.device
                    )
                return train

            # `open` and `for_layout` make the three checks of validate_train_cache.
            with replaced(module, CacheDataset=open_cache, validate_train_cache=lambda **_: None):
                super().__init__(local_rank, args)

        def save_and_eval_checkpoint(self) -> Any:
            folder = super().save_and_eval_checkpoint()
            if self.val_dataloader is not None:
                _report(_validate(self), self.global_step)
            return folder

    return SpeccacheTrainer


def _validate(trainer: Any) -> dict[str, float]:
    """Return what the trainer's loss logs over all ranks, and leave its state as it was."""
    metrics = import_peer("deepspec.utils.metrics")
    gpus = [trainer.device] if trainer.device.type == "cuda" else []
    trainer.model.eval()
    # The buffer holds the training metrics that are not logged yet.
    with (
        mock.patch.dict(metrics._metrics, clear=True),
        torch.random.fork_rng(gpus),
        torch.no_grad(),
    ):
        # DSpark draws its anchors, and each validation should draw the same.
        torch.default_generator.manual_seed(0)
        torch.cuda.manual_seed(0)
        for batch in trainer.val_dataloader:
            trainer.run_batch(batch | {"input_ids": batch["input_ids"].long()})
        summary = metrics.flush()
    trainer.model.train()
    return {f"val/{name.removeprefix('train/')}": value for name, value in summary.items()}


def _report(summary: dict[str, float], step: int) -> None:
    import_peer("deepspec.utils.training_logger")._write_scalars(summary, global_step=step)
    values = " ".join(f"{name}={value:.4f}" for name, value in summary.items() if "loss" in name)
    import_peer("deepspec.utils").print_on_global_main(f"step={step} {values}")
