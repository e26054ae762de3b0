"""The command capture. Its flags are the fields of CaptureSettings."""

from typing import Annotated

import typer

from speccache.capturing.config_file import over_config
from speccache.capturing.run import Capture
from speccache.capturing.settings import CaptureSettings
from speccache.checks.summary import describe_answers, describe_manifest, inspect
from speccache.cli import preflight, views
from speccache.cli.flags import flag, given_flags, switch
from speccache.cli.terminal import JsonFlag, Terminal
from speccache.format.codec import CODEC_HELP
from speccache.format.documents import WINDOW_FEATURE
from speccache.storage import open_store
from speccache.writing.preflight import Preflight
from speccache.writing.ranks import Rank
from speccache.writing.timing import summary_rows

_INTERRUPTED = "Interrupted. What was published is safe: run the same command again to resume."


# Every default is None, which leaves the value to the config file and then to CaptureSettings.
def capture(
    context: typer.Context,
    model: Annotated[
        str | None, flag("NAME", "The target: a hub name or a folder.", "--model")
    ] = None,
    data: Annotated[
        list[str] | None, flag("PATH", "A file, folder, glob, hub data set or cache. Repeatable.")
    ] = None,
    out: Annotated[
        str | None, flag("CACHE", "The cache's folder or URL: new, or a capture to resume.")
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
    generate_turns: Annotated[
        str | None, flag("WHICH", "last (the default), or all: every answer of a row, in order.")
    ] = None,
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
    ignore_columns: Annotated[
        str | None, flag("LIST", "Columns to leave unread, like status,messages.weight.")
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
    window: Annotated[
        str | None,
        flag("SIZE", "Keep at most this much of the shards, like 2TB, for trainers that follow."),
    ] = None,
    epochs: Annotated[
        int | None, flag("N", "With --window: how many the trainers read. Default: 1.")
    ] = None,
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
        str | None, flag("NAME", "The producer: transformers (the default), sglang or vllm.")
    ] = None,
    url: Annotated[
        list[str] | None, flag("URL", "A server of --engine sglang or vllm. Repeatable.", "--url")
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

    After any interruption, the same command resumes. The ranks of torchrun, srun or mpirun share
    the work.
    """
    with Terminal(as_json=as_json).running(_INTERRUPTED) as terminal:
        terminal.quiet = not Rank.find().is_rank_zero
        settings = over_config(config, given_flags(context, CaptureSettings.model_fields))
        if settings.dry_run and terminal.quiet:
            return
        job = Capture(settings, reporter=terminal)
        effective = job.settings.model_dump(mode="json")
        for line in views.settings("Settings", effective):
            terminal.note(line)
        if settings.dry_run:
            preflight.dry_run(job, terminal)
        else:
            unchecked_shards = 0

            def announce(checked: Preflight) -> None:
                nonlocal unchecked_shards
                unchecked_shards = 0 if checked.complete else checked.shards_done
                preflight.announce(checked, terminal)

            manifest = job.run(announce)
            store = open_store(settings.out)
            if WINDOW_FEATURE in manifest.required_features:
                report = {} if terminal.quiet else inspect(settings.out)
                report |= {"dry_run": False, "settings": effective, "time": job._time}
                rows = {"trainers": "have all that they still need"} | summary_rows(job._time)
                terminal.result(report, views.table(f"{settings.out}: the capture has ended", rows))
                return
            report = describe_manifest(store, manifest)
            if not terminal.quiet:
                report |= describe_answers(store, manifest)
            for warning in report.pop("warnings", ()):
                terminal.warn(warning)
            report |= {"dry_run": False, "settings": effective}
            report["unchecked_resumed_shards"] = unchecked_shards
            report["time"] = job._time
            rows = views.cache_rows(report) | summary_rows(job._time)
            terminal.result(report, views.table(f"{settings.out}: complete", rows))
