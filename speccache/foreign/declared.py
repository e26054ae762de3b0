"""What the user declares about another tool's cache, where its files do not say."""

import dataclasses
import numbers
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from speccache.errors import UsageError
from speccache.format.fields import Layer


@dataclass(frozen=True)
class Declared:
    """Each member is a keyword of `Dataset`. None means that the user did not say."""

    source_format: str | None = None
    source_layers: tuple[Layer, ...] | None = None
    pad_id: int | None = None
    source_temperature: float | None = None
    source_top_p: float | None = None
    local_cache: str | None = None
    max_reject_rate: float = 0.05

    @classmethod
    def parse(cls, **given: Any) -> Self:
        """Check values as a caller or a command line gives them."""
        given = {name: value for name, value in given.items() if value is not None}
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(given.keys() - set(names)):
            raise UsageError(f"There is no setting {unknown[0]}. There are: {', '.join(names)}.")
        if "source_layers" in given:
            given["source_layers"] = parse_layers(given["source_layers"], "--source-layers")
        if "local_cache" in given:
            given["local_cache"] = os.fspath(given["local_cache"])
        for name, kind, most, wanted in (
            ("pad_id", int, 2**32 - 1, "a token's id"),
            ("source_temperature", float, 1e6, "a number from 0 up"),
            ("source_top_p", float, 1, "a number from 0 to 1"),
            ("max_reject_rate", float, 1, "a number from 0 to 1"),
        ):
            if name in given:
                value = given[name]
                fits = isinstance(value, numbers.Integral if kind is int else numbers.Real)
                if isinstance(value, bool) or not fits or not 0 <= value <= most:
                    raise UsageError(f"--{name.replace('_', '-')} takes {wanted}, not {value!r}.")
                given[name] = kind(value)
        return cls(**given)

    def keywords(self) -> dict[str, Any]:
        """Return the declared values, as keywords for `Dataset` or `parse`."""
        return {
            field.name: value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        }

    def require_none(self, name: str) -> None:
        """Refuse to describe the files of a cache of ours, since nothing would read that."""
        for keyword in ("source_layers", "pad_id", "source_temperature", "source_top_p"):
            if getattr(self, keyword) is not None:
                raise UsageError(
                    f"{name} is a speccache cache, which describes itself. Leave out "
                    f"--{keyword.replace('_', '-')}."
                )

    def flags(self) -> list[str]:
        """Return the flags with which `validate` and `inspect` open the same cache."""
        values = {
            "from": self.source_format,
            "source-layers": self.source_layers and spell_layers(self.source_layers),
            "pad-id": self.pad_id,
            "local-cache": self.local_cache,
        }
        return [f"--{name}={value}" for name, value in values.items() if value is not None]


def parse_layers(given: Iterable[Layer] | str, flag: str) -> tuple[Layer, ...]:
    try:
        is_text = isinstance(given, str)
        items: Any = str(given).strip("[] ").replace(",", " ").split() if is_text else given
        layers: tuple[Layer, ...] = tuple(
            "final" if item == "final" else int(item) if is_text else operator.index(item)
            for item in items
        )
    except (TypeError, ValueError):
        layers = ()
    distinct = 0 < len(layers) == len(set(layers))
    if not distinct or any(layer != "final" and not -1 <= layer < 2**31 for layer in layers):
        raise UsageError(
            f"{flag} takes a list like 1,8,14, with each layer once, not {given!r}. Layer i is the "
            "output of decoder layer i, from 0; -1 is the embedding's output, and final the state "
            "after the final norm."
        )
    return layers


def spell_layers(layers: Iterable[Layer]) -> str:
    return ",".join(map(str, layers))
