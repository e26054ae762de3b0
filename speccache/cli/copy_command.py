"""The command copy."""

import os
from typing import Annotated

import typer

from speccache.checks.summary import describe_manifest
from speccache.cli import views
from speccache.cli.flags import flag
from speccache.cli.terminal import JsonFlag, Terminal
from speccache.copying import run as copying
from speccache.reporting import format_bytes
from speccache.storage import open_snapshot


def copy(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The cache's folder or URL.")],
    destination: Annotated[
        str, typer.Argument(metavar="DST", help="The copy's folder or URL, or a copy to resume.")
    ],
    card: Annotated[
        bool, typer.Option("--card", help="Write a dataset card as README.md, if there is none.")
    ] = False,
    workers: Annotated[
        int, flag("N", f"Files to copy at once. Default: {copying.DEFAULT_WORKERS}.")
    ] = copying.DEFAULT_WORKERS,
    as_json: JsonFlag = False,
) -> None:
    """Copy a cache between disks, s3:// and hf://, and verify each file on its way.

    The manifest is written last. After any interruption, the same command resumes.
    """
    # The Hub's client would draw a bar for each file over ours.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    interrupted = "Interrupted. Run the same command again to resume."
    with Terminal(as_json=as_json).running(interrupted) as terminal:
        done = copying.copy(source, destination, card=card, workers=workers, reporter=terminal)
        report = describe_manifest(open_snapshot(done.address), done.manifest)
        report |= {"path": destination} | {k: v for k, v in vars(done).items() if k != "manifest"}
        files = f"{done.copied_files:,} copied and verified ({format_bytes(done.copied_bytes)})"
        if done.kept_files:
            files += f", {done.kept_files:,} kept (`speccache validate` reads those in full)"
        rows = views.cache_rows(report) | {"files": files, "address": done.address}
        terminal.result(report, views.table(f"{destination}: complete", rows))
