"""What a capture is about to do, as a dry run shows it and as a real run announces it."""

from collections.abc import Iterator
from typing import Any

import typer
from rich.text import Text

from speccache.capturing.run import Capture
from speccache.checks.sample_text import SpanDecoder
from speccache.checks.summary import describe_contents
from speccache.cli import views, window
from speccache.cli.terminal import Terminal
from speccache.format.codec import Codec
from speccache.reporting import format_bytes
from speccache.storage import open_store
from speccache.writing.preflight import Preflight

_EXAMPLE_RUN_CHARACTERS = 300
_EXAMPLE_RUNS = 12


def _report(preflight: Preflight) -> dict[str, Any]:
    plan = preflight.plan
    return {
        "go": preflight.refusal is None,
        "refusal": preflight.refusal,
        **plan.totals.model_dump(),
        "bytes": plan.planned_bytes,
        "bytes_are_upper_bound": plan.bytes_are_upper_bound,
        "bytes_by_codec": preflight.bytes_by_codec,
        "bytes_to_write": preflight.bytes_to_write,
        "free_bytes": preflight.free_bytes,
        "window": preflight.window,
        "shards": len(plan.shards),
        "shards_done": preflight.shards_done,
        "complete": preflight.complete,
        "input_counts": plan.input_counts,
        "reject_reasons": plan.input_reject_reasons,
        "first_rejects": [reject.model_dump() for reject in preflight.first_rejects],
        "warnings": list(preflight.warnings),
        **describe_contents(plan),
        "identity": plan.identity,
    }


def _size(size: int, codec: Codec) -> str:
    return format_bytes(size) if codec.name == "raw" else f"about {format_bytes(size)}"


def _lines(preflight: Preflight) -> Iterator[str | Text]:
    report, free = _report(preflight), preflight.free_bytes
    size = _size(report["bytes"], preflight.plan.codec)
    rows = views.counts(report)
    rows["size"] = f"at most {size}" if report["bytes_are_upper_bound"] else size
    if free is not None:
        rows["size"] += f", with {format_bytes(free)} free"
    rows["shards"] = f"{report['shards']:,}"
    if preflight.shards_done:
        rows["shards"] += f", {preflight.shards_done:,} written already"
    title = "Plan, if every answer reaches --max-new-tokens" if preflight.plan.generates else "Plan"
    yield from views.table(title, rows)
    if preflight.window:
        yield from views.table("Window", window.planned_rows(preflight.window, report["bytes"]))
    yield from views.table("Fields", views.field_rows(report))
    counts = {
        name.replace("_", " "): f"{count:,}"
        for name, count in report["input_counts"].items()
        if count
    }
    yield from views.table("Input", counts)
    yield from views.table(
        "Rejected", {why: f"{n:,}" for why, n in report["reject_reasons"].items()}
    )
    yield from (f"  - {reject}" for reject in preflight.first_rejects)


def announce(preflight: Preflight, terminal: Terminal) -> None:
    if preflight.complete:
        terminal.note("The cache is complete already: nothing to capture.")
        return
    for line in _lines(preflight):
        terminal.note(line)
    for warning in preflight.warnings:
        terminal.warn(warning)


def dry_run(job: Capture, terminal: Terminal) -> None:
    preflight = job.preview()
    decoder = SpanDecoder(job.source.tokenizer_json())
    lines = list(_lines(preflight))
    sizes = {
        name: _size(size, Codec.parse(name)) + (", lossy" if Codec.parse(name).lossy else "")
        for name, size in preflight.bytes_by_codec.items()
    }
    lines += views.table("Size by --codec", sizes)
    examples = []
    for prompt in preflight.examples:
        spans = decoder.spans(prompt.input_ids.tolist(), prompt.loss_mask.tolist())
        examples.append({"id": prompt.id, "spans": spans})
        if len(spans) > _EXAMPLE_RUNS:
            gap = {"supervised": False, "text": "\n…\n"}
            spans = [*spans[: _EXAMPLE_RUNS // 2], gap, *spans[-_EXAMPLE_RUNS // 2 :]]
        title = f"Sample {prompt.id!r}, {len(prompt):,} tokens. {views.MASK_LEGEND}"
        lines += ["", title, views.marked_text(spans, _EXAMPLE_RUN_CHARACTERS)]
    if job.server_command:
        lines += ["", "The server for this capture:", job.server_command]
    if preflight.refusal:
        verdict = f"No go. {preflight.refusal}"
    elif preflight.complete:
        verdict = "The cache is complete already."
    else:
        verdict = "Go: run the command without --dry-run to capture."
    lines += ["", *(f"Warning: {warning}" for warning in preflight.warnings), verdict]
    report = _report(preflight) | {
        "path": open_store(job.settings.out).name,
        "dry_run": True,
        "examples": examples,
        "server_command": job.server_command,
        "settings": job.settings.model_dump(mode="json"),
    }
    terminal.result(report, lines)
    if preflight.refusal:
        raise typer.Exit(1)
