"""Builds a folder that many ranks need in one of them, with no barrier and no timeout."""

import contextlib
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable
from pathlib import Path

import filelock

from speccache.errors import SpeccacheError, StorageError
from speccache.format.hashing import block_checksum
from speccache.reporting import Reporter

_LONGEST_PAUSE = 1.0


def derive_once(target: Path, build: Callable[[Path], None], reporter: Reporter) -> None:
    """Build the folder `target` unless it exists. It appears by an atomic rename.

    The lock only saves work. It dies with its holder, so a waiting process then takes over.
    """
    lock, pause = filelock.FileLock(f"{target}.lock"), 0.0
    try:
        while not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(lock.acquire(timeout=0))
                except filelock.Timeout:
                    if not pause:
                        reporter.note(f"Waiting for another process to write {target}.")
                    pause = min(1.5 * pause + 0.01, _LONGEST_PAUSE)
                    time.sleep(pause)
                    continue
                except (OSError, NotImplementedError):
                    pass  # Without working locks each process builds, and the first to end wins.
                if not target.exists():
                    _build(target, build, alone=lock.is_locked)
    except OSError as error:
        if isinstance(error, SpeccacheError):
            raise
        raise StorageError(
            f"Could not write {target}: {error}. Fix that, or give a writable folder with room "
            "as --local-cache (local_cache= in Python)."
        ) from error


def _build(target: Path, build: Callable[[Path], None], *, alone: bool) -> None:
    # Some file systems lock within a host only, so other hosts' folders may be in use.
    prefix = f"{target.name}.{block_checksum(socket.gethostname().encode())}."
    for abandoned in target.parent.glob(f"{prefix}*.tmp") if alone else ():
        shutil.rmtree(abandoned, ignore_errors=True)
    staged = target.with_name(f"{prefix}{secrets.token_hex(8)}.tmp")
    staged.mkdir()
    try:
        build(staged)
        for path in staged.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        try:
            staged.rename(target)
        except OSError:
            if not target.exists():
                raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)
