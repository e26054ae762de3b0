"""Hashes the conversation that each sample belongs to, and splits samples by that hash."""

import numbers
import re
import struct
from collections import defaultdict
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from speccache.errors import UsageError
from speccache.reading.reader import Reader
from speccache.storage.locations import is_url
from speccache.threads import ThreadPool

_TURN = re.compile(r"(.*)#([0-9]{1,9})", re.DOTALL)
_TEXT_TOKENS = 256
_SAMPLES_PER_TASK = 64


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
            groups[plan, source, stem].append((turn, index))
        #: For each sample, its conversation's number.
        self._numbers = np.empty(len(reader), np.int64)
        #: For each conversation, its samples of the lowest turn.
        self._firsts: list[list[int]] = []
        for number, members in enumerate(groups.values()):
            lowest = min(members)[0]
            self._numbers[[index for _, index in members]] = number
            self._firsts.append([index for turn, index in members if turn == lowest])

    def hashes(self, samples: NDArray[np.int64]) -> NDArray[np.uint64]:
        """Return each sample's conversation hash. It reads the tokens of first turns only."""
        wanted, positions = np.unique(self._numbers[samples], return_inverse=True)
        tasks = np.split(wanted, range(_SAMPLES_PER_TASK, len(wanted), _SAMPLES_PER_TASK))
        with ThreadPool(32 if is_url(self._reader.name) else 2) as pool:
            parts = pool.map(lambda task: np.array([*map(self._hash, task)], np.uint64), tasks)
            return np.concatenate(list(parts))[positions]

    def _hash(self, number: int) -> int:
        # Rows may share an id with no turn number. The lowest hash is the same in any order.
        return min(prompt_hash(*self._reader.read_tokens(n)) for n in self._firsts[number])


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
