"""Fills a batch's hidden states through `read_loops`, wherever that works and is worth its import.

The loops refuse nothing. When one returns False, the caller does the same work in numpy, and so
finds the cause of any damage.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.format.fields import HIDDEN_FIELDS
from speccache.storage import LocalFile

#: A block's offset, its tokens, its checksum, its first token and its slot.
Placement = tuple[int, int, int, int, int]

_LEAST_ROW_BYTES = 512


def is_wide(name: str, row_bytes: int) -> bool:
    return row_bytes >= _LEAST_ROW_BYTES and name in HIDDEN_FIELDS


@cache
def load_loops() -> Any:
    """Return the module, or None where numba does not work, since a raw cache must not need it."""
    try:
        from speccache.reading import read_loops
    except (ImportError, OSError):
        return None
    return read_loops if read_loops.USABLE else None


def read(file: LocalFile, blocks: Sequence[Placement], rows: NDArray[Any]) -> bool:
    """Fill `rows`, [tokens, width] or [tokens, slots, width], and verify the blocks."""
    if (loops := load_loops()) is None:
        return False
    table = np.array(blocks, np.uint64)
    return bool(loops.read_blocks(file.descriptor, table, loops.buffers.piece, _as_bytes(rows)))


def clear(rows: NDArray[Any]) -> bool:
    return (loops := load_loops()) is not None and bool(loops.clear(_as_bytes(rows)))


def _as_bytes(rows: NDArray[Any]) -> NDArray[np.uint8]:
    return (rows if rows.ndim == 3 else rows[:, None]).view(np.uint8)
