"""Parses and checks one line of ModelOpt's sparse dump, and keeps only the filled top-k slots."""

import itertools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LISTS = ("prompt_ids", "gen_ids", "topk_tok", "topk_lp")
_MAX_WIDTH = (1 << 16) - 1
# Below this a probability is 0 even as a double. Strict JSON writers use such values for -Inf.
_LOWEST_LOGPROB = -746
_HIGHEST_LOGPROB = 0.01


class BadRecordError(ValueError):
    pass


class UnknownRecordError(BadRecordError):
    """Valid JSON that is not a record of this format."""


@dataclass(frozen=True)
class SparseRecord:
    id: str | None
    source: str
    prompt_length: int
    input_ids: NDArray[np.uint32]
    #: For each token after the prompt, the filled slots of the row that it was sampled from.
    counts: NDArray[np.uint32]
    token_ids: NDArray[np.uint32]
    logprobs: NDArray[np.float32]
    #: The widest row, empty slots included.
    width: int
    #: Whether its three lists differed in length, so that the shortest decided.
    was_cut: bool
    #: Its other members that are lists.
    unread: frozenset[str]


def parse_record(line: str) -> SparseRecord:
    try:
        members = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadRecordError(f"is not JSON ({getattr(error, 'msg', 'too large')})") from None
    if not isinstance(members, dict):
        raise UnknownRecordError("is no JSON object")
    for name in _LISTS:
        if not isinstance(members.get(name), list):
            raise UnknownRecordError(f"has no list {name}")
    lengths = [len(members[name]) for name in _LISTS[1:]]
    prompt = members["prompt_ids"]
    # Without a prompt, no position came before the first token, so that token becomes the prompt.
    skipped = 0 if prompt else 1
    generated = members["gen_ids"][: min(lengths)]
    tokens, logprobs = (members[name][skipped : min(lengths)] for name in _LISTS[2:])
    if not tokens:
        raise BadRecordError("has no generated token with a row")
    if not all(isinstance(row, list) for row in itertools.chain(tokens, logprobs)):
        raise BadRecordError("has a row of topk_tok or topk_lp that is no list")
    widths = list(map(len, tokens))
    if widths != list(map(len, logprobs)):
        raise BadRecordError("has a row whose topk_tok and topk_lp differ in length")
    if not 0 < max(widths) <= _MAX_WIDTH:
        raise BadRecordError(f"has only empty rows, or one of over {_MAX_WIDTH:,} slots")

    values = _numbers(list(itertools.chain.from_iterable(logprobs)), "if", "topk_lp")
    if not (values <= _HIGHEST_LOGPROB).all():
        raise BadRecordError("has NaN or a value above 0 in topk_lp")
    filled = values > _LOWEST_LOGPROB
    rows = np.repeat(np.arange(len(widths)), widths)[filled]
    ids = _numbers(list(itertools.chain.from_iterable(tokens)), "i", "topk_tok")[filled]
    values = values[filled].astype(np.float32)
    if ((values[1:] > values[:-1]) & (rows[1:] == rows[:-1])).any():
        order = np.lexsort((-values, rows))
        ids, values = ids[order], values[order]
    given_id, source = members.get("id"), members.get("source")
    return SparseRecord(
        id=None if given_id is None else str(given_id),
        source="" if source is None else str(source),
        prompt_length=len(prompt) + skipped,
        input_ids=_token_ids(_numbers(prompt + generated, "i", "prompt_ids or gen_ids")),
        counts=np.bincount(rows, minlength=len(widths)).astype(np.uint32),
        token_ids=_token_ids(ids),
        logprobs=values,
        width=max(widths),
        was_cut=len(set(lengths)) > 1,
        unread=frozenset(k for k, v in members.items() if isinstance(v, list)) - {*_LISTS},
    )


def _numbers(items: list[Any], kinds: str, name: str) -> NDArray[Any]:
    if not set(map(type, items)) <= ({int, float} if "f" in kinds else {int}):
        raise BadRecordError(
            f"has other things than {'numbers' if 'f' in kinds else 'integers'} in {name}"
        )
    try:
        return np.array(items, np.float64 if "f" in kinds else np.int64)
    except OverflowError:
        raise BadRecordError(f"has a number out of range in {name}") from None


def _token_ids(ids: NDArray[np.int64]) -> NDArray[np.uint32]:
    if len(ids) and not 0 <= ids.min() <= ids.max() < 1 << 31:
        raise BadRecordError("has a token id out of range")
    return ids.astype(np.uint32)
