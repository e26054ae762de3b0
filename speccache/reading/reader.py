"""The interface through which `Dataset`, `convert` and the checks read a cache of any format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from speccache.errors import WHOLE_CACHE
from speccache.format.documents import Manifest
from speccache.format.fields import Field
from speccache.format.target import HeadInfo
from speccache.reading.selection import Output
from speccache.reading.work_stealing import Share

if TYPE_CHECKING:
    from speccache.codecs.device import CodeRows
    from speccache.reading.head import Head


class Reader(ABC):
    """Gives samples as numpy arrays, with bfloat16 as uint16, and never applies the final norm.

    A pickled reader opens its cache again.
    """

    #: The cache as the user named it.
    name: str
    format: str
    fields: tuple[Field, ...]
    head: HeadInfo | None
    manifest: Manifest
    digest: str
    #: Whether `read_codes` can give the hidden states.
    has_codes = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def lengths(self) -> NDArray[np.int64]: ...

    @abstractmethod
    def supervised_counts(self) -> NDArray[np.int64]: ...

    @abstractmethod
    def ids(self) -> tuple[str, ...]: ...

    @abstractmethod
    def sample_id(self, index: int) -> str: ...

    @abstractmethod
    def sources(self) -> tuple[str, ...]: ...

    @abstractmethod
    def read(
        self, index: int, outputs: Mapping[str, Output], tokens: slice
    ) -> dict[str, NDArray[Any]]: ...

    @abstractmethod
    def read_into(
        self,
        index: int,
        outputs: Mapping[str, Output],
        targets: Mapping[str, NDArray[Any]],
        share: Share,
    ) -> None: ...

    @abstractmethod
    def read_head(self, *, norm_only: bool = False) -> "Head": ...

    def read_codes(
        self, index: int, outputs: Mapping[str, Output], targets: Mapping[str, "CodeRows"]
    ) -> None:
        raise NotImplementedError

    def shard_of(self, index: int) -> str:
        return WHOLE_CACHE

    def attributes(self, index: int) -> dict[str, Any]:
        return {}

    def target_config(self) -> str | None:
        return None

    def tokenizer_json(self) -> str | None:
        return None
