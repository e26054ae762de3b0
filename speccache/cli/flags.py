"""The flags that several commands share, and how their values are read."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from speccache.capturing.config_file import parse_option_value
from speccache.errors import UsageError


def flag(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def switch(text: str) -> Any:
    return typer.Option(help=text, show_default=False)


CacheArgument = Annotated[str, typer.Argument(metavar="CACHE", help="The cache's folder or URL.")]
FromFlag = Annotated[
    str | None,
    flag("FORMAT", "Which tool or script wrote the cache, where its files do not tell.", "--from"),
]
SourceLayersFlag = Annotated[
    str | None,
    flag("LIST", "The layers that another tool's cache holds: outputs of decoder layers, from 0."),
]
PadIdFlag = Annotated[int | None, flag("N", "The token that pads another tool's samples.")]
LocalCacheFlag = Annotated[
    str | None, flag("FOLDER", "Where a sparse dump is decoded. Default: ~/.cache/speccache.")
]


def given_flags(context: typer.Context, names: Iterable[str]) -> dict[str, Any]:
    """Return those of `names` that were given, with each KEY=VALUE flag as a dict."""
    given = {}
    for name in names:
        value = context.params[name]
        if value not in (None, (), []):
            is_options = name.endswith("_options")
            given[name] = dict(parse_option(name, text) for text in value) if is_options else value
    return given


def parse_option(setting: str, text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise UsageError(f"--{setting[:-1].replace('_', '-')} takes KEY=VALUE, not {text!r}.")
    return key, parse_option_value(value)
