"""How finely `compact` quantises each row, which the host and a device must agree on.

A value is first rounded to a level, in units of its row's step. What the prediction leaves of
that level is then divided by the row's multiplier. With a multiplier of 1, only the rounding
loses anything.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speccache.format.codec import MOST_FINE_ERROR, Codec
from speccache.format.fields import Field

# Rounding errs by the step over the root of 12.
_STEP_PER_ERROR = math.sqrt(12)
# The dead zone adds to that error, so a coarse step is this much shorter.
_COARSE_SHARE = 0.95
_COARSE_MULTIPLIER = 20
# A channel's mean is stored to this share of a row's scale, or of a coarse step if that is more.
_MEAN_STEP, _MEAN_SHARE = 0.1, 0.3
# A device quantises this many runs of a chunk's rows in turn, and each run's rows at once.
RUNS = 8


class Precision(NamedTuple):
    #: A row's step, as a share of its scale.
    step: float
    multiplier: int
    #: Of a row that has no supervised token beside it.
    unsupervised_multiplier: int
    mean_multiplier: int

    @staticmethod
    def of(codec: Codec, field: Field) -> "Precision":
        error = codec.error_of(field.name)
        multiplier = _COARSE_MULTIPLIER if error > MOST_FINE_ERROR else 1
        unit = error * _COARSE_SHARE / multiplier if multiplier > 1 else error
        unsupervised = multiplier
        if field.name != "aux_hidden" and codec.unsupervised_error:
            unsupervised = min(max(round(codec.unsupervised_error * _COARSE_SHARE / unit), 1), 255)
        step = unit * _STEP_PER_ERROR
        mean = max(1, round(_MEAN_STEP / step), round(_MEAN_SHARE * multiplier))
        return Precision(step, multiplier, unsupervised, mean)

    @property
    def in_runs(self) -> bool:
        """Whether a row can be predicted only from rows of earlier runs, once they are decoded."""
        return self.unsupervised_multiplier > 1

    def multipliers(self, loss_mask: NDArray[Any]) -> NDArray[np.uint8]:
        """Return the largest multiplier for each row of a chunk."""
        found = np.full(len(loss_mask), self.multiplier, np.uint8)
        if self.unsupervised_multiplier != self.multiplier:
            found[unsupervised_rows(loss_mask)] = self.unsupervised_multiplier
        return found


def unsupervised_rows(loss_mask: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark a chunk's rows that no loss reads, whether a trainer shifts the mask or not.

    The first and the last row have a neighbour in another chunk, so they are never marked.
    """
    marked = np.zeros(len(loss_mask), np.bool_)
    marked[1:-1] = (loss_mask[:-2] | loss_mask[1:-1] | loss_mask[2:]) == 0
    return marked
