"""DeepSpec's target cache: headerless shards, and an index of fixed-width records."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, BinaryIO, Literal

import numpy as np
import pydantic
import torch
from numpy.typing import NDArray

from speccache import IncompleteCacheError
from speccache.plugin import (
    DamagedFileError,
    Export,
    ExportSource,
    ForeignCache,
    ForeignFolder,
    Part,
)
from speccache_peers.formats import writing
from speccache_peers.formats.reading import (
    hidden_fields,
    read_document,
    require_files,
    split_layers,
    starts_with_any_of,
    token_fields,
)

_MANIFEST, _INDEX = "manifest.json", "samples.idx"
_SHARD = re.compile(r"shard-[0-9]{5}\.bin|_tmp/rank_[0-9]+/.*")
# A sample's five blocks, in their order.
_BLOCKS = {
    "input_ids": torch.int32,
    "attention_mask": torch.uint8,
    "loss_mask": torch.uint8,
    "aux_hidden": torch.bfloat16,
    "last_hidden": torch.bfloat16,
}
_RECORD = np.dtype(
    [("id", "<u8"), ("shard", "<u4"), ("length", "<u4"), *((name, "<u8") for name in _BLOCKS)]
)


class _ShardEntry(pydantic.BaseModel):
    shard_id: int
    file_name: Annotated[str, pydantic.Field(pattern=r"^\w[\w.-]*$")]


class _DeepSpecManifest(pydantic.BaseModel):
    version: Literal[2]
    num_samples: pydantic.PositiveInt
    shards: list[_ShardEntry]
    target_layer_ids: Annotated[list[int], pydantic.Field(min_length=1)]
    hidden_size: pydantic.PositiveInt
    hidden_dtype: Literal["bfloat16"]
    token_dtype: Literal["int32"]
    mask_dtype: Literal["uint8"]
    index_record_size: Literal[56]
    target_model_name_or_path: str | None = None
    source_jsonl_paths: list[str] | None = None


def recognizes(folder: ForeignFolder) -> bool:
    return any(name == _INDEX or _SHARD.fullmatch(name) for name in folder.glance) or (
        starts_with_any_of(folder.path / _MANIFEST, b'"index_record_size"')
    )


def _shard_name(number: int) -> str:
    return f"shard-{number:05d}.bin"


def _token_bytes(layers: int, width: int) -> dict[str, int]:
    widths = {"aux_hidden": layers * width, "last_hidden": width}
    return {name: dtype.itemsize * widths.get(name, 1) for name, dtype in _BLOCKS.items()}


class DeepSpecCache(ForeignCache):
    def __init__(self, folder: ForeignFolder) -> None:
        super().__init__(folder)
        if not (folder.path / _MANIFEST).exists():
            require_files(folder, recognizes(folder), "DeepSpec cache")
            raise IncompleteCacheError(
                f"{folder.name} is an incomplete DeepSpec cache: it has no {_MANIFEST}. Let "
                "DeepSpec finish, or run it again into an empty folder."
            )
        if (folder.path / "_tmp").exists():
            self.warnings.append(
                f"{folder.name}/_tmp is left from an unfinished run, and not read."
            )
        manifest = read_document(folder, _MANIFEST, _DeepSpecManifest)
        self._layers = manifest.target_layer_ids
        self.fields = hidden_fields("bfloat16", manifest.hidden_size, self._layers, "last_hidden")
        self._token_bytes = _token_bytes(len(self._layers), manifest.hidden_size)
        self._shards = {shard.shard_id: shard.file_name for shard in manifest.shards}
        self.files = [_MANIFEST, _INDEX, *self._shards.values()]
        size, wanted = folder.stamp(_INDEX)[0], manifest.num_samples * _RECORD.itemsize
        if size != wanted:
            raise DamagedFileError(
                _INDEX, f"is truncated or too long: {size:,} bytes, not {wanted:,}"
            )
        self._index = np.fromfile(folder.path / _INDEX, _RECORD)
        self.ids = list(map(str, range(manifest.num_samples)))
        self.lengths = self._valid_lengths()
        origin = {
            "model": manifest.target_model_name_or_path,
            "data": ", ".join(manifest.source_jsonl_paths or ()),
        }
        self.origin = {name: value for name, value in origin.items() if value}

    def _valid_lengths(self) -> NDArray[np.int64]:
        """Return the index's lengths, with 0 for a sample that its shard does not hold whole."""
        index = self._index
        numbers, inverse = np.unique(index["shard"], return_inverse=True)
        names = [self._shards.get(number) for number in numbers.tolist()]
        file_sizes = [self.folder.stamp(name)[0] if name else 0 for name in names]
        sizes = np.array(file_sizes, np.uint64)[inverse]
        is_valid = index["id"] == np.arange(len(index))
        for name, size in self._token_bytes.items():
            is_valid &= (index[name] <= sizes) & (
                index["length"].astype(np.uint64) * size <= sizes - index[name]
            )
        return np.where(is_valid, index["length"], 0).astype(np.int64)

    def file_of(self, sample: int) -> str:
        return self._shards.get(int(self._index["shard"][sample]), _INDEX)

    def read(
        self, sample: int, names: Collection[str], tokens: slice
    ) -> Mapping[str, torch.Tensor]:
        record, name = self._index[sample], self.file_of(sample)
        if record["id"] != sample or not record["length"] or name == _INDEX:
            raise DamagedFileError(_INDEX, "has a damaged record")
        truncated = DamagedFileError(name, "is truncated: it ends before this sample does")
        assert self.lengths is not None
        if not self.lengths[sample] and (self.folder.path / name).is_file():
            raise truncated
        start, stop, _ = tokens.indices(self.lengths[sample])
        values = {}
        with (self.folder.path / name).open("rb") as file:
            for key in ("input_ids", "attention_mask", "loss_mask", *names):
                size, dtype = self._token_bytes[key], _BLOCKS[key]
                block = torch.empty(
                    (max(0, stop - start), size // dtype.itemsize), dtype=dtype, device="cpu"
                )
                file.seek(int(record[key]) + start * size)
                if (
                    len(block)
                    and file.readinto(block.view(torch.uint8).numpy().data) != block.nbytes
                ):
                    raise truncated
                values[key] = block
        # DeepSpec stores no padding, so this mask is normally all ones.
        if not values.pop("attention_mask").all():
            self.unread.add("attention_mask")
        if "aux_hidden" in values:
            values["aux_hidden"] = split_layers(name, values["aux_hidden"], len(self._layers))
        return values | token_fields(name, values["input_ids"][:, 0], values["loss_mask"][:, 0])


class DeepSpecExport(Export):
    options = ("model_name",)

    def __init__(self, source: ExportSource) -> None:
        super().__init__(source)
        self._layers = sorted(writing.numbered_layers(source))
        if self._layers != list(source.dataset.layers):
            self.warnings.append(f"DeepSpec's layers ascend: {writing.layer_list(self._layers)}.")
        source.take("aux_hidden", "last_hidden", layers=self._layers)
        states = source.field("last_hidden")
        if states.dtype != "bfloat16":
            raise source.refuse(
                f"holds only bfloat16, and rounding this cache's {states.dtype} would change its "
                "values. Capture with --dtype bf16."
            )
        self._model, self._width = writing.model_name(source), states.width
        self._token_bytes = _token_bytes(len(self._layers), states.width)
        self._sizes = source.lengths * sum(self._token_bytes.values())
        self._shards = writing.cut_shards(self._sizes, writing.SHARD_BYTES)
        self.notes.append(
            f"DeepSpec's config must have the layers {self._layers}, and exactly the model name "
            f"{self._model!r}; --model-name gives another."
        )

    def parts(self) -> Iterator[Part]:
        names = list(map(_shard_name, range(len(self._shards))))
        yield from writing.shard_parts(self.source, self._shards, _shard_name, self._write_shard)
        yield Part(_INDEX, self._write_index)
        manifest: dict[str, Any] = {
            "version": 2,
            "num_samples": len(self.source),
            "num_shards": len(names),
            "shards": [{"shard_id": n, "file_name": name} for n, name in enumerate(names)],
            "target_layer_ids": self._layers,
            "hidden_size": self._width,
            "hidden_dtype": "bfloat16",
            "token_dtype": "int32",
            "mask_dtype": "uint8",
            "index_record_size": _RECORD.itemsize,
            "target_model_name_or_path": self._model,
            "source_jsonl_paths": list(filter(None, [self.source.origin.get("data")])),
            "max_length": int(self.source.lengths.max()),
        }
        yield writing.json_part(_MANIFEST, manifest)

    def _write_shard(self, samples: range, stream: BinaryIO) -> None:
        for sample in map(self.source.read, samples):
            sample["attention_mask"] = torch.ones_like(sample["loss_mask"])
            for name, dtype in _BLOCKS.items():
                writing.write_tensor(stream, sample[name].to(dtype))

    def _write_index(self, stream: BinaryIO) -> None:
        for number, samples in enumerate(self._shards):
            rows = slice(samples.start, samples.stop)
            lengths, sizes = self.source.lengths[rows], self._sizes[rows]
            index = np.zeros(len(samples), _RECORD)
            index["id"], index["shard"], index["length"] = samples, number, lengths
            offsets = np.cumsum(sizes) - sizes
            for name, size in self._token_bytes.items():
                index[name] = offsets
                offsets = offsets + lengths * size
            stream.write(index.tobytes())
