"""Sends one completion request to a vLLM server, and checks the reply against it."""

import io
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    NonNegativeInt,
    StringConstraints,
)

from speccache_server import (
    BadValuesError,
    Candidates,
    RefusedError,
    RetryableError,
    ServerApi,
    ServerConnection,
)
from speccache_topk import Policy

API = ServerApi(
    name="vLLM",
    version="0.33",
    key_variable="VLLM_API_KEY",
    example_url="http://127.0.0.1:8000",
    url_suffixes=("/v1", "/v1/completions"),
)
#: That of server/speccache_connector.py, which cannot be imported without vLLM.
PROTOCOL = 1
GREEDY = Policy(None, temperature=0)

_TOKEN_PREFIX = "token_id:"
# vLLM raises a lower log-probability to this.
_LOWEST_LOGPROB = -9999
# Enough for a token's text, for one log-probability, or for a prompt token's id and routes.
_BYTES_PER_ENTRY = 1 << 12
_SPARE_BYTES = 1 << 22
_TokenKey = Annotated[str, StringConstraints(pattern=rf"^{_TOKEN_PREFIX}[0-9]{{1,9}}$")]


class _Part(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)


class Description(_Part):
    """What the connector says that its server runs."""

    version: str
    model: str
    #: As text, since a reply cannot carry an infinity.
    config: Json[dict[str, Any]]
    weights: dict[str, str]
    #: vLLM's ids, in the order of a file's slots. Each is our layer's number plus 1.
    layer_ids: list[int]
    dtype: str
    kv_cache_dtype: str
    max_model_len: int
    max_logprobs: int
    routes: bool
    tensor_parallel_size: int
    sequence_parallel: bool
    harmful_flags: list[str]
    spool: Path


class ConnectorReply(_Part):
    protocol: int = 0
    #: A hash of the description, which every reply carries.
    digest: str = ""
    saved: bool = False
    #: It is parsed only once `protocol` is known to be ours.
    description: Any = None


class _TransferParams(_Part):
    speccache: ConnectorReply = ConnectorReply()


class _Logprobs(_Part):
    top_logprobs: list[dict[_TokenKey, float]] = []


class _Choice(_Part):
    finish_reason: str
    token_ids: list[NonNegativeInt]
    prompt_token_ids: list[int]
    logprobs: _Logprobs | None = None
    routed_experts: Base64Bytes | None = None


class Reply(_Part):
    id: str
    choices: list[_Choice] = Field(min_length=1, max_length=1)
    kv_transfer_params: _TransferParams | None = None

    @property
    def tokens(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def connector(self) -> ConnectorReply:
        return (self.kv_transfer_params or _TransferParams()).speccache

    def candidates(self, count: int, vocab_size: int) -> Candidates:
        # A row also has the token that was drawn, even if that is not among the best.
        rows = [
            [
                (int(key.removeprefix(_TOKEN_PREFIX)), row[key])
                for key in sorted(row, key=row.__getitem__, reverse=True)[:count]
            ]
            for row in (self.choices[0].logprobs or _Logprobs()).top_logprobs
        ]
        shape = len(self.tokens), count
        return Candidates.parse(rows, shape=shape, vocab_size=vocab_size, floor=_LOWEST_LOGPROB)

    def experts(self) -> NDArray[np.integer]:
        try:
            data = io.BytesIO(self.choices[0].routed_experts or b"")
            return np.lib.format.read_array(data).astype(np.int32, casting="safe")
        except (ValueError, TypeError, MemoryError):
            raise RetryableError("gave no array of expert ids") from None


async def complete(
    connection: ServerConnection,
    ids: list[int],
    *,
    count: int = 1,
    policy: Policy = GREEDY,
    stop_ids: Collection[int] = (),
    num_logprobs: int = 0,
    connector: dict[str, Any] | None = None,
) -> Reply:
    """Ask for up to `count` new tokens. `connector` is passed on to the server's connector."""
    name = secrets.token_hex(16)
    request = {
        "request_id": name,
        "prompt": ids,
        "max_tokens": count,
        "temperature": policy.temperature,
        "top_k": policy.top_k or 0,
        "top_p": policy.top_p,
        # What a request leaves out, vLLM takes from the model's generation config.
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "stop_token_ids": list(stop_ids),
        "logprobs": num_logprobs or None,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        # With a salt of its own, a request takes no block of another from the prefix cache.
        "cache_salt": name,
        "kv_transfer_params": None if connector is None else {"speccache": connector},
    }
    max_bytes = (len(ids) + count * (num_logprobs + 2)) * _BYTES_PER_ENTRY + _SPARE_BYTES
    try:
        body = await connection.post("/v1/completions", request, max_bytes)
    except RefusedError as error:
        # This is how vLLM fails to write a NaN into its reply.
        if "not JSON compliant" in error.reply:
            raise BadValuesError("NaN or Inf logits") from None
        raise
    reply = connection.parse(Reply, body)
    (choice,) = reply.choices
    if reply.id != f"cmpl-{name}":
        raise RetryableError("gave the reply to another request")
    if choice.finish_reason not in ("stop", "length"):
        raise RetryableError(f"gave a request up ({connection.quote(choice.finish_reason)})")
    if choice.prompt_token_ids != ids:
        raise RetryableError("read other tokens than it was sent")
    if not 0 < len(reply.tokens) <= count:
        raise RetryableError(f"gave {len(reply.tokens):,} new tokens for a request of {count:,}")
    return reply
