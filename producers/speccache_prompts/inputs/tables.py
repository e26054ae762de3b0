"""The rows of Arrow tables, as the JSON that they were made from."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from speccache_prompts.inputs.raw_rows import RawRow

BATCH_ROWS = 64
Restore = Callable[[Any], Any]


def table_rows(batches: Iterable[pa.RecordBatch | pa.Table], name: str) -> Iterator[RawRow]:
    number = 0
    for batch in batches:
        batch.validate(full=True)
        restore = _restorer(pa.struct(batch.schema))
        for start in range(0, batch.num_rows, BATCH_ROWS):
            piece = batch.slice(start, BATCH_ROWS)
            size = piece.nbytes // piece.num_rows
            for row in piece.to_pylist():
                number += 1
                yield RawRow(name, number, restore(row), size)


def _restorer(kind: pa.DataType) -> Restore:
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _json_value
    if pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        # A table gives each struct the keys of all the others, as nulls that were never written.
        return lambda row: {key: fields[key](item) for key, item in row.items() if item is not None}
    if pa.types.is_map(kind):
        restore = _restorer(kind.item_type)
        return lambda pairs: {str(key): item and restore(item) for key, item in pairs}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        restore = _restorer(kind.value_type)
        if restore is not _unchanged:
            return lambda items: [item and restore(item) for item in items]
    return _unchanged


def _unchanged(value: Any) -> Any:
    return value


def _json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
