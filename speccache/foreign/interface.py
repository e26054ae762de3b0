"""What a plug-in gives the core, so that it can read another tool's format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from speccache.errors import Problem
from speccache.foreign.folder import ForeignFolder
from speccache.format.fields import Field
from speccache.format.target import HeadInfo, TargetInfo, TokenizerInfo

if TYPE_CHECKING:
    import torch

    from speccache.reading.head import Head

# An Export reads a Dataset, which lies above this layer.
AnyExport = TypeVar("AnyExport")


class ForeignCache(ABC):
    """Another tool's cache, in our fields. Its constructor should read little. Threads share it."""

    #: What a sample has beside `input_ids` and `loss_mask`.
    fields: Sequence[Field]
    #: Each sample's id.
    ids: Sequence[str]
    #: All files that decide the samples, by their relative paths.
    files: Sequence[str]
    sources: Sequence[str] | None = None
    #: Each sample's tokens, if the format has an index of them.
    lengths: NDArray[np.int64] | None = None
    target: TargetInfo | None = None
    tokenizer: TokenizerInfo | None = None
    head: HeadInfo | None = None
    #: Names and paths, for people. "model" is the target's name.
    origin: Mapping[str, str] = {}
    #: What the files say of how they were made, under the names of a capture's identity.
    identity: Mapping[str, JsonValue] = {}
    #: Files with tensors that belong to no sample, such as a draft's vocabulary. `convert` warns.
    unread_files: Sequence[str] = ()
    #: Why too much is lost to serve the rest. `validate` and `inspect` go on.
    refusal: str | None = None
    #: Whether neighbouring samples share the cost of a read, so that one thread should scan them.
    prefers_order: bool = False

    def __init__(self, folder: ForeignFolder) -> None:
        self.folder = folder
        #: What is in the folder, or should be, and is not among the samples: gaps, bad records.
        self.omissions: list[Problem] = []
        #: What the user should know before trusting the samples.
        self.warnings: list[str] = []
        #: The keys of stored tensors that no field holds. `read` adds those that it meets.
        self.unread: set[str] = set()

    @abstractmethod
    def file_of(self, sample: int) -> str:
        """Name the file that holds a sample."""

    @abstractmethod
    def read(
        self, sample: int, names: Collection[str], tokens: slice
    ) -> Mapping[str, "torch.Tensor"]:
        """Return `input_ids`, `loss_mask` and at least these fields, unshifted and unpadded.

        The tensors are the caller's to change. Damage raises DamagedFileError.
        """

    def read_head(self) -> "Head":
        """Return the target's embedding and LM head. Called only if `head` is set."""
        raise NotImplementedError(f"{type(self).__name__} sets head, but defines no read_head().")


@dataclass(frozen=True)
class ForeignFormat(Generic[AnyExport]):
    """A name for `--from` and `--to`. An entry point of `speccache.formats` is a list of these.

    Attributes:
        open: Opens a folder of this format, or says why it cannot.
        export: The subclass of `Export` that writes one.
        recognizes: Whether a folder, even a damaged one, is of this format. None for a variant
            that only `--from` chooses.
    """

    name: str
    open: Callable[[ForeignFolder], ForeignCache]
    export: type[AnyExport] | None = None
    recognizes: Callable[[ForeignFolder], bool] | None = None
