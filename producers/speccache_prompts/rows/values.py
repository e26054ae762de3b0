"""Checking and describing the JSON values in a row."""

import contextlib
import json
from typing import Any

from speccache_prompts.errors import BadRow
from speccache_prompts.inputs.raw_rows import parse_json


def kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
    if type(value) in (int, float):
        return "a number"
    return "null" if value is None else kinds.get(type(value), type(value).__name__)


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


def decoded(value: Any, what: str) -> Any:
    """Tables often keep free-form JSON as text."""
    return parse_json(value, what=what) if isinstance(value, str) else value


def decoded_object(value: Any) -> Any:
    """Like `decoded`, for a value that may as well be prose."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(BadRow):
            return parse_json(value, what="a value")
    return value


def without(value: Any, path: str) -> Any:
    """Leave out a key. In `a.b`, `b` is a key of the object `a`, or of each object in it."""
    if isinstance(value, list):
        return [without(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    outer, _, inner = path.partition(".")
    return {
        key: without(decoded_object(item), inner) if key.strip().lower() == outer else item
        for key, item in value.items()
        if key.strip().lower() != path
    }


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list) else [value]


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise BadRow("the row holds a value that JSON cannot express", str(error)) from None
