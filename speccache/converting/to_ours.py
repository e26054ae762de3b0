"""Converting to our format, through the Writer that every capture uses."""

from typing import Any

import numpy as np
import torch

from speccache.checks.field_sizes import stored_fields
from speccache.checks.summary import describe_contents, describe_manifest
from speccache.converting.added_topk import AddedTopk
from speccache.converting.conversion import Conversion, lossy_codecs
from speccache.converting.prompts import (
    DAMAGE,
    NUMBER,
    UNREADABLE,
    SelectedPrompts,
    cause_of,
    too_damaged,
)
from speccache.dataset import Dataset
from speccache.errors import DamagedCacheError, PreflightError
from speccache.format import paths
from speccache.format.codec import Codec
from speccache.format.description import Reject
from speccache.format.fields import HIDDEN_FIELDS
from speccache.reporting import Reporter, format_bytes, using_terms
from speccache.writing.inheritance import CONVERTED_FROM, inherit_identity, inherit_origin
from speccache.writing.preflight import Preflight
from speccache.writing.prompts import Prompt
from speccache.writing.ranks import Rank
from speccache.writing.recipe import Recipe
from speccache.writing.reject_limit import RejectLimit
from speccache.writing.writer import Writer

_SMALLER = "take fewer --samples, --layers or --fields, or a smaller --codec"


def convert_to_ours(
    job: Conversion,
    codec: Codec | None,
    shard_tokens: int | None,
    max_reject_rate: float,
    topk: AddedTopk | None,
) -> dict[str, Any]:
    """`codec` is None if the user named none, which means raw."""
    reporter, layers = job.reporter, job.dataset.layers
    names = [*job.fields, "last_hidden"] if "final" in layers else job.fields
    dataset = job.dataset.select(names, layers or None)
    if codec and codec.lossy and (earlier := lossy_codecs(dataset)):
        reporter.warn(
            f"The source is lossy already ({', '.join(earlier)}), and {codec} adds its own error "
            "to that. The error that the new cache records is only the new part. Where an exact "
            "cache exists, convert that."
        )

    def announce(preflight: Preflight) -> None:
        _announce(preflight, reporter)
        if codec is None and not preflight.complete and set(names) & set(HIDDEN_FIELDS):
            remedy = "To compress the copy, give --codec; lossless changes no value."
            job.warn_of_decompression(preflight.plan.planned_bytes, remedy)

    writer = Writer(
        job.destination,
        SelectedPrompts(job, max_reject_rate),
        _recipe(job, dataset, topk),
        max_reject_rate=max_reject_rate,
        reporter=reporter,
        on_preflight=announce,
        codec=codec or "raw",
        shard_tokens=shard_tokens,
    )
    is_rank_zero = Rank.find().number == 0
    with using_terms("conversion", "DST", _SMALLER):
        if job.dry_run:
            preflight = writer.preview()
            job.require_same_times()
            announce(preflight)
            if preflight.refusal:
                raise PreflightError(preflight.refusal)
            totals = preflight.plan.totals.model_dump()
            totals["fields"] = describe_contents(preflight.plan)["fields"]
            return totals | {"bytes": preflight.plan.planned_bytes, "complete": preflight.complete}
        with writer:
            job.require_same_times()
            if is_rank_zero and writer.job_has_work:
                job.save_times()
            if writer.needs_head:
                writer.write_head(dataset._reader.read_head())
            _copy(dataset, writer, max_reject_rate, topk)
    if is_rank_zero:
        job.remove_times()
    manifest = writer.manifest
    stored = stored_fields(job.store, manifest) if is_rank_zero else None
    return describe_manifest(job.store, manifest) | describe_contents(manifest, stored)


def _recipe(job: Conversion, dataset: Dataset, topk: AddedTopk | None) -> Recipe:
    manifest = dataset.manifest
    fields = [output.field for output in dataset._outputs.values()]
    identity = inherit_identity(manifest.plans, lossy_codecs(dataset))
    if topk:
        fields, identity = fields + topk.fields, topk.over(identity)
    head_bytes = 0
    if weights := manifest.file(paths.WEIGHTS):
        head_bytes = weights.bytes
    elif manifest.head is not None:
        head_bytes = sum(t.nbytes for t in dataset._reader.read_head().tensors().values())
    return Recipe(
        fields=[field for field in fields if field.name not in ("input_ids", "loss_mask")],
        identity=identity,
        origin=inherit_origin(manifest.plans) | {CONVERTED_FROM: job.reader.name},
        target=manifest.target,
        target_config=dataset._reader.target_config(),
        head_bytes=head_bytes,
    )


def _copy(dataset: Dataset, writer: Writer, max_reject_rate: float, topk: AddedTopk | None) -> None:
    limit = RejectLimit(max_reject_rate, "samples")
    limit.accept(writer.plan.totals.samples)
    for batch in writer.batches():
        for prompt in batch:
            values = _read(dataset, prompt, topk)
            if not isinstance(values, str):
                writer.write(prompt, values)
                continue
            limit.accept(-1)
            limit.reject(Reject(id=prompt.id, reason=UNREADABLE, detail=values))
            if limit.exceeded:
                raise too_damaged(limit)
            writer.reject(prompt, UNREADABLE, values)


def _read(
    dataset: Dataset, prompt: Prompt, topk: AddedTopk | None
) -> dict[str, torch.Tensor] | str:
    """Return a prompt's values, or why there are none."""
    attributes: Any = prompt.attributes
    if DAMAGE in attributes:
        return str(attributes[DAMAGE])
    try:
        values = dataset[number := attributes.pop(NUMBER)]
        values |= topk.compute(number, values) if topk else {}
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
    bound = "at most " if plan.bytes_are_upper_bound else ""
    done = f", of which {preflight.shards_done:,} are written" if preflight.shards_done else ""
    reporter.note(
        f"To write: {plan.totals.samples:,} samples with {', '.join(f.name for f in plan.fields)}, "
        f"{bound}{format_bytes(plan.planned_bytes)} in {len(plan.shards):,} shards{done}."
    )
    for warning in preflight.warnings:
        reporter.warn(warning)
