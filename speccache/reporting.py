"""How long-running work tells its caller what is going on."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

logger = logging.getLogger("speccache")


class Reporter:
    """Sends notes and warnings to the `speccache` logger. Subclass it to show progress."""

    def note(self, message: str) -> None:
        logger.info("%s", message)

    def warn(self, message: str) -> None:
        logger.warning("%s", message)

    def progress(self, stage: str, done: int, total: int | None, unit: str) -> None:
        """Called often, from any thread. `total` is None while it is unknown."""

    def time_spent(self, seconds: Mapping[str, float]) -> None:
        """Called before a capture's `progress`, with rank 0's time in the forward and each wait."""


@dataclass(frozen=True)
class CommandTerms:
    """How messages name the running command and its flags. Several commands use the Writer."""

    work: str = "capture"
    out: str = "--out"
    #: What the user can do when the output is too large.
    shrink: str = (
        "capture less (--limit, --max-length, fewer --layers or --fields, a smaller --codec)"
    )


_terms: ContextVar[CommandTerms] = ContextVar("command_terms")


def terms() -> CommandTerms:
    return _terms.get(CommandTerms())


@contextlib.contextmanager
def using_terms(work: str, out: str, shrink: str) -> Iterator[None]:
    token = _terms.set(CommandTerms(work, out, shrink))
    try:
        yield
    finally:
        _terms.reset(token)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.95 or unit == "TB":
            break
        count /= 1000
    return f"{count:,.0f} B" if unit == "B" else f"{count:,.1f} {unit}"


def format_shares(seconds: Mapping[str, float]) -> str:
    """Give the forward's share of a rank's time, and then those of the waits that are notable."""
    total = sum(seconds.values()) or 1
    return ", ".join(
        f"{'other ranks' if name == 'ranks' else name} {part / total:.0%}"
        for name, part in seconds.items()
        if name == "forward" or part / total > 0.005
    )


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def name_some(items: Iterable[object], most: int = 8) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
