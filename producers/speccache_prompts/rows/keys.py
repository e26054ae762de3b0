"""A row's columns or a message's keys, which know the ones that nothing has read."""

from typing import Any

from speccache_prompts.faults import BadRow


class Keys:
    def __init__(self, given: dict[str, Any]) -> None:
        #: What is not null, by its name in lower case. Looking here does not count as reading.
        self.values = {key.strip().lower(): v for key, v in given.items() if v is not None}
        size = len(self.values)
        if size < len(given) and size < sum(value is not None for value in given.values()):
            raise BadRow("two keys differ only in letter case or spaces", str(sorted(given)))
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def filled(self, *names: str) -> list[str]:
        """Those of `names` that hold something."""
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
        filled = self.filled(*names)
        for name in filled[1:]:
            if not same(self.values[filled[0]], self.values[name]):
                raise BadRow(f"{filled[0]!r} and {name!r} differ; keep one of them")
        self.ignore(*names)
        return self.take(*names)

    def ignore(self, *names: str) -> None:
        """Leave these out by design, so that they are not reported."""
        self._read.update(names)

    def unread(self) -> list[str]:
        return self.filled(*(name for name in self.values if name not in self._read))


def is_blank(value: Any) -> bool:
    """Tables fill the gaps of a column with these. NaN is how pandas does it."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or value != value


def same(first: Any, second: Any) -> bool:
    """Equal, but for the white space around text."""
    if isinstance(first, str) and isinstance(second, str):
        return first.strip() == second.strip()
    return bool(first == second)
