"""Running a function over tokens a chunk at a time, in the backward pass too."""

from collections.abc import Callable

import torch
from torch.utils.checkpoint import checkpoint

from speccache import UsageError
from speccache_objectives.arguments import require_whole


def map_chunks(
    function: Callable[..., tuple[torch.Tensor, ...]],
    *tensors: torch.Tensor,
    chunk_tokens: int,
    dim: int = -2,
) -> tuple[torch.Tensor, ...]:
    """Call `function` on chunks of `tensors` along `dim`, and join its results along it.

    With more than one chunk, activation checkpointing recomputes each in the backward pass.
    A negative `dim` is resolved once, on the first tensor: -2 of `[B, S, H]` is also the S of
    `[B, S]`.
    """
    require_whole("chunk_tokens", chunk_tokens, 1)
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if not shapes or not -len(shapes[0]) <= dim < len(shapes[0]):
        raise UsageError(f"dim={dim} must name an axis of the first tensor; got shapes {shapes}.")
    axis = dim % len(shapes[0])
    if len({shape[axis : axis + 1] for shape in shapes}) > 1:
        raise UsageError(f"All tensors need one length along axis {axis}; got shapes {shapes}.")

    results = []
    # The backward pass of `split` joins the gradients once; that of slices would add up zeros.
    for chunk in zip(*(tensor.split(chunk_tokens, axis) for tensor in tensors), strict=True):
        if torch.is_grad_enabled() and shapes[0][axis] > chunk_tokens:
            result = checkpoint(function, *chunk, use_reentrant=False)
        else:
            result = function(*chunk)
        if not isinstance(result, tuple) or any(
            part.shape[axis : axis + 1] != (chunk[0].shape[axis],) for part in result
        ):
            raise UsageError(
                f"The function must return a tuple of tensors that keep the chunk's axis {axis}. "
                "Reduce over that axis after map_chunks."
            )
        results.append(result)
    return tuple(torch.cat(parts, axis) for parts in zip(*results, strict=True))
