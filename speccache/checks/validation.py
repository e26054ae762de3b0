"""`speccache validate`: read every byte of a cache, and list all that is wrong."""

import contextlib
import os
from typing import Any

import numpy as np

from speccache.checks.findings import Findings, Judgement
from speccache.checks.fit import DraftLike, as_draft, judge_fit
from speccache.checks.integrity import IntegrityCheck
from speccache.checks.meaning import judge_meaning
from speccache.checks.result import Validation
from speccache.checks.samples import Samples, open_samples
from speccache.checks.teacher.settings import Teacher
from speccache.errors import DamagedCacheError, DamagedFileError, IncompleteCacheError, Problem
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
    judge = _ValueChecks(path, said, reporter, meaning, teacher, draft)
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


class _ValueChecks:
    """Made before the bytes are read, so that a mistyped teacher or draft is told at once."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        declared: Declared,
        reporter: Reporter,
        meaning: bool,
        teacher: Teacher | str | os.PathLike[str] | None,
        draft: DraftLike | None,
    ) -> None:
        self._reporter = reporter
        self._meaning = meaning
        asked = {"meaning": meaning, "teacher": teacher is not None, "draft": draft is not None}
        self._asked = [name for name in asked if asked[name]]
        self._samples = self._draft = self._runs = None
        # The check of the bytes will list such damage.
        with contextlib.suppress(DamagedCacheError, IncompleteCacheError):
            self._samples = open_samples(path, declared) if self._asked else None
        if self._samples is None:
            return
        if draft is not None:
            self._draft = as_draft(draft, self._samples)
        if teacher is not None:
            from speccache.checks.teacher.runs import TeacherRuns

            teacher = teacher if isinstance(teacher, Teacher) else Teacher(teacher)
            self._runs = TeacherRuns(teacher, self._samples, reporter)

    def add_to(self, result: Validation, *, may_go_on: bool) -> None:
        if self._samples is not None and may_go_on:
            self._samples.avoided = {p.sample for p in result.problems if p.sample is not None}
            try:
                with np.errstate(all="ignore"):
                    self._judge(self._samples, result)
                return
            except DamagedFileError as error:
                result.problems.append(Problem(error.file, error.cause))
            except DamagedCacheError:
                if result.valid:
                    raise
        result.judgements += [
            Judgement(name, "could not be judged", "mend the problems first")
            for name in self._asked
        ]

    def _judge(self, samples: Samples, result: Validation) -> None:
        findings = judge_meaning(samples) if self._meaning else Findings(samples)
        if self._runs is not None:
            from speccache.checks.teacher.comparison import judge_by_teacher

            judge_by_teacher(findings, self._runs, self._reporter)
        if self._draft is not None:
            result.fit = judge_fit(samples, self._draft, self._reporter)
        result.judgements += findings.judgements
        result.problems += findings.problems
        result.warnings += findings.warnings
