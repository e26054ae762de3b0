"""The inner loops of `int8`, compiled for each dtype that is used.

`int8_quantising.py` does the encoder's arithmetic in torch, and must give the same bits. So floats
are float32, each operation is rounded alone, and each sum of floats has a fixed order.
Rows come padded with zeros to whole groups.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import overload
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, kernel, subroutine
from speccache.codecs.lanes import (
    LANES,
    convert,
    from_bits,
    largest,
    load,
    magnitude,
    store,
    to_bits,
    total,
    view,
    where,
)
from speccache.format.codec import INT8_GROUP

Array = NDArray[Any]
f32, i32, u32 = np.float32, np.int32, np.uint32

#: The loops see values as these integers, which tell the dtype.
WORDS = {"bfloat16": "uint16", "float16": "int16", "float32": "uint32"}

# A row's scale leaves out values over this many times its typical size.
OUTLIER = 256.0
# A few large values would set a row's scale and drown the rest, so it stops at this multiple.
MOST_OVER_TYPICAL = 4.0
# Within these scales no product is subnormal, which some machines would flush to zero.
LEAST_SCALE, MOST_SCALE = 2.0**-60, 2.0**60
# Multiples of a row's scale. They keep every product far from float32's ends.
TINY, HUGE = 2.0**-16, 2.0**24
# Statistics leave out rows this many times more peaked than most, such as attention sinks.
MOST_PEAKEDNESS = 3.0
# A few rows say little of a channel, so all channels lend it their median spread, or this.
LEAST_LENT = 0.25
# A value this many spreads from its channel's mean is stored exactly, and spares its group.
MOST_SPREADS = 6.0
# So is one that would be off by more than this share of its row's norm.
MOST_OF_ROW = 0.007
# A sum has this many parts, which take the terms in turn and are then added by halves.
CHANNEL_PARTS, ROW_PARTS = 32, 512


def _by_dtype(arguments: Callable[[str], list[Any]]) -> Callable[[Any], dict[str, Any]]:
    return lambda loop: {dtype: kernel(*arguments(word))(loop) for dtype, word in WORDS.items()}


def _from_bfloat16(words: Any) -> Any:
    return view(convert(words, u32) << 16, f32)


def _from_float16(words: Any) -> Any:
    bits = convert(words, i32)
    sizes = bits & 0x7FFF
    normal = where(sizes < 0x7C00, (sizes << 13) + 0x38000000, (sizes << 13) + 0x70000000)
    small = view(convert(sizes, f32) * 2.0**-24, i32)
    return view(where(sizes < 0x400, small, normal) | bits >> 15 << 31, f32)


def _from_float32(words: Any) -> Any:
    return view(words, f32)


def _to_bfloat16(values: Any, like: Any) -> Any:
    bits = view(values, u32)
    return convert((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)


def _to_float16(values: Any, like: Any) -> Any:
    sizes = view(magnitude(values), i32)
    normal = (sizes - 0x37FFF001 + (sizes >> 13 & 1)) >> 13
    # Beside 0.5, a float32 has the spacing of float16's subnormals.
    small = view(magnitude(values) + 0.5, i32) - 0x3F000000
    halves = where(sizes < 0x38800000, small, where(normal < 0x7C00, normal, 0x7C00))
    return convert(halves | (view(values, i32) >> 16 & 0x8000), np.int16)


def _to_float32(values: Any, like: Any) -> Any:
    return view(values, u32)


def _widen(words: Any) -> Any:
    """Return a vector of words as float32."""


def _round(values: Any, like: Any) -> Any:
    """Return the nearest words of the type of `like`, with ties to even."""


@overload(_widen)  # type: ignore[untyped-decorator]
def _choose_widen(words: Any) -> Any:
    return {"uint16": _from_bfloat16, "int16": _from_float16}.get(words.dtype.name, _from_float32)


@overload(_round)  # type: ignore[untyped-decorator]
def _choose_round(values: Any, like: Any) -> Any:
    return {"uint16": _to_bfloat16, "int16": _to_float16}.get(like.dtype.name, _to_float32)


@subroutine
def _value(bfloat16: Any) -> Any:
    return u32(bfloat16 << 16).view(f32)


@subroutine
def _round_up(value: Any) -> Any:
    """Return the next bfloat16 away from zero."""
    return np.uint16(np.uint32(f32(value).view(np.uint32) + 0xFFFF) >> 16)


@subroutine
def _fold(values: Array, count: int, width: int) -> None:
    """Add up `count` rows of `width` into the first, by adding the second half to the first."""
    half = 1
    while 2 * half < count:
        half *= 2
    while count > 1:
        low, high = values[: (count - half) * width], values[half * width :]
        for n in range(len(low)):
            low[n] += high[n]
        count, half = half, half // 2


@subroutine
def _median(values: Array, count: int) -> Any:
    """Return the lower median of the `count` least values, none negative, bit by bit."""
    bits, found = values.view(np.int32), np.int32(0)
    for bit in range(30, -1, -1):
        guess, below = np.int32(found | 1 << bit), np.int32(0)
        for n in range(len(bits)):
            below = np.int32(below + (bits[n] < guess))
        found = guess if below <= (count - 1) // 2 else found
    return np.int32(found).view(f32)


@subroutine
def _clip(scaled: Any) -> Any:
    scaled = where(scaled < HUGE, scaled, HUGE)
    return where(scaled > -HUGE, scaled, -HUGE)


@subroutine
def _add(sums: Array, at: int, values: Any) -> None:
    store(sums, at, load(sums, at) + values)


@subroutine
def _take_total(sums: Array) -> Any:
    """Return the total of a row's partial sums, and clear them."""
    _fold(sums, len(sums), 1)
    found = sums[0]
    for n in range(len(sums)):
        sums[n] = 0
    return found


@subroutine
def _typical(row: Array) -> Any:
    """Return the geometric mean of the sizes that are above the geometric mean of all but zeros.

    A float's high bits are its logarithm. No size counts for more than 16 times the first mean.
    """
    level, most = 1, 0x7FFF
    for _ in range(2):
        sums = counts = view(_widen(load(row, 0)), i32) & 0
        for c in range(0, len(row), LANES):
            sizes = view(_widen(load(row, c)), i32) >> 16 & 0x7FFF
            above = sizes > level - 1
            sums = sums + where(above, where(sizes < most, sizes, most), 0)
            counts = where(above, counts + 1, counts)
        level = total(sums) // max(total(counts), 1)
        most = level + 4 * 128
    return min(max(_value(level), f32(LEAST_SCALE / 8)), f32(MOST_SCALE * 8))


@subroutine
def _measure_rows(words: Array, width: int, by_row: Array, units: Array, norms: Array) -> None:
    """Find each row's scale, one over its typical size, and its squared norm in that unit."""
    sums = np.zeros(min(ROW_PARTS, words.shape[1]), f32)
    for t in range(len(words)):
        row = words[t]
        typical = _typical(row)
        units[t] = unit = f32(1) / typical
        for c in range(0, len(row), LANES):
            sizes = _widen(load(row, c)) * unit
            _add(sums, c % ROW_PARTS, sizes * sizes)
        norms[t] = usual = _take_total(sums)
        if usual > OUTLIER**2:
            for c in range(0, len(row), LANES):
                sizes = _widen(load(row, c)) * unit
                _add(sums, c % ROW_PARTS, where(sizes * sizes > OUTLIER**2, 0, sizes * sizes))
            usual = _take_total(sums)
        scale = min(np.sqrt(usual * f32(1 / width)), f32(MOST_OVER_TYPICAL)) * typical
        by_row[t, 0] = _round_up(scale if LEAST_SCALE <= scale <= MOST_SCALE else f32(0))


@subroutine
def _sum_channels(words: Array, by_row: Array, norms: Array, sums: Array) -> int:
    """Start `sums` with the channels' sums and sums of squares. Return how many rows they have."""
    tokens, padded = words.shape
    # Rows of zeros say nothing of the others.
    peakedness, counted = np.empty(tokens, f32), 0
    for t in range(tokens):
        peakedness[t] = norms[t] if by_row[t, 0] else f32(np.inf)
        counted += by_row[t, 0] > 0
    most = _median(peakedness, counted) * f32(MOST_PEAKEDNESS**2)
    parts, usual = min(tokens, CHANNEL_PARTS), 0
    for part in range(parts):
        own = sums[2 * part * padded :]
        for c in range(2 * padded):
            own[c] = 0
        for t in range(part, tokens, CHANNEL_PARTS):
            if by_row[t, 0] and norms[t] <= most:
                inverse, usual = f32(1) / _value(by_row[t, 0]), usual + 1
                for c in range(0, padded, LANES):
                    scaled = _clip(_widen(load(words, t * padded + c)) * inverse)
                    _add(own, c, scaled)
                    _add(own, padded + c, scaled * scaled)
    _fold(sums, parts, 2 * padded)
    return usual


@subroutine
def _describe_channels(sums: Array, usual: int, width: int, by_channel: Array) -> None:
    """Find each channel's mean and spread, in multiples of its rows' scales."""
    padded = by_channel.shape[1]
    rows, spreads = f32(max(usual, 1)), np.empty(padded, f32)
    for c in range(padded):
        mean = sums[c] / rows
        by_channel[0, c] = stored = _round_up(mean if abs(mean) > f32(TINY) else f32(0))
        offset = mean - _value(stored)
        spreads[c] = np.sqrt(max(sums[padded + c] / rows - mean * mean, f32(0)) + offset * offset)
    lent = max(_median(spreads[:width], width), f32(LEAST_LENT)) / rows
    for c in range(padded):
        by_channel[1, c] = _round_up(spreads[c] + lent)


@subroutine
def _is_flat(row: Array, width: int, values: Array) -> bool:
    """Whether a row's values are within a factor of 2. If so, they are left in `values`."""
    low, high = f32(np.inf), f32(-np.inf)
    for c in range(width):
        if c % LANES == 0:
            store(values, c, _widen(load(row, c)))
        low, high = min(low, values[c]), max(high, values[c])
        if high >= f32(2) * low and low <= f32(2) * high:
            return False
    return True


@subroutine
def _mark_extremes(values: Array, exact: Array) -> None:
    lowest = highest = 0
    for c in range(len(values)):
        lowest = c if values[c] < values[lowest] else lowest
        highest = c if values[c] > values[highest] else highest
    for c in (lowest, highest):
        exact[c // LANES] |= 1 << c % LANES


@subroutine
def _peak(deviations: Array, start: int) -> Any:
    peaks = view(magnitude(load(deviations, start)), i32)
    for c in range(LANES, INT8_GROUP, LANES):
        sizes = view(magnitude(load(deviations, start + c)), i32)
        peaks = where(sizes > peaks, sizes, peaks)
    return i32(largest(peaks)).view(f32)


@subroutine
def _floats(by_channel: Array) -> Array:
    floats = np.empty(by_channel.shape, f32)
    for c in range(0, by_channel.size, LANES):
        store(floats, c, _widen(load(by_channel, c)))
    return floats


@subroutine
def _decode(codes: Any, step: Any, scale: Any, by_channel: Array, c: int) -> Any:
    """Each product is exact, so that no machine can round it in a way of its own."""
    means, spreads = load(by_channel, c), load(by_channel, by_channel.shape[1] + c)
    return convert(codes, f32) * step * spreads + means * scale


@_by_dtype(
    lambda word: [
        array(word, 2, writable=True),
        INTEGER,
        array("uint16", 2, writable=True),
        array("uint16", 2, writable=True),
        array("int8", 2, writable=True),
        array("uint32", writable=True),
        array("float32", writable=True),
    ]
)
def quantise(
    words: Array,
    width: int,
    by_channel: Array,
    by_row: Array,
    codes: Array,
    positions: Array,
    errors: Array,
) -> int:
    """Overwrite the words with what they decode to. Return how many positions are exact.

    `errors` takes the square of each row's relative error.
    """
    tokens, padded = words.shape
    groups = padded // INT8_GROUP
    units, norms = np.empty(tokens, f32), np.empty(tokens, f32)
    _measure_rows(words, width, by_row, units, norms)
    totals = np.empty(2 * min(tokens, CHANNEL_PARTS) * padded, f32)
    _describe_channels(totals, _sum_channels(words, by_row, norms, totals), width, by_channel)
    inverses, work, gains = np.empty(padded, f32), np.empty(padded, f32), np.empty(groups, f32)
    for c in range(padded):
        inverses[c] = f32(1) / _value(by_channel[1, c])
    floats, sums = _floats(by_channel), np.zeros(min(ROW_PARTS, padded), f32)
    # A bit for each value of a row.
    exact, count = np.zeros(padded // LANES, np.int64), 0
    for t in range(tokens):
        row, unit, scale = words[t], units[t], _value(by_row[t, 0])
        # No cache may hold a row of one value, so a flat row keeps its two extremes.
        if _is_flat(row, width, work):
            _mark_extremes(work[:width], exact)
        inverse = f32(1) / scale if scale else f32(0)
        for group in range(groups):
            start = group * INT8_GROUP
            for c in range(start, start + INT8_GROUP, LANES):
                scaled = _clip(_widen(load(row, c)) * inverse)
                store(work, c, (scaled - load(floats, c)) * load(inverses, c))
            gains[group] = peak = _peak(work, start)
            if peak > MOST_SPREADS and scale:
                for c in range(start, start + INT8_GROUP, LANES):
                    far = magnitude(load(work, c)) > MOST_SPREADS
                    store(work, c, where(far, 0, load(work, c)))
                    exact[c // LANES] |= to_bits(far)
                gains[group] = _peak(work, start)
        for group in range(groups):
            peak = gains[group] if gains[group] > f32(TINY) else f32(TINY)
            by_row[t, 1 + group] = bits = _round_up(peak * scale * f32(1 / 127))
            gains[group] = scale / _value(max(bits, np.uint16(0x80)))
        allowed = scale * f32(MOST_OF_ROW * np.sqrt(width))
        for group in range(groups):
            step, gain = _value(by_row[t, 1 + group]), gains[group]
            for offset in range(0, INT8_GROUP, LANES):
                c = group * INT8_GROUP + offset
                given, rounded = load(row, c), convert(load(work, c) * gain, i32)
                found = _round(_decode(rounded, step, scale, floats, c), given)
                misses = _widen(found) - _widen(given)
                keep = exact[u32(c // LANES)] | to_bits(magnitude(misses) > allowed)
                if keep:
                    found = where(from_bits(keep), given, found)
                    misses = where(from_bits(keep), 0, misses)
                    exact[c // LANES] = 0
                    while keep:
                        positions[count] = t * width + c + trailing_zeros(keep)
                        keep, count = keep & keep - 1, count + 1
                store(row, c, found)
                store(codes, t * padded + c, convert(rounded, np.int8))
                _add(sums, c % ROW_PARTS, misses * unit * (misses * unit))
        squares = _take_total(sums)
        errors[t] = squares / norms[t] if squares else f32(0)
    return count


@_by_dtype(
    lambda word: [
        array("uint16", 2),
        array("uint16", 2),
        array("int8", 2),
        array(word, 2, writable=True, layout="A"),
    ]
)
def scale_codes(by_channel: Array, by_row: Array, codes: Array, out: Array) -> None:
    """Each row of `out` is contiguous."""
    padded, pitch, floats = codes.shape[1], out.strides[0] // out.itemsize, _floats(by_channel)
    for t in range(len(out)):
        scale = _value(by_row[t, 0])
        for group in range(padded // INT8_GROUP):
            step = _value(by_row[t, 1 + group])
            for offset in range(0, INT8_GROUP, LANES):
                c = group * INT8_GROUP + offset
                values = _decode(load(codes, t * padded + c), step, scale, floats, c)
                store(out, t * pitch + c, _round(values, out))
