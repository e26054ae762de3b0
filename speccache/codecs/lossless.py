"""`lossless`: exponents, less what their channel and row share, under a Huffman code."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import decode_loops
from speccache.codecs.sections import BlockReader, byte_planes, pack
from speccache.format.fields import Field

# Over fewer rows, the channels' offsets cost more than they save.
_LEAST_ROWS = 8


def encode(values: NDArray[Any]) -> bytes:
    words = values.view(np.uint16)
    top = words[:, 1::2] if values.itemsize == 4 else words
    high = (top >> 7).astype(np.uint8)
    lower = [(top << 1 | top >> 15).astype(np.uint8)]
    if values.itemsize == 4:
        lower += byte_planes(words[:, ::2])[::-1]
    by_row = high.mean(1)
    by_channel = high.mean(0) - by_row.mean() if len(high) >= _LEAST_ROWS else 0 * high[0]
    # Centred on the commonest fraction, the rows' offsets agree most often.
    by_row += np.rint(by_row.mean()) - by_row.mean()
    offsets = [np.rint(mean).astype(np.int64).astype(np.uint8) for mean in (by_channel, by_row)]
    return (
        pack([np.concatenate(offsets)])
        + pack([high - offsets[0] - offsets[1][:, None]])
        + pack(lower)
    )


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
        by_channel, by_row = self.offsets[: out.shape[1]], self.offsets[out.shape[1] :]
        words = out.view(np.uint16)
        decode_loops.join_planes(by_channel, by_row, self.high, self.lower, first, words)
