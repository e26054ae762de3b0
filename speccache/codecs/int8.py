"""`int8`: a byte a value, after each channel's mean and spread, with a step for every 64."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import buffers, int8_loops, int8_v1
from speccache.codecs.row_errors import row_errors
from speccache.codecs.scattered import Scattered
from speccache.codecs.sections import BlockReader
from speccache.codecs.stages import EncodedBlock, Quantised
from speccache.codecs.words import WORDS
from speccache.format.codec import INT8_GROUP, Codec
from speccache.format.fields import Column, Field
from speccache.format.hashing import as_bytes


def encode(
    codec: Codec, column: Column, values: NDArray[Any], base: object, loss_mask: object
) -> EncodedBlock:
    (tokens, width), dtype = values.shape, column.field.dtype
    if codec.version == 1:
        block, given = int8_v1.encode(column.field, values), values.copy()
        Int8Chunk.parse(column.field, tokens, BlockReader(block), None).write(0, values)
        return EncodedBlock(block, row_errors(column.field, given, values))
    by_channel = np.empty((2, width), np.uint16)
    by_row = np.empty((tokens, 1 + -(-width // INT8_GROUP)), np.uint16)
    codes, errors = np.empty(values.shape, np.int8), np.empty(tokens, np.float32)
    words, positions = values.view(WORDS[dtype]), buffers.take(4 * values.size).view(np.uint32)
    count = int8_loops.quantise[dtype](words, by_channel, by_row, codes, positions, errors)
    exact = Scattered(positions[:count].astype(np.int64), words.take(positions[:count]))
    return Int8Chunk(dtype, by_channel, by_row, codes, exact).block(errors)


def pack(
    codec: Codec, column: Column, chunk: Quantised, slot: int, out: NDArray[Any], base: object
) -> EncodedBlock:
    arrays = chunk.arrays
    listed = slice(*arrays["spans"][slot, chunk.number])
    parts = Int8Chunk(
        column.field.dtype,
        arrays["by_channel"][slot, chunk.number].view(np.uint16),
        arrays["by_row"][slot, chunk.rows].view(np.uint16),
        arrays["codes"][slot, chunk.rows],
        Scattered(arrays["positions"][listed].astype(np.int64), arrays["values"][listed]),
    )
    parts.write(0, out)
    return parts.block(arrays["errors"][slot, chunk.rows])


class Int8Chunk(NamedTuple):
    dtype: str
    #: The means and the spreads, as bfloat16.
    by_channel: NDArray[np.uint16]
    #: Each row's scale, and its groups' steps, as bfloat16.
    by_row: NDArray[np.uint16]
    codes: NDArray[np.int8]
    exact: Scattered

    @staticmethod
    def parse(field: Field, tokens: int, block: BlockReader, base: object) -> "Int8Chunk":
        width = field.shape[0]
        scales = 1 + -(-width // INT8_GROUP)
        codes_at = 4 * width + 2 * tokens * scales
        data = block.take(codes_at + tokens * width)
        return Int8Chunk(
            field.dtype,
            np.ndarray((2, width), np.uint16, data),
            np.ndarray((tokens, scales), np.uint16, data, 4 * width),
            np.ndarray((tokens, width), np.int8, data, codes_at),
            Scattered.parse(block, field.storage_dtype.type, tokens * width),
        )

    def block(self, squared_errors: NDArray[np.float32]) -> EncodedBlock:
        positions, values = self.exact
        listed = np.append(len(positions), positions).astype(np.uint32)
        parts = self.by_channel, self.by_row, self.codes, listed, values
        data = buffers.join([as_bytes(part) for part in parts])
        return EncodedBlock(data, np.sqrt(squared_errors, dtype=np.float64))

    def write(self, first: int, out: NDArray[Any]) -> None:
        dtype, by_channel, by_row, codes, (positions, values) = self
        words = WORDS[dtype]
        int8_loops.decode[dtype](
            by_channel, by_row, codes, positions, values.view(words), first, out.view(words)
        )
