"""Reads another tool's cache for a Dataset, and checks what its plug-in returns."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.errors import (
    WHOLE_CACHE,
    DamagedCacheError,
    DamagedFileError,
    Problem,
    SpeccacheError,
    UsageError,
)
from speccache.foreign.counting import count_lengths
from speccache.foreign.declared import Declared, spell_layers
from speccache.foreign.finding import open_foreign
from speccache.foreign.record import CONVERSATIONS
from speccache.format.codec import EARLIER_CODECS
from speccache.format.description import CONVERSATION
from speccache.format.documents import Manifest, PlanSummary, Totals
from speccache.format.fields import Layer
from speccache.format.hashing import canonical_json, checksum, field_meaning
from speccache.reading.head import Head
from speccache.reading.reader import Reader, reopen
from speccache.reading.selection import Output, all_columns
from speccache.reading.tensors import as_array, no_rows
from speccache.reading.work_stealing import Share
from speccache.reporting import Reporter
from speccache.writing.recipe import Recipe

HOW_TO_REPAIR = (
    "Restore the files from a copy, or have the tool that wrote them write them again. "
    "`speccache convert` keeps the valid samples and lists the others."
)
_ALL = slice(None)
# Rounding, and lossy compression, can lift a certain token a little over 0.
_HIGHEST_LOGPROB = 0.5


class ForeignReader(Reader):
    def __init__(
        self, path: str | os.PathLike[str], declared: Declared, reporter: Reporter | None = None
    ) -> None:
        with explaining_lack_of_memory(os.fspath(path)):
            self.format, self.cache = open_foreign(path, declared, reporter or Reporter())
        #: The unread tensors that were warned of. None until `admit`, for a caller that lists them.
        self._warned_of: set[str] | None = None
        self.folder = self.cache.folder
        self.name, self.head = self.folder.name, self.cache.head
        self.fields = Recipe(self.cache.fields, {}, target=self.cache.target).stored_fields()
        require_declared_layers(self, self.folder.declared)
        self._empty = {field.name: no_rows(field) for field in self.fields}
        export = self.folder.export
        if export and len(self) < export.samples and not self.cache.omissions:
            cause = f"has {len(self):,} samples, and `speccache convert` wrote {export.samples:,}"
            self.cache.omissions.append(Problem(WHOLE_CACHE, cause))

    @cached_property
    def manifest(self) -> Manifest:  # type: ignore[override]
        """A manifest of what the files state. It lists no shard and no file."""
        totals = Totals(
            samples=len(self),
            tokens=int(self.lengths().sum()),
            supervised_tokens=int(self.supervised_counts().sum()),
            rejected=len(self.cache.omissions),
        )
        export = self.folder.export
        identity = dict(self.cache.identity)
        if export and export.earlier_codecs:
            identity[EARLIER_CODECS] = [*export.earlier_codecs]
        plan = PlanSummary(id=self.digest, identity=identity, origin=dict(self.cache.origin))
        return Manifest(
            digest=self.digest,
            totals=totals,
            fields=self.fields,
            target=self.cache.target,
            tokenizer=self.cache.tokenizer,
            head=self.head,
            plans=(plan,),
            files=(),
            shards=(),
        )

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: self.folder.stamp(name)[0] for name in self.cache.files}

    @cached_property
    def digest(self) -> str:  # type: ignore[override]
        """A hash of the fields, ids and file sizes. Hashing the values would read them all."""
        meaning = canonical_json([field_meaning(field) for field in self.fields])
        return checksum(meaning, ascii([list(self.cache.ids), self.sizes]).encode())

    def missing_files(self) -> list[str]:
        empty = (name for name, size in self.sizes.items() if not size)
        return [name for name in empty if not (self.folder.path / name).exists()]

    def admit(self) -> None:
        """Refuse a cache that has lost too much, or else warn of what it lacks."""
        if self.cache.refusal:
            raise DamagedCacheError(self.cache.refusal)
        self._warned_of = set(self.cache.unread)
        for warning in self.warnings():
            self.folder.reporter.warn(warning)

    def warnings(self) -> list[str]:
        warnings = [*self.cache.warnings, *self.unread_warnings()]
        if omissions := self.cache.omissions:
            warnings.append(
                f"{self.name} has {len(omissions):,} gaps or bad records, which are left out. The "
                f"first: {omissions[0]}. `speccache validate` lists all."
            )
        return warnings

    def unread_warnings(self, known: Collection[str] = ()) -> list[str]:
        names = ", ".join(sorted(self.cache.unread.difference(known)))
        warning = f"{self.name} has tensors that speccache does not read, and leaves out: {names}."
        return [warning] if names else []

    def __len__(self) -> int:
        return len(self.cache.ids)

    def lengths(self) -> NDArray[np.int64]:
        lengths = self._counts[0] if self.cache.lengths is None else self.cache.lengths.view()
        lengths.flags.writeable = False
        return lengths

    def supervised_counts(self) -> NDArray[np.int64]:
        return self._counts[1]

    def ids(self) -> tuple[str, ...]:
        return tuple(self.cache.ids)

    def sample_id(self, index: int) -> str:
        return self.cache.ids[index]

    def sources(self) -> tuple[str, ...]:
        return ("",) * len(self) if self.cache.sources is None else tuple(self.cache.sources)

    def read(
        self, index: int, outputs: Mapping[str, Output], tokens: slice
    ) -> dict[str, NDArray[Any]]:
        with self.explaining(index):
            stored = self.read_fields(index, _stored_names(outputs), tokens)
        sample = {}
        for name, output in outputs.items():
            if name in stored and output.field.layers in (None, self._layers(name)):
                values = stored[name].contiguous()
            else:
                slots = torch.stack(list(_slots(stored, output)), 1)
                values = slots if output.field.layers else slots[:, 0]
            sample[name] = as_array(values.detach())
        return sample

    def read_into(
        self,
        index: int,
        outputs: Mapping[str, Output],
        targets: Mapping[str, NDArray[Any]],
        share: Share,
    ) -> None:
        count = len(targets["input_ids"])
        with self.explaining(index):
            stored = self.read_fields(index, _stored_names(outputs), slice(0, count))
            if not 0 < count == len(stored["input_ids"]):
                raise DamagedFileError(self.cache.file_of(index), "has changed since it was opened")
        for name, output in outputs.items():
            target = targets[name] if output.field.layers else targets[name][:, None]
            for slot, values in enumerate(_slots(stored, output)):
                target[:, slot] = as_array(values)

    def read_fields(
        self, index: int, names: Collection[str], tokens: slice = _ALL
    ) -> dict[str, torch.Tensor]:
        """Return stored fields with all their slots. Damage raises DamagedFileError."""
        file = self.cache.file_of(index)
        try:
            with explaining_lack_of_memory(f"{self.name}/{file}"):
                given = self.cache.read(index, names, tokens)
        except (FileNotFoundError, IsADirectoryError):
            # Some libraries raise these for any file that they cannot open.
            if (self.folder.path / file).is_file():
                raise
            raise DamagedFileError(file, "is missing") from None
        if self._warned_of is not None and len(self.cache.unread) > len(self._warned_of):
            known, self._warned_of = self._warned_of, set(self.cache.unread)
            for warning in self.unread_warnings(known):
                self.folder.reporter.warn(warning)
        sample = {name: given[name] for name in ("input_ids", "loss_mask", *names)}
        count = len(sample["input_ids"])
        if not count and tokens == _ALL:
            raise DamagedFileError(file, "has no token")
        for name, values in sample.items():
            like = self._empty[name]
            if (values.dtype, values.shape) != (like.dtype, (count, *like.shape[1:])):
                raise DamagedFileError(
                    file,
                    f"{name} is {values.dtype} {list(values.shape)}, not {like.dtype} "
                    f"{[count, *like.shape[1:]]}",
                )
        if "topk_logprobs" in sample and (sample["topk_logprobs"].numpy() > _HIGHEST_LOGPROB).any():
            raise DamagedFileError(file, "has top-k values above 0, which are no log-probabilities")
        if "aux_hidden" in sample and "last_hidden" in sample:
            layers = self._layers("aux_hidden")
            if "final" in layers and not np.array_equal(
                as_array(sample["aux_hidden"][:, layers.index("final")]),
                as_array(sample["last_hidden"]),
                equal_nan=True,
            ):
                raise DamagedFileError(file, "the slot of the final state is not its last_hidden")
        return sample

    def read_tokens(self, index: int) -> tuple[NDArray[Any], NDArray[np.bool_], dict[str, Any]]:
        with self.explaining(index):
            sample = self.read_fields(index, ())
        return sample["input_ids"].numpy(), sample["loss_mask"].numpy(), self.attributes(index)

    def attributes(self, index: int) -> dict[str, Any]:
        recorded = self._conversation_hashes[8 * index : 8 * index + 8]
        return {CONVERSATION: recorded.hex()} if recorded else {}

    @cached_property
    def _conversation_hashes(self) -> bytes:
        # Once samples are lost or added, their numbers are no longer the export's.
        fits = self.folder.export and self.folder.stamp(CONVERSATIONS)[0] == 8 * len(self) > 0
        return (self.folder.path / CONVERSATIONS).read_bytes() if fits else b""

    def read_head(self, *, norm_only: bool = False) -> Head:
        if self.head is None:
            raise UsageError(
                f"{self.name} does not carry the target's head. `speccache convert` with --model "
                "makes a cache that does."
            )
        with self.explaining(), explaining_lack_of_memory(f"the head in {self.name}"):
            return self.cache.read_head()

    def damage_error(self, error: DamagedFileError) -> DamagedCacheError:
        command = shlex.join(["speccache", "validate", self.name, *self.folder.declared.flags()])
        return DamagedCacheError(
            f"{self.name}/{error}. `{command}` lists all damage. {HOW_TO_REPAIR}"
        )

    def _layers(self, name: str) -> tuple[Layer, ...]:
        return next(field.layers or () for field in self.fields if field.name == name)

    @cached_property
    def _counts(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return count_lengths(
            self.format, self.cache, lambda index: self.read_fields(index, ())["loss_mask"].numpy()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        declared = self.folder.declared
        if declared.local_cache:
            local_cache = str(Path(declared.local_cache).expanduser().absolute())
            declared = dataclasses.replace(declared, local_cache=local_cache)
        return reopen, (ForeignReader, self.digest, self.folder.path, declared)


@contextlib.contextmanager
def explaining_lack_of_memory(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise SpeccacheError(
            f"There is too little memory to read {what}, which says nothing about its bytes. Free "
            "some memory or raise the limit (ulimit -v), and try again."
        ) from None


def require_declared_layers(reader: Reader, declared: Declared) -> None:
    held = next((field.layers for field in reader.fields if field.name == "aux_hidden"), None)
    if declared.source_layers not in (None, held):
        raise UsageError(
            f"{reader.name} holds {f'the layers {spell_layers(held)}' if held else 'no layers'}, "
            f"not {spell_layers(declared.source_layers or ())}. Leave out --source-layers; "
            "--layers selects."
        )


def _stored_names(outputs: Mapping[str, Output]) -> set[str]:
    names = {column.field.name for column in all_columns(outputs)}
    return names - {"input_ids", "loss_mask"}


def _slots(stored: Mapping[str, torch.Tensor], output: Output) -> Iterator[torch.Tensor]:
    for column in output.columns:
        values, layers = stored[column.field.name], column.field.layers
        yield values[:, layers.index(column.layer)] if layers else values
