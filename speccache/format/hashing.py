"""Checksums of bytes, hashes of values, and the digest."""

import json
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from speccache.format.fields import Column, Field

#: Values are hashed in pieces of this many tokens, however they are stored.
PIECE_TOKENS = 256

Bytes = bytes | bytearray | memoryview


def as_bytes(values: NDArray[Any]) -> memoryview:
    """View an array's bytes, copying only one that is not contiguous."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def block_checksum(data: Bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def checksum(*pieces: Bytes) -> str:
    return stream_checksum(pieces)


def stream_checksum(pieces: Iterable[Bytes]) -> str:
    hasher = xxhash.xxh3_128()
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()


def column_hashes(column: Column, values: NDArray[Any]) -> bytes:
    """Hash one sample's values in one column, piece by piece."""
    if column.field.kind == "integer":
        values = values.astype(np.int64)
    return b"".join(
        xxhash.xxh3_64_digest(as_bytes(values[start : start + PIECE_TOKENS]))
        for start in range(0, len(values), PIECE_TOKENS)
    )


def sample_hash(hashes_by_column: Mapping[str, bytes]) -> str:
    return stream_checksum(hashes_by_column[name] for name in sorted(hashes_by_column))


def field_meaning(field: Field) -> dict[str, Any]:
    """What the digest takes from a field: all but the width of its integers."""
    # By name, so that a member that a later version adds changes no digest.
    members = field.model_dump(mode="json", include={"name", "shape", "layers", "attributes"})
    return members | {"dtype": "int64" if field.kind == "integer" else field.dtype}


class Digest:
    """A cache's digest, fed with its samples' hashes in order."""

    def __init__(self, fields: Iterable[Field]) -> None:
        meaning = [field_meaning(field) for field in sorted(fields, key=lambda field: field.name)]
        self._hasher = xxhash.xxh3_128(canonical_json(meaning) + b"\n")

    def add(self, sample_hash: str) -> None:
        self._hasher.update(bytes.fromhex(sample_hash))

    def hexdigest(self) -> str:
        return self._hasher.hexdigest()


def canonical_json(value: Any) -> bytes:
    """Spell a JSON value in the one way that the spec allows for hashing."""
    return json.dumps(
        _without_floats(value), sort_keys=True, separators=(",", ":"), ensure_ascii=False
    ).encode()


def _without_floats(value: Any) -> Any:
    # Languages print fractions differently, but agree on their bits.
    if isinstance(value, float):
        is_integer = value.is_integer() and abs(value) < 2**53
        return int(value) if is_integer else "f64:" + struct.pack(">d", value).hex()
    if isinstance(value, Mapping):
        return {key: _without_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_floats(item) for item in value]
    return value
