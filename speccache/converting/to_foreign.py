"""Converts to another tool's format, a file at a time. Each file is published atomically."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from speccache.converting.conversion import Conversion, lossy_codecs
from speccache.converting.export import Export, ExportOptions, ExportSource, Part
from speccache.converting.prompts import LEAVE_OUT, cause_of
from speccache.converting.to_jsonl import JSONL
from speccache.errors import (
    DamagedCacheError,
    IdentityError,
    PreflightError,
    UsageError,
    explaining_stops,
)
from speccache.foreign.finding import installed_formats
from speccache.foreign.interface import ForeignFormat
from speccache.foreign.record import CONVERSATIONS, RECORD, ExportRecord, read_record
from speccache.format import paths
from speccache.format.description import CONVERSATION
from speccache.format.hashing import field_meaning
from speccache.format.identity import differences
from speccache.format.paths import HARMLESS
from speccache.reading.folder import OURS
from speccache.reporting import format_bytes, name_some
from speccache.storage import Store
from speccache.writing.ranks import Rank


def convert_to_foreign(
    job: Conversion, format: ForeignFormat[Export], options: ExportOptions
) -> dict[str, Any]:
    if Rank.find().world_size > 1:
        raise UsageError(f"--to {format.name} runs in one process. Launch it without torchrun.")
    store, reporter = job.store, job.reporter
    export = _make_export(job, format, options)
    source = export.source
    record = _make_record(job, export)
    earlier = _find_earlier(store, record)
    job.require_same_times()
    for note in export.notes:
        reporter.note(note)
    for warning in [*_losses(job, export), *export.warnings]:
        reporter.warn(warning)
    missing = [part for part in export.parts() if not store.exists(part.path)]
    size, left = export.planned_bytes(), sum(part.tokens for part in missing)
    total = int(source.lengths.sum())
    if missing:
        _require_room(store, size * left // total, max(p.tokens for p in missing) * size // total)
        reporter.note(
            f"To write: {len(missing):,} files, about {format_bytes(size * left / total)}."
        )
        job.warn_of_decompression(size, "Other tools' formats have no codec of ours.")
    report = {
        "samples": export.samples,
        "tokens": export.tokens,
        "supervised_tokens": export.supervised_tokens,
        "rejected": 0,
    }
    if job.dry_run:
        return report | {"bytes": size, "complete": not missing}

    done = total - left

    def count(tokens: int) -> None:
        nonlocal done
        done += tokens
        reporter.progress("convert", done, total, "tokens")

    source.on_read = count
    try:
        with explaining_stops(f"The conversion into {store.name}"):
            _write(job, export, missing, record, earlier)
    except DamagedCacheError as error:
        raise DamagedCacheError(f"{cause_of(error).rstrip('.')}. {LEAVE_OUT}") from None
    return report | {"bytes": sum(store.size(p.path) for p in export.parts()), "complete": True}


def _write(
    job: Conversion,
    export: Export,
    parts: list[Part],
    record: ExportRecord,
    earlier: ExportRecord | None,
) -> None:
    store = job.store
    if earlier is None and not store.publish(RECORD, record.model_dump_json().encode()):
        _find_earlier(store, record)
    store.remove_abandoned()
    if parts:
        job.save_times()
    for part in parts:
        with store.stage(part.path) as staged:
            part.write(staged.stream)
            staged.publish()
    if earlier is None or not earlier.complete:
        _record_conversations(job, export)
        finished = record.model_copy(update={"complete": True})
        store.overwrite(RECORD, finished.model_dump_json().encode())
    store.remove(paths.STAGING, paths.STAGED_NAME)
    job.remove_times()


def _record_conversations(job: Conversion, export: Export) -> None:
    """Keep each sample's side of a split, where the export alone would give another."""
    conversations = job.dataset._conversations
    # A damaged turn that is not exported must not stop the export.
    with contextlib.suppress(DamagedCacheError):
        # Without their sources, equal ids of two sources would make one conversation.
        joins = "ids" in export.keeps and "sources" not in export.keeps
        is_needed = (
            "loss_mask" not in export.keeps
            or (joins and len(set(export.source.sources)) > 1)
            or any(
                conversations.to_record(index) or CONVERSATION in job.reader.attributes(index)
                for index in job.samples.tolist()
            )
        )
        if is_needed and export.samples == len(job.samples):
            hashes = conversations.hashes(job.samples)
            job.store.publish(CONVERSATIONS, hashes.astype(">u8").tobytes())


def _make_export(job: Conversion, format: ForeignFormat[Export], options: ExportOptions) -> Export:
    if format.export is None:
        names = [name for name, other in installed_formats().items() if other.export]
        raise UsageError(
            f"The format {format.name} can be read, but not written. Choose among: "
            f"{', '.join([OURS, JSONL, *names])}."
        )
    for name, value in dataclasses.asdict(options).items():
        if value is not None and name not in ("pad_id", *format.export.options):
            raise UsageError(f"--{name.replace('_', '-')} has no effect with --to {format.name}.")
    source = ExportSource(format.name, job.dataset, job.samples, options)
    if len(lost := np.flatnonzero(source.lengths == 0)):
        numbers = name_some(job.samples[lost].tolist())
        raise DamagedCacheError(f"These samples cannot be read: {numbers}. {LEAVE_OUT}")
    return format.export(source)


def _make_record(job: Conversion, export: Export) -> ExportRecord:
    source = export.source
    identity = {
        "to": source.to,
        "source": job.identify(),
        "weights": source.identity.get("weights"),
        **{name: field_meaning(source.field(name)) for name in source.dataset.fields},
        **dataclasses.asdict(source.options),
    }
    declared = {"source_format": source.to, **export.declared}
    plain = json.loads(json.dumps({"identity": identity, "declared": declared}))
    lossy = tuple(lossy_codecs(source.dataset))
    return ExportRecord(complete=False, samples=export.samples, earlier_codecs=lossy, **plain)


def _find_earlier(store: Store, record: ExportRecord) -> ExportRecord | None:
    """Return the record of the same export, or None for a free folder. Refuse any other."""
    if file := store.file_in_the_way():
        raise PreflightError(f"{file} is a file. Give a folder as DST.")
    earlier = read_record(store)
    if earlier is None:
        names = set(store.names()) - HARMLESS
        if store.names(paths.RUNS) == ["staging"]:
            names.remove(paths.RUNS)
        if names:
            raise PreflightError(
                f"{store.name} holds other files ({name_some(sorted(names), 4)}), and was left as "
                "it is. Give a new or empty folder as DST."
            )
    elif changes := list(differences(earlier.identity, record.identity)):
        raise IdentityError(
            f"{store.name} holds another conversion, and was left as it is: "
            + name_some((f"{name} was {was} and is {now}" for name, was, now in changes), 4)
            + ". Go back to those values to resume it, or give a new DST."
        )
    return earlier


def _require_room(store: Store, size: int, largest_file: int) -> None:
    free = store.free_bytes()
    if free is not None and size > free:
        raise PreflightError(
            f"The export needs about {format_bytes(size)}, and {store.name} has "
            f"{format_bytes(free)} free. Make room, or choose fewer --samples or --layers."
        )
    if refusal := store.write_refusal(largest_file):
        raise PreflightError(refusal)


def _losses(job: Conversion, export: Export) -> Iterator[str]:
    source = export.source
    lost = [name for name in job.fields if name not in source.dataset.fields]
    held = {
        "loss_mask": ("loss_mask", bool((source.supervised_counts < source.lengths).any())),
        "ids": ("the samples' ids", source.ids != [str(n) for n in range(len(source))]),
        "sources": ("the samples' sources", any(source.sources)),
        "head": ("the target's head", source.manifest.head is not None),
    }
    lost += [words for name, (words, has) in held.items() if has and name not in export.keeps]
    if lossy := lossy_codecs(source.dataset):
        yield f"The hidden states are lossy ({', '.join(lossy)}), which the other tool cannot tell."
    topk = source.manifest.field("topk_logprobs")
    if topk and topk.name in source.dataset.fields and topk.attributes.get("lossy"):
        yield "Top-k was computed from lossy hidden states, which the other tool cannot tell."
    if source.manifest.coarse_unsupervised and any("last_" in f for f in source.dataset.fields):
        yield (
            "The final states of unsupervised tokens are too coarse for a loss. Train on the "
            "export with its loss mask, and not on every token."
        )
    if lost:
        yield f"--to {source.to} does not hold, and so leaves out: {', '.join(lost)}."
