"""Prompts on disk: the scratch file of one pass over the data, and the files of prepared/."""

import json
import struct
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from speccache.errors import DamagedFileError, UsageError
from speccache.format import paths
from speccache.format.description import Reject
from speccache.format.hashing import checksum
from speccache.format.limits import MAX_SAMPLE_TOKENS, MAX_TEXT_LENGTH
from speccache.storage import Store
from speccache.writing.prompts import Prompt, Turn

Entry = Prompt | Reject

# An entry is these two counts, then its JSON text, its ids and its mask. A reject has no tokens.
_COUNTS = struct.Struct("<II")
_HASH_BYTES = 16
_KEPT_REJECTS = 10
_FINISH_REASON_BYTES = len('"finish_reason":"length"')


class Spool:
    """Holds entries in an unlinked temporary file, and in memory only a few numbers for each."""

    def __init__(self, folder: Path | None, vocab_size: int | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._vocab_size = vocab_size or 1 << 32
        self._offsets = array("q", [0])
        self._token_hashes = bytearray()
        self._entry_hashes = bytearray()
        self.lengths = array("q")
        #: For each entry, its rows that predict a supervised token.
        self.predicting_rows = array("q")
        self.text_bytes = array("q")
        self.turn_numbers = array("i")
        self._last_turn: Turn | None = None
        self._last_turn_entry = -1
        self.supervised_tokens = 0
        self.generates = False
        self.reject_reasons: Counter[str] = Counter()
        self.first_rejects: list[Reject] = []

    def add(self, entry: Entry) -> None:
        new_tokens = predicting_rows = planned_length = 0
        turn_number = 1
        if isinstance(entry, Reject):
            text, tokens, length = entry.model_dump_json().encode(), b"", 0
            # A reject's file and line change when the data moves, and no value depends on them.
            names, record_bytes = b"", len(text)
            self.reject_reasons[entry.reason] += 1
            if len(self.first_rejects) < _KEPT_REJECTS:
                self.first_rejects.append(entry)
        else:
            ids, mask = self._checked_tokens(entry)
            names = text = _names(entry)
            record_bytes = len(_names(replace(entry, turn=None)) if entry.turn else text)
            planned_length, turn_number = entry.planned_length, self._checked_turn(entry)
            tokens, length = ids.tobytes() + mask.tobytes(), len(ids)
            new_tokens = entry.max_new_tokens
            predicting_rows = int(mask[1:].sum()) + new_tokens
            self.supervised_tokens += predicting_rows + int(mask[0])
            self.generates |= new_tokens > 0
        token_hash = xxhash.xxh3_128_digest(tokens)
        self._token_hashes += token_hash
        self._entry_hashes += xxhash.xxh3_128_digest(token_hash + names)
        size = self._file.write(_COUNTS.pack(len(text), length) + text + tokens)
        self._offsets.append(self._offsets[-1] + size)
        self.lengths.append(planned_length)
        self.turn_numbers.append(turn_number)
        self.predicting_rows.append(predicting_rows)
        self.text_bytes.append(record_bytes + (_FINISH_REASON_BYTES if new_tokens else 0))

    def _checked_turn(self, prompt: Prompt) -> int:
        if (turn := prompt.turn) is None:
            return 1
        last, self._last_turn = self._last_turn, turn
        if turn.number == 1:
            in_order = last is None or turn.conversation > last.conversation
        else:
            in_order = last is not None and (turn.conversation, turn.number - 1) == (
                last.conversation,
                last.number,
            )
            in_order = in_order and self._last_turn_entry == len(self) - 1
        if not (in_order and prompt.max_new_tokens):
            raise UsageError(
                f"Prompt {prompt.id!r}: a conversation's turns must follow each other from 1, each "
                "with max_new_tokens, and the numbers of conversations must rise."
            )
        self._last_turn_entry = len(self)
        return turn.number

    def _checked_tokens(self, prompt: Prompt) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        if not isinstance(prompt, Prompt):
            raise UsageError(
                f"Prompts must be Prompt or Reject objects, not {type(prompt).__name__}."
            )
        ids, mask = np.asarray(prompt.input_ids), np.asarray(prompt.loss_mask)
        if ids.ndim != 1 or not 0 < len(ids) <= MAX_SAMPLE_TOKENS or ids.dtype.kind not in "iu":
            cause = f"input_ids must be a row of 1 to {MAX_SAMPLE_TOKENS:,} integers"
        elif mask.shape != ids.shape or (mask != mask.astype(np.bool_)).any():
            cause = "loss_mask must have a 0 or 1 for each token"
        elif not 0 <= prompt.max_new_tokens <= MAX_SAMPLE_TOKENS - len(ids):
            cause = f"with max_new_tokens, a sample may have up to {MAX_SAMPLE_TOKENS:,} tokens"
        elif ids.min() < 0 or int(ids.max()) >= self._vocab_size:
            cause = f"token ids must be from 0 to {self._vocab_size - 1}"
        else:
            return ids.astype(np.uint32), mask.astype(np.bool_)
        raise UsageError(f"Prompt {prompt.id!r}: {cause}.")

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def encoded(self, number: int) -> bytes:
        self._file.seek(self._offsets[number])
        return self._file.read(self._offsets[number + 1] - self._offsets[number])

    def entry(self, number: int) -> Entry:
        return next(_decode(self.encoded(number)))

    def tokens_hash(self, numbers: NDArray[np.int64]) -> str:
        """Hash the ids and masks of these entries, in this order."""
        return _hash_rows(self._token_hashes, numbers)

    def entries_hash(self, numbers: NDArray[np.int64]) -> str:
        """Hash their names too."""
        return _hash_rows(self._entry_hashes, numbers)

    def close(self) -> None:
        self._file.close()


def publish_prepared(store: Store, prompts_hash: str, encoded: Iterable[bytes]) -> None:
    body = b"".join(encoded)
    seal = checksum(prompts_hash.encode(), body).encode()
    store.publish(paths.prepared(prompts_hash), body + seal)


def read_prepared(store: Store, prompts_hash: str) -> list[Entry]:
    path = paths.prepared(prompts_hash)
    data = store.read(path)
    body, seal = data[: -2 * _HASH_BYTES], data[-2 * _HASH_BYTES :]
    if checksum(prompts_hash.encode(), body).encode() != seal:
        raise DamagedFileError(path, "fails its checksum")
    return list(_decode(body))


def _names(prompt: Prompt) -> bytes:
    names = [prompt.id, prompt.source]
    if all(isinstance(name, str) and len(name) <= MAX_TEXT_LENGTH for name in names):
        try:
            members = [*names, dict(prompt.attributes), prompt.max_new_tokens]
            members += astuple(prompt.turn) if prompt.turn else ()
            text = json.dumps(members, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            return text.encode()
        except (TypeError, ValueError):
            pass
    raise UsageError(
        f"Prompt {str(prompt.id)[:80]!r}: id and source must be Unicode strings "
        f"of at most {MAX_TEXT_LENGTH} characters, and attributes plain JSON."
    )


def _decode(data: bytes) -> Iterator[Entry]:
    offset = 0
    while offset < len(data):
        text_bytes, length = _COUNTS.unpack_from(data, offset)
        tokens_at = offset + _COUNTS.size + text_bytes
        text = data[offset + _COUNTS.size : tokens_at]
        offset = tokens_at + 5 * length
        if length == 0:
            yield Reject.model_validate_json(text)
            continue
        sample_id, source, attributes, max_new_tokens, *turn = json.loads(text)
        ids = np.frombuffer(data, np.uint32, length, tokens_at).astype(np.int64)
        mask = np.frombuffer(data, np.bool_, length, tokens_at + 4 * length).copy()
        yield Prompt(
            sample_id,
            ids,
            mask,
            source=source,
            attributes=attributes,
            max_new_tokens=max_new_tokens,
            turn=Turn(*turn) if turn else None,
        )


def _hash_rows(hashes: bytearray, numbers: NDArray[np.int64]) -> str:
    return checksum(np.frombuffer(hashes, np.uint8).reshape(-1, _HASH_BYTES)[numbers].tobytes())
