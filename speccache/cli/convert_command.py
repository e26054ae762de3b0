"""The command convert."""

from typing import Annotated

import typer

from speccache.cli import views
from speccache.cli.flags import FromFlag, LocalCacheFlag, PadIdFlag, SourceLayersFlag, flag
from speccache.cli.terminal import JsonFlag, Terminal
from speccache.format.codec import CODEC_HELP
from speccache.reading.folder import OURS
from speccache.reporting import format_bytes
from speccache.writing.ranks import Rank

_INTERRUPTED = "Interrupted. What was written is safe: run the same command again to resume."


def convert(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SRC", help="A cache, ours or another tool's.")],
    destination: Annotated[
        str,
        typer.Argument(
            metavar="DST", help="A new folder or JSONL file, or a conversion to resume."
        ),
    ],
    source_format: FromFlag = None,
    to: Annotated[
        str,
        flag(
            "FORMAT",
            "speccache (the default), jsonl, automodel, automodel-eagle3, deepspec, specforge, "
            "speculators, modelopt, modelopt-vllm, modelopt-sparse or distillkit.",
        ),
    ] = OURS,
    fields: Annotated[
        str | None, flag("LIST", "Keep only these, of aux, last, prenorm, topk and routes.")
    ] = None,
    layers: Annotated[str | None, flag("LIST", "Keep only these layers, like 1,14,final.")] = None,
    samples: Annotated[
        str | None, flag("LIST", "Keep only these, like 0:100,250. A range leaves out its end.")
    ] = None,
    sources: Annotated[
        list[str] | None, flag("LIST", "Keep only these sources. Repeatable.")
    ] = None,
    min_tokens: Annotated[int | None, flag("N", "Leave out samples with fewer tokens.")] = None,
    max_tokens: Annotated[int | None, flag("N", "Leave out samples with more tokens.")] = None,
    ids: Annotated[list[str] | None, flag("LIST", "Keep only these ids. Repeatable.")] = None,
    ids_file: Annotated[str | None, flag("FILE", "The same, with one id on each line.")] = None,
    share: Annotated[
        float | None, flag("SHARE", "Keep this share of the conversations, like 0.02.", "--share")
    ] = None,
    drop_share: Annotated[float | None, flag("SHARE", "Keep all that --share would not.")] = None,
    seed: Annotated[int | None, flag("N", "Draws that share. Default: 0.", "--seed")] = None,
    drop_repeats: Annotated[
        bool,
        typer.Option(
            "--drop-repeats", help="Leave out samples with an earlier one's tokens and mask."
        ),
    ] = False,
    codec: Annotated[str | None, flag("NAME", CODEC_HELP)] = None,
    shard_tokens: Annotated[
        int | None, flag("N", "Tokens per shard. Default: by the cache's size.")
    ] = None,
    source_layers: SourceLayersFlag = None,
    pad_id: PadIdFlag = None,
    source_temperature: Annotated[
        float | None, flag("T", "The temperature of a sparse dump's policy.")
    ] = None,
    source_top_p: Annotated[float | None, flag("P", "The top-p of that policy.")] = None,
    local_cache: LocalCacheFlag = None,
    model: Annotated[
        str | None,
        flag("NAME", "The target that made SRC: adds its head, norm and config.", "--model"),
    ] = None,
    model_name: Annotated[
        str | None, flag("NAME", "The target's name in an export. Default: as captured.")
    ] = None,
    seq_length: Annotated[
        int | None, flag("N", "Automodel's padded length. Default: the longest sample.")
    ] = None,
    draft_vocab_size: Annotated[
        int | None, flag("N", "Also export an EAGLE-3 draft's vocabulary of this size.")
    ] = None,
    top_k: Annotated[
        int | None, flag("K", "Add top-k from last_hidden, or cut automodel-eagle3's target_probs.")
    ] = None,
    topk_kind: Annotated[str | None, flag("KIND", "Of the added top-k: raw or policy.")] = None,
    topk_rows: Annotated[
        str | None, flag("ROWS", "Its rows: supervised (the default) or all.")
    ] = None,
    temperature: Annotated[float | None, flag("T", "Its policy's temperature. Default: 1.")] = None,
    top_p: Annotated[float | None, flag("P", "Its policy's top-p. Default: 1.")] = None,
    device: Annotated[
        str | None,
        flag("NAME", "Where it is computed: cpu, cuda or cuda:N. Default: a GPU, if any."),
    ] = None,
    max_reject_rate: Annotated[
        float | None, flag("SHARE", "Stop past this share of damaged samples. Default: 0.05.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and say everything; write nothing to DST.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Convert a cache between our format and other tools', or copy a part of one.

    The source is never changed. After any interruption, the same command resumes.
    """
    with Terminal(as_json=as_json).running(_INTERRUPTED) as terminal:
        # Imported here, since it needs torch.
        from speccache.converting import run

        terminal.quiet = not Rank.find().is_rank_zero
        settings = {name: value for name, value in context.params.items() if name != "as_json"}
        settings |= {"sources": sources or None, "ids": ids or None}
        report = run.convert(**settings, reporter=terminal)
        size = format_bytes(report["bytes"])
        rows = views.counts(report) | views.repeat_rows(report)
        rows["size"] = f"about {size}" if dry_run else size
        if report.get("digest"):
            rows = views.cache_rows(report)
        state = "go" if dry_run else "complete"
        lines = [*views.table(f"{destination} ({to}): {state}", rows)]
        if codec and "fields" in report:
            lines += views.table("Fields", views.field_rows(report))
        terminal.result(report, lines)
