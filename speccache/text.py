"""Decoding text files as editors save them."""

import io
import json
from pathlib import Path
from typing import Any, BinaryIO

from speccache.errors import UsageError

_ENCODING_BYTES = 4


def open_text(stream: BinaryIO, *, escape_bad_bytes: bool = False) -> io.TextIOWrapper:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark, with any line ending.

    A legacy code page cannot be told from its bytes, so none is guessed: reading raises
    `UnicodeDecodeError`. With `escape_bad_bytes`, bytes that are no UTF-8 become lone surrogates
    instead, so that a caller can refuse the one line. `stream` need not seek, and stays open.
    """
    buffered = io.BufferedReader(_Borrowed(stream))
    encoding = json.detect_encoding(buffered.peek()[:_ENCODING_BYTES])
    errors = "surrogateescape" if escape_bad_bytes and encoding.startswith("utf-8") else "strict"
    return io.TextIOWrapper(buffered, encoding, errors)


def read_text(path: str | Path, *, what: str, max_characters: int = 1 << 22) -> str:
    """Return a small text file whole. `what` names it in a `UsageError`."""
    try:
        with Path(path).expanduser().open("rb") as stream:
            text = open_text(stream, escape_bad_bytes=True).read(max_characters + 1)
        text.encode()
    except OSError as error:
        raise UsageError(
            f"Cannot read the {what} {path}: {error.strerror}. Check the path."
        ) from None
    except UnicodeDecodeError as error:
        raise UsageError(
            f"The {what} {path} is damaged {error.encoding} ({error.reason}). Save it as UTF-8."
        ) from None
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: the {what} is not UTF-8; it may be in a legacy code page "
            "such as Windows-1252. Save it as UTF-8."
        ) from None
    if len(text) > max_characters:
        raise UsageError(
            f"{path} has over {max_characters:,} characters, too many for a {what}. Check the path."
        )
    return text


class _Borrowed(io.RawIOBase):
    """A stream that closing its reader leaves open."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    @property
    def name(self) -> str:
        return str(getattr(self._stream, "name", ""))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # A pipe may give a byte at a time, and `peek` reads only once.
        data, least = b"", min(len(buffer), _ENCODING_BYTES)
        while len(data) < least and (more := self._stream.read(len(buffer) - len(data))):
            data += more
        buffer[: len(data)] = data
        return len(data)
