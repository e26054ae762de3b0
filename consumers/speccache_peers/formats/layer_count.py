"""How many layers lie side by side in a row, where no file says how wide one is."""

import torch

_MOST_LAYERS = 64
_ROWS = 256
# Of the chance agreement's spread, which is at most 1 / sqrt(channels compared).
_CHANCE_SPREADS = 4


def contradicting_count(states: torch.Tensor, declared: int) -> int | None:
    """Return the count that `states` [T, L * H] plainly show, if it is not the declared one.

    A layer adds to the residual stream, so a channel rises and falls with itself a layer later.
    """
    rows = states[:_ROWS].float().nan_to_num(0, 0, 0)
    signs, width = (rows - rows.median(0).values).sign(), rows.shape[1]
    agreement = {
        count: float((signs[:, : -width // count] * signs[:, width // count :]).mean())
        for count in range(2, _MOST_LAYERS + 1)
        if width % count == 0
    }
    best = max(agreement, key=lambda count: agreement[count], default=declared)
    margin = agreement.get(best, 0) - agreement.get(declared, 0)
    chance = _CHANCE_SPREADS / (width / 2) ** 0.5
    # A true count's multiples show nothing, and its divisors less than itself.
    is_plain = agreement.get(best, 0) > chance if best % declared == 0 else margin > chance
    return best if best != declared and is_plain else None
