"""The hidden states' blocks, under any codec but `raw`. Importing this loads numba."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import compact, int8, lossless
from speccache.codecs.sections import BlockReader
from speccache.format.codec import Codec
from speccache.format.fields import Field
from speccache.format.hashing import Bytes

# glibc gives a chunk's temporaries back to the system at once, until it has freed one larger
# piece. Their page faults would cost more than the codecs' own work.
np.empty(30 << 20, np.uint8)


class ParsedChunk(Protocol):
    """A block, taken apart and checked."""

    def write(self, first: int, out: NDArray[Any]) -> None:
        """Fill `out`, whose rows are contiguous, with the rows from `first` on."""


_PARSERS: dict[str, Callable[[Field, int, BlockReader, ParsedChunk | None], ParsedChunk]] = {
    "lossless": lossless.LosslessChunk.parse,
    "int8": int8.Int8Chunk.parse,
    "compact": compact.CompactChunk.parse,
}


def encode(codec: Codec, field: Field, values: NDArray[Any], base: ParsedChunk | None) -> bytes:
    """`base` is the same tokens' chunk in the column's base."""
    if codec.name == "compact":
        levels = base.levels if isinstance(base, compact.CompactChunk) else None
        return compact.encode(field, values, codec.error, levels)
    return int8.encode(field, values) if codec.name == "int8" else lossless.encode(values)


def parse(
    codec: str, field: Field, tokens: int, block: Bytes, base: ParsedChunk | None
) -> ParsedChunk:
    reader = BlockReader(block)
    chunk = _PARSERS[codec](field, tokens, reader, base)
    reader.finish()
    return chunk
