"""A `.ckpt` file for each sample, as SpecForge, AngelSlim and the original EAGLE write them.

Their files have the same names, so only the keys inside tell them apart.
"""

import re
import zipfile
from collections import defaultdict

import torch

from speccache.plugin import ForeignFolder, Problem
from speccache_peers.formats.reading import (
    PROBED_FILES,
    UnknownKindError,
    first_readable,
    gap_problem,
    gaps,
    require_files,
    starts_with_any_of,
    unpadded_length,
    vocabulary_files,
)
from speccache_peers.formats.torch_files import SampleFile, TorchFilesCache

SPECFORGE_KEYS = {
    "eagle3": {"aux_hidden": "aux_hidden_state", "last_hidden": "hidden_state"},
    "dspark": {"aux_hidden": "hidden_states", "last_hidden": "target_last_hidden_states"},
    "dflash": {"aux_hidden": "hidden_states"},
}
# An entry comes before any whose keys are a subset of its own.
_KEYS = (
    {"aux_hidden": "hidden_states", "last_hidden": "target_hiddens"},  # AngelSlim's EAGLE-3
    *SPECFORGE_KEYS.values(),  # AngelSlim's DFlash has the keys of SpecForge's.
    {"last_hidden": "hidden_state"},  # EAGLE-1 and EAGLE-2
)
_DATA_FILE = re.compile(
    r"(?P<run>(.*/)??)(rows_[0-9]+-[0-9]+/)?data_(?P<number>[0-9]{1,12})\.ckpt(\.gz)?"
)
_RANK_FILE = re.compile(
    r"(?P<run>(.*/)??)(shard_[0-9]+/)?sample_(?P<number>[0-9]{1,12})_rank(?P<rank>[0-9]+)\.ckpt"
)
# SpecForge pads with this, whatever the tokenizer's pad id.
_PAD_ID = 0
_ADVICE = {
    "specforge": "SpecForge's own layer ids mean the same.",
    "angelslim": "AngelSlim's own layer ids mean the same, but on transformers it takes the "
    "target's last layer after the norm: write final for that.",
}


def is_written_by(tool: str, folder: ForeignFolder) -> bool:
    return _writer_of(folder) == tool


def _writer_of(folder: ForeignFolder) -> str | None:
    """Name the tool by the keys in a file's pickle, which comes first and is not compressed."""
    names = sorted(filter(_DATA_FILE.fullmatch, folder.glance))
    if not names:
        return "angelslim" if any(map(_RANK_FILE.fullmatch, folder.glance)) else None
    for path in (folder.path / name for name in names[:PROBED_FILES]):
        if starts_with_any_of(path, b"target_hiddens"):
            return "angelslim"
        if path.suffix == ".gz" or starts_with_any_of(path, b"aux_hidden", b"hidden_states"):
            break
        if starts_with_any_of(path, b"hidden_state"):
            return "eagle1"
    return "specforge"


class CkptFilesCache(TorchFilesCache):
    other_keys = ("attention_mask",)

    def __init__(self, folder: ForeignFolder) -> None:
        super().__init__(folder)
        self._writer = _writer_of(folder)
        self.files, self.ids = self._list_samples()
        require_files(folder, self.files, ".ckpt or .ckpt.gz file")
        first, keys = first_readable(folder, len(self.files), self._load_keys)
        tool, export = self._writer or "specforge", folder.export
        is_our_export = export is not None and len(self.files) <= export.samples
        self._is_padded = tool == "specforge" and not is_our_export
        self.describe(first, keys, _ADVICE.get(tool, ""))
        self.unread_files = vocabulary_files(folder)

    def _list_samples(self) -> tuple[list[str], list[str]]:
        """Return the files in the order of their numbers, run by run, and their ids."""
        runs: dict[str, dict[int, str]] = defaultdict(dict)
        ranks: dict[tuple[str, int], list[int]] = defaultdict(list)
        others = []
        for name in self.folder.find(".ckpt", ".ckpt.gz"):
            if match := _DATA_FILE.fullmatch(name):
                if (duplicate := runs[match["run"]].setdefault(int(match["number"]), name)) != name:
                    self.omissions.append(Problem(name, f"has the same number as {duplicate}"))
            elif match := _RANK_FILE.fullmatch(name):
                ranks[match["run"], int(match["rank"])].append(int(match["number"]))
                others.append(name)
            elif not self._is_checkpoint(name):
                others.append(name)
        for (run, rank), numbers in ranks.items():
            # A later rank's first number depends on a batch count that no file records.
            self.omissions += [
                gap_problem(f"{run}sample_{first:08d}_rank{rank}.ckpt", first, last)
                for first, last in gaps(numbers)
                if first or not rank
            ]
        files, ids = [], []
        for run, names in runs.items():
            self.omissions += [gap_problem(f"{run}data_{a}.ckpt", a, b) for a, b in gaps(names)]
            files += [names[number] for number in sorted(names)]
            ids += [f"{run}{number}" for number in sorted(names)]
        return files + others, ids + others

    def _is_checkpoint(self, name: str) -> bool:
        """A training run's checkpoints end in .ckpt too. Only a few files have other names."""
        path = self.folder.path / name
        if not self._writer or starts_with_any_of(path, b"input_ids"):
            return False
        if is_whole := zipfile.is_zipfile(path):
            self.warnings.append(f"{self.folder.name}/{name} is not recognised, and is left out.")
        return is_whole

    def _load_keys(self, sample: int) -> tuple[SampleFile, dict[str, str]]:
        file = self.load(sample)
        # Beside such a key, hidden_states would not be the layers.
        aux_keys = {key for key in file.tensor_keys() if key.startswith("aux_hidden")}
        for keys in _KEYS:
            if all(map(file.has, keys.values())) and aux_keys <= set(keys.values()):
                file.require_layout(keys, needs_mask=True)
                if file.has("attention_mask"):
                    _attended_length(file)
                return file, keys
        raise UnknownKindError(file.name, f"has the keys {', '.join(map(str, file.members))}")

    def real_length(self, file: SampleFile, tokens: dict[str, torch.Tensor]) -> int:
        if file.has("attention_mask"):
            return _attended_length(file)
        return unpadded_length(tokens, _PAD_ID) if self._is_padded else len(tokens["input_ids"])


def _attended_length(file: SampleFile) -> int:
    stored = len(file.tensor("input_ids", 1))
    attended = file.tensor("attention_mask", 1).bool()
    length = int(attended.sum())
    if len(attended) != stored or not attended[:length].all():
        raise UnknownKindError(file.name, "has an attention_mask that is not right padding")
    return length
