"""The data of speculators: tokens in a saved `datasets` table, and a file of states for each."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import Annotated, Any, BinaryIO

import numpy as np
import pyarrow as pa
import pydantic
import torch
import xxhash

from speccache import IncompleteCacheError
from speccache.plugin import (
    DamagedFileError,
    Export,
    ExportSource,
    ForeignCache,
    ForeignFolder,
    Part,
    Problem,
    TensorWriter,
)
from speccache_objectives import DraftVocabulary
from speccache_peers.formats import writing
from speccache_peers.formats.reading import (
    UnknownKindError,
    arrow_errors,
    declared_layers,
    first_readable,
    float_type,
    gap_problem,
    gaps,
    hidden_fields,
    not_recognised,
    numeric_columns,
    read_document,
    require_file,
    require_files,
    token_fields,
    vocabulary_files,
)
from speccache_peers.formats.tensor_files import open_tensors

_STATE = "state.json"
_STATES = re.compile(r"hidden_states/hs_(0|[1-9][0-9]{0,11})\.safetensors")
_COLUMNS = {"input_ids": pa.int32(), "loss_mask": pa.int64()}
_SCHEMA = pa.schema(
    [*((name, pa.list_(kind)) for name, kind in _COLUMNS.items()), ("seq_len", pa.int64())]
)
_KEYS = ("token_ids", "hidden_states")
_SCALES = "hidden_states_scales"
_TABLE_TOKENS = 1 << 25
_BATCH_TOKENS = 1 << 20
_ADVICE = (
    "The ids of speculators are one higher: its 2 is layer 1. Leave out the last one, which it "
    "appends for the final state."
)


class _DataFile(pydantic.BaseModel):
    filename: Annotated[str, pydantic.Field(pattern=r"^\w[\w.-]*$")]


class _DatasetState(pydantic.BaseModel):
    files: list[_DataFile] = pydantic.Field(alias="_data_files", min_length=1)


def _states_file(row: int) -> str:
    return f"hidden_states/hs_{row}.safetensors"


def recognizes(folder: ForeignFolder) -> bool:
    if any(map(_STATES.fullmatch, folder.glance)):
        return True
    return (folder.path / _STATE).exists() and (folder.path / "token_freq.pt").exists()


def _is_flat_list(kind: Any) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return bool(is_list and pa.types.is_primitive(kind.value_type))


class SpeculatorsCache(ForeignCache):
    def __init__(self, folder: ForeignFolder) -> None:
        super().__init__(folder)
        has_table = recognizes(folder) or (folder.path / _STATE).exists()
        require_files(folder, has_table, "saved data set")
        state = read_document(folder, _STATE, _DatasetState)
        tables = [file.filename for file in state.files]
        batches = [(name, batch) for name in tables for batch in self._map_table(name)]
        self._batches = batches
        self._starts = np.cumsum([0, *(len(batch) for _, batch in batches)])
        self._rows = self._rows_with_states(int(self._starts[-1]))
        if not self._rows:
            raise IncompleteCacheError(
                f"{folder.name} has the tokens of speculators, and no finished file in "
                "hidden_states/. Generate the states or, if they lie elsewhere, link their folder "
                "here under that name."
            )
        self.ids = list(map(str, self._rows))
        self.files = [_STATE, *tables, *map(_states_file, self._rows)]
        lengths = [np.diff(batch["input_ids"].offsets.to_numpy()) for _, batch in batches]
        self.lengths = np.concatenate(lengths).astype(np.int64)[self._rows]
        self._is_fp8 = False
        like = first_readable(
            folder, len(self.ids), lambda sample: self._states(sample, None, slice(0, 1))
        )
        count = like.shape[1] - 1
        layers = declared_layers(folder, count, _ADVICE) if count else ()
        dtype = float_type(self.file_of(0), like)
        self.fields = hidden_fields(dtype, like.shape[2], layers, "last_hidden_prenorm")
        self.unread_files = vocabulary_files(folder)
        if self._is_fp8:
            self.identity = {"earlier_codecs": ["fp8"]}

    def _map_table(self, name: str) -> list[Any]:
        """Return a file's record batches, as views of a map that holds no descriptor."""
        with arrow_errors(name, "is truncated, or no table of tokens"):
            with pa.memory_map(str(require_file(self.folder.path, name))) as file:
                stream = pa.ipc.open_stream(file)
                schema, batches = stream.schema, list(stream)
            for batch in batches:
                batch.validate()
        types = dict(zip(schema.names, schema.types, strict=True))
        if not all(_is_flat_list(types.get(column, pa.null())) for column in _COLUMNS):
            columns = ", ".join(f"{column} ({kind})" for column, kind in types.items())
            raise not_recognised(self.folder, UnknownKindError(name, f"has the columns {columns}"))
        self.unread.update(numeric_columns(schema) - {*_SCHEMA.names})
        return [batch.select(list(_COLUMNS)) for batch in batches if len(batch)]

    def _rows_with_states(self, count: int) -> list[int]:
        names = set(self.folder.find(".safetensors", ".lock"))
        found = sorted(int(match[1]) for match in map(_STATES.fullmatch, names) if match)
        present = [row for row in found if row < count]
        self.omissions += [gap_problem(_states_file(a), a, b) for a, b in gaps(present, count)]
        rows = []
        for row in found:
            name = _states_file(row)
            if row >= count:
                self.omissions.append(
                    Problem(name, f"has no row in the table, which has {count:,}")
                )
            elif {f"{name}.lock", name.replace(".safetensors", ".lock")} & names:
                self.omissions.append(Problem(name, "has a .lock file: its write has not finished"))
            else:
                rows.append(row)
        return rows

    def file_of(self, sample: int) -> str:
        return _states_file(self._rows[sample])

    def read(
        self, sample: int, names: Collection[str], tokens: slice
    ) -> Mapping[str, torch.Tensor]:
        row = self._rows[sample]
        position = int(np.searchsorted(self._starts, row, "right")) - 1
        table, batch = self._batches[position]
        try:
            cells = [batch[name].slice(row - self._starts[position], 1) for name in _COLUMNS]
            for cell in cells:
                cell.validate(full=True)
            ids, mask = (torch.from_numpy(np.array(cell.flatten())) for cell in cells)
        except pa.ArrowException as error:
            raise DamagedFileError(table, f"has a damaged row ({error})") from None
        whole = token_fields(table, ids, mask)
        values = {name: tensor[tokens] for name, tensor in whole.items()}
        if names:
            states = self._states(sample, whole["input_ids"], tokens)
            values["aux_hidden"] = states[:, :-1].clone()
            values["last_hidden_prenorm"] = states[:, -1].clone()
        return values

    def _states(self, sample: int, ids: torch.Tensor | None, tokens: slice) -> torch.Tensor:
        name = self.file_of(sample)
        with open_tensors(self.folder.path, name, *_KEYS) as file:
            stored_ids, states = map(file.get_tensor, _KEYS)
            keys = set(file.keys())
            scales = file.get_tensor(_SCALES) if _SCALES in keys else None
        self.unread.update(keys - {*_KEYS, _SCALES})
        if states.dim() != 3 or not states.numel() or states.shape[:1] != stored_ids.shape:
            raise UnknownKindError(
                name, f"has states of {list(states.shape)} for {stored_ids.numel()} tokens"
            )
        if ids is not None and not torch.equal(ids, stored_ids.long()):
            raise DamagedFileError(name, "has other token_ids than its row of the table")
        rows: torch.Tensor = states[tokens]
        if scales is not None:
            if scales.shape != (len(states), 1, 1) or not states.is_floating_point():
                cause = f"has {states.dtype} states with scales of {list(scales.shape)}"
                raise UnknownKindError(name, cause)
            self._is_fp8 = True
            # speculators multiplies in bfloat16. A float32 product differs in the last bit.
            rows = rows.to(torch.bfloat16) * scales[tokens].to(torch.bfloat16)
        float_type(name, rows)
        return rows


class SpeculatorsExport(Export):
    options = ("draft_vocab_size",)

    def __init__(self, source: ExportSource) -> None:
        super().__init__(source)
        layers = writing.numbered_layers(source)
        source.take(*(["aux_hidden"] if layers else []), "last_hidden_prenorm")
        self.warnings += writing.warn_of_order(layers)
        self._draft_size = writing.checked_draft_size(source)
        self.declared = {"source_layers": layers or None}
        self.notes.append(
            f"In the numbering of speculators, the layers are {[n + 1 for n in layers]}."
        )
        if self._draft_size:
            self.notes.append(
                f"Give the trainer of speculators --draft-vocab-size {self._draft_size}. Without "
                "it, the trainer ignores the exported maps and takes the whole vocabulary."
            )

    def parts(self) -> Iterator[Part]:
        source = self.source
        paths = list(map(_states_file, range(len(source))))
        yield from writing.sample_parts(source, paths, self._write_states)
        tables = writing.cut_shards(source.lengths, _TABLE_TOKENS)
        names = [f"data-{number:05d}-of-{len(tables):05d}.arrow" for number in range(len(tables))]
        for name, samples in zip(names, tables, strict=True):
            yield Part(name, partial(self._write_table, samples))
        yield Part("token_freq.pt", self._write_frequencies)
        for name in ("d2t", "t2d") if self._draft_size else ():
            # speculators 0.9 looks for the name with the size, and earlier versions for the other.
            for suffix in ("", f"-{self._draft_size}"):
                yield Part(f"{name}{suffix}.npy", partial(self._write_map, name))
        # "Sequence" is the name for a list that every version of `datasets` reads.
        features: dict[str, Any] = {
            name: {"_type": "Sequence", "feature": {"_type": "Value", "dtype": str(kind)}}
            for name, kind in _COLUMNS.items()
        }
        features["seq_len"] = {"_type": "Value", "dtype": "int64"}
        yield writing.json_part("dataset_info.json", {"features": features})
        # `datasets` reuses what it derived from a table with the same fingerprint.
        content = ascii([source.manifest.digest, source.ids, source.lengths.tolist()])
        state: dict[str, Any] = {
            "_data_files": [{"filename": name} for name in names],
            "_fingerprint": xxhash.xxh3_64_hexdigest(content.encode()),
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": "torch",
            "_output_all_columns": False,
            "_split": None,
        }
        yield writing.json_part(_STATE, state)

    def _write_states(self, number: int, stream: BinaryIO) -> None:
        sample = self.source.read(number)
        states = sample["last_hidden_prenorm"][:, None]
        if "aux_hidden" in sample:
            states = torch.cat([sample["aux_hidden"], states], 1)
        TensorWriter.write_all(stream, {"token_ids": sample["input_ids"], "hidden_states": states})

    def _write_table(self, samples: range, stream: BinaryIO) -> None:
        lengths = self.source.lengths[samples.start : samples.stop]
        with pa.ipc.new_stream(stream, _SCHEMA) as writer:
            for group in writing.cut_shards(lengths, _BATCH_TOKENS):
                rows = [self.source.tokens(samples[position]) for position in group]
                columns: dict[str, Any] = {
                    name: [row[name].numpy().astype(str(kind)) for row in rows]
                    for name, kind in _COLUMNS.items()
                }
                columns["seq_len"] = lengths[group.start : group.stop]
                writer.write_batch(pa.RecordBatch.from_pydict(columns, _SCHEMA))

    def _write_frequencies(self, stream: BinaryIO) -> None:
        counts = writing.supervised_frequencies(self.source).tolist()
        torch.save({token: count for token, count in enumerate(counts) if count}, stream)

    def _write_map(self, name: str, stream: BinaryIO) -> None:
        np.save(stream, getattr(self._vocabulary, name).numpy())

    @cached_property
    def _vocabulary(self) -> DraftVocabulary:
        assert self._draft_size
        return writing.draft_vocabulary(self.source, self._draft_size)
