"""Cutting JSON text into rows: one a line, the items of an array, or indented objects.

The standard library's scanner finds where each row ends. ijson would not do: its parser gives no
line numbers, replaces or merges unpaired surrogates without an error, and ends the file at a NaN.
"""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from speccache import UsageError
from speccache_prompts.errors import BadRow
from speccache_prompts.inputs import raw_rows
from speccache_prompts.inputs.raw_rows import RawRow
from speccache_prompts.rows.parse import is_message

_CHUNK = 1 << 20
# Joining files with `cat` leaves byte order marks between rows; DOS tools end with Ctrl-Z.
_BLANK = " \t\n\ufeff\x1a\xa0\u200b"
_BLANKS = re.compile(f"[{_BLANK}]*")
_SCANNER = json.JSONDecoder(strict=False, parse_int=str)


def json_rows(stream: TextIO, *, name: str, path: str) -> Iterator[RawRow]:
    """`name` goes into the rows, and `path` into errors."""
    text = _Buffer(stream, path)
    first = text.next_character()
    if first == "[" and not text.holds_a_list_per_line():
        return _array_items(text, name)
    if first == "{" and text.holds_an_indented_object():
        return _objects(text, name)
    return _lines(text, name)


def _lines(text: "_Buffer", name: str) -> Iterator[RawRow]:
    number = text.line
    while line := text.read_line():
        row = line.strip(_BLANK)
        if len(line) > raw_rows.MAX_ROW_CHARACTERS:
            yield RawRow(name, number, BadRow(raw_rows.TOO_LONG), 0)
            while line and not line.endswith("\n"):
                line = text.read_line()
        elif row and not line.endswith("\n") and _is_unfinished(row):
            yield RawRow(name, number, BadRow(raw_rows.CUT_SHORT), 0)
        elif row:
            yield RawRow(name, number, row, len(row))
        number += 1


def _is_unfinished(row: str) -> bool:
    try:
        _SCANNER.raw_decode(row)
    except json.JSONDecodeError as error:
        return row.startswith(("{", "[")) and _ran_out(error)
    except RecursionError:
        pass
    return False


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether more text could fix the error. It may point at the start of a cut word."""
    return error.msg.startswith("Unterminated") or len(error.doc) - error.pos < len("-Infinity")


def _objects(text: "_Buffer", name: str) -> Iterator[RawRow]:
    while text.next_character():
        yield text.take_value(name)


def _array_items(text: "_Buffer", name: str) -> Iterator[RawRow]:
    while text.take("["):
        while not text.take("]"):
            yield text.take_value(name)
            if not text.take(",") and text.next_character() not in ("]", ""):
                raise text.error("a comma is missing between rows")
    if text.next_character():
        raise text.error("text follows the end of the JSON array")


class _Buffer:
    """A window on a text stream that knows its line number."""

    def __init__(self, stream: TextIO, path: str) -> None:
        self._stream = stream
        self._path = path
        self._text = ""
        self._at = 0
        self.line = 1

    def error(self, cause: str, lines_on: int = 0) -> UsageError:
        return UsageError(
            f"{self._path}, line {self.line + lines_on}: {cause}. Fix or fetch the file again. "
            "Bad rows can be skipped only in JSONL, where each row has a line of its own."
        )

    def next_character(self) -> str:
        """Skip blanks and return what follows without taking it; empty at the end."""
        while True:
            blanks = _BLANKS.match(self._text, self._at)
            assert blanks
            self._advance(blanks.end())
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.next_character() == character
        self._at += found
        return found

    def take_value(self, name: str) -> RawRow:
        self.next_character()
        try:
            end = self._value_end()
        except json.JSONDecodeError as error:
            if len(self._text) - self._at > raw_rows.MAX_ROW_CHARACTERS:
                raise self.error(raw_rows.TOO_LONG) from None
            cause = raw_rows.CUT_SHORT if _ran_out(error) else f"not valid JSON ({error.msg})"
            raise self.error(cause, error.doc.count("\n", self._at, error.pos)) from None
        except RecursionError:
            raise self.error(raw_rows.TOO_DEEP) from None
        raw = RawRow(name, self.line, self._text[self._at : end], end - self._at)
        self._advance(end)
        return raw

    def read_line(self) -> str:
        """Return the next line, or a piece of it that is longer than a row may be."""
        end = self._text.find("\n", self._at) + 1 or len(self._text)
        line = self._text[self._at : end]
        self._at = end
        if line.endswith("\n"):
            return line
        return line + self._stream.readline(raw_rows.MAX_ROW_CHARACTERS + 1)

    def holds_a_list_per_line(self) -> bool:
        """Whether the rows are bare lists of messages, which also begin with a bracket."""
        line = self._first_line()
        try:
            first = _SCANNER.raw_decode(line[1:].lstrip())[0]
        except (json.JSONDecodeError, RecursionError):
            # A broken first line costs a JSONL file one row, and an array all of them.
            return line.endswith("]") and bool(re.match(r'\[\s*\{\s*"(role|from|content)"', line))
        return line.endswith("]") and is_message(first)

    def holds_an_indented_object(self) -> bool:
        line = self._first_line()
        if not _is_unfinished(line):
            return False
        try:
            # A JSONL file whose first row is broken does not go on to finish that row.
            self._value_end()
        except (json.JSONDecodeError, RecursionError):
            return line == "{"
        return True

    def _first_line(self) -> str:
        while (end := self._text.find("\n", self._at)) < 0 and self._extend():
            if len(self._text) > 4 * _CHUNK:
                return ""
        return self._text[self._at : end if end >= 0 else None].strip()

    def _value_end(self) -> int:
        while True:
            try:
                return _SCANNER.raw_decode(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                too_long = len(self._text) - self._at > raw_rows.MAX_ROW_CHARACTERS
                if too_long or not _ran_out(error) or not self._extend():
                    raise

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _extend(self) -> bool:
        # Doubling keeps the rescans of one long value linear in all.
        held = len(self._text) - self._at
        more = self._stream.read(max(_CHUNK, min(held, raw_rows.MAX_ROW_CHARACTERS + 1 - held)))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
