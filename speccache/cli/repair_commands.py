"""The commands repair and merge."""

import dataclasses
import shlex
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from speccache.checks.summary import describe_manifest
from speccache.cli import views
from speccache.cli.flags import CacheArgument, flag, given_flags, switch
from speccache.cli.terminal import JsonFlag, Terminal
from speccache.errors import UsageError
from speccache.repairing import merge as merging
from speccache.repairing import repair as repairing
from speccache.repairing.salvage import salvage
from speccache.repairing.settings import OVERRIDES
from speccache.reporting import format_count, name_some
from speccache.storage import open_store
from speccache.writing.ranks import Rank

_INTERRUPTED = "Interrupted. Nothing is lost: run the same command again to resume."
_SHOWN_LOST = 20


def repair(
    context: typer.Context,
    cache: CacheArgument,
    backups: Annotated[
        list[str] | None,
        flag("CACHE", "Take intact files from this copy, or merged cache. Repeatable.", "--backup"),
    ] = None,
    accept_new_digest: Annotated[
        bool, typer.Option("--accept-new-digest", help="Go on where the new values differ.")
    ] = False,
    salvage_into: Annotated[
        str | None, flag("CACHE", "Only copy the intact samples into a new cache.", "--salvage")
    ] = None,
    reopen: Annotated[
        bool,
        typer.Option("--reopen", help="Set the damage aside, for the cache's own writer to redo."),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the damage and the capture's settings.")
    ] = False,
    model: Annotated[str | None, flag("NAME", "The target, if it has moved.", "--model")] = None,
    revision: Annotated[str | None, flag("REF", "Its branch, tag or commit.")] = None,
    data: Annotated[
        list[str] | None, flag("PATH", "The data, if it has moved. Repeatable.")
    ] = None,
    chat_template: Annotated[str | None, flag("FILE", "The template, if it has moved.")] = None,
    device: Annotated[
        str | None, flag("NAME", "cpu, cuda or cuda:N. Default: the rank's GPU, if any.")
    ] = None,
    fsdp: Annotated[int | None, flag("N", "Default: the capture's.")] = None,
    ep: Annotated[int | None, flag("N", "Default: the capture's.")] = None,
    stream_layers: Annotated[bool | None, switch("Default: the capture's.")] = None,
    url: Annotated[
        list[str] | None, flag("URL", "The server, never taken from a cache.", "--url")
    ] = None,
    engine_options: Annotated[
        list[str] | None, flag("KEY=VALUE", "As in capture. Repeatable.", "--engine-option")
    ] = None,
    trust_remote_code: Annotated[
        bool | None, switch("Run the model's own code. Never taken from a cache.")
    ] = None,
    stall_timeout: Annotated[float | None, flag("SECONDS", "As in capture.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Replace a cache's damaged or missing files, and end with its original digest.

    It captures only those shards again, with the settings that the cache records. After any
    interruption, the same command resumes. Under torchrun the ranks share the work.
    """
    with Terminal(as_json=as_json).running(_INTERRUPTED) as terminal:
        terminal.quiet = not Rank.find().is_rank_zero
        given = given_flags(context, OVERRIDES)
        if salvage_into is not None:
            if given or backups or accept_new_digest or reopen or dry_run:
                raise UsageError("--salvage only copies, and takes no other flag but --json.")
            _salvage(cache, salvage_into, terminal)
            return
        done = repairing.repair(
            cache,
            backups=backups or (),
            accept_new_digest=accept_new_digest,
            reopen=reopen,
            dry_run=dry_run,
            reporter=terminal,
            **given,
        )
        report = {"path": cache, "dry_run": dry_run, "sound": done.digest is not None}
        terminal.result(report | dataclasses.asdict(done), _repair_lines(cache, done, dry_run))
    raise typer.Exit(1 if dry_run and done.damage else 0)


def _repair_lines(cache: str, done: repairing.Repair, dry_run: bool) -> Iterator[Any]:
    if not done.damage:
        yield f"{cache} is intact, and was left as it is: digest {done.digest}"
        return
    for path in {**done.damage, **done.mended}:
        steps = (done.damage.get(path), done.mended.get(path))
        yield f"{path}: {'; '.join(filter(None, steps))}"
    for settings in done.settings.values():
        yield from views.settings("The capture's settings", settings)
    if done.set_aside:
        folder = "/".join(done.set_aside[0].split("/")[:3])
        yield f"The files that were replaced are in {cache}/{folder}. Delete them when you like."
    if dry_run:
        yield "Nothing was changed. Run the command without --dry-run to repair."
    elif done.digest is None:
        yield f"{cache} is incomplete now. Run what wrote it again: it redoes only those files."
    elif done.original_digest is None:
        yield f"{cache} is intact: digest {done.digest}. No earlier digest was left to compare."
    elif done.digest == done.original_digest:
        yield f"{cache} is repaired, and has its original digest {done.digest}"
    else:
        yield f"{cache} is repaired, with the new digest {done.digest}, not {done.original_digest}"


def _salvage(cache: str, out: str, terminal: Terminal) -> None:
    saved = salvage(cache, out, reporter=terminal)
    report = describe_manifest(open_store(out), saved.manifest)
    # Where not even their ids are left, one entry stands for all of a shard's samples.
    shards = sum(reject.id == reject.file for reject in saved.lost)
    losses = f"Lost: {len(saved.lost) - shards:,} by id"
    if shards:
        losses += f", and {format_count(shards, 'whole shard')}"
    if saved.lost:
        losses += f", listed in {shlex.quote(out)}/rejects.jsonl"
    lines = [
        *views.table(f"{out}: complete", views.cache_rows(report)),
        losses,
        *(f"  - {reject}" for reject in saved.lost[:_SHOWN_LOST]),
    ]
    if saved.lost_files:
        terminal.warn(f"Damaged, and so left out: {name_some(saved.lost_files)}.")
    lost = [reject.model_dump(include={"id", "file", "detail"}) for reject in saved.lost]
    report |= {"dry_run": False, "lost": lost, "lost_files": saved.lost_files}
    terminal.result(report, lines)


def merge(
    caches: Annotated[list[str], typer.Argument(metavar="CACHE", help="Two or more, in order.")],
    out: Annotated[str, flag("CACHE", "The new cache's folder, or a merge to resume.")],
    allow: Annotated[
        list[str] | None,
        flag("NAME", "Let this part of the identity differ, or allow duplicates. Repeatable."),
    ] = None,
    copy: Annotated[bool, typer.Option("--copy", help="Make no hard links.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Join caches of one target and one set of fields into a new cache.

    Shards are cloned or linked where the file system allows, and else copied as they are.
    """
    with Terminal(as_json=as_json).running(_INTERRUPTED) as terminal:
        names = [name for text in allow or () for name in text.replace(",", " ").split()]
        done = merging.merge(caches, out, allow=names, copy=copy, reporter=terminal)
        report = describe_manifest(open_store(out), done.manifest)
        moved = ", ".join(f"{count:,} {how}" for how, count in done.transfers.items())
        rows = views.cache_rows(report) | {"files": moved or "all were there"}
        report |= {"transfers": done.transfers, "duplicates": done.duplicates}
        terminal.result(report, views.table(f"{out}: complete", rows))
