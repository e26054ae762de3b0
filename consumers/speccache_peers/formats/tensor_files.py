"""safetensors files, read by the row and written as a stream."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import torch

from speccache import StorageError
from speccache.plugin import DamagedFileError
from speccache_peers.formats.reading import UnknownKindError, require_file
from speccache_peers.formats.writing import write_tensor

_DTYPES = {
    torch.int64: "I64",
    torch.int32: "I32",
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
}
_ROWS_AT_ONCE = 4096

Shapes = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]


@contextlib.contextmanager
def open_tensors(folder: Path, name: str, *keys: str) -> Iterator[Any]:
    """Open a file that has these keys. Its tensors may be views of a map: clone what is kept."""
    path = require_file(folder, name)
    # The library calls any file that it cannot open missing.
    path.open("rb").close()
    try:
        try:
            opened = safetensors.safe_open(path, "pt")
        except (FileNotFoundError, RuntimeError) as error:
            raise StorageError(
                f"Could not map {path} ({error}). Check the limits on open files and memory "
                "(ulimit -n and -v), and try again."
            ) from None
        with opened as file:
            if not set(keys) <= set(found := file.keys()):
                raise UnknownKindError(name, f"has the keys {', '.join(found[:8])}")
            yield file
    except safetensors.SafetensorError as error:
        raise DamagedFileError(name, f"is truncated or damaged ({error})") from None


class TensorWriter:
    """Fills a file in any order. What is not written is zero, and on most disks takes no room."""

    def __init__(
        self, stream: BinaryIO, shapes: Shapes, metadata: dict[str, str] | None = None
    ) -> None:
        header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        end = 0
        # Widest first, so that every tensor is aligned.
        for name, (dtype, shape) in sorted(shapes.items(), key=lambda item: -item[1][0].itemsize):
            offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
            header[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        body = stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(body + end)
        self._stream, self._shapes = stream, shapes
        self._starts = {name: body + header[name]["data_offsets"][0] for name in shapes}

    def write(self, name: str, row: int, values: torch.Tensor) -> None:
        """Write values from the start of one row of a tensor's first dimension."""
        dtype, shape = self._shapes[name]
        self._stream.seek(self._starts[name] + row * math.prod(shape[1:]) * dtype.itemsize)
        for rows in values.split(_ROWS_AT_ONCE):
            write_tensor(self._stream, rows.to("cpu", dtype))


def write_tensors(
    tensors: Mapping[str, torch.Tensor], stream: BinaryIO, dtype: torch.dtype | None = None
) -> None:
    shapes = {name: (dtype or t.dtype, tuple(t.shape)) for name, t in tensors.items()}
    writer = TensorWriter(stream, shapes)
    for name, tensor in tensors.items():
        writer.write(name, 0, tensor)
