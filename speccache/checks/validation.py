"""`speccache validate`: read every byte of a cache, and list all that is wrong."""

import os
from functools import partial
from typing import Any

from speccache.checks.fit import DraftLike
from speccache.checks.integrity import IntegrityCheck
from speccache.checks.opening import open_samples
from speccache.checks.result import Validation
from speccache.checks.teacher.settings import Teacher
from speccache.checks.value_checks import ValueChecks
from speccache.foreign.declared import Declared
from speccache.foreign.finding import is_foreign
from speccache.reading import folder
from speccache.reporting import Reporter
from speccache.storage import open_store


def validate(
    path: str | os.PathLike[str],
    *,
    meaning: bool = True,
    teacher: Teacher | str | os.PathLike[str] | None = None,
    draft: DraftLike | None = None,
    reporter: Reporter | None = None,
    **declared: Any,
) -> Validation:
    """Check a cache's structure, checksums and values. Of an incomplete one, what is there.

    Args:
        meaning: Also judge, from a few rows and the cached head, what the values mean.
        teacher: The model with which to recompute a few samples.
        draft: The draft to hold against the cache, as for `check_fit`.
        declared: What another tool's cache does not say, in the keywords of `Dataset`.
    """
    reporter = reporter or Reporter()
    said = Declared.parse(**declared)
    judge = ValueChecks(partial(open_samples, path, said), reporter, meaning, teacher, draft)
    if is_foreign(path, said):
        from speccache.checks.foreign_integrity import validate_foreign

        result = validate_foreign(path, said, reporter)
        # No command mends such a cache, so its sound samples are judged as they are.
        judge.add_to(result, may_go_on=True)
        return result
    store = open_store(path)
    folder.require_cache(store)
    said.require_none(store.name)
    result = IntegrityCheck(store, reporter).run()
    judge.add_to(result, may_go_on=result.valid)
    return result
