"""Converting to our format, through the Writer that every capture uses."""

import contextlib
from collections.abc import Iterator, Sequence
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
from speccache.dataset import Dataset
from speccache.errors import CaptureError, DamagedCacheError, PreflightError
from speccache.format import paths
from speccache.format.codec import EARLIER_CODECS, Codec
from speccache.format.description import Reject
from speccache.format.fields import Field
from speccache.format.identity import TOKENS
from speccache.reading.identity import joint_identity, joint_origin
from speccache.reporting import Reporter, format_bytes
from speccache.storage import open_store
from speccache.writing.preflight import Preflight
from speccache.writing.prompts import Prompt
from speccache.writing.recipe import Recipe
from speccache.writing.reject_limit import RejectLimit
from speccache.writing.writer import Writer

# The new plan states these for itself.
_NOT_INHERITED = {"fields", "layers", "seed", "converted", EARLIER_CODECS, TOKENS}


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
    with _naming_the_destination():
        if dry_run:
            preflight = writer.preview()
            _announce(preflight, reporter)
            if preflight.refusal:
                raise PreflightError(preflight.refusal)
            totals = preflight.plan.totals.model_dump()
            return totals | {"bytes": preflight.plan.planned_bytes, "complete": preflight.complete}
        with writer:
            if writer.needs_head:
                writer.write_head(dataset._reader.read_head())
            _copy(dataset, writer, max_reject_rate)
    return describe_manifest(open_store(destination), writer.manifest)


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
    identity = {n: v for n, v in joint_identity(manifest).items() if n not in _NOT_INHERITED}
    if lossy := lossy_codecs(dataset):
        identity[EARLIER_CODECS] = [*lossy]
    return Recipe(
        fields=[field for field in fields if field.name not in ("input_ids", "loss_mask")],
        identity=identity,
        origin={**joint_origin(manifest), "converted_from": selection.reader.name},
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


@contextlib.contextmanager
def _naming_the_destination() -> Iterator[None]:
    """The Writer's remedies name capture's flags, some of which this command lacks."""
    try:
        yield
    except (PreflightError, CaptureError) as error:
        text = str(error).replace("--out", "DST").replace("--limit, --max-length", "--samples")
        raise type(error)(text) from error.__cause__
