"""SHA-256 of input files, remembered so that a job streams each file once."""

import contextlib
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol

import filelock

from speccache.home import cache_home
from speccache.threads import ThreadPool

# A file system's clock ticks coarsely: a file this fresh could change again and keep its times.
_SETTLED_NS = 2_000_000_000
_THREADS = 8
_WORTH_SHARING_BYTES = 64 << 20


class SharedHashes(Protocol):
    """Digests that the ranks of a job compute for each other."""

    #: How far into a list of files this rank begins, from 0 to under 1.
    start: float

    def get(self, key: str, compute: Callable[[], str]) -> str | None:
        """Return the key's digest, or None while another rank is computing it."""


shared: ContextVar[SharedHashes | None] = ContextVar("shared_hashes", default=None)
# A capture checks its weights again after loading them, also where there is no home folder.
_known: dict[str, str] = {}


def file_sha256(path: str | os.PathLike[str]) -> str:
    """Return the file's SHA-256. Processes that share a home folder do the work only once."""
    file = Path(path).resolve()
    # Asking the other ranks takes longer than reading a small file.
    peers = shared.get() if file.stat().st_size >= _WORTH_SHARING_BYTES else None
    return _wait_for(file, peers, threading.Event())


def files_sha256(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return each file's SHA-256, read in threads. The ranks of a capture divide the files."""
    files, peers = [Path(path).resolve() for path in paths], shared.get()
    start = int(peers.start * len(files)) if peers else 0
    order = list(dict.fromkeys(files[start:] + files[:start]))
    stopped = threading.Event()
    with ThreadPool(_THREADS) as pool:
        try:
            # First all that no other rank has begun, and only then wait for the rest.
            first = zip(order, pool.map(lambda file: _try_hash(file, peers), order), strict=True)
            digests = {file: digest for file, digest in first if digest}
            rest = [file for file in order if file not in digests]
            awaited = pool.map(lambda file: _wait_for(file, peers, stopped), rest)
            digests.update(zip(rest, awaited, strict=True))
        finally:
            stopped.set()
    return [digests[file] for file in files]


def _wait_for(file: Path, peers: SharedHashes | None, stopped: threading.Event) -> str:
    pause = 0.01
    while (digest := _try_hash(file, peers)) is None and not stopped.wait(pause):
        pause = min(1.5 * pause, 1.0)
    return digest or ""


def _try_hash(file: Path, peers: SharedHashes | None) -> str | None:
    if not file.is_file():
        return _stream(file)
    # Opened, since NFS refreshes a file's times on open.
    with file.open("rb") as stream:
        status = os.fstat(stream.fileno())
    if time.time_ns() - status.st_ctime_ns <= _SETTLED_NS:
        return _stream(file)
    # The change time catches an edit that restores the size and the modification time. With the
    # inode, it also tells one shared file from each node's own copy at the same path.
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    key = hashlib.sha256(os.fsencode(f"{stamp}{file}")).hexdigest()
    if key not in _known:
        digest = peers.get(key, lambda: _remember(file, stamp)) if peers else _remember(file, stamp)
        if digest is None:
            return None
        _known[key] = digest
    return _known[key]


def _remember(file: Path, stamp: list[int]) -> str:
    memo = None
    with contextlib.ExitStack() as stack:
        # Without a writable home or working locks, each process hashes for itself.
        with contextlib.suppress(OSError, NotImplementedError):
            memo = cache_home() / "sha256" / hashlib.sha256(os.fsencode(file)).hexdigest()
            memo.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(memo.with_suffix(".lock")))
        if memo is None:
            return _stream(file)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            remembered = json.loads(memo.read_text())
            if remembered["stamp"] == stamp:
                return str(remembered["sha256"])
        digest = _stream(file)
        with contextlib.suppress(OSError):
            memo.write_text(json.dumps({"stamp": stamp, "sha256": digest}))
        return digest


def _stream(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
