"""An Arrow file's footer and message headers, read with every offset checked.

pyarrow verifies these too, but lets a small file claim any amount of memory: by compressed
buffers, by a footer that lists one batch many times, or by many members that share one string.
"""

import struct
from collections.abc import Iterator

import pyarrow as pa

from speccache.errors import DamagedFileError
from speccache.format.limits import MAX_COLUMNS, MAX_DESCRIPTION_BYTES
from speccache.storage import File

#: Beside the description, a shard's tail holds Arrow's footer, and in an empty shard the schema.
MAX_TAIL_BYTES = MAX_DESCRIPTION_BYTES + (16 << 20)
#: What pyarrow raises for malformed bytes in memory. Its out-of-memory errors are not here.
MALFORMED = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    NotImplementedError,
    pa.ArrowCapacityError,
)

_MAGIC = b"ARROW1"
_MAX_FOOTER_BYTES = 16 << 20
_MAX_METADATA_KEYS = 64
# Offset, size of the header, size of the body.
_BLOCK = struct.Struct("<qi4xq")
_RECORD_BATCH = 3


class _Table:
    """A FlatBuffers table. Its members are numbered as in Arrow's .fbs files."""

    def __init__(self, data: memoryview, start: int) -> None:
        self._data, self._start = data, start
        self._members = start - self._number("<i", start)

    @classmethod
    def root(cls, data: memoryview) -> "_Table":
        return cls(data, struct.unpack_from("<I", data)[0])

    def has(self, member: int) -> bool:
        return self._find(member) is not None

    def byte(self, member: int) -> int:
        position = self._find(member)
        return 0 if position is None else self._number("B", position)

    def table(self, member: int) -> "_Table":
        if (position := self._find(member)) is None:
            raise ValueError("a member is missing")
        return _Table(self._data, position + self._number("<I", position))

    def vector(self, member: int, item_bytes: int = 1) -> memoryview:
        start, count = self._items(member, item_bytes)
        return self._data[start : start + count * item_bytes]

    def tables(self, member: int, most: int) -> list["_Table"]:
        start, count = self._items(member, 4)
        if count > most:
            raise ValueError(f"a list has {count:,} members")
        positions = range(start, start + 4 * count, 4)
        return [
            _Table(self._data, position + self._number("<I", position)) for position in positions
        ]

    def metadata(self, member: int) -> list[tuple[memoryview, memoryview]]:
        pairs = self.tables(member, _MAX_METADATA_KEYS)
        return [(pair.vector(0), pair.vector(1)) for pair in pairs]

    def metadata_bytes(self, member: int) -> int:
        return sum(len(key) + len(value) for key, value in self.metadata(member))

    def _items(self, member: int, item_bytes: int) -> tuple[int, int]:
        if (position := self._find(member)) is None:
            return 0, 0
        position += self._number("<I", position)
        count = self._number("<I", position)
        if position + 4 + count * item_bytes > len(self._data):
            raise ValueError("a list runs past its message")
        return position + 4, count

    def _find(self, member: int) -> int | None:
        slot = 4 + 2 * member
        if slot >= self._number("<H", self._members):
            return None
        offset = self._number("<H", self._members + slot)
        return self._start + offset if offset else None

    def _number(self, layout: str, position: int) -> int:
        if position < 0:
            raise ValueError("an offset leads out of its message")
        return int(struct.unpack_from(layout, self._data, position)[0])


def open_arrow(data: pa.Buffer) -> pa.ipc.RecordBatchFileReader:
    # Nothing is compressed, so pyarrow's threads could only fail to start.
    return pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False))


def last_metadata(file: File, *keys: bytes) -> list[bytes | None]:
    """Return these keys' values in the custom metadata of the last record batch."""
    try:
        blocks = _footer(file)[0].vector(3, _BLOCK.size)
        pairs = _batch_header(file, *_BLOCK.unpack(blocks[-_BLOCK.size :])[:2])[0].metadata(4)
    except (ValueError, struct.error) as error:
        cause = f"is truncated, or its Arrow footer is damaged ({error})"
        raise DamagedFileError(file.name, cause) from None
    return [next((bytes(value) for name, value in pairs if name == key), None) for key in keys]


def require_plain(file: File) -> None:
    """Refuse an Arrow file for which pyarrow would need more memory than the file's size."""
    try:
        footer, footer_bytes = _footer(file)
        schema = footer.table(1)
        text_bytes = footer.metadata_bytes(4) + schema.metadata_bytes(2)
        if text_bytes + sum(_field_bytes(schema.tables(1, MAX_COLUMNS), 1)) > footer_bytes:
            raise ValueError("its schema repeats its strings")
        if footer.vector(2, _BLOCK.size):
            raise ValueError("it has dictionaries")
        end = 0
        for offset, header_bytes, body_bytes in _BLOCK.iter_unpack(footer.vector(3, _BLOCK.size)):
            if offset < end or body_bytes < 0:
                raise ValueError("its record batches overlap")
            end = offset + header_bytes + body_bytes
            message, batch = _batch_header(file, offset, header_bytes)
            if batch.has(3) or b"ARROW:experimental_compression" in dict(message.metadata(4)):
                raise ValueError("it is compressed")
            if message.metadata_bytes(4) > header_bytes:
                raise ValueError("a record batch repeats its strings")
    except (ValueError, struct.error) as error:
        raise DamagedFileError(file.name, f"is not a plain Arrow file ({error})") from None


def _footer(file: File) -> tuple[_Table, int]:
    end = file.size - 4 - len(_MAGIC)
    size, magic = struct.unpack("<I6s", file.read(max(end, 0), min(file.size, 10)))
    if magic != _MAGIC or size > min(end, _MAX_FOOTER_BYTES):
        raise ValueError("it does not end as an Arrow file does")
    return _Table.root(memoryview(file.read(end - size, size))), size


def _batch_header(file: File, offset: int, size: int) -> tuple[_Table, _Table]:
    if offset < 0 or not 8 < size <= MAX_TAIL_BYTES or offset + size > file.size:
        raise ValueError("a record batch lies outside the file")
    data = memoryview(file.read(offset, size))
    # pyarrow would also take an older framing, and so find another header than this one.
    if bytes(data[:4]) != b"\xff\xff\xff\xff":
        raise ValueError("a record batch has no marker")
    message = _Table.root(data[8:])
    if message.byte(1) != _RECORD_BATCH:
        raise ValueError("the footer lists something other than a record batch")
    return message, message.table(2)


def _field_bytes(fields: list[_Table], most_children: int) -> Iterator[int]:
    for field in fields:
        # The one type that holds a string is a timestamp, with its zone; a union holds a list.
        if field.has(4) or field.byte(2) in (10, 14):
            raise ValueError("a column has a type that the format never uses")
        yield len(field.vector(0)) + field.metadata_bytes(6)
        yield from _field_bytes(field.tables(5, most_children), 0)
