"""The inner loops of `int8`, compiled for each dtype that is used.

`int8_quantising.py` does the encoder's arithmetic in torch, and must give the same bits. So floats
are float32, each operation is rounded alone, and each sum of floats has a fixed order.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from speccache.codecs.compiling import INTEGER, array, subroutine
from speccache.codecs.vectors import (
    LANES,
    cast,
    from_bits,
    helper,
    largest,
    load,
    maximum,
    minimum,
    nearest,
    store,
    to_bits,
    total,
    view,
    where,
)
from speccache.codecs.words import by_dtype, magnitude, narrow, widen
from speccache.format.codec import INT8_GROUP

Array = NDArray[Any]
f32, i32, u32 = np.float32, np.int32, np.uint32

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


@helper
def _value(bfloat16: Any) -> Any:
    return u32(bfloat16 << 16).view(f32)


@helper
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


@helper
def _padded(width: int) -> int:
    """The loops' own arrays hold whole groups."""
    return width + -width % INT8_GROUP


@helper
def _unless(condition: Any, values: Any) -> Any:
    return where(condition, cast(0, f32), values)


@helper
def _clip(scaled: Any) -> Any:
    return maximum(minimum(scaled, HUGE), -HUGE)


@helper
def _add(sums: Array, at: int, values: Any) -> None:
    store(sums, at, LANES, load(sums, at, LANES) + values)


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
    level, most, width = 1, 0x7FFF, len(row)
    for _ in range(2):
        sums, counts = cast(0, i32), cast(0, np.int16)
        for c in range(0, width, LANES):
            sizes = cast(view(widen(load(row, c, width - c)), u32) >> 16, np.int16) & 0x7FFF
            above = sizes > level - 1
            sums += cast(where(above, minimum(sizes, most), 0), i32)
            counts = where(above, counts + 1, counts)
        level = total(sums) // max(total(cast(counts, i32)), 1)
        most = min(level + 4 * 128, 0x7FFF)
    return min(max(_value(level), f32(LEAST_SCALE / 8)), f32(MOST_SCALE * 8))


@subroutine
def _measure_rows(words: Array, by_row: Array, units: Array, norms: Array) -> None:
    """Find each row's scale, one over its typical size, and its squared norm in that unit."""
    width = words.shape[1]
    sums = np.zeros(min(ROW_PARTS, _padded(width)), f32)
    for t in range(len(words)):
        row = words[t]
        typical = _typical(row)
        units[t] = unit = f32(1) / typical
        for c in range(0, width, LANES):
            sizes = widen(load(row, c, width - c)) * unit
            _add(sums, c % ROW_PARTS, sizes * sizes)
        norms[t] = usual = _take_total(sums)
        if usual > OUTLIER**2:
            for c in range(0, width, LANES):
                sizes = widen(load(row, c, width - c)) * unit
                _add(sums, c % ROW_PARTS, _unless(sizes * sizes > OUTLIER**2, sizes * sizes))
            usual = _take_total(sums)
        scale = min(np.sqrt(usual * f32(1 / width)), f32(MOST_OVER_TYPICAL)) * typical
        by_row[t, 0] = _round_up(scale if LEAST_SCALE <= scale <= MOST_SCALE else f32(0))


@subroutine
def _sum_channels(words: Array, by_row: Array, norms: Array, sums: Array) -> int:
    """Start `sums` with the channels' sums and sums of squares. Return how many rows they have."""
    tokens, width = words.shape
    padded = _padded(width)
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
                for c in range(0, width, LANES):
                    scaled = _clip(widen(load(words, t * width + c, width - c)) * inverse)
                    _add(own, c, scaled)
                    _add(own, padded + c, scaled * scaled)
    _fold(sums, parts, 2 * padded)
    return usual


@subroutine
def _describe_channels(sums: Array, usual: int, by_channel: Array) -> None:
    """Find each channel's mean and spread, in multiples of its rows' scales."""
    width = by_channel.shape[1]
    rows, spreads, padded = f32(max(usual, 1)), np.empty(width, f32), _padded(width)
    for c in range(width):
        mean = sums[c] / rows
        by_channel[0, c] = stored = _round_up(mean if abs(mean) > f32(TINY) else f32(0))
        offset = mean - _value(stored)
        spreads[c] = np.sqrt(max(sums[padded + c] / rows - mean * mean, f32(0)) + offset * offset)
    lent = max(_median(spreads, width), f32(LEAST_LENT)) / rows
    for c in range(width):
        by_channel[1, c] = _round_up(spreads[c] + lent)


@subroutine
def _is_flat(row: Array, width: int, values: Array) -> bool:
    """Whether a row's values are within a factor of 2. If so, they are left in `values`."""
    low, high = f32(np.inf), f32(-np.inf)
    for c in range(width):
        if c % LANES == 0:
            store(values, c, LANES, widen(load(row, c, width - c)))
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


@helper
def _peak(deviations: Array, start: int) -> Any:
    peaks = view(magnitude(load(deviations, start, LANES)), i32)
    for c in range(LANES, INT8_GROUP, LANES):
        sizes = view(magnitude(load(deviations, start + c, LANES)), i32)
        peaks = maximum(sizes, peaks)
    return i32(largest(peaks)).view(f32)


@subroutine
def _floats(by_channel: Array) -> Array:
    floats = np.zeros((2, _padded(by_channel.shape[1])), f32)
    for n in range(2):
        for c in range(by_channel.shape[1]):
            floats[n, c] = _value(by_channel[n, c])
    return floats


@helper
def _decode(codes: Any, step: Any, scale: Any, by_channel: Array, c: int) -> Any:
    """Each product is exact, so that no machine can round it in a way of its own."""
    means, spreads = load(by_channel, c, LANES), load(by_channel, by_channel.shape[1] + c, LANES)
    return cast(codes, f32) * step * spreads + means * scale


@by_dtype(
    lambda word: [
        array(word, 2, writable=True),
        array("uint16", 2, writable=True),
        array("uint16", 2, writable=True),
        array("int8", 2, writable=True),
        array("uint32", writable=True),
        array("float32", writable=True),
    ]
)
def quantise(
    words: Array,
    by_channel: Array,
    by_row: Array,
    codes: Array,
    positions: Array,
    errors: Array,
) -> int:
    """Overwrite the words with what they decode to. Return how many positions are exact.

    `errors` takes the square of each row's relative error.
    """
    tokens, width = words.shape
    padded = _padded(width)
    groups = padded // INT8_GROUP
    units, norms = np.empty(tokens, f32), np.empty(tokens, f32)
    _measure_rows(words, by_row, units, norms)
    totals = np.empty(2 * min(tokens, CHANNEL_PARTS) * padded, f32)
    _describe_channels(totals, _sum_channels(words, by_row, norms, totals), by_channel)
    inverses, work, gains = np.zeros(padded, f32), np.zeros(padded, f32), np.empty(groups, f32)
    for c in range(width):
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
            for c in range(start, min(start + INT8_GROUP, width), LANES):
                scaled = _clip(widen(load(row, c, width - c)) * inverse)
                deviations = (scaled - load(floats, c, LANES)) * load(inverses, c, LANES)
                store(work, c, LANES, deviations)
            gains[group] = peak = _peak(work, start)
            if peak > MOST_SPREADS and scale:
                for c in range(start, start + INT8_GROUP, LANES):
                    far = magnitude(load(work, c, LANES)) > MOST_SPREADS
                    store(work, c, LANES, _unless(far, load(work, c, LANES)))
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
                if c >= width:
                    break
                given, rounded = load(row, c, width - c), nearest(load(work, c, LANES) * gain)
                found = narrow(_decode(rounded, step, scale, floats, c), given)
                misses = widen(found) - widen(given)
                keep = exact[u32(c // LANES)] | to_bits(magnitude(misses) > allowed)
                if keep:
                    found = where(from_bits(keep), given, found)
                    misses = _unless(from_bits(keep), misses)
                    exact[c // LANES] = 0
                    while keep:
                        positions[count] = t * width + c + trailing_zeros(keep)
                        keep, count = keep & keep - 1, count + 1
                store(row, c, width - c, found)
                store(codes, t * width + c, width - c, rounded)
                _add(sums, c % ROW_PARTS, misses * unit * (misses * unit))
        squares = _take_total(sums)
        errors[t] = squares / norms[t] if squares else f32(0)
    return count


@by_dtype(
    lambda word: [
        array("uint16", 2),
        array("uint16", 2),
        array("int8", 2),
        array("int64"),
        array(word),
        INTEGER,
        array(word, 2, writable=True, layout="A"),
    ]
)
def decode(
    by_channel: Array,
    by_row: Array,
    codes: Array,
    positions: Array,
    exact: Array,
    first: int,
    out: Array,
) -> None:
    """Fill `out`, each of whose rows is contiguous, with the rows from `first` on."""
    width, pitch, floats = codes.shape[1], out.strides[0] // out.itemsize, _floats(by_channel)
    for t in range(first, first + len(out)):
        scale = _value(by_row[t, 0])
        for group in range(by_row.shape[1] - 1):
            step = _value(by_row[t, 1 + group])
            for offset in range(0, INT8_GROUP, LANES):
                c = group * INT8_GROUP + offset
                if c >= width:
                    break
                values = _decode(load(codes, t * width + c, width - c), step, scale, floats, c)
                store(out, (t - first) * pitch + c, width - c, narrow(values, out))
    for n in range(len(positions)):
        t, c = divmod(positions[n], width)
        if first <= t < first + len(out):
            out[t - first, c] = exact[n]
