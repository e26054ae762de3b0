"""Chooses held-out prompts to evaluate on: those that the draft was not trained on."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import xxhash
from numpy.typing import ArrayLike
from tokenizers import Tokenizer
from torch import Tensor

from speccache import Dataset, Prompt, Reporter, SpeccacheError, UsageError
from speccache.plugin import PromptSource, Reject
from speccache_draft.folder import TrainingRecord
from speccache_draft.replay import responses


def unseen_prompts(
    source: PromptSource,
    identity: Mapping[str, object],
    record: TrainingRecord | None,
    limit: int,
    reporter: Reporter,
) -> list[Prompt]:
    trained = _training_samples(record, None, reporter)
    if trained and record and any("data" not in plan.identity for plan in record.plans):
        reporter.warn(
            "The draft's cache does not record its data or template, so prompts that training saw "
            "may not be left out. Give --data that it does not hold."
        )
    known = _KnownPrompts(trained, source.tokenizer_json(), reporter)
    id_checks = [_known_by_id(dataset, identity) for dataset in trained]
    prompts, rejects, seen = list[Prompt](), list[Reject](), 0
    for row in itertools.takewhile(lambda _: len(prompts) < limit, source.read(reporter)):
        if isinstance(row, Reject):
            rejects.append(row)
        elif row.input_ids in known or any(check(row) for check in id_checks):
            seen += 1
        else:
            prompts.append(row)
    if rejects:
        reporter.warn(f"{len(rejects):,} rows give no prompt, such as {rejects[0]}")
    if seen:
        reporter.note(f"Left out {seen:,} prompts that the draft was trained on.")
    if not prompts:
        raise UsageError(
            "--data has no prompt that is not in the draft's cache. Give other --data, or hold "
            "rows out of the capture with --split."
            if seen
            else "--data has no row that makes a prompt. Check the data, and --split."
        )
    return prompts


def unseen_samples(
    cache: Dataset, record: TrainingRecord | None, limit: int, reporter: Reporter
) -> Iterator[tuple[int, Tensor]]:
    """Yield each sample's index, and a loss mask of its responses to unseen prompts."""
    trained = _training_samples(record, cache, reporter)
    known, found, seen = _KnownPrompts(trained, cache.tokenizer_json, reporter), 0, 0
    for index, sample in enumerate(cache.select(())):
        ids, mask = sample["input_ids"].numpy(), sample["loss_mask"]
        is_repeat = ids in known
        for start, stop in responses(mask):
            if is_repeat or ids[:start] in known:
                mask[start:stop] = False
                seen += 1
        if mask[1:].any():
            found += 1
            yield index, mask
        if found == limit:
            break
    if seen:
        reporter.note(f"Left out {seen:,} prompts that the draft was trained on.")
    if not found:
        raise UsageError(
            "--cache has no response to a prompt that the draft was not trained on. Give a cache "
            "of other prompts, or train with --validation-share."
        )


def _training_samples(
    record: TrainingRecord | None, at_hand: Dataset | None, reporter: Reporter
) -> list[Dataset]:
    try:
        return [part.select(()) for part in record.open_data(at_hand).train] if record else []
    except SpeccacheError as error:
        reporter.warn(f"Prompts that training saw cannot be left out: {error}")
        return []


class _KnownPrompts:
    """Holds a hash of the tokens before each response of some samples, and of each whole sample.

    Special tokens and whitespace at the end do not count. Many templates open a response that is
    yet to be written differently from a given one, such as with `<think>`.
    """

    def __init__(
        self, datasets: Sequence[Dataset], tokenizer_json: str | None, reporter: Reporter
    ) -> None:
        tokenizer = Tokenizer.from_str(tokenizer_json) if tokenizer_json else None
        added = tokenizer.get_added_tokens_decoder() if tokenizer else {}

        @functools.cache
        def is_markup(token: int) -> bool:
            return token in added or (
                tokenizer is not None and not tokenizer.decode([token]).strip()
            )

        self._is_markup = is_markup
        self._hashes = set[int | None]()
        total = sum(map(len, datasets))
        try:
            for done, sample in enumerate(itertools.chain(*datasets), 1):
                ids = sample["input_ids"].numpy()
                ends = [start for start, _ in responses(sample["loss_mask"])] + [len(ids)]
                self._hashes.update(self._hash(ids[:end]) for end in ends)
                reporter.progress("Reading the training prompts", done, total, "samples")
        except SpeccacheError as error:
            reporter.warn(f"Some prompts that training saw cannot be left out: {error}")
        self._hashes.discard(None)

    def __contains__(self, prompt: ArrayLike) -> bool:
        return self._hash(prompt) in self._hashes

    def _hash(self, prompt: ArrayLike) -> int | None:
        ids = np.asarray(prompt, np.int64)
        end = len(ids)
        while end and self._is_markup(int(ids[end - 1])):
            end -= 1
        # One token is all that precedes the supervised part of a plain text.
        return xxhash.xxh3_64_intdigest(ids[:end].tobytes()) if end > 1 else None


def _known_by_id(trained: Dataset, identity: Mapping[str, object]) -> Callable[[Prompt], bool]:
    """Also recognise a row whose sample was truncated, or rendered by another template."""
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(trained.ids):
        # A row with several answers may have become samples row#1, row#2 and so on.
        stem = re.sub(r"#[0-9]+$", "", name)
        # A merge may have put its capture's number in front.
        for row in {name, stem, re.sub(r"^[0-9]+:", "", stem)}:
            indices.setdefault(row, []).append(index)
    same_data, same_split = (
        all(plan.identity.get(name) == identity.get(name) for plan in trained.manifest.plans)
        for name in ("data", "split")
    )

    def was_seen(prompt: Prompt) -> bool:
        found = indices.get(prompt.id, ())
        # Rows without an id are numbered within --split, and two files may use the same ids.
        is_same_row = same_data and (same_split or not re.fullmatch(r"row-[0-9]+", prompt.id))
        if is_same_row and any(trained.sources[i] in ("", prompt.source) for i in found):
            return True
        starts = (trained.read(i, stop=len(prompt))["input_ids"] for i in found)
        return any(np.array_equal(ids, prompt.input_ids[: len(ids)]) for ids in starts)

    return was_seen
