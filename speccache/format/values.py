"""Values that no cache may hold. The writer rejects them and `validate` looks for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.format.fields import HIDDEN_FIELDS, Column, Field

_INFINITY_BITS = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F800000}
# In a narrower state, equal values can be chance.
_MIN_CONSTANT_WIDTH = 8


@dataclass(frozen=True)
class InvalidValue:
    reason: str
    column: str
    token: int

    @property
    def place(self) -> str:
        return f"{self.column}, first at token {self.token}"


def find_invalid_value(
    column: Column, values: NDArray[Any], vocab_size: int | None, *, is_finite: bool = False
) -> InvalidValue | None:
    """Check one sample's values in one column, given in their storage dtype.

    `is_finite` saves a pass over floats that are known to hold no NaN or Inf.
    """
    field = column.field
    rows = values.reshape(len(values), -1)
    checks: list[tuple[str, NDArray[np.bool_] | None]] = []
    if field.name == "topk_logprobs":
        checks.append(("NaN or +Inf values", ~(rows < np.inf)))
        checks.append(("a top-k row that is not best first", rows[:, 1:] > rows[:, :-1]))
    elif field.kind == "float":
        checks.append(("NaN or Inf values", None if is_finite else _not_finite(field, rows)))
        if field.name in HIDDEN_FIELDS:
            checks += _dead_rows(column, rows)
    elif field.kind == "bool":
        checks.append(("a boolean that is neither 0 nor 1", rows > 1))
    elif field.name in ("input_ids", "topk_ids"):
        checks.append(("a token id outside the vocabulary", _outside(rows, 0, vocab_size)))
    elif field.name == "routed_experts":
        num_experts = field.attributes.get("num_experts")
        limit = num_experts if isinstance(num_experts, int) else None
        checks.append(("an expert id out of range", _outside(rows, -1, limit)))
    for reason, flags in checks:
        if flags is not None and flags.any():
            return InvalidValue(
                reason, column.name, int(flags.reshape(len(rows), -1).any(1).argmax())
            )
    return None


def to_float32(field: Field, values: NDArray[Any]) -> NDArray[np.float32]:
    if field.dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def _outside(rows: NDArray[Any], low: int, limit: int | None) -> NDArray[np.bool_]:
    wide = rows.astype(np.int64)
    return wide < low if limit is None else (wide < low) | (wide >= limit)


def _not_finite(field: Field, rows: NDArray[Any]) -> NDArray[np.bool_] | None:
    # As integers, the highest signed and unsigned values are the extremes of either sign. Two
    # such reductions allocate nothing, and run at the speed of memory.
    infinity = _INFINITY_BITS[field.dtype]
    sign = 1 << (8 * rows.itemsize - 1)
    bits = rows.view(f"u{rows.itemsize}")
    if rows.view(f"i{rows.itemsize}").max() < infinity and bits.max() < (sign | infinity):
        return None
    return ~np.isfinite(to_float32(field, rows))


def _dead_rows(column: Column, rows: NDArray[Any]) -> list[tuple[str, NDArray[np.bool_] | None]]:
    # A real state hardly ever starts with three values of one magnitude. The shift drops the sign.
    if rows.shape[1] >= 3:
        bits = rows.view(f"u{rows.itemsize}")
        first = bits[:, 0]
        if np.count_nonzero(((first ^ bits[:, 1]) | (first ^ bits[:, 2])) << 1) == len(rows):
            return []
    ends = to_float32(column.field, rows[:, [0, -1]])
    suspects = np.flatnonzero(ends[:, 0] == ends[:, 1])
    suspect_rows = to_float32(column.field, rows[suspects])
    constant = np.zeros(len(rows), np.bool_)
    constant[suspects] = (suspect_rows == suspect_rows[:, :1]).all(1)
    zero = constant & (ends[:, 0] == 0)
    # A padding token's embedding is zero by design.
    if column.layer == -1 and not constant.all():
        return []
    return [
        ("an all-zero state", zero),
        ("a constant state", constant if rows.shape[1] >= _MIN_CONSTANT_WIDTH else None),
    ]
