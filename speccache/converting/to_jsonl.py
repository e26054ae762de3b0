"""Writes a cache's text as JSON Lines, which `capture` reads back to the same tokens and masks."""

import contextlib
import itertools
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speccache.checks.samples import load_tokenizer
from speccache.converting.conversion import Conversion
from speccache.converting.prompts import LEAVE_OUT, cause_of, plain
from speccache.errors import DamagedCacheError, PreflightError, UsageError, explaining_stops
from speccache.format.description import CONVERSATION
from speccache.storage.locations import is_url
from speccache.writing.ranks import Rank

if TYPE_CHECKING:
    from tokenizers import Tokenizer

JSONL = "jsonl"
_ESTIMATE_SAMPLES = 256


def convert_to_jsonl(job: Conversion) -> dict[str, Any]:
    if Rank.find().world_size > 1:
        raise UsageError(f"--to {JSONL} runs in one process. Launch it without torchrun.")
    if is_url(job.destination):
        raise UsageError(f"--to {JSONL} writes a local file. Give a path as DST, and upload that.")
    file = Path(job.store.address)
    if os.path.lexists(file):
        raise PreflightError(
            f"{job.destination} exists, and was left as it is. --to {JSONL} writes one new file: "
            "give a name such as samples.jsonl as DST."
        )
    text = job.dataset.tokenizer_json
    tokenizer = None if text is None else load_tokenizer(text, "The cache's tokenizer")
    if tokenizer is None:
        job.reporter.warn(
            "This cache carries no tokenizer, so the rows have token ids and no text."
        )
    view = job.dataset.subset(job.samples)
    try:
        if job.dry_run:
            some = job.samples[:: -(-len(view) // _ESTIMATE_SAMPLES)].tolist()
            size = sum(len(_line(job, tokenizer, n)) for n in some) * len(view) // len(some)
        else:
            with explaining_stops(f"The conversion into {job.destination}"):
                size = _write(job, tokenizer, file)
    except DamagedCacheError as error:
        raise DamagedCacheError(f"{cause_of(error).rstrip('.')}. {LEAVE_OUT}") from None
    return {
        "samples": len(view),
        "tokens": int(view.lengths.sum()),
        "supervised_tokens": int(view.supervised_counts.sum()),
        "rejected": 0,
        "bytes": size,
        "complete": not job.dry_run,
    }


def _write(job: Conversion, tokenizer: "Tokenizer | None", file: Path) -> int:
    """The file gets its name only when it is whole, since a shorter one would still parse."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".speccache-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as stream:
            for done, index in enumerate(job.samples.tolist(), 1):
                stream.write(_line(job, tokenizer, index))
                job.reporter.progress("convert", done, len(job.samples), "samples")
            stream.flush()
            os.fsync(stream.fileno())
        return partial.replace(file).stat().st_size
    finally:
        with contextlib.suppress(FileNotFoundError):
            partial.unlink()


def _line(job: Conversion, tokenizer: "Tokenizer | None", index: int) -> bytes:
    dataset = job.dataset
    ids, mask, attributes = job.reader.read_tokens(index)
    row: dict[str, Any] = {"id": plain(dataset.ids[index])}
    if source := plain(dataset.sources[index]):
        row["source"] = source
    if tokenizer is None:
        row |= {"input_ids": ids.tolist(), "loss_mask": mask.astype(int).tolist()}
    else:
        row["segments"] = list(_segments(tokenizer, ids.tolist(), mask.tolist()))
    row |= {
        name: attributes[name] for name in ("finish_reason", CONVERSATION) if name in attributes
    }
    # Even all of a cache's lines may be filtered, or joined with another's, before a capture.
    with contextlib.suppress(DamagedCacheError):
        row |= dataset._conversations.to_record(index)
    return json.dumps(row, ensure_ascii=False).encode() + b"\n"


def _segments(tokenizer: "Tokenizer", ids: list[int], mask: list[bool]) -> Iterator[dict[str, Any]]:
    for label, run in itertools.groupby(zip(mask, ids, strict=True), lambda pair: pair[0]):
        tokens = [token for _, token in run]
        text = tokenizer.decode(tokens, skip_special_tokens=False)
        segment = {"label": label, "text": text}
        # A model can write a text with other tokens than its tokenizer would choose.
        if tokenizer.encode(text, add_special_tokens=False).ids != tokens:
            segment["input_ids"] = tokens
        yield segment
