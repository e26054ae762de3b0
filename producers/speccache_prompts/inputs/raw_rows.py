"""A row as it leaves its file, and the limits on one."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

from speccache_prompts.errors import BadRow

MAX_ROW_CHARACTERS = 1 << 26
MAX_NESTING = 100
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels"
CUT_SHORT = "the file ends in the middle of a row, so it may be truncated"


@dataclass(frozen=True)
class RawRow:
    """One unparsed row. JSON stays text until a worker parses it."""

    file: str
    line: int
    #: A function reads a cache's sample, so that rows which are only counted cost no read.
    content: str | dict[str, Any] | BadRow | Callable[[], dict[str, Any] | BadRow]
    size: int
    #: For a row that names no source.
    source: str = ""

    def loaded(self) -> Self:
        return replace(self, content=self.content()) if callable(self.content) else self

    def row(self) -> dict[str, Any]:
        assert not callable(self.content)
        if isinstance(self.content, BadRow):
            raise self.content
        if isinstance(self.content, dict):
            return self.content
        try:
            self.content.encode()
        except UnicodeEncodeError:
            raise BadRow(
                "the row is not UTF-8; if the file is in a legacy code page such as "
                "Windows-1252, save it as UTF-8"
            ) from None
        row = parse_json(self.content, what="the row")
        if isinstance(row, list) and row and isinstance(row[0], dict):
            return {"messages": row}
        if not isinstance(row, dict):
            raise BadRow("the row is not a JSON object", self.content[:80].strip())
        return row


class Part(Protocol):
    """A file, a cache, or a split of a data set."""

    @property
    def name(self) -> str: ...

    @property
    def location(self) -> str:
        """Its absolute path, URL or name on the hub."""

    @property
    def files(self) -> list[Path]:
        """The files whose content decides the rows."""

    def raw_rows(self) -> Iterator[RawRow]: ...


@dataclass(frozen=True)
class Input:
    """The parts that one `--data` names, and the range of their rows that `--split` chooses.

    Plain files need no common schema for that, as they would with `datasets`.
    """

    parts: Sequence[Part]
    bounds: tuple[str | None, str | None] = (None, None)

    def raw_rows(self, sources: Mapping[str, str]) -> Iterator[RawRow]:
        """`sources` has the default source of each part, by its location."""
        relative = any(bound and not bound.isdigit() for bound in self.bounds)
        total = sum(1 for _ in self._all({})) if relative else 0
        start, stop = (_row_number(bound, total) if bound else None for bound in self.bounds)
        return itertools.islice(self._all(sources), start, stop)

    def _all(self, sources: Mapping[str, str]) -> Iterator[RawRow]:
        for part in self.parts:
            source = sources.get(part.location)
            yield from (replace(row, source=source) if source else row for row in part.raw_rows())


def _row_number(bound: str, total: int) -> int:
    number = round(int(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
    return max(total + number, 0) if bound.startswith("-") else number


def parse_json(text: str, *, what: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise BadRow(f"{what} is not valid JSON", f"{cause} at character {error.pos + 1}") from None
    except ValueError:
        raise BadRow(f"{what} holds a number with thousands of digits") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(value)
    return value


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            item for box in containers for item in (box.values() if isinstance(box, dict) else box)
        ]
    raise BadRow(TOO_DEEP)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if item is not value[key] and item != value[key]:
                raise BadRow("a key occurs twice with different values", key)
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)
