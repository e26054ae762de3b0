"""A stand-in for a target on a GPU: it sleeps for its forward, and hands over realistic states."""

import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from speccache import Field, Prompt, Recipe
from speccache.plugin import Producer, TargetInfo

# Qwen3-8B, with five layers and the final state.
LAYERS, WIDTH, VOCABULARY = (1, 9, 17, 25, 33), 4096, 151_936
TOKEN_BYTES = (len(LAYERS) + 1) * WIDTH * 2
TARGET = TargetInfo(model_type="qwen3", num_layers=36, hidden_size=WIDTH, vocab_size=VOCABULARY)
#: Each sample's share of a forward's tokens, in 32nds.
_SHARES = (3, 11, 2, 6, 1, 5, 4)
_LAYER_CORRELATION, _TOKEN_CORRELATION = 0.6, 0.5


def sample_lengths(forward_tokens: int) -> list[int]:
    return [forward_tokens * share // sum(_SHARES) for share in _SHARES]


def make_states(lengths: Sequence[int], width: int = WIDTH) -> torch.Tensor:
    """Return one forward's states in bfloat16, as [layers and the final state, tokens, width]."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    tokens = sum(lengths)
    starts = [0, *itertools.accumulate(lengths[:-1])]
    spreads, means = (0.3 * normal(width)).exp(), 0.4 * normal(width)
    outliers = torch.randperm(width, generator=generator)[: max(2, width // 400)]
    spreads[outliers] *= 6
    means[outliers] = 20 * normal(len(outliers))
    states = torch.empty(len(LAYERS) + 1, tokens, width, dtype=torch.bfloat16)
    stream = torch.zeros(tokens, width)
    for layer, out in enumerate(states):
        update = normal(tokens, width)
        for token in range(1, tokens):
            update[token].mul_((1 - _TOKEN_CORRELATION**2) ** 0.5)
            update[token].add_(update[token - 1], alpha=_TOKEN_CORRELATION)
        kept = _LAYER_CORRELATION if layer else 0
        stream = kept * stream + (1 - kept**2) ** 0.5 * update
        rows = (stream * spreads + means) * (0.15 * normal(tokens, 1)).exp()
        if layer < len(LAYERS):
            # The residual stream grows with depth, and a first token is an attention sink.
            rows *= 0.5 * 2**layer
            for start in starts:
                rows[start, outliers[:2]] = torch.tensor([26_000.0, -9_000.0])
        out.copy_(rows)
    return states


class StandIn(Producer):
    """Every forward gives the same states. No two prompts share a prefix, so all are stored."""

    def __init__(self, forward_tokens: int, forward_seconds: float = 0) -> None:
        self.lengths = sample_lengths(forward_tokens)
        self.states = make_states(self.lengths)
        self.forward_seconds = forward_seconds
        self.recipe = Recipe(
            [
                Field(name="aux_hidden", dtype="bfloat16", shape=(WIDTH,), layers=LAYERS),
                Field(name="last_hidden", dtype="bfloat16", shape=(WIDTH,)),
            ],
            {},
            target=TARGET,
            forward_tokens=sum(self.lengths),
        )

    def prompts(self, forwards: int) -> list[Prompt]:
        random = np.random.default_rng(0)
        return [
            Prompt(f"sample-{number}", random.integers(VOCABULARY, size=n), np.ones(n, bool))
            for number, n in enumerate(self.lengths * forwards)
        ]

    def forward(self, batch: Sequence[Prompt]) -> Iterator[dict[str, torch.Tensor]]:
        time.sleep(self.forward_seconds)
        for rows in self.states.split([len(prompt) for prompt in batch], 1):
            yield {"aux_hidden": rows[:-1].transpose(0, 1), "last_hidden": rows[-1]}
