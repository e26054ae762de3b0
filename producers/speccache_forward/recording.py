"""Forward hooks that record the chosen layers' hidden states and the experts' routes."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn

from speccache import CaptureError, Field
from speccache_forward.introspection import find_experts, find_layers, first_input, first_output
from speccache_forward.packed_families import Separation
from speccache_forward.packing import packed
from speccache_forward.prefixes import Pack
from speccache_forward.runner import Runner

Values = dict[str, torch.Tensor]

_values: ContextVar[Values | None] = ContextVar("values", default=None)


class Recorder:
    def __init__(
        self,
        runner: Runner,
        fields: Sequence[Field],
        final_norm: nn.Module | None,
        separation: Separation | None,
        device: torch.device,
        packing: int,
    ) -> None:
        #: None if each forward takes one sample.
        self.separation = separation
        #: Whether a pack computes a shared prefix once.
        self.shares = separation in (Separation.KERNEL, Separation.MODULE)
        self._device = device
        self._packing = packing
        self._runner = runner
        self._fields = {field.name: field for field in fields}
        layers = find_layers(runner.model)
        aux = self._fields.get("aux_hidden")
        self._layers = [n for n in aux.layers or () if n != "final"] if aux else []
        self._streams = aux.attributes.get("streams") if aux else None
        for slot, number in enumerate(self._layers):
            if number == -1:
                layers[0].register_forward_pre_hook(
                    partial(self._keep_input, slot), with_kwargs=True
                )
            else:
                layers[number].register_forward_hook(partial(self._keep_output, slot))
        if final_norm is not None and "last_hidden_prenorm" in self._fields:
            final_norm.register_forward_pre_hook(self._keep_prenorm, with_kwargs=True)
        if "routed_experts" in self._fields:
            for slot, experts in enumerate(find_experts(runner.model).values()):
                experts.register_forward_pre_hook(
                    partial(self._keep_routes, slot), with_kwargs=True
                )

    def record(self, pack: Pack) -> Values:
        """Run one forward. Return all tokens' fields end to end, and always `last_hidden`."""
        count, device = pack.rows, self._device
        values = {}
        # Filled with what no cache takes, so that a hook which did not run cannot pass for data.
        if aux := self._fields.get("aux_hidden"):
            shape = (len(self._layers), count, *aux.shape)
            by_layer = torch.full(shape, torch.nan, dtype=getattr(torch, aux.dtype), device=device)
            values["aux_hidden"] = by_layer.transpose(0, 1)
        if routes := self._fields.get("routed_experts"):
            values["routed_experts"] = torch.full(
                (count, *routes.shape), -2, dtype=torch.int32, device=device
            )
        token = _values.set(values)
        try:
            with packed(pack, self.separation, device, self._packing) as rows:
                values["last_hidden"] = self._runner.final_state(**rows.inputs)[0][0]
        finally:
            _values.reset(token)
        return {name: rows.to_tokens(tensor, 0) for name, tensor in values.items()}

    def _keep_input(
        self, slot: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._keep_output(slot, module, args, first_input(args, kwargs))

    def _keep_output(
        self, slot: int, module: nn.Module, args: tuple[Any, ...], output: Any
    ) -> None:
        """Copy at once, since a later layer may change the state in place."""
        if (values := _values.get()) is None:
            return
        state, target = first_output(output), values["aux_hidden"][:, slot]
        tokens, width = target.shape
        if state.shape == (1, tokens, self._streams, width):
            state = state.mean(2)
        if state.shape != (1, tokens, width):
            raise CaptureError(
                f"Layer {self._layers[slot]} gives the shape {tuple(state.shape)}, not one row of "
                f"width {width} for each token. Give --fields last and a new --out."
            )
        target.copy_(state[0])

    def _keep_prenorm(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if (values := _values.get()) is not None:
            values["last_hidden_prenorm"] = first_input(args, kwargs).flatten(0, -2).clone()

    def _keep_routes(
        self, slot: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if (values := _values.get()) is None:
            return
        target = values["routed_experts"][:, slot]
        tensors = (given for given in (*args, *kwargs.values()) if isinstance(given, torch.Tensor))
        found = [t.flatten(0, -2) for t in tensors if t.ndim > 1 and not t.is_floating_point()]
        if [ids.shape for ids in found] != [target.shape]:
            raise CaptureError(
                f"{type(module).__name__} is not given {target.shape[1]} expert ids for each "
                "token. Leave routes out of --fields, and give a new --out."
            )
        target.copy_(found[0])
