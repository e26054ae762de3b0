"""All of a chunk's blocks: encoded anew, or shared with an earlier chunk of the same prefix."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import exact
from speccache.format.codec import Codec, RowError
from speccache.format.fields import Column

if TYPE_CHECKING:
    from speccache.codecs.hidden import ParsedChunk

#: A chunk's rows by column. A lossy codec overwrites them with what a reader will get.
Values = Mapping[str, NDArray[Any]]

_INT8_ERROR = 0.005
# Under a lossy codec, a shared block's mean and largest row error may be these multiples of the
# codec's own.
_SHARED_MEAN, _SHARED_MAX = 1.5, 4
# The error that rounding leaves between forwards of one prefix in different batches is added.
_FORWARD_ERRORS = {"bfloat16": (0.025, 0.07), "float16": (0.003, 0.009), "float32": (0, 0)}


@dataclass(frozen=True)
class Encoded:
    #: For each part its block, or None where the earlier chunk's serves.
    blocks: list[bytes | None]
    errors: dict[str, RowError]


@dataclass(frozen=True)
class ChunkEncoder:
    codec: Codec
    columns: Sequence[Column]

    def encode(self, values: Values) -> Encoded:
        blocks: list[bytes | None] = []
        errors = {}
        chunk: ParsedChunk | None = None
        for column in self.columns:
            rows = values[column.name]
            if not column.hidden:
                blocks += self._exact_blocks(column, values)
                continue
            from speccache.codecs import hidden

            base = chunk if column.base else None
            block = hidden.encode(self.codec, column.field, rows, base)
            blocks.append(block.ljust(column.least_block_bytes(len(rows)), b"\0"))
            if self.codec.lossy:
                chunk, decoded = self._decode(column, rows, block, base)
                errors[column.name] = _measure(column, rows, decoded)
                rows[...] = decoded
        return Encoded(blocks, errors)

    def share(self, values: Values, earlier: Sequence[bytes]) -> Encoded | None:
        """Return None unless the earlier chunk's hidden states can stand for these."""
        blocks: list[bytes | None] = []
        errors, shared = {}, {}
        chunk: ParsedChunk | None = None
        for column in self.columns:
            rows = values[column.name]
            if not column.hidden:
                own = enumerate(self._exact_blocks(column, values), column.part)
                blocks += [None if block == earlier[part] else block for part, block in own]
                continue
            base = chunk if column.base else None
            chunk, decoded = self._decode(column, rows, earlier[column.part], base)
            if self.codec.lossy:
                errors[column.name] = found = _measure(column, rows, decoded)
                if not self._may_share(column, found):
                    return None
                shared[column.name] = decoded
            elif not np.array_equal(decoded.view(np.uint16), rows.view(np.uint16)):
                return None
            blocks.append(None)
        for name, decoded in shared.items():
            values[name][...] = decoded
        return Encoded(blocks, errors)

    def _may_share(self, column: Column, found: RowError) -> bool:
        error = self.codec.error if self.codec.name == "compact" else _INT8_ERROR
        # A user who asks for less error than int8's gets no allowance for another forward's.
        mean, most = _FORWARD_ERRORS[column.field.dtype] if error >= _INT8_ERROR else (0, 0)
        mean, most = math.hypot(mean, _SHARED_MEAN * error), math.hypot(most, _SHARED_MAX * error)
        return found.mean <= mean and found.max <= most

    def _exact_blocks(self, column: Column, values: Values) -> list[bytes]:
        rows = values[column.name]
        filled = values["topk_logprobs"] > -np.inf if column.ragged else None
        first, *rest = exact.encode(column, rows, filled)
        return [first.ljust(column.least_block_bytes(len(rows)), b"\0"), *rest]

    def _decode(
        self, column: Column, like: NDArray[Any], block: bytes, base: "ParsedChunk | None"
    ) -> tuple["ParsedChunk", NDArray[Any]]:
        from speccache.codecs import hidden

        chunk = hidden.parse(self.codec.name, column.field, len(like), block, base)
        decoded = np.empty_like(like)
        chunk.write(0, decoded)
        return chunk, decoded


def _measure(column: Column, given: NDArray[Any], decoded: NDArray[Any]) -> RowError:
    from speccache.codecs.rows import row_errors

    errors = row_errors(column.field, given, decoded)
    return RowError.model_construct(
        rows=len(errors), mean=float(errors.mean()), max=float(errors.max())
    )
