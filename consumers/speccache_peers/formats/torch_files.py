"""Caches with one `torch.save` file for each sample. No file's code is ever run."""

import contextlib
import gzip
import io
import pickle
import pickletools
import zipfile
from abc import abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from speccache import StorageError, UsageError
from speccache.plugin import DamagedFileError, ForeignCache
from speccache_peers.formats.reading import (
    UnknownKindError,
    declared_layers,
    float_type,
    hidden_fields,
    is_system_error,
    require_file,
    split_layers,
    token_fields,
)
from speccache_peers.layouts.layers import Layer

_PIECE_BYTES = 1 << 20
_MAX_LAYERS = 64
_COUNTED_ROWS = 256
# Standard deviations of the agreement by chance. One is at most 1 / sqrt(channels compared).
_CHANCE_DEVIATIONS = 4


class SampleFile:
    """The members of one file, without the batch dimension that some writers leave."""

    def __init__(self, folder: Path, name: str, *, whole: bool) -> None:
        self.name = name
        members = _load(require_file(folder, name), name, whole)
        if not isinstance(members, dict):
            raise UnknownKindError(name, f"holds a {type(members).__name__}, not a sample")
        self.members: dict[str, Any] = members

    def has(self, key: str) -> bool:
        value = self.members.get(key)
        return isinstance(value, torch.Tensor) and value.numel() > 0

    def tensor_keys(self) -> set[str]:
        """Name the members that may hold arrays: all except strings, flags and empty ones."""
        return {
            str(key)
            for key, value in self.members.items()
            if self.has(key) or (isinstance(value, list | tuple | dict) and value)
        }

    def tensor(self, key: str, dimensions: int) -> torch.Tensor:
        if not self.has(key):
            unusable = " that is a tensor with values" if key in self.members else ""
            raise UnknownKindError(self.name, f"has no {key}{unusable}")
        tensor: torch.Tensor = self.members[key].detach()
        if tensor.dim() == dimensions + 1 and len(tensor) == 1:
            tensor = tensor[0]
        if tensor.dim() != dimensions or tensor.layout != torch.strided or tensor.is_meta:
            raise UnknownKindError(self.name, f"has {key} of the shape {list(tensor.shape)}")
        return tensor

    def require_layout(self, keys: dict[str, str], *, needs_mask: bool) -> None:
        """Check that this file can show the shapes of the cache, whose fields have these keys."""
        ids = token_fields(self.name, self.tensor("input_ids", 1), None)["input_ids"]
        states = [self.tensor(key, 2) for key in keys.values()]
        masks = [self.tensor("loss_mask", 1)] if needs_mask else []
        first, last = states[0], states[-1]
        is_ragged = any(len(tensor) != len(ids) for tensor in (*states, *masks))
        if is_ragged or first.shape[1] % last.shape[1] or first.dtype != last.dtype:
            shapes = ", ".join(f"{t.dtype} {list(t.shape)}" for t in (*masks, *states))
            raise UnknownKindError(self.name, f"has {len(ids)} tokens, and tensors of {shapes}")
        float_type(self.name, last)
        # NaN or zero states are all alike, so they cannot show which layer is the final state.
        if not last.nan_to_num(0, 0, 0).any():
            raise DamagedFileError(
                self.name, f"{[*keys.values()][-1]} holds only NaN, Inf or zeros"
            )


class TorchFilesCache(ForeignCache):
    #: The files' key for each field.
    keys: dict[str, str]
    #: Whether a file may lack its mask, and then supervises every token.
    has_optional_mask = False
    #: The keys that `real_length` reads.
    other_keys: tuple[str, ...] = ()

    def file_of(self, sample: int) -> str:
        return self.files[sample]

    def load(self, sample: int, *, whole: bool = True) -> SampleFile:
        return SampleFile(self.folder.path, self.files[sample], whole=whole)

    def describe(self, first: SampleFile, keys: dict[str, str], advice: str) -> tuple[Layer, ...]:
        """Set the fields from one sample and the declared layers, and return those."""
        self.keys = keys
        self._note_unread(first)
        states = {name: first.tensor(key, 2) for name, key in keys.items()}
        last = next((name for name in keys if name != "aux_hidden"), None)
        aux, width = states.get("aux_hidden"), states[last or "aux_hidden"].shape[1]
        layers: tuple[Layer, ...] = ()
        if aux is not None:
            layers = declared_layers(self.folder, aux.shape[1] // width if last else None, advice)
            if aux.shape[1] % len(layers):
                raise UsageError(
                    f"The layers of {self.folder.name} are {aux.shape[1]} wide together, so they "
                    f"are not {len(layers)}. Name all that it holds in --source-layers."
                )
            is_known = last or self.folder.export
            if not is_known and (count := _contradicting_count(aux, len(layers))):
                raise UsageError(
                    f"The states of {self.folder.name} are those of {count} layers, "
                    f"{aux.shape[1] // count} wide each, and --source-layers names {len(layers)}. "
                    "Name all that it holds; --layers selects among them."
                )
            width = aux.shape[1] // len(layers)
        dtype = float_type(first.name, states[last or "aux_hidden"])
        self.fields = hidden_fields(dtype, width, layers, last)
        if aux is not None and last == "last_hidden":
            self._require_final_declared(
                layers, split_layers(first.name, aux, len(layers)), states[last]
            )
        return layers

    def _note_unread(self, file: SampleFile) -> None:
        read = {"input_ids", "loss_mask", *self.keys.values(), *self.other_keys}
        self.unread.update(file.tensor_keys() - read)

    def _require_final_declared(
        self, layers: tuple[Layer, ...], aux: torch.Tensor, last: torch.Tensor
    ) -> None:
        for slot, layer in enumerate(layers):
            is_final = torch.equal(aux[:, slot].nan_to_num(), last.nan_to_num())
            if is_final and layer != "final":
                raise UsageError(
                    f"What --source-layers calls layer {layer} of {self.folder.name} is its state "
                    "after the final norm, which a numbered layer never is. Write final in its "
                    "place."
                )
            if layer == "final" and not is_final:
                raise UsageError(
                    f"What --source-layers calls final in {self.folder.name} is not its state "
                    "after the final norm. Give that layer's number."
                )

    @abstractmethod
    def real_length(self, file: SampleFile, tokens: dict[str, torch.Tensor]) -> int:
        """Check a file, and count its tokens without any padding."""

    def read(
        self, sample: int, names: Collection[str], tokens: slice
    ) -> Mapping[str, torch.Tensor]:
        file = self.load(sample, whole=bool(names))
        has_mask = file.members.get("loss_mask") is not None or not self.has_optional_mask
        mask = file.tensor("loss_mask", 1) if has_mask else None
        values = token_fields(file.name, file.tensor("input_ids", 1), mask)
        self._note_unread(file)
        stored, length = len(values["input_ids"]), self.real_length(file, values)
        for field in self.fields:
            if field.name in names:
                states = file.tensor(self.keys[field.name], 2)
                if len(states) != stored:
                    raise DamagedFileError(
                        file.name, f"has {stored} tokens, and {len(states)} states"
                    )
                values[field.name] = (
                    split_layers(file.name, states, len(field.layers)) if field.layers else states
                )
        return {name: tensor[:length][tokens] for name, tensor in values.items()}


def _contradicting_count(states: torch.Tensor, declared: int) -> int | None:
    """Return the L that `states` [T, L * H] clearly show, if it is not the declared count.

    A layer adds to the residual stream, so a channel correlates with itself a layer later.
    """
    rows = states[:_COUNTED_ROWS].float().nan_to_num(0, 0, 0)
    signs, width = (rows - rows.median(0).values).sign(), rows.shape[1]
    agreement = {
        count: float((signs[:, : -width // count] * signs[:, width // count :]).mean())
        for count in range(2, _MAX_LAYERS + 1)
        if width % count == 0
    }
    best = max(agreement, key=lambda count: agreement[count], default=declared)
    margin = agreement.get(best, 0) - agreement.get(declared, 0)
    chance = _CHANCE_DEVIATIONS / (width / 2) ** 0.5
    # Multiples of the true count show no correlation, and its divisors a weaker one.
    is_significant = agreement.get(best, 0) > chance if best % declared == 0 else margin > chance
    return best if best != declared and is_significant else None


def _load(path: Path, name: str, whole: bool) -> Any:
    with path.open("rb") as file:
        magic = file.read(2)
    if magic == b"PK" and not whole:
        # Mapped, only the tokens are read from the disk. If that fails, the whole read says why.
        with contextlib.suppress(Exception):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    data, is_intact = path.read_bytes(), False
    try:
        if magic == b"\x1f\x8b":
            data = gzip.decompress(data)
        if data.startswith(b"PK"):
            _check_members(data)
        is_intact = data.startswith(b"PK") or magic == b"\x1f\x8b"
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # torch, zipfile and gzip raise a dozen kinds.
        if is_system_error(error):
            raise
        is_refused = isinstance(error, pickle.UnpicklingError)
        detail = str(error).partition(". ")[0][:200] or type(error).__name__
    if is_intact and _loads_without_values(data):
        # torch reports a failed allocation as a plain RuntimeError.
        raise StorageError(f"Could not load {path} ({detail}). Free some memory, and try again.")
    if is_intact or _is_whole_pickle(data, is_refused):
        cause = "holds objects other than tensors, which are never loaded"
        raise UnknownKindError(name, cause if is_refused else "was not written by torch.save")
    raise DamagedFileError(name, f"is truncated or damaged ({detail})")


def _loads_without_values(data: bytes) -> bool:
    try:
        torch.load(io.BytesIO(data), map_location="meta", weights_only=True)
    except Exception as error:
        if is_system_error(error):
            raise
        return False
    return True


def _is_whole_pickle(data: bytes, is_refused: bool) -> bool:
    """torch's old format is several pickles, and then the tensors. This only scans opcodes."""
    stream = io.BytesIO(data)
    try:
        for _ in pickletools.genops(stream):
            pass
    except ValueError:
        return False
    return data.startswith(b"\x80") and (is_refused or stream.tell() == len(data))


def _check_members(data: bytes) -> None:
    """torch writes each member's CRC-32, unless told not to, and does not check it."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            if member.CRC:
                with archive.open(member) as stream:
                    while stream.read(_PIECE_BYTES):
                        pass
