"""The first stage of `compact` in torch, which gives the numbers of the host's loops.

Each line rounds as its counterpart there does. So floats are summed in its order, and no tensor
is divided by a Python number, which torch may turn into a product. A row is one token in one
column, and a block one chunk in one column.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from speccache.codecs import quantise_loops as loops
from speccache.codecs import round_loops
from speccache.codecs.chunk_rows import ChunkRows
from speccache.codecs.precision import RUNS, Precision
from speccache.codecs.vectors import LANES
from speccache.format.codec import Codec
from speccache.format.fields import Column

# Rows are rounded in batches of this many values, whose temporaries take under 1 GB.
_BATCH_VALUES = 1 << 26
# The lists have room for one in this many values, and for a few more.
_VALUES_PER_EXACT, _VALUES_PER_LARGE, _SPARE = 1024, 128, 1024
# With a shorter step, too many codes would not fit in a byte.
_LEAST_STEP_FOR_BYTES = 0.03


class _Rounded(NamedTuple):
    steps: Tensor
    multipliers: Tensor
    levels: Tensor
    exact: Tensor
    #: Whether a row has nearly one value, which is left to the host.
    flat: Tensor


class _Prediction(NamedTuple):
    #: [columns, chunks, width]
    gains: Tensor
    means: Tensor
    #: [columns, tokens, 2]
    distances: Tensor
    weights: Tensor


def quantise(
    codec: Codec, columns: Sequence[Column], states: Tensor, chunks: ChunkRows
) -> dict[str, Tensor]:
    """Return the arrays that `compact.pack` takes."""
    slots, tokens, width = states.shape
    precisions = [Precision.of(codec, column.field) for column in columns]
    masks = np.split(chunks.loss_mask, chunks.starts[1:])
    multipliers = np.concatenate([p.multipliers(mask) for p in precisions for mask in masks])
    ratios = np.repeat([precision.step for precision in precisions], tokens)
    batch = max(1, _BATCH_VALUES // width)
    given = states.flatten(0, 1).split(batch)
    settings = (chunks.upload(array).split(batch) for array in (ratios, multipliers))
    parts = zip(*map(_round_rows, given, *settings), strict=True)
    rounded = _Rounded(*(_join(part).unflatten(0, (slots, tokens)) for part in parts))

    based = chunks.upload(np.array([column.base is not None for column in columns]))[:, None, None]
    fitted, gains, means = _fit_channels(rounded.levels, based, precisions, chunks)
    sketch = _sketch(rounded.levels, based, gains, means, chunks)
    prediction = _Prediction(gains, means, *_choose_references(sketch, precisions, chunks))
    groups, divides = _schedule(columns, precisions, chunks), any(p.in_runs for p in precisions)
    codes, decoded = _code_rows(rounded, prediction, groups, divides)

    rows = (tensor.flatten(0, 1).split(batch) for tensor in (decoded, rounded.steps, rounded.exact))
    errors = _join(list(map(_row_errors, given, *rows))).view(slots, tokens)
    words = states.view(torch.int16 if states.itemsize == 2 else torch.int32)
    exact_at, exact, fits = _list(words, rounded.exact, _VALUES_PER_EXACT)
    tensors = {"codes": codes, "exact_at": exact_at, "exact": exact, "errors": errors}
    if min(p.step * p.multiplier for p in precisions) >= _LEAST_STEP_FOR_BYTES:
        narrow = codes.to(torch.int8)
        large_at, large, large_fit = _list(codes, narrow != codes, _VALUES_PER_LARGE)
        tensors |= {"codes": narrow, "large_at": large_at, "large": large}
        fits &= large_fit
    tensors |= {"steps": rounded.steps, "multipliers": rounded.multipliers, **fitted}
    tensors |= {"distances": prediction.distances, "weights": prediction.weights}
    return tensors | {"fits": fits & ~rounded.flat.any(0)[chunks.padded].any(1)}


def _join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _list(values: Tensor, chosen: Tensor, values_per_entry: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the chosen positions, padded with the end, their values, and whether all fit."""
    total = values.numel()
    room = total // values_per_entry + _SPARE
    found = torch.nonzero_static(chosen.flatten(), size=room, fill_value=total).flatten()
    listed = values.flatten().index_select(0, found.clamp(max=total - 1))
    return found.int() if total < 2**31 else found, listed, found[-1] == total


def _round_rows(given: Tensor, step_per_scale: Tensor, multipliers: Tensor) -> _Rounded:
    values = given.float()
    sizes = values.abs()
    typical = _typical(sizes.view(torch.int16)[:, 1 : 2 * round_loops.TYPICAL_CHANNELS : 2])
    squares = (values * (typical.reciprocal() * 8)).square_()
    squares = squares.where(squares < round_loops.MOST_SQUARE, 0).round_().int().sum(1).double()
    scales = (
        (squares * (1 / (64 * given.shape[1]))).sqrt_().clamp_(max=round_loops.MOST_OVER_TYPICAL)
    )
    scales *= typical[:, 0]
    scales = scales.where(
        (scales >= round_loops.LEAST_SCALE) & (scales <= round_loops.MOST_SCALE), 0
    )
    bits = (scales * step_per_scale).float().view(torch.int32)
    steps = (bits + round_loops.STEP_HALF).bitwise_and_(round_loops.STEP_MASK).view(torch.float32)
    inverses = steps.reciprocal().where(steps > 0, 0)

    most = round_loops.MOST_VALUES[str(given.dtype).removeprefix("torch.")]
    exact = sizes > (steps * round_loops.MOST_LEVEL).clamp_(max=most)[:, None]
    levels = values.masked_fill(exact, 0).mul_(inverses[:, None]).round_().short()
    ends = torch.aminmax(values, dim=1)
    low, high = ((end.view(torch.int32) & -0x10000).view(torch.float32) for end in ends)
    flat = high - low < torch.maximum(high, -low) * 0.5
    safe = (high - low).clamp_(max=most) * 0.5 * inverses
    # NaN, in a row that will be rejected or has no step, gives 1.
    multipliers = torch.minimum(safe, multipliers).where(safe >= 1, 1).to(torch.uint8)
    return _Rounded(steps, multipliers, levels, exact, flat)


def _typical(sizes: Tensor) -> Tensor:
    """Take the high 16 bits of each absolute value."""
    level = _mean(sizes, sizes > 0)
    above = sizes >= level
    level = _mean(sizes.minimum(level.clamp(max=0x7FFF - 4 * 128) + 4 * 128).mul_(above), above)
    return (
        level.clamp_(round_loops.LEAST_TYPICAL, round_loops.MOST_TYPICAL)
        .view(torch.bfloat16)
        .float()
    )


def _mean(sizes: Tensor, counted: Tensor) -> Tensor:
    total, count = (part.sum(1, keepdim=True, dtype=torch.int32) for part in (sizes, counted))
    return (total // count.clamp_(min=1)).short()


def _of_bases(tensor: Tensor, based: Tensor) -> Tensor:
    """Return for each column the entry of the column before it, or zeros if that is no base."""
    return tensor.roll(1, 0).mul_(based)


def _fit_channels(
    levels: Tensor, based: Tensor, precisions: Sequence[Precision], chunks: ChunkRows
) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """Return what a block stores of its channels, and the gains and means that a reader gets."""
    slots, _, width = levels.shape
    sums = levels.new_zeros((3, slots, len(chunks), width), dtype=torch.int32)
    before = None
    # One column at a time, to bound the memory.
    for slot, column in enumerate(levels):
        own = column.int().clamp_(-round_loops.MOST_SUMMED, round_loops.MOST_SUMMED)
        sums[0, slot].index_add_(0, chunks.chunk_of, own)
        sums[1, slot].index_add_(0, chunks.chunk_of, own * own)
        if before is not None:
            sums[2, slot].index_add_(0, chunks.chunk_of, before.mul_(own))
        before = own
    y, yy, xy = sums.double()
    x, xx, xy = _of_bases(y, based), _of_bases(yy, based), xy * based

    lengths = chunks.lengths.astype(np.float64)
    trusts = (
        lengths / (lengths + loops.LEAST_ROWS_FOR_GAINS) * (lengths >= loops.LEAST_ROWS_FOR_GAINS)
    )
    by_chunk = np.stack([lengths, lengths >= loops.LEAST_ROWS_FOR_MEANS, trusts])
    n, centred, trust = chunks.upload(by_chunk)[:, :, None]
    by_column = np.array([(1 + (p.multiplier > 1), p.mean_multiplier) for p in precisions], float)
    coarse, mean_step = chunks.upload(by_column).T[:, :, None, None]

    x, y = x * centred, y * centred
    slopes = (16 * (n * xy - x * y) / (n * xx - x * x + n * n)).clamp_(-127, 127)
    common = ((4 * slopes).round_().sum(2, keepdim=True) * (0.25 / width)).round_()
    gain_step = (1 + (common.abs() >= 8)) * coarse
    gain_codes = ((slopes - common) * (trust / gain_step)).round_()
    gains = common + gain_codes * gain_step
    means = ((y - gains * x * 0.0625) / n).clamp_(-round_loops.MOST_LEVEL, round_loops.MOST_LEVEL)
    mean_codes = (means / mean_step).round_()
    fitted = {
        "channels": torch.stack([gain_codes, mean_codes], 2).short(),
        "gains": torch.cat([common, gain_step], 2).short(),
    }
    return fitted, gains.short(), (mean_codes * mean_step).short()


def _prior(gains: Tensor, means: Tensor, base: Tensor) -> Tensor:
    """Predict levels from the column before. `gains` is overwritten."""
    return gains.mul_(base).add_(8).bitwise_right_shift_(4).add_(means)


def _sketch(
    levels: Tensor, based: Tensor, gains: Tensor, means: Tensor, chunks: ChunkRows
) -> Tensor:
    levels = levels[:, :, : loops.SKETCH]
    gains, means = (
        t[:, :, : loops.SKETCH].index_select(1, chunks.chunk_of) for t in (gains, means)
    )
    deviations = levels - _prior(gains, means, _of_bases(levels, based))
    return deviations.clamp_(-loops.MOST_SKETCHED, loops.MOST_SKETCHED).float()


def _choose_references(
    sketch: Tensor, precisions: Sequence[Precision], chunks: ChunkRows
) -> tuple[Tensor, Tensor]:
    """Return each row's two distances and two weights."""
    lengths, starts = (np.repeat(each, chunks.lengths) for each in (chunks.lengths, chunks.starts))
    within = np.arange(len(lengths)) - starts
    runs = -(-lengths // RUNS)
    earlier = [within - within % runs if p.in_runs else within for p in precisions]
    uploaded = chunks.upload(np.stack([within, starts, *earlier]))[:, :, None]
    t, start, allowed = uploaded[0], uploaded[1], uploaded[2:]

    padded = sketch[:, chunks.padded]
    # These sums are exact in any order, and TF32 holds the factors.
    with torch.autocast("cuda" if sketch.is_cuda else "cpu", enabled=False):
        gram = (padded @ padded.mT)[:, chunks.chunk_of, t[:, 0]]
    numbers = torch.arange(gram.shape[2], device=gram.device, dtype=torch.int32)
    allowed = numbers < allowed
    own = gram.gather(2, t.expand(len(gram), -1, -1)) + 1
    energies = own[:, :, 0][:, chunks.padded].index_select(1, chunks.chunk_of)
    inverses = energies.reciprocal()

    def best(scores: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores.where(allowed, 0)
        keys = (scores.view(torch.int32) & -256 | numbers) * allowed
        chosen = (keys.amax(2, keepdim=True) & 255).long()
        return chosen, scores.gather(2, chosen)

    first, score = best(gram * gram * inverses)
    has_first, rest = score > own * loops.LEAST_SHARE, own - score
    inverse = inverses.gather(2, first)
    share, beside = gram.gather(2, first) * inverse, gram.gather(1, (start + first).expand_as(gram))
    left, overlaps = gram - share * beside, beside * inverse
    shares = left / torch.maximum(energies - overlaps * beside, energies * (1 / 16))
    second, score = best(left * shares)
    has_second = has_first & (score > rest * loops.LEAST_SHARE)
    other = shares.gather(2, second) * has_second
    share = share - other * overlaps.gather(2, second)

    found = torch.cat([has_first, has_second], 2)
    distances = (t - torch.cat([first, second], 2)) * found
    weights = (torch.cat([share, other], 2).clamp_(-2, 2) * 32).round_() * found
    return distances.to(torch.uint8), weights.to(torch.int8)


def _schedule(
    columns: Sequence[Column], precisions: Sequence[Precision], chunks: ChunkRows
) -> list[Tensor]:
    """Return groups of rows that can be coded at once, as their rows, blocks and bases' rows.

    A coarse row needs the decoded levels of the run before it and of the column before it. So the
    groups are diagonals, and there are as many as runs and columns together.
    """
    lengths, starts = (np.repeat(each, chunks.lengths) for each in (chunks.lengths, chunks.starts))
    tokens, slots = len(lengths), len(columns)
    runs = (np.arange(tokens) - starts) // -(-lengths // RUNS)
    turns = np.zeros((slots, tokens), np.int64)
    rows = np.arange(slots * tokens).reshape(slots, tokens)
    bases = np.full_like(rows, rows.size)
    for slot, (column, precision) in enumerate(zip(columns, precisions, strict=True)):
        waits = column.base is not None and precisions[slot - 1].in_runs
        if precision.in_runs:
            turns[slot] = runs + (turns[slot - 1, 0] + 1 if waits else 0)
        elif waits:
            turns[slot] = turns[slot - 1].max() + 1
        if column.base is not None:
            bases[slot] = rows[slot - 1]
    blocks = np.repeat(np.arange(slots * len(chunks)), np.tile(chunks.lengths, slots))
    order = turns.ravel().argsort(kind="stable")
    ordered = chunks.upload(np.stack([order, blocks[order], bases.ravel()[order]]))
    sizes = np.bincount(turns.ravel())
    return list(ordered.split(sizes[sizes > 0].tolist(), 1))


def _code_rows(
    rounded: _Rounded, prediction: _Prediction, groups: Sequence[Tensor], divides: bool
) -> tuple[Tensor, Tensor]:
    """Return the codes, and the levels that a reader will get."""
    shape = rounded.levels.shape
    # A row's levels are replaced when it is coded. The last row is the base of those without one.
    levels = torch.nn.functional.pad(rounded.levels.flatten(0, 1), (0, 0, 0, 1))
    codes, deviations = torch.empty_like(levels[:-1]), torch.zeros_like(levels[:-1])
    gains, means, distances, weights = (tensor.flatten(0, 1) for tensor in prediction)
    multipliers = rounded.multipliers.flatten()[:, None].int()
    dividing = torch.cat([loops.DEAD_ZONE * multipliers >> 8, -(-65536 // multipliers)], 1)
    references = torch.arange(len(codes), device=codes.device)[:, None] - distances
    by_row = torch.cat([references.int(), weights.int(), multipliers, dividing], 1)
    for rows, blocks, bases in groups:
        one, two, u, v, multiplier, offset, inverse = by_row.index_select(0, rows).T[:, :, None]
        base = levels.index_select(0, bases)
        prior = _prior(gains.index_select(0, blocks), means.index_select(0, blocks), base)
        own = levels.index_select(0, rows).sub_(prior)
        # In a column that only rounds, this is final, so its rows can refer to each other.
        deviations.index_copy_(0, rows, own)
        referred = deviations.index_select(0, one[:, 0]).mul_(u)
        referred += deviations.index_select(0, two[:, 0]).mul_(v)
        residuals = own.sub_(referred.add_(16).bitwise_right_shift_(5))
        if divides:
            sizes = residuals.int().abs_().add_(offset).mul_(inverse).bitwise_right_shift_(16)
            residuals = residuals.sign_().mul_(sizes)
            deviations.index_copy_(0, rows, referred.add_(residuals * multiplier))
            levels.index_copy_(0, rows, referred.add_(prior))
        codes.index_copy_(0, rows, residuals)
    return codes.view(shape), levels[:-1].view(shape)


def _row_errors(given: Tensor, levels: Tensor, steps: Tensor, exact: Tensor) -> Tensor:
    """Return the square of each row's relative error."""
    (rows, width), run = given.shape, round_loops.SUMMED_CHANNELS
    work = steps.new_zeros((2, rows, -(-width // run) * run))
    misses, sizes = work[:, :, :width]
    sizes.copy_(given)
    torch.mul(levels, steps[:, None], out=misses)
    torch.sub(misses.to(given.dtype), sizes, out=misses).masked_fill_(exact, 0)
    work.mul_(steps.reciprocal().where(steps > 0, 0)[:, None]).square_()
    # In the loops' order: a run's vectors, then the runs, and then halves of the lanes.
    sums = work.view(2, rows, -1, run // LANES, LANES)
    for dimension in (3, 2):
        sums = functools.reduce(Tensor.add_, sums.unbind(dimension))
    while sums.shape[2] > 1:
        sums = Tensor.add_(*sums.chunk(2, 2))
    error, norm = sums[:, :, 0].double()
    return torch.nan_to_num(error / norm, 0)
