"""Finds a model's layers, experts and final norm by its structure, and confirms them by hooks."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from speccache import CaptureError

#: Gets a module's input and output. What it returns, if anything, replaces the output.
Watcher = Callable[[Any, Any], torch.Tensor | None]


@dataclass(frozen=True)
class Probe:
    """What one ordinary forward showed."""

    input_ids: torch.Tensor
    final_state: torch.Tensor
    logits: torch.Tensor
    final_norm: nn.Module | None


def find_layers(model: Any) -> list[nn.Module]:
    """Return the decoder layers: the heaviest list in the text model that is long enough."""
    depth = model.config.get_text_config().num_hidden_layers
    text_model = model.get_decoder()
    # Some heads are named "decoder".
    modules = (text_model if isinstance(text_model, PreTrainedModel) else model).modules()
    stacks = [m for m in modules if isinstance(m, nn.ModuleList) and len(m) >= depth]
    if not stacks:
        raise _no_layers(model)
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters())))[:depth]


def find_decoder(model: Any) -> nn.Module:
    """Return the innermost model that holds the layers. Its output is the final state."""
    first = find_layers(model)[0]
    models = [m for m in model.modules() if isinstance(m, PreTrainedModel)]
    return [m for m in models if first in m.modules()][-1]


def find_attention(model: Any) -> list[nn.Module]:
    """Return the modules in which tokens meet, in a family that names them as most do."""
    children = (child for layer in find_layers(model) for child in layer.named_children())
    return [module for name, module in children if name in ("self_attn", "linear_attn")]


def find_experts(model: Any) -> dict[int, nn.Module]:
    """Return, by layer, the module that is given states, expert ids and their weights."""
    return {
        number: module
        for number, layer in enumerate(find_layers(model))
        for module in layer.modules()
        if isinstance(getattr(module, "num_experts", None), int)
        and type(module).__name__.endswith(("Experts", "Expert"))
        and len(inspect.signature(type(module).forward).parameters) >= 4
    }


def first_input(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def first_output(output: Any) -> Any:
    return output if isinstance(output, torch.Tensor) else output[0]


@contextlib.contextmanager
def watching(watchers: Mapping[nn.Module, Watcher]) -> Iterator[None]:
    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        return watchers[module](first_input(args, kwargs), first_output(output))

    with contextlib.ExitStack() as stack:
        for module in watchers:
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def probe(
    model: Any, logits_of: Callable[[torch.Tensor], torch.Tensor], input_ids: torch.Tensor
) -> Probe:
    decoder, layers = find_decoder(model), find_layers(model)
    inner = {module for layer in layers for module in layer.modules()}
    norms = [m for m in decoder.modules() if m not in inner and "norm" in type(m).__name__.lower()]
    calls: list[tuple[nn.Module, torch.Tensor]] = []

    def noting(module: nn.Module) -> Watcher:
        return lambda given, output: calls.append((module, output.clone()))

    with watching({module: noting(module) for module in (*norms, *layers, decoder)}):
        logits = logits_of(input_ids)
    if [module for module, _ in calls if module not in norms] != [*layers, decoder]:
        raise _no_layers(model)
    (last, output), (_, final) = calls[-2:]
    if final.shape[:2] != (1, len(input_ids)):
        raise CaptureError(
            f"{type(model).__name__} does not give one final state for each token. Give a causal "
            "language model."
        )
    gives_final = last in norms and torch.equal(
        output.flatten().nan_to_num(), final.flatten().nan_to_num()
    )
    return Probe(input_ids, final[0], logits, last if gives_final else None)


def _no_layers(model: Any) -> CaptureError:
    return CaptureError(
        f"{type(model).__name__} has no list of decoder layers that each run once, so layer "
        "numbers would mean nothing. This engine cannot capture that architecture."
    )
