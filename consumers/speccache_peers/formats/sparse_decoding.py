"""Parses ModelOpt's sparse dump once, into flat arrays that are kept outside its folder."""

import dataclasses
import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import xxhash

from speccache.plugin import DamagedFileError, ForeignFolder, Problem, UnusableCacheError, open_text
from speccache_peers.formats.reading import UnknownKindError, not_recognised, require_file
from speccache_peers.formats.sparse_records import (
    BadRecordError,
    SparseRecord,
    UnknownRecordError,
    parse_record,
)

_VALUES, _INDEX, _SUMMARY = "values.bin", "index.npy", "summary.json"
_ENTRY = np.dtype(
    [(name, "<u8") for name in ("offset", "size", "checksum", "length", "prompt", "shard")]
)
_MAX_LINE_CHARACTERS = 1 << 29
_LISTED = 5


@dataclass
class DumpSummary:
    """What a pass over the dump found."""

    shards: int
    ids: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    width: int = 0
    rows: int = 0
    mass: float = 0
    #: Each as a file and a cause.
    bad_records: list[tuple[str, str]] = field(default_factory=list)
    damaged_shards: list[tuple[str, str]] = field(default_factory=list)
    cut_records: list[tuple[str, str]] = field(default_factory=list)
    #: Each shard's first bad record that is valid JSON of another kind.
    unknown_records: list[tuple[str, str]] = field(default_factory=list)
    #: The keys of lists that no field holds.
    unread: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[Problem]:
        return [Problem(*entry) for entry in self.damaged_shards + self.bad_records]

    def require_usable(self, folder: ForeignFolder) -> None:
        rate, bad = folder.declared.max_reject_rate, len(self.bad_records)
        records, damaged = bad + len(self.ids), len(self.damaged_shards)
        if self.ids and bad / records <= rate and damaged / self.shards <= rate:
            return
        if self.unknown_records and not self.ids:
            raise not_recognised(folder, UnknownKindError(*self.unknown_records[0]))
        problems = self.problems
        listed = "".join(f"\n  {problem}" for problem in problems[:_LISTED])
        remedy = (
            "Fix or remove them or, to go on without them, give `speccache convert` a higher "
            "--max-reject-rate (max_reject_rate= in Python)."
        )
        if not self.ids:
            remedy = "No record is left: check the path."
        raise UnusableCacheError(
            f"{folder.name} has {bad:,} bad records of {records:,}, and {damaged:,} damaged shards "
            f"of {self.shards:,}; the limit for each is {rate * 100:g}%.{listed}\n"
            f"`speccache validate` lists all. {remedy}",
            problems,
        )


class DecodedDump:
    """The dump's records by number. The first process that needs them decodes them for all."""

    def __init__(self, folder: ForeignFolder, shards: Sequence[str]) -> None:
        self._path = folder.derive(
            "modelopt-sparse-2", shards, lambda out: _decode(folder, shards, out)
        )
        try:
            self.summary = _load_summary(self._path / _SUMMARY)
            self.index = np.load(self._path / _INDEX)
        except (FileNotFoundError, ValueError, TypeError, EOFError):
            raise UnusableCacheError(f"{self._damage}.") from None
        self.summary.require_usable(folder)

    @property
    def _damage(self) -> str:
        return f"The decoded copy in {self._path} is damaged. Delete it, and it is made again"

    def read(self, sample: int) -> tuple[Any, ...]:
        """Return a record's `input_ids`, `counts`, `token_ids` and `logprobs`."""
        offset, size, checksum, length, prompt, _ = self.index[sample].tolist()
        with (self._path / _VALUES).open("rb") as file:
            file.seek(offset)
            data = file.read(size)
        if xxhash.xxh3_64_intdigest(data) != checksum:
            raise DamagedFileError(".", self._damage)
        ids, counts, slots = np.split(np.frombuffer(data, np.uint32), [length, 2 * length - prompt])
        return ids, counts, slots[: len(slots) // 2], slots[len(slots) // 2 :].view(np.float32)


def open_shard(file: BinaryIO) -> BinaryIO:
    """Unzip by content, since downloads and hand-made copies do not keep to the suffix."""
    is_zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return cast(BinaryIO, gzip.GzipFile(fileobj=file)) if is_zipped else file


def _load_summary(path: Path) -> DumpSummary:
    return DumpSummary(**json.loads(path.read_bytes()))


def _decode(folder: ForeignFolder, shards: Sequence[str], out: Path) -> None:
    # A refused pass keeps its summary, so that the waiting ranks need not each parse the dump.
    refused = out.with_name(out.name.partition(".")[0] + ".refused")
    if refused.exists():
        _load_summary(refused).require_usable(folder)
    folder.reporter.note(f"Decoding {folder.name} into {out.parent}.")
    summary, index = DumpSummary(len(shards)), bytearray()
    sizes = [folder.stamp(name)[0] for name in shards]
    done, total = 0, sum(sizes)
    with (out / _VALUES).open("wb") as values:
        for number, name in enumerate(shards):
            found, entries = DumpSummary(1), bytearray()
            try:
                for line, record, position in _records(
                    require_file(folder.path, name), name, found
                ):
                    _count(found, record, name, line)
                    arrays = (record.input_ids, record.counts, record.token_ids, record.logprobs)
                    data = b"".join(array.tobytes() for array in arrays)
                    extent = (values.tell(), values.write(data), xxhash.xxh3_64_intdigest(data))
                    entry = (*extent, len(record.input_ids), record.prompt_length, number)
                    entries += np.array(entry, _ENTRY).tobytes()
                    folder.reporter.progress("decode", done + position, total, "bytes")
            except EOFError:
                cause = f"is truncated; its first {len(found.ids):,} records are kept"
                found.damaged_shards.append((name, cause))
            except (gzip.BadGzipFile, zlib.error, UnicodeError, DamagedFileError) as error:
                # A failed checksum does not tell which bytes are corrupt, so no record is trusted.
                cause = (
                    error.cause if isinstance(error, DamagedFileError) else f"is damaged ({error})"
                )
                found, entries = DumpSummary(1, damaged_shards=[(name, cause)]), bytearray()
            _merge(summary, found)
            index += entries
            done += sizes[number]
            folder.reporter.progress("decode", done, total, "bytes")
    np.save(out / _INDEX, np.frombuffer(index, _ENTRY))
    (out / _SUMMARY).write_text(json.dumps(vars(summary)))
    try:
        summary.require_usable(folder)
    except UnusableCacheError:
        (out / _SUMMARY).replace(refused)
        raise


def _records(path: Path, name: str, found: DumpSummary) -> Iterator[tuple[int, SparseRecord, int]]:
    """Yield each valid record with its line number and the bytes read. List the others."""
    if name.endswith(".gz") and not path.stat().st_size:
        raise DamagedFileError(name, "is empty")
    with path.open("rb") as file:
        text = open_text(open_shard(file), escape_bad_bytes=True)
        for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == _MAX_LINE_CHARACTERS:
                raise DamagedFileError(
                    name, f"has a line of over {_MAX_LINE_CHARACTERS:,} characters"
                )
            # Files that were joined keep their byte order marks.
            if line := line.strip("\ufeff \t\r\n"):
                try:
                    yield number, parse_record(line), file.tell()
                except BadRecordError as error:
                    found.bad_records.append((name, f"line {number} {error}"))
                    if isinstance(error, UnknownRecordError) and not found.unknown_records:
                        found.unknown_records.append((name, f"{error} in line {number}"))


def _count(found: DumpSummary, record: SparseRecord, name: str, line: int) -> None:
    found.ids.append(f"{name}:{line}" if record.id is None else record.id)
    found.sources.append(record.source)
    found.width = max(found.width, record.width)
    found.rows += len(record.counts)
    found.mass += float(np.exp(record.logprobs).sum(dtype=np.float64))
    found.unread += record.unread.difference(found.unread)
    if record.was_cut:
        found.cut_records.append((name, f"line {line}"))


def _merge(summary: DumpSummary, found: DumpSummary) -> None:
    summary.width = max(summary.width, found.width)
    summary.rows += found.rows
    summary.mass += found.mass
    for member in dataclasses.fields(DumpSummary):
        if isinstance(items := getattr(summary, member.name), list):
            items += getattr(found, member.name)
