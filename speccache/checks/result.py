"""What `validate` returns, and the remedy that goes with it."""

from dataclasses import dataclass, field

from speccache.checks.findings import Judgement
from speccache.checks.fit import Fit
from speccache.errors import Problem
from speccache.reading import folder
from speccache.writing.window.capture import HOW_TO_FIX

_RECAPTURE = (
    "The values were written so, and no copy will fix them: capture again into a new folder."
)


@dataclass
class Validation:
    """What `validate` found. The cache is valid if there are no problems."""

    complete: bool
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    samples: int = 0
    bytes: int = 0
    digest: str | None = None
    #: The result of each check of the values.
    judgements: list[Judgement] = field(default_factory=list)
    #: Whether the draft fits, if one was given. A misfit does not make the cache invalid.
    fit: Fit | None = None
    #: Whether it is a capture with a window, which is valid if all that is there is intact.
    has_window: bool = False

    @property
    def valid(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        # Or `assert validate(path)` would pass for any cache.
        return self.valid

    @property
    def remedy(self) -> str | None:
        if self.valid:
            return None
        if any(problem.in_values for problem in self.problems):
            failed = any((j.check, j.verdict) == ("teacher", "failed") for j in self.judgements)
            return ("Check that --teacher is the right model. " if failed else "") + _RECAPTURE
        if self.has_window:
            return HOW_TO_FIX
        if self.complete:
            return folder.HOW_TO_REPAIR
        if len(self.problems) > 1:
            return "`speccache repair` keeps all that is intact, and says how to finish."
        return f"{folder.HOW_TO_FINISH} If the cache was complete once, run `speccache repair`."
