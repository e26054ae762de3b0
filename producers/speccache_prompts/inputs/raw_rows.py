"""A row as it leaves its file, and the limits on one."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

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
    content: str | dict[str, Any] | BadRow
    size: int

    def row(self) -> dict[str, Any]:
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


class Input(Protocol):
    """A file, or a split of a data set."""

    @property
    def files(self) -> list[Path]:
        """The files whose content decides the rows."""

    def raw_rows(self) -> Iterator[RawRow]: ...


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
