"""Lets the ranks of a job hash each input file once, through the one folder that all can see."""

import contextlib
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property

from speccache import fingerprints
from speccache.errors import DamagedFileError, SpeccacheError
from speccache.format import paths
from speccache.storage import Store, open_store
from speccache.threads import starting_threads
from speccache.writing.preflight import find_plan
from speccache.writing.ranks import Rank
from speccache.writing.runs import HASH_FOLDER

_BEAT_SECONDS = 2.0
# A claim that has not changed in this many beats is a dead process's.
_SILENT_BEATS = 10
_SHA256 = re.compile(rb"[0-9a-f]{64}")


@contextlib.contextmanager
def sharing_hashes(out: str) -> Iterator[None]:
    rank = Rank.find()
    hashes = _FolderHashes(open_store(out), rank) if rank.world_size > 1 else None
    token = fingerprints.shared.set(hashes)
    try:
        yield
    finally:
        fingerprints.shared.reset(token)


class _FolderHashes:
    """A key's file holds the digest or, while a rank is hashing, a claim that keeps changing."""

    def __init__(self, store: Store, rank: Rank) -> None:
        self._store = store
        self.start = rank.number / rank.world_size
        #: Each claim as last seen, and since when.
        self._claims: dict[str, tuple[bytes | None, float]] = {}

    def get(self, key: str, compute: Callable[[], str]) -> str | None:
        path = f"{HASH_FOLDER}/{key}"
        try:
            text = self._read(path)
            if text and _SHA256.fullmatch(text):
                return text.decode()
            may_write = self._may_write
            if may_write and not self._claim(path, text):
                return None
        except (OSError, SpeccacheError):
            # The Writer reports a folder that cannot be used.
            may_write = False
        if not may_write:
            return compute()
        with self._renewing(path):
            digest = compute()
        with contextlib.suppress(OSError):
            self._store.overwrite(path, digest.encode())
        return digest

    @cached_property
    def _may_write(self) -> bool:
        """Whether the folder is new, or holds an unfinished capture."""
        store = self._store
        if store.exists(paths.MANIFEST) or store.exists(paths.MERGE) or store.write_refusal(0):
            return False
        find_plan(store)
        return True

    def _read(self, path: str) -> bytes | None:
        try:
            return self._store.read(path, 64)
        except DamagedFileError:
            return None

    def _claim(self, path: str, text: bytes | None) -> bool:
        if text is None and self._store.publish(path, _new_claim()):
            return True
        if path not in self._claims or self._claims[path][0] != text:
            self._claims[path] = (text, time.monotonic())
        # Ranks wait unequal times, so that one takes over and the others see its claim.
        patience = _BEAT_SECONDS * _SILENT_BEATS * (1 + self.start)
        if time.monotonic() - self._claims[path][1] < patience:
            return False
        self._store.overwrite(path, _new_claim())
        return True

    @contextlib.contextmanager
    def _renewing(self, path: str) -> Iterator[None]:
        def renew() -> None:
            while not finished.wait(_BEAT_SECONDS):
                with contextlib.suppress(OSError):
                    self._store.overwrite(path, _new_claim())

        finished = threading.Event()
        thread = threading.Thread(target=renew, name="speccache-hash-claim", daemon=True)
        with starting_threads():
            thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()


def _new_claim() -> bytes:
    return f"hashing {secrets.token_hex(8)}".encode()
