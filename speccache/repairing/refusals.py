"""The errors that stop a repair, each with its remedy."""

import shlex

from speccache.errors import DamagedCacheError
from speccache.format import paths
from speccache.format.documents import Manifest
from speccache.repairing.expected_contents import ExpectedContents
from speccache.repairing.recapture import open_work_directory
from speccache.repairing.replacing import FileReplacer
from speccache.reporting import name_some
from speccache.writing.inheritance import CONVERTED_FROM, SALVAGED_FROM
from speccache.writing.runs import environment_changes, environments, read_runs

HOW_TO_SALVAGE = "To keep the intact samples in a new cache, give --salvage FOLDER."


def require_original(replacer: FileReplacer, new: Manifest) -> None:
    expected = replacer.expected
    original, weights = replacer.original_digest, expected.files.get(paths.WEIGHTS)
    lines = [
        f"  {shard.path}: {changed:,} of {total:,} samples have other values"
        for shard, changed, total in replacer.changed_samples()
    ][:12]
    if original not in (None, new.digest):
        lines.append(f"  the digest was {original}, and would be {new.digest}")
    if weights not in (None, new.file(paths.WEIGHTS)):
        lines.append(f"  {paths.WEIGHTS} has other weights")
    if lines:
        raise DamagedCacheError(
            f"The repair of {expected.store.name} stopped, since it would change the cache:\n"
            + "\n".join([*lines, *_environment_changes(expected)])
            + "\nRun it on the hardware and versions of the capture, or give a copy with "
            "--backup. Or give --accept-new-digest: what was captured is kept, and used then."
        )


def _environment_changes(expected: ExpectedContents) -> list[str]:
    before = environments(read_runs(expected.store).values())
    repairs = (read_runs(open_work_directory(expected.store, plan)) for plan in expected.plans)
    now = [latest for runs in repairs for latest in environments(runs.values())[-1:]]
    return [f"  {change}" for change in environment_changes(before, now)]


def unobtainable(expected: ExpectedContents, lacking: list[str]) -> DamagedCacheError:
    if len(expected.plans) > 1:
        remedy = "Give a copy, or an intact cache that they were merged from, with --backup."
    else:
        origin, writer = next(iter(expected.plans.values())).origin, "program"
        if source := origin.get(CONVERTED_FROM):
            writer = f"`speccache convert {shlex.quote(source)}` command"
        elif source := origin.get(SALVAGED_FROM):
            writer = f"`speccache repair {shlex.quote(source)} --salvage` command"
        remedy = (
            f"Give a copy with --backup. Or give --reopen, and then run the {writer} that wrote "
            "the cache again: it redoes only those files."
        )
    return DamagedCacheError(
        f"{expected.store.name} lacks an intact {name_some(lacking)}, which `speccache "
        f"capture` did not write and cannot write again. {remedy} {HOW_TO_SALVAGE}"
    )
