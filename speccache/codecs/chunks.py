"""All of a chunk's blocks: encoded anew, or shared with an earlier chunk of the same prefix."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import exact
from speccache.codecs.precision import unsupervised_rows
from speccache.codecs.stages import ParsedChunk, Quantised
from speccache.format.codec import Codec, RowError
from speccache.format.fields import Column
from speccache.format.hashing import Bytes

#: A chunk's rows by column. A lossy codec overwrites them with what a reader will get.
Values = Mapping[str, NDArray[Any]]

_INT8_ERROR = 0.005
# Under a lossy codec, a shared block's mean and largest row error may be these multiples of the
# codec's own.
_SHARED_MEAN, _SHARED_MAX = 1.5, 4
# Only this much of the error is multiplied, or a coarse codec would share states that differ.
_MOST_SLACK = 0.1
# The error that rounding leaves between forwards of one prefix in different batches is added.
_FORWARD_ERRORS = {"bfloat16": (0.025, 0.07), "float16": (0.003, 0.009), "float32": (0, 0)}


@dataclass(frozen=True)
class Encoded:
    #: For each part its block, or None where the earlier chunk's serves.
    blocks: list[Bytes | None]
    errors: dict[str, RowError]


@dataclass(frozen=True)
class ChunkEncoder:
    codec: Codec
    columns: Sequence[Column]

    def encode(self, values: Values, quantised: Quantised | None = None) -> Encoded:
        """With `quantised`, the hidden columns of `values` are only written, and never read."""
        blocks: list[Bytes | None] = []
        errors = {}
        slot = 0
        latest: Any = None
        for column in self.columns:
            rows = values[column.name]
            if not column.hidden:
                blocks += self._exact_blocks(column, values)
                continue
            from speccache.codecs import hidden

            base = latest if column.base else None
            if quantised is not None and quantised.states is None:
                block = hidden.pack(self.codec, column, quantised, slot, rows, base)
            else:
                if quantised is not None and quantised.states is not None:
                    rows[...] = quantised.states[slot].view(rows.dtype)
                block = hidden.encode(self.codec, column, rows, base, values["loss_mask"])
            slot, latest = slot + 1, block.base
            blocks.append(_padded(column, len(rows), block.data))
            if block.errors is not None:
                errors[column.name] = _summary(block.errors)
        return Encoded(blocks, errors)

    def share(self, values: Values, earlier: Sequence[Bytes]) -> Encoded | None:
        """Return None unless the earlier chunk's hidden states can stand for these."""
        blocks: list[Bytes | None] = []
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
                found = _measure(column, rows, decoded)
                if not self._may_share(column, chunk, found, values):
                    return None
                errors[column.name], shared[column.name] = _summary(found), decoded
            elif not np.array_equal(decoded.view(np.uint16), rows.view(np.uint16)):
                return None
            blocks.append(None)
        for name, decoded in shared.items():
            values[name][...] = decoded
        return Encoded(blocks, errors)

    def _may_share(
        self, column: Column, earlier: Any, found: NDArray[np.float64], values: Values
    ) -> bool:
        error = self.codec.error_of(column.name) if self.codec.name == "compact" else _INT8_ERROR
        coarser = self.codec.unsupervised_error
        if coarser is None or column.field.name == "aux_hidden":
            return _is_near(column, found, error)
        # The earlier sample may have had another mask.
        coarse = unsupervised_rows(values["loss_mask"])
        if (earlier.multipliers[~coarse] > 1).any():
            return False
        return _is_near(column, found[~coarse], error) and _is_near(column, found[coarse], coarser)

    def _exact_blocks(self, column: Column, values: Values) -> list[Bytes]:
        rows = values[column.name]
        filled = values["topk_logprobs"] > -np.inf if column.ragged else None
        first, *rest = exact.encode(column, rows, filled)
        return [_padded(column, len(rows), first), *rest]

    def _decode(
        self, column: Column, like: NDArray[Any], block: Bytes, base: ParsedChunk | None
    ) -> tuple[ParsedChunk, NDArray[Any]]:
        from speccache.codecs import hidden

        chunk = hidden.parse(self.codec.name, column.field, len(like), block, base)
        decoded = np.empty_like(like)
        chunk.write(0, decoded)
        return chunk, decoded


def _is_near(column: Column, found: NDArray[np.float64], error: float) -> bool:
    # A user who asks for less error than int8's gets no allowance for another forward's.
    mean, most = _FORWARD_ERRORS[column.field.dtype] if error >= _INT8_ERROR else (0, 0)
    slack = min(error, _MOST_SLACK)
    mean = math.hypot(mean, _SHARED_MEAN * slack + (error - slack))
    most = math.hypot(most, _SHARED_MAX * slack + (error - slack))
    return not len(found) or bool(found.mean() <= mean and found.max() <= most)


def _measure(column: Column, given: NDArray[Any], decoded: NDArray[Any]) -> NDArray[np.float64]:
    from speccache.codecs.row_errors import row_errors

    return row_errors(column.field, given, decoded)


def _summary(errors: NDArray[np.float64]) -> RowError:
    return RowError.model_construct(
        rows=len(errors), mean=float(errors.sum()) / len(errors), max=float(errors.max())
    )


def _padded(column: Column, tokens: int, block: Bytes) -> Bytes:
    least = column.least_block_bytes(tokens)
    return block if len(block) >= least else bytes(block).ljust(least, b"\0")
