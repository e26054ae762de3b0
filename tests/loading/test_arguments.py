"""Numbers that are huge or not whole give a result or one of our errors."""

import sys

import pytest
import torch

import speccache
from speccache import CaptureSettings, Loader, SpeccacheError, UsageError
from speccache_objectives import DraftVocabulary, map_chunks
from tests.support.batches import NUMBERED, epoch_of, flat

SIZES = ("batch_size", "max_length", "max_tokens", "prefetch")


@pytest.mark.parametrize("name", SIZES)
def test_maxsize_means_no_limit(dataset, name):
    assert flat(epoch_of(Loader(dataset, shuffle=False, **{name: sys.maxsize}))) == list(
        range(len(NUMBERED))
    )


@pytest.mark.parametrize(
    "options",
    [
        *({name: 10**30} for name in (*SIZES, "threads", "device")),
        {"rank": 0, "world_size": 10**12},
        {"cp_size": 10**30, "max_tokens": 100},
        *({"weights": {"a": weight}} for weight in (1e12, 1e308, 10**400, float("nan"))),
        *({"layout": "modelopt", "max_length": length} for length in (10**17, sys.maxsize)),
    ],
    ids=lambda options: str(options)[:40],
)
def test_a_huge_argument_is_refused(dataset, options):
    with pytest.raises(SpeccacheError):
        next(iter(Loader(dataset, **options)))


@pytest.mark.parametrize("number", [4.0, 10**30])
def test_sizes_beside_the_loader(dataset, number):
    for call in (
        lambda: DraftVocabulary.from_cache(dataset, number),
        lambda: DraftVocabulary(torch.arange(3), number),
        lambda: map_chunks(lambda rows: (rows,), torch.zeros(5, 2), chunk_tokens=number),
        lambda: speccache.pack([dataset[0]], cp_size=number),
    ):
        with pytest.raises(UsageError, match=r"size|chunk_tokens"):
            call()


@pytest.mark.parametrize("name", ["limit", "shard_tokens", "max_bytes"])
def test_a_huge_capture_setting_is_refused(name):
    with pytest.raises(UsageError, match=name.replace("_", "-")):
        CaptureSettings.parse({"model": "m", "data": "d", "out": "o", name: "9" * 400})
