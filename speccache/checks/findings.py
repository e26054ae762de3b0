"""Collects the results of the checks of a cache's values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from speccache.checks.samples import Samples
from speccache.errors import WHOLE_CACHE, Problem

Verdict = Literal["passed", "failed", "could not be judged"]


@dataclass(frozen=True)
class Judgement:
    check: str
    verdict: Verdict
    detail: str

    def __str__(self) -> str:
        return f"{self.check}: {self.verdict}" + (f" ({self.detail})" if self.detail else "")


@dataclass
class Findings:
    samples: Samples
    judgements: list[Judgement] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: Samples that look odd, for a teacher to recompute.
    suspects: list[int] = field(default_factory=list)

    def passed(self, check: str, detail: str) -> None:
        self.judgements.append(Judgement(check, "passed", detail))

    def inconclusive(self, check: str, why: str) -> None:
        self.judgements.append(Judgement(check, "could not be judged", why))

    def failed(self, check: str, cause: str) -> None:
        """Record a problem of the whole cache."""
        self.judgements.append(Judgement(check, "failed", ""))
        self.problems.append(Problem(WHOLE_CACHE, cause, in_values=True))

    def by_sample(self, check: str, causes: Mapping[int, Collection[str]], passing: str) -> None:
        """Record each checked sample's problems. One that all have is reported for the cache."""
        if not any(causes.values()):
            self.passed(check, passing)
            return
        self.judgements.append(Judgement(check, "failed", ""))
        reader = self.samples.reader
        for cause in dict.fromkeys(cause for found in causes.values() for cause in found):
            numbers = [number for number, found in causes.items() if cause in found]
            if len(numbers) == len(causes) > 1:
                self.problems.append(Problem(WHOLE_CACHE, cause, in_values=True))
            else:
                self.problems += [
                    Problem(reader.shard_of(n), cause, n, reader.sample_id(n), in_values=True)
                    for n in numbers
                ]
