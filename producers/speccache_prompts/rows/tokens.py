"""A row that is already token ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccache_prompts.errors import USE_GENERATE, BadRow
from speccache_prompts.rows.keys import Keys

# Other trainers' masks. Whether they are shifted by a token is each trainer's own convention.
_OTHER_MASKS = ("labels", "completion_mask", "assistant_masks", "response_mask")


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.integer]
    mask: NDArray[np.bool_]

    @classmethod
    def unsupervised(cls, ids: NDArray[np.integer]) -> "Tokens":
        return cls(ids, np.zeros(len(ids), np.bool_))

    def without_last_answer(self) -> "Tokens":
        starts = np.flatnonzero(np.diff(self.mask.astype(np.int8), prepend=0) == 1)
        return Tokens.unsupervised(self.ids[: starts[-1]] if len(starts) else self.ids)


def parse_tokens(columns: Keys, *, needs_answer: bool) -> Tokens:
    """Without `needs_answer`, the ids lose their last answer, as a conversation does."""
    ids = parse_ids(columns.take("input_ids"))
    if "loss_mask" in columns:
        mask = _flags(columns, "loss_mask", len(ids))
    elif other := columns.filled(*_OTHER_MASKS):
        raise BadRow(f"the row has 'input_ids' but no 'loss_mask'; make one from {other[0]!r}")
    elif needs_answer:
        raise BadRow("the row has 'input_ids' but no 'loss_mask'", remedy=USE_GENERATE)
    else:
        mask = np.zeros(len(ids), np.bool_)
    kept = _without_padding(columns, mask)
    ids, mask = ids[kept], mask[kept]
    if columns.filled("position_ids"):
        positions = columns.take("position_ids")
        if not isinstance(positions, list) or positions[kept] != list(range(len(ids))):
            raise BadRow("'position_ids' do not count up from 0; give one sequence a row")
    return Tokens(ids, mask) if needs_answer else Tokens(ids, mask).without_last_answer()


def parse_ids(given: Any) -> NDArray[np.int64]:
    if isinstance(given, list) and float in set(map(type, given)):  # As a data frame writes them.
        given = [int(n) if isinstance(n, float) and n.is_integer() else n for n in given]
    if not isinstance(given, list) or not set(map(type, given)) <= {int}:
        raise BadRow("'input_ids' is not a flat list of whole numbers")
    try:
        return np.array(given, np.int64)
    except OverflowError:
        raise BadRow("a token id is outside the target's vocabulary", "over 64 bits") from None


def _flags(columns: Keys, name: str, length: int) -> NDArray[np.bool_]:
    given = columns.take(name)
    flat = isinstance(given, list) and set(map(type, given)) <= {int, bool, float}
    if not flat or not set(given) <= {0, 1}:
        raise BadRow(f"{name!r} is not a flat list of 0 and 1")
    if len(given) != length:
        raise BadRow(f"'input_ids' and {name!r} differ in length", f"{length} and {len(given)}")
    return np.array(given, np.bool_)


def _without_padding(columns: Keys, supervised: NDArray[np.bool_]) -> slice:
    """The target attends to every token of a sample, so padding would change all behind it."""
    if not columns.filled("attention_mask"):
        return slice(None)
    attended = _flags(columns, "attention_mask", len(supervised))
    positions = np.flatnonzero(attended)
    if not len(positions) or positions[-1] - positions[0] >= len(positions):
        raise BadRow("'attention_mask' is not one run of 1; remove the tokens that it hides")
    if (supervised & ~attended).any():
        raise BadRow("'loss_mask' is 1 where 'attention_mask' is 0; set it to 0 on padding")
    return slice(int(positions[0]), int(positions[-1]) + 1)
