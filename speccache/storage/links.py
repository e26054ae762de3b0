"""Refuses symbolic links that lead out of a cache, since a cache may be untrusted."""

import os
import re
from pathlib import Path

from speccache.errors import StorageError

_SETTING = "SPECCACHE_LINK_FOLDERS"
_HUB_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")


def require_inside(root: Path, location: Path) -> None:
    """Refuse a path of the cache at `root` that a link leads out of it."""
    target = Path(os.path.realpath(location))
    if not any(map(target.is_relative_to, _allowed_folders(Path(os.path.realpath(root))))):
        raise StorageError(
            f"{location} is a link to {target}, outside the cache, and was not followed. If you "
            f"made that link, set {_SETTING} to a folder that holds its target."
        )


def _allowed_folders(root: Path) -> list[Path]:
    named = filter(None, os.environ.get(_SETTING, "").split(os.pathsep))
    folders = [root, *(Path(os.path.realpath(Path(name).expanduser())) for name in named)]
    for parent in root.parents:
        # A download from the Hugging Face Hub links to its repository's blobs, or to shared ones.
        if parent.name == "snapshots" and _HUB_REPOSITORY.fullmatch(parent.parent.name):
            folders += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return folders
