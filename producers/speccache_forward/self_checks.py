"""Checks on a few tokens that the model is causal, and that packed samples do not leak."""

from functools import partial

import torch

from speccache import CaptureError
from speccache_forward.introspection import Probe
from speccache_forward.recording import Recorder
from speccache_forward.runner import Runner

# An expert's product changes shape with the other tokens, and can round differently.
_ROUNDING_EPSILONS = 6
_MIN_TOLERANCE = 1e-3
# Against a forward of another shape all products can. Wrong positions or rows do far more.
_OTHER_SHAPE_TOLERANCE = 0.25


def check_causal_and_separate(
    runner: Runner, recorder: Recorder, probe: Probe, *, packs: bool
) -> None:
    """A row must depend neither on later tokens nor, in a packed forward, on another sample.

    Forwards of equal shapes are compared, so that rounding cancels and only a leak shows.
    """
    ids, half = probe.input_ids, len(probe.input_ids) // 2
    # Each pack holds a sample that shares the probe's first half, and one that shares nothing.
    first, second = ([torch.cat([ids[:half], other[half:]]), other] for other in _others(ids))
    trials = [first[:1], [*first, ids], [*second, ids]] if packs else [first[:1]]
    alone, *packed = (
        values[-1]["last_hidden"]
        for values in runner.run((0, partial(recorder.record, trial)) for trial in trials)
    )
    name = type(runner.model).__name__
    tolerance = max(_ROUNDING_EPSILONS * torch.finfo(alone.dtype).eps, _MIN_TOLERANCE)
    if _row_error(alone[:half], probe.final_state[:half]) > tolerance:
        raise CaptureError(
            f"In {name}, as configured, a token's state depends on later tokens, so it predicts "
            "nothing. Give a causal language model."
        )
    if packs and (
        _row_error(packed[0][half:], packed[1][half:]) > tolerance
        or _row_error(packed[0][half:], probe.final_state[half:]) > _OTHER_SHAPE_TOLERANCE
    ):
        raise CaptureError(
            f"{name} gives a sample other values when it is packed behind another. "
            "Add --engine-option pack=false, and give a new --out."
        )


def _others(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return ids.flip(0) + 1, ids.flip(0) + 2


def _row_error(states: torch.Tensor, truth: torch.Tensor) -> float:
    # The median, since rounding can send a single token to another expert.
    errors = (states.float() - truth.float()).norm(dim=-1) / truth.float().norm(dim=-1)
    return float(errors.median())
