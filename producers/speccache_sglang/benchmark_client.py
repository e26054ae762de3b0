"""The requests that `speccache benchmark` sends to an SGLang server."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from speccache_forward import StoredTarget
from speccache_server import RetryableError, ServerConnection, model_mismatch
from speccache_sglang.replies import Reply

_REPLY_BYTES_PER_TOKEN = 1024


class SGLangBenchmarkClient:
    def __init__(self, url: str, info: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        self.url, self.model_path = url, str(model["model_path"])
        self.draft: str | None = info.get("speculative_algorithm")
        self.depth: int = (info.get("speculative_num_draft_tokens") or 1) - 1
        if "EAGLE" in str(self.draft):
            self.depth = min(self.depth, info["speculative_num_steps"])
        self.longest = int(info["max_req_input_len"]) - 1
        self._model_type = model.get("model_type")
        self._steps: Counter[int] = Counter()

    def model_problem(self, target: StoredTarget) -> str | None:
        # A path that cannot be read here is assumed to hold the user's model.
        return model_mismatch(
            target, self.model_path, alias=self.model_path, model_type=self._model_type
        )

    async def generate(
        self,
        connection: ServerConnection,
        input_ids: list[int],
        *,
        max_new_tokens: int,
        temperature: float,
        stop_ids: Sequence[int],
    ) -> list[int]:
        request = {
            "rid": secrets.token_hex(16),
            "input_ids": input_ids,
            "sampling_params": {
                "temperature": temperature,
                "stop_token_ids": list(stop_ids),
                "max_new_tokens": max_new_tokens,
            },
            # A new key keeps the request out of the prefix cache.
            "extra_key": secrets.token_hex(8),
        }
        max_bytes = (max_new_tokens + 1024) * _REPLY_BYTES_PER_TOKEN
        body = await connection.post("/generate", request, max_bytes)
        reply = Reply.parse(body, request, connection)
        # SGLang's own spec_accept_length is too high, since it also counts the prefill's token.
        meta = reply.meta_info
        counts = dict(enumerate(meta.spec_correct_drafts_histogram))
        totals = sum(counts.values()), sum(drafts * steps for drafts, steps in counts.items())
        if totals != (meta.spec_verify_ct, meta.spec_num_correct_drafts):
            raise RetryableError("gave speculative counters that contradict each other")
        self._steps.update(counts)
        return reply.output_ids

    async def count_steps(self, connection: ServerConnection) -> Counter[int]:
        return self._steps.copy()


async def describe(connection: ServerConnection) -> SGLangBenchmarkClient:
    info, model = await connection.get("/server_info"), await connection.get("/model_info")
    try:
        return SGLangBenchmarkClient(connection.url, info, model)
    except (KeyError, TypeError, ValueError):
        raise connection.wrong_api_error("/server_info") from None
