"""Requests one sample's hidden states and routes from a server, and verifies them."""

import asyncio
import dataclasses
import secrets
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from speccache import Field, Head, PreflightError
from speccache_server import BadValuesError, RetryableError, ServerConnection, SpoolFolder
from speccache_sglang.compatibility import ServerInfo, wrong_dtype
from speccache_sglang.launch import Requirements
from speccache_sglang.replies import JsonStates, Reply
from speccache_sglang.server.speccache_hook import DTYPES, JSON_PREFIX, STAMP_WIDTH, stamp
from speccache_sglang.spool_files import collect, require_shape

Values = dict[str, torch.Tensor]

#: The most that a number takes in a reply's JSON.
JSON_VALUE_BYTES = 26
_CHECKED_LOGITS = 8
# The server rounds each logit, in a few steps. In float32 it may multiply in TF32.
_ROUNDING_EPSILONS = 4
_MIN_TOLERANCE = 2e-3
_FILE_TIMEOUT_SECONDS = 30


class LogitsMismatchError(RetryableError):
    """The checkpoint's LM head does not give the server's logits from the server's final state."""


@dataclasses.dataclass(frozen=True)
class CheckedServer:
    """A server that has been inspected, and the way that its states travel."""

    connection: ServerConnection
    info: ServerInfo
    spool: SpoolFolder | None

    async def ask(self, request: dict[str, Any], values: int) -> tuple[Reply, JsonStates]:
        """`values` is how many numbers the reply should hold."""
        # A key of its own keeps the radix cache from answering, which would give no rows.
        request = request | {"extra_key": secrets.token_hex(8)}
        body = await self.connection.post(
            "/generate", request, 2 * values * JSON_VALUE_BYTES + (1 << 20)
        )
        states = JsonStates.find(body)
        reply = Reply.parse(states.rest, request, self.connection)
        if reply.meta_info.weight_version != self.info.weight_version:
            raise PreflightError(
                f"The weights of the server at {self.connection.url} were updated during the "
                "capture. Start it anew."
            )
        return reply, states


async def prefill(
    server: CheckedServer, ids: NDArray[np.integer], needs: Requirements, head: Head | None
) -> Values:
    info, tokens, layers = needs.target.info, len(ids), server.info.layers
    width = (len(layers) + 1) * info.hidden_size + STAMP_WIDTH
    request: dict[str, Any] = {
        "input_ids": ids.tolist(),
        # With no new token, SGLang gives no states.
        "sampling_params": {"max_new_tokens": 1, "temperature": 0},
        "return_logprob": True,
        "top_logprobs_num": min(_CHECKED_LOGITS, info.vocab_size),
        "return_routed_experts": needs.routes is not None,
    }
    num_routes = tokens * info.num_layers * needs.routes.shape[1] if needs.routes else 0
    if server.spool is None:
        request |= {"rid": JSON_PREFIX + secrets.token_hex(8), "return_hidden_states": True}
        reply, states = await server.ask(request, tokens * width + num_routes)
        rows = await asyncio.to_thread(_json_rows, states, tokens, width)
    else:
        with server.spool.request() as (request["rid"], folder):
            reply, _ = await server.ask(request, num_routes)
            rows = await collect(folder, tokens, width, _FILE_TIMEOUT_SECONDS)

    def checked_values() -> Values:
        _require_stamps(rows[:, -STAMP_WIDTH:], ids, needs, server)
        slots = rows[:, :-STAMP_WIDTH].unflatten(1, (-1, info.hidden_size))
        values = {"last_hidden": slots[:, -1].to(needs.target.dtype)}
        if needs.layers:
            order = [layers.index(layer) for layer in needs.layers]
            aux = slots[:, :-1] if needs.layers == layers else slots[:, order]
            values["aux_hidden"] = aux.to(needs.target.dtype)
        for state in values.values():
            _require_valid_states(state)
        if head is not None:
            candidates = reply.candidates(request["top_logprobs_num"], info.vocab_size)
            _require_same_logits(values["last_hidden"][-1], *candidates, head)
        if needs.routes:
            values["routed_experts"] = _routes(reply, tokens, info.num_layers, needs.routes)
        return values

    return await asyncio.to_thread(checked_values)


def _json_rows(states: JsonStates, tokens: int, width: int) -> torch.Tensor:
    require_shape((len(states.spans), {width}), tokens, width)
    rows = np.empty((tokens, width), np.float32)
    for number in range(tokens):
        row = states.row(number)
        require_shape((tokens, {row.size if row.ndim == 1 else 0}), tokens, width)
        rows[number] = row
    return torch.from_numpy(rows)


def _require_stamps(
    stamps: torch.Tensor, ids: NDArray[np.integer], needs: Requirements, server: CheckedServer
) -> None:
    """Each row carries the token that the server computed it for."""
    wanted = stamp(torch.from_numpy(ids.astype(np.int64)), needs.target.dtype).float()
    if not torch.equal(stamps[:, :-1].float(), wanted[:, :-1]):
        raise RetryableError("gave the states of other tokens than it was sent")
    served = dict(enumerate(DTYPES)).get(stamps[0, -1].item(), "an unknown type")  # type: ignore[arg-type]
    if served != needs.target.dtype_name:
        raise PreflightError(
            f"The server at {server.connection.url} does not fit this capture. "
            f"{wrong_dtype(served, needs.target.dtype_name)}"
        )


def _require_valid_states(state: torch.Tensor) -> None:
    low, high = state.amin(-1), state.amax(-1)
    if not (low.isfinite() & high.isfinite()).all():
        raise BadValuesError("NaN or Inf values")
    if (flat := low == high).any():
        raise BadValuesError("a constant state" if low[flat].any() else "an all-zero state")


def _require_same_logits(
    final: torch.Tensor, ids: NDArray[np.int64], logprobs: NDArray[np.float32], head: Head
) -> None:
    """Recompute a few logits, which verifies both the final state and the server's checkpoint."""
    kept = np.isfinite(logprobs[0]) & (ids[0] < head.info.num_logits)
    if not kept.any():
        raise BadValuesError("NaN or Inf logits")
    chosen = torch.from_numpy(ids[0, kept])
    weight = head.weight[chosen].float()
    few = Head(
        head.info, weight, weight, bias=None if head.bias is None else head.bias[chosen].float()
    )
    logits = few.logits(final.float())
    gaps = logits - torch.from_numpy(logprobs[0, kept])
    tolerance = max(_ROUNDING_EPSILONS * torch.finfo(final.dtype).eps, _MIN_TOLERANCE)
    if not gaps.max() - gaps.min() <= tolerance * logits.abs().max().clamp_min(1):
        raise LogitsMismatchError(
            "gave logits that the head of --model does not make of its final state"
        )


def _routes(reply: Reply, tokens: int, num_layers: int, field: Field) -> torch.Tensor:
    data, per_token = reply.meta_info.routed_experts or b"", field.shape[1]
    if len(data) != tokens * num_layers * per_token * 4:
        raise RetryableError(
            f"gave {len(data) // 4:,} expert ids, not {per_token} for each of {tokens:,} tokens "
            f"and {num_layers} layers"
        )
    # SGLang also has a row for each dense layer.
    moe_layers = np.array(field.attributes["moe_layers"])
    routes = np.frombuffer(data, "<i4").reshape(tokens, num_layers, per_token)[:, moe_layers]
    ordered = np.sort(routes)
    if ordered.min() < 0 or ordered.max() >= field.attributes["num_experts"]:
        raise RetryableError("gave an expert id out of range")
    # A row that was never written reads as zeros, and 0 is an expert.
    if (ordered[..., 1:] == ordered[..., :-1]).any():
        raise RetryableError("gave routes that name one expert twice for a token")
    return torch.from_numpy(routes.copy())
