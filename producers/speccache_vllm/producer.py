"""The producer that gets hidden states, routes and answers from vLLM servers."""

import contextlib

import numpy as np
import torch
from numpy.typing import NDArray

from speccache import CaptureSettings, UsageError
from speccache_forward import read_head
from speccache_server import AnswerGenerator, Candidates, ServerProducer
from speccache_vllm.inspector import VllmInspector
from speccache_vllm.launch import SPARE_CANDIDATES, Requirements
from speccache_vllm.prefill import CheckedServer, prefill


class VllmGenerator(AnswerGenerator[CheckedServer]):
    """While it extracts states, vLLM refuses a logit bias. So it may draw a padding id."""

    spare_candidates = SPARE_CANDIDATES
    gives_tempered_logprobs = False

    async def ask(
        self, server: CheckedServer, known: list[int], count: int
    ) -> tuple[list[int], Candidates | None]:
        reply = await server.ask(
            known, count=count, policy=self.policy, stop_ids=self.stop_ids, num_logprobs=self.width
        )
        return reply.tokens, reply.candidates(self.width, self.vocab_size) if self.width else None


class VllmProducer(ServerProducer[CheckedServer]):
    def __init__(self, settings: CaptureSettings) -> None:
        self._needs = Requirements(settings)
        super().__init__(self._needs, VllmGenerator, decisive_options={"kv_cache_dtype"})

    def load(self) -> None:
        needs = self._needs
        if needs.normalizes or -1 in needs.layers:
            self._head = read_head(self._target)
            if needs.normalizes and self._head.info.norm is None:
                raise UsageError(
                    "vLLM gives the state before the final norm, and this model's norm is of no "
                    "known kind. Give --fields aux,prenorm, or use --engine transformers."
                )
        super().load()

    def open_inspector(self) -> contextlib.closing[VllmInspector]:
        ids = self._target.probe_ids().numpy()
        inspector = VllmInspector(self._needs, lambda server: self.prefill(server, ids))
        return contextlib.closing(inspector)

    def server_version(self, server: CheckedServer) -> str:
        return server.description.version

    def bytes_per_token(self, server: CheckedServer) -> int:
        # Rows lie in the file and in tensors at once, and the normed state is one more slot.
        slots = 2 * len(server.description.layer_ids) + 1
        return slots * self._target.info.hidden_size * self._target.dtype.itemsize

    async def prefill(
        self, server: CheckedServer, ids: NDArray[np.integer]
    ) -> dict[str, torch.Tensor]:
        return await prefill(server, ids, self._needs, self._head)
