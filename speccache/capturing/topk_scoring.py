"""The top-k fields of a capture, and their values for given text."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Self

import torch
from pydantic import JsonValue
from torch.nn import functional

from speccache.capturing.settings import CaptureSettings
from speccache.capturing.topk_policy import CHUNK_LOGITS, Policy, Rows, raw_rows
from speccache.errors import UsageError
from speccache.format.fields import Field
from speccache.format.target import TargetInfo


@dataclass(frozen=True)
class Scorer:
    top_k: int
    _: KW_ONLY
    #: None for raw log-probabilities.
    policy: Policy | None
    all_rows: bool = False

    @classmethod
    def from_settings(cls, settings: CaptureSettings) -> Self | None:
        """Return None if the settings ask for no top-k field."""
        settings = settings.with_sampling_defaults()
        if settings.topk_kind is None or settings.top_k is None:
            return None
        policy = Policy.from_settings(settings) if settings.topk_kind == "policy" else None
        return cls(settings.top_k, policy=policy, all_rows=settings.topk_rows == "all")

    def identity(self) -> dict[str, JsonValue]:
        kind = (
            {"topk_kind": "raw"}
            if self.policy is None
            else {"topk_kind": "policy", **vars(self.policy)}
        )
        return {"top_k": self.top_k, "topk_rows": "all" if self.all_rows else "supervised", **kind}

    def fields(self, target: TargetInfo, forward_dtype: str) -> list[Field]:
        if self.top_k > target.vocab_size:
            raise UsageError(
                f"--top-k {self.top_k} is past the model's {target.vocab_size} tokens."
            )
        attributes: dict[str, JsonValue] = {"kind": "raw"}
        if self.policy is not None:
            attributes = {
                "kind": "policy",
                "temperature": self.policy.temperature,
                "top_p": self.policy.top_p,
            }
        attributes["rows"] = "all" if self.all_rows else "supervised"
        return [
            Field(name="topk_ids", dtype=target.token_dtype, shape=(self.top_k,)),
            Field(
                name="topk_logprobs",
                dtype="float32" if forward_dtype == "float32" else "float16",
                shape=(self.top_k,),
                attributes=attributes,
            ),
        ]

    def rows(self, logits: torch.Tensor) -> Rows:
        """`logits` must hold the real vocabulary only, without its padding."""
        ids, logprobs = (
            raw_rows(logits, self.top_k) if self.policy is None else self.policy.rows(logits)
        )
        missing = (0, self.top_k - ids.shape[-1])
        return Rows(
            functional.pad(ids, missing), functional.pad(logprobs, missing, value=-torch.inf)
        )

    def empty(self, tokens: int, device: torch.device) -> Rows:
        shape = (tokens, self.top_k)
        logprobs = torch.full(shape, -torch.inf, dtype=torch.float32, device=device)
        return Rows(torch.zeros(shape, dtype=torch.int64, device=device), logprobs)

    def score(
        self,
        last_hidden: torch.Tensor,
        loss_mask: torch.Tensor,
        to_logits: Callable[[torch.Tensor], torch.Tensor],
        vocab_size: int,
        *,
        chunk_logits: int = CHUNK_LOGITS,
    ) -> Rows:
        """Return a row per token. The head runs on a few at a time, and only on those stored."""
        scored = self.empty(len(last_hidden), last_hidden.device)
        wanted = torch.arange(len(loss_mask)) if self.all_rows else loss_mask[1:].nonzero()[:, 0]
        # A copy from unpinned memory would wait for the forward.
        wanted = wanted.pin_memory() if last_hidden.is_cuda and not wanted.is_cuda else wanted
        wanted = wanted.to(last_hidden.device, non_blocking=wanted.is_cpu)
        step = max(1, chunk_logits // vocab_size)
        for start in range(0, len(wanted), step):
            rows = wanted[start : start + step]
            scored.ids[rows], scored.logprobs[rows] = self.rows(to_logits(last_hidden[rows]))
        return scored
