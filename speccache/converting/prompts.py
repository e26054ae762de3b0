"""Presents a cache's samples as the prompts of a new cache."""

from collections.abc import Iterator, Mapping

import numpy as np
from pydantic import JsonValue

from speccache.converting.conversion import Conversion
from speccache.errors import DamagedCacheError, Problem
from speccache.foreign.reader import ForeignReader
from speccache.format import paths
from speccache.format.description import Reject
from speccache.format.limits import MAX_TEXT_LENGTH
from speccache.reading.cache import Cache
from speccache.reporting import Reporter
from speccache.writing.inheritance import CONVERTED
from speccache.writing.prompts import Prompt, PromptSource, SourceReport
from speccache.writing.reject_limit import RejectLimit

#: Attributes that carry a prompt to the rank that writes it, and are not stored.
NUMBER, DAMAGE = "speccache.number", "speccache.damage"
UNREADABLE = "the source cannot be read"
LEAVE_OUT = (
    "An export leaves no sample out. Convert to the speccache format first, which lists and "
    "drops damaged samples, or choose the others with --samples and give a new DST."
)


class SelectedPrompts(PromptSource):
    def __init__(self, job: Conversion, max_reject_rate: float) -> None:
        self._job = job
        self._rate = max_reject_rate
        self._identity = job.identify()
        self._unsupervised = 0
        self.tokenizer = job.dataset.manifest.tokenizer

    def identify(self, pinned: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
        return {CONVERTED: self._identity}

    def tokenizer_json(self) -> str | None:
        return self._job.dataset.tokenizer_json

    def read(self, reporter: Reporter) -> Iterator[Prompt | Reject]:
        dataset, samples = self._job.dataset, self._job.samples
        tokens, target = dataset.select(()), dataset.manifest.target
        limit = RejectLimit(self._rate, "samples")
        self._unsupervised = 0
        for done, number in enumerate(samples.tolist(), 1):
            name, source = plain(dataset.ids[number]), plain(dataset.sources[number])
            try:
                sample = tokens[number]
                ids, mask = sample["input_ids"].numpy(), sample["loss_mask"].numpy()
                attributes = dataset.attributes(number)
                fits = 0 <= ids.min() <= ids.max() < (target.vocab_size if target else 1 << 32)
                damage = None if fits else "a token id is outside the vocabulary"
            except DamagedCacheError as error:
                damage = cause_of(error)
            if damage is None:
                limit.accept()
                self._unsupervised += not mask.any()
                attributes = (
                    attributes | self._job.conversation_attribute(number) | {NUMBER: number}
                )
            else:
                limit.reject(Reject(id=name, reason=UNREADABLE, detail=damage))
                # It is rejected in its turn, so that one limit covers early and late damage.
                ids, mask, attributes = np.zeros(1, np.int64), np.zeros(1, bool), {DAMAGE: damage}
            yield Prompt(name, ids, mask, source=source, attributes=attributes)
            reporter.progress("read tokens", done, len(samples), "samples")
        if limit.exceeded:
            raise too_damaged(limit)
        if self._job.is_whole:
            yield from self._earlier_rejects()

    def report(self) -> SourceReport:
        warning = f"{self._unsupervised:,} samples have no supervised token."
        return SourceReport(warnings=(warning,) if self._unsupervised else ())

    def _earlier_rejects(self) -> Iterator[Reject]:
        reader = self._job.reader
        if isinstance(reader, ForeignReader):
            yield from map(_as_reject, reader.cache.omissions)
        elif isinstance(reader, Cache):
            for line in (reader.attachment(paths.REJECTS) or b"").splitlines():
                yield Reject.model_validate_json(line).model_copy(update={"stage": "input"})


def too_damaged(limit: RejectLimit) -> DamagedCacheError:
    return DamagedCacheError(
        f"{limit.describe()} `speccache validate` lists all damage. Restore those files and "
        "convert into a new DST or, to go on without their samples, run again with a higher "
        "--max-reject-rate."
    )


def cause_of(error: DamagedCacheError) -> str:
    """Return the file and the cause, without the folder's path and the remedy."""
    return plain(str(error.__cause__ or error.__context__ or error))


def plain(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()[:MAX_TEXT_LENGTH]


def _as_reject(problem: Problem) -> Reject:
    return Reject(
        id=plain(problem.sample_id or problem.file),
        reason="a gap or a bad record in the source",
        detail=plain(problem.cause),
        file=plain(problem.file),
    )
