"""The user's folder for work that is remembered between runs, and can be done again."""

import os
from pathlib import Path

from speccache.errors import StorageError


def cache_home() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "speccache"
    except RuntimeError:
        # As in a container that runs under a user id of its own.
        raise StorageError(
            "This user has no home folder. Set XDG_CACHE_HOME to a writable folder."
        ) from None
