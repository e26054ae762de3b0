"""Predicts a cache's size on disk from token counts."""

import math
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from speccache.format.arrow import ALIGNMENT, shard_schema
from speccache.format.codec import INT8_GROUP, Codec
from speccache.format.fields import Column, Field, count_parts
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
_COMPACT_BITS_AT_ONE_PERCENT = 5.4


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

    def saved_bytes(self, codec: Codec, tokens: int, repeated: float) -> int:
        """Estimate what a codec saves, if this share of the tokens is in shared prefixes."""
        saved = 0.0
        for column in self._columns:
            if column.hidden and codec.name != "raw":
                coded = column.field.width * _bits(codec, column.field) / 8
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


def _bits(codec: Codec, field: Field) -> float:
    if codec.name == "compact":
        return max(_COMPACT_BITS_AT_ONE_PERCENT - math.log2(codec.error_of(field.name) / 0.01), 1.3)
    return _INT8_BITS if codec.name == "int8" else _LOSSLESS_BITS[field.dtype]


def _digits(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    digits: NDArray[np.int64] = np.log10(np.maximum(numbers, 1)).astype(np.int64) + 1
    return digits
