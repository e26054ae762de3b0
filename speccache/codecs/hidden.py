"""The hidden states' blocks, under any codec but `raw`. Importing this loads numba."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import compact, int8, lossless
from speccache.codecs.sections import BlockReader
from speccache.codecs.stages import EncodedBlock, ParsedChunk, Quantised
from speccache.format.codec import Codec
from speccache.format.fields import Column, Field
from speccache.format.hashing import Bytes

# glibc gives a chunk's temporaries back to the system at once, until it has freed one larger
# piece. Their page faults would cost more than the codecs' own work.
np.empty(30 << 20, np.uint8)

_PARSERS: dict[str, Callable[[Field, int, BlockReader, ParsedChunk | None], ParsedChunk]] = {
    "lossless": lossless.LosslessChunk.parse,
    "int8": int8.Int8Chunk.parse,
    "compact": compact.CompactChunk.parse,
}

_ENCODERS: dict[str, Callable[[Codec, Column, NDArray[Any], Any, NDArray[Any]], EncodedBlock]] = {
    "lossless": lossless.encode,
    "int8": int8.encode,
    "compact": compact.encode,
}
_PACKERS: dict[str, Callable[[Codec, Column, Quantised, int, NDArray[Any], Any], EncodedBlock]] = {
    "int8": int8.pack,
    "compact": compact.pack,
}


def encode(
    codec: Codec, column: Column, values: NDArray[Any], base: Any, loss_mask: NDArray[Any]
) -> EncodedBlock:
    """Encode on the host. A lossy codec overwrites `values` with what a reader will get.

    `values` is contiguous. `base` comes from the same tokens' block in the column's base.
    """
    return _ENCODERS[codec.name](codec, column, values, base, loss_mask)


def pack(
    codec: Codec, column: Column, chunk: Quantised, slot: int, out: NDArray[Any], base: Any
) -> EncodedBlock:
    """Finish the hidden column `slot` of what a device quantised, and decode it into `out`."""
    return _PACKERS[codec.name](codec, column, chunk, slot, out, base)


def parse(
    codec: str, field: Field, tokens: int, block: Bytes, base: ParsedChunk | None
) -> ParsedChunk:
    reader = BlockReader(block)
    chunk = _PARSERS[codec](field, tokens, reader, base)
    reader.finish()
    return chunk
