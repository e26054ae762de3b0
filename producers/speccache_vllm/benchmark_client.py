"""The requests that `speccache benchmark` sends to a vLLM server."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from speccache import CaptureError
from speccache_forward import StoredTarget
from speccache_server import RetryableError, ServerConnection, model_mismatch
from speccache_topk import Policy
from speccache_vllm.protocol import complete

_COUNTER = re.compile(
    r"^vllm:spec_decode_num_(?P<name>drafts|accepted_tokens|accepted_tokens_per_pos)_total"
    r"\{(?P<labels>.*)\} (?P<value>[0-9]+(\.[0-9]+)?(e\+[0-9]{1,2})?)$",
    re.MULTILINE,
)
_POSITION = re.compile(r'(?:^|,)position="([0-9]{1,4})"')


class VllmBenchmarkClient:
    def __init__(self, url: str, model_path: str, longest: int, depth: int) -> None:
        self.url, self.model_path, self.longest, self.depth = url, model_path, longest, depth
        # No route names the method.
        self.draft = "speculative decoding" if depth else None

    def model_problem(self, target: StoredTarget) -> str | None:
        # A path that cannot be read here is assumed to hold the user's model.
        return model_mismatch(target, self.model_path, alias=self.model_path)

    async def generate(
        self,
        connection: ServerConnection,
        input_ids: list[int],
        *,
        max_new_tokens: int,
        temperature: float,
        stop_ids: Sequence[int],
    ) -> list[int]:
        policy = Policy(None, temperature=temperature)
        reply = await complete(
            connection, input_ids, count=max_new_tokens, policy=policy, stop_ids=stop_ids
        )
        return reply.tokens

    async def count_steps(self, connection: ServerConnection) -> Counter[int]:
        at_least = await _steps_accepting_at_least(connection)
        return Counter(dict(enumerate(more - fewer for more, fewer in pairwise([*at_least, 0]))))


async def describe(connection: ServerConnection) -> VllmBenchmarkClient:
    try:
        # The base model comes before any LoRA adapters.
        model = (await connection.get("/v1/models"))["data"][0]
        path, longest, owner = str(model["root"]), int(model["max_model_len"]), model["owned_by"]
    except (LookupError, TypeError, ValueError):
        owner = None
    if owner != "vllm":
        raise connection.wrong_api_error("/v1/models")
    depth = len(await _steps_accepting_at_least(connection)) - 1
    return VllmBenchmarkClient(connection.url, path, longest, depth)


async def _steps_accepting_at_least(connection: ServerConnection) -> list[int]:
    """Item n counts the verify steps, of all engines, that accepted n drafted tokens or more."""
    text = await connection.get_text("/metrics")
    if "vllm:" not in text:
        raise CaptureError(
            f"The server at {connection.url} keeps no metrics, so its acceptance cannot be "
            "measured. Start it without --disable-log-stats."
        )
    totals: Counter[str] = Counter()
    by_position: Counter[int] = Counter()
    for match in _COUNTER.finditer(text):
        value = round(float(match["value"]))
        totals[match["name"]] += value
        if position := _POSITION.search(match["labels"]):
            by_position[int(position[1])] += value
    counts = [totals["drafts"], *(by_position[n] for n in range(len(by_position)))]
    if sum(counts[1:]) != totals["accepted_tokens"] or counts != sorted(counts, reverse=True):
        raise RetryableError("gave speculative counters that contradict each other")
    return counts
