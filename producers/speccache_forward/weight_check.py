"""Checks a sharded or streamed load against an ordinary load of the same weights.

The reference is a second, unsharded model, for which transformers itself chooses and converts the
checkpoint's tensors. It covers one layer of each kind and the weights outside the layers, so its
cost does not grow with the depth.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch.distributed.tensor import DTensor, Replicate

from speccache import CaptureError
from speccache.plugin import within_budget
from speccache_forward import internals
from speccache_forward.internals import LazyTensors, WeightLoader
from speccache_forward.introspection import find_decoder, find_layers
from speccache_forward.loading import load_model, without_progress_bars
from speccache_forward.target import Target

_BYTES_AT_ONCE = 1 << 28
# A table that the load computes, such as RoPE's, may be rounded otherwise on the host.
_BUFFER_TOLERANCE = 1e-2


def weights_to_check(model: Any) -> dict[str, int]:
    """Return their sizes in bytes by name, the largest first."""
    layers = find_layers(model)
    kinds = {
        tuple((name, weight.shape) for name, weight in layer.state_dict().items()): layer
        for layer in layers
    }
    outer = (find_decoder(model), model.get_input_embeddings(), model.get_output_embeddings())
    chosen = {module for part in outer if part is not None for module in part.modules()}
    chosen -= {module for layer in layers for module in layer.modules()}
    chosen |= {module for layer in kinds.values() for module in layer.modules()}
    owners = {name for name, module in model.named_modules() if module in chosen}
    weights = model.state_dict()
    names = {name for name in weights if name.rpartition(".")[0] in owners}
    names |= {source for name, source in model.all_tied_weights_keys.items() if name in names}
    sizes = {name: weights[name].numel() * weights[name].itemsize for name in names}
    return dict(sorted(sizes.items(), key=lambda item: (-item[1], item[0])))


class Reference:
    """The hashes of the named weights, and all buffers that a load computes and does not read."""

    def __init__(self, target: Target, names: Collection[str], flag: str) -> None:
        self._flag = flag
        #: Weights that are split from one tensor all come with the first of them.
        self.hashes: dict[str, int] = {}
        with without_progress_bars(), internals.loading_through(partial(self._read, names)):
            model = load_model(target)
        stored, used = model.state_dict(), {*find_decoder(model).buffers()}
        self._buffers = {n: b for n, b in model.named_buffers() if b in used and n not in stored}

    def require_same_buffers(self, model: Any) -> None:
        for name, expected in self._buffers.items():
            if not torch.allclose(
                model.get_buffer(name).cpu().float(), expected.float(), _BUFFER_TOLERANCE
            ):
                raise self._refusal(name)

    def require_same_weights(self, model: Any, names: Collection[str]) -> None:
        """For a sharded model this is a collective, so every rank must give the same names."""
        weights, tied = model.state_dict(), model.all_tied_weights_keys
        # A checkpoint holds one weight of a tied pair, and it can be either.
        partner = {**tied, **{source: name for name, source in tied.items()}}
        for name in names:
            expected = self.hashes.get(name, self.hashes.get(partner.get(name, name)))
            is_optional = expected is None and internals.may_be_missing(model, name)
            if not is_optional and _hash(weights[name]) != expected:
                raise self._refusal(name)

    def _read(self, names: Collection[str], loader: WeightLoader, tensors: LazyTensors) -> Any:
        """Load the weights on the host, a few at a time, and keep only their hashes."""
        model = loader.model
        sizes = {name: weight.nbytes for name, weight in model.state_dict().items()}
        for batch in within_budget(names, lambda name: sizes.get(name, 0), _BYTES_AT_ONCE):
            empty = model.state_dict(keep_vars=True)
            loader.load_only(batch, tensors)
            weights = model.state_dict(keep_vars=True)
            loaded = [name for name in weights if weights[name] is not empty[name]]
            self.hashes |= {name: _hash(weights.pop(name)) for name in loaded}
            model.load_state_dict({name: empty[name] for name in loaded}, strict=False, assign=True)
        # A weight that is reported missing would be given memory, unless it is tied.
        report = loader.load({})
        report.missing_keys.intersection_update(model.all_tied_weights_keys)
        return report

    def _refusal(self, name: str) -> CaptureError:
        other = "--fsdp" if self._flag == "--stream-layers" else "--stream-layers"
        return CaptureError(
            f"With {self._flag}, {name} differs from an ordinary load of the checkpoint. No sample "
            f"was written with it. Run the command again with {other} in place of {self._flag}, "
            "or with neither."
        )


def _hash(weight: torch.Tensor) -> int:
    return xxhash.xxh3_128_intdigest(_row_hashes(weight).cpu().numpy().tobytes())


def _row_hashes(weight: torch.Tensor) -> torch.Tensor:
    """Of a DTensor each rank hashes its own rows, and torch gathers the hashes in their order."""
    if isinstance(weight, DTensor):
        local = _row_hashes(weight.to_local()).to(weight.device)
        gathered = DTensor.from_local(
            local, weight.device_mesh, weight.placements, shape=weight.shape[:1], stride=(1,)
        )
        # One axis of the mesh at a time, or torch warns that it could not do all at once.
        for done in range(1, weight.device_mesh.ndim + 1):
            placements = (*[Replicate()] * done, *weight.placements[done:])
            gathered = gathered.redistribute(placements=placements)
        return gathered.to_local()
    rows = torch.atleast_1d(weight.detach()).cpu().contiguous().unsqueeze(-1).flatten(1)
    hashes = [xxhash.xxh3_64_intdigest(row) for row in rows.view(torch.uint8).numpy()]
    return torch.from_numpy(np.array(hashes, np.uint64).view(np.int64))
