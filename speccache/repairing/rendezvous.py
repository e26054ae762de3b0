"""Rank 0 tells the other ranks of a repair what it has found. They meet only in the folder."""

import contextlib
import json
import secrets
from typing import Any

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.limits import MAX_DOCUMENT_BYTES
from speccache.storage import Store
from speccache.writing.ranks import Rank
from speccache.writing.runs import RunLog


class Rendezvous:
    """A message quotes a random word of each listener's, so none takes an earlier job's for it."""

    def __init__(self, store: Store, rank: Rank, log: RunLog) -> None:
        self._store = store
        self._rank = rank
        self._log = log
        self._heard: str | None = None

    def tell(self, news: Any) -> None:
        """On rank 0: return once every other rank has the news, which is plain JSON."""
        others = range(1, self._rank.world_size)
        stamp = secrets.token_hex(8)
        deaf: list[int] = []
        told: list[Any] = []

        def all_have_heard() -> bool:
            nonlocal told
            notes = {rank: self._read(rank) for rank in others}
            deaf[:] = [rank for rank, note in notes.items() if note.get("heard") != stamp]
            words = [notes[rank].get("word") for rank in deaf]
            if deaf and words != told:
                self._write(0, {"stamp": stamp, "words": words, "news": news})
                told = words
            return not deaf

        self._log.wait(all_have_heard, lambda: f"ranks {', '.join(map(str, deaf))} to join")

    def listen(self) -> Any:
        """On any other rank: return rank 0's next news."""
        word = secrets.token_hex(8)
        self._write(self._rank.number, {"word": word, "heard": self._heard})
        message: dict[str, Any] = {}

        def has_come() -> bool:
            message.update(self._read(0))
            return word in str(message.get("words")) and message.get("stamp") != self._heard

        self._log.wait(has_come, lambda: "rank 0 to check the cache")
        self._heard = message["stamp"]
        self._write(self._rank.number, {"heard": self._heard})
        return message["news"]

    def _write(self, rank: int, note: dict[str, Any]) -> None:
        self._store.overwrite(f"{paths.REPAIR}/rank{rank}.json", json.dumps(note).encode())

    def _read(self, rank: int) -> dict[str, Any]:
        with contextlib.suppress(DamagedFileError, ValueError, TypeError, RecursionError):
            text = self._store.read(f"{paths.REPAIR}/rank{rank}.json", MAX_DOCUMENT_BYTES)
            return dict(json.loads(text))
        return {}
