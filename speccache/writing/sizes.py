"""Predicts a cache's size on disk from token counts."""

import math
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from speccache.format.arrow import ALIGNMENT, shard_schema
from speccache.format.codec import INT8_GROUP, Codec
from speccache.format.fields import Column, count_parts
from speccache.format.hashing import PIECE_TOKENS
from speccache.format.limits import MAX_BATCH_TOKENS
from speccache.writing.shard_writer import record_batch

# The fixed parts of the JSON and Arrow structures, in bytes.
_RECORD = 116
_BLOCK = 23
_CHUNK = 6
_INDEX_ROW = 44
_INDEX_FILE = 1550
_FOOTER_ENTRY = 24
_SHARD_HEADER = 360
_MANIFEST_ENTRY = 245
_PLAN_ENTRY = 100
# Bits for a hidden value, as measured on the targets of docs/codecs.md, with chunks' side data.
_LOSSLESS_BITS = {"bfloat16": 10.75, "float16": 13.75, "float32": 26.75}
_INT8_BITS = 8.2 + 16 / INT8_GROUP
_FIRST_COMPACT_BITS_AT_ONE_PERCENT = 5.4
_COMPACT_BITS = {
    0.002: 7.7,
    0.01: 5.4,
    0.05: 3.2,
    0.1: 2.4,
    0.2: 1.43,
    0.3: 0.98,
    0.6: 0.45,
    1: 0.2,
}
# A final state takes up to this much more, since coarse aux layers predict it poorly.
_MOST_BITS_AFTER_COARSE = 0.5


class SizeModel:
    """Exact in the tensors' bytes, and close in the framing. Stored top-k rows count as full."""

    def __init__(self, columns: Collection[Column]) -> None:
        self._columns = columns
        self._topk = next((c.field.attributes for c in columns if c.name == "topk_logprobs"), {})
        #: Whether top-p or a temperature of 0 can leave slots empty.
        self.overestimates = self._topk.get("kind") == "policy" and (
            self._topk.get("top_p") != 1 or self._topk.get("temperature") == 0
        )
        self.parts = count_parts(columns)
        schema = shard_schema(columns)
        empty = record_batch(schema, columns, None)
        self._batch_framing = pa.ipc.get_record_batch_size(empty) + _FOOTER_ENTRY
        # The schema stands at the start and again in the footer.
        self._shard_framing = 2 * len(schema.serialize()) + self._batch_framing + _SHARD_HEADER

    def tensor_bytes(self, lengths: NDArray[np.int64], predicting: NDArray[np.int64]) -> int:
        return sum(int(sizes.sum()) for sizes in self._part_bytes(lengths, predicting))

    def saved_bytes(self, codec: Codec, tokens: int, repeated: float, supervised: float = 1) -> int:
        """Estimate what a codec saves, given the shares of repeated and of supervised tokens."""
        # Shared prefixes are mostly prompts, so the supervised tokens are all among the rest.
        supervised = min(1, supervised / (1 - repeated))
        saved = 0.0
        for column in self._columns:
            if column.hidden and codec.name != "raw":
                coded = column.field.width * _bits(codec, column, supervised) / 8
                saved += column.token_bytes - coded * (1 - repeated)
        return int(saved * tokens)

    def shard_bytes(
        self,
        lengths: NDArray[np.int64],
        predicting: NDArray[np.int64],
        text_bytes: NDArray[np.int64],
    ) -> int:
        """A shard's bytes, and what it adds to other files. A length of 0 is a reject."""
        kept = lengths > 0
        rejects = 2 * (text_bytes[~kept] + 1).sum()
        lengths, names = lengths[kept], text_bytes[kept]
        chunks = -(-lengths // PIECE_TOKENS)
        body = -(-lengths // MAX_BATCH_TOKENS) * self._batch_framing
        block_digits = np.zeros_like(lengths)
        for sizes in self._part_bytes(lengths, predicting[kept]):
            body += -(-sizes // ALIGNMENT) * ALIGNMENT
            block_digits += _digits(sizes // chunks)
        block_digits += self.parts * _digits(np.cumsum(body) - body // 2)
        records = _RECORD + names + chunks * (_CHUNK + self.parts * _BLOCK + block_digits)
        index = _INDEX_ROW + names
        listings = _MANIFEST_ENTRY + _PLAN_ENTRY
        return int((body + records + index).sum() + rejects + self._shard_framing + listings)

    def _part_bytes(
        self, lengths: NDArray[np.int64], predicting: NDArray[np.int64]
    ) -> Iterator[NDArray[np.int64]]:
        for column in self._columns:
            if column.field.ragged:
                yield 4 * (lengths + 1)
                rows = predicting if self._topk.get("rows") == "supervised" else lengths
                yield rows * (column.token_bytes - 4)
            else:
                yield lengths * column.token_bytes

    @staticmethod
    def other_bytes(shardless_plan_bytes: int) -> int:
        """The plan and the manifest without their shards, and the index without its rows."""
        return 2 * shardless_plan_bytes + _INDEX_FILE


def _bits(codec: Codec, column: Column, supervised: float) -> float:
    if codec.name != "compact":
        return _INT8_BITS if codec.name == "int8" else _LOSSLESS_BITS[column.field.dtype]
    error = codec.error_of(column.name)
    # The first version keeps its estimate, so that a lost plan is made again to the byte.
    if codec.version == 1:
        return _FIRST_COMPACT_BITS_AT_ONE_PERCENT - math.log2(error / 0.01)
    bits = _compact_bits(error)
    if column.field.name == "aux_hidden":
        return bits
    if column.base and (base_error := codec.error_of(column.base.name)) > error:
        bits += min(base_error, _MOST_BITS_AFTER_COARSE)
    if codec.unsupervised_error:
        return supervised * bits + (1 - supervised) * _compact_bits(codec.unsupervised_error)
    return bits


def _compact_bits(error: float) -> float:
    errors, bits = zip(*_COMPACT_BITS.items(), strict=True)
    return float(np.interp(math.log(error), np.log(errors), bits))


def _digits(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    digits: NDArray[np.int64] = np.log10(np.maximum(numbers, 1)).astype(np.int64) + 1
    return digits
