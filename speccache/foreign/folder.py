"""Another tool's folder, as a format's plug-in sees it. Nothing here writes into it."""

import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from speccache.foreign.declared import Declared
from speccache.foreign.derived import derive_once
from speccache.foreign.record import ExportRecord
from speccache.format.hashing import canonical_json, checksum
from speccache.home import cache_home
from speccache.reporting import Reporter

_GLANCE_FILES = 5000
_GLANCE_FOLDERS = 500


@dataclass
class ForeignFolder:
    """A folder, and what the user has declared of it."""

    #: As the user gave it, for messages.
    name: str
    path: Path
    declared: Declared = field(default_factory=Declared)
    reporter: Reporter = field(default_factory=Reporter)
    #: Set if `speccache convert` wrote the folder, so that it has no padding but what it states.
    export: ExportRecord | None = None

    @cached_property
    def glance(self) -> list[str]:
        """Some of the files nearest the top: enough to recognise a format in a tree of any size."""
        return list(itertools.islice(self._walk(_GLANCE_FOLDERS), _GLANCE_FILES))

    def find(self, *suffixes: str) -> list[str]:
        """Return the relative paths that end so, at any depth, in numeric order."""
        return self.in_numeric_order(name for name in self._walk(None) if name.endswith(suffixes))

    @staticmethod
    def in_numeric_order(names: Iterable[str]) -> list[str]:
        """Sort names so that `data_2` comes before `data_10`."""
        return sorted(names, key=_numeric_order)

    def derive(self, kind: str, files: Sequence[str], build: Callable[[Path], None]) -> Path:
        """Return a folder outside the source, which `build` has filled from `files` as they are.

        Of many processes that ask at once, one builds, and the others watch for the result.
        """
        parent = Path(self.declared.local_cache or cache_home()).expanduser().absolute()
        stamps = [(name, *self.stamp(name)) for name in files]
        key = checksum(os.fsencode(self.path.resolve()), canonical_json(repr(stamps)))
        target = parent / f"{kind}-{key}"
        derive_once(target, build, self.reporter)
        return target

    def stamp(self, name: str) -> tuple[int, int]:
        """Return a file's size and time, which are 0 if it is missing."""
        try:
            status = (self.path / name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return 0, 0
        return status.st_size, status.st_mtime_ns

    def _walk(self, most_folders: int | None) -> Iterator[str]:
        """Yield all but hidden files, level by level. A linked folder is entered once."""
        waiting, seen = deque([""]), set[str]()
        while waiting and len(seen) != most_folders:
            prefix = waiting.popleft()
            real = os.path.realpath(self.path / prefix)
            if real in seen or (prefix and most_folders and not os.access(real, os.R_OK)):
                continue
            seen.add(real)
            inner = []
            with os.scandir(real) as entries:
                for entry in entries:
                    if entry.name.startswith(".") or entry.name == "lost+found":
                        continue
                    if entry.is_dir():
                        inner.append((entry.is_symlink(), f"{prefix}{entry.name}/"))
                    else:
                        yield prefix + entry.name
            waiting.extend(name for _, name in sorted(inner))


def _numeric_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], name
