"""Fields (what a sample holds) and the columns that store them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import JsonValue

from speccache.format.limits import MAX_COLUMNS, MAX_EXPANSION, MAX_WIDTH
from speccache.format.model import Count, JsonObject, Model, Positive

FloatType = Literal["bfloat16", "float16", "float32"]
DType = Literal["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", FloatType]
Layer = Annotated[int, pydantic.Field(ge=-1)] | Literal["final"]

HIDDEN_FIELDS = ("aux_hidden", "last_hidden", "last_hidden_prenorm")
TOPK_FIELDS = ("topk_ids", "topk_logprobs")
#: The short names that `--fields` and `fields=` also take.
FIELD_ALIASES = {
    "aux": ("aux_hidden",),
    "last": ("last_hidden",),
    "prenorm": ("last_hidden_prenorm",),
    "topk": TOPK_FIELDS,
    "routes": ("routed_experts",),
}
# Kind of value and number of dimensions per token, in the order that caches list them.
_STANDARD = {
    "input_ids": ("integer", 0),
    "loss_mask": ("bool", 0),
    **dict.fromkeys(HIDDEN_FIELDS, ("float", 1)),
    "topk_ids": ("integer", 1),
    "topk_logprobs": ("float", 1),
    "routed_experts": ("integer", 2),
}
_STANDARD_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "aux_hidden": {"streams": Positive, "reduction": Literal["mean"]},
    "topk_logprobs": {
        "kind": Literal["raw", "policy"],
        "temperature": Annotated[float, pydantic.Field(ge=0)],
        "top_p": Annotated[float, pydantic.Field(ge=0, le=1)],
        "rows": Literal["supervised", "all"],
        "lossy": bool,
    },
    "routed_experts": {"num_experts": Positive, "moe_layers": list[Count]},
}
# Neither Arrow nor numpy has bfloat16, and Arrow packs booleans into bits.
_STORAGE_DTYPES = {"bfloat16": "uint16", "bool": "uint8"}
# Reading one hidden column under `compact` decodes at most this many.
_CHAIN_COLUMNS = 8


class Field(Model):
    """One kind of value that a cache holds for every token."""

    name: str = pydantic.Field(pattern=r"^[a-z][a-z0-9_]*$", max_length=64)
    dtype: DType = pydantic.Field(description="As stored.")
    shape: tuple[Positive, ...] = pydantic.Field(
        default=(), max_length=4, description="Of one token's value, in one layer."
    )
    layers: tuple[Layer, ...] | None = pydantic.Field(
        default=None, min_length=1, description="One column each; read as an axis after the tokens."
    )
    attributes: JsonObject = pydantic.Field(
        default_factory=dict, description="Whatever else decides the meaning of the values."
    )

    @property
    def kind(self) -> Literal["bool", "integer", "float"]:
        if self.dtype == "bool":
            return "bool"
        return "float" if "float" in self.dtype else "integer"

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def ragged(self) -> bool:
        """Whether a token stores only its filled slots."""
        return self.name in TOPK_FIELDS

    @property
    def storage_dtype(self) -> np.dtype[Any]:
        """The numpy dtype that holds the stored bits, such as uint16 for bfloat16."""
        return np.dtype(_STORAGE_DTYPES.get(self.dtype, self.dtype))

    @property
    def carrier(self) -> np.dtype[Any]:
        """An alias of `storage_dtype`, for existing programs."""
        return self.storage_dtype

    def column_name(self, layer: Layer | None = None) -> str:
        if layer == "final":
            return "last_hidden"
        return self.name if layer is None else f"{self.name}.{layer}"

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        kind, rank = _STANDARD.get(self.name, (self.kind, len(self.shape)))
        if (self.kind, len(self.shape)) != (kind, rank):
            raise ValueError(f"{self.name} needs a {kind} dtype and a shape of {rank} dimensions")
        if self.width > MAX_WIDTH:
            raise ValueError(
                f"{self.name} has {self.width} values a token; the limit is {MAX_WIDTH}"
            )
        if self.name in _STANDARD and (self.layers is None) == (self.name == "aux_hidden"):
            raise ValueError("of the standard fields, aux_hidden needs layers and no other has any")
        for layer, count in Counter(self.layers or ()).items():
            if count > 1:
                raise ValueError(f"layer {layer} is listed twice")
            if layer == "final" and self.name != "aux_hidden":
                raise ValueError("only aux_hidden can name 'final' as a layer")
        if self.ragged and self.dtype == "bfloat16":
            raise ValueError("topk_logprobs is stored as float16 or float32")
        if self.name == "routed_experts" and self.dtype.startswith("u"):
            raise ValueError("routed_experts needs a signed dtype, since -1 means not captured")
        self._check_attributes()
        return self

    def _check_attributes(self) -> None:
        if _has_huge_integer(self.attributes):
            raise ValueError("an attribute has an integer of 2**53 or more: give it as a string")
        for name, kind in _STANDARD_ATTRIBUTES.get(self.name, {}).items():
            if name in self.attributes:
                try:
                    pydantic.TypeAdapter(kind).validate_python(self.attributes[name], strict=True)
                except pydantic.ValidationError as error:
                    cause = error.errors()[0]["msg"]
                    raise ValueError(f"the attribute {name} of {self.name}: {cause}") from None
        moe_layers = self.attributes.get("moe_layers") if self.name == "routed_experts" else None
        if isinstance(moe_layers, list) and len(moe_layers) != self.shape[0]:
            raise ValueError(f"moe_layers must name {self.shape[0]} layers, one for each entry")


def _has_huge_integer(value: JsonValue) -> bool:
    """Many JSON parsers would round one, and so derive another digest."""
    if isinstance(value, dict | list):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) >= 2**53


@dataclass(frozen=True)
class Column:
    """A field, or one layer of it, as a shard stores it."""

    name: str
    field: Field
    layer: int | None
    #: Its first block among a chunk's. A ragged column has two: offsets, then values.
    part: int
    #: The column from which `compact` predicts this one.
    base: "Column | None" = None

    # These are cached, since a reader asks for them at every block.

    @cached_property
    def ragged(self) -> bool:
        return self.field.ragged

    @cached_property
    def hidden(self) -> bool:
        return self.field.name in HIDDEN_FIELDS

    @cached_property
    def storage_dtype(self) -> np.dtype[Any]:
        return self.field.storage_dtype

    @cached_property
    def token_bytes(self) -> int:
        """Bytes for one token with every slot filled."""
        return self.field.width * self.field.storage_dtype.itemsize + 4 * self.field.ragged

    def least_block_bytes(self, tokens: int) -> int:
        """Of a chunk's first part, under any codec but `raw`."""
        return -(-tokens * (4 if self.ragged else self.token_bytes) // MAX_EXPANSION)


def columns_of(fields: Iterable[Field]) -> dict[str, Column]:
    """Return the columns by name, in a shard's order."""
    columns = {}
    hidden: list[Column] = []
    part = 0
    for field in fields:
        for layer in field.layers or [None]:
            if layer != "final":
                name = field.column_name(layer)
                is_hidden = field.name in HIDDEN_FIELDS
                base = hidden[-1] if is_hidden and len(hidden) % _CHAIN_COLUMNS else None
                columns[name] = Column(name, field, layer, part, base)
                if is_hidden:
                    hidden.append(columns[name])
                part += 2 if field.ragged else 1
    return columns


def count_parts(columns: Iterable[Column]) -> int:
    return sum([1 + column.ragged for column in columns])


def in_standard_order(fields: Iterable[Field]) -> tuple[Field, ...]:
    ranks = {name: rank for rank, name in enumerate(_STANDARD)}
    return tuple(sorted(fields, key=lambda field: (ranks.get(field.name, len(ranks)), field.name)))


def check_field_set(fields: tuple[Field, ...]) -> tuple[Field, ...]:
    """Raise ValueError unless the fields can stand together in one cache."""
    by_name = {field.name: field for field in fields}
    if len(by_name) < len(fields):
        raise ValueError("a field is listed twice")
    if not {"input_ids", "loss_mask"} <= by_name.keys():
        raise ValueError("every cache holds input_ids and loss_mask")
    if len(columns_of(fields)) > MAX_COLUMNS:
        raise ValueError(f"the fields need more than {MAX_COLUMNS} columns")
    hidden = [by_name[name] for name in HIDDEN_FIELDS if name in by_name]
    if len({(field.dtype, field.shape) for field in hidden}) > 1:
        raise ValueError("all hidden states need one dtype and one width")
    if any("final" in (field.layers or ()) for field in hidden) and "last_hidden" not in by_name:
        raise ValueError("the layer 'final' names last_hidden, which is not among the fields")
    topk = [by_name[name] for name in TOPK_FIELDS if name in by_name]
    if topk and (len(topk) < 2 or topk[0].shape != topk[1].shape):
        raise ValueError("topk_ids and topk_logprobs come together, with one shape")
    return fields


Fields = Annotated[tuple[Field, ...], pydantic.AfterValidator(check_field_set)]
