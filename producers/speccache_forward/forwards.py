"""Runs samples through the target. Only the samples decide how they are batched."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from speccache import Head, Prompt
from speccache_forward.pack_sizes import PACK_TOKENS, consecutive_packs, even_packs
from speccache_forward.prefixes import Pack, PrefixTree
from speccache_forward.recording import Recorder, Values
from speccache_forward.runner import Runner
from speccache_topk import Scorer

# With fewer logits at once, a GPU spends its time reading the head's weights.
_GPU_CHUNK_LOGITS = 1 << 26


@dataclass(frozen=True)
class Forwards:
    runner: Runner
    recorder: Recorder
    field_names: Collection[str]
    device: torch.device
    #: The version of the rules that decide the shapes of all products, and so their last bits.
    packing: int
    scorer: Scorer | None
    head: Head | None
    #: How many of the head's logits are of real tokens. The rest only pad the vocabulary.
    vocab_size: int

    def values(self, samples: Sequence[Prompt]) -> Iterator[Values]:
        """Yield each sample's values in order, as views of its forward's tensors."""
        tree = PrefixTree([sample.input_ids for sample in samples], shares=self.recorder.shares)
        budget = PACK_TOKENS[self.device.type] if self.recorder.separation else 0
        cut = even_packs if budget and self.packing > 1 else consecutive_packs
        packs = list(cut(tree, budget))
        recorded = self.runner.run(
            (pack.tokens, partial(self.recorder.record, pack)) for pack in packs
        )
        done: dict[int, Values] = {}
        due = 0
        for pack in packs:
            done |= self._by_sample(pack, samples, next(recorded))
            while due in done:
                yield done.pop(due)
                due += 1

    def logits(self, last_hidden: torch.Tensor) -> torch.Tensor:
        assert self.head is not None
        return self.head.logits(last_hidden.to(self.head.weight.dtype))[..., : self.vocab_size]

    def _by_sample(self, pack: Pack, batch: Sequence[Prompt], values: Values) -> dict[int, Values]:
        samples = [batch[number] for number in pack.numbers]
        if self.scorer is not None:
            values["topk_ids"], values["topk_logprobs"] = self._score(
                self.scorer, samples, values["last_hidden"]
            )
        parts = {name: values[name].split(list(map(len, samples))) for name in self.field_names}
        return {
            number: {name: split[n] for name, split in parts.items()}
            for n, number in enumerate(pack.numbers)
        }

    def _score(
        self, scorer: Scorer, samples: list[Prompt], states: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        score = partial(scorer.score, to_logits=self.logits, vocab_size=self.vocab_size)
        if self.packing == 1:
            masks = (torch.from_numpy(sample.loss_mask) for sample in samples)
            rows = map(score, states.split(list(map(len, samples))), masks)
            return tuple(map(torch.cat, zip(*rows, strict=True)))
        # No row predicts a sample's first token.
        mask = np.concatenate([np.r_[False, sample.loss_mask[1:]] for sample in samples])
        if self.device.type == "cuda":
            score = partial(score, chunk_logits=_GPU_CHUNK_LOGITS)
        return score(states, torch.from_numpy(mask))
