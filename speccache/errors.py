"""Every error that speccache raises on purpose. A message names the cause and a remedy."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

#: The `file` of a problem that lies in no one file.
WHOLE_CACHE = "."
MORE_MEMORY = "Free some memory, or raise the job's limit (ulimit -v)"
_REMEDIES: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Make room"),
    **dict.fromkeys(
        (errno.EACCES, errno.EROFS), "Choose another location or get access to this one"
    ),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Raise the limit on open files (ulimit -n)"),
    errno.ENOMEM: MORE_MEMORY,
}


def remedy_for(error: OSError) -> str:
    return _REMEDIES.get(error.errno, "Fix that")


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a cache. `validate` lists these, and does not raise."""

    file: str
    cause: str
    #: The sample's number in the cache, where that is known.
    sample: int | None = None
    sample_id: str | None = None
    _: KW_ONLY
    #: Whether the bytes are as written, and their values are what is wrong.
    in_values: bool = False

    def __str__(self) -> str:
        number = "" if self.sample is None else f"{self.sample} "
        sample = "" if self.sample_id is None else f"sample {number}({self.sample_id!r}): "
        file = "" if self.file == WHOLE_CACHE else f"{self.file}: "
        return f"{file}{sample}{self.cause}"


class SpeccacheError(Exception):
    """Base class. `exit_code` is what the command line exits with."""

    exit_code = 2


class UsageError(SpeccacheError, ValueError):
    """A setting, an argument or an input file is wrong."""


class CaptureError(SpeccacheError, RuntimeError):
    """A capture had to stop. What it published stays, and a rerun resumes from there."""


class OutOfMemoryError(CaptureError):
    """A producer's device has too little memory for the model or for its forwards."""


class StorageError(SpeccacheError, OSError):
    """The storage refuses, fails, or cannot be reached. That says nothing about the cache."""


class ResourceError(SpeccacheError, MemoryError, RuntimeError):
    """The machine has no memory or threads to spare. That says nothing about the cache."""


class NotACacheError(SpeccacheError, FileNotFoundError):
    """The path holds no cache."""


class UnsupportedCacheError(SpeccacheError):
    """The cache needs a newer reader."""


class PreflightError(SpeccacheError):
    """A check failed before the first forward."""

    exit_code = 1


class IdentityError(PreflightError):
    """The folder holds a cache of other data, settings or weights."""

    def __init__(self, *args: object, differences: Sequence[str] = ()) -> None:
        super().__init__(*args)
        #: One line for each thing that differs, without the remedy.
        self.differences = differences


class IncompleteCacheError(SpeccacheError):
    """The cache has no manifest: its capture has not finished."""

    exit_code = 1


class RejectedSampleError(SpeccacheError, LookupError):
    """A followed capture planned this sample, and then rejected it at its forward."""


class DamagedCacheError(SpeccacheError):
    """A file of the cache is not what its writer published."""

    exit_code = 1


class DamagedFileError(DamagedCacheError):
    """Corruption in a known file, before a caller has added the remedy that fits its task."""

    def __init__(self, file: str, cause: str) -> None:
        super().__init__(file, cause)
        self.file = file
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"


class UnusableCacheError(DamagedCacheError):
    """Damage that leaves no sample to serve. `validate` lists its problems."""

    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = problems or [Problem(WHOLE_CACHE, message.rstrip("."))]


@contextlib.contextmanager
def explaining_stops(work: str) -> Iterator[None]:
    """Turn an OSError during a write into a CaptureError that says how to resume.

    `work` begins the message, as in "The merge into cache".
    """
    try:
        yield
    except OSError as error:
        if isinstance(error, SpeccacheError):
            raise
        raise CaptureError(
            f"{work} stopped: {error}. What was published is safe. Fix that, and run the same "
            "command again: it resumes."
        ) from error
