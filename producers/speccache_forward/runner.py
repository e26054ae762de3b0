"""Calls a loaded model. Its subclasses shard or stream the weights."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import Cache

from speccache_forward.introspection import find_decoder, first_output

Result = TypeVar("Result")

# A context variable, since several forwards are under way at once when layers are streamed.
_final_states: ContextVar[list[torch.Tensor] | None] = ContextVar("final_states", default=None)


class Runner:
    """Holds the whole model on one device."""

    def __init__(self, model: Any) -> None:
        self.model = model
        find_decoder(model).register_forward_hook(_keep_final_state)
        if (head := model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(_give_no_rows)

    def run(self, forwards: Iterable[tuple[int, Callable[[], Result]]]) -> Iterator[Result]:
        """Yield the results of functions that each call the model once, on so many tokens."""
        return (forward() for _, forward in forwards)

    def logits(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Return one sample's logits, as the model's users get them."""
        (output,) = self.run([(len(input_ids), lambda: self._call(input_ids=input_ids[None]))])
        logits: torch.Tensor = output.logits
        return logits[0]

    def final_state(self, **inputs: Any) -> tuple[torch.Tensor, Any]:
        """Return the state that the head takes, [B, T, H], and the KV cache. No logits are built.

        It calls the whole model and not its decoder, as FSDP needs.
        """
        states: list[torch.Tensor] = []
        token = _final_states.set(states)
        try:
            output = self._call(**inputs)
        finally:
            _final_states.reset(token)
        return states[0], next(
            (value for value in output.values() if isinstance(value, Cache)), None
        )

    def whole(self, weight: torch.Tensor) -> torch.Tensor:
        """Return all of a weight. Every rank must ask for the same ones."""
        return weight.detach()

    def gather_once(self, module: nn.Module) -> None:
        """Allow a module to call its children any number of times in a forward."""

    def useful_share(self) -> float:
        """Return this rank's rows, as a share of the rows that its steps have waited for."""
        return 1.0

    def begin(self) -> None:
        """Called between the checks and this rank's first sample."""

    def idle(self) -> bool:
        """Serve the other ranks while this one waits for work. Return whether any had some."""
        return False

    def finish(self) -> None:
        """Called once this rank has no forward left."""

    def close(self) -> None:
        del self.model

    def _call(self, **inputs: Any) -> Any:
        # A config can turn these on, and each would keep a tensor for every layer.
        quiet = {"use_cache": False, "output_hidden_states": False, "output_attentions": False}
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            quiet["output_router_logits"] = False
        return self.model(**quiet | inputs, return_dict=True)


def _keep_final_state(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if (states := _final_states.get()) is not None:
        states.append(first_output(output))


def _give_no_rows(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return None if _final_states.get() is None else (args[0][..., :0, :], *args[1:])
