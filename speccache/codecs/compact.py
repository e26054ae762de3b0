"""`compact`: values rounded to levels, the levels predicted, and the rest under a Huffman code.

All after the rounding is in integers that wrap around, and the encoder predicts from what the
decoder will have. So a poor prediction costs bytes and never accuracy.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import compact_v1, quantise_loops, scale_loops, sections, symbol_loops
from speccache.codecs.precision import RUNS, Precision
from speccache.codecs.rows import row_errors
from speccache.codecs.scale_loops import DTYPES, WORDS
from speccache.codecs.scattered import Scattered
from speccache.codecs.sections import BlockError, BlockReader, plain
from speccache.codecs.stages import EncodedBlock, Quantised
from speccache.codecs.symbol_loops import (
    CLASS,
    DISTANCE,
    FIRST_PAIRED,
    MULTIPLIER,
    PLANES,
    STEP,
    WEIGHT,
)
from speccache.format.codec import Codec
from speccache.format.fields import Column, Field
from speccache.format.limits import MAX_CODED_CHUNK_TOKENS

# No block of the first version starts with this, since it would be the size of a section.
_MARK = b"\xff\xff\xff\xff"
# A Huffman code of its own pays for this many symbols.
_LEAST_GROUP = 12_000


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
        read = _read_levels if block.skip(_MARK) else compact_v1.read_levels
        steps = read(block, below, levels)
        exact = Scattered.parse(block, field.storage_dtype.type, tokens * width)
        return CompactChunk(field.dtype, levels, steps, exact)

    def write(self, first: int, out: NDArray[Any]) -> None:
        scale, words = scale_loops.scale_levels[self.dtype], out.view(WORDS[self.dtype])
        scale(self.levels, self.steps, DTYPES[self.dtype], first, words)
        self.exact.put(first, out.view(np.uint16))


def encode(
    codec: Codec, column: Column, values: NDArray[Any], base: Any, loss_mask: NDArray[Any]
) -> EncodedBlock:
    """Encode a chunk on the host, and overwrite `values` with what a reader will get."""
    field = column.field
    if codec.version == 1:
        data = compact_v1.encode(field, values, codec.error_of(field.name), base and base.levels)
        chunk, given = (
            CompactChunk.parse(field, len(values), BlockReader(data), base),
            values.copy(),
        )
        chunk.write(0, values)
        return EncodedBlock(data, row_errors(field, given, values), chunk)
    data, chunk, base = _encode(Precision.of(codec, field), field, values, base, loss_mask)
    errors, words = np.empty(len(values)), values.view(WORDS[field.dtype])
    scale_loops.replace_values[field.dtype](
        chunk.levels, chunk.steps, DTYPES[field.dtype], chunk.exact.positions, words, errors
    )
    return EncodedBlock(data, errors, base)


def pack(
    codec: Codec, column: Column, chunk: Quantised, slot: int, out: NDArray[Any], base: Any
) -> EncodedBlock:
    """Finish what `compact_quantising.py` began, and fill `out` with what a reader will get."""
    arrays, field, (tokens, width) = chunk.arrays, column.field, out.shape
    steps, multipliers, distances, weights, narrow, errors = (
        arrays[name][slot, chunk.rows]
        for name in ("steps", "multipliers", "distances", "weights", "codes", "errors")
    )
    gain, gain_multiplier = arrays["gains"][slot, chunk.number].tolist()
    multipliers = np.append(
        [gain_multiplier, Precision.of(codec, field).mean_multiplier], multipliers
    )
    rows = _describe_rows(multipliers, steps, distances.T, weights.T)
    codes = np.concatenate([arrays["channels"][slot, chunk.number], narrow])

    def listed(name: str) -> Scattered:
        positions, start = (
            arrays[f"{name}_at"],
            (slot * arrays["steps"].shape[1] + chunk.rows.start) * width,
        )
        span = slice(*positions.searchsorted(np.array([start, start + out.size], positions.dtype)))
        return Scattered(positions[span].astype(np.int64) - start, arrays[name][span])

    if "large" in arrays:
        large = listed("large")
        codes[2:].reshape(-1)[large.positions] = large.values
    levels, exact = np.empty((tokens, width), np.int16), listed("exact")
    below = _zeros(width)[:tokens] if base is None else base
    symbol_loops.predict_levels(codes, rows, gain, below, levels)
    CompactChunk(field.dtype, levels, _steps(rows), exact).write(0, out)
    return EncodedBlock(_block(rows, gain, codes, exact), errors, levels)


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
    multipliers = np.empty(tokens + 2, np.uint8)
    multipliers[1], multipliers[2:] = precision.mean_multiplier, precision.multipliers(loss_mask)

    steps, levels = np.empty(tokens, np.float32), np.empty((tokens, width), np.int16)
    positions = np.empty(values.size, np.int64)
    words, dtype, step = values.view(np.uint16), DTYPES[field.dtype], np.array([precision.step])
    count = quantise_loops.round_rows(words, dtype, step, steps, multipliers[2:], levels, positions)
    exact = Scattered(positions[:count], values.reshape(-1)[positions[:count]])

    sums, codes = np.empty((3, width), np.int32), np.empty((tokens + 2, width), np.int16)
    quantise_loops.sum_channels(levels, base.levels, sums)
    coarse = precision.multiplier > 1
    gain = quantise_loops.fit_channels(sums, base.sums, tokens, coarse, multipliers, codes)
    channels = codes[:2] * multipliers[:2, None]
    channels[0] += gain

    distances, weights = np.zeros((2, tokens), np.uint8), np.zeros((2, tokens), np.int8)
    run = -(-tokens // RUNS) if precision.in_runs else 1
    quantise_loops.choose_references(levels, base.levels, channels, run, distances, weights)

    decoded = levels.copy() if precision.in_runs else levels
    quantise_loops.code_rows(
        levels, base.decoded, channels, multipliers[2:], distances, weights, codes[2:], decoded
    )
    rows = _describe_rows(multipliers, steps, distances, weights)
    chunk = CompactChunk(field.dtype, decoded, _steps(rows), exact)
    return _block(rows, gain, codes, exact), chunk, _Base(levels, sums, decoded)


def _describe_rows(
    multipliers: NDArray[Any],
    steps: NDArray[np.float32],
    distances: NDArray[np.uint8],
    weights: NDArray[np.int8],
) -> NDArray[np.uint8]:
    rows = np.zeros((PLANES, len(multipliers)), np.uint8)
    rows[MULTIPLIER] = multipliers
    rows[STEP : STEP + 2, 2:] = steps.view(np.uint8).reshape(-1, 4).T[2:]
    rows[DISTANCE : DISTANCE + 2, 2:], rows[WEIGHT:, 2:] = distances, weights.view(np.uint8)
    return rows


def _block(rows: NDArray[np.uint8], gain: int, codes: NDArray[np.int16], exact: Scattered) -> bytes:
    """Entropy-code a quantised chunk. The classes in `rows` are chosen here."""
    symbol_loops.classify_rows(codes, rows[CLASS])
    places = np.empty(len(codes), np.int64)
    symbol_bytes, low_bytes = symbol_loops.place_rows(rows, codes.shape[1], places)
    symbols, lows = np.empty(symbol_bytes, np.uint8), np.empty(low_bytes, np.uint8)
    escapes = np.empty(3 * codes.size, np.int8)
    count = symbol_loops.pack_rows(codes, rows[CLASS], places, symbols, lows, escapes)
    groups = [*_group(symbols, rows[CLASS]), escapes[:count]]
    head = [_MARK, gain.to_bytes(1, "little", signed=True), count.to_bytes(4, "little")]
    listed = np.append(len(exact.positions), exact.positions).astype(np.uint32)
    return b"".join(
        [
            *head,
            sections.pack([rows]),
            sections.pack(groups),
            lows.data,
            plain(listed, exact.values),
        ]
    )


def _group(symbols: NDArray[np.uint8], classes: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """Cut the symbols where a new Huffman code is worth its bytes and a decoder's time."""
    # Table 0 has the rows of zeros, and a row has twice the bytes from the first paired one on.
    shares = np.bincount(classes >> 3).tolist()
    shares[0], shares[FIRST_PAIRED:] = 0, [2 * rows for rows in shares[FIRST_PAIRED:]]
    groups, start, end, unit = [], 0, 0, len(symbols) // max(sum(shares), 1)
    for table, share in enumerate(shares):
        least = _LEAST_GROUP // 10 if table == FIRST_PAIRED else _LEAST_GROUP
        if min(end - start, len(symbols) - end) >= least:
            groups.append(symbols[start:end])
            start = end
        end += share * unit
    return [*groups, symbols[start:]]


def _read_levels(
    block: BlockReader, base: NDArray[np.int16], levels: NDArray[np.int16]
) -> NDArray[np.uint8]:
    tokens, width = levels.shape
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
