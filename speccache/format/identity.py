"""What makes two captures the same, and how to say where they are not."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pydantic
from pydantic import JsonValue

from speccache.errors import IdentityError, UsageError
from speccache.format.documents import first_validation_error
from speccache.format.fields import HIDDEN_FIELDS, Field
from speccache.format.hashing import canonical_json
from speccache.reporting import terms

#: The one member that takes a pass over the data to know: the hash of all ids and masks.
TOKENS = "tokens"
#: The member of a plan's origin in which a prompt source states the version of its parsing. It is
#: no part of the identity, since most data gives the same tokens under every version.
ROW_PARSER = "row_parser"

_MAX_SHOWN = 12
_MISSING = object()


def join_identity(fields: Iterable[Field], *parts: Mapping[str, Any]) -> dict[str, JsonValue]:
    """Join the parts with what the fields say, as plain JSON values in one order."""
    identity: dict[str, Any] = {}
    for field in fields:
        identity.setdefault("fields", []).append(field.name)
        if field.name in HIDDEN_FIELDS:
            identity["dtype"] = field.dtype
        if field.name == "aux_hidden":
            identity["layers"] = field.layers
    for part in parts:
        for name, value in part.items():
            if name == TOKENS or identity.setdefault(name, value) != value:
                raise UsageError(f"The identity's member {name!r} is taken. Give it another name.")
    try:
        plain = json.loads(json.dumps(identity, sort_keys=True, allow_nan=False))
        return pydantic.TypeAdapter(dict[str, JsonValue]).validate_python(plain)
    except pydantic.ValidationError as error:
        raise UsageError(
            f"The identity is not plain JSON: {first_validation_error(error)}."
        ) from None
    except (TypeError, ValueError) as error:
        raise UsageError(f"The identity is not plain JSON: {error}.") from None


def differences(
    first: Mapping[str, Any], second: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, str, str]]:
    """Yield the name of each member that differs, with both values as text."""
    for name in sorted(first.keys() | second.keys()):
        one, other = first.get(name, _MISSING), second.get(name, _MISSING)
        if isinstance(one, Mapping) and isinstance(other, Mapping):
            yield from differences(one, other, f"{prefix}{name}.")
        elif _MISSING in (one, other) or canonical_json(one) != canonical_json(other):
            yield prefix + name, _show(one), _show(other)


def require_same(
    folder: str, cached: Mapping[str, Any], current: Mapping[str, Any], *, advice: str = ""
) -> None:
    if lines := difference_lines(differences(cached, current), "the cache", "this run"):
        heading = f"{folder} holds a {terms().work} with another identity, and was left as it is:"
        advice = advice or (
            f"Go back to the cache's values to resume it, or give a new {terms().out} folder."
        )
        raise IdentityError("\n".join([heading, *lines, advice]), differences=lines)


def difference_lines(found: Iterable[tuple[str, str, str]], first: str, second: str) -> list[str]:
    """Format the first few results of `differences`. `first` and `second` name the two sides."""
    lines = [f"  {name}: {first} has {one}, {second} has {other}" for name, one, other in found]
    if len(lines) > _MAX_SHOWN:
        lines[_MAX_SHOWN:] = [f"  and {len(lines) - _MAX_SHOWN} more"]
    return lines


def _show(value: Any) -> str:
    return "nothing" if value is _MISSING else json.dumps(value, ensure_ascii=False)
