"""The prompt source: the data's identity, and one streaming pass over its rows."""

import datetime
import hashlib
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from pydantic import JsonValue

from speccache import CaptureSettings, Prompt, Reporter, UsageError
from speccache.plugin import PromptSource, Reject, SourceReport, TargetInfo, available_cores
from speccache_prompts.chat.template import load_templates, templates_sha256
from speccache_prompts.inputs.cache import CacheInput
from speccache_prompts.inputs.locate import locate
from speccache_prompts.inputs.raw_rows import RawRow
from speccache_prompts.inputs.repeats import data_sha256, repeated
from speccache_prompts.inputs.sources import default_sources
from speccache_prompts.pool import map_in_workers
from speccache_prompts.preparer import Batch, Outcome, Preparer, label
from speccache_prompts.statistics import RowStatistics
from speccache_prompts.tokenizer import load_tokenizer

#: Raise this when some row gives other tokens, masks or attributes than it did. A resume of a
#: capture that another version planned then reads the data again, and compares.
ROW_PARSER = "2"
BATCH_ROWS = 128
BATCH_CHARACTERS = 1 << 18
# Starting workers takes about as long as this many batches do.
BATCHES_WORTH_A_POOL = 24
_LARGE_VOCABULARY = 1 << 16
_CACHE_READS_AT_ONCE = 16
#: The settings that decide how text becomes tokens and masks, and so do not apply to a cache.
_OF_THE_TEXT = ("chat_template", "template_options", "mask_reasoning", "last_turn_only")


class ConversationSource(PromptSource):
    def __init__(self, settings: CaptureSettings, target: TargetInfo) -> None:
        self._settings = settings = settings.with_sampling_defaults()
        self._target = target
        self._inputs, self._input_warnings = locate(settings)
        self._tokenizer = load_tokenizer(settings)
        self._parts = [part for given in self._inputs for part in given.parts]
        self._caches = [part for part in self._parts if isinstance(part, CacheInput)]
        for cache in self._caches:
            self._input_warnings += cache.check_tokenizer(self._tokenizer, settings.model)
        self._only_caches = len(self._caches) == len(self._parts)
        if self._only_caches:
            self._check_text_settings()
        self._sources = self._fresh_sources()
        self._templates = load_templates(settings, self._tokenizer)
        self._date = settings.template_date or datetime.date.today()
        self._preparer: Preparer | None = None
        self._identified_data: str | None = None
        self._statistics = RowStatistics(settings, [], self._count_rows)
        self.tokenizer = self._tokenizer.info if self._tokenizer else None
        self.origin = {"data": ", ".join(settings.data), "row_parser": ROW_PARSER}
        if settings.chat_template:
            self.origin = {**self.origin, "chat_template": settings.chat_template}

    def identify(self, pinned: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
        settings, tokenizer = self._settings, self._tokenizer
        self._identified_data = self._data_sha256()
        identity: dict[str, JsonValue] = {
            "data": self._identified_data,
            "split": settings.split,
            "limit": settings.limit,
            "max_length": settings.max_length,
            "chat_template": templates_sha256(self._templates),
            "template_options": dict(sorted(settings.template_options.items())),
            "mask_reasoning": settings.mask_reasoning,
            "last_turn_only": settings.last_turn_only,
            "min_supervised_tokens": settings.min_supervised_tokens,
            "tokenizer": tokenizer.sha256() if tokenizer else None,
            "stop_ids": list(tokenizer.stop_ids) if tokenizer else [],
        }
        if settings.ignore_columns:
            identity["ignore_columns"] = list(settings.ignore_columns)
        if settings.generate:
            identity |= {"generate": True, "max_new_tokens": settings.max_new_tokens}
        if settings.generate_turns == "all":
            identity["generate_turns"] = "all"
        self._sources = self._pinned_sources(pinned)
        if self._sources:
            identity["sources"] = [*self._sources]
        if self._only_caches:
            # So `evaluate` and `merge` see how these tokens were made, not this run's defaults.
            identity |= {name: self._recorded(name) for name in _OF_THE_TEXT}
            if any(date for cache in self._caches for date in cache.recorded("template_date")):
                identity["template_date"] = self._recorded("template_date")
        elif any(template.uses_date for template in self._templates.values()):
            earlier = pinned.get("template_date")
            if settings.template_date is None and isinstance(earlier, str):
                self._date = datetime.date.fromisoformat(earlier)
            identity["template_date"] = self._date.isoformat()
        return identity

    def read(self, reporter: Reporter) -> Iterator[Prompt | Reject]:
        warnings = self._input_warnings + repeated(self._parts) + self._unread_options()
        self._statistics = statistics = RowStatistics(self._settings, warnings, self._count_rows)
        for outcomes in self._outcomes(self._batches(reporter)):
            for outcome in outcomes:
                statistics.add(outcome)
                yield from outcome.prompts
                yield from outcome.rejects
            reporter.progress("tokenise", statistics.rows, None, "rows")
        statistics.finish()
        if self._identified_data not in (None, self._data_sha256()):
            raise UsageError(
                f"The data ({self.origin['data']}) changed while it was read. Run again once "
                "nothing writes to it."
            )
        reporter.progress("tokenise", statistics.rows, statistics.rows, "rows")

    def next_prompt(self, planned: Prompt, answers: Sequence[Sequence[int]]) -> Prompt:
        self._preparer = self._preparer or self._make_preparer()
        return self._preparer.next_prompt(planned, answers)

    def report(self) -> SourceReport:
        return self._statistics.report()

    def tokenizer_json(self) -> str | None:
        return self._tokenizer.to_json() if self._tokenizer else None

    def _data_sha256(self) -> str:
        """One file's own hash, or a hash of several files' hashes in their order."""
        hashes: list[str] = []
        for part in self._parts:
            hashes += (
                [part.sha256] if isinstance(part, CacheInput) else map(data_sha256, part.files)
            )
        joined = "\n".join(hashes)
        return joined if len(hashes) == 1 else hashlib.sha256(joined.encode()).hexdigest()

    def _fresh_sources(self) -> list[str]:
        return [*map(label, default_sources(self._parts))]

    def _pinned_sources(self, pinned: Mapping[str, JsonValue]) -> list[str]:
        """A resume keeps the first run's names, and has none if that run gave none."""
        if pinned.get("data") != self._identified_data:
            return self._fresh_sources()
        earlier = pinned.get("sources")
        return [*map(str, earlier)] if isinstance(earlier, list) else []

    def _recorded(self, name: str) -> JsonValue:
        """Return the value on which all caches in the data agree, or else None."""
        first, *others = (value for cache in self._caches for value in cache.recorded(name))
        # A copy of a merged cache lists the values on which its captures differed.
        agreed = not isinstance(first, list) and all(value == first for value in others)
        return first if agreed else None

    def _check_text_settings(self) -> None:
        settings = self._settings
        flags = [n for n in ("mask_reasoning", "last_turn_only") if getattr(settings, n)]
        flags = [name for name in flags if not self._recorded(name)]
        if flags or settings.generate_turns == "all":
            flag = flags[0].replace("_", "-") if flags else "generate-turns all"
            raise UsageError(
                f"--{flag} has no effect on a cache, whose tokens and masks are used as they are. "
                "Leave it out, or give the original conversations as --data."
            )
        options = settings.template_options
        if settings.chat_template or options not in ({}, self._recorded("template_options")):
            self._input_warnings.append(
                "--chat-template and --template-option have no effect on a cache, whose tokens are "
                "used as they are."
            )

    def _unread_options(self) -> list[str]:
        return [
            f"The chat template does not read the option {name!r}. Check its spelling."
            for name in sorted(self._settings.template_options)
            if not any(name in template.words for template in self._templates.values())
        ]

    def _raw_rows(self) -> Iterator[tuple[int, RawRow]]:
        sources = dict(zip((p.location for p in self._parts), self._sources, strict=False))
        return enumerate((raw for given in self._inputs for raw in given.raw_rows(sources)), 1)

    def _count_rows(self) -> int:
        return sum(1 for _ in itertools.islice(self._raw_rows(), self._settings.limit))

    def _chosen_rows(self, reporter: Reporter) -> Iterator[tuple[int, RawRow]]:
        limit, seed = self._settings.limit, self._settings.seed
        if limit is None or seed is None:
            return itertools.islice(self._raw_rows(), limit)

        def sort_key(number: int) -> bytes:
            # A hash, since a library's random stream may change between its versions.
            if number % 4096 == 0:
                reporter.progress("draw rows", number, None, "rows")
            return hashlib.blake2b(f"{seed} {number}".encode(), digest_size=8).digest()

        drawn = set(
            heapq.nsmallest(limit, (number for number, _ in self._raw_rows()), key=sort_key)
        )
        return (entry for entry in self._raw_rows() if entry[0] in drawn)

    def _batches(self, reporter: Reporter) -> Iterator[Batch]:
        batch: Batch = []
        size = 0
        for number, raw in self._chosen_rows(reporter):
            batch.append((number, raw))
            size += raw.size
            if len(batch) >= BATCH_ROWS or size >= BATCH_CHARACTERS:
                yield self._loaded(batch)
                batch, size = [], 0
        if batch:
            yield self._loaded(batch)

    def _loaded(self, batch: Batch) -> Batch:
        if not self._caches:
            return batch
        with ThreadPoolExecutor(_CACHE_READS_AT_ONCE) as pool:
            return list(pool.map(lambda entry: (entry[0], entry[1].loaded()), batch))

    def _make_preparer(self) -> Preparer:
        return Preparer(
            self._settings,
            vocab_size=self._target.vocab_size,
            encoder=self._tokenizer.encoder() if self._tokenizer else None,
            templates={n: replace(t, date=self._date) for n, t in self._templates.items()},
        )

    def _outcomes(self, batches: Iterator[Batch]) -> Iterator[list[Outcome]]:
        prepare = self._make_preparer()
        num_workers = self._settings.workers or self._default_workers()
        # The first batches are done here, so small data, or a wrong column, starts no process.
        yield from map(prepare, itertools.islice(batches, BATCHES_WORTH_A_POOL))
        if num_workers == 1:
            yield from map(prepare, batches)
        elif following := next(batches, None):
            yield from map_in_workers(prepare, itertools.chain([following], batches), num_workers)

    def _default_workers(self) -> int:
        """Each worker holds a tokenizer in memory, so more than a few need --workers."""
        if self._only_caches:
            return 1
        large = self.tokenizer is not None and self.tokenizer.size > _LARGE_VOCABULARY
        return min(available_cores(), 2 if large else 4)
