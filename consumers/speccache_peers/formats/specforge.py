"""SpecForge's offline features: a `.ckpt` file for each sample, gzipped or not."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import torch

from speccache.plugin import DamagedFileError, Export, ExportSource, ForeignFolder, Part, Problem
from speccache_peers.formats import writing
from speccache_peers.formats.reading import (
    first_readable,
    gap_problem,
    gaps,
    require_files,
    unpadded_length,
)
from speccache_peers.formats.torch_files import SampleFile, TorchFilesCache

_FILE = re.compile(
    r"(?P<run>(.*/)??)(rows_[0-9]+-[0-9]+/)?data_(?P<number>[0-9]{1,12})\.ckpt(\.gz)?"
)
_FILES_IN_A_FOLDER = 2000
# The producer pads with this, whatever the tokenizer's pad id.
_PAD_ID = 0
_KEYS = {
    "eagle3": {"aux_hidden": "aux_hidden_state", "last_hidden": "hidden_state"},
    "dspark": {"aux_hidden": "hidden_states", "last_hidden": "target_last_hidden_states"},
    "dflash": {"aux_hidden": "hidden_states"},
}
_ADVICE = "SpecForge's own layer ids mean the same."


def recognizes(folder: ForeignFolder) -> bool:
    return any(map(_FILE.fullmatch, folder.glance))


class Cache(TorchFilesCache):
    def __init__(self, folder: ForeignFolder) -> None:
        super().__init__(folder)
        self.files, self.ids = self._list_samples()
        require_files(folder, self.files, ".ckpt or .ckpt.gz file")
        first, keys = first_readable(folder, len(self.files), self._load_keys)
        self.describe(first, keys, _ADVICE)

    def _list_samples(self) -> tuple[list[str], list[str]]:
        """Return the files in the order of their numbers, run by run, and their ids."""
        runs: dict[str, dict[int, str]] = defaultdict(dict)
        others = []
        for name in self.folder.find(".ckpt", ".ckpt.gz"):
            if not (match := _FILE.fullmatch(name)):
                others.append(name)
            elif (twin := runs[match["run"]].setdefault(int(match["number"]), name)) != name:
                self.omissions.append(Problem(name, f"has the same number as {twin}"))
        files, ids = [], []
        for run, names in runs.items():
            self.omissions += [gap_problem(f"{run}data_{a}.ckpt", a, b) for a, b in gaps(names)]
            files += [names[number] for number in sorted(names)]
            ids += [f"{run}{number}" for number in sorted(names)]
        return files + others, ids + others

    def _load_keys(self, sample: int) -> tuple[SampleFile, dict[str, str]]:
        file = self.load(sample)
        for keys in _KEYS.values():
            if all(map(file.has, keys.values())):
                file.require_live(keys.get("last_hidden", keys["aux_hidden"]))
                return file, keys
        raise DamagedFileError(
            file.name, "has neither aux_hidden_state and hidden_state, nor hidden_states"
        )

    def real_length(self, file: SampleFile, tokens: dict[str, torch.Tensor]) -> int:
        export = self.folder.export
        is_unpadded = export is not None and len(self.files) <= export.samples
        return len(tokens["input_ids"]) if is_unpadded else unpadded_length(tokens, _PAD_ID)


class Exporter(Export):
    options = ("draft_vocab_size",)

    def __init__(self, source: ExportSource) -> None:
        super().__init__(source)
        layers = writing.numbered_layers(source)
        strategy = source.to.partition("-")[2]
        if not strategy:
            has_last = "last_hidden" in source.dataset.fields
            strategy = "dflash" if not has_last else "eagle3" if len(layers) == 3 else "dspark"
            self.notes.append(
                f"Writing the files of specforge-{strategy}. --to also takes "
                + " and ".join(f"specforge-{other}" for other in _KEYS if other != strategy)
                + "."
            )
        self._keys = _KEYS[strategy]
        source.take(*self._keys)
        if strategy == "eagle3":
            writing.require_three_layers(source)
        elif scarce := np.count_nonzero(source.supervised_counts < 2):
            self.warnings.append(
                f"{scarce:,} samples have fewer than two supervised tokens, which stops "
                "SpecForge's DFlash and DSpark trainers. Choose the others with --samples."
            )
        self.warnings += writing.warn_of_order(layers)
        self._draft_size = writing.checked_draft_size(source)
        self.notes.append(f"SpecForge's config must have the layers {layers}.")
        self.declared = {"source_layers": layers}

    def parts(self) -> Iterator[Part]:
        paths = []
        for sample in range(len(self.source)):
            first = sample - sample % _FILES_IN_A_FOLDER
            paths.append(f"rows_{first}-{first + _FILES_IN_A_FOLDER}/data_{sample}.ckpt")
        yield from writing.sample_parts(self.source, paths, self._write_sample)
        if self._draft_size:
            yield Part("vocab_mapping/vocab_mapping.pt", self._write_vocabulary)

    def _write_sample(self, number: int, stream: BinaryIO) -> None:
        sample = self.source.read(number)
        members = {key: sample[name].flatten(1)[None] for name, key in self._keys.items()}
        tokens = {"input_ids": sample["input_ids"], "loss_mask": sample["loss_mask"].long()}
        writing.save_tensors(tokens | members, stream)

    def _write_vocabulary(self, stream: BinaryIO) -> None:
        assert self._draft_size
        vocabulary = writing.draft_vocabulary(self.source, self._draft_size)
        writing.save_tensors({"d2t": vocabulary.d2t, "t2d": vocabulary.t2d}, stream)
