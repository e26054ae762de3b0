"""Parses and checks the target's config and tokenizer, and the shapes of its head."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.fields import HIDDEN_FIELDS, Field
from speccache.format.limits import MAX_DOCUMENT_BYTES


def parse_config(data: bytes) -> dict[str, Any]:
    try:
        config = json.loads(data.decode())
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(paths.CONFIG, f"is not valid JSON ({error})") from None
    if not isinstance(config, dict):
        raise DamagedFileError(paths.CONFIG, "is not a JSON object")
    return config


def unpack_tokenizer(packed: bytes) -> str:
    try:
        text = bytearray()
        with gzip.open(io.BytesIO(packed)) as stream:
            # In pieces: one read up to the limit would reserve that much memory.
            while len(text) <= MAX_DOCUMENT_BYTES and (piece := stream.read(1 << 20)):
                text += piece
        if len(text) > MAX_DOCUMENT_BYTES:
            raise ValueError(f"it unpacks to over {MAX_DOCUMENT_BYTES:,} bytes")
        return text.decode()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DamagedFileError(paths.TOKENIZER, f"cannot be read ({error})") from None


def head_fits(
    shapes: Mapping[str, tuple[int, ...]], fields: Iterable[Field], num_logits: int
) -> bool:
    embedding = shapes.get("embedding.weight", ())
    rows, width = (*shapes.get("head.weight", embedding), 0, 0)[:2]
    expected = {
        "embedding.weight": (*embedding[:1], width),
        "head.weight": (rows, width),
        "head.bias": (rows,),
        "norm.weight": (width,),
        "norm.bias": (width,),
    }
    return (
        len(embedding) == 2
        and rows >= num_logits
        and all(field.width == width for field in fields if field.name in HIDDEN_FIELDS)
        and all(shapes[name] == expected[name] for name in shapes.keys() & expected.keys())
    )
