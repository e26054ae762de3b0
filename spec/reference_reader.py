"""A reader of the speccache format, version 1, on pyarrow and numpy alone.

It follows format.md and codecs.md, and shares no code with the library. Neither dependency has
XXH3, so it checks sizes but no checksums, nor limits or links: run `speccache validate` on a cache
from elsewhere.

    python reference_reader.py CACHE [SAMPLE]
"""

import json
import re
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

Array = np.ndarray[Any, Any]

CODECS = ("raw", "lossless", "int8", "compact")
FEATURES = {"compact-2"}
PATH_PART = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
SAFETENSORS_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


def from_bfloat16(bits: Array) -> Array:
    """numpy has no bfloat16, so it reads as the float32 of the same value."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


def carrier(dtype: str) -> np.dtype[Any]:
    return np.dtype({"bfloat16": "uint16", "bool": "uint8"}.get(dtype, dtype))


def to_stored(dtype: str, values: Array) -> Array:
    """Round to the nearest value of the dtype, in the type that carries it."""
    if dtype != "bfloat16":
        return values.astype(dtype)
    bits = values.astype(np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, np.uint16)


def round_to(dtype: str, values: Array) -> Array:
    return as_read(dtype, to_stored(dtype, values)).astype(np.float32)


def as_read(dtype: str, values: Array) -> Array:
    if dtype == "bfloat16":
        return from_bfloat16(values)
    return values.astype(dtype)


class Block:
    """The pieces of codecs.md, section 2."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def take(self, dtype: Any, count: int) -> Array:
        values = np.frombuffer(self.data, dtype, count)
        self.data = self.data[values.nbytes :]
        return values

    def section(self, size: int) -> "Block":
        stored = self.take(np.uint8, int(self.take(np.uint32, 1)[0])).tobytes()
        if len(stored) == size:
            return Block(stored)
        return Block(pa.Codec("zstd").decompress(stored, size, asbytes=True))

    def planes(self, dtype: np.dtype[Any], count: int) -> Array:
        planes = self.take(np.uint8, dtype.itemsize * count).reshape(dtype.itemsize, count)
        return np.frombuffer(planes.T.tobytes(), dtype)

    def packed_planes(self, dtype: np.dtype[Any], count: int) -> Array:
        return self.section(dtype.itemsize * count).planes(dtype, count)

    def listed(self, dtype: Any) -> tuple[Array, Array]:
        count = int(self.take(np.uint32, 1)[0])
        return self.take(np.uint32, count), self.take(dtype, count)


def lossless(block: Block, dtype: str, n: int, width: int) -> Array:
    offsets = block.section(width + n)
    channel, row = offsets.take(np.uint8, width), offsets.take(np.uint8, n)
    high = block.section(n * width).take(np.uint8, n * width).reshape(n, width)
    size = (3 if dtype == "float32" else 1) * n * width
    lower = block.section(size).take(np.uint8, size).reshape(-1, n, width).astype(np.uint32)
    top = (high + channel + row[:, None]).astype(np.uint32)
    word = (lower[0] & 1) << 15 | top << 7 | lower[0] >> 1
    if dtype == "float32":
        return np.asarray(word << 16 | lower[1] << 8 | lower[2]).view(np.float32)
    return np.asarray(word, np.uint16).view(carrier(dtype))


def int8(block: Block, dtype: str, n: int, width: int) -> Array:
    mean, spread = from_bfloat16(block.take(np.uint16, 2 * width)).reshape(2, width)
    by_row = from_bfloat16(block.take(np.uint16, n * (1 + (width + 63) // 64))).reshape(n, -1)
    scale, step = by_row[:, :1], by_row[:, 1 + np.arange(width) // 64]
    code = block.take(np.int8, n * width).reshape(n, width)
    return with_exact(block, dtype, code * step * spread + scale * mean)


def compact(block: Block, dtype: str, n: int, width: int, base: Array) -> tuple[Array, Array]:
    """Return the values and the levels."""
    read = compact_2 if block.data.startswith(b"\xff" * 4) else compact_1
    step, distance, weight, matrix = read(block, n, width)
    gain, mean, deviation = matrix[0], matrix[1], matrix[2:]
    for t in range(n):
        total = np.full(width, 16, np.int16)
        for k in np.flatnonzero(distance[:, t]):
            if distance[k, t] > t:
                raise ValueError("a row refers to one before its chunk")
            total += weight[k, t] * deviation[t - int(distance[k, t])]
        deviation[t] += total >> 5
    level = deviation + mean + ((gain * base + 8) >> 4)
    return with_exact(block, dtype, level * from_bfloat16(step)[:, None]), level


def compact_1(block: Block, n: int, width: int) -> tuple[Array, Array, Array, Array]:
    """Return the steps, the distances, the weights, and the gains, means and residuals."""
    side = block.section(9 * n + 2)
    step = side.planes(np.dtype(np.uint16), n)
    classes = side.take(np.uint8, n + 2)
    distance = side.take(np.uint8, 3 * n).reshape(3, n)
    weight = side.take(np.int8, 3 * n).reshape(3, n)

    matrix = np.zeros((n + 2, width), np.int16)
    coded = [row for row in np.argsort(classes, kind="stable") if classes[row]]
    size = len(coded) * width
    matrix[coded] = block.section(size).take(np.int8, size).reshape(-1, width)
    positions, extras = block.listed(np.int16)
    matrix.flat[positions] += extras
    return step, distance, weight, matrix


def compact_2(block: Block, n: int, width: int) -> tuple[Array, Array, Array, Array]:
    """Return the same as `compact_1`."""
    block.take(np.uint8, 4)
    common_gain, escape_bytes = block.take(np.int8, 1)[0], int(block.take(np.uint32, 1)[0])
    side = block.section(8 * (n + 2))
    classes, multiplier = side.take(np.uint8, n + 2), side.take(np.uint8, n + 2)
    step = side.planes(np.dtype(np.uint16), n + 2)
    distance = side.take(np.uint8, 2 * (n + 2)).reshape(2, -1)
    weight = side.take(np.int8, 2 * (n + 2)).reshape(2, -1)

    strip = -(-width // 32) * 4
    bits = [0 if kind == 0 else 2 if kind < 64 else 4 for kind in classes]
    coded = block.section(sum(bits) * strip + escape_bytes)
    symbols = {r: strips(coded, bits[r], strip) for r in np.argsort(classes, kind="stable")}
    matrix = np.zeros((n + 2, width), np.int16)
    for r in np.flatnonzero(classes):
        low = int(classes[r]) % 8
        high = symbols[r] - (1 << bits[r] - 1)
        escapes = np.argwhere(symbols[r] == 0).tolist()
        for s, i in sorted(escapes, key=lambda at: (at[0] * bits[r] // 8, at[1], at[0])):
            byte = coded.take(np.int8, 1)[0]
            high[s, i] = coded.take(np.int16, 1)[0] if byte == -128 else byte
        code = (high << low) + strips(block, low, strip) - (1 << low) // 2
        matrix[r] = code.reshape(-1)[:width].astype(np.int16) * multiplier[r]
    matrix[0] += common_gain
    return step[2:], distance[:, 2:], weight[:, 2:], matrix


def strips(block: Block, bits: int, strip: int) -> Array:
    """Take a packed row, and return its fields as [8, strip]."""
    planes = block.take(np.uint8, bits * strip).reshape(bits, strip).astype(np.int64)
    numbers = (planes << 8 * np.arange(bits)[:, None]).sum(0)
    return np.asarray(numbers >> bits * np.arange(8)[:, None] & (1 << bits) - 1)


def with_exact(block: Block, dtype: str, values: Array) -> Array:
    stored = to_stored(dtype, values)
    positions, exact = block.listed(carrier(dtype))
    stored.flat[positions] = exact
    return stored


def decode_chunk(
    codec: str, columns: dict[str, dict[str, Any]], n: int, parts: list[bytes]
) -> dict[str, Array]:
    """Return each column's [n, width] values, in the type that carries them."""
    blocks, found = map(Block, parts), {}
    num_hidden, level = 0, np.zeros(1, np.int16)
    for name, field in columns.items():
        block, dtype, width = next(blocks), field["dtype"], int(np.prod(field["shape"]))
        if field["name"] in ("topk_ids", "topk_logprobs"):
            counts = block.packed_planes(np.dtype(np.uint16), n)
            values = np.full((n, width), 0 if name == "topk_ids" else -np.inf, dtype)
            filled = np.arange(width) < counts[:, None]
            values[filled] = next(blocks).packed_planes(carrier(dtype), int(counts.sum()))
        elif field["name"] not in ("aux_hidden", "last_hidden", "last_hidden_prenorm"):
            values = block.packed_planes(carrier(dtype), n * width).reshape(n, width)
        elif codec == "compact":
            base = level if num_hidden % 8 else np.zeros(1, np.int16)
            values, level = compact(block, dtype, n, width, base)
            num_hidden += 1
        else:
            values = (int8 if codec == "int8" else lossless)(block, dtype, n, width)
        found[name] = values
    return found


class Reader:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        if not (self.folder / "manifest.json").exists():
            raise ValueError(f"{folder} is incomplete: it has no manifest.json")
        self.manifest = json.loads((self.folder / "manifest.json").read_bytes())
        if self.manifest["format"] != "speccache" or self.manifest["format_version"] != 1:
            raise ValueError(f"unknown format version {self.manifest['format_version']}")
        if unknown := set(self.manifest["required_features"]) - FEATURES:
            raise ValueError(f"unknown features {sorted(unknown)}")
        for shard in self.manifest["shards"]:
            if shard["codec"]["name"] not in CODECS:
                raise ValueError(f"unknown codec {shard['codec']['name']}")
        self.fields = {field["name"]: field for field in self.manifest["fields"]}
        self.columns = {
            name if layer is None else f"{name}.{layer}": field
            for name, field in self.fields.items()
            for layer in field["layers"] or [None]
            if layer != "final"
        }
        self.index = pa.ipc.open_file(self._map("index.arrow")).read_all()

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> dict[str, Array]:
        row = self.index.slice(range(len(self))[number], 1).to_pylist()[0]
        entry = self.manifest["shards"][row["shard"]]
        shard = self._map(entry["path"])
        record = json.loads(shard.slice(row["record_offset"], row["record_size"]).to_pybytes())
        if entry["codec"]["name"] == "raw":
            pieces = self._raw_pieces(shard, record)
        else:
            pieces = [
                decode_chunk(
                    entry["codec"]["name"],
                    self.columns,
                    n,
                    [shard.slice(offset, size).to_pybytes() for offset, size, _ in blocks],
                )
                for n, blocks in zip(record["chunks"], record["blocks"], strict=True)
            ]

        def column(field: dict[str, Any], name: str) -> Array:
            values = np.concatenate([piece[name] for piece in pieces])
            return as_read(field["dtype"], values.reshape(row["length"], *field["shape"]))

        sample = {}
        for name, field in self.fields.items():
            if field["layers"] is None:
                sample[name] = column(field, name)
            else:
                names = ["last_hidden" if n == "final" else f"{name}.{n}" for n in field["layers"]]
                sample[name] = np.stack([column(field, slot) for slot in names], axis=1)
        return sample

    def _raw_pieces(self, shard: pa.Buffer, record: dict[str, Any]) -> list[dict[str, Array]]:
        file = pa.ipc.open_file(shard)
        batches: list[pa.RecordBatch] = []
        while sum(map(len, batches)) < sum(record["chunks"]):
            batches.append(file.get_batch(record["batch"] + len(batches)))
        return [
            {name: self._from_arrow(field, batch[name]) for name, field in self.columns.items()}
            for batch in batches
        ]

    @staticmethod
    def _from_arrow(field: dict[str, Any], array: pa.Array) -> Array:
        values: Array = (array.flatten() if field["shape"] else array).to_numpy()
        if field["name"] in ("topk_ids", "topk_logprobs"):
            empty = 0 if field["name"] == "topk_ids" else -np.inf
            rows = np.full((len(array), *field["shape"]), empty, values.dtype)
            counts = np.diff(array.offsets.to_numpy())
            rows[np.arange(rows.shape[1]) < counts[:, None]] = values
            values = rows
        return values

    def weights(self) -> dict[str, Array]:
        """Return the target's embedding, norm and head as float32."""
        file = memoryview(self._map("target/weights.safetensors"))
        (header_bytes,) = struct.unpack("<Q", file[:8])
        header = json.loads(bytes(file[8 : 8 + header_bytes]))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, stop = (8 + header_bytes + offset for offset in entry["data_offsets"])
            stored = np.frombuffer(file[start:stop], SAFETENSORS_DTYPES[entry["dtype"]])
            values = from_bfloat16(stored) if entry["dtype"] == "BF16" else stored
            tensors[name] = values.astype(np.float32).reshape(entry["shape"])
        return tensors

    def logits(self, last_hidden: Array) -> Array:
        head, weights = self.manifest["head"], self.weights()
        matrix = weights.get("head.weight", weights["embedding.weight"])
        z = (last_hidden / head["hidden_divisor"]) @ matrix.T + weights.get("head.bias", 0)
        z = z[..., : head["num_logits"]] * head["logit_multiplier"] / head["logit_divisor"]
        if head["soft_cap"] is not None:
            z = np.tanh(z / head["soft_cap"]) * head["soft_cap"]
        return np.asarray(z)

    def normalize(self, prenorm: Array) -> Array:
        norm, weights = self.manifest["head"]["norm"], self.weights()
        dtype = self.fields["last_hidden_prenorm"]["dtype"]
        x = prenorm.astype(np.float32)
        if norm["kind"] == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm["epsilon"])
        if norm["round_before_weight"]:
            x = round_to(dtype, x)
        if "norm.weight" in weights:
            x = x * (weights["norm.weight"] + norm["weight_offset"])
        return round_to(dtype, x + weights.get("norm.bias", 0))

    def _map(self, path: str) -> pa.Buffer:
        if not all(map(PATH_PART.fullmatch, path.split("/"))):
            raise ValueError(f"{path!r} is no path of a cache")
        entries = self.manifest["files"] + self.manifest["shards"]
        size = next(entry["bytes"] for entry in entries if entry["path"] == path)
        buffer = pa.memory_map(str(self.folder / path)).read_buffer()
        if buffer.size != size:
            raise ValueError(f"{path} has {buffer.size} bytes, not {size}")
        return buffer


if __name__ == "__main__":
    reader = Reader(sys.argv[1])
    print(f"{len(reader)} samples, digest {reader.manifest['digest']}")
    for key, value in reader[int(sys.argv[2]) if sys.argv[2:] else 0].items():
        print(key, value.dtype, value.shape)
