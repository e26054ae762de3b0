"""Sparse teacher policies, for any engine: scoring given text, or generating."""

from speccache.plugin import Policy, Rows, Scorer
from speccache_topk.generation import Answer, Sampler

__all__ = ["Answer", "Policy", "Rows", "Sampler", "Scorer"]
