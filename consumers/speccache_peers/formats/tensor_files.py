"""Opens safetensors files, to be read by the row."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from speccache import StorageError
from speccache.plugin import DamagedFileError
from speccache_peers.formats.reading import UnknownKindError, require_file


@contextlib.contextmanager
def open_tensors(folder: Path, name: str, *keys: str) -> Iterator[Any]:
    """Open a file that has these keys. Its tensors may be views of a map: clone what is kept."""
    path = require_file(folder, name)
    # The library calls any file that it cannot open missing.
    path.open("rb").close()
    try:
        try:
            opened = safetensors.safe_open(path, "pt")
        except (FileNotFoundError, RuntimeError) as error:
            raise StorageError(
                f"Could not map {path} ({error}). Check the limits on open files and memory "
                "(ulimit -n and -v), and try again."
            ) from None
        with opened as file:
            if not set(keys) <= set(found := file.keys()):
                raise UnknownKindError(name, f"has the keys {', '.join(found[:8])}")
            yield file
    except safetensors.SafetensorError as error:
        raise DamagedFileError(name, f"is truncated or damaged ({error})") from None
