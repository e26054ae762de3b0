"""Why a repair stops, and what the user can do then."""

import shlex
from typing import Any

from speccache.errors import DamagedCacheError
from speccache.format import paths
from speccache.format.documents import Manifest
from speccache.format.identity import differences
from speccache.repairing.expected_contents import ExpectedContents
from speccache.repairing.recapture import open_work_directory
from speccache.repairing.replacing import FileReplacer
from speccache.repairing.settings import read_runs
from speccache.reporting import name_some
from speccache.storage import Store
from speccache.writing.inheritance import CONVERTED_FROM, SALVAGED_FROM

HOW_TO_SALVAGE = "To keep the intact samples in a new cache, give --salvage FOLDER."


def require_original(expected: ExpectedContents, replacer: FileReplacer, new: Manifest) -> None:
    original, weights = replacer.original_digest, expected.files.get(paths.WEIGHTS)
    lines = [
        f"  {slot.path}: {changed:,} of {total:,} samples have other values"
        for slot, changed, total in replacer.changed_samples()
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
    def environments(store: Store) -> list[dict[str, Any]]:
        runs = (run for run in read_runs(store).values() if run.get("tokens"))
        return [run["environment"] for run in runs if isinstance(run.get("environment"), dict)]

    before = environments(expected.store)
    changes = {
        f"  {name} was {one} and is {other}"
        for plan in expected.plans
        for now in environments(open_work_directory(expected.store, plan))[-1:]
        for earlier in before
        for name, one, other in differences(earlier, now)
    }
    return sorted(changes)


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
