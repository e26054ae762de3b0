"""The share of generated answers that a token limit cut, from the records of some shards."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from speccache.checks.records import sample_records
from speccache.storage import Store

_WARNING_SHARE = 0.2


def describe_cut_answers(store: Store, shards: Mapping[str, int]) -> dict[str, Any]:
    """Return members for a report. `shards` has the samples of each shard of generated answers."""
    counts = [
        Counter(str(record.attributes.get("finish_reason")) for record in records)
        for records in sample_records(store, shards)
    ]
    reasons = sum(counts, Counter[str]())
    if not (answers := reasons["length"] + reasons["stop"]):
        return {}
    share = reasons["length"] / answers
    sampled = len(counts) < sum(map(bool, shards.values()))
    cut = {"cut": reasons["length"], "answers": answers, "share": share, "sampled": sampled}
    if share <= _WARNING_SHARE:
        return {"cut_answers": cut}
    warning = (
        f"Over {_WARNING_SHARE:.0%} of the generated answers were cut before their stop token: "
        f"{cut_answers_text(cut)}. A draft then sees too little of how answers end. For whole "
        "answers, capture into a new --out with a higher --max-new-tokens, and a --max-length "
        "that leaves room for it."
    )
    return {"cut_answers": cut, "warnings": [warning]}


def cut_answers_text(cut: Mapping[str, Any]) -> str:
    sampled = ", in a sample of the shards" if cut["sampled"] else ""
    return f"{cut['cut']:,} of {cut['answers']:,} ({cut['share']:.1%}){sampled}"
