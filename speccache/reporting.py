"""How long-running work tells its caller what is going on."""

import logging
from collections.abc import Iterable

logger = logging.getLogger("speccache")


class Reporter:
    """Sends notes and warnings to the `speccache` logger. Subclass it to show progress."""

    def note(self, message: str) -> None:
        logger.info("%s", message)

    def warn(self, message: str) -> None:
        logger.warning("%s", message)

    def progress(self, stage: str, done: int, total: int | None, unit: str) -> None:
        """Called often, from any thread. `total` is None while it is unknown."""


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.95 or unit == "TB":
            break
        count /= 1000
    return f"{count:,.0f} B" if unit == "B" else f"{count:,.1f} {unit}"


def name_some(items: Iterable[object], most: int = 8) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
