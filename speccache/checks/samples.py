"""A cache as the checks of meaning read it: a few rows at a time, as plain numbers."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from speccache.checks.head_arrays import Array, HeadArrays
from speccache.errors import Problem, UsageError
from speccache.format.codec import EARLIER_CODECS, Codec
from speccache.format.documents import Manifest
from speccache.format.fields import HIDDEN_FIELDS, Layer, columns_of
from speccache.reading.identity import joint_identity
from speccache.threads import require_spare_memory

if TYPE_CHECKING:
    from tokenizers import Tokenizer

#: Values by column, a row for each token: floats as float32, integers as int64.
Rows = dict[str, Array]
TOKEN_FIELDS = ("input_ids", "loss_mask")


class Samples(ABC):
    def __init__(self, name: str, manifest: Manifest, lengths: Array, supervised: Array) -> None:
        _allocate_blas_buffers()
        self.name = name
        self.manifest = manifest
        self.lengths = lengths
        self.supervised = supervised
        self.columns = columns = columns_of(manifest.fields)
        #: Samples that are known to be damaged, and tell nothing of the others.
        self.avoided: Collection[int] = ()
        #: The columns of hidden states.
        self.states = [name for name in columns if columns[name].field.name in HIDDEN_FIELDS]

    @abstractmethod
    def read(
        self, number: int, names: Collection[str], start: int = 0, stop: int | None = None
    ) -> Rows: ...

    @abstractmethod
    def sample_id(self, number: int) -> str: ...

    @abstractmethod
    def attributes(self, number: int) -> dict[str, Any]: ...

    @abstractmethod
    def file_of(self, number: int) -> str: ...

    @property
    @abstractmethod
    def sources(self) -> Sequence[str]: ...

    @abstractmethod
    def tokenizer_json(self) -> str | None: ...

    @abstractmethod
    def head(
        self, *, verified: bool = False
    ) -> contextlib.AbstractContextManager[HeadArrays | None]:
        """`verified` says that its file has just passed its checksum, which reads all of it."""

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
        """The forward's, or the coarsest that it may have been."""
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
        errors = dict.fromkeys(self.states, 0.0)
        # The worst shard's, since a merged cache may mix codecs.
        for shard in self.manifest.shards:
            for name, error in shard.row_errors.items():
                errors[name] = max(errors.get(name, 0.0), error.mean)
        # What a cache was converted from has left no measure, only its codec's aim.
        earlier = 0.0
        for plan in self.manifest.plans:
            names = plan.identity.get(EARLIER_CODECS)
            with contextlib.suppress(UsageError):
                aims = [Codec.parse(str(n)).error for n in names] if isinstance(names, list) else []
                earlier = max(earlier, sum(aims))
        return {name: error + earlier for name, error in errors.items()}

    def spread(self, most: int) -> list[int]:
        sound = np.delete(np.arange(len(self)), list(self.avoided))
        return [int(sound[place]) for place in spread(len(sound), most)]

    def column(self, number: int, name: str) -> Array:
        return self.read(number, [name])[name]

    def label(self, number: int) -> str:
        return f"sample {number} ({self.sample_id(number)!r})"

    def problem(self, cause: str, number: int) -> Problem:
        return Problem(self.file_of(number), cause, number, self.sample_id(number), in_values=True)


def _allocate_blas_buffers() -> None:
    """OpenBLAS allocates at its first product, and if it cannot, exits with our code for damage."""
    require_spare_memory()
    square = np.zeros((256, 256), np.float32)
    np.matmul(square, square)


def spread(count: int, most: int) -> list[int]:
    """Return up to `most` numbers below `count`, evenly apart, with the first and the last."""
    return [round(place) for place in np.linspace(0, count - 1, min(count, most))]


def load_tokenizer(text: str, name: str) -> "Tokenizer":
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(
            f"{name} cannot be loaded ({error}). If it is whole, upgrade the package tokenizers."
        ) from None
