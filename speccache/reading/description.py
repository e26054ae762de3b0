"""Reads a shard's description: its header, its samples' records and its rejects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pydantic

from speccache.errors import DamagedFileError
from speccache.format.arrow import DESCRIPTION_CHECKSUM_KEY, DESCRIPTION_KEY
from speccache.format.description import Reject, SampleRecord, ShardHeader
from speccache.format.documents import Plan, ShardEntry, first_validation_error
from speccache.format.hashing import block_checksum, checksum, stream_checksum
from speccache.format.limits import MAX_SHARD_ENTRIES
from speccache.reading.arrow_file import MAX_TAIL_BYTES, last_metadata
from speccache.storage import File


class RecordLocation(NamedTuple):
    """Where a sample's record lies in its shard."""

    offset: int
    size: int
    checksum: str


@dataclass(frozen=True)
class ShardDescription:
    entry: ShardEntry
    header: ShardHeader
    records: list[SampleRecord]
    locations: list[RecordLocation]
    rejects: list[Reject]
    #: This shard's part of rejects.jsonl.
    reject_lines: bytes

    def misfit(self, plan: Plan, number: int) -> str | None:
        """Return why this is not the plan's shard of this number, or None if it is."""
        if self.header.plan != plan.id:
            return "belongs to another capture"
        if self.header.number != number or number >= len(plan.shards):
            return f"is shard {self.header.number} under another name"
        planned = plan.shards[number]
        if self.header.samples + self.header.rejects != planned.samples + planned.rejects:
            return "does not account for the inputs that the plan gave it"
        return None


def read_description(file: File) -> ShardDescription:
    """Read a shard's tail, and none of its tensors."""
    text = _read_text(file)
    lines = text.split(b"\n")[:-1]
    try:
        header = ShardHeader.model_validate_json(text.partition(b"\n")[0])
        if len(lines) != 1 + header.samples + header.rejects or not text.endswith(b"\n"):
            raise DamagedFileError(file.name, "has a description with the wrong number of lines")
        record_lines = lines[1 : 1 + header.samples]
        records = [SampleRecord.model_validate_json(line) for line in record_lines]
        rejects = [Reject.model_validate_json(line) for line in lines[1 + header.samples :]]
    except pydantic.ValidationError as error:
        cause = f"has a description that breaks the format: {first_validation_error(error)}"
        raise DamagedFileError(file.name, cause) from None

    tail_bytes = file.size - header.body_bytes
    tail = file.read(header.body_bytes, tail_bytes) if 0 < tail_bytes <= MAX_TAIL_BYTES else b""
    if (start := tail.find(text)) < 0:
        raise DamagedFileError(file.name, "has a description outside its tail")
    offset = header.body_bytes + start + len(lines[0]) + 1
    locations = []
    for line in record_lines:
        locations.append(RecordLocation(offset, len(line), block_checksum(line)))
        offset += len(line) + 1
    entry = ShardEntry(
        path=file.name,
        bytes=file.size,
        plan=header.plan,
        codec=header.codec,
        samples=header.samples,
        body_bytes=header.body_bytes,
        tail_checksum=checksum(tail),
        row_errors=header.row_errors,
    )
    reject_lines = text[offset - header.body_bytes - start :]
    return ShardDescription(entry, header, records, locations, rejects, reject_lines)


def read_record(file: File, location: RecordLocation) -> SampleRecord:
    offset, size, stated = location
    line = file.expect([location]).read(offset, size)
    if block_checksum(line) != stated:
        raise DamagedFileError(file.name, "the sample's record fails its checksum")
    try:
        return SampleRecord.model_validate_json(line)
    except pydantic.ValidationError as error:
        cause = f"the sample's record breaks the format: {first_validation_error(error)}"
        raise DamagedFileError(file.name, cause) from None


def framing_checksum(file: File, records: Iterable[SampleRecord], body_bytes: int) -> str:
    """Hash the bytes of the body that lie in no block: Arrow's headers and padding."""

    def gaps() -> Iterator[bytes]:
        spans = {block[:2] for record in records for chunk in record.blocks for block in chunk}
        position = 0
        for offset, size in [*sorted(spans), (body_bytes, 0)]:
            yield from file.pieces(position, offset)
            position = max(position, offset + size)

    return stream_checksum(gaps())


def _read_text(file: File) -> bytes:
    text, stated = last_metadata(file, DESCRIPTION_KEY, DESCRIPTION_CHECKSUM_KEY)
    if text is None:
        raise DamagedFileError(file.name, "has no description in its last record batch")
    if stated != checksum(text).encode():
        raise DamagedFileError(file.name, "has a description that fails its checksum")
    if text.count(b"\n") > 1 + MAX_SHARD_ENTRIES:
        raise DamagedFileError(file.name, f"lists over {MAX_SHARD_ENTRIES:,} samples and rejects")
    return text
