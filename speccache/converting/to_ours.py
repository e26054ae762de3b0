"""Converting to our format, through the Writer that every capture uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from speccache.checks.summary import describe_manifest
from speccache.converting.prompts import (
    DAMAGE,
    NUMBER,
    UNREADABLE,
    SelectedPrompts,
    cause_of,
    too_damaged,
)
from speccache.converting.selection import Selection, lossy_codecs
from speccache.converting.source_times import forget_times, note_times, require_same_times
from speccache.dataset import Dataset
from speccache.errors import DamagedCacheError, PreflightError
from speccache.format import paths
from speccache.format.codec import Codec
from speccache.format.description import Reject
from speccache.format.fields import Field
from speccache.reporting import Reporter, format_bytes, using_terms
from speccache.storage import open_store
from speccache.writing.inheritance import CONVERTED_FROM, inherit_identity, inherit_origin
from speccache.writing.preflight import Preflight
from speccache.writing.prompts import Prompt
from speccache.writing.ranks import Rank
from speccache.writing.recipe import Recipe
from speccache.writing.reject_limit import RejectLimit
from speccache.writing.writer import Writer

_SMALLER = "take fewer --samples, --layers or --fields, or a smaller --codec"


def convert_to_ours(
    selection: Selection,
    destination: str,
    reporter: Reporter,
    *,
    stored_only: bool,
    max_reject_rate: float,
    codec: Codec,
    shard_tokens: int | None,
    dry_run: bool,
) -> dict[str, Any]:
    dataset = _dataset_to_store(selection, stored_only)
    if codec.lossy and (earlier := lossy_codecs(dataset)):
        reporter.warn(
            f"The source is lossy already ({', '.join(earlier)}), and {codec} adds its own error "
            "to that. The error that the new cache records is only the new part. Where an exact "
            "cache exists, convert that."
        )
    writer = Writer(
        destination,
        SelectedPrompts(selection, max_reject_rate, reporter),
        _recipe(selection, dataset),
        max_reject_rate=max_reject_rate,
        reporter=reporter,
        on_preflight=lambda preflight: _announce(preflight, reporter),
        codec=codec,
        shard_tokens=shard_tokens,
    )
    store, leads = open_store(destination), Rank.find().leads
    with using_terms("conversion", "DST", _SMALLER):
        if dry_run:
            preflight = writer.preview()
            require_same_times(selection.reader, store)
            _announce(preflight, reporter)
            if preflight.refusal:
                raise PreflightError(preflight.refusal)
            totals = preflight.plan.totals.model_dump()
            return totals | {"bytes": preflight.plan.planned_bytes, "complete": preflight.complete}
        with writer:
            require_same_times(selection.reader, store)
            if leads and writer.job_has_work:
                note_times(selection.reader, store)
            if writer.needs_head:
                writer.write_head(dataset._reader.read_head())
            _copy(dataset, writer, max_reject_rate)
    if leads:
        forget_times(store)
    return describe_manifest(store, writer.manifest)


def _dataset_to_store(selection: Selection, stored_only: bool) -> Dataset:
    dataset = selection.dataset
    stored = {field.name for field in selection.reader.fields}
    names = [name for name in dataset.fields if name in stored or not stored_only]
    if "final" in dataset.layers:
        names.append("last_hidden")
    return dataset.select(names, dataset.layers or None)


def _recipe(selection: Selection, dataset: Dataset) -> Recipe:
    manifest = dataset.manifest
    fields: Sequence[Field] = [output.field for output in dataset._outputs.values()]
    head_bytes = 0
    if weights := manifest.file(paths.WEIGHTS):
        head_bytes = weights.bytes
    elif manifest.head is not None:
        head_bytes = sum(t.nbytes for t in dataset._reader.read_head().tensors().values())
    return Recipe(
        fields=[field for field in fields if field.name not in ("input_ids", "loss_mask")],
        identity=inherit_identity(manifest.plans, lossy_codecs(dataset)),
        origin=inherit_origin(manifest.plans) | {CONVERTED_FROM: selection.reader.name},
        target=manifest.target,
        target_config=dataset._reader.target_config(),
        head_bytes=head_bytes,
    )


def _copy(dataset: Dataset, writer: Writer, max_reject_rate: float) -> None:
    limit = RejectLimit(max_reject_rate, "samples")
    limit.accept(writer.plan.totals.samples)
    for batch in writer.batches():
        for prompt in batch:
            values = _read(dataset, prompt)
            if not isinstance(values, str):
                writer.write(prompt, values)
                continue
            limit.accept(-1)
            limit.reject(Reject(id=prompt.id, reason=UNREADABLE, detail=values))
            if limit.exceeded:
                raise too_damaged(limit)
            writer.reject(prompt, UNREADABLE, values)


def _read(dataset: Dataset, prompt: Prompt) -> dict[str, torch.Tensor] | str:
    """Return a prompt's values, or why there are none."""
    attributes: Any = prompt.attributes
    if DAMAGE in attributes:
        return str(attributes[DAMAGE])
    try:
        values = dataset[attributes.pop(NUMBER)]
    except DamagedCacheError as error:
        return cause_of(error)
    for name in ("input_ids", "loss_mask"):
        if not np.array_equal(values.pop(name).numpy(), getattr(prompt, name)):
            return f"its {name} has changed since the conversion began"
    if "final" in dataset.layers:
        slots = [slot for slot, layer in enumerate(dataset.layers) if layer != "final"]
        values["aux_hidden"] = values["aux_hidden"][:, slots]
    return values


def _announce(preflight: Preflight, reporter: Reporter) -> None:
    plan = preflight.plan
    if preflight.complete:
        reporter.note("The cache is complete already: nothing to convert.")
        return
    reporter.note(
        f"To write: {plan.totals.samples:,} samples with {', '.join(f.name for f in plan.fields)}, "
        f"{'at most ' * plan.bytes_are_upper_bound}{format_bytes(plan.planned_bytes)} in "
        f"{len(plan.shards):,} shards"
        + f", of which {preflight.shards_done:,} are written" * bool(preflight.shards_done)
        + "."
    )
    for warning in preflight.warnings:
        reporter.warn(warning)
