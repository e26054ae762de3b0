"""One conversion, from its settings to a complete cache."""

import dataclasses
import numbers
import os
from collections.abc import Iterable
from typing import Any

from speccache.converting.conversion import Conversion, choose_dataset, choose_samples
from speccache.converting.export import ExportOptions
from speccache.converting.to_foreign import convert_to_foreign
from speccache.converting.to_ours import convert_to_ours
from speccache.converting.with_model import with_model
from speccache.dataset import open_reader
from speccache.errors import UsageError
from speccache.foreign.declared import Declared
from speccache.foreign.finding import format_named, is_foreign
from speccache.foreign.reader import ForeignReader, explaining_lack_of_memory
from speccache.format.codec import Codec
from speccache.format.fields import Layer
from speccache.reading.folder import OURS
from speccache.reading.reader import Reader
from speccache.reporting import Reporter, name_some
from speccache.storage import open_store
from speccache.storage.locations import require_apart


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str = OURS,
    fields: Iterable[str] | str | None = None,
    layers: Iterable[Layer] | str | None = None,
    samples: Iterable[int] | str | None = None,
    model: str | os.PathLike[str] | None = None,
    codec: str | None = None,
    shard_tokens: int | None = None,
    model_name: str | None = None,
    seq_length: int | None = None,
    draft_vocab_size: int | None = None,
    top_k: int | None = None,
    dry_run: bool = False,
    reporter: Reporter | None = None,
    **declared: Any,
) -> dict[str, Any]:
    """Run `speccache convert` from Python, and return what `--json` prints.

    The keywords are its flags, with underscores; `--from` is `source_format`.
    """
    said = Declared.parse(**declared)
    listener = _Listener(reporter or Reporter())
    format = None if to == OURS else format_named(to, "--to")
    options = ExportOptions(said.pad_id, model_name, seq_length, draft_vocab_size, top_k)
    for_ours: dict[str, Any] = {"codec": codec, "shard_tokens": shard_tokens}
    for_others = dataclasses.asdict(options) | {"pad_id": None}
    for name, value in (for_ours if format else for_others).items():
        if value is not None:
            raise UsageError(f"--{name.replace('_', '-')} has no effect with --to {to}.")
    for name in ("shard_tokens", "seq_length", "draft_vocab_size", "top_k"):
        value = (for_ours | for_others)[name]
        if value is not None and not (
            isinstance(value, numbers.Integral) and 0 < int(value) < 2**40
        ):
            raise UsageError(
                f"--{name.replace('_', '-')} takes a number from 1 up to 2^40, not {value!r}."
            )
    encoding = Codec.parse(codec or "raw")
    destination = os.fspath(destination)
    address, store = open_store(source).address, open_store(destination)
    require_apart(address, store.address)

    with explaining_lack_of_memory(os.fspath(source)):
        reader = _open(source, said, listener)
        chosen = choose_samples(samples, len(reader))
        served = reader if model is None else with_model(reader, os.fspath(model), listener)
        dataset = choose_dataset(served, fields, layers)
        stored = {field.name for field in reader.fields}
        names = [name for name in dataset.fields if name in stored or fields is not None]
        job = Conversion(reader, dataset, chosen, names, destination, store, listener, dry_run)
        if format is None:
            report = convert_to_ours(job, encoding, shard_tokens, said.max_reject_rate)
        else:
            report = convert_to_foreign(job, format, options)
    return report | {
        "path": destination,
        "from": reader.format,
        "to": to,
        "dry_run": dry_run,
        "warnings": listener.warnings,
    }


def _open(source: str | os.PathLike[str], declared: Declared, reporter: Reporter) -> Reader:
    if not is_foreign(source, declared):
        return open_reader(source, declared)
    # Unlike a Dataset, this goes on where files are missing: their samples are rejected.
    reader = ForeignReader(source, declared, reporter)
    reader.admit()
    if files := reader.cache.unread_files:
        reporter.warn(f"The tensors of {name_some(files, 4)} are in no sample, and are left out.")
    return reader


class _Listener(Reporter):
    """Keeps the warnings for the report."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.warnings: list[str] = []

    def note(self, message: str) -> None:
        self._reporter.note(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        self._reporter.warn(message)

    def progress(self, stage: str, done: int, total: int | None, unit: str) -> None:
        # The Writer's own stage goes by this command's name.
        self._reporter.progress("convert" if stage == "capture" else stage, done, total, unit)
