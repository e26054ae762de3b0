"""The interface through which a plug-in turns samples into some trainer's batch."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from speccache.dataset import Dataset, as_dataset
from speccache.entry_points import LAYOUTS, load_plugins
from speccache.errors import UsageError
from speccache.format.fields import FIELD_ALIASES
from speccache.loading.arguments import require_whole
from speccache.loading.collate import pad_rows, padding_value
from speccache.loading.packing import packed_filler
from speccache.reading.codec_errors import warn_of_coarse_logits


@dataclasses.dataclass(eq=False, kw_only=True)
class Layout(ABC):
    """A trainer's batch. Called with a list of samples, it is a collate function.

    A subclass is a keyword-only dataclass, whose own fields are its options. Its `__post_init__`
    calls `require` for each field that it reads, and refuses a dataset that it cannot serve.

    Attributes:
        name: What it is registered as.
        dataset: Where the samples come from; of several, the first.
        max_length: The most rows that a sample may take.
        max_tokens: The length of a packed row.
        longest: The length of the longest sample that may come.
    """

    #: Whether samples lie end to end in one row, and not in a row each.
    packed: ClassVar[bool] = False
    #: How many tokens past `max_length` it needs of a sample, such as for the last label.
    lookahead: ClassVar[int] = 0

    name: str
    dataset: Dataset
    max_length: int | None
    max_tokens: int | None
    longest: int
    fields: list[str] = dataclasses.field(
        init=False, default_factory=lambda: ["input_ids", "loss_mask"]
    )

    @property
    def min_width(self) -> int:
        """Rows come to `arrange` padded to at least this many tokens."""
        return 0

    @abstractmethod
    def arrange(self, rows: dict[str, torch.Tensor], lengths: list[int]) -> dict[str, torch.Tensor]:
        """Return the batch's tensors, `input_ids` among them. It runs in threads, on the CPU.

        `rows` has `fields`, padded as by `collate` or `pack`, and may be written to.
        """

    def finish(self, batch: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Complete a batch on its device: nest it, add plain values, or do heavy arithmetic."""
        return batch

    def require(self, *fields: str) -> None:
        """Read these fields, or say which of them the dataset lacks."""
        if lacking := [name for name in fields if name not in self.dataset.fields]:
            aliases = [short for short, names in FIELD_ALIASES.items() if set(names) & set(lacking)]
            words = ",".join(aliases or lacking)
            held = self.dataset.select().fields
            if set(lacking) <= set(held):
                cause = f"this Dataset was opened without. Add {words} to its `fields`."
            elif set(lacking) - set(held) == {"last_hidden"} and "last_hidden_prenorm" in held:
                cause = (
                    "this Dataset lacks: its final state is from before the norm. `speccache "
                    "convert` with --model makes a copy that has the norm."
                )
            else:
                cause = (
                    f"this Dataset lacks: it has {', '.join(self.dataset.fields)}. Open one that "
                    f"was captured with {words} among its --fields, and leave out `fields`."
                )
            raise self.refusal(f"needs {' and '.join(lacking)}, which {cause}")
        if {"last_hidden", "last_hidden_prenorm"} & {*fields}:
            warn_of_coarse_logits(self.dataset.manifest, repr(self.dataset))
        self.fields += fields

    def select(self, dataset: Dataset) -> Dataset:
        """Return the dataset with only the fields that this layout reads."""
        return dataset.select(self.fields, dataset.layers if "aux_hidden" in self.fields else None)

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"The layout {self.name} {reason}")

    def __call__(self, samples: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, Any]:
        if isinstance(samples, Mapping) or not samples:
            raise self.refusal("takes a list of one or more samples, as a Dataset returns them.")
        if lacking := [name for name in self.fields if name not in samples[0]]:
            raise self.refusal(f"needs {lacking[0]} in each sample. Give it those of its Dataset.")
        stop = self.max_length and self.max_length + self.lookahead
        rows = {}
        for name in self.fields:
            parts = [sample[name][:stop] for sample in samples]
            rows[name] = (
                pad_rows([torch.cat(parts)], packed_filler(name, parts[0]), self.min_width)
                if self.packed
                else pad_rows(parts, padding_value(name), self.min_width)
            )
        lengths = [len(sample["input_ids"][:stop]) for sample in samples]
        return self.finish(self.arrange(rows, lengths))


def collate_for(
    dataset: Dataset, layout: str, *, max_length: int | None = None, **options: Any
) -> Layout:
    """Return a collate function that makes a trainer's batch of this dataset's samples.

    `max_length` cuts each sample, and is the length of the rows where the trainer has a fixed one.
    """
    if not isinstance(dataset := as_dataset(dataset), Dataset):
        raise UsageError('collate_for takes a Dataset and a name, as in (dataset, "deepspec").')
    require_whole(1, max_length=max_length)
    if not len(dataset):
        raise UsageError("The view has no sample. Give collate_for one that has some.")
    return make_layout(layout, dataset, int(dataset.lengths.max()), max_length, None, options)


def make_layout(
    name: str,
    dataset: Dataset,
    longest: int,
    max_length: int | None,
    max_tokens: int | None,
    options: Mapping[str, Any],
) -> Layout:
    kind = _find(name)
    common = {field.name for field in dataclasses.fields(Layout)}
    known = [f.name for f in dataclasses.fields(kind) if f.init and f.name not in common]
    if not isinstance(options, Mapping):
        raise UsageError(f"layout_options takes a dict; got {options!r}.")
    if unknown := [option for option in options if option not in known]:
        raise UsageError(
            f"The layout {name} has no option {unknown[0]!r}. It has: {', '.join(known) or 'none'}."
        )
    if max_tokens and not kind.packed:
        raise UsageError(
            f"The layout {name} has a row for each sample. Give batch_size, and no max_tokens."
        )
    row = (max_tokens or max_length) if kind.packed else None
    return kind(
        name=name,
        dataset=dataset,
        max_length=max_length and int(max_length),
        max_tokens=row and int(row),
        longest=longest,
        **options,
    )


def _find(name: str) -> type[Layout]:
    registries: list[Mapping[str, type[Layout]]] = [*load_plugins(LAYOUTS, "The set of layouts")]
    matches = [found[name] for found in registries if isinstance(name, str) and name in found]
    if len(matches) > 1:
        raise UsageError(f"Several packages register the layout {name}. Uninstall all but one.")
    if not matches:
        names = ", ".join(sorted(known for found in registries for known in found))
        raise UsageError(f"There is no layout {name!r}. Choose among: {names}.")
    return matches[0]
