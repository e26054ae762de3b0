"""The drafts by name."""

from speccache_draft.attached import AttachedDraft
from speccache_draft.dflash import DFlash
from speccache_draft.dspark import DSpark
from speccache_draft.eagle3 import Eagle3
from speccache_draft.model import DraftModel
from speccache_draft.settings import Algorithm

ATTACHED: dict[Algorithm, type[AttachedDraft]] = {
    "dspark": DSpark,
    "dflash": DFlash,
    "eagle3": Eagle3,
}


def find_algorithm(name: Algorithm) -> type[DraftModel]:
    if name == "external":
        # The others train without transformers.
        from speccache_draft.external import External

        return External
    return ATTACHED[name]
