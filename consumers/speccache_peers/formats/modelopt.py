"""ModelOpt's hidden-state dumps: a `.pt` file for each conversation."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import BinaryIO
from urllib.parse import quote, unquote

import torch

from speccache import UsageError
from speccache.plugin import DamagedFileError, Export, ExportSource, ForeignFolder, Part
from speccache_peers.formats import writing
from speccache_peers.formats.reading import (
    first_files,
    first_readable,
    require_files,
    starts_with_any_of,
    vocabulary_files,
)
from speccache_peers.formats.torch_files import SampleFile, TorchFilesCache
from speccache_peers.layouts.layers import ascending

_PRENORM = "hidden_states_prenorm"
_VLLM = "modelopt-vllm"
# Files that people keep beside the samples.
_NO_SAMPLES = ("d2t.pt", "t2d.pt", "token_freq.pt", "vocab_mapping.pt")
_MAX_NAME_LENGTH = 200
_ADVICE = {
    False: "The ids of ModelOpt's Transformers script mean the same, but for the target's last "
    "layer, which it takes after the norm: write final for that.",
    True: "The ids given to ModelOpt's vLLM script are one higher: its 2 is layer 1.",
}


def recognizes(folder: ForeignFolder) -> bool:
    paths = (folder.path / name for name in first_files(folder, ".pt"))
    return any(
        starts_with_any_of(p, b"hidden_states") and starts_with_any_of(p, b"input_ids")
        for p in paths
    )


class ModelOptCache(TorchFilesCache):
    other_keys = (_PRENORM,)

    def __init__(self, folder: ForeignFolder) -> None:
        super().__init__(folder)
        self.files = [
            name for name in folder.find(".pt") if PurePosixPath(name).name not in _NO_SAMPLES
        ]
        require_files(folder, self.files, ".pt file")
        self.ids = [name.removesuffix(".pt") for name in self.files]
        if folder.export:
            self.ids = [unquote(name.rpartition("+")[2]) for name in self.ids]
        first = first_readable(folder, len(self.files), self._load_sample)
        self._flag = _flag(first)
        self.unread_files = vocabulary_files(folder)
        # Files may lack a mask only if the first does, which gives the warning below.
        self.has_optional_mask = not first.has("loss_mask")
        prenorm = self._is_prenorm(first)
        keys = {"aux_hidden": "aux_hidden_states"} if first.has("aux_hidden_states") else {}
        keys["last_hidden_prenorm" if prenorm else "last_hidden"] = "hidden_states"
        layers = self.describe(first, keys, _ADVICE[prenorm])
        if list(layers) != ascending(layers):
            raise UsageError(
                "ModelOpt stores its layers in ascending order. Give --source-layers "
                f"{writing.layer_list(ascending(layers))}; --layers selects in any order."
            )
        if not folder.export and (not first.has("loss_mask") or first.members["loss_mask"].all()):
            self.warnings.append(
                f"{folder.name}/{first.name} supervises every token, prompts too, as a dump made "
                "without --answer-only-loss does."
            )

    def _load_sample(self, sample: int) -> SampleFile:
        file = self.load(sample)
        keys = {"aux": "aux_hidden_states"} if file.has("aux_hidden_states") else {}
        file.require_layout(keys | {"last": "hidden_states"}, needs_mask=False)
        return file

    def _is_prenorm(self, first: SampleFile) -> bool:
        script = self.folder.declared.source_format
        if self._flag is None and script is None:
            lacks_layers = first.has("aux_hidden_states") and not self.folder.declared.source_layers
            layers = " It also needs --source-layers." if lacks_layers else ""
            raise UsageError(
                f"{self.folder.name} is a ModelOpt dump, and its files do not say which script "
                "wrote them. Give --from modelopt for the Transformers or TensorRT-LLM script, "
                f"whose last state is after the final norm, or --from {_VLLM} for the vLLM script, "
                f"whose last state is before it (source_format= in Python).{layers}"
            )
        if self._flag is False and script == _VLLM:
            raise UsageError(
                f"{self.folder.name} says that its last state is after the final norm, which the "
                "vLLM script's is not. Leave out --from."
            )
        return bool(self._flag) or script == _VLLM

    def real_length(self, file: SampleFile, tokens: dict[str, torch.Tensor]) -> int:
        expected = "last_hidden_prenorm" in self.keys
        stated = _flag(file)
        if stated not in (self._flag, expected):
            raise DamagedFileError(file.name, f"differs from the first file in {_PRENORM}")
        return len(tokens["input_ids"])


def _flag(file: SampleFile) -> bool | None:
    flag = file.members.get(_PRENORM)
    if isinstance(flag, torch.Tensor) and flag.numel() != 1:
        raise DamagedFileError(file.name, f"{_PRENORM} is no single value")
    return None if flag is None else bool(flag)


class ModelOptExport(Export):
    keeps = ("loss_mask", "ids")

    def __init__(self, source: ExportSource) -> None:
        super().__init__(source)
        self._prenorm = source.to == _VLLM
        self._last = "last_hidden_prenorm" if self._prenorm else "last_hidden"
        if self._prenorm:
            writing.numbered_layers(source)
        elif (
            "last_hidden" not in source.dataset.fields
            and "last_hidden_prenorm" in source.dataset.fields
        ):
            raise source.refuse(
                "needs last_hidden, and this cache has the state before the final norm. Give the "
                f"target as --model, which adds the norm, or write --to {_VLLM}."
            )
        else:
            writing.require_no_unnormed_last_layer(source)
        layers = ascending(source.dataset.layers)
        if layers != list(source.dataset.layers):
            self.warnings.append(f"ModelOpt's layers ascend: {writing.layer_list(layers)}.")
        source.take(*(["aux_hidden"] if layers else []), self._last, layers=layers)
        self.declared = {"source_layers": layers or None}
        if layers and layers[-1] != "final" and not self._prenorm and not source.manifest.target:
            self.warnings.append(
                f"This cache does not record the target's depth. If layer {layers[-1]} is the "
                "last, it is before the norm, where ModelOpt's own dump has it after."
            )
        self.notes.append(
            f"The files hold the layers {writing.layer_list(layers) or 'none'}. ModelOpt's dataset "
            "ignores their loss masks unless it has answer_only_loss=True."
        )
        self._paths = [
            quote(name, "", errors="replace")[:_MAX_NAME_LENGTH] + ".pt" for name in source.ids
        ]
        usable = {path.lower() for path in self._paths if not path.startswith(".")}
        in_order = self._paths == ForeignFolder.in_numeric_order(self._paths)
        if len(usable - set(_NO_SAMPLES)) < len(source) or not in_order:
            self._paths = [f"{number}+{path}" for number, path in enumerate(self._paths)]
            self.notes.append("Each file's name starts with its number, which keeps their order.")

    def parts(self) -> Iterator[Part]:
        return writing.sample_parts(self.source, self._paths, self._write_sample)

    def _write_sample(self, number: int, stream: BinaryIO) -> None:
        sample = self.source.read(number)
        last = sample[self._last]
        members = {
            "input_ids": sample["input_ids"],
            "hidden_states": last,
            "aux_hidden_states": sample.get("aux_hidden", last[:, :0]).flatten(1),
            "loss_mask": sample["loss_mask"].long(),
            "conversation_id": self.source.ids[number],
            _PRENORM: self._prenorm,
        }
        writing.save_tensors(members, stream)
