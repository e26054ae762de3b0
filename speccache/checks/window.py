"""What `inspect` and `validate` say of a capture with a window."""

from collections.abc import Iterator
from typing import Any

from speccache.errors import DamagedFileError, Problem
from speccache.following import files
from speccache.following.trainers import Trainer, as_trainers, describe_pause, how_to_unfollow
from speccache.following.watch import last_run
from speccache.format import paths
from speccache.format.documents import Plan
from speccache.format.following import WindowState
from speccache.reading.shard import ShardReader
from speccache.storage import Store
from speccache.writing.spool import read_prepared
from speccache.writing.window import summaries


def describe_window(store: Store, plan: Plan, on_disk: dict[int, int]) -> dict[str, Any]:
    """`on_disk` has the size of each shard that is there."""
    state = files.read_window_state(store, plan.id)
    trainers = as_trainers(files.read_followers(store, plan.id).values())
    names = map(paths.SUMMARY_NAME.fullmatch, store.names(paths.DIFFERENCES))
    differences = [files.read_difference(store, int(name[1])) for name in names if name]
    measured = [difference.relative_difference for difference in differences if difference]
    report: dict[str, Any] = {
        "shards_on_disk": sorted(on_disk),
        "bytes_on_disk": sum(on_disk.values()),
        "shards_captured": len(files.summarized_shards(store) | on_disk.keys()),
        "recaptures_that_differ": len(measured),
        "largest_difference": max(measured, default=None),
        "trainers": [_describe_trainer(store, plan, state, trainer) for trainer in trainers],
    }
    if state is None:
        return report | dict.fromkeys(("bytes", "epochs", "shuffle_shards", "capture"))
    has_failed = last_run(store).get("state") == "failed"
    return report | {
        "bytes": state.window_bytes,
        "epochs": state.epochs,
        "shuffle_shards": state.shuffle_shards,
        "capture": {
            "state": "stopped" if has_failed else state.state,
            **_place(plan, state.captured_up_to),
            "time": state.time,
            "waits_for": list(state.waits_for),
            "message": describe_pause(store, state, trainers)
            if state.state == "paused" and not has_failed
            else None,
        },
    }


def _describe_trainer(
    store: Store, plan: Plan, state: WindowState | None, trainer: Trainer
) -> dict[str, Any]:
    is_done = state is not None and trainer.position >= state.epochs * len(plan.shards)
    activity = "waiting" if trainer.waiting else "reading"
    return {
        "name": trainer.name,
        "state": "done" if is_done else "unfollowed" if trainer.released else activity,
        **_place(plan, trainer.position),
        "world_size": trainer.world_size,
        "slowest_ranks": list(trainer.slowest_ranks),
        "time": trainer.time,
        "to_unfollow": how_to_unfollow(store, trainer.name),
    }


def _place(plan: Plan, position: int) -> dict[str, int]:
    epoch, passed = divmod(position, len(plan.shards))
    if epoch and not passed:
        epoch, passed = epoch - 1, len(plan.shards)
    return {"epoch": epoch + 1, "shards_passed": passed}


def check_against_summary(store: Store, plan: Plan, shard: ShardReader) -> Iterator[Problem]:
    number, entry = shard.description.header.number, shard.description.entry
    try:
        first = files.read_summary(store, plan, number)
    except DamagedFileError:
        return  # `check_other_files` lists it.
    if first is None:
        return
    found = summaries.summarize(plan, shard)
    if cause := summaries.token_mismatch(first, found):
        yield Problem(entry.path, f"was captured again, and {cause}")
    elif changed := summaries.changed_samples(first, found):
        noted = files.read_difference(store, number)
        if noted is None or noted.tail_checksum != entry.tail_checksum:
            cause = f"has {changed:,} sample(s) that differ from its summary, with no record of it"
            yield Problem(entry.path, cause)


def check_other_files(store: Store, plan: Plan) -> Iterator[Problem]:
    """Check all that a trainer or a recapture needs beside the shards."""
    try:
        files.parse_planned_index(files.read_planned_files(store, plan), plan)
    except DamagedFileError as error:
        yield Problem(error.file, error.cause)
    for number in sorted(files.summarized_shards(store)):
        try:
            files.read_summary(store, plan, number)
        except DamagedFileError as error:
            yield Problem(error.file, error.cause)
    for number, planned in enumerate(plan.shards):
        try:
            read_prepared(store, planned.prompts)
        except DamagedFileError as error:
            yield Problem(error.file, f"{error.cause} (the prompts of shard {number})")
