"""Finds the repeated flags of a command line, of which only the last takes effect."""

from collections import Counter
from collections.abc import Iterator
from typing import Any


def describe_repeats(command: Any, context: Any, args: list[str]) -> Iterator[str]:
    """Yield a warning for each flag, and each key of a KEY=VALUE flag, that was overridden."""
    values, _, order = command.make_parser(context).parse_args(list(args))
    for option, count in Counter(order).items():
        if count == 1:
            continue
        name, value = option.opts[0], values[option.name]
        if option.multiple:
            pairs = [text.partition("=") for text in value if option.metavar == "KEY=VALUE"]
            last = {key: text for key, _, text in pairs}
            for key, times in Counter(key for key, _, _ in pairs).items():
                if times > 1:
                    yield _overridden(f"{name} {key}", times, repr(last[key]))
        elif not option.is_flag:
            yield _overridden(name, count, repr(value))
        elif option.secondary_opts:
            opposite = option.secondary_opts[0]
            yield _overridden(f"{name} or {opposite}", count, name if value else opposite)


def _overridden(name: str, count: int, last: str) -> str:
    return f"{name} was given {count} times, and only the last is used: {last}."
