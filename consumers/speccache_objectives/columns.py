"""Which column of a draft's logits stands for which of the target's tokens."""

from dataclasses import dataclass

import torch

from speccache import Manifest, UsageError
from speccache_objectives.vocabulary import DraftVocabulary, padded_vocab_size, real_vocab_size


@dataclass(frozen=True)
class _Maps:
    #: The draft's columns that are real tokens, and the ids of those.
    kept: torch.Tensor
    token_ids: torch.Tensor
    #: For each target token, its index among the kept columns, or -1.
    lookup: torch.Tensor


class DraftColumns:
    """Cuts a draft's logits to real tokens, and translates between those columns and ids."""

    def __init__(self, manifest: Manifest, vocabulary: DraftVocabulary | None) -> None:
        self.num_tokens = real_vocab_size(manifest)
        self.is_partial = vocabulary is not None
        if vocabulary is not None and vocabulary.target_size != padded_vocab_size(manifest):
            raise UsageError(
                f"This draft vocabulary is for a target of {vocabulary.target_size} tokens, and "
                f"the cache's has {padded_vocab_size(manifest)}. If the two share a tokenizer, use "
                f"DraftVocabulary(vocabulary.token_ids, {padded_vocab_size(manifest)}); "
                "otherwise derive one with DraftVocabulary.from_cache."
            )
        self._width = self.num_tokens if vocabulary is None else len(vocabulary)
        self._maps: dict[torch.device, _Maps] = {}
        self._token_ids = torch.arange(self._width) if vocabulary is None else vocabulary.token_ids

    def cut(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the columns of real tokens, in float32."""
        width = logits.shape[-1]
        if self.is_partial and width != self._width:
            raise UsageError(
                f"The draft's logits have {width} columns, and its vocabulary {self._width} "
                "tokens. Pass the DraftVocabulary that the draft's head was built for, and cut "
                "any columns that pad the head."
            )
        if width < self._width:
            raise UsageError(
                f"The draft's logits have {width} columns, and the target has {self._width} "
                "tokens. For a smaller vocabulary, give the objective `vocabulary=`; "
                "with hidden states, pass `head=`."
            )
        kept = self._on(logits.device).kept
        if len(kept) < width:
            logits = logits.index_select(-1, kept) if self.is_partial else logits[:, : self._width]
        return logits.float()

    def token_ids(self, device: torch.device) -> torch.Tensor:
        return self._on(device).token_ids

    def find(self, token_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each token's column (0 if it has none), and whether it has one."""
        lookup = self._on(token_ids.device).lookup[token_ids]
        return lookup.clamp(min=0), lookup >= 0

    def _on(self, device: torch.device) -> _Maps:
        if device not in self._maps:
            # An index made under inference mode could not take part in a later backward pass.
            with torch.inference_mode(False):
                ids = self._token_ids
                kept = (ids < self.num_tokens).nonzero()[:, 0]
                lookup = ids.new_full((self.num_tokens,), -1)
                lookup[ids[kept]] = torch.arange(len(kept), device=ids.device)
                self._maps[device] = _Maps(kept.to(device), ids[kept].to(device), lookup.to(device))
        return self._maps[device]
