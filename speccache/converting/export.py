"""What a plug-in gives the core, so that it can write another tool's format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.dataset import Dataset
from speccache.errors import DamagedCacheError, PreflightError
from speccache.foreign.declared import spell_layers
from speccache.foreign.values import find_invalid_values, stored_columns
from speccache.format.fields import FIELD_ALIASES, Field, Layer, columns_of
from speccache.reading.folder import OURS
from speccache.reading.identity import joint_identity, joint_origin


@dataclass(frozen=True)
class Part:
    """One file of an export. Its stream can seek, and the file is published atomically."""

    path: str
    write: Callable[[BinaryIO], object]
    #: The tokens of the samples that it holds.
    tokens: int = 0


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `convert` that only exports read. None means that the user did not say."""

    pad_id: int | None = None
    model_name: str | None = None
    seq_length: int | None = None
    draft_vocab_size: int | None = None
    top_k: int | None = None


class ExportSource:
    """The chosen samples of a cache, numbered from 0."""

    def __init__(
        self, to: str, dataset: Dataset, samples: NDArray[np.int64], options: ExportOptions
    ) -> None:
        self.to = to
        self.options = options
        #: With the fields and layers that the user chose or, after `take`, that are exported.
        self.dataset = dataset
        self.manifest = dataset.manifest
        self.identity = joint_identity(self.manifest)
        self.origin = joint_origin(self.manifest)
        self.lengths = dataset.lengths[samples]
        self.supervised_counts = dataset.supervised_counts[samples]
        self.ids = [dataset.ids[number] for number in samples.tolist()]
        self.sources = [dataset.sources[number] for number in samples.tolist()]
        self.on_read: Callable[[int], None] = lambda tokens: None
        self._samples = samples
        self._tokens = dataset.select(())

    def __len__(self) -> int:
        return len(self._samples)

    def refuse(self, reason: str) -> PreflightError:
        """Return the error to raise. `reason` follows the format's name in the message."""
        return PreflightError(f"--to {self.to} {reason}")

    def take(self, *names: str, layers: Sequence[Layer] | None = None) -> None:
        """Export these fields alone, and these of the chosen layers, or refuse if one lacks."""
        for name in names:
            if name not in self.dataset.fields:
                raise self.refuse(f"needs {name}, {self._why_lacking(name)}")
        layers = (layers or self.dataset.layers) if "aux_hidden" in names else None
        self.dataset = self.dataset.select(names, layers)

    def field(self, name: str) -> Field:
        return self.dataset._outputs[name].field

    def tokens(self, sample: int) -> dict[str, torch.Tensor]:
        """Return only a sample's `input_ids` and `loss_mask`."""
        return self._tokens[self._samples[sample]]

    def read(self, sample: int) -> dict[str, torch.Tensor]:
        """Return a sample. One with NaN or dead states stops the export."""
        number = int(self._samples[sample])
        values = self.dataset[number]
        if self.dataset.format != OURS:
            fields = {name: self.field(name) for name in values}
            columns, manifest = columns_of(fields.values()), self.manifest
            stored = stored_columns(values, fields)
            for cause in find_invalid_values(stored, columns, manifest.target, manifest.tokenizer):
                raise DamagedCacheError(f"Sample {number} ({self.ids[sample]!r}) has {cause}.")
        self.on_read(len(values["input_ids"]))
        return values

    def _why_lacking(self, name: str) -> str:
        alias = next(alias for alias, names in FIELD_ALIASES.items() if name in names)
        held = self.dataset.select().fields
        if name in held:
            return f"which --fields leaves out. Add {alias}."
        if name == "last_hidden" and "last_hidden_prenorm" in held:
            return (
                "and this cache has the state before the final norm, but not the norm. "
                "Give the target as --model."
            )
        layers = f" (layers {spell_layers(self.dataset.layers)})" if self.dataset.layers else ""
        return (
            f"and this cache has only {', '.join(held)}{layers}. Capture with {alias} among "
            "--fields."
        )


class Export(ABC):
    """The constructor checks the source, calls its `take`, and writes nothing."""

    #: The members of ExportOptions, beside `pad_id`, that this format reads.
    options: ClassVar[tuple[str, ...]] = ()
    #: Which of "ids", "sources", "loss_mask" and "head" the format holds.
    keeps: ClassVar[tuple[str, ...]] = ("loss_mask",)

    def __init__(self, source: ExportSource) -> None:
        self.source = source
        #: What else is lost or changed.
        self.warnings: list[str] = []
        #: What was decided, and how the other tool must be set up.
        self.notes: list[str] = []
        #: Keywords with which `Dataset` reads the export back, where the files do not say.
        self.declared: dict[str, Any] = {}
        #: What the export will hold.
        self.samples = len(source)
        self.supervised_tokens = int(source.supervised_counts.sum())
        self.tokens = int(source.lengths.sum())

    @abstractmethod
    def parts(self) -> Iterator[Part]:
        """Yield the same files in every run, and last the one that marks the cache complete."""

    def planned_bytes(self) -> int:
        """About how much room the export takes."""
        fields = map(self.source.field, self.source.dataset.fields)
        row = sum(f.width * f.storage_dtype.itemsize * len(f.layers or [None]) for f in fields)
        return row * self.tokens
