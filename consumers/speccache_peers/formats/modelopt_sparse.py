"""ModelOpt's sparse teacher policy: JSON Lines of generated tokens, each with its top-k row."""

import contextlib
import gzip
import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from speccache.plugin import Export, ExportSource, ForeignCache, ForeignFolder, Part, open_text
from speccache_peers.formats import writing
from speccache_peers.formats.reading import first_files, require_files, topk_fields
from speccache_peers.formats.sparse_decoding import DecodedDump, open_shard

_SUFFIXES = (".jsonl", ".jsonl.gz")
_PROBED_CHARACTERS = 1 << 22
_SHARD_SLOTS = 1 << 25
_BYTES_PER_SLOT = 10


def recognizes(folder: ForeignFolder) -> bool:
    return any(_mentions_a_policy(folder.path / name) for name in first_files(folder, *_SUFFIXES))


def _mentions_a_policy(path: Path) -> bool:
    text = ""
    with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error, UnicodeError):
        if path.is_file():
            with path.open("rb") as file:
                stream = open_text(open_shard(file), escape_bad_bytes=True)
                while len(text) < _PROBED_CHARACTERS and (more := stream.read(len(text) + 4096)):
                    text += more
                    if '"topk_tok"' in text or '"topk_lp"' in text:
                        return True
    return False


class ModelOptSparseCache(ForeignCache):
    def __init__(self, folder: ForeignFolder) -> None:
        super().__init__(folder)
        self.files = found = folder.find(*_SUFFIXES)
        require_files(folder, found, ".jsonl or .jsonl.gz file")
        if duplicates := sorted({f"{name}.gz" for name in found}.intersection(found)):
            self.warnings.append(
                f"{folder.name} has {duplicates[0]} both with and without .gz. Both are read: if "
                "one is a copy, remove it."
            )
        if empty := [name for name in found if not folder.stamp(name)[0]]:
            self.warnings.append(
                f"{folder.name} has {len(empty):,} empty shards, such as {empty[0]}."
            )
        self._decoded = DecodedDump(folder, self.files)
        summary, declared = self._decoded.summary, folder.declared
        self.ids, self.sources = summary.ids, summary.sources
        self.lengths = self._decoded.index["length"].astype(np.int64)
        self.omissions += summary.problems
        self.unread.update(summary.unread)
        policy = {"temperature": declared.source_temperature, "top_p": declared.source_top_p}
        stated = {name: value for name, value in policy.items() if value is not None}
        self.fields = topk_fields(summary.width, {"kind": "policy", "rows": "supervised", **stated})
        if len(stated) < len(policy):
            folder.reporter.note(
                f"{folder.name} does not record its sampling settings, which SparseTVD needs. "
                "`speccache convert` takes them as --source-temperature and --source-top-p."
            )
        if cut := summary.cut_records:
            self.warnings.append(
                f"In {len(cut):,} records gen_ids, topk_tok and topk_lp differ in length, and are "
                f"cut to the shortest. The first: {', '.join(cut[0])}."
            )
        if not 0.999 <= (mass := summary.mass / summary.rows) <= 1.001:
            self.warnings.append(
                f"A row's probabilities sum to {mass:.4f} on average, and a policy's sum to 1. "
                "This may be a raw top-k, or a policy cut short."
            )

    def file_of(self, sample: int) -> str:
        return self.files[int(self._decoded.index["shard"][sample])]

    def read(
        self, sample: int, names: Collection[str], tokens: slice
    ) -> Mapping[str, torch.Tensor]:
        ids, counts, token_ids, logprobs = self._decoded.read(sample)
        prompt = len(ids) - len(counts)
        arrays = {"input_ids": ids.astype(np.int64), "loss_mask": np.arange(len(ids)) >= prompt}
        if names:
            # The row from which a token was sampled is the target's output at the token before.
            filled = (
                np.arange(self._decoded.summary.width) < np.pad(counts, (prompt - 1, 1))[:, None]
            )
            arrays["topk_ids"] = np.zeros(filled.shape, np.int64)
            arrays["topk_logprobs"] = np.full(filled.shape, -np.inf, np.float32)
            arrays["topk_ids"][filled], arrays["topk_logprobs"][filled] = token_ids, logprobs
        return {name: torch.from_numpy(array)[tokens] for name, array in arrays.items()}


class ModelOptSparseExport(Export):
    keeps = ("loss_mask", "ids", "sources")

    def __init__(self, source: ExportSource) -> None:
        super().__init__(source)
        source.take("topk_ids", "topk_logprobs")
        topk = source.field("topk_logprobs")
        if topk.attributes.get("kind") != "policy":
            raise source.refuse(
                "holds a policy that sums to 1, and this cache has a raw top-k. Capture with "
                "--topk-kind policy, or write --to distillkit."
            )
        self._width = topk.width
        self.declared = {
            f"source_{name}": topk.attributes.get(name) for name in ("temperature", "top_p")
        }
        self.samples = self.tokens = self.supervised_tokens = split = empty = trailing = 0
        for sample in range(len(source)):
            answers = _answers(source.tokens(sample)["loss_mask"])
            self.samples += len(answers)
            self.tokens += sum(stop for _, stop in answers)
            self.supervised_tokens += sum(stop - start for start, stop in answers)
            split, empty = split + (len(answers) > 1), empty + (not answers)
            trailing += bool(answers) and answers[-1][1] < source.lengths[sample]
        if not self.samples:
            raise source.refuse("holds supervised tokens after a prompt, and no sample has any.")
        with_all_rows = len(source) if topk.attributes.get("rows") == "all" else 0
        for count, what in (
            (split, "have several answers, and become a record for each"),
            (trailing, "lose the unsupervised tokens after their last answer"),
            (empty, "have no answer, and are left out"),
            (with_all_rows, "lose the rows of their prompts"),
        ):
            if count:
                self.warnings.append(f"A record has one answer: {count:,} samples {what}.")

    def planned_bytes(self) -> int:
        return self.supervised_tokens * self._width * _BYTES_PER_SLOT

    def parts(self) -> Iterator[Part]:
        slots = self.source.supervised_counts * self._width
        shards = writing.cut_shards(slots, _SHARD_SLOTS)
        name = "shard-{:06d}.jsonl.gz".format
        return writing.shard_parts(self.source, shards, name, self._write_shard)

    def _write_shard(self, samples: range, stream: BinaryIO) -> None:
        with gzip.GzipFile("", "wb", 4, stream, mtime=0) as packed:
            for number in samples:
                for record in self._records(number):
                    packed.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")

    def _records(self, number: int) -> Iterator[dict[str, Any]]:
        sample, name = self.source.read(number), self.source.ids[number]
        answers = _answers(sample["loss_mask"])
        for turn, (start, stop) in enumerate(answers):
            # Rows keep their empty slots: ModelOpt takes the width from the first record.
            yield {
                "id": f"{name}#{turn}" if len(answers) > 1 else name,
                **({"source": source} if (source := self.source.sources[number]) else {}),
                "prompt_ids": sample["input_ids"][:start].tolist(),
                "gen_ids": sample["input_ids"][start:stop].tolist(),
                "topk_tok": sample["topk_ids"][start - 1 : stop - 1].tolist(),
                "topk_lp": sample["topk_logprobs"][start - 1 : stop - 1].tolist(),
            }


def _answers(mask: torch.Tensor) -> list[list[int]]:
    """Return the start and stop of each supervised run. Token 0 has no row."""
    edges = np.flatnonzero(np.diff(np.pad(mask.numpy()[1:], 1))) + 1
    runs: list[list[int]] = edges.reshape(-1, 2).tolist()
    return runs
