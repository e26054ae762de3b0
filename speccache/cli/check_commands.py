"""The commands validate, inspect and diff."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.text import Text

from speccache.checks import compare, summary, validation
from speccache.checks.result import Validation
from speccache.checks.sample_text import inspect_sample
from speccache.checks.samples import open_samples
from speccache.checks.statistics import collect_statistics
from speccache.checks.teacher.settings import Teacher
from speccache.cli import page, views, window
from speccache.cli.flags import (
    CacheArgument,
    FromFlag,
    LocalCacheFlag,
    PadIdFlag,
    SourceLayersFlag,
    flag,
    parse_option,
    switch,
)
from speccache.cli.terminal import JsonFlag, Terminal
from speccache.errors import UsageError
from speccache.foreign.declared import Declared
from speccache.reporting import format_bytes, format_count, name_some


def validate(
    context: typer.Context,
    cache: CacheArgument,
    draft: Annotated[
        str | None, flag("CONFIG", "Check that this draft, a folder or config.json, fits.")
    ] = None,
    teacher: Annotated[
        str | None, flag("MODEL", "Recompute a few samples with this model, and compare.")
    ] = None,
    teacher_samples: Annotated[int | None, flag("N", "How many to recompute. Default: 8.")] = None,
    tolerance: Annotated[
        float | None,
        flag("X", "The relative error that passes, like 0.1. Default: by the teacher's noise."),
    ] = None,
    device: Annotated[
        str | None, flag("NAME", "The teacher's: cpu, cuda or cuda:N. Default: a GPU, if any.")
    ] = None,
    stream_layers: Annotated[
        bool | None, switch("Hold one of the teacher's layers at a time.")
    ] = None,
    revision: Annotated[str | None, flag("REF", "The teacher's branch, tag or commit.")] = None,
    trust_remote_code: Annotated[
        bool | None, switch("Run code that comes with the teacher.")
    ] = None,
    engine_options: Annotated[
        list[str] | None,
        flag("KEY=VALUE", "A setting of the teacher's engine. Repeatable.", "--engine-option"),
    ] = None,
    source_format: FromFlag = None,
    source_layers: SourceLayersFlag = None,
    pad_id: PadIdFlag = None,
    local_cache: LocalCacheFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Read every byte of a cache, check what its values mean, and list all that is wrong."""
    with Terminal(as_json=as_json).running() as terminal:
        found = validation.validate(
            cache,
            reporter=terminal,
            teacher=_teacher(teacher, context),
            draft=draft,
            **_declared(context),
        )
        for warning in found.warnings:
            terminal.warn(warning)
        report = {
            "path": cache,
            "valid": found.valid,
            **dataclasses.asdict(found),
            "remedy": found.remedy,
        }
        terminal.result(report, _validation_lines(cache, found))
    raise typer.Exit(0 if found.valid and not (found.fit and found.fit.misfits) else 1)


def _declared(context: typer.Context) -> dict[str, Any]:
    names = ("source_format", "source_layers", "pad_id", "local_cache")
    return {name: context.params[name] for name in names}


def _teacher(model: str | None, context: typer.Context) -> Teacher | None:
    given = {}
    for parameter in context.command.params:
        value = context.params[str(parameter.name)]
        name = str(parameter.name).removeprefix("teacher_")
        if name in Teacher.__annotations__ and value is not None and value not in ((), []):
            if model is None:
                raise UsageError(f"{parameter.opts[0]} has no effect without --teacher.")
            given[name] = value
    options = dict(parse_option("engine_options", text) for text in given.pop("engine_options", ()))
    return None if model is None else Teacher(model, engine_options=options, **given)


def _validation_lines(cache: str, found: Validation) -> Iterator[str]:
    yield from map(str, found.judgements)
    if found.fit is not None:
        yield from (f"Not checked against the draft: {part}." for part in found.fit.unchecked)
        yield "The draft does not fit:" if found.fit.misfits else "The draft fits."
        yield from (f"  {misfit}" for misfit in found.fit.misfits)
        wanted, stored = list(found.fit.layers or ()), list(found.fit.stored_layers)
        if not found.fit.misfits and wanted not in ([], ["final"], stored):
            yield f"  Read the cache with layers={wanted}: as stored, its slots are {stored}."
    size = format_bytes(found.bytes)
    if found.valid and found.has_window:
        yield f"All that is in the window of {cache} is valid: {found.samples:,} samples, {size}"
        return
    if found.valid:
        yield f"{cache} is valid: {found.samples:,} samples, {size}, digest {found.digest}"
        return
    yield from map(str, found.problems)
    count = len(found.problems)
    # Its lack of a manifest is one problem.
    is_only_unfinished = not (found.complete or found.has_window) and count == 1
    verdict = f"invalid: {format_count(count, 'problem')}"
    yield f"{cache} is {'incomplete' if is_only_unfinished else verdict}. {found.remedy}"


def inspect(
    context: typer.Context,
    cache: CacheArgument,
    sample: Annotated[
        int | None,
        flag("I", "Show the text of sample number I, from 0, with supervised tokens marked."),
    ] = None,
    html: Annotated[
        str | None,
        flag("FILE", "Write a page with lengths, sources, norms, entropy and samples.", "--html"),
    ] = None,
    source_format: FromFlag = None,
    source_layers: SourceLayersFlag = None,
    pad_id: PadIdFlag = None,
    local_cache: LocalCacheFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a cache's identity, fields, counts, sizes and progress."""
    with Terminal(as_json=as_json).running() as terminal:
        declared, file = _declared(context), None if html is None else page.page_file(html)
        report = summary.inspect(cache, reporter=terminal, **declared)
        for warning in (*report.get("warnings", ()), *report.get("problems", ())):
            terminal.warn(warning)
        if sample is None and file is None:
            of_window = window.lines(report) if "window" in report else ()
            terminal.result(report, [*of_window, *views.summary(report)])
            if missing := report.get("missing_files"):
                terminal.warn(f"Files are missing: {name_some(missing)}. Run `speccache validate`.")
                raise typer.Exit(1)
            return
        samples = open_samples(cache, Declared.parse(**declared))
        lines: list[str | Text] = []
        if sample is not None:
            report["sample"] = inspect_sample(samples, sample)
            lines += views.sample(report["sample"])
        if file is not None:
            first = [] if sample is None else [sample % len(samples)]
            report["survey"] = collect_statistics(samples, first)
            file.write_text(page.render(report, report["survey"]), encoding="utf-8")
            report["html"], lines = str(file), [f"Wrote {file}"]
        terminal.result(report, lines)


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help="A cache's folder or URL.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    quick: Annotated[
        bool,
        typer.Option("--quick", help="Trust recorded hashes, and read only samples that differ."),
    ] = False,
    logit_rows: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, help="Rows on which next-token distributions are compared."
        ),
    ] = compare.LOGIT_ROWS,
    as_json: JsonFlag = False,
) -> None:
    """Say whether two caches are the same and, if not, where and by how much."""
    with Terminal(as_json=as_json).running() as terminal:
        found = compare.diff(first, second, reporter=terminal, quick=quick, logit_rows=logit_rows)
        verdict = f"are the same: digest {found.digests[0]}" if found.same else "differ:"
        lines = [
            f"{first} and {second} {verdict}",
            *(f"  {difference}" for difference in found.differences),
            *(f"  note: {note}" for note in found.notes),
        ]
        terminal.result({"same": found.same, **dataclasses.asdict(found)}, lines)
    raise typer.Exit(0 if found.same else 1)
