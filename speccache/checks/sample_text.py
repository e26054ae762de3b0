"""Decodes one sample to text, split where its loss mask changes."""

import itertools
from typing import Any

from speccache.checks.samples import TOKEN_FIELDS, Samples, load_tokenizer
from speccache.errors import UsageError


def inspect_sample(samples: Samples, number: int) -> dict[str, Any]:
    """Describe one sample, with its text cut where the loss mask changes."""
    count = len(samples)
    if not -count <= number < count:
        raise UsageError(f"There is no sample {number}: give a number from 0 to {count - 1}.")
    number %= count
    ids, mask = (rows.tolist() for rows in samples.read(number, TOKEN_FIELDS).values())
    return {
        "index": number,
        "id": samples.reader.sample_id(number),
        "source": samples.sources[number],
        "shard": samples.reader.shard_of(number),
        "tokens": len(ids),
        "supervised_tokens": sum(mask),
        "attributes": samples.reader.attributes(number),
        "input_ids": ids,
        "loss_mask": mask,
        "spans": SpanDecoder(samples.reader.tokenizer_json()).spans(ids, mask),
    }


class SpanDecoder:
    """Decodes tokens into runs of text that are supervised or not. Without a tokenizer, ids."""

    def __init__(self, text: str | None) -> None:
        self._tokenizer = None if text is None else load_tokenizer(text, "The cache's tokenizer")

    def spans(self, ids: list[int], mask: list[bool]) -> list[dict[str, Any]]:
        spans = []
        start = 0
        for supervised, run in itertools.groupby(mask):
            stop = start + len(list(run))
            spans.append({"supervised": supervised, "text": self._decode(ids, start, stop)})
            start = stop
        return spans

    def _decode(self, ids: list[int], start: int, stop: int) -> str:
        if self._tokenizer is None:
            return "".join(f"{token} " for token in ids[start:stop])
        # Some decoders drop the space that opens their input, so earlier tokens are decoded too.
        context = max(0, start - 4)
        before, both, alone = (
            str(self._tokenizer.decode(part, skip_special_tokens=False))
            for part in (ids[context:start], ids[context:stop], ids[start:stop])
        )
        return both[len(before) :] if both.startswith(before) else alone
