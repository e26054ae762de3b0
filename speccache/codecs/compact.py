"""`compact`: values rounded to levels, the levels predicted, and the rest under a Huffman code.

All after the rounding is in integers that wrap around, and the encoder predicts from what the
decoder will have. So a poor prediction costs bytes and never accuracy.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speccache.codecs import (
    buffers,
    compact_v1,
    huffman,
    quantise_loops,
    round_loops,
    scale_loops,
    sections,
    symbol_loops,
)
from speccache.codecs.precision import RUNS, Precision
from speccache.codecs.row_errors import row_errors
from speccache.codecs.scattered import Scattered
from speccache.codecs.sections import BlockError, BlockReader, plain
from speccache.codecs.stages import EncodedBlock, Quantised
from speccache.codecs.symbol_loops import CLASS, DISTANCE, MULTIPLIER, PLANES, STEP, WEIGHT, pitch
from speccache.codecs.words import WORDS
from speccache.format.codec import Codec
from speccache.format.fields import Column, Field
from speccache.format.hashing import Bytes
from speccache.format.limits import MAX_CODED_CHUNK_TOKENS

# No block of the first version starts with this, since it would be the size of a section.
_MARK = b"\xff\xff\xff\xff"
# A Huffman code of its own pays for this many values, if they are a quarter of the block's.
_LEAST_VALUES = 22_000


class _Base(NamedTuple):
    """A column's chunk, as the next column's encoder needs it."""

    levels: NDArray[np.int16]
    sums: NDArray[np.int32]
    #: The levels that a reader will get.
    decoded: NDArray[np.int16]


class CompactChunk(NamedTuple):
    dtype: str
    #: With padded rows.
    levels: NDArray[np.int16]
    #: The planes of the rows' steps.
    steps: NDArray[np.uint8]
    exact: Scattered
    #: Each row's multiplier, where it was parsed from a block of the second version.
    multipliers: NDArray[np.uint8] | None = None

    @staticmethod
    def parse(field: Field, tokens: int, block: BlockReader, base: object) -> "CompactChunk":
        width = field.shape[0]
        below = base.levels if isinstance(base, CompactChunk) else _zeros(tokens, width)
        if block.skip(_MARK):
            levels, rows = _read_levels(block, below)
            steps, multipliers = _steps(rows), rows[MULTIPLIER, 2:]
        else:
            levels, multipliers = np.empty_like(below), None
            steps = compact_v1.read_levels(block, width, below, levels)
        exact = Scattered.parse(block, field.storage_dtype.type, tokens * width)
        return CompactChunk(field.dtype, levels, steps, exact, multipliers)

    def write(self, first: int, out: NDArray[Any]) -> None:
        scale, words = scale_loops.scale_levels[self.dtype], out.view(WORDS[self.dtype])
        scale(self.levels, self.steps, first, words)
        self.exact.put(first, out.view(np.uint16))


def encode(
    codec: Codec, column: Column, values: NDArray[Any], base: Any, loss_mask: NDArray[Any]
) -> EncodedBlock:
    """Encode a chunk on the host, and overwrite `values` with what a reader will get."""
    field = column.field
    if codec.version == 1:
        below = base and np.ascontiguousarray(base.levels[:, : field.width])
        block = compact_v1.encode(field, values, codec.error_of(field.name), below)
        chunk = CompactChunk.parse(field, len(values), BlockReader(block), base)
        given = values.copy()
        chunk.write(0, values)
        return EncodedBlock(block, row_errors(field, given, values), chunk)
    return _encode(Precision.of(codec, field), field, values, base, loss_mask)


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
    first = [gain_multiplier, Precision.of(codec, field).mean_multiplier]
    rows = _describe_rows(np.append(first, multipliers), steps, distances.T, weights.T)
    codes = np.empty((tokens + 2, pitch(width)), np.int16)
    codes[:2, :width], codes[2:, :width] = arrays["channels"][slot, chunk.number], narrow
    codes[:, width:] = 0
    start = (slot * arrays["steps"].shape[1] + chunk.rows.start) * width

    def listed(name: str) -> Scattered:
        positions = arrays[f"{name}_at"]
        span = slice(*positions.searchsorted(np.array([start, start + out.size], positions.dtype)))
        return Scattered(positions[span].astype(np.int64) - start, arrays[name][span])

    if "large" in arrays:
        large = listed("large")
        codes[2:][divmod(large.positions, width)] = large.values
    exact = listed("exact")
    below = _zeros(tokens, width) if base is None else base
    levels = symbol_loops.predict_levels(codes, rows, symbol_loops.assign_slots(rows), gain, below)
    CompactChunk(field.dtype, levels, _steps(rows), exact).write(0, out)
    return EncodedBlock(_block(rows, gain, codes, exact), np.sqrt(errors), levels)


def _encode(
    precision: Precision,
    field: Field,
    values: NDArray[Any],
    base: _Base | None,
    loss_mask: NDArray[Any],
) -> EncodedBlock:
    (tokens, width), dtype, in_runs = values.shape, field.dtype, precision.in_runs
    if base is None:
        zeros = _zeros(tokens, width)
        base = _Base(zeros, np.zeros((3, pitch(width)), np.int32), zeros)
    rows = np.zeros((PLANES, tokens + 2), np.uint8)
    multipliers, weights = rows[MULTIPLIER], rows[WEIGHT:]
    multipliers[1], multipliers[2:] = precision.mean_multiplier, precision.multipliers(loss_mask)

    words, errors = values.view(WORDS[dtype]), np.empty(tokens)
    levels, sums, positions = round_loops.round_rows[dtype](
        words,
        base.levels,
        precision.step,
        round_loops.MOST_VALUES[dtype],
        rows[MULTIPLIER:DISTANCE],
        errors[:0] if in_runs else errors,
    )
    exact = Scattered(positions, values.take(positions))

    gain, codes, channels = quantise_loops.fit_channels(
        sums, base.sums, tokens, width, precision.multiplier > 1, multipliers
    )
    run = -(-tokens // RUNS) if in_runs else 1
    quantise_loops.choose_references(
        levels, base.levels, channels, run, rows[DISTANCE:WEIGHT], weights
    )
    slots, decoded = (
        symbol_loops.assign_slots(rows),
        np.empty_like(levels) if in_runs else levels[:0],
    )
    quantise_loops.code_rows(
        levels, base.decoded, channels, multipliers, slots, weights, codes, decoded
    )
    if in_runs:
        round_loops.replace_values[dtype](decoded, rows[STEP:DISTANCE], positions, words, errors)
    base = _Base(levels, sums, decoded if in_runs else levels)
    return EncodedBlock(_block(rows, gain, codes, exact), errors, base)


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


def _block(rows: NDArray[np.uint8], gain: int, codes: NDArray[np.int16], exact: Scattered) -> Bytes:
    """Entropy-code a quantised chunk. The classes in `rows` are chosen here."""
    symbol_loops.classify_rows(codes, rows[CLASS])
    places = np.empty(len(codes), np.int64)
    symbol_bytes, low_bytes = symbol_loops.place_rows(rows, codes.shape[1] // 8, places)
    symbols, lows = np.empty(symbol_bytes, np.uint8), np.empty(low_bytes, np.uint8)
    escapes = np.empty(3 * codes.size, np.int8)
    count = symbol_loops.pack_rows(codes, rows[CLASS], places, symbols, lows, escapes)
    groups = [*_group(symbols, rows[CLASS]), escapes[:count]]
    head = [_MARK, gain.to_bytes(1, "little", signed=True), count.to_bytes(4, "little")]
    listed = np.append(len(exact.positions), exact.positions).astype(np.uint32)
    end: list[Bytes] = [lows.data, plain(listed, exact.values)]
    # Beside wide rows, packing their description would save nothing worth the time.
    is_wide = symbol_bytes + low_bytes > 250 * rows.size
    side = sections.with_size([rows.tobytes()]) if is_wide else [sections.pack([rows])]
    return buffers.join([*head, *side, *huffman.pieces(groups), *end])


def _group(symbols: NDArray[np.uint8], classes: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """Cut the symbols where a new Huffman code is worth its bytes and a decoder's time."""
    # Table 0 has the rows of zeros, and a row has twice the bytes from the first paired one on.
    shares, paired = np.bincount(classes >> 3).tolist(), symbol_loops.FIRST_PAIRED
    shares[0], shares[paired:] = 0, [2 * rows for rows in shares[paired:]]
    groups, start, end, unit = [], 0, 0, len(symbols) // max(sum(shares), 1)
    for table, share in enumerate(shares):
        least = _LEAST_VALUES // (4 if table < paired else 2)
        # Symbols of two and of four have little in common.
        least = max(least, len(symbols) // 4) // (10 if table == paired else 1)
        if min(end - start, len(symbols) - end) >= least:
            groups.append(symbols[start:end])
            start = end
        end += share * unit
    return [*groups, symbols[start:]]


def _read_levels(
    block: BlockReader, base: NDArray[np.int16]
) -> tuple[NDArray[np.int16], NDArray[np.uint8]]:
    tokens, width = base.shape
    gain, escape_bytes = int.from_bytes(block.take(1), "little", signed=True), block.count()
    rows, places = block.section(PLANES, tokens + 2), np.empty(tokens + 2, np.int64)
    symbol_bytes, low_bytes = symbol_loops.place_rows(rows, width // 8, places)
    if symbol_bytes < 0:
        raise BlockError("refers to a row before its chunk")
    if escape_bytes > 12 * symbol_bytes:
        raise BlockError("has more escapes than codes")
    symbols = block.section(1, symbol_bytes + escape_bytes)[0]
    lows = block.array(np.uint8, low_bytes)
    levels, fits = symbol_loops.unpack_levels(
        places, symbols, symbol_bytes, lows, rows, symbol_loops.assign_slots(rows), gain, base
    )
    if not fits:
        raise BlockError("has escapes that do not fit its codes")
    return levels, rows


def _steps(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return rows[STEP : STEP + 2, 2:].flatten()


def _zeros(tokens: int, width: int) -> NDArray[np.int16]:
    """Return the base of a column that has none."""
    return _most_zeros(width)[:tokens]


@functools.lru_cache(4)
def _most_zeros(width: int) -> NDArray[np.int16]:
    return np.zeros((MAX_CODED_CHUNK_TOKENS, pitch(width)), np.int16)
