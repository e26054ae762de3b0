"""The hidden states' blocks, under any codec but `raw`. Importing this loads numba."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import compact, int8, lossless
from speccache.codecs.rows import row_errors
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


def _decoding_again(codec: Codec, column: Column, values: NDArray[Any], base: Any) -> EncodedBlock:
    field = column.field
    block = int8.encode(field, values)
    chunk, given = parse(codec.name, field, len(values), block, base), values.copy()
    chunk.write(0, values)
    return EncodedBlock(block, row_errors(field, given, values), chunk)


_ENCODERS: dict[str, Callable[[Codec, Column, NDArray[Any], Any], EncodedBlock]] = {
    "lossless": lambda codec, column, values, base: EncodedBlock(lossless.encode(values)),
    "int8": _decoding_again,
}
_PACKERS: dict[str, Callable[[Codec, Column, Quantised, int, NDArray[Any], Any], EncodedBlock]] = {}


def encode(
    codec: Codec,
    column: Column,
    values: NDArray[Any],
    base: Any = None,
    loss_mask: NDArray[Any] | None = None,
) -> EncodedBlock:
    """Encode on the host. A lossy codec overwrites `values` with what a reader will get.

    `base` comes from the same tokens' block in the column's base. Without `loss_mask`, every
    token counts as supervised.
    """
    if codec.name == "compact":
        mask = np.ones(len(values), np.uint8) if loss_mask is None else loss_mask
        return compact.encode(codec, column, values, base, mask)
    return _ENCODERS[codec.name](codec, column, values, base)


def pack(
    codec: Codec, column: Column, chunk: Quantised, slot: int, out: NDArray[Any], base: Any = None
) -> EncodedBlock:
    """Finish the hidden column `slot` of what a device quantised, and decode it into `out`."""
    if chunk.states is None:
        return _PACKERS[codec.name](codec, column, chunk, slot, out, base)
    out[...] = chunk.states[slot].view(out.dtype)
    return encode(codec, column, out, base)


def parse(
    codec: str, field: Field, tokens: int, block: Bytes, base: ParsedChunk | None
) -> ParsedChunk:
    reader = BlockReader(block)
    chunk = _PARSERS[codec](field, tokens, reader, base)
    reader.finish()
    return chunk
