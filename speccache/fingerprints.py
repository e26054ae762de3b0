"""SHA-256 of input files, remembered outside any cache so that a job streams each file once."""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path

import filelock

from speccache.home import cache_home

# A file system's clock ticks coarsely: a file this fresh could change again and keep its times.
_SETTLED_NS = 2_000_000_000


def file_sha256(path: str | os.PathLike[str]) -> str:
    """Return the file's SHA-256. Processes that share a home folder do the work only once."""
    file, memo = Path(path).resolve(), None
    with contextlib.ExitStack() as stack:
        # Without a writable home or working locks, each process hashes for itself.
        with contextlib.suppress(OSError, NotImplementedError):
            memo = cache_home() / "sha256" / hashlib.sha256(os.fsencode(file)).hexdigest()
            memo.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(memo.with_suffix(".lock")))
        return _remembered(file, memo) if memo else _stream(file)


def _remembered(file: Path, memo: Path) -> str:
    status = file.stat()
    # The change time catches an edit that restores the size and the modification time.
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        remembered = json.loads(memo.read_text())
        if remembered["stamp"] == stamp:
            return str(remembered["sha256"])
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    digest = _stream(file)
    if settled:
        with contextlib.suppress(OSError):
            memo.write_text(json.dumps({"stamp": stamp, "sha256": digest}))
    return digest


def _stream(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
