"""Parses a reply of /generate, and checks it against its request."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pydantic_core
from numpy.typing import NDArray
from pydantic import Base64Bytes, BaseModel, ConfigDict, NonNegativeInt

from speccache_server import Candidates, RetryableError, ServerConnection

_STATES = re.compile(rb'"hidden_states":\s*\[')
_BRACKET_AFTER_ROW = re.compile(rb"\s*(\]\s*\]|,\s*\[|\]\s*,\s*\[)")
_OPENING = re.compile(rb"\s*\[\s*\[")


class _FinishReason(BaseModel):
    type: str
    message: str | None = None


class MetaInfo(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)

    id: str
    finish_reason: _FinishReason
    prompt_tokens: int
    completion_tokens: int
    weight_version: Any = None
    #: For each new token, entries of a log-probability (null unless finite), an id and a text.
    output_top_logprobs: list[list[tuple[float | None, NonNegativeInt, Any]]] = []
    routed_experts: Base64Bytes | None = None
    spec_verify_ct: NonNegativeInt = 0
    spec_num_correct_drafts: NonNegativeInt = 0
    spec_correct_drafts_histogram: list[NonNegativeInt] = []


class Reply(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)

    output_ids: list[NonNegativeInt]
    meta_info: MetaInfo

    @classmethod
    def parse(
        cls, body: bytes | bytearray, request: dict[str, Any], source: ServerConnection
    ) -> Self:
        reply = source.parse(cls, body)
        meta, new = reply.meta_info, len(reply.output_ids)
        if meta.id != request["rid"]:
            raise RetryableError("gave the reply to another request")
        if meta.finish_reason.type not in ("stop", "length"):
            raise RetryableError(f"gave a request up ({source.quote(meta.finish_reason.message)})")
        if meta.prompt_tokens != len(request["input_ids"]):
            raise RetryableError(
                f"read {meta.prompt_tokens:,} of {len(request['input_ids']):,} tokens"
            )
        if (
            new != meta.completion_tokens
            or not 0 < new <= request["sampling_params"]["max_new_tokens"]
        ):
            raise RetryableError(
                f"gave {new:,} new tokens, which fits neither the request nor its own count"
            )
        return reply

    def candidates(self, count: int, vocab_size: int) -> Candidates:
        rows = [
            [(token, value) for value, token, _ in row]
            for row in self.meta_info.output_top_logprobs
        ]
        # A probability that underflowed arrives as the lowest float.
        shape = len(self.output_ids), count
        return Candidates.parse(rows, shape=shape, vocab_size=vocab_size, floor=-1e30)


@dataclass(frozen=True)
class JsonStates:
    """The offsets of the hidden states' rows in a reply. Parsed, a value would take 32 bytes."""

    body: bytearray
    spans: list[tuple[int, int]]
    #: The reply without those rows.
    rest: bytearray

    @classmethod
    def find(cls, body: bytearray) -> Self:
        key = _STATES.search(body)
        bracket = key and _OPENING.match(body, key.end())
        spans = []
        while key and bracket and (end := body.find(b"]", bracket.end()) + 1):
            spans.append((bracket.end() - 1, end))
            bracket = _BRACKET_AFTER_ROW.match(body, end)
            if bracket and bracket[0].endswith(b"]"):
                return cls(body, spans, body[: key.end()] + body[bracket.end() - 1 :])
        return cls(body, [], body)

    def row(self, number: int) -> NDArray[np.float32]:
        start, end = self.spans[number]
        try:
            with np.errstate(over="ignore"):
                return np.array(pydantic_core.from_json(self.body[start:end]), np.float32)
        except (ValueError, TypeError):
            raise RetryableError("gave states that are not rows of numbers") from None
