"""Read a cache as a trainer would: `python examples/read_batches.py CACHE`."""

import itertools
import sys

import speccache


def main(path: str) -> None:
    dataset = speccache.Dataset(path)
    loader = speccache.Loader(dataset, batch_size=4)
    for batch in itertools.islice(loader, 3):
        # Row t predicts token t+1, so it counts where token t+1 is supervised.
        supervised = batch["loss_mask"][:, 1:]
        logits = dataset.logits(batch["last_hidden"][:, :-1][supervised])
        hits = logits.argmax(-1) == batch["input_ids"][:, 1:][supervised]
        print(
            f"aux_hidden {tuple(batch['aux_hidden'].shape)}: the target's best guess is right "
            f"for {hits.float().mean():.0%} of {len(hits)} supervised tokens"
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
