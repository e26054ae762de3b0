"""The base of the format's JSON objects, and the value types they share."""

import json
from functools import cache
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    JsonValue,
    ValidationInfo,
    model_validator,
)

Count = Annotated[int, Field(ge=0, lt=2**53)]
Positive = Annotated[int, Field(gt=0, lt=2**53)]
Hash64 = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Hash128 = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
# No part may start with a dot, so that a path cannot leave the cache's folder.
RelativePath = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*(/[A-Za-z0-9_][A-Za-z0-9_.-]*)*$", max_length=255),
]
_FROM_FILE = object()


def _require_plain(members: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Refuse NaN and lone surrogates, both of which pydantic accepts in a JsonValue."""
    if members:
        json.dumps(members, allow_nan=False, ensure_ascii=False).encode()
    return members


JsonObject = Annotated[dict[str, JsonValue], AfterValidator(_require_plain)]


class Model(BaseModel):
    """A JSON object of the format. A constructor has defaults, and refuses a misspelt keyword."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
    )

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        """Read a file's JSON as the spec says: no default, no coercion, unknown members ignored."""
        return super().model_validate_json(
            json_data, strict=True, extra="ignore", context=_FROM_FILE, **options
        )

    @model_validator(mode="after")
    def _require_members(self, info: ValidationInfo) -> Self:
        if info.context is _FROM_FILE and (absent := _required(type(self)) - self.model_fields_set):
            raise ValueError(f"lacks the member {min(absent)}")
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return _failing_fast(handler(source))


@cache
def _required(model: type[Model]) -> frozenset[str]:
    return frozenset(name for name, field in model.model_fields.items() if not field.exclude_if)


def _failing_fast(schema: Any) -> Any:
    """Stop at a list's first error: one for each of millions of items would fill the memory."""
    if isinstance(schema, dict) and schema.get("type") in ("tuple", "list", "dict"):
        schema["fail_fast"] = True
    if isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            _failing_fast(inner)
    return schema


def is_empty(value: object) -> bool:
    """For members that are left out where they do not apply."""
    return not value


class FileEntry(Model):
    """A file of the cache, checksummed whole."""

    path: RelativePath
    bytes: Count
    checksum: Hash128
