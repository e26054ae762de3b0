"""The go/no-go check that a dry run shows and a real run makes first."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from speccache.errors import DamagedFileError, PreflightError
from speccache.format import paths
from speccache.format.description import Reject
from speccache.format.documents import Plan
from speccache.format.paths import HARMLESS
from speccache.reading import folder
from speccache.reading.description import read_description
from speccache.reporting import format_bytes, name_some, terms
from speccache.storage import Store
from speccache.writing.forecast import Forecast
from speccache.writing.planning import Preparation
from speccache.writing.prompts import Prompt
from speccache.writing.runs import HASH_FOLDER, JOB_FOLDER
from speccache.writing.window.budget import Budget

EXAMPLES = 3
_ESTIMATE_MARGIN = 1.25
# What a window keeps beside its shards, in its prompts and its summaries.
_KEPT_TOKEN_BYTES, _KEPT_SAMPLE_BYTES = 11, 3000
_OUR_FILES = {paths.INDEX, paths.REJECTS, paths.HEAD, paths.WEIGHTS, paths.CONFIG, paths.TOKENIZER}


@dataclass(frozen=True)
class Preflight:
    """What a capture is about to do. It may go ahead unless `refusal` says why not."""

    plan: Plan
    complete: bool
    shards_done: int
    bytes_to_write: int
    #: None where the storage does not say.
    free_bytes: int | None
    warnings: tuple[str, ...]
    refusal: str | None
    examples: tuple[Prompt, ...] = ()
    first_rejects: tuple[Reject, ...] = ()
    #: For a new cache. All but that of `raw` are estimates.
    bytes_by_codec: dict[str, int] = field(default_factory=dict)
    #: With a window: its size and epochs, and what it has room for.
    window: dict[str, Any] | None = None


def assess(
    store: Store,
    forecast: Forecast,
    preparation: Preparation | None,
    world_size: int,
    budget: Budget | None = None,
) -> Preflight:
    plan = forecast.plan
    complete = store.exists(paths.MANIFEST)
    done = folder.published_shards(store)
    missing = [number for number in range(len(plan.shards)) if number not in done]
    weights = store.size(paths.WEIGHTS) if store.exists(paths.WEIGHTS) else 0
    to_write = 0 if complete else max(0, forecast.total - forecast.shard_bytes - weights)
    scratch = preparation.spool.size if preparation and missing else 0
    kept = _KEPT_TOKEN_BYTES * plan.totals.tokens + _KEPT_SAMPLE_BYTES * plan.totals.samples
    shrink, other_bytes = terms().shrink, forecast.head_bytes + kept
    if budget is not None:
        most = budget.window.bytes + other_bytes - forecast.shard_bytes - weights
        to_write, shrink = min(to_write + other_bytes, max(0, most)), "give a smaller --window"
    free = store.free_bytes()
    is_estimate = plan.codec.name != "raw"
    lack_of_room = (
        f"The {terms().work} needs {'up to ' if plan.bytes_are_upper_bound else ''}"
        f"{'about ' if is_estimate else ''}{format_bytes(to_write + scratch)} "
        f"more, and {store.name} has {format_bytes(free or 0)} free. "
        f"Make room, give another {terms().out}, or {shrink}."
    )
    is_short = free is not None and not complete and to_write + scratch > free
    refusal = None
    if complete:
        pass
    elif too_large := budget.refusal() if budget else forecast.refusal():
        refusal = too_large
    elif is_short and not plan.bytes_are_upper_bound:
        refusal = lack_of_room
    else:
        head_bytes = 0 if weights else forecast.head_bytes
        refusal = store.write_refusal(max(forecast.largest_shard(missing), head_bytes))

    warnings = list(plan.input_warnings)
    if budget is not None:
        warnings += budget.warnings(world_size, plan.identity.get("seed") is not None)
    elif correction := forecast.new_warning():
        warnings.append(correction)
    if is_short and plan.bytes_are_upper_bound:
        warnings.append(lack_of_room)
    elif is_estimate and free is not None and to_write <= free < to_write * _ESTIMATE_MARGIN:
        warnings.append(
            f"The size under --codec {plan.codec} is an estimate, and little room is to spare. If "
            "the disk fills up, make room and run the same command again: it resumes."
        )
    if preparation and preparation.unshared_bytes > plan.planned_bytes * _ESTIMATE_MARGIN:
        warnings.append(
            "The size counts on shared prefixes being stored once. If the target gives a prefix "
            f"other values in each batch, as it may on a GPU, --codec {plan.codec} takes up to "
            f"{format_bytes(preparation.unshared_bytes)}."
        )
    if world_size > len(plan.shards) and missing:
        warnings.append(
            f"{world_size - len(plan.shards)} of {world_size} ranks would idle, since a rank owns "
            f"whole shards and there are {len(plan.shards)}. For a new cache, --shard-tokens "
            f"{max(1, plan.totals.tokens // (4 * world_size))} gives every rank work."
        )
    return Preflight(
        plan=plan,
        complete=complete,
        shards_done=len(plan.shards) - len(missing),
        bytes_to_write=to_write,
        free_bytes=free,
        warnings=tuple(warnings),
        refusal=refusal,
        examples=_examples(preparation) if preparation else (),
        first_rejects=tuple(preparation.spool.first_rejects) if preparation else (),
        bytes_by_codec=preparation.bytes_by_codec if preparation else {},
        window=budget.describe() | {"other_bytes": other_bytes} if budget else None,
    )


def find_plan(store: Store) -> Plan | None:
    """Return the folder's plan, or None if it may be given one. Refuse any other folder."""
    if file := store.file_in_the_way():
        raise PreflightError(f"{file} is a file. Give a folder as {terms().out}.")
    foreign = _foreign_files(store) if not store.exists(paths.PLAN) else [paths.PLAN]
    # Looked at last: another rank may have published the plan, and more, during the listing.
    if folder.holds_document(store, paths.PLAN):
        return folder.read_plan(store)
    if folder.holds_document(store, paths.MANIFEST) or (
        store.exists(paths.PLAN) and _holds_our_shards(store)
    ):
        raise DamagedFileError(paths.PLAN, "is missing or unreadable")
    if foreign:
        raise PreflightError(
            f"{store.name} holds something other than a speccache {terms().work} "
            f"({name_some(foreign, 4)}), and was left as it is. "
            f"Give a new or empty folder as {terms().out}."
        )
    return None


def _foreign_files(store: Store) -> list[str]:
    """List the files that a capture would not have left in a folder that has no plan."""
    patterns = {paths.PREPARED: paths.PREPARED_NAME, paths.RUNS: paths.RUN_NAME}
    known = HARMLESS | {paths.STAGING, paths.REPAIR, paths.SET_ASIDE, JOB_FOLDER, HASH_FOLDER}
    known.add(paths.FOLLOWED)
    if store.exists(paths.WINDOW_STATE):
        known.add(paths.WINDOW)
        patterns[paths.SUMMARIES] = paths.SUMMARY_NAME
    if folder.holds_document(store, paths.HEAD) or _holds_our_shards(store):
        patterns[paths.SHARDS] = paths.SHARD_NAME
        known |= _OUR_FILES
    foreign = []
    for name in store.names():
        is_ours = name in patterns or any(path.startswith(f"{name}/") for path in known)
        if is_ours and store.kind(name) == "folder":
            foreign += [
                f"{name}/{inner}"
                for inner in store.names(name)
                if f"{name}/{inner}" not in known
                and not (name in patterns and patterns[name].fullmatch(inner))
            ]
        elif name not in known:
            foreign.append(name)
    return foreign


def _holds_our_shards(store: Store) -> bool:
    for number in sorted(folder.published_shards(store))[:1]:
        try:
            with store.open(paths.shard(number)) as file:
                read_description(file)
        except DamagedFileError:
            return False
        return True
    return False


def _examples(preparation: Preparation) -> tuple[Prompt, ...]:
    """Return the first, a middle and the last prompt."""
    spool = preparation.spool
    numbers = np.concatenate(preparation.groups)
    numbers = numbers[np.array(spool.lengths)[numbers] > 0]
    positions = sorted({(len(numbers) - 1) * step // (EXAMPLES - 1) for step in range(EXAMPLES)})
    entries = (spool.entry(int(numbers[position])) for position in positions)
    return tuple(entry for entry in entries if isinstance(entry, Prompt))
