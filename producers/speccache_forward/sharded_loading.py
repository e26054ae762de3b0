"""Loading this rank's shard of each weight.

transformers cuts a checkpoint's tensors first and converts them after. That gives a rank the wrong
rows, with no error, whenever a conversion concatenates, splits or permutes rows. So here a weight
is converted whole and then cut, unless each of its rows is known to come from one row or one
expert of the checkpoint. Those are nearly all of the bytes, and a rank reads only its own.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from speccache_forward import internals
from speccache_forward.internals import LazyTensors, Source, WeightLoader


def load_shards(loader: WeightLoader, tensors: LazyTensors) -> Any:
    """Fill a model whose weights are DTensors without values, and return the load's report."""
    model = loader.model
    internals.initialise_as(
        model, next(k for k in type(model).mro() if not issubclass(k, FSDPModule))
    )
    weights = model.named_parameters(remove_duplicate=False)
    unloaded: dict[str, Any] = {name: w for name, w in weights if isinstance(w, DTensor)}
    regions = {name: internals.local_region(weight) for name, weight in unloaded.items()}
    # A rank with no rows still reads one, so that the weight gets its dtype from the loader.
    rows = {name: r[0] if r[0].stop > r[0].start else slice(0, 1) for name, r in regions.items()}

    direct: dict[str, Any] = {}
    whole: list[list[str]] = []
    for name, source in loader.sources(tensors).items():
        if name not in unloaded:
            direct |= {key: tensors[key] for key in source.all_keys()}
        elif (own := _own_rows(source, tensors, unloaded[name], rows[name])) is not None:
            direct |= own
        else:
            whole.append(source.all_keys())

    def shard_loaded(*, is_whole: bool) -> None:
        for name in [name for name in unloaded if not model.get_parameter(name).is_meta]:
            first, *others = regions[name]
            cut = first if is_whole else slice(first.stop - first.start)
            local = model.get_parameter(name).detach()[(cut, *others)]
            _assign(model, name, _as_shard(local, unloaded.pop(name)))

    # The loader gets ordinary weights to fill, so that it does no sharding of its own.
    for name, weight in unloaded.items():
        _assign(model, name, _empty(weight, rows[name].stop - rows[name].start))
    report = loader.load(direct)
    shard_loaded(is_whole=False)
    for name, weight in unloaded.items():
        _assign(model, name, _empty(weight, len(weight)))
    for keys in whole:
        part = loader.load({key: tensors[key] for key in keys})
        shard_loaded(is_whole=True)
        report.missing_keys &= part.missing_keys
        report.unexpected_keys |= part.unexpected_keys
        report.mismatched_keys |= part.mismatched_keys
        report.conversion_errors |= part.conversion_errors
    for name, weight in unloaded.items():
        _assign(model, name, weight)
    # Some families compute initial values even for loaded weights, in ways that a DTensor lacks.
    for module in model.modules():
        if not [*module.buffers()] and not any(weight.is_meta for weight in module.parameters()):
            internals.mark_loaded(module)
    return report


def _own_rows(
    source: Source, tensors: LazyTensors, weight: torch.Tensor, rows: slice
) -> dict[str, Any] | None:
    """Return the tensors that make just these rows of a weight, or None if that takes all."""
    steps = [step for step in source.operations if not internals.dequantizes(step)]
    per_expert = bool(steps) and internals.stacks_experts(steps[0])
    for step in steps[per_expert:]:
        axes = internals.changed_axes(step)
        if axes is None or min(axes) < 1:
            return None
    if per_expert:
        if any(len(keys) != len(weight) for keys in source.keys.values()):
            return None
        return {key: tensors[key] for keys in source.keys.values() for key in keys[rows]}
    # A matrix's blocks of scales span rows. Those of stacked experts do not span experts.
    least_axes = 3 if len(steps) < len(source.operations) else 1
    shapes = [tensors[key].get_shape() for key in source.all_keys()]
    if any(len(shape) < least_axes or shape[0] != len(weight) for shape in shapes):
        return None
    return {key: _RowRange(tensors[key], rows) for key in source.all_keys()}


@dataclass(frozen=True)
class _RowRange:
    """Some rows of a checkpoint's tensor, read when the loader asks for them."""

    tensor: Any
    rows: slice

    def __getitem__(self, index: Any) -> Any:
        return self.tensor[self.rows][index]

    def get_dtype(self) -> Any:
        return self.tensor.get_dtype()


def _empty(like: torch.Tensor, rows: int) -> nn.Parameter:
    empty = torch.empty((rows, *like.shape[1:]), dtype=like.dtype, device="meta")
    return nn.Parameter(empty, requires_grad=False)


def _as_shard(local: torch.Tensor, like: DTensor) -> nn.Parameter:
    # A copy, since a view would keep the whole weight in memory.
    shard = DTensor.from_local(
        local.clone(memory_format=torch.contiguous_format),
        like.device_mesh,
        like.placements,
        shape=like.shape,
        stride=like.stride(),
    )
    weight = nn.Parameter(shard, requires_grad=False)
    internals.mark_loaded(weight)
    return weight


def _assign(model: nn.Module, name: str, weight: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, weight)
