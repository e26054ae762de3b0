"""Generates answers on a server under our sampling policy, and records their top-k rows.

A server has its own rules for top-p, ties and the ids that pad the vocabulary. So it can draw a
token that our policy has cut. The answer then ends before that token, one is drawn here from our
row, and the server goes on from it: the same as drawing all from our rows.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import partial
from itertools import takewhile
from typing import ClassVar, Generic

import torch

from speccache import Prompt
from speccache_server.connection import BadValuesError, RetryableError
from speccache_server.pool import Checked, ServerPool
from speccache_server.verification import Candidates
from speccache_topk import Answer, Policy, Rows

# Bounds the tokens that are thrown away after one that our policy has cut.
_TOKENS_PER_REQUEST = 256
_MAX_REDRAWS = 16
_ONLY_PADDING = "logits that favour the ids which pad the vocabulary"


@dataclasses.dataclass(frozen=True)
class AnswerGenerator(ABC, Generic[Checked]):
    policy: Policy
    stop_ids: Collection[int]
    #: Ids from here to `vocab_size` only pad the vocabulary.
    num_tokens: int
    vocab_size: int

    #: Candidates beyond the K best are requested, so that a tie can go to the lower id.
    spare_candidates: ClassVar[int]
    #: Whether the server's log-probabilities are already divided by the temperature.
    gives_tempered_logprobs: ClassVar[bool]

    @abstractmethod
    async def ask(
        self, server: Checked, known: list[int], count: int
    ) -> tuple[list[int], Candidates | None]:
        """Return up to `count` new tokens, and `width` candidates for each unless that is 0."""

    @property
    def width(self) -> int:
        top_k = self.policy.top_k
        return min(top_k + self.spare_candidates, self.vocab_size) if top_k else 0

    async def answer(self, pool: ServerPool[Checked], prompt: Prompt) -> Answer:
        new: list[int] = []
        parts: list[Rows] = []
        while len(new) < prompt.max_new_tokens and not (new and new[-1] in self.stop_ids):
            count = prompt.max_new_tokens - len(new)
            if self.policy.top_k:
                count = min(count, _TOKENS_PER_REQUEST)
            known = [*prompt.input_ids.tolist(), *new]
            draw = partial(self._draw, known=known, count=count)
            tokens, rows = await pool.call(draw, prompt.id, len(known) + count)
            new += tokens
            parts += [rows] if rows else []
        joined = Rows(*map(torch.cat, zip(*parts, strict=True))) if parts else None
        return Answer(new, "stop" if new[-1] in self.stop_ids else "length", joined)

    async def _draw(
        self, server: Checked, known: list[int], count: int
    ) -> tuple[list[int], Rows | None]:
        for _ in range(_MAX_REDRAWS):
            tokens, candidates = await self.ask(server, known, count)
            if max(tokens) >= self.vocab_size:
                raise RetryableError("drew a token outside the vocabulary")
            if any(token in self.stop_ids for token in tokens[:-1]):
                raise RetryableError("wrote on past a stop token")
            if candidates is not None:
                return self._follow_policy(tokens, candidates)
            if real := list(takewhile(lambda token: token < self.num_tokens, tokens)):
                return real, None
            if self.policy.temperature == 0:
                greedy = dataclasses.replace(self, policy=Policy(1, temperature=0))
                return (await greedy._draw(server, known, 1))[0], None
        raise BadValuesError(_ONLY_PADDING)

    def _follow_policy(self, tokens: list[int], best: Candidates) -> tuple[list[int], Rows]:
        if not best.logprobs.amax(1).isfinite().all():
            raise BadValuesError("NaN or Inf logits while generating")
        ids, order = best.ids.sort()
        logprobs, is_padding = best.logprobs.gather(1, order), ids >= self.num_tokens
        top_k = min(self.policy.top_k or 0, self.num_tokens)
        if ((~is_padding).sum(1) < top_k).any():
            raise BadValuesError(_ONLY_PADDING)
        policy = dataclasses.replace(self.policy, top_k=top_k)
        if self.gives_tempered_logprobs and policy.temperature > 0:
            policy = dataclasses.replace(policy, temperature=1.0)
        slots, kept = policy.rows(logprobs.masked_fill(is_padding, -torch.inf))
        rows = Rows(ids.gather(1, slots), kept)
        is_kept = ((rows.ids == torch.tensor(tokens)[:, None]) & kept.isfinite()).any(1)
        # A padding id among the server's K best has taken the place of one of ours.
        is_kept &= ~is_padding.gather(1, logprobs.topk(top_k).indices).any(1)
        if cut := (~is_kept).nonzero()[:1].flatten().tolist():
            (position,) = cut
            slot = torch.multinomial(kept[position].exp(), 1)
            tokens = [*tokens[:position], int(rows.ids[position, slot])]
        return tokens, Rows(rows.ids[: len(tokens)], kept[: len(tokens)])
