"""Turns what a caller gives to `Dataset.subset` into indices."""

from collections.abc import Iterable, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache.errors import UsageError

_ACCEPTED = "subset takes a list of indices, a slice, or a mask with one bool for each sample"


def as_indices(given: Any, count: int) -> NDArray[np.int64]:
    if isinstance(given, slice):
        return np.arange(count)[given]
    if isinstance(given, bool):
        raise UsageError(
            f"{_ACCEPTED}; got {given}. `sources` and `ids` are tuples, so compare them as in "
            'numpy.array(dataset.sources) == "code".'
        )
    if hasattr(given, "cpu"):  # A tensor, on any device.
        given = given.tolist()
    elif isinstance(given, Iterable) and not isinstance(given, np.ndarray | str | bytes):
        given = sorted(given) if isinstance(given, Set) else list(given)
    try:
        values = np.asarray(given)
    except ValueError:
        raise UsageError(f"{_ACCEPTED}; got nested lists.") from None
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "biu"):
        raise UsageError(f"{_ACCEPTED}; got {values.dtype} values of shape {list(values.shape)}.")
    if values.dtype == np.bool_:
        if len(values) != count:
            raise UsageError(f"The mask has {len(values):,} entries, for {count:,} samples.")
        return np.flatnonzero(values)
    if len(values) and not -count <= int(values.min()) <= int(values.max()) < count:
        index = values.max() if int(values.max()) >= count else values.min()
        raise UsageError(f"Index {index} is out of range: there are {count:,} samples.")
    return values.astype(np.int64)
