"""The transformers Trainer: `python examples/train_transformers.py CACHE OUT [CHECKPOINT]`."""

import sys
from typing import Any

import torch
from tiny_draft import TinyDraft
from transformers import Trainer, TrainingArguments

import speccache


class CacheTrainer(Trainer):
    def get_train_dataloader(self) -> Any:
        # Not passed through accelerate, which would shard each rank's batches a second time.
        assert isinstance(self.train_dataset, speccache.Dataset)
        return speccache.Loader(
            self.train_dataset,
            batch_size=self.args.train_batch_size,
            seed=self.args.seed,
            rank=self.args.process_index,
            world_size=self.args.world_size,
            device=self.args.device,
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        # The Trainer saves its own position, so the Loader's is derived from that.
        samples = num_batches * self.args.train_batch_size * self.args.world_size
        position = {"epoch": int(self.state.epoch or 0), "samples_done": samples}
        dataloader.load_state_dict(dataloader.state_dict() | position)
        return dataloader


def main(cache: str, out: str, checkpoint: str | None = None) -> None:
    torch.manual_seed(0)
    dataset = speccache.Dataset(cache, fields=["aux_hidden", "last_hidden"])
    arguments = TrainingArguments(
        out,
        per_device_train_batch_size=4,
        num_train_epochs=3,
        learning_rate=1e-3,
        logging_strategy="epoch",
        save_steps=5,
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = CacheTrainer(TinyDraft(dataset), arguments, train_dataset=dataset)
    # TinyDraft's loss is a batch's mean, which the Trainer must scale when it accumulates.
    trainer.model_accepts_loss_kwargs = False
    trainer.train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
