"""Checks the states, logits and routes of one reply."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from speccache import Field, Head
from speccache_server.connection import BadValuesError, RetryableError

# The server rounds each logit, in a few steps. In float32 it may multiply in TF32.
_ROUNDING_EPSILONS = 4
_MIN_TOLERANCE = 2e-3


class LogitsMismatchError(RetryableError):
    """The checkpoint's LM head does not give the server's logits from the server's final state."""


class Candidates(NamedTuple):
    """A server's best ids and their log-probabilities for each new token, [tokens, count]."""

    ids: torch.Tensor
    logprobs: torch.Tensor

    @classmethod
    def parse(
        cls,
        rows: Sequence[Sequence[tuple[int, float | None]]],
        *,
        shape: tuple[int, int],
        vocab_size: int,
        floor: float,
    ) -> Self:
        """A null, or a value of at most `floor`, stands for a probability of zero."""
        tokens, count = shape
        if len(rows) != tokens or any(len(row) != count for row in rows):
            raise RetryableError(f"did not give {count} log-probabilities for each new token")
        if any(token >= vocab_size for row in rows for token, _ in row):
            raise RetryableError("gave a token id outside the vocabulary")
        values = np.array([[value for _, value in row] for row in rows], np.float64)
        return cls(
            torch.tensor([[token for token, _ in row] for row in rows]),
            torch.from_numpy(np.where(values > floor, values, -np.inf)).float(),
        )


def require_valid_states(state: torch.Tensor) -> None:
    low, high = state.amin(-1), state.amax(-1)
    if not (low.isfinite() & high.isfinite()).all():
        raise BadValuesError("NaN or Inf values")
    if (flat := low == high).any():
        raise BadValuesError("a constant state" if low[flat].any() else "an all-zero state")


def require_same_logits(final: torch.Tensor, best: Candidates, head: Head) -> None:
    """Recompute a few logits, which verifies both the final state and the server's checkpoint."""
    kept = best.logprobs[0].isfinite() & (best.ids[0] < head.info.num_logits)
    if not kept.any():
        raise BadValuesError("NaN or Inf logits")
    chosen = best.ids[0, kept]
    weight = head.weight[chosen].float()
    few = Head(
        head.info, weight, weight, bias=None if head.bias is None else head.bias[chosen].float()
    )
    logits = few.logits(final.float())
    gaps = logits - best.logprobs[0, kept]
    tolerance = max(_ROUNDING_EPSILONS * torch.finfo(final.dtype).eps, _MIN_TOLERANCE)
    if not gaps.max() - gaps.min() <= tolerance * logits.abs().max().clamp_min(1):
        raise LogitsMismatchError(
            "gave logits that the head of --model does not make of its final state"
        )


def verified_routes(
    experts: NDArray[np.integer], tokens: int, num_layers: int, field: Field
) -> torch.Tensor:
    """Return the MoE layers' routes. `experts` also has a row for each dense layer."""
    per_token = field.shape[1]
    if experts.size != tokens * num_layers * per_token:
        raise RetryableError(
            f"gave {experts.size:,} expert ids, not {per_token} for each of {tokens:,} tokens "
            f"and {num_layers} layers"
        )
    moe_layers = np.array(field.attributes["moe_layers"])
    routes = experts.reshape(tokens, num_layers, per_token)[:, moe_layers].astype(np.int32)
    ordered = np.sort(routes)
    if ordered.min() < 0 or ordered.max() >= field.attributes["num_experts"]:
        raise RetryableError("gave an expert id out of range")
    # A row that was never written reads as zeros, and 0 is an expert.
    if (ordered[..., 1:] == ordered[..., :-1]).any():
        raise RetryableError("gave routes that name one expert twice for a token")
    return torch.from_numpy(routes)
