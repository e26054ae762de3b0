"""A checked, resumable cache of what a target model computed, for training draft models.

What only the author of a plug-in needs is in `speccache.plugin`.
"""

from typing import TYPE_CHECKING

from speccache.capturing.run import Capture, capture
from speccache.capturing.settings import CaptureSettings
from speccache.checks.compare import diff
from speccache.checks.fit import Draft, check_fit
from speccache.checks.summary import inspect
from speccache.checks.teacher.settings import Teacher
from speccache.checks.validation import validate
from speccache.copying.run import copy
from speccache.errors import (
    CaptureError,
    DamagedCacheError,
    IdentityError,
    IncompleteCacheError,
    NotACacheError,
    PreflightError,
    RejectedSampleError,
    ResourceError,
    SpeccacheError,
    StorageError,
    UnsupportedCacheError,
    UsageError,
)
from speccache.following.trainers import unfollow
from speccache.format.documents import Manifest
from speccache.format.fields import Field
from speccache.lazy import lazy_names
from speccache.repairing.merge import merge
from speccache.repairing.repair import repair
from speccache.repairing.salvage import salvage
from speccache.reporting import Reporter
from speccache.writing.prompts import Prompt
from speccache.writing.recipe import Recipe
from speccache.writing.writer import Writer

# These need torch, which is slow to import, so they load on first use.
if TYPE_CHECKING:
    from speccache.converting.run import convert
    from speccache.dataset import Dataset
    from speccache.loading.collate import collate
    from speccache.loading.layout import collate_for
    from speccache.loading.loader import Loader
    from speccache.loading.packing import cp_slice, pack
    from speccache.reading.head import Head
else:
    __getattr__, __dir__ = lazy_names(
        globals(),
        {
            "Dataset": "speccache.dataset",
            "Head": "speccache.reading.head",
            "Loader": "speccache.loading.loader",
            "collate": "speccache.loading.collate",
            "collate_for": "speccache.loading.layout",
            "convert": "speccache.converting.run",
            "cp_slice": "speccache.loading.packing",
            "pack": "speccache.loading.packing",
        },
    )

__all__ = [
    "Capture",
    "CaptureError",
    "CaptureSettings",
    "DamagedCacheError",
    "Dataset",
    "Draft",
    "Field",
    "Head",
    "IdentityError",
    "IncompleteCacheError",
    "Loader",
    "Manifest",
    "NotACacheError",
    "PreflightError",
    "Prompt",
    "Recipe",
    "RejectedSampleError",
    "Reporter",
    "ResourceError",
    "SpeccacheError",
    "StorageError",
    "Teacher",
    "UnsupportedCacheError",
    "UsageError",
    "Writer",
    "capture",
    "check_fit",
    "collate",
    "collate_for",
    "convert",
    "copy",
    "cp_slice",
    "diff",
    "inspect",
    "merge",
    "pack",
    "repair",
    "salvage",
    "unfollow",
    "validate",
]
