"""Reads the planned index, the shards' summaries, and the window's and the followers' states."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.documents import (
    AnyDocument,
    HeadDocument,
    Manifest,
    Plan,
    ShardEntry,
    summarize_plan,
)
from speccache.format.following import (
    PLANNED_SCHEMA,
    FollowerState,
    PlannedFiles,
    RecaptureDifference,
    ShardSummary,
    WindowState,
)
from speccache.reading import folder
from speccache.reading.index import parse_index
from speccache.storage import Store

_NO_CHECKSUM = "0" * 32
_READ_ATTEMPTS = 8


def read_planned_files(store: Store, plan: Plan) -> dict[str, bytes]:
    """Return the planned index and the attachments, by the paths that they have in the end."""
    entries = folder.read_document(store, paths.planned_files(plan.id), PlannedFiles).files
    return {
        entry.path: folder.read_verified(
            store, paths.prepared_attachment(plan.id, entry.path), entry
        )
        for entry in entries
    }


def parse_planned_index(files: dict[str, bytes], plan: Plan) -> pa.Table:
    path = paths.prepared_attachment(plan.id, paths.INDEX)
    try:
        table = parse_index(files.get(paths.INDEX, b""), PLANNED_SCHEMA)
    except DamagedFileError as error:
        raise DamagedFileError(path, error.cause) from None
    if not len(table) == plan.totals.samples == sum(shard.samples for shard in plan.shards):
        raise DamagedFileError(path, "does not list the plan's samples")
    return table


def first_samples(plan: Plan) -> NDArray[np.int64]:
    """Return the planned index's first row of each shard, and then its length."""
    return np.cumsum([0, *(shard.samples for shard in plan.shards)])


def planned_manifest(store: Store, plan: Plan) -> Manifest:
    """Describe the cache that a plan will make. The plan's id stands in for the digest."""
    head = folder.read_document(store, paths.HEAD, HeadDocument) if plan.has_head else None
    shards = (
        ShardEntry(
            path=paths.shard(number),
            bytes=0,
            plan=plan.id,
            codec=plan.codec,
            samples=shard.samples,
            body_bytes=0,
            tail_checksum=_NO_CHECKSUM,
        )
        for number, shard in enumerate(plan.shards)
    )
    return Manifest(
        required_features=plan.required_features,
        digest=plan.id,
        totals=plan.totals,
        fields=plan.fields,
        target=plan.target,
        tokenizer=plan.tokenizer,
        head=head.head if head else None,
        plans=(summarize_plan(plan),),
        files=(head.weights,) if head else (),
        shards=tuple(shards),
    )


def read_summary(store: Store, plan: Plan, number: int) -> ShardSummary | None:
    """Return None for a shard that has never been captured."""
    path = paths.summary(number)
    try:
        summary = folder.read_document(store, path, ShardSummary)
    except DamagedFileError:
        if not store.exists(path):
            return None
        summary = folder.read_document(store, path, ShardSummary)  # It may have just appeared.
    if (summary.plan, summary.number) != (plan.id, number):
        raise DamagedFileError(path, "belongs to another capture or shard")
    return summary


def summarized_shards(store: Store) -> set[int]:
    matches = map(paths.SUMMARY_NAME.fullmatch, store.names(paths.SUMMARIES))
    return {int(match[1]) for match in matches if match}


def read_window_state(store: Store, plan_id: str) -> WindowState | None:
    state = _read_state(store, paths.WINDOW_STATE, WindowState)
    return state if state and state.plan == plan_id else None


def read_follower(store: Store, plan_id: str, name: str) -> FollowerState | None:
    state = _read_state(store, f"{paths.FOLLOWERS}/{name}", FollowerState)
    return state if state and state.plan == plan_id else None


def read_followers(store: Store, plan_id: str) -> dict[str, FollowerState]:
    """Return the followers' states by their files' names."""
    names = filter(paths.FOLLOWER_NAME.fullmatch, store.names(paths.FOLLOWERS))
    return {name: state for name in names if (state := read_follower(store, plan_id, name))}


def read_difference(store: Store, number: int) -> RecaptureDifference | None:
    return _read_state(store, paths.difference(number), RecaptureDifference)


def _read_state(store: Store, path: str, kind: type[AnyDocument]) -> AnyDocument | None:
    """A file in runs/ may be missing, or cut short by a power loss."""
    for _ in range(_READ_ATTEMPTS):
        try:
            return folder.read_document(store, path, kind)
        except DamagedFileError:
            # At a URL a read takes two requests, between which the file may be replaced.
            if not store.exists(path):
                break
    return None
