"""What the tests of the adapters share."""

from statistics import mean

import torch

import speccache

SHARE = 0.25


class Preempted(Exception):
    """Ends a run between two of its checkpoints."""


def token_rows(dataset):
    return sorted(tuple(sample["input_ids"].tolist()) for sample in dataset)


def sides(cache):
    """Return the token ids of the samples for training, and of those for validation."""
    return [token_rows(side) for side in speccache.Dataset(cache).split(SHARE, seed=0)]


def unpadded(batches):
    """The tokenizer pads with 0, which no sample holds."""
    return sorted(tuple(row[row != 0].tolist()) for batch in batches for row in batch)


def assert_learns(losses, steps_per_epoch):
    first, last = mean(losses[:steps_per_epoch]), mean(losses[-steps_per_epoch:])
    print(f"mean loss of the first epoch {first:.3f}, of the last {last:.3f}")
    assert last < 0.9 * first


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


def most_frequent(cache, size):
    """Return the ids of the training side's most frequent supervised tokens, in ascending order."""
    train, _ = speccache.Dataset(cache).split(SHARE, seed=0)
    tokens = [t for sample in train for t in sample["input_ids"][sample["loss_mask"]].tolist()]
    return sorted(sorted(range(272), key=lambda token: -tokens.count(token))[:size])
