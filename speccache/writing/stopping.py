"""What the user is told when a command other than capture has to stop writing."""

import contextlib
import re
from collections.abc import Iterator

from speccache.errors import CaptureError, PreflightError, SpeccacheError


@contextlib.contextmanager
def explaining_stops(work: str) -> Iterator[None]:
    """`work` begins the message, as in "The merge into cache"."""
    try:
        yield
    except OSError as error:
        if isinstance(error, SpeccacheError):
            raise
        raise CaptureError(
            f"{work} stopped: {error}. What was published is safe. Mend that, and run the same "
            "command again: it resumes."
        ) from error


@contextlib.contextmanager
def reworded(work: str, destination: str, smaller: str) -> Iterator[None]:
    """The Writer speaks of a capture and its flags. Put in those of the command that uses it."""
    try:
        yield
    except (PreflightError, CaptureError) as error:
        text = re.sub(r"capture less \(.*?\)", smaller, str(error))
        text = re.sub(r"\b(The|a speccache|holds a) capture ", rf"\1 {work} ", text)
        raise type(error)(re.sub(r" --out\b", f" {destination}", text)) from error.__cause__
