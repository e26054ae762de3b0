"""The command capture. Its flags are the fields of CaptureSettings."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.text import Text

from speccache.capturing.config_file import load_config, parse_option_value
from speccache.capturing.run import Capture
from speccache.capturing.settings import CaptureSettings
from speccache.checks.sample_text import SpanDecoder
from speccache.checks.summary import describe_contents, describe_manifest
from speccache.cli import views
from speccache.cli.terminal import JsonFlag, Terminal
from speccache.errors import UsageError
from speccache.format.codec import CODEC_HELP, Codec
from speccache.reporting import format_bytes
from speccache.storage import open_store
from speccache.writing.preflight import Preflight
from speccache.writing.ranks import Rank

_EXAMPLE_RUN_CHARACTERS = 300
_EXAMPLE_RUNS = 12
_INTERRUPTED = "Interrupted. What was published is safe: run the same command again to resume."


def flag(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def switch(text: str) -> Any:
    return typer.Option(help=text, show_default=False)


# Every default is None, which leaves the value to the config file and then to CaptureSettings.
def capture(
    context: typer.Context,
    model: Annotated[
        str | None, flag("NAME", "The target: a hub name or a folder.", "--model")
    ] = None,
    data: Annotated[
        list[str] | None, flag("PATH", "A file, folder, glob or hub data set. Repeatable.")
    ] = None,
    out: Annotated[
        str | None, flag("CACHE", "The cache's folder: new, or a capture to resume.")
    ] = None,
    config: Annotated[str | None, flag("FILE", "YAML with these settings. Flags win.")] = None,
    dry_run: Annotated[
        bool | None, switch("Check and count everything; load no weights, write nothing.")
    ] = None,
    fields: Annotated[
        str | None, flag("LIST", "Of aux, last, prenorm, topk and routes. Default: aux,last.")
    ] = None,
    layers: Annotated[
        str | None,
        flag(
            "LIST",
            "Like 1,8,14: outputs of decoder layers, from 0. Also -1 and final. Default: five, by "
            "depth.",
        ),
    ] = None,
    dtype: Annotated[
        str | None, flag("TYPE", "bf16, fp16 or fp32. Default: the checkpoint's.")
    ] = None,
    codec: Annotated[str | None, flag("NAME", CODEC_HELP)] = None,
    top_k: Annotated[int | None, flag("K", "Tokens kept per top-k row. Default: 20.")] = None,
    topk_kind: Annotated[
        str | None, flag("KIND", "raw, or policy: what serving samples from.")
    ] = None,
    topk_rows: Annotated[str | None, flag("ROWS", "supervised (the default) or all.")] = None,
    temperature: Annotated[
        float | None, flag("T", "Of the policy; 0 is greedy. Default: 1.")
    ] = None,
    top_p: Annotated[float | None, flag("P", "Of the policy. Default: 1.")] = None,
    generate: Annotated[bool | None, switch("Let the target write each row's last answer.")] = None,
    max_new_tokens: Annotated[int | None, flag("N", "Of an answer. Default: 1024.")] = None,
    sampling_seed: Annotated[int | None, flag("N", "Of the answers. Default: 0.")] = None,
    split: Annotated[
        str | None, flag("NAME", "A data set's split, like train or train[4096:].")
    ] = None,
    limit: Annotated[
        int | None, flag("N", "Take N rows: the first, or with --seed a random draw.")
    ] = None,
    seed: Annotated[
        int | None, flag("N", "Shuffle the samples. Default: the data's order.")
    ] = None,
    max_length: Annotated[
        int | None, flag("N", "Cut samples to N tokens. Default: the model's context.")
    ] = None,
    chat_template: Annotated[
        str | None, flag("FILE", "A Jinja template, in place of the tokenizer's.")
    ] = None,
    template_options: Annotated[
        list[str] | None,
        flag("KEY=VALUE", "Like enable_thinking=false. Repeatable.", "--template-option"),
    ] = None,
    template_date: Annotated[
        str | None,
        flag("YYYY-MM-DD", "The date that a template prints. Default: the first run's."),
    ] = None,
    mask_reasoning: Annotated[bool | None, switch("Do not supervise reasoning.")] = None,
    last_turn_only: Annotated[
        bool | None, switch("Supervise only a conversation's last answer.")
    ] = None,
    min_supervised_tokens: Annotated[
        int | None, flag("N", "Reject a sample with fewer. Default: 1.")
    ] = None,
    workers: Annotated[int | None, flag("N", "Processes that tokenise. Default: up to 4.")] = None,
    max_reject_rate: Annotated[
        float | None, flag("SHARE", "Stop past this share of rejects. Default: 0.05.")
    ] = None,
    max_bytes: Annotated[str | None, flag("SIZE", "Refuse a larger cache, like 2TB.")] = None,
    shard_tokens: Annotated[
        int | None, flag("N", "Tokens per shard. Default: by the cache's size.")
    ] = None,
    device: Annotated[
        str | None, flag("NAME", "cpu, cuda or cuda:N. Default: the rank's GPU, if any.")
    ] = None,
    fsdp: Annotated[int | None, flag("N", "Shard the target over N ranks, with FSDP2.")] = None,
    ep: Annotated[int | None, flag("N", "Spread its experts over N of those ranks.")] = None,
    stream_layers: Annotated[
        bool | None, switch("Hold one decoder layer at a time, and the next.")
    ] = None,
    revision: Annotated[str | None, flag("REF", "A hub model's branch, tag or commit.")] = None,
    trust_remote_code: Annotated[bool | None, switch("Run code that comes with the model.")] = None,
    engine: Annotated[
        str | None, flag("NAME", "The producer: transformers (the default) or sglang.")
    ] = None,
    url: Annotated[
        list[str] | None, flag("URL", "A server of --engine sglang. Repeatable.", "--url")
    ] = None,
    engine_options: Annotated[
        list[str] | None,
        flag("KEY=VALUE", "A setting of the producer. Repeatable.", "--engine-option"),
    ] = None,
    prompt_source: Annotated[
        str | None, flag("NAME", "The reader of --data. Default: conversations.")
    ] = None,
    stall_timeout: Annotated[
        float | None,
        flag("SECONDS", "Waiting ranks give up after this long without progress. Default: 1800."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a target model over conversations, and cache what it computed.

    After any interruption, the same command resumes. Under torchrun the ranks share the work.
    """
    terminal = Terminal(as_json=as_json)
    with terminal.running(_INTERRUPTED):
        terminal.quiet = not Rank.find().leads
        settings = _settings(context.params, config)
        if settings.dry_run and terminal.quiet:
            return
        job = Capture(settings, reporter=terminal)
        effective = job.settings.model_dump(mode="json")
        for line in views.table("Settings", shown_settings(effective)):
            terminal.note(line)
        if settings.dry_run:
            _dry_run(job, terminal, effective)
        else:
            manifest = job.run(lambda preflight: _announce(preflight, terminal))
            report = describe_manifest(open_store(settings.out), manifest) | {"settings": effective}
            terminal.result(
                report, views.table(f"{settings.out}: complete", views.cache_rows(report))
            )


def _settings(flags: dict[str, Any], config: str | None) -> CaptureSettings:
    values = {} if config is None else load_config(config)
    for name in CaptureSettings.model_fields:
        given = flags[name]
        if given is None or given in ((), []):
            continue
        if name.endswith("_options"):
            from_file = values.get(name)
            given = (from_file if isinstance(from_file, dict) else {}) | dict(
                parse_option(name, text) for text in given
            )
        values[name] = given
    return CaptureSettings.parse(values)


def parse_option(setting: str, text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise UsageError(f"--{setting[:-1].replace('_', '-')} takes KEY=VALUE, not {text!r}.")
    return key, parse_option_value(value)


def shown_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: ",".join(map(str, value)) if isinstance(value, list) else value
        for name, value in settings.items()
        if value is not None and value is not False and value not in ({}, [])
    }


def _preflight_report(preflight: Preflight) -> dict[str, Any]:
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


def _preflight_lines(preflight: Preflight) -> Iterator[str | Text]:
    report, free = _preflight_report(preflight), preflight.free_bytes
    rows = views.counts(report) | {
        "size": "at most " * report["bytes_are_upper_bound"]
        + "about " * (preflight.plan.codec.name != "raw")
        + format_bytes(report["bytes"])
        + ("" if free is None else f", with {format_bytes(free)} free"),
        "shards": f"{report['shards']:,}"
        + f", {preflight.shards_done:,} written already" * bool(preflight.shards_done),
    }
    title = "Plan, if every answer reaches --max-new-tokens" if preflight.plan.generates else "Plan"
    yield from views.table(title, rows)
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


def _announce(preflight: Preflight, terminal: Terminal) -> None:
    if preflight.complete:
        terminal.note("The cache is complete already: nothing to capture.")
        return
    for line in _preflight_lines(preflight):
        terminal.note(line)
    for warning in preflight.warnings:
        terminal.warn(warning)


def _dry_run(job: Capture, terminal: Terminal, settings: dict[str, Any]) -> None:
    preflight = job.preview()
    decoder = SpanDecoder(job.source.tokenizer_json())
    lines = list(_preflight_lines(preflight))
    sizes = {
        name: "about " * (name != "raw") + format_bytes(size) + ", lossy" * Codec.parse(name).lossy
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
    report = _preflight_report(preflight) | {
        "dry_run": True,
        "examples": examples,
        "server_command": job.server_command,
        "settings": settings,
    }
    terminal.result(report, lines)
    if preflight.refusal:
        raise typer.Exit(1)
