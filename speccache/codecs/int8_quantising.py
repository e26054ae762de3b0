"""The first stage of `int8` in torch, which gives the bits that `int8_loops.quantise` gives.

Each line rounds as its counterpart there does. So no float is summed by `sum`, whose order depends
on the device and the shape, or divided by a Python number, which torch may turn into a product.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from speccache.codecs import int8_loops as loops
from speccache.codecs.chunk_rows import ChunkRows
from speccache.format.codec import INT8_GROUP, Codec
from speccache.format.fields import Column

# Blocks are quantised in batches of this many values, whose temporaries take under 1 GB.
_BATCH_VALUES = 1 << 25
# A batch's list has room for one exact value in this many, and for a few more.
_VALUES_PER_EXACT, _SPARE_EXACT = 256, 1024


class _Batch(NamedTuple):
    by_channel: Tensor
    by_row: Tensor
    codes: Tensor
    errors: Tensor
    exact: Tensor
    #: Whether a block has a row of nearly one value, which is left to the host.
    flat: Tensor


def quantise(
    codec: Codec, columns: Sequence[Column], states: Tensor, chunks: ChunkRows
) -> dict[str, Tensor]:
    """Return the arrays that `int8.pack` takes."""
    slots, tokens, width = states.shape
    states = states.flatten(0, 1)
    # A block is one column of a chunk. Those of like length are padded and batched together.
    lengths = np.tile(chunks.lengths, slots)
    order = np.argsort(-lengths, kind="stable")
    starts = (chunks.starts + tokens * np.arange(slots)[:, None]).ravel()[order, None]
    within = np.arange(lengths.max())
    # Padding is written to a spare row at the end.
    rows = chunks.upload(np.where(within < lengths[order, None], starts + within, len(states)))
    by_row = {
        "codes": states.new_empty((len(states) + 1, width), dtype=torch.int8),
        "by_row": states.new_empty(
            (len(states) + 1, 1 + -(-width // INT8_GROUP)), dtype=torch.int16
        ),
        "errors": states.new_empty(len(states) + 1, dtype=torch.float32),
    }
    by_block, lists, listed = [], [], 0
    for blocks, longest in _batches(lengths[order], width):
        own = rows[blocks, :longest].flatten()
        given = states.index_select(0, own.clamp(max=len(states) - 1)).view(-1, longest, width)
        batch = _quantise_blocks(given, (own < len(states)).view(-1, longest, 1))
        for name, tensor in by_row.items():
            tensor.index_copy_(0, own, getattr(batch, name).flatten(0, 1))
        positions, values, spans = _list_exact(given, batch.exact)
        fits = (spans[:, 1] < len(positions)) & ~batch.flat
        by_block.append((batch.by_channel, spans + listed, fits))
        lists.append((positions, values))
        listed += len(positions)

    back = chunks.upload(np.argsort(order))
    by_channel, spans, fits = (
        torch.cat(parts).index_select(0, back).unflatten(0, (slots, -1))
        for parts in zip(*by_block, strict=True)
    )
    positions, values = map(torch.cat, zip(*lists, strict=True))
    return {name: tensor[:-1].unflatten(0, (slots, -1)) for name, tensor in by_row.items()} | {
        "by_channel": by_channel,
        "spans": spans,
        "positions": positions,
        "values": values,
        "fits": fits.all(0),
    }


def _batches(lengths: NDArray[Any], width: int) -> Iterator[tuple[slice, int]]:
    start = 0
    while start < len(lengths):
        longest = int(lengths[start])
        stop = start + max(1, _BATCH_VALUES // (longest * width))
        yield slice(start, stop), longest
        start = stop


def _list_exact(given: Tensor, exact: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return positions within blocks, their values' bits, and each block's span of both."""
    total, size = given.numel(), given[0].numel()
    room = total // _VALUES_PER_EXACT + _SPARE_EXACT
    found = torch.nonzero_static(exact.flatten(), size=room, fill_value=total).flatten()
    ends = torch.searchsorted(found, torch.arange(0, total + 1, size, device=given.device))
    words = given.flatten().view(torch.int16 if given.itemsize == 2 else torch.int32)
    values = words.index_select(0, found.clamp(max=total - 1))
    return (found % size).int(), values, torch.stack([ends[:-1], ends[1:]], 1)


def _quantise_blocks(given: Tensor, filled: Tensor) -> _Batch:
    """Take [blocks, tokens, width], and [blocks, tokens, 1] that is false for padding."""
    width = given.shape[2]
    low, high = (end.float() for end in torch.aminmax(given, dim=2, keepdim=True))
    flat = (((high < 2 * low) | (low > 2 * high)) & filled).any(1)[:, 0]
    scales, units, norms = _measure_rows(given)
    scales = scales.where(filled, 0)
    counted = scales > 0
    scaled = (given * scales.reciprocal().where(counted, 0)).clamp_(-loops.HUGE, loops.HUGE)
    means, spreads = _measure_channels(scaled, counted, norms)

    work = scaled.sub_(means).mul_(spreads.reciprocal())
    exact = work.abs() > torch.where(counted, loops.MOST_SPREADS, torch.inf)
    work.masked_fill_(exact, 0)
    grouped = pad(work, (0, -width % INT8_GROUP)) if width % INT8_GROUP else work
    work, grouped = grouped[:, :, :width], grouped.unflatten(2, (-1, INT8_GROUP))
    peaks = torch.linalg.vector_norm(grouped, torch.inf, 3).clamp_(min=loops.TINY)
    steps = _round_up(peaks * scales * (1 / 127))
    grouped.mul_((scales / steps).where(counted, 0)[..., None]).round_()
    codes = work.to(torch.int8)

    # These products are exact, so it does not matter whether they are fused with the sum.
    grouped.mul_(steps[..., None])
    decoded = work.mul_(spreads).addcmul_(scales, means).to(given.dtype)
    misses = work.copy_(decoded).sub_(given).abs_()
    exact |= misses > (scales * (loops.MOST_OF_ROW * math.sqrt(width))).where(filled, torch.inf)
    squares = _sum(misses.masked_fill_(exact, 0).mul_(units).square_(), 2)
    errors = (squares / norms).where(squares != 0, 0)[:, :, 0]
    by_channel, by_row = torch.cat([means, spreads], 1), torch.cat([scales, steps], 2)
    return _Batch(_bits(by_channel), _bits(by_row), codes, errors, exact, flat)


def _measure_rows(given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sizes = _bits(given) & 0x7FFF
    level = _mean_of_integers(sizes, sizes > 0)
    above, most = sizes >= level, level.clamp(max=0x7FFF - 4 * 128) + 4 * 128
    level = _mean_of_integers(sizes.clamp_(max=most).mul_(above), above)
    typical = level.view(torch.bfloat16).float().clamp_(loops.LEAST_SCALE / 8, loops.MOST_SCALE * 8)
    units = typical.reciprocal()
    squares = (given * units).square_()
    usual = _sum(squares.where(squares <= loops.OUTLIER**2, 0), 2)
    scales = _sqrt(usual * (1 / given.shape[2])).clamp_(max=loops.MOST_OVER_TYPICAL) * typical
    in_range = (scales >= loops.LEAST_SCALE) & (scales <= loops.MOST_SCALE)
    return _round_up(scales.where(in_range, 0)), units, _sum(squares, 2)


def _measure_channels(scaled: Tensor, counted: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    middle = (counted.sum(1, keepdim=True) - 1).clamp_(min=0) // 2
    median = norms.where(counted, torch.inf).sort(1).values.gather(1, middle)
    usual = counted & (norms <= median * loops.MOST_PEAKEDNESS**2)
    rows = usual.sum(1, keepdim=True).clamp_(min=1).float()
    kept = scaled.where(usual, 0)
    squares = _sum(kept.square(), 1) / rows
    means = _sum(kept, 1) / rows
    stored = _round_up(means.where(means.abs() > loops.TINY, 0))
    spreads = _sqrt((squares - means.square()).clamp_(min=0) + (means - stored).square_())
    median = spreads.sort(2).values[:, :, (spreads.shape[2] - 1) // 2, None]
    return stored, _round_up(spreads + median.clamp(min=loops.LEAST_LENT) / rows)


def _mean_of_integers(sizes: Tensor, counted: Tensor) -> Tensor:
    total, count = (part.sum(2, keepdim=True, dtype=torch.int32) for part in (sizes, counted))
    return (total // count.clamp_(min=1)).short()


def _sum(values: Tensor, dimension: int) -> Tensor:
    """Sum in place, in the loops' order, which zeros at the end do not change."""
    size = loops.CHANNEL_PARTS if dimension == 1 else loops.ROW_PARTS
    while size:
        values, *rest = values.split(size, dimension)
        for more in rest:
            values.narrow(dimension, 0, more.shape[dimension]).add_(more)
        size //= 2
    # A view would keep all of the memory.
    return values.clone()


def _sqrt(values: Tensor) -> Tensor:
    # On a CPU, torch's root may be off in its last bit.
    return values.double().sqrt_().float()


def _round_up(values: Tensor) -> Tensor:
    return (values.view(torch.int32) + 0xFFFF).bitwise_and_(-0x10000).view(torch.float32)


def _bits(values: Tensor) -> Tensor:
    """Return the high 16 bits of each value as a float32."""
    if values.dtype == torch.bfloat16:
        return values.view(torch.int16)
    return values.float().view(torch.int16)[..., 1::2]
