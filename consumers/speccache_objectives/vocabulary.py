"""A draft's vocabulary and tokenizer, and the sizes of the target's vocabulary."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch

from speccache import Dataset, Draft, Manifest, UsageError, check_fit
from speccache_objectives.arguments import require_whole


@dataclass(frozen=True, eq=False)
class DraftVocabulary:
    """The target tokens that a draft can emit.

    Attributes:
        token_ids: For each column of the draft's logits, the target's id.
        target_size: The target's `vocab_size`, padding rows included.
    """

    token_ids: torch.Tensor
    target_size: int

    def __post_init__(self) -> None:
        ids = self.token_ids
        require_whole("target_size", self.target_size, 1, 2**31)
        if (
            not isinstance(ids, torch.Tensor)
            or ids.dtype != torch.int64
            or ids.dim() != 1
            or not 0 < len(ids) == len(ids.unique())
            or not 0 <= ids.min() <= ids.max() < self.target_size
        ):
            raise UsageError(
                "token_ids must be an int64 vector of distinct target ids, from 0 to "
                f"{self.target_size - 1}. For a checkpoint's d2t, which holds offsets, "
                "use DraftVocabulary.from_maps(d2t, t2d)."
            )

    @classmethod
    def from_cache(
        cls,
        cache: Dataset | str | os.PathLike[str] | Sequence[Dataset],
        size: int,
        *,
        weights: Sequence[float] | None = None,
    ) -> Self:
        """Take the `size` most frequent supervised tokens, and list them by ascending id.

        Ties go to the lower id, also among tokens that never occur. No hidden state is read.
        Of a view, only its own samples count. A list of Datasets may have a weight for each.
        Of a followed Dataset, only its `first_shards` count.
        """
        given = [Dataset(cache, fields=())] if isinstance(cache, str | os.PathLike) else cache
        datasets = [one.select(()) for one in ([given] if isinstance(given, Dataset) else given)]
        datasets = [
            one.first_shards(one.shuffle_shards) if one.shuffle_shards else one for one in datasets
        ]
        weights = [1] * len(datasets) if weights is None else weights
        if len(weights) != len(datasets) or not all(0 <= w < math.inf for w in weights):
            raise UsageError(f"`weights` takes a number from 0 up for each Dataset; got {weights}.")
        if not any(dataset.supervised_counts.any() for dataset in datasets):
            raise UsageError("This cache has no supervised token. Use a cache of answers.")
        target_size = max(padded_vocab_size(dataset.manifest) for dataset in datasets)
        require_whole("size", size, 1, target_size)
        counts = torch.zeros(target_size, dtype=torch.float64, device="cpu")
        for dataset, weight in zip(datasets, weights, strict=True):
            for sample in dataset:
                counts.index_add_(0, sample["input_ids"], sample["loss_mask"].double() * weight)
        return cls(counts.argsort(descending=True, stable=True)[:size].sort().values, target_size)

    @classmethod
    def from_maps(cls, d2t: torch.Tensor, t2d: torch.Tensor) -> Self:
        """Take over a checkpoint's maps, in their order: its head was trained on them."""
        d2t, t2d = d2t.cpu(), t2d.cpu()
        if d2t.dim() == t2d.dim() == 1 and not d2t.is_floating_point():
            token_ids = d2t.long() + torch.arange(len(d2t), device="cpu")
            if torch.equal(token_ids.sort().values, t2d.nonzero()[:, 0]):
                return cls(token_ids, len(t2d))
        raise UsageError(
            "d2t and t2d do not name the same tokens. Take both from one checkpoint: d2t holds "
            "integer offsets (column j is the target's token j + d2t[j]) and t2d marks those "
            "tokens. If you have the ids themselves, use DraftVocabulary(token_ids, target_size)."
        )

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def d2t(self) -> torch.Tensor:
        """Offsets, as engines load them: column j is the target's token `j + d2t[j]`."""
        return self.token_ids - torch.arange(len(self), device=self.token_ids.device)

    @property
    def t2d(self) -> torch.Tensor:
        """For each of the target's tokens, whether the draft has it."""
        absent = self.token_ids.new_zeros(self.target_size, dtype=torch.bool)
        return absent.index_fill(0, self.token_ids, True)


class _HasVocabulary(Protocol):
    def get_vocab(self) -> Mapping[str, int]: ...


def check_tokenizer(dataset: Dataset, tokenizer: _HasVocabulary) -> None:
    """Raise PreflightError unless every token, added ones too, has the same id as in the cache.

    `tokenizer` is the draft's, from `transformers` or `tokenizers`.
    """
    if not hasattr(tokenizer, "get_vocab"):
        raise UsageError(
            f"check_tokenizer takes a loaded tokenizer, not a {type(tokenizer).__name__}. "
            "Load the draft's with transformers.AutoTokenizer.from_pretrained."
        )
    if dataset.tokenizer_json is None:
        raise UsageError(
            "This cache does not carry a tokenizer, so the draft's cannot be checked against it. "
            "Compare the draft's get_vocab() with the target's yourself."
        )
    check_fit(dataset, Draft(tokens=tokenizer.get_vocab()))


def padded_vocab_size(manifest: Manifest) -> int:
    """Return the size of the target's vocabulary with its padding rows."""
    return manifest.target.vocab_size if manifest.target else max(_known_sizes(manifest))


def real_vocab_size(manifest: Manifest) -> int:
    """Return how many tokens the target can emit, which excludes padding rows."""
    return min(_known_sizes(manifest))


def _known_sizes(manifest: Manifest) -> list[int]:
    sizes = [
        manifest.target.vocab_size if manifest.target else None,
        manifest.head.num_logits if manifest.head else None,
        manifest.tokenizer.size if manifest.tokenizer else None,
    ]
    if not any(sizes):
        raise UsageError(
            "This cache does not record the size of the target's vocabulary. "
            "Add it with `speccache convert --model`."
        )
    return [size for size in sizes if size]
