"""Every private name of transformers and torch that speccache uses, each with its reason.

`tests/forward/test_model_code.py` fails when one of them moves.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import core_model_loading, masking_utils, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping

#: A checkpoint's tensors by key. Each is read when it is indexed.
LazyTensors = Mapping[str, Any]

_detects_packs: ContextVar[bool] = ContextVar("detects_packs", default=True)


@contextlib.contextmanager
def _replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@dataclass
class Source:
    """The checkpoint keys that make one weight, or several if a converter splits them."""

    #: transformers' conversion operations, in order. A weight that is only renamed has none.
    operations: list[Any]
    #: The keys by the pattern that they match, with experts in numerical order.
    keys: dict[str | None, list[str]] = field(default_factory=dict)

    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]


@dataclass(frozen=True)
class WeightLoader:
    """The step of `from_pretrained` that renames, converts and casts a checkpoint's tensors.

    transformers has no public way to run it for a part of a model.
    """

    model: Any
    _config: Any

    def load(self, tensors: LazyTensors) -> Any:
        """Load these tensors into the model, and return transformers' report."""
        return core_model_loading.convert_and_load_state_dict_in_model(
            self.model, dict(tensors), self._config
        )[0]

    def load_only(self, names: Collection[str], tensors: LazyTensors) -> None:
        """Load these weights, and leave it to transformers to choose among all tensors."""
        wanted = {name: t for name, t in self.model.state_dict().items() if name in names}
        with _replacing(self.model, "state_dict", lambda: wanted):
            self.load(tensors)

    def sources(self, keys: Iterable[str]) -> dict[str, Source]:
        """Group keys by the name that they get in the model, which may have no such weight."""
        return _group_sources(self.model, keys, self._config.weight_mapping or [])


@contextlib.contextmanager
def loading_through(load: Callable[[WeightLoader, LazyTensors], Any]) -> Iterator[None]:
    """Make `from_pretrained` call `load`, which returns a report, to load the weights."""

    def step(model: Any, state_dict: LazyTensors, load_config: Any, **unused: Any) -> Any:
        return load(WeightLoader(model, load_config), state_dict), None

    with _replacing(modeling_utils, "convert_and_load_state_dict_in_model", step):
        yield


def renamed_keys(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Return the model's name for each key of a checkpoint, for reading a few weights by hand."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    sources = _group_sources(model, keys, renamings)
    return {key: name for name, source in sources.items() for key in source.all_keys()}


def _group_sources(model: Any, keys: Iterable[str], rules: list[Any]) -> dict[str, Source]:
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    operations = {p: rule.operations for rule in converters for p in rule.source_patterns}
    rename, prefix = core_model_loading.rename_source_key, model.base_model_prefix
    expected = model.state_dict()
    sources: dict[str, Source] = {}
    # In the loader's order, since some renamings depend on the keys before.
    for key in sorted(keys, key=core_model_loading.dot_natural_key):
        name, pattern = rename(key, renamings, converters, prefix, expected)
        if name not in expected and key in expected:
            name, pattern = rename(key, [], [], prefix, expected)
        source = sources.setdefault(name, Source(operations[pattern] if pattern else []))
        source.keys.setdefault(pattern, []).append(key)
    return sources


def changed_axes(operation: Any) -> set[int] | None:
    """Return the axes along which a conversion moves values, or None if that is not known."""
    kinds = core_model_loading
    if type(operation) is kinds.Transpose:
        return {operation.dim0, operation.dim1}
    if type(operation) in (kinds.Chunk, kinds.Concatenate, kinds.Interleave):
        return {operation.dim}
    return None


def stacks_experts(operation: Any) -> bool:
    return type(operation) is core_model_loading.MergeModulelist and operation.dim == 0


def dequantizes(operation: Any) -> bool:
    return hasattr(operation, "hf_quantizer")


def mark_loaded(part: torch.Tensor | torch.nn.Module) -> None:
    """Keep `from_pretrained` from initialising a weight or a module after the load."""
    part._is_hf_initialized = True  # type: ignore[union-attr]


def initialise_as(model: Any, kind: Any) -> None:
    """Have the load compute a sharded model's buffers as it does for the class that it was.

    FSDP gives the model a class of torch's. transformers takes that for custom code, and then
    skips the modules that have no weights of their own, which can leave a buffer uninitialised.
    """
    model.is_custom_code = kind.is_custom_code


def may_be_missing(model: Any, name: str) -> bool:
    """Whether the family lets a checkpoint leave this weight out."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def stays_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether a load in `dtype` keeps this weight in float32."""
    return any(re.search(p.replace("*", ".*"), name) for p in model._get_dtype_plan(dtype))


def attention_kernel(config: Any) -> str:
    """Return the attention implementation that transformers chose. No public name tells it."""
    return str(config._attn_implementation)


def set_attention_kernel(config: Any, name: str) -> None:
    """The public setter declines for families that it cannot vouch for, and only logs that."""
    config._attn_implementation = name


@contextlib.contextmanager
def not_detecting_packs() -> Iterator[None]:
    """Have masks built as for one sample. transformers' search for others waits for the device."""
    _wrap_pack_detection()
    token = _detects_packs.set(False)
    try:
        yield
    finally:
        _detects_packs.reset(token)


@functools.cache
def _wrap_pack_detection() -> None:
    """For good, since forwards overlap. Any other forward of the process still gets the search."""
    find = masking_utils.find_packed_sequence_indices

    def find_if_wanted(position_ids: torch.Tensor) -> torch.Tensor | None:
        return find(position_ids) if _detects_packs.get() else None

    masking_utils.find_packed_sequence_indices = find_if_wanted


def local_region(weight: Any) -> tuple[slice, ...]:
    """Return where this rank's part of a DTensor lies in the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, offset = compute_local_shape_and_global_offset(
        weight.shape, weight.device_mesh, weight.placements
    )
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


@contextlib.contextmanager
def sharding_on(device: torch.device) -> Iterator[None]:
    """transformers would take the device that torch was built for, numbered by LOCAL_RANK."""
    from transformers.distributed import utils

    bind = utils._bind_local_device
    with (
        _replacing(torch._C, "_get_accelerator", lambda: torch.device(device.type)),
        _replacing(utils, "_bind_local_device", lambda kind, _: bind(kind, device.index or 0)),
    ):
        yield


@contextlib.contextmanager
def keeping_expert_rules(keep: Callable[[dict[str, str]], dict[str, str]]) -> Iterator[None]:
    """Filter a model's plan for expert parallelism. The public setting can only add rules."""
    from transformers.distributed.mixin import DistributedMixin

    resolve = DistributedMixin._resolve_parallel_plans

    def filtered(model: Any, layout: Any) -> Any:
        tensor_plan, expert_plan, fsdp_plan = resolve(model, layout)
        return tensor_plan, keep(expert_plan), fsdp_plan

    with _replacing(DistributedMixin, "_resolve_parallel_plans", filtered):
        yield


@contextlib.contextmanager
def wrapping_fp8_widening(wrapper: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Have `wrapper(widen, weight, scales)` widen each FP8 weight. There is no public hook."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    original = Fp8Dequantize._dequantize_one

    def widen(self: Any, weight: torch.Tensor, scales: torch.Tensor, **more: Any) -> torch.Tensor:
        return wrapper(lambda w, s: original(self, w, s, **more), weight, scales)

    with _replacing(Fp8Dequantize, "_dequantize_one", widen):
        yield


def is_out_of_memory(error: BaseException) -> bool:
    """torch has an error type for a GPU's memory, but for the host's only its allocator's name."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )
