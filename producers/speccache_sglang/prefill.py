"""Requests one sample's hidden states and routes from a server, and verifies them."""

import asyncio
import dataclasses
import secrets
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from speccache import Head, PreflightError
from speccache_server import (
    RetryableError,
    ServerConnection,
    SpoolFolder,
    mismatch_error,
    require_same_logits,
    require_valid_states,
    verified_routes,
)
from speccache_sglang.compatibility import ServerInfo
from speccache_sglang.launch import Requirements
from speccache_sglang.replies import JsonStates, Reply
from speccache_sglang.server.speccache_hook import DTYPES, JSON_PREFIX, STAMP_WIDTH, stamp
from speccache_sglang.spool_files import collect, require_shape

Values = dict[str, torch.Tensor]

#: The most that a number takes in a reply's JSON.
JSON_VALUE_BYTES = 26
_CHECKED_LOGITS = 8
_FILE_TIMEOUT_SECONDS = 30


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
            require_valid_states(state)
        if head is not None:
            candidates = reply.candidates(request["top_logprobs_num"], info.vocab_size)
            require_same_logits(values["last_hidden"][-1], candidates, head)
        if needs.routes:
            data = reply.meta_info.routed_experts or b""
            experts = np.frombuffer(data, "<i4", len(data) // 4)
            values["routed_experts"] = verified_routes(
                experts, tokens, info.num_layers, needs.routes
            )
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
        raise mismatch_error(server.connection, needs.dtype_mismatch(served))
