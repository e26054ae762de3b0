"""Hashes the conversation that each sample belongs to, and splits samples by that hash."""

import numbers
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from speccache.errors import UsageError
from speccache.format.description import CONVERSATION
from speccache.reading.reader import Reader

_TURN = re.compile(r"(.*)#([0-9]{1,9})", re.DOTALL)
# Each merge may have put a capture's number in front.
_ROW_NUMBER = re.compile(r"([0-9]+:)*row-[0-9]+")
_HASH = re.compile(r"[0-9a-f]{16}")
_TEXT_TOKENS = 256


def prompt_hash(ids: NDArray[Any], mask: NDArray[Any]) -> int:
    """Hash the tokens before the first supervised one, or else the start of a plain text."""
    start = int(mask.argmax())
    # A plain text has at most a BOS token there, which would make all texts one conversation.
    return xxhash.xxh3_64_intdigest(ids[: start if start > 1 else _TEXT_TOKENS].astype("<i8").data)


def split_id(name: str) -> tuple[str, int]:
    """Return the conversation's id and the turn's number, which is 0 if the id has none."""
    match = _TURN.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, 0)


class Conversations:
    """The samples of one capture that share a source and an id, apart from `#turn`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        groups = defaultdict[tuple[int, str, str], list[tuple[int, int]]](list)
        rows = zip(reader.plan_numbers().tolist(), reader.sources(), reader.ids(), strict=True)
        for index, (plan, source, name) in enumerate(rows):
            stem, turn = split_id(name)
            # Such a row is one sample. Its id can repeat where data of two caches was joined.
            scope = -1 - index if _ROW_NUMBER.fullmatch(name) else plan
            groups[scope, source, stem].append((turn, index))
        namesakes = Counter(key[1:] for key in groups)
        #: For each sample whose id another shares, its conversation's samples of the lowest turn.
        self._firsts: dict[int, list[int]] = {}
        for key, members in groups.items():
            if len(members) > 1 or namesakes[key[1:]] > 1:
                lowest = min(members)[0]
                firsts = [index for turn, index in members if turn == lowest]
                self._firsts.update((index, firsts) for _, index in members)
        self._known: dict[int, int] = {}

    def hashes(self, samples: NDArray[np.int64]) -> NDArray[np.uint64]:
        return self._reader.scan(self.hash_of, samples)

    def hash_of(self, index: int) -> int:
        if (firsts := self._firsts.get(index)) is None:
            return self._own_hash(index)
        if (recorded := _recorded(self._reader.attributes(index))) is not None:
            return recorded
        if firsts[0] not in self._known:
            # Rows may share an id with no turn number. The lowest hash is the same in any order.
            self._known[firsts[0]] = min(map(self._own_hash, firsts))
        return self._known[firsts[0]]

    def to_record(self, index: int) -> dict[str, str]:
        """Return the attribute that keeps a sample's hash in a copy, if it depends on others."""
        return {CONVERSATION: f"{self.hash_of(index):016x}"} if index in self._firsts else {}

    def _own_hash(self, index: int) -> int:
        ids, mask, attributes = self._reader.read_tokens(index)
        return prompt_hash(ids, mask) if (recorded := _recorded(attributes)) is None else recorded


def _recorded(attributes: Mapping[str, Any]) -> int | None:
    text = attributes.get(CONVERSATION)
    return int(text, 16) if isinstance(text, str) and _HASH.fullmatch(text) else None


def in_share(hashes: NDArray[np.uint64], share: float, seed: int) -> NDArray[np.bool_]:
    """Mark the hashes that the seed draws. A smaller share lies within a larger one."""
    draws = (xxhash.xxh3_64_intdigest(struct.pack("<Q", h), seed) for h in hashes.tolist())
    return np.fromiter((draw < share * 2.0**64 for draw in draws), np.bool_, len(hashes))


def checked_share(share: object, seed: object) -> tuple[float, int]:
    if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 < float(share) < 1:
        raise UsageError(f"The share must be above 0 and below 1, such as 0.02; got {share!r}.")
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or int(seed) >> 64:
        raise UsageError(f"The seed must be a whole number from 0 to 2^64 - 1; got {seed!r}.")
    return float(share), int(seed)
