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
        str, typer.Argument(metavar="DST", help="A new folder, or a conversion to resume.")
    ],
    source_format: FromFlag = None,
    to: Annotated[
        str,
        flag(
            "FORMAT",
            "speccache (the default), automodel, automodel-eagle3, deepspec, specforge, "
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
        int | None, flag("K", "Keep the K best of automodel-eagle3's target_probs.")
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
        report = run.convert(**settings, reporter=terminal)
        size = format_bytes(report["bytes"])
        rows = views.counts(report) | {"size": f"about {size}" if dry_run else size}
        if report.get("digest"):
            rows = views.cache_rows(report)
        state = "go" if dry_run else "complete"
        terminal.result(report, views.table(f"{destination} ({to}): {state}", rows))
