"""One conversion, from its settings to a complete cache."""

import dataclasses
import numbers
import os
from collections.abc import Iterable
from typing import Any

from speccache.checks.repeats import find_repeats
from speccache.converting.added_topk import AddedTopk
from speccache.converting.conversion import Conversion, choose_dataset, choose_samples, field_words
from speccache.converting.export import ExportOptions
from speccache.converting.filters import Filters
from speccache.converting.to_foreign import convert_to_foreign
from speccache.converting.to_jsonl import JSONL, convert_to_jsonl
from speccache.converting.to_ours import convert_to_ours
from speccache.converting.with_model import with_model
from speccache.dataset import open_reader
from speccache.errors import UsageError
from speccache.foreign.declared import Declared
from speccache.foreign.finding import format_named, is_foreign
from speccache.foreign.reader import ForeignReader, explaining_lack_of_memory
from speccache.format.codec import Codec
from speccache.format.fields import TOPK_FIELDS, Layer
from speccache.reading.folder import OURS
from speccache.reading.reader import Reader
from speccache.reporting import Reporter, name_some
from speccache.storage import open_store
from speccache.storage.locations import require_apart

_TOPK_WORDS = {"topk", *TOPK_FIELDS}


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str = OURS,
    fields: Iterable[str] | str | None = None,
    layers: Iterable[Layer] | str | None = None,
    samples: Iterable[int] | str | None = None,
    sources: Iterable[str] | str | None = None,
    min_tokens: int | None = None,
    max_tokens: int | None = None,
    ids: Iterable[str] | str | None = None,
    ids_file: str | os.PathLike[str] | None = None,
    share: float | None = None,
    drop_share: float | None = None,
    seed: int | None = None,
    drop_repeats: bool = False,
    model: str | os.PathLike[str] | None = None,
    codec: str | None = None,
    shard_tokens: int | None = None,
    model_name: str | None = None,
    seq_length: int | None = None,
    draft_vocab_size: int | None = None,
    top_k: int | None = None,
    topk_kind: str | None = None,
    topk_rows: str | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    device: str | None = None,
    dry_run: bool = False,
    reporter: Reporter | None = None,
    **declared: Any,
) -> dict[str, Any]:
    """Run `speccache convert` from Python, and return what `--json` prints.

    The keywords are its flags, with underscores; `--from` is `source_format`.
    """
    said = Declared.parse(**declared)
    listener = _Listener(reporter or Reporter())
    format = None if to in (OURS, JSONL) else format_named(to, "--to")
    filters = Filters(sources, min_tokens, max_tokens, ids, ids_file, share, drop_share, seed)
    options = ExportOptions(said.pad_id, model_name, seq_length, draft_vocab_size, top_k)
    scoring: dict[str, Any] = {"topk_kind": topk_kind, "topk_rows": topk_rows}
    scoring |= {"temperature": temperature, "top_p": top_p}
    for_ours = {"codec": codec, "shard_tokens": shard_tokens, "device": device, **scoring}
    for_others = dataclasses.asdict(options) | {"pad_id": None}
    unused = for_ours if format else for_others | {"top_k": None}
    if to == JSONL:
        unused = for_ours | for_others | {"fields": fields, "layers": layers, "model": model}
    for name, value in unused.items():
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
    encoding = Codec.parse(codec) if codec else None
    destination = os.fspath(destination)
    address, store = open_store(source).address, open_store(destination)
    require_apart(address, store.address)

    with explaining_lack_of_memory(os.fspath(source)):
        reader = _open(source, said, listener)
        chosen = choose_samples(samples, len(reader))
        served = reader if model is None else with_model(reader, os.fspath(model), listener)
        stored = {field.name for field in reader.fields}
        words, topk = None if fields is None else field_words(fields), None
        scoring["top_k"] = top_k
        lacks_topk = bool(_TOPK_WORDS.intersection(words or ())) and "topk_ids" not in stored
        if to == OURS and (lacks_topk or any(value is not None for value in scoring.values())):
            topk = AddedTopk(choose_dataset(served, None, None), scoring, device, listener)
            words = words and [word for word in words if word not in _TOPK_WORDS]
        elif device is not None:
            raise UsageError("--device has no effect unless top-k is computed. Give --top-k.")
        dataset = choose_dataset(served, words, layers)
        kept = stored - set(TOPK_FIELDS) if topk else stored
        names = [name for name in dataset.fields if name in kept or fields is not None]
        chosen, counted = filters.apply(dataset, chosen), {}
        if drop_repeats or dry_run:
            repeats = find_repeats(reader, chosen, listener)
            chosen = chosen[~repeats] if drop_repeats else chosen
            counted["repeats"] = {
                "samples": int(repeats.sum()),
                "exact": True,
                "dropped": drop_repeats,
            }
        job = Conversion(reader, dataset, chosen, names, destination, store, listener, dry_run)
        if to == JSONL:
            report = convert_to_jsonl(job)
        elif format is None:
            report = convert_to_ours(job, encoding, shard_tokens, said.max_reject_rate, topk)
        else:
            report = convert_to_foreign(job, format, options)
    return report | {
        **counted,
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
