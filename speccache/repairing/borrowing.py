"""A copy's manifest in place of a lost one, which tells a repair the values to end with."""

import contextlib
from collections.abc import Iterable

from speccache.errors import DamagedFileError
from speccache.format import paths
from speccache.format.documents import seal
from speccache.repairing.damage_report import DamageReport, describe
from speccache.repairing.expected_contents import ExpectedContents
from speccache.storage import Store


def borrow_manifest(store: Store, backups: Iterable[ExpectedContents]) -> None:
    """Where nothing in the cache knows its digest, take the manifest of a copy that fits it."""
    whole = [backup.manifest for backup in backups if backup.manifest is not None]
    own = None
    with contextlib.suppress(DamagedFileError):
        own = ExpectedContents.read(store) if whole else None
    if own is not None and DamageReport(own).original_digest():
        return
    for manifest in whole:
        borrowed = ExpectedContents.of(store, manifest, published=False)
        if own is not None and list(own.plans) != list(borrowed.plans):
            continue
        # Another run of the same plan may have other values, and is no copy.
        matches = _matching_shards(borrowed)
        if all(matches) and (matches or own is not None):
            store.overwrite(paths.WITHDRAWN, seal(manifest))
            return


def _matching_shards(outline: ExpectedContents) -> list[bool]:
    """Say of each shard that can be read whether the outline lists it as it is."""
    matches = []
    for slot in outline.slots.values():
        with contextlib.suppress(DamagedFileError):
            matches.append(describe(outline.store, slot.path, slot).entry == slot.entry)
    return matches
