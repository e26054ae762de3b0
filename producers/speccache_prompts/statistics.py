"""Counting a pass over the data, and stopping one that rejects too much."""

from collections import Counter
from collections.abc import Callable
from functools import cache

from speccache import CaptureSettings, PreflightError
from speccache.plugin import RejectLimit, SourceReport
from speccache_prompts.inputs.raw_rows import CUT_SHORT
from speccache_prompts.notices import REASONING_NOT_PRINTED, Notice
from speccache_prompts.preparer import NO_SUPERVISED_TOKEN, Outcome, label

_ALWAYS_COUNTED = (
    *("rows", "rows_rejected", "samples_cut"),
    *("rows_split", "extra_samples", "extra_tokens"),
)
_MAX_NAMES = 40
_MAX_NAME_LENGTH = 60
_UNREAD_REMEDIES = {
    "column": "If one belongs in the sample, move it into the messages.",
    "message key": "If one belongs in the sample, move it into 'content' or 'reasoning_content'.",
    "template option": "The rows set them, but this chat template has no such variables.",
}
# A warning is cut at 1,000 characters.
_MAX_LIST_LENGTH = 700


class RowStatistics:
    def __init__(
        self, settings: CaptureSettings, warnings: list[str], count_rows: Callable[[], int]
    ) -> None:
        """`count_rows` makes a pass of its own, so it is called only if the rejects look bad."""
        self._count_rows = cache(count_rows)
        self._unread = _UnreadKeys()
        self._settings = settings
        self._limit = RejectLimit(settings.max_reject_rate, "rows")
        self._warnings = dict.fromkeys(warnings)
        self._counts = Counter(dict.fromkeys(_ALWAYS_COUNTED, 0))
        self._tokens = 0
        self._remedies: dict[str, str] = {}
        self._notices: Counter[Notice] = Counter()
        self._first_with: dict[Notice, str] = {}

    @property
    def rows(self) -> int:
        return self._counts["rows"]

    def add(self, outcome: Outcome) -> None:
        counts = self._counts
        counts["rows"] += 1
        if not outcome.prompts:
            reject = outcome.rejects[0]
            counts["rows_rejected"] += 1
            if reject.reason == CUT_SHORT:
                self._warnings[f"{reject.file}: {CUT_SHORT}. Fetch or export it again."] = None
            self._limit.reject(reject)
            if outcome.remedy:
                self._remedies[reject.reason] = outcome.remedy
            # Rejects come in bursts, so only their share of all the rows can end a run early.
            if self._limit.hopeless:
                total = max(self._count_rows(), self.rows)
                if counts["rows_rejected"] / total > self._limit.rate:
                    raise self._too_many_rejects(total)
            return
        self._limit.accept()
        self._unread.add(outcome.unread)
        self._warnings.update(dict.fromkeys(outcome.warnings))
        counts["samples_cut"] += outcome.samples_cut
        if outcome.rejects:
            counts["split_samples_rejected"] += len(outcome.rejects)
        lengths = [len(prompt) for prompt in outcome.prompts]
        self._tokens += sum(lengths)
        counts["rows_split"] += len(lengths) > 1
        counts["extra_samples"] += len(lengths) - 1
        counts["extra_tokens"] += sum(lengths[:-1])
        for notice in outcome.notices:
            self._notices[notice] += 1
            self._first_with.setdefault(notice, outcome.id)

    def finish(self) -> None:
        if not self.rows:
            raise PreflightError(
                f"There are no rows in {', '.join(self._settings.data)}, so "
                f"{NO_SUPERVISED_TOKEN}. Check --data and --split."
            )
        if self._limit.exceeded or not self._tokens:
            raise self._too_many_rejects(self.rows)

    def report(self) -> SourceReport:
        counts, warnings = dict(self._counts), [*self._warnings, *self._unread.warnings()]
        if self._settings.generate and counts["rows_split"]:
            warnings.append(
                f"{counts['rows_split']:,} row(s) have several turns. Each answer is a sample of "
                f"its own, with the conversation before it: {counts['extra_samples']:,} extra "
                "samples."
            )
        elif extra := counts["extra_tokens"]:
            warnings.append(
                f"In {counts['rows_split']:,} row(s) an earlier turn has other tokens as history "
                "than when it was generated (as when a template rewrites it), so answers get "
                f"samples of their own: {counts['extra_samples']:,} extra samples and {extra:,} "
                f"extra tokens, {extra / (self._tokens - extra):.0%} more than --last-turn-only."
            )
        if counts["samples_cut"]:
            warnings.append(
                f"{counts['samples_cut']:,} sample(s) were cut to --max-length "
                f"{self._settings.max_length:,}."
            )
        for notice in Notice:
            if number := self._notices[notice]:
                counts[f"rows_{notice.name.lower()}"] = number
                first = self._first_with[notice][:100]
                text = notice.value
                thinks = self._settings.template_options.get("enable_thinking") is True
                if notice is Notice.LOST_REASONING and thinks:
                    text = REASONING_NOT_PRINTED
                warnings.append(f"In {number:,} row(s), first {first}, {text}")
        return SourceReport(counts, tuple(map(label, warnings)))

    def _too_many_rejects(self, total: int) -> PreflightError:
        reason, count = self._limit.reasons.most_common(1)[0]
        remedy = self._remedies.get(reason) or "Fix the rows"
        if self._tokens or total > self.rows:
            early = ""
            if total > self.rows:
                early = (
                    f" Reading stopped there: these alone are over {self._limit.rate * 100:g}% "
                    f"of all {total:,} rows."
                )
            return PreflightError(
                f"{self._limit.describe()}{early} {remedy}, or, to go on without them, raise "
                "--max-reject-rate (1 allows any share)."
            )
        facts = f"Every row was rejected; the commonest reason, in {count:,} row(s): {reason}."
        if self._limit.exceeded:
            facts = self._limit.describe()
        nothing = "there is no prompt" if self._settings.generate else NO_SUPERVISED_TOKEN
        return PreflightError(f"In all the data, {nothing}. {facts} {remedy}.")


class _UnreadKeys:
    """Counts the columns and keys that nothing reads, in bounded memory."""

    def __init__(self) -> None:
        self._rows: dict[str, Counter[str]] = {kind: Counter() for kind in _UNREAD_REMEDIES}
        self._overflowed: set[str] = set()

    def add(self, unread: set[tuple[str, str]]) -> None:
        """Count one row. Sorted, so that which names find room does not depend on hashing."""
        for kind, name in sorted({(kind, name[:_MAX_NAME_LENGTH]) for kind, name in unread}):
            rows = self._rows[kind]
            if name in rows or len(rows) < _MAX_NAMES:
                rows[name] += 1
            else:
                self._overflowed.add(kind)

    def warnings(self) -> list[str]:
        found = []
        for kind, rows in self._rows.items():
            entries = [f"{name!r} ({count:,})" for name, count in rows.most_common()]
            more = kind in self._overflowed
            while len(", ".join(entries)) > _MAX_LIST_LENGTH:
                entries, more = entries[:-1], True
            if entries:
                listed = ", ".join(entries) + (" and more" if more else "")
                remedy = _UNREAD_REMEDIES[kind]
                if kind == "column" and rows.keys() & {"reasoning", "thinking"}:
                    remedy += " To turn thinking on or off, give --template-option."
                found.append(f"These {kind}s are not read (rows in brackets): {listed}. {remedy}")
        return found
