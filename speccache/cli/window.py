"""The command unfollow, and how the other commands show a window."""

import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from rich.text import Text

from speccache.cli import views
from speccache.cli.flags import CacheArgument
from speccache.cli.terminal import JsonFlag, Terminal
from speccache.following import trainers
from speccache.reporting import format_bytes, name_some


def unfollow(
    cache: CacheArgument,
    trainer: Annotated[
        str, typer.Option(metavar="NAME", help="As `inspect` or the paused capture names it.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Let a capture with a --window go on without one of its trainers."""
    with Terminal(as_json=as_json).running() as terminal:
        trainers.unfollow(cache, trainer)
        line = f"{cache} no longer waits for {trainer}, which follows again if it runs again."
        terminal.result({"path": cache, "trainer": trainer}, [line])


def lines(report: Mapping[str, Any]) -> Iterator[str | Text]:
    """Show the report of `inspect` on a capture with a window."""
    window, count = report["window"], report["shards"]

    def place(side: Mapping[str, Any]) -> str:
        return (
            f"{side['state']}, past {side['shards_passed']:,} of {count:,} shards in epoch "
            f"{side['epoch']}, as of {max(0, time.time() - side['time']):,.0f} s ago"
        )

    on_disk = window["shards_on_disk"]
    rows = {
        "on disk": f"{len(on_disk):,} of {count:,} shards, {format_bytes(window['bytes_on_disk'])}",
        "shards": name_some(on_disk) or "none",
        "captured": f"{window['shards_captured']:,} shards, at least once",
    }
    if differing := window["recaptures_that_differ"]:
        rows["recaptured"] = (
            f"{differing:,} shards with other bits, by up to {window['largest_difference']:.2%}"
        )
    if capture := window["capture"]:
        rows["window"] = f"{format_bytes(window['bytes'])}, for {window['epochs']} epoch(s)"
        rows["order"] = f"{window['shuffle_shards']} shard(s) are shuffled together"
        rows["capture"] = place(capture)
    for trainer in window["trainers"]:
        waits = "; it waits for the capture" if trainer["state"] == "waiting" else ""
        rows[f"trainer {trainer['name']}"] = place(trainer) + waits
    yield from views.table(f"{report['path']}: a capture with a window", rows)
    if capture and capture["message"]:
        yield capture["message"]


def planned_rows(window: Mapping[str, Any], planned_bytes: int) -> dict[str, str]:
    """Show what the preflight check expects of a window."""
    rows = {
        "size": f"{format_bytes(window['bytes'])}, and {format_bytes(window['other_bytes'])} of "
        "other files",
        "order": f"{window['shuffle_shards']} shard(s) are shuffled together",
    }
    if window["holds_everything"]:
        return rows | {"later epochs": "nothing to capture again: the window holds everything"}
    share, later = window["recomputed_share"], window["epochs"] - 1
    return rows | {
        "later epochs": f"each captures {share:.1%} again, {format_bytes(share * planned_bytes)}",
        "in all": f"{1 + later * share:.2f} times one capture, for {window['epochs']} epoch(s)",
    }
