"""Checks every sample of another tool's cache for corrupt files and invalid values."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from speccache.checks.result import Validation
from speccache.errors import (
    WHOLE_CACHE,
    DamagedFileError,
    IncompleteCacheError,
    Problem,
    UnusableCacheError,
)
from speccache.foreign.declared import Declared
from speccache.foreign.reader import HOW_TO_REPAIR, ForeignReader, explaining_lack_of_memory
from speccache.foreign.values import find_invalid_values, stored_columns
from speccache.format.fields import columns_of
from speccache.format.hashing import Digest, column_hashes, sample_hash
from speccache.reporting import Reporter


@dataclass
class ForeignValidation(Validation):
    """Its digest is the one that the cache would have after conversion to our format."""

    @property
    def remedy(self) -> str | None:
        if self.valid:
            return None
        if any(judgement.verdict == "failed" for judgement in self.judgements):
            return (
                "Check --from, --source-layers and --teacher. If they are right, the tool wrote "
                "wrong values: capture again."
            )
        return HOW_TO_REPAIR if self.complete else "Let the tool that writes it finish."


def validate_foreign(
    path: str | os.PathLike[str], declared: Declared, reporter: Reporter | None = None
) -> Validation:
    """Read every sample, and list gaps, unreadable files, empty masks and impossible values."""
    reporter = reporter or Reporter()
    try:
        reader = ForeignReader(path, declared, reporter)
    except IncompleteCacheError as error:
        return ForeignValidation(
            complete=False, problems=[Problem(WHOLE_CACHE, str(error).rstrip("."))]
        )
    except UnusableCacheError as error:
        return ForeignValidation(complete=True, problems=list(error.problems))
    cache = reader.cache
    result = ForeignValidation(
        complete=True,
        problems=list(cache.omissions),
        warnings=list(cache.warnings),
        samples=len(reader),
        bytes=sum(reader.sizes.values()),
    )
    missing = set(reader.missing_files())
    result.problems += [Problem(name, "is missing") for name in sorted(missing)]
    digest = Digest(reader.fields)
    for index in range(len(reader)):
        if cache.file_of(index) not in missing:
            with explaining_lack_of_memory(reader.name):
                result.problems += _check_sample(reader, index, digest)
        reporter.progress("validate", index + 1, len(reader), "samples")
    if reader.head is not None:
        result.problems += _check_head(reader)
    result.warnings += reader.unread_warnings()
    result.problems = list(dict.fromkeys(result.problems))
    result.digest = digest.hexdigest() if result.valid else None
    return result


def _check_sample(reader: ForeignReader, index: int, digest: Digest) -> Iterator[Problem]:
    cache = reader.cache
    which = index, cache.ids[index]
    try:
        sample = reader.read_fields(index, [field.name for field in cache.fields])
    except DamagedFileError as error:
        yield Problem(error.file, error.cause, *which)
        return
    columns = columns_of(reader.fields)
    values = stored_columns(sample, {field.name: field for field in reader.fields})
    causes = list(find_invalid_values(values, columns, cache.target, cache.tokenizer))
    if not sample["loss_mask"].any():
        causes.append("its loss mask is empty: no token is supervised")
    for cause in causes:
        yield Problem(cache.file_of(index), cause, *which, in_values=True)
    if not causes:
        digest.add(sample_hash({n: column_hashes(columns[n], v) for n, v in values.items()}))


def _check_head(reader: ForeignReader) -> Iterator[Problem]:
    try:
        with explaining_lack_of_memory(f"the head in {reader.name}"):
            tensors: Mapping[str, torch.Tensor] = reader.cache.read_head().tensors()
    except DamagedFileError as error:
        yield Problem(error.file, error.cause)
        return
    for name, tensor in tensors.items():
        if not all(rows.isfinite().all() for rows in tensor.split(4096)):
            yield Problem(
                WHOLE_CACHE, f"the target's {name} holds NaN or Inf values", in_values=True
            )
