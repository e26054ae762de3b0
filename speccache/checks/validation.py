"""`speccache validate`: read every byte of a cache, and list all that is wrong."""

import contextlib
import os
from typing import Any

import numpy as np

from speccache.checks.findings import Findings, Judgement
from speccache.checks.fit import DraftLike, as_draft, find_misfits
from speccache.checks.integrity import IntegrityCheck
from speccache.checks.meaning import check_meaning
from speccache.checks.result import Validation
from speccache.checks.samples import open_samples
from speccache.checks.teacher.settings import Teacher
from speccache.errors import DamagedCacheError, DamagedFileError, IncompleteCacheError, Problem
from speccache.foreign.declared import Declared
from speccache.foreign.finding import is_foreign
from speccache.reading import folder
from speccache.reporting import Reporter
from speccache.storage import open_snapshot
from speccache.writing.runs import old_fsdp_warning

_NEEDS_A_COMPLETE_CACHE = (
    "that takes a complete cache, such as one of the same command with --limit 100 and no --window"
)


def validate(
    path: str | os.PathLike[str],
    *,
    meaning: bool = True,
    teacher: Teacher | str | os.PathLike[str] | None = None,
    draft: DraftLike | None = None,
    reporter: Reporter | None = None,
    **declared: Any,
) -> Validation:
    """Check a cache's structure, checksums and values. An incomplete one is checked too.

    Args:
        meaning: Also check, from a few rows and the cached head, what the values mean.
        teacher: The model with which to recompute a few samples.
        draft: The draft to check against the cache, as for `check_fit`.
        declared: What another tool's cache does not say, in the keywords of `Dataset`.
    """
    reporter = reporter or Reporter()
    said = Declared.parse(**declared)
    checks = {"meaning": meaning, "teacher": teacher is not None, "draft": draft is not None}
    asked = [name for name in checks if checks[name]]
    # These are opened first, so that a mistyped teacher or draft fails before any shard is read.
    samples = expected = runs = None
    # The integrity check will list such damage.
    with contextlib.suppress(DamagedCacheError, IncompleteCacheError):
        samples = open_samples(path, said) if asked else None
    if samples is not None and draft is not None:
        expected = as_draft(draft, samples)
    if samples is not None and teacher is not None:
        from speccache.checks.teacher.runs import TeacherRuns

        teacher = teacher if isinstance(teacher, Teacher) else Teacher(teacher)
        runs = TeacherRuns(teacher, samples, reporter)

    if foreign := is_foreign(path, said):
        from speccache.checks.foreign_integrity import validate_foreign

        result = validate_foreign(path, said, reporter)
    else:
        store = open_snapshot(path)
        folder.require_cache(store)
        said.require_none(store.name)
        # First, so that an outage which hides the runs' records also stops the check.
        warning = old_fsdp_warning(store) if teacher is None else None
        result = IntegrityCheck(store, reporter).run()
        result.warnings += [warning] if warning else []

    # No command repairs another tool's cache, so its intact samples are checked as they are.
    if samples is not None and (foreign or result.valid):
        samples.skipped = {p.sample for p in result.problems if p.sample is not None}
        try:
            with np.errstate(all="ignore"):
                findings = check_meaning(samples) if meaning else Findings(samples)
                if runs is not None:
                    from speccache.checks.teacher.comparison import compare_with_teacher

                    compare_with_teacher(findings, runs, reporter)
                if expected is not None:
                    result.fit = find_misfits(samples, expected, reporter)
        except DamagedFileError as error:
            result.problems.append(Problem(error.file, error.cause))
        except DamagedCacheError:
            if result.valid:
                raise
        else:
            result.judgements += findings.judgements
            result.problems += findings.problems
            result.warnings += findings.warnings
            return result
    cause = _NEEDS_A_COMPLETE_CACHE if result.has_window else "fix the problems first"
    result.judgements += [Judgement(name, "could not be judged", cause) for name in asked]
    return result
