"""Caches whose samples start with their own number, and telling from a batch which it holds."""

import numpy as np

from speccache import Prompt
from tests.support.caches import same_bits

#: Lengths. Sources are "a" for the first 10 samples, "b" for the next 20 and "c" for the rest.
NUMBERED = np.random.default_rng(0).integers(1, 25, 47).tolist()


def source_of(number):
    return "a" if number < 10 else "b" if number < 30 else "c"


def numbered_prompts(lengths, first=0):
    return [
        Prompt(f"s{n}", np.full(length, n), np.arange(length) % 2 == 0, source=source_of(n))
        for n, length in enumerate(lengths, first)
    ]


def numbers_in(batch):
    if "cu_seqlens" in batch:
        return batch["input_ids"][0, batch["cu_seqlens_padded"][:-1].long()].tolist()
    return batch["input_ids"][:, 0].tolist()


def epoch_of(loader):
    return [numbers_in(batch) for batch in loader]


def flat(batches):
    return [number for batch in batches for number in batch]


def assert_same_batch(batch, expected):
    assert list(batch) == list(expected)
    assert [name for name in batch if not same_bits(batch[name], expected[name])] == []
