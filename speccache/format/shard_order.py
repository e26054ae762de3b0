"""The order in which an epoch takes the shards. A capture and its followers both derive it."""

from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

#: Shards whose samples are shuffled together, unless a window is too small for as many.
DEFAULT_SHUFFLE_SHARDS = 64


@lru_cache(maxsize=8)
def shard_order(count: int, epoch: int) -> NDArray[np.int64]:
    """Return the shards' numbers as a scrambled van der Corput sequence.

    Any run of it is spread evenly over the data, so a few shards mix well even if that is sorted.
    """

    def interleave(low: int, high: int) -> list[int]:
        size = high - low
        if size < 2:
            return list(range(low, high))
        larger, order = (size + 1) // 2, [0] * size
        if xxhash.xxh3_64_intdigest(b"%d:%d:%d" % (epoch, low, high)) & 1:
            first, second = (high - larger, high), (low, high - larger)
        else:
            first, second = (low, low + larger), (low + larger, high)
        order[0::2], order[1::2] = interleave(*first), interleave(*second)
        return order

    order = np.array(interleave(0, count), np.int64)
    order.flags.writeable = False
    return order


@lru_cache(maxsize=8)
def shard_positions(count: int, epoch: int) -> NDArray[np.int64]:
    """Return each shard's position in `shard_order`."""
    positions = np.argsort(shard_order(count, epoch))
    positions.flags.writeable = False
    return positions


def group_bounds(count: int, shuffle_shards: int) -> list[int]:
    """Cut an order into the fewest groups of at most `shuffle_shards`, as equal as possible."""
    groups = -(-count // shuffle_shards)
    return [count * group // groups for group in range(groups + 1)]
