"""Chooses held-out prompts to evaluate on: those that are not in the draft's cache."""

import itertools
import re
from collections.abc import Callable

import numpy as np

from speccache import Prompt, Reporter, SpeccacheError, UsageError
from speccache.plugin import PromptSource, Reject
from speccache_draft.folder import TrainingRecord


def unseen_prompts(
    source: PromptSource,
    data_hash: object,
    record: TrainingRecord | None,
    limit: int,
    reporter: Reporter,
) -> list[Prompt]:
    was_seen = _was_trained_on(record, data_hash, reporter)
    prompts, rejects, seen = list[Prompt](), list[Reject](), 0
    for row in itertools.takewhile(lambda _: len(prompts) < limit, source.read(reporter)):
        if isinstance(row, Reject):
            rejects.append(row)
        elif was_seen(row):
            seen += 1
        else:
            prompts.append(row)
    if rejects:
        reporter.warn(f"{len(rejects):,} rows give no prompt, such as {rejects[0]}")
    if seen:
        reporter.note(f"Left out {seen:,} prompts that are in the draft's cache.")
    if not prompts:
        raise UsageError(
            "--data has no prompt that is not in the draft's cache. Give other --data, or hold "
            "rows out of the capture with --split."
            if seen
            else "--data has no row that makes a prompt. Check the data, and --split."
        )
    return prompts


def _was_trained_on(
    record: TrainingRecord | None, data_hash: object, reporter: Reporter
) -> Callable[[Prompt], bool]:
    """A prompt counts as seen if the cache has its id, and the same data or the same tokens."""
    if record is None:
        return lambda prompt: False
    try:
        cache = record.open_cache()
    except SpeccacheError as error:
        reporter.warn(f"Prompts that training saw cannot be left out: {error}")
        return lambda prompt: False
    if any("data" not in plan.identity for plan in record.plans):
        reporter.warn(
            "The draft's cache does not record its data, so prompts that training saw may not be "
            "left out. Give --data that it does not hold."
        )
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(cache.ids):
        # A row with several answers may have become samples row#1, row#2 and so on.
        stem = re.sub(r"#[0-9]+$", "", name)
        # A merge may have put its capture's number in front.
        for row in {name, stem, re.sub(r"^[0-9]+:", "", stem)}:
            indices.setdefault(row, []).append(index)
    if all(plan.identity.get("data") == data_hash for plan in record.plans):
        # The tokens may differ: many templates open an answer to write unlike a given one.
        return lambda prompt: prompt.id in indices

    def was_seen(prompt: Prompt) -> bool:
        starts = (cache.read(i, stop=len(prompt))["input_ids"] for i in indices.get(prompt.id, ()))
        return any(np.array_equal(ids, prompt.input_ids[: len(ids)]) for ids in starts)

    return was_seen
