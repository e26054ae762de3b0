"""Detects which tool wrote the cache in a folder, and opens another tool's cache."""

import dataclasses
import itertools
import os
from pathlib import Path
from typing import Any

from speccache.entry_points import FORMATS, load_plugins
from speccache.errors import (
    DamagedFileError,
    IncompleteCacheError,
    NotACacheError,
    Problem,
    UnusableCacheError,
    UsageError,
)
from speccache.foreign.declared import Declared
from speccache.foreign.folder import ForeignFolder
from speccache.foreign.interface import ForeignCache, ForeignFormat
from speccache.foreign.record import read_record
from speccache.reading.folder import OURS, require_cache
from speccache.reporting import Reporter
from speccache.storage import open_store
from speccache.storage.locations import is_url


def installed_formats() -> dict[str, ForeignFormat[Any]]:
    formats: dict[str, ForeignFormat[Any]] = {}
    for format in itertools.chain.from_iterable(load_plugins(FORMATS, "The set of formats")):
        if formats.setdefault(format.name, format) is not format:
            raise UsageError(
                f"Several packages register the format {format.name}. Uninstall all but one."
            )
    return formats


def format_named(name: str, flag: str) -> ForeignFormat[Any]:
    formats = installed_formats()
    if name not in formats:
        raise UsageError(
            f"{flag} {name} is no known format. Choose among: {', '.join([OURS, *formats])}."
        )
    return formats[name]


def is_foreign(path: str | os.PathLike[str], declared: Declared | None = None) -> bool:
    """Whether a folder holds another tool's cache. For one of ours, no plug-in is imported."""
    declared = declared or Declared()
    named = declared.source_format not in (None, OURS)
    if is_url(os.fspath(path)):
        if named:
            raise UsageError("Another tool's cache is read from a folder. Mount or copy the URL.")
        return False
    store = open_store(path)
    try:
        require_cache(store)
    except NotACacheError:
        if declared.source_format == OURS or store.kind("") != "folder":
            return False
        folder = ForeignFolder(store.name, Path(store.address))
        return named or read_record(store) is not None or bool(_recognized(folder))
    if named:
        raise UsageError(f"{store.name} is a speccache cache. Leave out --from.")
    return False


def open_foreign(
    path: str | os.PathLike[str], declared: Declared, reporter: Reporter
) -> tuple[str, ForeignCache]:
    """Return the format's name and the cache, of a folder that `is_foreign` has accepted."""
    store = open_store(path)
    folder = ForeignFolder(store.name, Path(store.address), declared, reporter)
    if record := read_record(store):
        if not record.complete:
            raise IncompleteCacheError(
                f"{store.name} is incomplete: the conversion into it has not finished. Run the "
                "same `speccache convert` command again: it resumes where it stopped."
            )
        folder.declared = _with_recorded(folder, Declared.parse(**record.declared))
        folder.export = record
    recognized = _recognized(folder)
    if folder.declared.source_format is not None:
        format = format_named(folder.declared.source_format, "--from")
        if recognized and all(other.open is not format.open for other in recognized):
            raise UsageError(
                f"{store.name} holds files of {recognized[0].name}, not of {format.name}. Leave "
                "out --from."
            )
    else:
        format, *others = recognized
        if others:
            raise UsageError(
                f"{store.name} holds files of {format.name} and of {others[0].name}. Give the "
                "folder of one cache, or choose with --from (source_format= in Python)."
            )
    try:
        return format.name, format.open(folder)
    except DamagedFileError as error:
        raise UnusableCacheError(
            f"{store.name}/{error}. Restore that file from a copy, or have the tool that wrote it "
            "write it again.",
            [Problem(error.file, error.cause)],
        ) from None


def _recognized(folder: ForeignFolder) -> list[ForeignFormat[Any]]:
    return [f for f in installed_formats().values() if f.recognizes and f.recognizes(folder)]


def _with_recorded(folder: ForeignFolder, recorded: Declared) -> Declared:
    said, written = folder.declared, recorded.keywords()
    if said.source_format and recorded.source_format:
        # A format's variants share its reader.
        formats = [format_named(d.source_format or "", "--from") for d in (said, recorded)]
        if formats[0].open is formats[1].open:
            said = dataclasses.replace(said, source_format=recorded.source_format)
    for name, value in written.items():
        if getattr(said, name) not in (None, value):
            flag = "--from" if name == "source_format" else f"--{name.replace('_', '-')}"
            raise UsageError(
                f"`speccache convert` wrote {folder.name} with {name} {value}, not "
                f"{getattr(said, name)}. Leave out {flag}."
            )
    return dataclasses.replace(said, **written)
