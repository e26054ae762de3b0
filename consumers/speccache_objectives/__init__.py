"""Losses on a target's cached outputs. Each takes a batch as it was read, and aligns it itself."""

from speccache_objectives.chunking import map_chunks
from speccache_objectives.dense import DenseLoss
from speccache_objectives.objective import Score
from speccache_objectives.sparse import SparseTVD
from speccache_objectives.vocabulary import DraftVocabulary, check_tokenizer, real_vocab_size

__all__ = [
    "DenseLoss",
    "DraftVocabulary",
    "Score",
    "SparseTVD",
    "check_tokenizer",
    "map_chunks",
    "real_vocab_size",
]
