"""`compact`: values rounded to levels, the levels predicted, and the rest under a Huffman code.

All after the rounding is in integers that wrap around, and the encoder predicts from what the
decoder will have. So a poor prediction costs bytes and never accuracy.
"""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import compact_v1, decode_loops, quantise_loops, symbol_loops
from speccache.codecs.decode_loops import DTYPES
from speccache.codecs.precision import RUNS, Precision
from speccache.codecs.scattered import Scattered
from speccache.codecs.sections import BlockError, BlockReader, pack, plain
from speccache.codecs.stages import EncodedBlock
from speccache.codecs.symbol_loops import CLASS, DISTANCE, MULTIPLIER, PLANES, STEP, WEIGHT
from speccache.format.codec import Codec
from speccache.format.fields import Column, Field
from speccache.format.limits import MAX_CODED_CHUNK_TOKENS

# No block of the first version starts with this, since it would be the size of a section.
_MARK = b"\xff\xff\xff\xff"
# A Huffman code of its own pays for this many symbols.
_LEAST_GROUP = 8_000


class _Base(NamedTuple):
    """A column's chunk, as the next column's encoder needs it."""

    levels: NDArray[np.int16]
    sums: NDArray[np.int32]
    #: The levels that a reader will get.
    decoded: NDArray[np.int16]


class CompactChunk(NamedTuple):
    dtype: str
    levels: NDArray[np.int16]
    #: The planes of the rows' steps.
    steps: NDArray[np.uint8]
    exact: Scattered

    @staticmethod
    def parse(field: Field, tokens: int, block: BlockReader, base: object) -> "CompactChunk":
        width = field.shape[0]
        below = base.levels if isinstance(base, CompactChunk) else _zeros(width)[:tokens]
        levels = np.empty((tokens, width), np.int16)
        read = _read_levels if copy.copy(block).take(4) == _MARK else compact_v1.read_levels
        steps = read(block, below, levels)
        exact = Scattered.parse(block, field.storage_dtype.type, tokens * width)
        return CompactChunk(field.dtype, levels, steps, exact)

    def write(self, first: int, out: NDArray[Any]) -> None:
        words = out.view(np.uint16)
        decode_loops.scale_levels(self.levels, self.steps, DTYPES[self.dtype], first, words)
        self.exact.put(first, words)


def encode(
    codec: Codec, column: Column, values: NDArray[Any], base: Any, loss_mask: NDArray[Any]
) -> EncodedBlock:
    """Encode a chunk on the host, and overwrite `values` with what a reader will get."""
    field, given = column.field, values.copy()
    if codec.version == 1:
        data = compact_v1.encode(field, given, codec.error_of(field.name), base and base.levels)
        base = chunk = CompactChunk.parse(field, len(given), BlockReader(data), base)
    else:
        data, chunk, base = _encode(Precision.of(codec, field), field, given, base, loss_mask)
    chunk.write(0, values)
    errors, words = np.empty(len(given)), np.ascontiguousarray(values).view(np.uint16)
    quantise_loops.measure_errors(given.view(np.uint16), words, DTYPES[field.dtype], errors)
    return EncodedBlock(data, errors, base)


def _encode(
    precision: Precision,
    field: Field,
    values: NDArray[Any],
    base: _Base | None,
    loss_mask: NDArray[Any],
) -> tuple[bytes, CompactChunk, _Base]:
    tokens, width = values.shape
    zeros = _zeros(width)[:tokens]
    base = base or _Base(zeros, np.zeros((3, width), np.int32), zeros)
    rows = np.zeros((PLANES, tokens + 2), np.uint8)
    multipliers = rows[MULTIPLIER]
    multipliers[1], multipliers[2:] = precision.mean_multiplier, precision.multipliers(loss_mask)

    steps, levels = np.empty(tokens, np.float32), np.empty((tokens, width), np.int16)
    positions = np.empty(values.size, np.int64)
    words, dtype, step = values.view(np.uint16), DTYPES[field.dtype], np.array([precision.step])
    count = quantise_loops.round_rows(words, dtype, step, steps, multipliers[2:], levels, positions)
    exact = Scattered(positions[:count], values.reshape(-1)[positions[:count]])
    rows[STEP : STEP + 2, 2:] = steps.view(np.uint8).reshape(-1, 4).T[2:]

    sums, codes = np.empty((3, width), np.int32), np.empty((tokens + 2, width), np.int16)
    quantise_loops.sum_channels(levels, base.levels, sums)
    coarse = precision.multiplier > 1
    gain = quantise_loops.fit_channels(sums, base.sums, tokens, coarse, multipliers, codes)
    channels = codes[:2] * multipliers[:2, None]
    channels[0] += gain

    distances, weights = np.zeros((2, tokens), np.uint8), np.zeros((2, tokens), np.int8)
    run = -(-tokens // RUNS) if precision.in_runs else 1
    quantise_loops.choose_references(levels, base.levels, channels, run, distances, weights)
    rows[DISTANCE : DISTANCE + 2, 2:], rows[WEIGHT:, 2:] = distances, weights.view(np.uint8)

    decoded = levels.copy() if precision.in_runs else levels
    quantise_loops.code_rows(
        levels, base.decoded, channels, multipliers[2:], distances, weights, codes[2:], decoded
    )
    chunk = CompactChunk(field.dtype, decoded, _steps(rows), exact)
    return _block(rows, gain, codes, exact), chunk, _Base(levels, sums, decoded)


def _block(rows: NDArray[np.uint8], gain: int, codes: NDArray[np.int16], exact: Scattered) -> bytes:
    """Entropy-code a quantised chunk. The classes in `rows` are chosen here."""
    symbol_loops.classify_rows(codes, rows[CLASS])
    places = np.empty(len(codes), np.int64)
    symbol_bytes, low_bytes = symbol_loops.place_rows(rows, codes.shape[1], places)
    symbols, lows = np.empty(symbol_bytes, np.uint8), np.empty(low_bytes, np.uint8)
    escapes = np.empty(3 * codes.size, np.int8)
    count = symbol_loops.pack_rows(codes, rows[CLASS], places, symbols, lows, escapes)
    groups = [*np.split(symbols, _cuts(rows[CLASS], places, symbol_bytes)), escapes[:count]]
    head = [_MARK, gain.to_bytes(1, "little", signed=True), count.to_bytes(4, "little")]
    listed = np.append(len(exact.positions), exact.positions).astype(np.uint32)
    return b"".join([*head, pack([rows]), pack(groups), lows.data, plain(listed, exact.values)])


def _cuts(classes: NDArray[np.uint8], places: NDArray[np.int64], size: int) -> list[int]:
    """Return where the symbols get a new Huffman code."""
    tables, firsts = np.unique(np.sort(classes) >> 3, return_index=True)
    cuts, paired = [0], False
    for table, start in zip(tables.tolist(), np.sort(places)[firsts].tolist(), strict=True):
        least = _LEAST_GROUP if (table >= 8) == paired else _LEAST_GROUP // 8
        if min(start - cuts[-1], size - start) >= least:
            cuts.append(start)
        paired = table >= 8
    return cuts[1:]


def _read_levels(
    block: BlockReader, base: NDArray[np.int16], levels: NDArray[np.int16]
) -> NDArray[np.uint8]:
    tokens, width = levels.shape
    block.take(len(_MARK))
    gain, escape_bytes = int.from_bytes(block.take(1), "little", signed=True), block.count()
    rows, places = block.section(PLANES, tokens + 2), np.empty(tokens + 2, np.int64)
    symbol_bytes, low_bytes = symbol_loops.place_rows(rows, width, places)
    if symbol_bytes < 0:
        raise BlockError("refers to a row before its chunk")
    if escape_bytes > 12 * symbol_bytes:
        raise BlockError("has more escapes than codes")
    symbols = block.section(1, symbol_bytes + escape_bytes)[0]
    lows = block.array(np.uint8, low_bytes)
    if not symbol_loops.unpack_levels(
        places, symbols, symbol_bytes, lows, rows, gain, base, levels
    ):
        raise BlockError("has escapes that do not fit its codes")
    return _steps(rows)


def _steps(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return rows[STEP : STEP + 2, 2:].flatten()


@functools.lru_cache(4)
def _zeros(width: int) -> NDArray[np.int16]:
    """The base of a column that has none."""
    return np.zeros((MAX_CODED_CHUNK_TOKENS, width), np.int16)
