"""The share of generated answers that a token limit cut, from the records of some shards."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from speccache.checks.samples import spread
from speccache.errors import DamagedFileError
from speccache.reading.description import read_description
from speccache.storage import Store

_WARNING_SHARE = 0.2
# So many records are read, in this range of shards.
_RECORDS, _LEAST_SHARDS, _MOST_SHARDS = 20_000, 4, 64
_READS_AT_ONCE = 4


def describe_cut_answers(store: Store, shards: Mapping[str, int]) -> dict[str, Any]:
    """Return members for a report. `shards` has the samples of each shard of generated answers."""
    paths = [path for path, samples in shards.items() if samples]
    wanted = _RECORDS * len(paths) // max(1, sum(shards.values()))
    chosen = [paths[n] for n in spread(len(paths), min(max(wanted, _LEAST_SHARDS), _MOST_SHARDS))]

    def count(path: str) -> Counter[str] | None:
        try:
            with store.open(path) as file:
                records = read_description(file).records
        except DamagedFileError:  # That is for `validate` to report.
            return None
        return Counter(str(record.attributes.get("finish_reason")) for record in records)

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        counts = [found for found in pool.map(count, chosen) if found is not None]
    reasons = sum(counts, Counter[str]())
    if not (answers := reasons["length"] + reasons["stop"]):
        return {}
    share = reasons["length"] / answers
    sampled = len(counts) < len(paths)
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
