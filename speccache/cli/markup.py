"""HTML in which any plain string is text. Only `tag` makes markup."""

import html
from collections.abc import Iterable, Sequence

from speccache.cli.terminal import printable


class Markup(str):
    """HTML that is already escaped."""


def tag(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """An attribute's underscores become hyphens, and a last one is dropped, as in `class_`."""
    settings = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    return Markup(f"<{name}{settings}>{''.join(map(_escaped, parts))}</{name}>")


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> Markup:
    head = [tag("tr", (tag("th", name) for name in heads))] if heads else []
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, body, class_=kind), class_="scroll")


def _escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))
