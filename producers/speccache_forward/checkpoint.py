"""Reads a checkpoint's config, tensor headers and hashes without loading its weights."""

import difflib
import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import safetensors
from huggingface_hub import errors as hub_errors

from speccache import UsageError
from speccache.plugin import file_sha256, files_sha256

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# These say who saved a config, not what the model is.
_NOT_IDENTITY = {"_name_or_path", "transformers_version"}
_SHA256 = re.compile(r"[0-9a-f]{64}")
_NUMBERED_PART = re.compile(r"(^|\.)[0-9]+\.")


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...]


class Checkpoint(ABC):
    #: What `from_pretrained` takes, pinned so that the weights loaded are the weights identified.
    location: str
    revision: str | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        config = self._local_file("config.json")
        if config is None:
            raise UsageError(f"--model {name} has no config.json. Give a transformers checkpoint.")
        self.config = _read_json(config)
        if self._local_file("adapter_config.json"):
            raise UsageError(
                f"--model {name} holds an adapter. Merge it into its base model and save that."
            )
        self._local_paths: dict[str, Path] = {}
        self._weight_map: dict[str, str] | None = None
        if self._has(_SINGLE_FILE):
            self.weight_files = [_SINGLE_FILE]
        elif index := self._local_file(_INDEX_FILE):
            self._weight_map = _read_json(index).get("weight_map")
            if not self._weight_map:
                raise UsageError(f"{index} has no weight_map. Download the checkpoint again.")
            self.weight_files = sorted(set(self._weight_map.values()))
        else:
            raise UsageError(
                f"--model {name} has no {_SINGLE_FILE} or {_INDEX_FILE}. If its weights are in "
                "another format, load it in transformers and write it out with save_pretrained."
            )

    def plain_config(self) -> dict[str, Any]:
        return _without_provenance(self.config)

    def weight_hashes(self) -> dict[str, str]:
        found = {file: self._sha256_or_path(file) for file in self.weight_files}
        unread = {file: path for file, path in found.items() if isinstance(path, Path)}
        hashed = dict(zip(unread, files_sha256(unread.values()), strict=True))
        return {file: hashed.get(file, str(digest)) for file, digest in found.items()}

    def tensor_names(self) -> list[str]:
        return list(self._weight_map or self._header(_SINGLE_FILE))

    def outer_tensors(self) -> dict[str, TensorInfo]:
        """Return the tensors that belong to no numbered layer."""
        weight_map = self._weight_map or {"": _SINGLE_FILE}
        files = {file for name, file in weight_map.items() if not _NUMBERED_PART.search(name)}
        return {
            name: tensor
            for file in sorted(files)
            for name, tensor in self._header(file).items()
            if not _NUMBERED_PART.search(name)
        }

    def some_layer_tensors(self) -> dict[str, TensorInfo]:
        """Return those of one file in the middle, as a sample of how the layers are stored."""
        return self._header(self.weight_files[len(self.weight_files) // 2])

    def local_file_of(self, tensor: str) -> Path:
        """Return the path of the one file that holds a tensor, downloading it if need be."""
        file = self._weight_map[tensor] if self._weight_map else _SINGLE_FILE
        if file not in self._local_paths:
            if (path := self._local_file(file)) is None:
                raise UsageError(f"--model {self.name} has no {file}. Download it again.")
            self._local_paths[file] = path
        return self._local_paths[file]

    @abstractmethod
    def code_hashes(self) -> dict[str, str]:
        """Identify the code that comes with the model."""

    @abstractmethod
    def _local_file(self, file: str) -> Path | None: ...

    @abstractmethod
    def _has(self, file: str) -> bool: ...

    @abstractmethod
    def _sha256_or_path(self, file: str) -> str | Path:
        """Return a file's SHA-256 if it is known without reading, or else its local path."""

    @abstractmethod
    def _header(self, file: str) -> dict[str, TensorInfo]: ...


class _Folder(Checkpoint):
    def __init__(self, name: str, folder: Path) -> None:
        self._folder = folder
        self.location = str(folder)
        super().__init__(name)
        for file in self.weight_files:
            if not self._has(file):
                raise UsageError(f"{folder / file} is missing. Download the checkpoint again.")
            self._header(file)

    def code_hashes(self) -> dict[str, str]:
        return {file.name: file_sha256(file) for file in sorted(self._folder.glob("*.py"))}

    def _local_file(self, file: str) -> Path | None:
        return self._folder / file if self._has(file) else None

    def _has(self, file: str) -> bool:
        return (self._folder / file).is_file()

    def _sha256_or_path(self, file: str) -> Path:
        return self._folder / file

    def _header(self, file: str) -> dict[str, TensorInfo]:
        return _read_header(self._folder / file)


class _HubRepository(Checkpoint):
    def __init__(self, name: str, revision: str | None) -> None:
        self.location = name
        config = hub.hf_hub_download(name, "config.json", revision=revision)
        self.revision = Path(config).parent.name
        self._remote_hashes: dict[str, str] | None = None
        super().__init__(name)

    def code_hashes(self) -> dict[str, str]:
        return {"commit": str(self.revision)}

    def _local_file(self, file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except (hub_errors.EntryNotFoundError, hub_errors.LocalEntryNotFoundError):
            return None

    def _downloaded(self, file: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def _has(self, file: str) -> bool:
        if self._downloaded(file):
            return True
        return not self._downloaded(_INDEX_FILE) and hub.file_exists(
            self.name, file, revision=self.revision
        )

    def _sha256_or_path(self, file: str) -> str | Path:
        if local := self._downloaded(file):
            # The hub's cache names a large file after its SHA-256.
            blob = local.readlink().name if local.is_symlink() else ""
            return blob if _SHA256.fullmatch(blob) else local
        if self._remote_hashes is None:
            listing = hub.model_info(
                self.name, revision=self.revision, files_metadata=True
            ).siblings
            self._remote_hashes = {
                entry.rfilename: entry.lfs.sha256 for entry in listing or () if entry.lfs
            }
        if file in self._remote_hashes:
            return self._remote_hashes[file]
        etag = hub.get_hf_file_metadata(
            hub.hf_hub_url(self.name, file, revision=self.revision)
        ).etag
        if etag and _SHA256.fullmatch(etag):
            return etag
        return Path(hub.hf_hub_download(self.name, file, revision=self.revision))

    def _header(self, file: str) -> dict[str, TensorInfo]:
        if local := self._downloaded(file):
            return _read_header(local)
        tensors = hub.parse_safetensors_file_metadata(
            self.name, file, revision=self.revision
        ).tensors
        return {name: TensorInfo(info.dtype, tuple(info.shape)) for name, info in tensors.items()}


def open_checkpoint(name: str, revision: str | None) -> Checkpoint:
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise UsageError(f"--revision is for hub models, and {name} is a folder. Leave it out.")
        return _Folder(name, folder)
    if folder.exists():
        raise UsageError(f"--model {name} is a file. Give the checkpoint's folder.")
    if page := re.match(r"https?://(?:huggingface|hf)\.co/([\w.-]+(/[\w.-]+)?)", name):
        raise UsageError(f"--model takes a hub name, not its page. Give {page[1]}.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        siblings = [path.name for path in folder.parent.iterdir()] if folder.parent.is_dir() else []
        near = difflib.get_close_matches(folder.name, siblings, 1)
        hint = (
            f"Did you mean {folder.parent / near[0]}?" if near else "Give a folder or a hub name."
        )
        raise UsageError(f"--model {name}: there is no such folder. {hint}")
    try:
        return _HubRepository(name, revision)
    except (OSError, ValueError, hub_errors.EntryNotFoundError) as error:
        if isinstance(error, UsageError):
            raise
        cause = " ".join(str(error).split()).partition(". ")[0]
        raise UsageError(
            f"--model {name} is no folder here, and the hub did not give it "
            f"({cause[:200]}). Check the name and --revision. "
            "For a gated or private model run `hf auth login`; without a network, give a folder."
        ) from None


def _without_provenance(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_provenance(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _NOT_IDENTITY
    }


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"{path} is not a JSON object in UTF-8 ({error}). Fix it, or download it again."
        ) from None


def _read_header(path: Path) -> dict[str, TensorInfo]:
    try:
        with safetensors.safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: TensorInfo(s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()
            }
    except safetensors.SafetensorError as error:
        raise UsageError(
            f"{path} is not a whole safetensors file ({error}). Download it again; "
            "in a git clone, run `git lfs pull`."
        ) from None
