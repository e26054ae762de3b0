"""A client's folder in the spool, where a server writes hidden states for the client to read.

The server writes only into a request folder that the client has made, and the client removes that
after the attempt. So the spool never holds more than the requests in flight.
"""

import contextlib
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

_LOCK_NAME = re.compile(r"speccache-[0-9a-f]{16}\.lock")


class SpoolFolder:
    """Opening one also removes the folders of clients that have died."""

    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        for lock in root.iterdir():
            if _LOCK_NAME.fullmatch(lock.name):
                _remove_if_abandoned(lock)
        self._folder = root / f"speccache-{secrets.token_hex(8)}"
        self._lock = filelock.FileLock(self._folder.with_suffix(".lock"), thread_local=False)
        self._lock.acquire()

    @contextlib.contextmanager
    def request(self) -> Iterator[tuple[str, Path]]:
        """Yield a new request id, and the folder that the server will find by it."""
        folder = self._folder / secrets.token_hex(8)
        folder.mkdir(parents=True)
        try:
            yield f"{self._folder.name}-{folder.name}", folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        self._lock.release()
        _remove_if_abandoned(Path(self._lock.lock_file))


class SpoolFolders(dict[Path, SpoolFolder]):
    """The client's folder in each spool, which is opened on first use."""

    def __missing__(self, root: Path) -> SpoolFolder:
        return self.setdefault(root, SpoolFolder(root))

    def close(self) -> None:
        for folder in self.values():
            folder.close()


def _remove_if_abandoned(lock: Path) -> None:
    """A client holds its lock for as long as it lives."""
    with contextlib.suppress(OSError), filelock.FileLock(lock, blocking=False):
        shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
        lock.unlink()
