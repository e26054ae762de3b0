"""Noticing that another tool's files have changed under an unfinished conversion.

Their times are no part of its identity, since a copy of the source must give the same bytes.
"""

import re

from speccache.errors import IdentityError
from speccache.foreign.reader import ForeignReader
from speccache.format import paths
from speccache.format.hashing import checksum
from speccache.reading.reader import Reader
from speccache.storage import Store

_NAME = "source-times"
_PATH = f"{paths.RUNS}/{_NAME}"


def note_times(source: Reader, destination: Store) -> None:
    if isinstance(source, ForeignReader):
        destination.publish(_PATH, _checksum(_times(source)))


def require_same_times(source: Reader, destination: Store) -> None:
    if isinstance(source, ForeignReader) and destination.exists(_PATH):
        times = _times(source)
        if destination.read(_PATH) != _checksum(times):
            raise IdentityError(
                f"Files of {source.name} have other times than when this conversion began. The "
                f"newest is {max(times, key=lambda name: times[name])}. If they were changed, "
                f"give a new DST. If they were only copied, delete {destination.name}/{_PATH} "
                "and run the command again."
            )


def forget_times(destination: Store) -> None:
    destination.remove(paths.RUNS, re.compile(_NAME))


def _times(source: ForeignReader) -> dict[str, int]:
    return {name: source.folder.stamp(name)[1] for name in source.cache.files}


def _checksum(times: dict[str, int]) -> bytes:
    return checksum(ascii(times).encode()).encode()
