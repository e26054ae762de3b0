"""`lossless`: exponents, less what their channel and row share, under a Huffman code."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import buffers, huffman, lossless_loops
from speccache.codecs.sections import BlockReader, pack
from speccache.codecs.stages import EncodedBlock
from speccache.format.codec import Codec
from speccache.format.fields import Column, Field

_SIZE_BYTES = 4


def encode(
    codec: Codec, column: Column, values: NDArray[Any], base: object, loss_mask: object
) -> EncodedBlock:
    offsets, high = np.empty(sum(values.shape), np.uint8), np.empty(values.shape, np.uint8)
    # The lower bytes hardly ever pack, so they start out at the end of the block's memory.
    room = 3 * _SIZE_BYTES + offsets.size + high.size
    memory = buffers.take(room + values.nbytes - high.size)
    lower = memory[room:].reshape(-1, *values.shape)
    lossless_loops.split_planes(values.view(np.uint16), offsets, high, lower)
    start, end = [pack([offsets]), *huffman.pieces([high])], huffman.pieces(list(lower))
    if sum(map(len, end)) < _SIZE_BYTES + lower.size:
        return EncodedBlock(buffers.join(start + end))
    start.append(end[0][:_SIZE_BYTES])
    block = memory[room - sum(map(len, start)) :]
    buffers.fill(block[: -lower.size], start)
    return EncodedBlock(block.data)


class LosslessChunk(NamedTuple):
    offsets: NDArray[np.uint8]
    high: NDArray[np.uint8]
    lower: NDArray[np.uint8]

    @staticmethod
    def parse(field: Field, tokens: int, block: BlockReader, base: object) -> "LosslessChunk":
        width, planes = field.shape[0], 3 if field.dtype == "float32" else 1
        return LosslessChunk(
            block.section(1, width + tokens)[0],
            block.section(tokens, width),
            block.section(planes * tokens, width).reshape(planes, tokens, width),
        )

    def write(self, first: int, out: NDArray[Any]) -> None:
        lossless_loops.join_planes(*self, first, out.view(np.uint16))
