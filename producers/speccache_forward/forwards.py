"""Runs samples through the target. Only the samples decide how they are batched."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from speccache import Head, Prompt
from speccache.plugin import within_budget
from speccache_forward.packing import shares_prefixes
from speccache_forward.prefixes import cut_sharing_packs
from speccache_forward.recording import Recorder, Values
from speccache_forward.runner import Runner
from speccache_topk import Scorer


@dataclass(frozen=True)
class Forwards:
    runner: Runner
    recorder: Recorder
    field_names: Collection[str]
    device: torch.device
    #: The most tokens of several samples in one forward, a shared prefix aside.
    pack_tokens: int
    scorer: Scorer | None
    head: Head | None
    #: How many of the head's logits are of real tokens. The rest only pad the vocabulary.
    vocab_size: int

    def values(self, samples: Sequence[Prompt]) -> Iterator[Values]:
        if shares_prefixes(self.runner.model):
            packs = list(cut_sharing_packs(samples, self.pack_tokens))
        else:
            packs = list(within_budget(samples, len, self.pack_tokens))
        recorded = self.runner.run(
            (sum(map(len, pack)), partial(self.recorder.record, self.ids(pack))) for pack in packs
        )
        for pack, results in zip(packs, recorded, strict=True):
            for sample, values in zip(pack, results, strict=True):
                if self.scorer is not None:
                    mask = torch.from_numpy(sample.loss_mask)
                    values["topk_ids"], values["topk_logprobs"] = self.scorer.score(
                        values["last_hidden"], mask, self.logits, self.vocab_size
                    )
                yield {name: values[name] for name in self.field_names}

    def logits(self, last_hidden: torch.Tensor) -> torch.Tensor:
        assert self.head is not None
        return self.head.logits(last_hidden.to(self.head.weight.dtype))[..., : self.vocab_size]

    def ids(self, samples: Sequence[Prompt]) -> list[torch.Tensor]:
        return [torch.from_numpy(sample.input_ids).to(self.device) for sample in samples]
