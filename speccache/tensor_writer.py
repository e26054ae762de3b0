"""Writes safetensors files as a stream.

The safetensors library needs all tensors in host memory at once, cannot write to a stream, and
orders the tensors and the metadata in other ways, which would change the bytes of our files.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch

_DTYPES = {
    torch.int64: "I64",
    torch.int32: "I32",
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
}
_ROWS_AT_ONCE = 4096


class TensorWriter:
    """Writes a safetensors header into an empty stream, and then takes rows in any order.

    To leave rows unwritten, which makes them zero, call `stream.truncate(writer.file_bytes)`.
    """

    def __init__(
        self,
        stream: BinaryIO,
        shapes: Mapping[str, tuple[torch.dtype, tuple[int, ...]]],
        metadata: dict[str, str] | None = None,
    ) -> None:
        # Widest first, so that every tensor is aligned.
        self._shapes = dict(sorted(shapes.items(), key=lambda item: -item[1][0].itemsize))
        header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        end = 0
        for name, (dtype, shape) in self._shapes.items():
            offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
            header[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        body = stream.write(len(text).to_bytes(8, "little") + text)
        self._stream = stream
        self._starts = {name: body + header[name]["data_offsets"][0] for name in shapes}
        self.file_bytes: int = body + end

    def write(self, name: str, row: int, values: torch.Tensor) -> None:
        """Write values from the start of one row of a tensor's first dimension."""
        dtype, shape = self._shapes[name]
        self._stream.seek(self._starts[name] + row * math.prod(shape[1:]) * dtype.itemsize)
        for rows in values.detach().split(_ROWS_AT_ONCE):
            flat = rows.to("cpu", dtype).contiguous().view(-1)
            self._stream.write(flat.view(torch.uint8).numpy().data)

    @classmethod
    def write_all(
        cls, stream: BinaryIO, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype | None = None
    ) -> None:
        """Write a whole file from front to back, since some mounts allow nothing else."""
        writer = cls(stream, {n: (dtype or t.dtype, tuple(t.shape)) for n, t in tensors.items()})
        for name in writer._shapes:
            writer.write(name, 0, tensors[name])
