"""A test kit for the authors of producers."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from speccache.capturing.producer import Producer
from speccache.capturing.run import produce
from speccache.checks.compare import diff
from speccache.checks.validation import validate
from speccache.reporting import Reporter
from speccache.writing.prompts import Prompt
from speccache.writing.writer import Writer

__all__ = ["check_producer"]

# One token, two, an odd few, and more than one chunk.
_LENGTHS = (1, 2, 7, 33, 300)


def check_producer(make_producer: Callable[[], Producer], folder: str | os.PathLike[str]) -> None:
    """Raise AssertionError unless the producer makes valid caches that resume to equal values.

    It captures seeded random prompts twice under `folder`: once in one go, and once with a new
    producer for every shard, as after an interruption.
    """
    whole, resumed = Path(folder, "whole"), Path(folder, "resumed")
    _capture(make_producer(), whole)
    _capture(make_producer(), resumed)
    for shard in sorted(resumed.glob("shards/*"), reverse=True):
        for derived in (shard, resumed / "manifest.json", resumed / "index.arrow"):
            derived.unlink()
        _capture(make_producer(), resumed)
    if problems := validate(whole).problems:
        raise AssertionError(f"The producer's cache is invalid: {problems[0]}")
    if differences := diff(whole, resumed).differences:
        raise AssertionError(
            f"The producer's values depend on more than the batch: {differences[0]}"
        )


def _capture(producer: Producer, folder: Path) -> None:
    target = producer.recipe.target
    if target is None:
        raise AssertionError("The producer's recipe must describe its target.")
    random = np.random.default_rng(0)
    prompts = []
    for wanted in _LENGTHS:
        length = min(wanted, target.context_length or wanted)
        ids = random.integers(0, target.vocab_size, length)
        prompts.append(Prompt(f"length-{wanted}", ids, np.arange(length) >= length // 2))
    with Writer(folder, prompts, producer.recipe, shard_tokens=40, max_reject_rate=0) as writer:
        produce(producer, writer, Reporter())
