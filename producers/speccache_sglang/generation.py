"""Generates answers on a server under our sampling policy, and records their top-k rows.

SGLang applies top-p to the whole vocabulary's mass and not to the K best's, and breaks ties as it
likes. So it can draw a token that our policy has cut. The answer then ends before that token, one
is drawn here from our row, and the server goes on from it: the same as drawing all from our rows.
"""

import dataclasses
import secrets
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch

from speccache import PreflightError, Prompt
from speccache_server import BadValuesError, RetryableError, ServerPool
from speccache_sglang.prefill import CheckedServer
from speccache_sglang.replies import Reply
from speccache_topk import Answer, Policy, Rows

# Candidates beyond the K best are requested, so that a tie can go to the lower id.
_SPARE_CANDIDATES = 8
# Bounds the tokens that are thrown away after one that our policy has cut.
_TOKENS_PER_REQUEST = 256
_BANNED_BIAS = -1e9
_TEXT_VALUES_PER_TOKEN = 16


@dataclasses.dataclass(frozen=True)
class AnswerGenerator:
    policy: Policy
    stop_ids: Collection[int]
    #: Ids from here to `vocab_size` only pad the vocabulary.
    num_tokens: int
    vocab_size: int

    async def answer(self, pool: ServerPool[CheckedServer], prompt: Prompt) -> Answer:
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

    async def require_tempered_logprobs(self, server: CheckedServer, known: list[int]) -> None:
        """Check by requests, since no setting shows the environment variable that disables it."""
        if not self.policy.top_k or self.policy.temperature in (0, 1):
            return
        spreads = []
        for temperature in (1, 0.25):
            probe = dataclasses.replace(self, policy=Policy(2, temperature=temperature))
            reply = await probe._ask(server, known, 1)
            _, logprobs = reply.candidates(probe._width, self.vocab_size)
            spreads.append(np.ptp(logprobs[logprobs > _BANNED_BIAS / 2]))
        if spreads[1] < 2 * spreads[0]:
            raise PreflightError(
                f"The server at {server.connection.url} gives log-probabilities without the "
                "temperature. Start it without SGLANG_RETURN_ORIGINAL_LOGPROB."
            )

    @property
    def _width(self) -> int:
        top_k = self.policy.top_k
        return min(top_k + _SPARE_CANDIDATES, self.num_tokens) if top_k else 0

    async def _draw(
        self, server: CheckedServer, known: list[int], count: int
    ) -> tuple[list[int], Rows | None]:
        reply = await self._ask(server, known, count)
        tokens = reply.output_ids
        if max(tokens) >= self.num_tokens:
            raise RetryableError("drew a token outside the vocabulary")
        if any(token in self.stop_ids for token in tokens[:-1]):
            raise RetryableError("wrote on past a stop token")
        if not self._width:
            return tokens, None
        rows = self._rows(reply)
        is_kept = (rows.ids == torch.tensor(tokens)[:, None]) & (rows.logprobs > -torch.inf)
        if cut := (~is_kept.any(1)).nonzero()[:1].flatten().tolist():
            (position,) = cut
            slot = torch.multinomial(rows.logprobs[position].exp(), 1)
            tokens = [*tokens[:position], int(rows.ids[position, slot])]
        return tokens, Rows(rows.ids[: len(tokens)], rows.logprobs[: len(tokens)])

    def _rows(self, reply: Reply) -> Rows:
        ids, logprobs = map(torch.from_numpy, reply.candidates(self._width, self.vocab_size))
        if not logprobs.amax(1).isfinite().all():
            raise BadValuesError("NaN or Inf logits while generating")
        ids, order = ids.sort()
        # The server has divided by the temperature already, unless that is 0.
        rest = dataclasses.replace(self.policy, temperature=float(self.policy.temperature > 0))
        slots, logprobs = rest.rows(logprobs.gather(1, order))
        return Rows(ids.gather(1, slots), logprobs)

    async def _ask(self, server: CheckedServer, known: list[int], count: int) -> Reply:
        sampling: dict[str, Any] = {
            "max_new_tokens": count,
            "temperature": self.policy.temperature,
            "top_k": self.policy.top_k or -1,
            "top_p": self.policy.top_p,
            "stop_token_ids": list(self.stop_ids),
        }
        if padding := range(self.num_tokens, self.vocab_size):
            sampling["logit_bias"] = {str(token): _BANNED_BIAS for token in padding}
        request = {
            "rid": secrets.token_hex(16),
            "input_ids": known,
            "sampling_params": sampling,
            "return_logprob": self._width > 0,
            "top_logprobs_num": self._width,
        }
        return (await server.ask(request, count * (2 * self._width + _TEXT_VALUES_PER_TOKEN)))[0]
