"""Broadcasts messages from rank 0 to the other ranks of a repair, through files."""

import json
import secrets
from typing import Any

from speccache.format import paths
from speccache.format.limits import MAX_DOCUMENT_BYTES
from speccache.storage import Store
from speccache.writing.ranks import Rank
from speccache.writing.runs import RunLog, read_object


class Rendezvous:
    """A message repeats each receiver's nonce, so that an earlier job's message is ignored."""

    def __init__(self, store: Store, rank: Rank, log: RunLog) -> None:
        self._store = store
        self._rank = rank
        self._log = log
        self._acknowledged: str | None = None

    def broadcast(self, payload: Any) -> None:
        """On rank 0: return once every other rank has received the payload, which is plain JSON."""
        others = range(1, self._rank.world_size)
        message_id = secrets.token_hex(8)
        pending: list[int] = []
        sent: list[Any] = []

        def all_acknowledged() -> bool:
            nonlocal sent
            states = {rank: self._read(rank) for rank in others}
            pending[:] = [
                rank for rank, state in states.items() if state.get("acknowledged") != message_id
            ]
            nonces = [states[rank].get("nonce") for rank in pending]
            if pending and nonces != sent:
                self._write(0, {"message_id": message_id, "nonces": nonces, "payload": payload})
                sent = nonces
            return not pending

        self._log.wait(all_acknowledged, lambda: f"ranks {', '.join(map(str, pending))} to join")

    def receive(self) -> Any:
        """On any other rank: return rank 0's next payload."""
        nonce = secrets.token_hex(8)
        self._write(self._rank.number, {"nonce": nonce, "acknowledged": self._acknowledged})
        message: dict[str, Any] = {}

        def has_arrived() -> bool:
            message.update(self._read(0))
            return (
                nonce in str(message.get("nonces"))
                and message.get("message_id") != self._acknowledged
            )

        self._log.wait(has_arrived, lambda: "rank 0 to check the cache")
        self._acknowledged = message["message_id"]
        self._write(self._rank.number, {"acknowledged": self._acknowledged})
        return message["payload"]

    def _write(self, rank: int, state: dict[str, Any]) -> None:
        self._store.overwrite(f"{paths.REPAIR}/rank{rank}.json", json.dumps(state).encode())

    def _read(self, rank: int) -> dict[str, Any]:
        return read_object(self._store, f"{paths.REPAIR}/rank{rank}.json", MAX_DOCUMENT_BYTES)
