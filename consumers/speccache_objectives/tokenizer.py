"""Whether a draft means by each id what the cache does."""

from collections.abc import Mapping
from typing import Protocol

from speccache import Dataset, Draft, UsageError, check_fit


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
