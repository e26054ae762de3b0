"""The packages that come with speccache's extras, and how to get those that are lacking."""

import importlib.util
import shlex
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from speccache.errors import UsageError


def require_extra(extra: str, purpose: str) -> None:
    """Raise UsageError unless each package of `extra` is there, in a version that will do.

    The remedy names the packages and not the extra, so it needs no checkout and no index that
    knows speccache. `purpose` begins the message, as in "Capturing needs ...".
    """
    unmet = {wanted: text for wanted in _requirements(extra) if (text := _problem(wanted))}
    if not unmet:
        return
    # The `pip` on PATH may be another environment's, and uv makes environments without one.
    installer = (
        [sys.executable, "-m", "pip", "install"]
        if importlib.util.find_spec("pip")
        else ["uv", "pip", "install", "--python", sys.executable]
    )
    command = shlex.join([*installer, *(f"{wanted.name}{wanted.specifier}" for wanted in unmet)])
    raise UsageError(
        f"{purpose} needs speccache's extra [{extra}]: {', '.join(unmet.values())}. Run: {command}"
    )


def _requirements(extra: str) -> list[Requirement]:
    stated = map(Requirement, metadata.requires("speccache") or ())
    return [each for each in stated if each.marker and each.marker.evaluate({"extra": extra})]


def _problem(wanted: Requirement) -> str | None:
    try:
        version = metadata.version(wanted.name)
    except metadata.PackageNotFoundError:
        return f"{wanted.name} is missing"
    # A build from a project's main branch counts as the release that it leads to.
    if Version(version).base_version not in wanted.specifier:
        return f"{wanted.name} is at {version}"
    return None
