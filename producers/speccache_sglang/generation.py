"""Asks an SGLang server for the tokens of an answer."""

import dataclasses
import secrets
from typing import Any

from speccache import PreflightError
from speccache_server import AnswerGenerator, Candidates
from speccache_sglang.prefill import CheckedServer
from speccache_topk import Policy

_BANNED_BIAS = -1e9
_TEXT_VALUES_PER_TOKEN = 16


class SGLangGenerator(AnswerGenerator[CheckedServer]):
    spare_candidates = 8
    gives_tempered_logprobs = True

    async def require_tempered_logprobs(self, server: CheckedServer, known: list[int]) -> None:
        """Check by requests, since no setting shows the environment variable that disables it."""
        if not self.policy.top_k or self.policy.temperature in (0, 1):
            return
        spreads = []
        for temperature in (1, 0.25):
            probe = dataclasses.replace(self, policy=Policy(2, temperature=temperature))
            _, best = await probe.ask(server, known, 1)
            assert best is not None
            logprobs = best.logprobs[best.logprobs > _BANNED_BIAS / 2]
            spreads.append(logprobs.max() - logprobs.min())
        if spreads[1] < 2 * spreads[0]:
            raise PreflightError(
                f"The server at {server.connection.url} gives log-probabilities without the "
                "temperature. Start it without SGLANG_RETURN_ORIGINAL_LOGPROB."
            )

    async def ask(
        self, server: CheckedServer, known: list[int], count: int
    ) -> tuple[list[int], Candidates | None]:
        sampling: dict[str, Any] = {
            "max_new_tokens": count,
            "temperature": self.policy.temperature,
            "top_k": self.policy.top_k or -1,
            "top_p": self.policy.top_p,
            "stop_token_ids": list(self.stop_ids),
        }
        if padding := range(self.num_tokens, self.vocab_size):
            sampling["logit_bias"] = {str(token): _BANNED_BIAS for token in padding}
        width = min(self.width, self.num_tokens)
        request = {
            "rid": secrets.token_hex(16),
            "input_ids": known,
            "sampling_params": sampling,
            "return_logprob": width > 0,
            "top_logprobs_num": width,
        }
        reply, _ = await server.ask(request, count * (2 * width + _TEXT_VALUES_PER_TOKEN))
        return reply.output_ids, reply.candidates(width, self.vocab_size) if width else None
