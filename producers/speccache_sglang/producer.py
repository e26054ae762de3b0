"""The producer that gets hidden states, routes and answers from SGLang servers."""

import contextlib

import numpy as np
import torch
from numpy.typing import NDArray

from speccache import CaptureSettings, Reporter
from speccache_server import ServerProducer
from speccache_sglang.generation import SGLangGenerator
from speccache_sglang.inspector import SGLangInspector
from speccache_sglang.launch import Requirements
from speccache_sglang.prefill import JSON_VALUE_BYTES, CheckedServer, prefill


class SGLangProducer(ServerProducer[CheckedServer]):
    def __init__(self, settings: CaptureSettings) -> None:
        self._needs = needs = Requirements(settings)
        self._declares_kv_cache = (
            not needs.options.kv_cache_dtype and needs.kv_dtype != needs.target.dtype_name
        )
        #: By URL, why a server's hidden states travel as JSON, if they do.
        self._json_causes: dict[str, str] = {}
        super().__init__(
            needs,
            SGLangGenerator,
            decisive_options={"kv_cache_dtype", "aux_method"},
            # This is not part of the identity, which already has the checkpoint that decides it.
            origin={"kv_cache_dtype": needs.kv_dtype} if self._declares_kv_cache else {},
        )

    def check(self, reporter: Reporter) -> None:
        if self._declares_kv_cache:
            reporter.warn(
                f"--model declares a KV cache in {self._needs.kv_dtype}, so the states are those "
                "of a server that has one. The cache's origin records that."
            )
        super().check(reporter)
        for url, cause in self._json_causes.items():
            if self._needs.options.transport == "auto":
                reporter.warn(f"States from {url} travel as JSON, which is slower, since {cause}.")

    def open_inspector(self) -> contextlib.closing[SGLangInspector]:
        return contextlib.closing(SGLangInspector(self._needs, self._probe, self._json_causes))

    def server_version(self, server: CheckedServer) -> str:
        return server.info.version

    def bytes_per_token(self, server: CheckedServer) -> int:
        # Rows lie in two places at once while they are read: a file or the reply, and a tensor.
        size = JSON_VALUE_BYTES + 4 if self._json_causes else 2 * self._target.dtype.itemsize
        return (1 + len(server.info.layers)) * self._target.info.hidden_size * size

    async def prefill(
        self, server: CheckedServer, ids: NDArray[np.integer]
    ) -> dict[str, torch.Tensor]:
        return await prefill(server, ids, self._needs, self._head)

    async def _probe(self, server: CheckedServer) -> None:
        ids = self._target.probe_ids().numpy()
        await self.prefill(server, ids)
        if isinstance(self._generator, SGLangGenerator):
            await self._generator.require_tempered_logprobs(server, ids.tolist())
