"""Requests one sample's hidden states and routes from a server, and verifies them."""

import asyncio
import dataclasses
import shlex
import time
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from speccache import Head
from speccache_server import (
    RetryableError,
    ServerConnection,
    SpoolFolder,
    UnavailableError,
    require_same_logits,
    require_valid_states,
    verified_routes,
)
from speccache_vllm.launch import CHECKED_LOGITS, EMBEDDING_FLAGS, Requirements
from speccache_vllm.protocol import Description, Reply, complete

_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.1
_LIVENESS_SECONDS = 5.0
_EMBEDDING_TOLERANCE = 0.02


class NotSavedError(RetryableError):
    """The connector does not see the request's folder, or may not write into it."""


@dataclasses.dataclass(frozen=True)
class CheckedServer:
    connection: ServerConnection
    description: Description
    digest: str
    spool: SpoolFolder

    async def ask(self, ids: list[int], *, save: str | None = None, **options: Any) -> Reply:
        """Raise UnavailableError unless the server that was inspected gave the reply."""
        reply = await complete(self.connection, ids, connector={"save": save}, **options)
        if reply.connector.digest != self.digest:
            raise UnavailableError("was restarted with other settings or weights")
        return reply


async def prefill(
    server: CheckedServer, ids: NDArray[np.integer], needs: Requirements, head: Head | None
) -> dict[str, torch.Tensor]:
    info = needs.target.info
    num_logprobs = min(CHECKED_LOGITS, info.vocab_size)
    with server.spool.request() as (name, folder):
        reply = await server.ask(ids.tolist(), save=name, num_logprobs=num_logprobs)
        if not reply.connector.saved:
            raise NotSavedError(f"cannot write into {folder.parent}")
        file = await _wait_for_file(folder, server.connection, needs.options.timeout)
        values = await asyncio.to_thread(_read_states, file, ids, server.description, needs, head)
    if "last_hidden" in values:
        assert head is not None
        best = reply.candidates(num_logprobs, info.vocab_size)
        require_same_logits(values["last_hidden"][-1], best, head)
    if needs.routes:
        values["routed_experts"] = await asyncio.to_thread(
            verified_routes, reply.experts(), len(ids), info.num_layers, needs.routes
        )
    return values


async def _wait_for_file(folder: Path, connection: ServerConnection, timeout: float) -> Path:
    """The server writes it after its next forward, and so after the reply."""
    file, pause = folder / "states.safetensors", _FIRST_PAUSE_SECONDS
    started = seen_alive = time.monotonic()
    while not file.exists():
        if (folder / "failed").exists():
            raise RetryableError(f"could not write into {folder.parent.parent}: is there room?")
        if time.monotonic() - started > timeout:
            raise UnavailableError(f"wrote no states within {timeout:g} s of its reply")
        if time.monotonic() - seen_alive > _LIVENESS_SECONDS:
            await connection.get_text("/health")
            seen_alive = time.monotonic()
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return file


def _read_states(
    file: Path,
    ids: NDArray[np.integer],
    server: Description,
    needs: Requirements,
    head: Head | None,
) -> dict[str, torch.Tensor]:
    """Every value is a copy, so that the file's memory is freed with the file."""
    info = needs.target.info
    try:
        tensors = safetensors.torch.load_file(file)
        states, saved_ids = tensors["hidden_states"], tensors["token_ids"]
    except (safetensors.SafetensorError, KeyError) as error:
        raise RetryableError(f"wrote a file that holds no states ({error})") from None
    shape = [len(ids), len(server.layer_ids), info.hidden_size]
    if list(states.shape) != shape or states.dtype != needs.target.dtype:
        raise RetryableError(
            f"gave states of {list(states.shape)} in {states.dtype}, not {shape} in "
            f"{needs.target.dtype}"
        )
    if saved_ids.tolist() != ids.tolist():
        raise RetryableError("gave the states of other tokens than it was sent")
    slots = {number - 1: slot for slot, number in enumerate(server.layer_ids)}
    for layer in needs.layer_ids:
        # A padding token's embedding is zero by design.
        if layer > 0:
            require_valid_states(states[:, slots[layer - 1]])
    values = {}
    if needs.layers:
        values["aux_hidden"] = states[:, [slots[layer] for layer in needs.layers]]
    if head is not None and -1 in needs.layers:
        _require_embeddings(states[:, slots[-1]], head.embedding[saved_ids])
    if needs.gives_last_layer():
        prenorm = states[:, slots[info.num_layers - 1]]
        if "last_hidden_prenorm" in needs.fields:
            values["last_hidden_prenorm"] = prenorm.clone()
        if head is not None and head.info.norm is not None:
            # The last row is enough for the check of the logits.
            values["last_hidden"] = head.normalize(prenorm if needs.normalizes else prenorm[-1:])
    return values


def _require_embeddings(states: torch.Tensor, embeddings: torch.Tensor) -> None:
    """Some models multiply their embeddings by a constant."""
    states, embeddings = states.float(), embeddings.float()
    scaled = embeddings * (states.norm() / embeddings.norm().clamp_min(1e-30))
    if not ((states - scaled).norm(dim=1) <= _EMBEDDING_TOLERANCE * scaled.norm(dim=1)).all():
        raise RetryableError(
            "gave a layer -1 that is not the tokens' embeddings (on a GPU it needs "
            f"{shlex.join(EMBEDDING_FLAGS)})"
        )
