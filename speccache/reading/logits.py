"""The one formula from a final state to the target's logits, for torch and numpy alike."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray

from speccache.format.target import HeadInfo

if TYPE_CHECKING:
    import torch

Values = TypeVar("Values", "torch.Tensor", NDArray[Any])


def apply_head(
    info: HeadInfo,
    last_hidden: Values,
    linear: Callable[[Values], Values],
    tanh: Callable[[Values], Values],
) -> Values:
    """`linear` applies the weights and bias. The steps are the target's, since each one rounds."""
    if info.hidden_divisor != 1:
        last_hidden = last_hidden / info.hidden_divisor
    logits = linear(last_hidden)
    if info.logit_multiplier != 1:
        logits = logits * info.logit_multiplier
    if info.logit_divisor != 1:
        logits = logits / info.logit_divisor
    if info.soft_cap is not None:
        logits = tanh(logits / info.soft_cap) * info.soft_cap
    return logits
