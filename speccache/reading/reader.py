"""What a Dataset reads through: a cache of ours, or another tool's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from speccache.codecs.device import CodeRows
from speccache.format.documents import Manifest
from speccache.format.fields import Field
from speccache.format.target import HeadInfo
from speccache.reading.head import Head
from speccache.reading.selection import Output
from speccache.reading.tensors import to_tensor
from speccache.reading.work_stealing import Share


class Reader(ABC):
    """It pickles as the way to open it again. A slot that needs the norm is left without it."""

    #: The cache as the user named it.
    name: str
    format: str
    fields: tuple[Field, ...]
    head: HeadInfo | None

    @property
    @abstractmethod
    def manifest(self) -> Manifest: ...

    @property
    @abstractmethod
    def digest(self) -> str: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def lengths(self) -> NDArray[np.int64]: ...

    @abstractmethod
    def supervised_counts(self) -> NDArray[np.int64]: ...

    @abstractmethod
    def ids(self) -> tuple[str, ...]: ...

    @abstractmethod
    def sources(self) -> tuple[str, ...]: ...

    @abstractmethod
    def read(
        self, index: int, outputs: Mapping[str, Output], tokens: slice
    ) -> dict[str, torch.Tensor]: ...

    @abstractmethod
    def read_into(
        self,
        index: int,
        outputs: Mapping[str, Output],
        targets: Mapping[str, NDArray[Any]],
        share: Share,
    ) -> None: ...

    @abstractmethod
    def read_head(self, *, norm_only: bool = False) -> Head: ...

    @property
    def has_codes(self) -> bool:
        """Whether `read_codes` can give the hidden states."""
        return False

    def read_codes(
        self, index: int, outputs: Mapping[str, Output], targets: Mapping[str, CodeRows]
    ) -> None:
        raise NotImplementedError

    def attributes(self, index: int) -> dict[str, Any]:
        return {}

    def target_config(self) -> str | None:
        return None

    def tokenizer_json(self) -> str | None:
        return None


def no_rows(field: Field) -> torch.Tensor:
    """Return a tensor of no tokens, which shows the dtype and shape in which a field is read."""
    slots = [len(field.layers)] if field.layers else []
    return to_tensor(field, np.empty((0, *slots, *field.shape), field.carrier))
