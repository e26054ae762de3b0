"""The interface through which `Dataset`, `convert` and the checks read a cache of any format."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from speccache.errors import WHOLE_CACHE, DamagedCacheError, DamagedFileError, UsageError
from speccache.format.documents import Manifest
from speccache.format.fields import Field
from speccache.format.target import HeadInfo
from speccache.reading.selection import Output
from speccache.reading.work_stealing import Share
from speccache.storage.locations import is_url
from speccache.threads import ThreadPool

if TYPE_CHECKING:
    from speccache.codecs.device import CodeRows
    from speccache.reading.head import Head

_MOST_SAMPLES_PER_TASK = 256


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

    @abstractmethod
    def damage_error(self, error: DamagedFileError) -> DamagedCacheError:
        """Add the cache's name and a remedy to an error about one corrupt file."""

    @contextlib.contextmanager
    def explaining(self, sample: int | None = None) -> Iterator[None]:
        """Add the cache's name, the sample and a remedy to any DamagedFileError."""
        try:
            yield
        except DamagedFileError as error:
            if sample is not None:
                error = DamagedFileError(error.file, f"{self.label(sample)}: {error.cause}")
            raise self.damage_error(error) from None

    def label(self, index: int) -> str:
        return f"sample {index} ({self.sample_id(index)!r})"

    def read_codes(
        self, index: int, outputs: Mapping[str, Output], targets: Mapping[str, "CodeRows"]
    ) -> None:
        raise NotImplementedError

    @abstractmethod
    def read_tokens(self, index: int) -> tuple[NDArray[Any], NDArray[np.bool_], dict[str, Any]]:
        """Return a sample's token ids, loss mask and attributes."""

    def scan(
        self,
        hash_of: Callable[[int], int],
        samples: NDArray[np.int64],
        on_progress: Callable[[int], None] = lambda done: None,
    ) -> NDArray[np.uint64]:
        """Hash samples in threads, which at a URL mostly wait for their requests."""
        hashes, threads = np.empty(len(samples), np.uint64), 32 if is_url(self.name) else 2

        def fill(start: int) -> int:
            part = samples[start : start + step].tolist()
            hashes[start : start + step] = np.array([*map(hash_of, part)], np.uint64)
            return start + len(part)

        step = min(_MOST_SAMPLES_PER_TASK, len(samples) // threads + 1)
        with ThreadPool(threads) as pool:
            for done in pool.map(fill, range(0, len(samples), step)):
                on_progress(done)
        return hashes

    def plan_numbers(self) -> NDArray[np.int64]:
        """For each sample, which of a merged cache's captures wrote it."""
        return np.zeros(len(self), np.int64)

    def shard_numbers(self) -> NDArray[np.int64]:
        """For each sample, its shard's position in the manifest."""
        raise UsageError(
            f"shuffle_shards needs the shards of a speccache cache, and {self.name} is another "
            "tool's. Convert it, or leave out shuffle_shards."
        )

    def shard_of(self, index: int) -> str:
        return WHOLE_CACHE

    def attributes(self, index: int) -> dict[str, Any]:
        return {}

    def target_config(self) -> str | None:
        return None

    def tokenizer_json(self) -> str | None:
        return None


def reopen(kind: Callable[..., Reader], digest: str, path: object, *options: object) -> Reader:
    """Unpickle a reader, and check that its folder still holds the same cache."""
    reader = kind(path, *options)
    if reader.digest != digest:
        raise DamagedCacheError(f"{path} holds another cache now. Open it as a new Dataset.")
    return reader
