"""Finding plug-ins through entry points."""

from collections.abc import Iterator
from importlib import metadata
from typing import Any

from speccache.errors import UsageError

PRODUCERS = "speccache.producers"
PROMPT_SOURCES = "speccache.prompts"
COMMANDS = "speccache.commands"
DRAFTS = "speccache.drafts"
FORMATS = "speccache.formats"
LAYOUTS = "speccache.layouts"


def load_plugin(group: str, name: str, flag: str) -> Any:
    installed = metadata.entry_points(group=group)
    matches = {entry.value: entry for entry in installed if entry.name == name}
    if not matches:
        raise UsageError(
            f"{flag} {name} is not installed. Choose among: {', '.join(sorted(installed.names))}; "
            f"or install the package that registers it under the entry point group {group}."
        )
    if len(matches) > 1:
        raise UsageError(
            f"Several packages register {flag} {name} ({', '.join(sorted(matches))}). "
            "Uninstall all but one."
        )
    (entry,) = matches.values()
    try:
        return entry.load()
    except ImportError as error:
        raise UsageError(
            f"{flag} {name} cannot be imported: {error}. Install what it lacks."
        ) from error


def load_plugins(group: str, what: str) -> Iterator[Any]:
    """Yield all that a group holds, in the order of its names."""
    for name in sorted(metadata.entry_points(group=group).names):
        yield load_plugin(group, name, what)
