"""The formulas of the target's final norm and logits, for both torch and numpy."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray

from speccache.format.target import HeadInfo, Norm

if TYPE_CHECKING:
    import torch

Values = TypeVar("Values", "torch.Tensor", NDArray[Any])


def apply_norm(
    norm: Norm,
    states: Values,
    weight: Values | None,
    bias: Values | None,
    divide_by_root: Callable[[Values, Values], Values],
    round_to_dtype: Callable[[Values], Values],
) -> Values:
    """Normalize float32 states. `round_to_dtype` rounds them to the dtype that they came in."""
    values: Any = states  # torch takes numpy's `keepdims`, but its type stubs do not.
    if norm.kind == "layer":
        values = values - values.mean(-1, keepdims=True)
    states = divide_by_root(values, (values * values).mean(-1, keepdims=True) + norm.epsilon)
    if norm.round_before_weight:
        states = round_to_dtype(states)
    if weight is not None:
        states = states * (weight + norm.weight_offset)
    return states if bias is None else states + bias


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
