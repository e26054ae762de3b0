"""Exports SpecForge's offline features: a `.ckpt` file for each sample."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from speccache.plugin import Export, ExportSource, Part
from speccache_peers.formats import writing
from speccache_peers.formats.ckpt_files import SPECFORGE_KEYS

_FILES_PER_FOLDER = 2000


class SpecForgeExport(Export):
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
                + " and ".join(
                    f"specforge-{other}" for other in SPECFORGE_KEYS if other != strategy
                )
                + "."
            )
        self._keys = SPECFORGE_KEYS[strategy]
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
            first = sample - sample % _FILES_PER_FOLDER
            paths.append(f"rows_{first}-{first + _FILES_PER_FOLDER}/data_{sample}.ckpt")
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
