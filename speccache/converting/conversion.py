"""What a conversion reads and where it writes, and the checks that make a resume safe."""

import contextlib
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from speccache.dataset import Dataset
from speccache.errors import DamagedCacheError, IdentityError, UsageError
from speccache.foreign.declared import parse_layers
from speccache.foreign.reader import ForeignReader
from speccache.format import paths
from speccache.format.fields import HIDDEN_FIELDS, Layer
from speccache.format.hashing import checksum, stream_checksum
from speccache.reading.reader import Reader
from speccache.reporting import Reporter, format_bytes
from speccache.storage import Store

_RANGE = re.compile(r"([0-9]*):([0-9]*)|([0-9]+)")
_PROBE_BYTES = 32 << 10
# The modification times of another tool's files show a change under an unfinished conversion.
# They are no part of its identity, since a copy of the source must give the same bytes.
_TIMES_NAME = "source-times"
_TIMES = f"{paths.RUNS}/{_TIMES_NAME}"


@dataclass(frozen=True)
class Conversion:
    #: The source, without any head that `--model` adds.
    reader: Reader
    dataset: Dataset
    samples: NDArray[np.int64]
    #: The fields to write. Unless the user named them, those that the Dataset derives are left out.
    fields: list[str]
    #: As the user gave it.
    destination: str
    store: Store
    reporter: Reporter
    dry_run: bool

    @property
    def is_whole(self) -> bool:
        return np.array_equal(self.samples, np.arange(len(self.reader)))

    def identify(self) -> dict[str, JsonValue]:
        """Return what identifies the chosen samples, wherever the source lies."""
        reader = self.reader
        identity: dict[str, JsonValue] = {
            "format": reader.format,
            "samples": "all" if self.is_whole else checksum(self.samples.tobytes()),
        }
        if not isinstance(reader, ForeignReader):
            names = ascii([self.dataset.ids, self.dataset.sources]).encode()
            return identity | {"digest": reader.digest, "names": checksum(names)}
        probes = []
        for done, (name, size) in enumerate(reader.sizes.items(), 1):
            probes.append(_probe(reader.folder.path / name, size))
            self.reporter.progress("identify", done, len(reader.sizes), "files")
        declared = reader.folder.declared
        return identity | {
            "files": checksum(reader.digest.encode(), "".join(probes).encode()),
            "pad_id": declared.pad_id,
        }

    def conversation_attribute(self, index: int) -> dict[str, str]:
        """Return what keeps a sample on its side of a split, should the copy lack other turns."""
        # A damaged first turn must not cost the later ones.
        with contextlib.suppress(DamagedCacheError):
            return {} if self._keeps_conversations else self.dataset._conversations.to_record(index)
        return {}

    @cached_property
    def _keeps_conversations(self) -> bool:
        manifest = self.reader.manifest
        return self.is_whole and (len(manifest.plans) == 1 or manifest.numbered_ids)

    def warn_of_decompression(self, size: int, remedy: str) -> None:
        manifest = self.reader.manifest
        codecs = sorted({str(shard.codec) for shard in manifest.shards} - {"raw"})
        if codecs:
            stored = format_bytes(sum(manifest.sizes().values()))
            self.reporter.warn(
                f"This decompresses the cache: {self.reader.name} takes {stored} with "
                f"{', '.join(codecs)}, and {self.destination} will take about "
                f"{format_bytes(size)}. {remedy}"
            )

    def save_times(self) -> None:
        if isinstance(self.reader, ForeignReader):
            self.store.publish(_TIMES, _modification_times(self.reader)[1])

    def require_same_times(self) -> None:
        if isinstance(self.reader, ForeignReader) and self.store.exists(_TIMES):
            times, current = _modification_times(self.reader)
            if self.store.read(_TIMES) != current:
                raise IdentityError(
                    f"Files of {self.reader.name} have other times than when this conversion "
                    f"began. The newest is {max(times, key=times.__getitem__)}. If they were "
                    "changed, give a new DST. If they were only copied, delete "
                    f"{self.store.name}/{_TIMES} and run the command again."
                )

    def remove_times(self) -> None:
        self.store.remove(paths.RUNS, re.compile(_TIMES_NAME))


def lossy_codecs(dataset: Dataset) -> list[str]:
    """Name the lossy codecs that the chosen values have been through."""
    return dataset.manifest.lossy_codecs() if set(dataset.fields) & set(HIDDEN_FIELDS) else []


def field_words(fields: Iterable[str] | str) -> list[str]:
    return fields.replace(",", " ").split() if isinstance(fields, str) else list(fields)


def choose_dataset(
    reader: Reader, fields: list[str] | None, layers: Iterable[Layer] | str | None
) -> Dataset:
    chosen = None if layers is None else parse_layers(layers, "--layers")
    if chosen and fields is not None and not {"aux", "aux_hidden"} & set(fields):
        raise UsageError("--layers chooses the layers of the field aux: add aux to --fields.")
    return Dataset._over(reader, fields, chosen)


def choose_samples(given: Iterable[int] | str | None, count: int) -> NDArray[np.int64]:
    if given is None:
        return np.arange(count)
    if isinstance(given, str):
        samples = np.concatenate([_numbers(part, count) for part in given.split(",")])
    else:
        try:
            samples = np.array([operator.index(number) for number in given], np.int64)
        except (TypeError, OverflowError):
            raise UsageError(f"`samples` takes a list of numbers, not {given!r}.") from None
    if not len(samples) or not 0 <= samples.min() <= samples.max() < count:
        raise UsageError(f"--samples needs at least one number, each from 0 to {count - 1}.")
    if len(np.unique(samples)) < len(samples):
        raise UsageError("--samples names a sample twice. Name each once.")
    return samples


def _numbers(text: str, count: int) -> NDArray[np.int64]:
    match = _RANGE.fullmatch(text.strip())
    if not match or len(text) > 40:
        raise UsageError(
            f"--samples takes numbers and ranges like 0:100,250,900: and not {text!r}. A range "
            "leaves out its end."
        )
    if match[3]:
        return np.array([min(int(match[3]), count)])
    return np.arange(min(int(match[1] or 0), count), min(int(match[2] or count), count))


def _modification_times(source: ForeignReader) -> tuple[dict[str, int], bytes]:
    """Return each file's modification time, and a checksum of them all."""
    times = {name: source.folder.stamp(name)[1] for name in source.cache.files}
    return times, checksum(ascii(times).encode()).encode()


def _probe(path: Path, size: int) -> str:
    """Hash a file's start, middle and end, since all of it would double a conversion's reading."""
    if not size:
        return ""
    with path.open("rb") as file:

        def piece(start: int) -> bytes:
            file.seek(max(0, start))
            return file.read(_PROBE_BYTES)

        return stream_checksum(map(piece, (0, (size - _PROBE_BYTES) // 2, size - _PROBE_BYTES)))
