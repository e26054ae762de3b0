"""Samples answers for a batch, and records the top-k rows that each token was drawn from."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
import torch
from pydantic import JsonValue

from speccache import Prompt
from speccache.plugin import Policy, Rows, Scorer

#: Gets the tokens just drawn, [B], or None at first. Returns the next logits, [B, vocabulary].
Step = Callable[[torch.Tensor | None], torch.Tensor]
_INVALID = -1
#: The most logits that are sampled from at once.
_CHUNK_LOGITS = 1 << 23


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    #: Row g is what token g was drawn from. None without a scorer.
    rows: Rows | None


@dataclass(frozen=True)
class Sampler:
    policy: Policy
    _: KW_ONLY
    seed: int

    def identity(self) -> dict[str, JsonValue]:
        return {**vars(self.policy), "sampling_seed": self.seed}

    def generate(
        self,
        prompts: Sequence[Prompt],
        step: Step,
        stop_ids: Collection[int],
        scorer: Scorer | None,
    ) -> list[Answer | None]:
        """Return each prompt's answer, or None if its logits held NaN or Inf.

        A finished row stays in the batch, so that its shape depends on the prompts alone.
        """
        steps = max(prompt.max_new_tokens for prompt in prompts)
        logits = step(None)
        uniforms = np.stack([self._uniforms(prompt, steps) for prompt in prompts], axis=1)
        chunk = max(1, _CHUNK_LOGITS // logits.shape[-1])
        drawn: list[list[int]] = [[] for _ in prompts]
        unfinished = set(range(len(prompts)))
        recorded: list[list[torch.Tensor]] = []
        for uniform in torch.from_numpy(uniforms).to(logits.device):
            parts = logits.split(chunk)
            tokens = torch.cat(list(map(self._draw, parts, uniform.split(chunk))))
            if scorer is not None:
                recorded.append(list(map(torch.cat, zip(*map(scorer.rows, parts), strict=True))))
            for number, token in enumerate(tokens.tolist()):
                if number in unfinished:
                    drawn[number].append(token)
                    is_full = len(drawn[number]) == prompts[number].max_new_tokens
                    if is_full or token in stop_ids or token == _INVALID:
                        unfinished.remove(number)
            if not unfinished:
                break
            logits = step(tokens.clamp_min(0))
        by_sample = [torch.stack(part, 1) for part in zip(*recorded, strict=True)]

        def answer(number: int, ids: list[int]) -> Answer:
            rows = Rows(*(part[number, : len(ids)] for part in by_sample)) if by_sample else None
            return Answer(ids, "stop" if ids[-1] in stop_ids else "length", rows)

        return [None if ids[-1] == _INVALID else answer(n, ids) for n, ids in enumerate(drawn)]

    def _draw(self, logits: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
        rows = self.policy.rows(logits)
        mass = rows.logprobs.double().exp().cumsum(-1)
        # Scaled by the whole mass, so that rounding can never reach an empty slot.
        slots = (mass <= uniform[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
        return rows.ids.gather(-1, slots)[:, 0].masked_fill(mass[:, -1].isnan(), _INVALID)

    def _uniforms(self, prompt: Prompt, count: int) -> np.ndarray:
        """Return a number in [0, 1) for each step, deterministic whatever the rank or batch."""
        key = f"{self.seed} {prompt.id} ".encode() + prompt.input_ids.astype("<i8").tobytes()
        words = np.frombuffer(hashlib.shake_128(key).digest(8 * count), "<u8")
        return np.asarray((words >> np.uint64(11)) / 2**53)
