"""Gives the value checks a few rows of any cache, as float32 and int64. Ours skip torch."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from speccache.errors import UsageError
from speccache.foreign.declared import Declared
from speccache.foreign.finding import is_foreign
from speccache.format.fields import Layer, columns_of
from speccache.format.values import to_float32
from speccache.reading.cache import Cache
from speccache.reading.codec_errors import codec_errors, unsupervised_error
from speccache.reading.head_arrays import Array, HeadArrays
from speccache.reading.identity import joint_identity
from speccache.reading.reader import Reader
from speccache.reading.selection import Output
from speccache.reporting import Reporter
from speccache.threads import require_spare_memory

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from speccache.dataset import Dataset

#: Values by column, a row for each token: floats as float32, integers as int64.
Rows = dict[str, Array]
TOKEN_FIELDS = ("input_ids", "loss_mask")


class Samples:
    def __init__(self, reader: Reader) -> None:
        _allocate_blas_buffers()
        self.reader = reader
        self.name, self.manifest = reader.name, reader.manifest
        self.lengths, self.supervised = reader.lengths(), reader.supervised_counts()
        self.columns = columns_of(reader.fields)
        #: Samples that are known to be damaged, which the checks skip.
        self.skipped: Collection[int] = ()
        #: The columns of hidden states.
        self.states = [name for name, column in self.columns.items() if column.hidden]
        self._outputs = {
            name: Output(column.field.model_copy(update={"layers": None}), (column,))
            for name, column in self.columns.items()
        }

    def read(
        self, number: int, names: Collection[str], start: int = 0, stop: int | None = None
    ) -> Rows:
        outputs = {name: self._outputs[name] for name in names}
        rows = self.reader.read(number, outputs, slice(start, stop))
        for name, values in rows.items():
            field = outputs[name].field
            if field.kind == "float":
                rows[name] = to_float32(field, values)
            else:
                rows[name] = values.astype(bool if field.kind == "bool" else np.int64)
        return rows

    @cached_property
    def sources(self) -> Sequence[str]:
        return self.reader.sources()

    @contextlib.contextmanager
    def head(self, *, verified: bool = False) -> Iterator[HeadArrays | None]:
        """`verified` says that the weights have just passed their checksum."""
        if self.manifest.head is None:
            yield None
        elif isinstance(cache := self.reader, Cache):
            with cache.open_weights(verify=not verified) as arrays:
                yield HeadArrays(self.manifest.head, arrays)
        else:
            yield self._foreign_head

    @cached_property
    def _foreign_head(self) -> HeadArrays:
        from speccache.reading.head import to_arrays

        return to_arrays(self.reader.read_head())

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def layers(self) -> tuple[Layer, ...]:
        aux = self.manifest.field("aux_hidden")
        return (aux.layers or ()) if aux else ()

    @property
    def width(self) -> int | None:
        target = self.manifest.target
        widths = (self.columns[name].field.width for name in self.states)
        return next(widths, target.hidden_size if target else None)

    @property
    def has_final_state(self) -> bool:
        head = self.manifest.head
        derived = "last_hidden_prenorm" in self.columns and bool(head and head.norm)
        return derived or "last_hidden" in self.columns

    @cached_property
    def dtype(self) -> str:
        """The dtype of the forward, or the coarsest that it may have been."""
        stated = joint_identity(self.manifest).get("dtype")
        dtype = next((self.columns[name].field.dtype for name in self.states), stated)
        return str(dtype) if dtype in ("float16", "float32") else "bfloat16"

    @property
    def vocabulary(self) -> int | None:
        """How many logits are of real tokens."""
        return self.manifest.tokenizer.size if self.manifest.tokenizer else None

    @property
    def topk_attributes(self) -> Mapping[str, Any]:
        field = self.manifest.field("topk_logprobs")
        return field.attributes if field else {}

    def codec_error(self, name: str) -> float:
        """Return the mean relative error that lossy codecs have left in a column's rows."""
        return self._codec_errors.get(name, 0.0)

    @cached_property
    def _codec_errors(self) -> dict[str, float]:
        return codec_errors(self.manifest)

    def unsupervised_error(self, name: str) -> float:
        """Return the further error that codecs have left in a column's unsupervised rows."""
        return self._unsupervised_error if name.startswith("last_hidden") else 0.0

    @cached_property
    def _unsupervised_error(self) -> float:
        return unsupervised_error(self.manifest) if self.manifest.coarse_unsupervised else 0.0

    def fine_rows(self, rows: Rows, name: str = "last_hidden") -> Array:
        """Mark the rows of a column that are sure to have no more than `codec_error`."""
        mask = rows["loss_mask"]
        return mask if self.unsupervised_error(name) else np.ones_like(mask)

    def spread(self, most: int) -> list[int]:
        intact = np.delete(np.arange(len(self)), list(self.skipped))
        return [int(intact[n]) for n in spread(len(intact), most)]

    def column(self, number: int, name: str) -> Array:
        return self.read(number, [name])[name]


def open_samples(
    cache: "Dataset | str | os.PathLike[str]", declared: Declared | None = None
) -> Samples:
    if not isinstance(cache, str | os.PathLike):
        return Samples(cache._reader)
    declared = declared or Declared()
    if not is_foreign(cache, declared):
        return Samples(Cache(cache))
    from speccache.foreign.reader import ForeignReader

    return Samples(ForeignReader(cache, declared, _Quiet()))


class _Quiet(Reporter):
    """Drops the warnings about another tool's cache, since `validate` and `inspect` list them."""

    def warn(self, message: str) -> None:
        pass


def _allocate_blas_buffers() -> None:
    """OpenBLAS allocates at its first product, and if it cannot, exits with our code for damage."""
    require_spare_memory()
    square = np.zeros((256, 256), np.float32)
    np.matmul(square, square)


def spread(count: int, most: int) -> list[int]:
    """Return up to `most` numbers below `count`, evenly apart, with the first and the last."""
    return [round(point) for point in np.linspace(0, count - 1, min(count, most))]


def load_tokenizer(text: str, name: str) -> "Tokenizer":
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(
            f"{name} cannot be loaded ({error}). If it is whole, upgrade the package tokenizers."
        ) from None
