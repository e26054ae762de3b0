"""The keys of a row, a message or a part, with a record of which ones were read."""

from typing import Any

from speccache_prompts.errors import IGNORE_COLUMN, BadRow
from speccache_prompts.rows.values import is_blank, kind_of, same


class Keys:
    def __init__(self, given: dict[str, Any]) -> None:
        #: What is not null, by its name in lower case. Looking here does not count as reading.
        self.values = {key.strip().lower(): v for key, v in given.items() if v is not None}
        size = len(self.values)
        if size < len(given) and size < sum(value is not None for value in given.values()):
            raise BadRow("two keys differ only in letter case or spaces", str(sorted(given)))
        self._read: set[str] = set()
        self._children: list[Keys] = []

    def child(self, given: dict[str, Any]) -> "Keys":
        """Return the keys of an object within this one, so that `descendants` finds them."""
        self._children.append(keys := Keys(given))
        return keys

    def descendants(self) -> list["Keys"]:
        return [keys for child in self._children for keys in (child, *child.descendants())]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def filled(self, *names: str) -> list[str]:
        """Those of `names` that hold something."""
        if self.values.keys().isdisjoint(names):
            return []
        return [name for name in names if name in self.values and not is_blank(self.values[name])]

    def first(self, *names: str) -> str | None:
        """The first name that holds something, or else the first that is there."""
        there = [name for name in names if name in self.values]
        return (self.filled(*there) or there)[0] if there else None

    def take(self, *names: str) -> Any:
        """Read the value of `first`, if there is one."""
        if (name := self.first(*names)) is None:
            return None
        self._read.add(name)
        return self.values[name]

    def take_agreed(self, *names: str) -> Any:
        """Like `take`, for synonyms that must not contradict each other."""
        if self.values.keys().isdisjoint(names):
            return None
        filled = self.filled(*names)
        for name in filled[1:]:
            if not same(self.values[filled[0]], self.values[name]):
                raise BadRow(f"{filled[0]!r} and {name!r} differ; keep one of them")
        self.ignore(*names)
        return self.take(*names)

    def take_text(self, *names: str) -> str | None:
        value = self.take_agreed(*names)
        if not isinstance(value, str) and not is_blank(value):
            raise BadRow(f"{self.first(*names)!r} is not text", f"it is {kind_of(value)}")
        return value if isinstance(value, str) and value else None

    def take_id(self, *names: str) -> str | None:
        """Like `take_text`, but an id may also be a whole number."""
        value = self.take_agreed(*names)
        return str(value) if type(value) is int else self.take_text(*names)

    def take_flag(self, *names: str) -> bool | None:
        value = self.take_agreed(*names)
        if is_blank(value):
            return None
        if value not in (0, 1):
            raise BadRow(
                f"{self.first(*names)!r} is neither true nor false", repr(value), IGNORE_COLUMN
            )
        return bool(value)

    def ignore(self, *names: str) -> None:
        """Leave these out by design, so that they are not reported."""
        self._read.update(names)

    def unread(self) -> list[str]:
        return self.filled(*(name for name in self.values if name not in self._read))
