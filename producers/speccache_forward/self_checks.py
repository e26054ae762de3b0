"""Checks that the model is causal, and that packed samples do not leak."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from speccache import CaptureError
from speccache_forward.introspection import Probe, find_attention, first_input, first_output
from speccache_forward.packed_families import Separation, attention_span
from speccache_forward.prefixes import Ids, Pack
from speccache_forward.recording import Recorder
from speccache_forward.runner import Runner

# An expert's product changes shape with the other tokens, and can round differently.
_ROUNDING_EPSILONS = 6
_MIN_TOLERANCE = 1e-3
# Against a forward of another shape all products can. Wrong positions or rows do far more.
_OTHER_SHAPE_TOLERANCE = 0.25
# Linear attention and compressors work in blocks of up to this many tokens.
_LARGEST_BLOCK = 256
# A prime, so that the sample behind it starts inside any block.
_NEIGHBOUR_TOKENS = 67
# The long sample is compared in this many parts, of which the last lies past the span.
_PARTS = 5


def check_causal_and_separate(runner: Runner, recorder: Recorder, probe: Probe) -> None:
    """A row must depend neither on later tokens nor, in a packed forward, on another sample.

    Forwards of equal shapes are compared, so that rounding cancels and only a leak shows.
    """
    ids, half = probe.input_ids.cpu().numpy(), len(probe.input_ids) // 2
    # Each pack holds a sample that shares the probe's first half, and one that shares nothing.
    first, second = ([np.r_[ids[:half], o[half:]], o] for o in (ids[::-1] + 1, ids[::-1] + 2))
    trials = [first[:1], [*first, ids], [*second, ids]] if recorder.separation else [first[:1]]
    alone, *packed = _last_samples(runner, recorder, trials)
    tolerance = max(_ROUNDING_EPSILONS * torch.finfo(alone.dtype).eps, _MIN_TOLERANCE)
    if _row_error(alone[:half], probe.final_state[:half]) > tolerance:
        raise CaptureError(
            f"In {type(runner.model).__name__}, as configured, a token's state depends on later "
            "tokens, so it predicts nothing. Give a causal language model."
        )
    if packed and (
        _row_error(packed[0][half:], packed[1][half:]) > tolerance
        or _row_error(packed[0][half:], probe.final_state[half:]) > _OTHER_SHAPE_TOLERANCE
    ):
        raise _not_separate(runner)


def check_separate_at_length(runner: Runner, recorder: Recorder, longest: Ids) -> None:
    """Windows, indexers and blocks act only on a long sample, so pack one behind another.

    Attention gets NaN for the other's rows, which shows a leak of any size in any row.
    """
    span = attention_span(runner.model.config)
    if not (recorder.separation is Separation.MODULE or (recorder.separation and span)):
        return
    ids = longest[: max(span, _LARGEST_BLOCK) * _PARTS // (_PARTS - 1)]
    # Its first token differs, so that the two share no row.
    neighbour = np.r_[int(ids[0] == 0), np.resize(ids, _NEIGHBOUR_TOKENS - 1)]
    (alone,) = _last_samples(runner, recorder, [[ids]])
    with _poisoning(find_attention(runner.model), len(neighbour)) as leaks:
        (packed,) = _last_samples(runner, recorder, [[neighbour, ids]])
    # Such a sample is rejected later, and shows nothing here.
    if not alone.isfinite().all():
        return
    parts = zip(
        *(rows.tensor_split(min(_PARTS, len(ids))) for rows in (packed, alone)), strict=True
    )
    if any(leaks) or any(_row_error(*part) > _OTHER_SHAPE_TOLERANCE for part in parts):
        raise _not_separate(runner)


def _last_samples(
    runner: Runner, recorder: Recorder, trials: list[list[Ids]]
) -> list[torch.Tensor]:
    """Run each trial as one pack, and return the final states of its last sample."""
    packs = [Pack.of(samples, shares=recorder.shares) for samples in trials]
    results = runner.run((0, partial(recorder.record, pack)) for pack in packs)
    return [
        values["last_hidden"][-len(samples[-1]) :]
        for samples, values in zip(trials, results, strict=True)
    ]


@contextlib.contextmanager
def _poisoning(modules: list[nn.Module], count: int) -> Iterator[list[torch.Tensor]]:
    """Make these modules' first rows NaN. Yield whether each call gave NaN in another row."""

    def poison(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        states = first_input(args, kwargs).clone()
        states[:, :count] = torch.nan
        return ((states, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": states})

    def clean(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        states = first_output(output)
        leaks.append(states[:, count:].isnan().any())
        # A router must not get NaN.
        states.nan_to_num_(0.0)

    leaks: list[torch.Tensor] = []
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(poison, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(clean))
        yield leaks


def _not_separate(runner: Runner) -> CaptureError:
    return CaptureError(
        f"{type(runner.model).__name__} gives a sample other values when it is packed behind "
        "another. Add --engine-option pack=false, and give a new --out."
    )


def _row_error(states: torch.Tensor, truth: torch.Tensor) -> float:
    # The median, since rounding can send a single token to another expert.
    errors = (states.float() - truth.float()).norm(dim=-1) / truth.float().norm(dim=-1)
    return float(errors.median())
