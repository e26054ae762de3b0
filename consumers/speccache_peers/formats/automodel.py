"""Reads NeMo Automodel's DSpark cache: safetensors shards of rows padded to one length."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import pydantic
import torch
from pydantic import PositiveInt

from speccache import Head, IncompleteCacheError, UsageError
from speccache.plugin import (
    DamagedFileError,
    ForeignCache,
    ForeignFolder,
    HeadInfo,
    Problem,
    TargetInfo,
    TokenizerInfo,
    UnusableCacheError,
)
from speccache_peers.formats.reading import (
    FloatType,
    first_readable,
    hidden_fields,
    read_document,
    require_files,
    split_layers,
    starts_with_any_of,
    token_fields,
    unpadded_length,
)
from speccache_peers.formats.tensor_files import open_tensors
from speccache_peers.layouts.layers import Layer

MANIFEST = "manifest.json"
WEIGHTS = "target_weights.safetensors"
DTYPES: dict[str, FloatType] = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
KEYS = {"aux_hidden": "target_hidden_states", "last_hidden": "target_last_hidden_states"}
#: In the metadata of a shard that we wrote: each row's tokens, which the format does not hold.
LENGTHS = "speccache.lengths"

_SHARD_KEYS = ("input_ids", "loss_mask", *KEYS.values())
_WEIGHT_KEYS = ("embed_tokens.weight", "lm_head.weight")
_SHARD = re.compile(r"shard-[0-9]{6}\.safetensors")
# The families whose logits are known to be the head's product alone, which is all that is stored.
_PLAIN_HEAD = re.compile(
    r"llama(4|4_text)?|mistral|mixtral|phi3|smollm3|gpt(2|_neox|_oss)|(qwen|deepseek|glm|olmo)\w*"
)
_MAX_SAMPLES = 20_000_000
_MAX_SHARDS = 1_000_000
_PROBED_ROWS = 256
_LONG_RUN = 16


class _ManifestKind(pydantic.BaseModel):
    aux_layer_ids: Any = None
    complete: bool = True


class _AutomodelManifest(pydantic.BaseModel):
    format_version: Literal[1]
    target_model: str = ""
    target_model_type: str | None = None
    target_vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    seq_length: PositiveInt
    dtype: Literal["bf16", "fp16", "fp32"]
    num_samples: Annotated[int, pydantic.Field(gt=0, le=_MAX_SAMPLES)]
    shard_size: PositiveInt
    target_layer_ids: Annotated[list[int], pydantic.Field(min_length=1)]
    train_data_path: Any = None
    train_split: str | None = None
    mask_reasoning_content: bool | None = None
    chat_template_sha256: str | None = None


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.safetensors"


def recognizes(folder: ForeignFolder) -> bool:
    return any(map(_SHARD.fullmatch, folder.glance)) or starts_with_any_of(
        folder.path / MANIFEST, b'"target_last_hidden_dim"', b'"aux_hidden_dim"'
    )


class AutomodelCache(ForeignCache):
    def __init__(self, folder: ForeignFolder) -> None:
        super().__init__(folder)
        self._manifest = manifest = _read_manifest(folder)
        last = manifest.num_hidden_layers - 1
        if not all(-1 <= layer <= last for layer in manifest.target_layer_ids):
            raise DamagedFileError(MANIFEST, f"has target_layer_ids outside -1 to {last}")
        # Automodel takes its last layer after the final norm.
        self._layers: list[Layer] = ["final" if n == last else n for n in manifest.target_layer_ids]
        self.fields = hidden_fields(
            DTYPES[manifest.dtype], manifest.hidden_size, self._layers, "last_hidden"
        )
        if (count := -(-manifest.num_samples // manifest.shard_size)) > _MAX_SHARDS:
            raise DamagedFileError(MANIFEST, f"makes {count:,} shards, whose names have six digits")
        self.ids = list(map(str, range(manifest.num_samples)))
        shards = list(map(shard_name, range(count)))
        strays = set(filter(_SHARD.fullmatch, folder.find(".safetensors"))) - set(shards)
        self.omissions += [
            Problem(name, f"is not counted in {MANIFEST}") for name in sorted(strays)
        ]
        self.files = [MANIFEST, *shards]
        self.unread.update(_require_known_keys(folder, shards, _SHARD_KEYS) - {*_SHARD_KEYS})
        origin = {"model": manifest.target_model, "data": manifest.train_data_path}
        self.origin = {name: str(value) for name, value in origin.items() if value}
        identity = {
            "chat_template": manifest.chat_template_sha256,
            "mask_reasoning": manifest.mask_reasoning_content,
            "split": manifest.train_split,
        }
        self.identity = {name: value for name, value in identity.items() if value is not None}
        self.target = TargetInfo(
            model_type=manifest.target_model_type or "unknown",
            num_layers=manifest.num_hidden_layers,
            hidden_size=manifest.hidden_size,
            vocab_size=manifest.target_vocab_size,
        )
        if not (folder.path / WEIGHTS).exists():
            self.omissions.append(Problem(WEIGHTS, "is missing, and with it the target's head"))
        else:
            self.files.append(WEIGHTS)
            with contextlib.suppress(DamagedFileError), open_tensors(folder.path, WEIGHTS) as file:
                self.unread.update({*file.keys()} - {*_WEIGHT_KEYS})
            if not _PLAIN_HEAD.fullmatch(self.target.model_type):
                self.warnings.append(
                    f"A {self.target.model_type} model may scale, cap or bias its logits, which "
                    f"{folder.name} does not record, so its head is not served. `speccache "
                    "convert` with --model makes a cache with the whole head."
                )
            else:
                self.head = HeadInfo(num_logits=manifest.target_vocab_size)
        self._pad_id, self._pad_ends_samples = self._check_pad_id()
        self.tokenizer = TokenizerInfo(size=manifest.target_vocab_size, pad_id=self._pad_id)

    def _check_pad_id(self) -> tuple[int, bool]:
        """Return the pad id, and whether it is also the token that ends an answer."""
        pad_id, rows = self.folder.declared.pad_id, self._first_rows()
        runs = [_trailing_run(row) for row in rows]
        endings = Counter(token for token, length in runs if length > 1)
        seen = "".join(
            f" Its rows end in runs of token {token}." for token, _ in endings.most_common(1)
        )
        if pad_id is None:
            raise UsageError(
                f"{self.folder.name} pads its samples, and records neither their lengths nor the "
                f"pad token. Give the tokenizer's pad id as --pad-id (pad_id= in Python).{seen}"
            )
        others = endings.total() - endings[pad_id]
        if others > max(len(rows) / 4, endings[pad_id]) and not self.folder.export:
            raise UsageError(f"{self.folder.name} is not padded with --pad-id {pad_id}.{seen}")
        if not endings[pad_id] and any(length >= _LONG_RUN for _, length in runs):
            self.warnings.append(
                f"{self.folder.name} may not be padded with --pad-id {pad_id}, and then its "
                f"padding is served as tokens.{seen}"
            )
        return pad_id, any((row["loss_mask"] & (row["input_ids"] == pad_id)).any() for row in rows)

    def _first_rows(self) -> list[dict[str, torch.Tensor]]:
        """Return the padded tokens of the first samples that can be read, of any shard size."""
        rows: list[dict[str, torch.Tensor]] = []
        size, count = self._manifest.shard_size, len(self.ids)
        for start in range(0, count, size)[:_PROBED_ROWS]:
            stop = min(start + size, count, start + _PROBED_ROWS - len(rows))
            if stop == start:
                break
            with (
                contextlib.suppress(DamagedFileError),
                open_tensors(self.folder.path, self.file_of(start), *_SHARD_KEYS) as shard,
            ):
                rows += [self._padded_tokens(shard, sample) for sample in range(start, stop)]
        return rows

    def file_of(self, sample: int) -> str:
        return shard_name(sample // self._manifest.shard_size)

    def read(
        self, sample: int, names: Collection[str], tokens: slice
    ) -> Mapping[str, torch.Tensor]:
        file, row = self.file_of(sample), sample % self._manifest.shard_size
        with open_tensors(self.folder.path, file, *_SHARD_KEYS) as shard:
            self.unread.update({*shard.keys()} - {*_SHARD_KEYS})
            padded = self._padded_tokens(shard, sample)
            start, stop, _ = tokens.indices(self._length(shard, sample, padded))
            rows = slice(start, max(start, stop))
            values = {name: tensor[rows] for name, tensor in padded.items()}
            for name in names:
                values[name] = self._slice(shard, sample, KEYS[name], 3)[row][rows].clone()
        if "aux_hidden" in values:
            values["aux_hidden"] = split_layers(file, values["aux_hidden"], len(self._layers))
        return values

    def _length(self, shard: Any, sample: int, padded: dict[str, torch.Tensor]) -> int:
        if stated := (shard.metadata() or {}).get(LENGTHS):
            try:
                length = int(stated.split()[sample % self._manifest.shard_size])
            except (ValueError, IndexError):
                raise DamagedFileError(self.file_of(sample), "has damaged metadata") from None
            return max(0, min(length, self._manifest.seq_length))
        length = unpadded_length(padded, self._pad_id)
        if self._pad_ends_samples and length and padded["input_ids"][length - 1] != self._pad_id:
            return min(length + 1, self._manifest.seq_length)
        return length

    def _padded_tokens(self, shard: Any, sample: int) -> dict[str, torch.Tensor]:
        row = sample % self._manifest.shard_size
        ids, mask = (self._slice(shard, sample, key, 2)[row] for key in ("input_ids", "loss_mask"))
        return token_fields(self.file_of(sample), ids, mask)

    def _slice(self, shard: Any, sample: int, key: str, dimensions: int) -> Any:
        manifest, tensor = self._manifest, shard.get_slice(key)
        first = sample - sample % manifest.shard_size
        wanted = [min(manifest.shard_size, manifest.num_samples - first), manifest.seq_length]
        shape = tensor.get_shape()
        if len(shape) != dimensions or shape[:2] != wanted:
            cause = (
                f"{key} has the shape {shape}, and {MANIFEST} says {wanted[0]} rows of {wanted[1]}"
            )
            raise DamagedFileError(self.file_of(sample), cause)
        return tensor

    def read_head(self) -> Head:
        assert self.head is not None
        with open_tensors(self.folder.path, WEIGHTS, *_WEIGHT_KEYS) as file:
            embedding, weight = map(file.get_tensor, _WEIGHT_KEYS)
            shape = (self._manifest.target_vocab_size, self._manifest.hidden_size)
            if not embedding.shape == weight.shape == shape:
                raise DamagedFileError(WEIGHTS, f"does not hold two matrices of {list(shape)}")
            embedding = embedding.clone()
            return Head(
                self.head,
                embedding,
                embedding if torch.equal(embedding, weight) else weight.clone(),
            )


def _trailing_run(row: dict[str, torch.Tensor]) -> tuple[int, int]:
    """Return a row's last token, and how often it repeats there unsupervised."""
    token = int(row["input_ids"][-1])
    return token, len(row["input_ids"]) - unpadded_length(row, token)


def _require_known_keys(
    folder: ForeignFolder, shards: list[str], keys: tuple[str, ...]
) -> set[str]:
    """Refuse shards of another tool, and return the keys of one. Reads report any damage."""

    def read_keys(number: int) -> set[str]:
        with open_tensors(folder.path, shards[number], *keys) as shard:
            return set(shard.keys())

    try:
        return first_readable(folder, len(shards), read_keys)
    except UnusableCacheError:
        return set()


def _read_manifest(folder: ForeignFolder) -> _AutomodelManifest:
    unfinished = IncompleteCacheError(
        f"{folder.name} is an incomplete Automodel cache: its {MANIFEST} is missing or says "
        "`complete: false`. Run Automodel's precompute again, so that it finishes."
    )
    if not (folder.path / MANIFEST).exists():
        shards = list(filter(_SHARD.fullmatch, folder.glance))
        require_files(folder, shards, "Automodel cache")
        # Its DSpark and EAGLE-3 caches share these keys.
        _require_known_keys(folder, shards, ("input_ids", "loss_mask"))
        raise unfinished
    kind = read_document(folder, MANIFEST, _ManifestKind)
    if kind.aux_layer_ids is not None:
        raise UsageError(
            f"{folder.name} is Automodel's EAGLE-3 cache, which has lost each sample's first token "
            "and its final hidden state, so it cannot be read as whole samples. Train on it with "
            "Automodel, or capture the same data with `speccache capture`."
        )
    if not kind.complete:
        raise unfinished
    return read_document(folder, MANIFEST, _AutomodelManifest)
