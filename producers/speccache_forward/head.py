"""Describes a model's final norm and LM head, and verifies that this reproduces its logits.

Families name their scales and caps differently, and some divide where others multiply. So each
step is fitted: the numbers of the config are tried against what the model really does.
"""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from speccache import CaptureError, Head
from speccache.plugin import HeadInfo, Norm
from speccache_forward.introspection import Probe, find_decoder, watching
from speccache_forward.runner import Runner

# In units of the dtype's epsilon. A right description is off by rounding at most, and mostly exact.
_TOLERANCE = 2
_MIN_TOLERANCE = 1e-5

Candidate = TypeVar("Candidate")


def describe_head(runner: Runner, probe: Probe) -> Head:
    model = runner.model
    output_layer, input_layer = model.get_output_embeddings(), model.get_input_embeddings()
    if not isinstance(output_layer, nn.Linear) or output_layer.weight.itemsize < 2:
        raise _unsupported_head(model, "its LM head is no plain linear layer")
    # Some families keep the final state in float32, and round it on the way into the head.
    final = probe.final_state.to(output_layer.weight.dtype)
    probe = dataclasses.replace(probe, final_state=final)
    if not probe.logits.isfinite().all():
        is_half = final.dtype == torch.float16
        overflow = ", or capture with --dtype bfloat16 into a new --out" if is_half else ""
        raise CaptureError(
            f"The model gives NaN or Inf in {final.dtype} on a few plain tokens. Check its "
            f"weights{overflow}."
        )
    trial = _run_trial(runner, probe, output_layer)

    def weight(module: nn.Module | None, name: str) -> torch.Tensor | None:
        tensor = getattr(module, name, None)
        return None if tensor is None else runner.whole(tensor)

    matrix, embedding = runner.whole(output_layer.weight), runner.whole(input_layer.weight)
    # By value, since FSDP gives tied weights separate objects.
    tied = matrix.dtype == embedding.dtype and torch.equal(matrix, embedding)
    # Only the head is used again, so an embedding of its own need not stay on the device.
    head = Head(
        _fit_scales(model, trial),
        matrix if tied else embedding.cpu(),
        matrix,
        bias=weight(output_layer, "bias"),
    )
    if not _agree(_error(head.logits(final), probe.logits), final.dtype):
        raise _unsupported_head(model, "its logits could not be rebuilt from its final state")
    if probe.final_norm is None:
        return head
    normed = dataclasses.replace(
        head,
        norm_weight=weight(probe.final_norm, "weight"),
        norm_bias=weight(probe.final_norm, "bias"),
    )
    return _fit_norm(normed, probe.final_norm, trial) or head


@dataclasses.dataclass(frozen=True)
class _Trial:
    """A forward in which the norm's input and the head's output were replaced by test values."""

    norm_input: torch.Tensor
    final_state: torch.Tensor
    head_input: torch.Tensor
    head_output: torch.Tensor
    logits: torch.Tensor


def _run_trial(runner: Runner, probe: Probe, output_layer: nn.Linear) -> _Trial:
    like = probe.final_state
    # Rows from tiny to large, off centre, so that the epsilon and a subtracted mean both show.
    noise = torch.randn(like.shape, generator=torch.Generator().manual_seed(0), device="cpu") + 0.5
    states = (noise * torch.logspace(-3, 2, len(like), device="cpu")[:, None]).to(like)
    # Real logits can be too small for a soft cap to show.
    ramp = torch.linspace(-200, 200, len(output_layer.weight), device=like.device).to(like.dtype)
    seen: dict[str, torch.Tensor] = {}

    def keep_final(given: torch.Tensor, output: torch.Tensor) -> None:
        seen["final"] = output[0].to(like, copy=True)

    def replace_logits(given: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        seen["head"] = given.flatten(0, -2)
        return ramp.expand_as(output).clone()

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(
            watching({find_decoder(runner.model): keep_final, output_layer: replace_logits})
        )
        if probe.final_norm is not None:
            hooks.enter_context(
                probe.final_norm.register_forward_pre_hook(
                    lambda _, args: states.to(args[0], copy=True).view_as(args[0])
                )
            )
        logits = runner.logits(probe.input_ids)[-1]
    if "head" not in seen or seen["head"].shape != like.shape:
        raise _unsupported_head(runner.model, "its LM head does not take its final state")
    return _Trial(states, seen["final"], seen["head"], ramp, logits)


def _fit_scales(model: Any, trial: _Trial) -> HeadInfo:
    final, ramp, scaled_ramp = trial.final_state, trial.head_output, trial.logits
    scales = _config_numbers(model, "logit|multiplier|scal")
    divisors = [1.0, *scales, *(1 / scale for scale in scales)]
    divisor = _best(divisors, lambda value: final / value, trial.head_input, final.dtype)
    scalings = [{}, *({name: s} for s in scales for name in ("logit_divisor", "logit_multiplier"))]
    infos = [
        HeadInfo.model_validate({"num_logits": len(scaled_ramp), "soft_cap": cap, **scaling})
        for scaling, cap in itertools.product(scalings, [None, *_config_numbers(model, "cap")])
    ]
    column, one = ramp[:, None], ramp.new_ones(1)
    info = _best(
        infos, lambda info: Head(info, column, column).logits(one), scaled_ramp, final.dtype
    )
    if info is None or divisor is None:
        raise _unsupported_head(model, "it scales its logits in a way that a cache cannot state")
    return info.model_copy(update={"hidden_divisor": divisor})


def _fit_norm(head: Head, module: nn.Module, trial: _Trial) -> Head | None:
    """Return the head with the kind of norm that behaves as the model's does, if one does."""
    stated = [
        value for name, value in vars(module).items() if "eps" in name and isinstance(value, float)
    ]
    norms = [
        Norm.model_validate(
            {
                "kind": kind,
                "epsilon": epsilon,
                "weight_offset": offset,
                "round_before_weight": rounds,
            }
        )
        for kind, epsilon, offset, rounds in itertools.product(
            ("rms", "layer"), stated or (1e-5, 1e-6), (0.0, 1.0), (False, True)
        )
    ]
    heads = [
        dataclasses.replace(head, info=head.info.model_copy(update={"norm": norm}))
        for norm in norms
    ]
    return _best(
        heads,
        lambda head: head.normalize(trial.norm_input),
        trial.final_state,
        trial.final_state.dtype,
    )


def _best(
    candidates: Iterable[Candidate],
    apply: Callable[[Candidate], torch.Tensor],
    truth: torch.Tensor,
    dtype: torch.dtype,
) -> Candidate | None:
    """Return the first of the closest candidates, if it agrees with the truth."""
    errors = [(_error(apply(candidate), truth), candidate) for candidate in candidates]
    error, best = min(errors, key=lambda pair: pair[0])
    return best if _agree(error, dtype) else None


def _error(values: torch.Tensor, truth: torch.Tensor) -> float:
    if values.shape != truth.shape:
        return torch.inf
    gaps = (values.float() - truth.float()).norm(dim=-1) / truth.float().norm(dim=-1).clamp_min(
        1e-30
    )
    return float(gaps.nan_to_num(torch.inf).max())


def _agree(error: float, dtype: torch.dtype) -> bool:
    return error <= max(_TOLERANCE * torch.finfo(dtype).eps, _MIN_TOLERANCE)


def _config_numbers(model: Any, pattern: str) -> list[float]:
    members = model.config.to_dict() | model.config.get_text_config().to_dict()
    return sorted(
        {
            float(value)
            for name, value in members.items()
            if re.search(pattern, name) and type(value) in (int, float) and 0 < value < torch.inf
        }
    )


def _unsupported_head(model: Any, cause: str) -> CaptureError:
    return CaptureError(
        f"The head of {type(model).__name__} cannot be stored: {cause}. To capture the states "
        "without it, add --engine-option store_head=false, leave out topk and --generate, which "
        "need it, and give a new --out."
    )
