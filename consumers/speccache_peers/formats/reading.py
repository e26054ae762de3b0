"""Helpers that the readers of several formats share."""

import contextlib
import errno
import itertools
import json
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
import pydantic
import torch

from speccache import Field, NotACacheError, UsageError
from speccache.plugin import DamagedFileError, ForeignFolder, Problem, UnusableCacheError, open_text
from speccache_peers.layouts.layers import Layer

FloatType = Literal["bfloat16", "float16", "float32"]
FLOAT_TYPES: dict[torch.dtype, FloatType] = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float32: "float32",
}
_MAX_DOCUMENT_CHARACTERS = 1 << 26
_MAX_TRIES = 64
#: A format is recognised by at most this many of a folder's files.
PROBED_FILES = 20
_VOCABULARY_FILE = re.compile(r"(.*/)?((d2t|t2d)(-[0-9]+)?\.(pt|npy)|vocab_mapping\.pt)")
# These pydantic errors mean a document of another tool or version, and not a corrupt value.
_OTHER_SCHEMA = ("missing", "literal_error", "model_type")

Result = TypeVar("Result")
Document = TypeVar("Document", bound=pydantic.BaseModel)


class UnknownKindError(DamagedFileError):
    """An intact file whose contents do not match the format.

    Among samples that can be read it is one bad sample. Otherwise the folder is of another format.
    """

    def __init__(self, file: str, cause: str) -> None:
        super().__init__(file, f"is not recognised: it {cause}")


def not_recognised(folder: ForeignFolder, error: UnknownKindError) -> NotACacheError:
    return NotACacheError(
        f"{folder.name}/{error.file} {error.cause}. The file can be read, but it is of a tool or a "
        "version that speccache does not know. Check the path and --from, or capture the same "
        "data with `speccache capture`."
    )


def is_system_error(error: BaseException) -> bool:
    """Whether a read failed because of the machine, and not because the file is corrupt.

    Parsers raise OSError for bad bytes too, but without an errno.
    """
    if isinstance(error, OSError):
        return error.errno not in (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
    return isinstance(error, MemoryError)


@contextlib.contextmanager
def arrow_errors(file: str, cause: str) -> Iterator[None]:
    """Report what pyarrow raises for corrupt bytes as damage to `file`."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if is_system_error(error) or isinstance(error, FileNotFoundError):
            raise
        raise DamagedFileError(file, f"{cause} ({str(error).strip()})") from None


def require_file(folder: Path, name: str) -> Path:
    """Unlike `Path.is_file`, this never takes a file that cannot be reached for a missing one."""
    try:
        if stat.S_ISREG((folder / name).stat().st_mode):
            return folder / name
    except (FileNotFoundError, NotADirectoryError):
        pass
    raise DamagedFileError(name, "is missing")


def first_files(folder: ForeignFolder, *suffixes: str) -> list[str]:
    return [name for name in folder.glance if name.endswith(suffixes)][:PROBED_FILES]


def vocabulary_files(folder: ForeignFolder) -> list[str]:
    return sorted(filter(_VOCABULARY_FILE.fullmatch, folder.glance))


def numeric_columns(schema: Any) -> set[str]:
    """Name the columns of an Arrow schema that hold numbers, or lists of them to any depth."""

    def is_numeric(kind: Any) -> bool:
        children = [kind.field(number).type for number in range(kind.num_fields)]
        return pa.types.is_primitive(kind) or any(map(is_numeric, children))

    return {field.name for field in schema if is_numeric(field.type)}


def read_document(
    folder: ForeignFolder, name: str, kind: type[Document], parse: Callable[[str], Any] = json.loads
) -> Document:
    try:
        with require_file(folder.path, name).open("rb") as file:
            text = open_text(file).read(_MAX_DOCUMENT_CHARACTERS)
        return kind.model_validate(parse(text))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"])) or "its content"
        cause = f"does not fit the format ({location}: {first['msg']})"
        if first["type"] in _OTHER_SCHEMA:
            raise not_recognised(folder, UnknownKindError(name, cause)) from None
        raise DamagedFileError(name, cause) from None
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(name, f"cannot be parsed ({error})") from None


def starts_with_any_of(path: Path, *words: bytes) -> bool:
    """Whether one of these words occurs in the file's first 64 KiB."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return any(word in start for word in words)


def require_files(folder: ForeignFolder, found: Sequence[str] | bool, what: str) -> None:
    if not found:
        raise NotACacheError(f"{folder.name} holds no {what}. Check the path and --from.")


def first_readable(folder: ForeignFolder, count: int, read: Callable[[int], Result]) -> Result:
    """Read a sample that shows the cache's shapes. A damaged one must not hide the others."""
    problems, unknown = [], None
    for sample in range(0, count, -(-count // _MAX_TRIES)):
        try:
            return read(sample)
        except UnknownKindError as error:
            unknown = unknown or error
        except DamagedFileError as error:
            problems.append(Problem(error.file, error.cause))
    if unknown:
        raise not_recognised(folder, unknown)
    raise UnusableCacheError(
        f"None of the {len(problems)} samples tried in {folder.name} can be read. The first: "
        f"{problems[0]}. Restore the files, or check --from.",
        problems,
    )


def declared_layers(folder: ForeignFolder, count: int | None, advice: str) -> tuple[Layer, ...]:
    """Return the layers that the user declared, which must be `count` if the files tell that."""
    layers = folder.declared.source_layers
    holds = "layers" if count is None else f"{count} layers"
    if layers is None:
        raise UsageError(
            f"{folder.name} does not record which {holds} it holds. Give them in the files' order "
            "as --source-layers (source_layers= in Python), where layer i is the output of decoder "
            f"layer i, from 0. {advice}"
        )
    if count not in (None, len(layers)):
        raise UsageError(
            f"{folder.name} holds {holds}, and --source-layers names {len(layers)}. Name all that "
            f"it holds; --layers selects among them. {advice}"
        )
    return layers


def hidden_fields(
    dtype: FloatType, width: int, layers: Sequence[Layer], last: str | None
) -> list[Field]:
    """Return `aux_hidden`, if there are layers, and the field named `last`."""
    if "final" in layers and last != "last_hidden":
        raise UsageError(
            "--source-layers names final, the state after the final norm, which this cache does "
            "not hold. Before the norm, that state is the last layer: give its number."
        )
    try:
        aux = (
            [Field(name="aux_hidden", dtype=dtype, shape=(width,), layers=tuple(layers))]
            if layers
            else []
        )
        return aux + ([Field(name=last, dtype=dtype, shape=(width,))] if last else [])
    except pydantic.ValidationError as error:
        raise UsageError(
            f"No cache can hold states that are {width} wide, with the layers {list(layers)}: "
            f"{error.errors()[0]['msg']}. Check the path and --source-layers."
        ) from None


def topk_fields(width: int, attributes: dict[str, Any]) -> list[Field]:
    return [
        Field(name="topk_ids", dtype="uint32", shape=(width,)),
        Field(name="topk_logprobs", dtype="float32", shape=(width,), attributes=attributes),
    ]


def float_type(file: str, states: torch.Tensor) -> FloatType:
    if states.dtype not in FLOAT_TYPES:
        raise UnknownKindError(file, f"has {states.dtype} states, not bf16, fp16 or fp32")
    return FLOAT_TYPES[states.dtype]


def token_fields(
    file: str, ids: torch.Tensor, mask: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    """Return copies of stored ids and a mask in our dtypes. No mask supervises every token."""
    if ids.dim() != 1 or ids.is_floating_point() or ids.is_complex():
        raise UnknownKindError(
            file, f"has input_ids of {ids.dtype} {list(ids.shape)}, not integers [T]"
        )
    if mask is None:
        mask = torch.ones(len(ids), dtype=torch.bool, device="cpu")
    if mask.shape != ids.shape:
        raise DamagedFileError(file, f"has {len(ids)} tokens, and a mask of {list(mask.shape)}")
    if not torch.equal(mask.bool().to(mask.dtype), mask):
        raise DamagedFileError(file, "has a loss mask that is neither 0 nor 1")
    return {
        "input_ids": ids.to(torch.int64, copy=True),
        "loss_mask": mask.to(torch.bool, copy=True),
    }


def unpadded_length(tokens: dict[str, torch.Tensor], pad_id: int) -> int:
    """Count the tokens before a trailing run of unsupervised pad ids."""
    real = np.flatnonzero((tokens["input_ids"].numpy() != pad_id) | tokens["loss_mask"].numpy())
    return int(real[-1]) + 1 if len(real) else 0


def split_layers(file: str, flat: torch.Tensor, count: int) -> torch.Tensor:
    """Turn concatenated layers, [T, L * H], into [T, L, H]."""
    if flat.dim() != 2 or flat.shape[1] % count:
        raise DamagedFileError(
            file, f"has states of {list(flat.shape)}, which are no {count} layers"
        )
    return flat.reshape(len(flat), count, flat.shape[1] // count)


def gaps(numbers: Iterable[int], stop: int = 0) -> Iterator[tuple[int, int]]:
    """Yield the first and last of each run of numbers, from 0 and up to `stop`, that is absent."""
    for before, after in itertools.pairwise([-1, *sorted(set(numbers)), stop]):
        if after - before > 1:
            yield before + 1, after - 1


def gap_problem(file: str, first: int, last: int) -> Problem:
    more = f", as are the {last - first:,} after it" if last > first else ""
    return Problem(file, f"is missing{more}: a gap in the samples' numbers")
