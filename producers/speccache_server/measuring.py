"""Benchmarks running servers: their speed, and the accepted length of their drafts."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from speccache import CaptureError, CaptureSettings, Prompt, Reporter, UsageError
from speccache.plugin import parse_option_value
from speccache_forward import StoredTarget
from speccache_prompts import make_source
from speccache_server.connection import RetryableError, ServerApi, ServerConnection

_WARM_UP_TOKENS = 8


class BenchmarkClient(Protocol):
    """An engine's requests to one server, and what that server says about itself."""

    url: str
    model_path: str
    #: The speculative algorithm, if any.
    draft: str | None
    #: The most drafted tokens that a verify step can accept.
    depth: int
    #: The most tokens of a prompt and its answer.
    longest: int

    def model_problem(self, target: StoredTarget) -> str | None:
        """Return a sentence that says so if the server runs another model."""

    async def generate(
        self,
        connection: ServerConnection,
        input_ids: list[int],
        *,
        max_new_tokens: int,
        temperature: float,
        stop_ids: Sequence[int],
    ) -> list[int]:
        """Return the new tokens. The server's prefix cache must not speed the request up."""

    async def count_steps(self, connection: ServerConnection) -> Counter[int]:
        """Return the verify steps so far, by the number of drafted tokens that each accepted."""


_Describe = Callable[[ServerConnection], Awaitable[BenchmarkClient]]


@dataclass(frozen=True)
class _Load:
    prompts: Sequence[Prompt]
    temperature: float
    stop_ids: Sequence[int]
    concurrency: int


def compare_servers(
    api: ServerApi,
    describe: _Describe,
    given: dict[str, Any],
    *,
    concurrency: int,
    timeout: float,
    reporter: Reporter,
) -> dict[str, Any]:
    """Return the report. Its top level is that of the last server: the one with a draft, if any.

    `given` holds the values of `speccache benchmark`'s flags that are also capture settings.
    """
    urls = api.parse_urls(given["url"])
    if len(urls) > 2:
        raise UsageError("Give --url once, or twice to compare two servers.")
    servers = [
        asyncio.run(_describe(describe, ServerConnection(url, api, timeout))) for url in urls
    ]
    servers.sort(key=lambda server: server.draft is not None)
    prompts, stop_ids = _read_prompts(given, servers, reporter)
    load = _Load(prompts, given["temperature"], stop_ids, concurrency)
    measured = [
        asyncio.run(_measure(server, ServerConnection(server.url, api, timeout), load, reporter))
        for server in servers
    ]
    reports, answers = zip(*measured, strict=True)
    comparison: dict[str, Any] = dict.fromkeys(("baseline", "speedup", "equal_answers"))
    if len(servers) == 2:
        comparison["baseline"] = servers[0].url
        comparison["speedup"] = reports[1]["tokens_per_second"] / reports[0]["tokens_per_second"]
        if given["temperature"] == 0:
            comparison["equal_answers"] = sum(a == b for a, b in zip(*answers, strict=True))
    return {**reports[-1], "concurrency": concurrency, **comparison, "servers": reports}


async def _describe(describe: _Describe, connection: ServerConnection) -> BenchmarkClient:
    try:
        return await describe(connection)
    except RetryableError as error:
        raise CaptureError(
            f"The server at {connection.url} {error}. Start it, or check --url."
        ) from None
    finally:
        await connection.close()


def _read_prompts(
    given: dict[str, Any], servers: Sequence[BenchmarkClient], reporter: Reporter
) -> tuple[list[Prompt], Sequence[int]]:
    if given["trust_remote_code"] and given["model"] is None:
        raise UsageError(
            "--trust-remote-code needs --model: a server must not choose what runs here."
        )
    options = [text.partition("=") for text in given["template_options"]]
    if not all(key and equals for key, equals, _ in options):
        raise UsageError("--template-option takes KEY=VALUE.")
    settings = CaptureSettings.parse(
        given
        | {
            "model": given["model"] or servers[0].model_path,
            "template_options": {key: parse_option_value(value) for key, _, value in options},
            "max_length": min(server.longest for server in servers),
            "generate": True,
            "out": "unused",
        }
    )
    try:
        target = StoredTarget(settings)
    except UsageError as error:
        if given["model"] is not None:
            raise
        raise UsageError(
            f"The server's model cannot be read here, so name it with --model. {error}"
        ) from None
    for server in servers:
        if problem := server.model_problem(target):
            raise UsageError(
                f"The server at {server.url} does not fit. {problem} Serve that model."
            )
        path = Path(server.model_path)
        if path != Path(settings.model) and not (path.is_absolute() and path.is_dir()):
            reporter.warn(
                f"The server at {server.url} serves {path}, which is assumed to be the same model "
                f"as {settings.model}. Its files are not here, so that was not checked."
            )
    source = make_source(settings, target.info)
    source.identify({})
    entries = list(source.read(reporter))
    prompts = [entry for entry in entries if isinstance(entry, Prompt)]
    if left_out := [entry for entry in entries if not isinstance(entry, Prompt)]:
        reporter.warn(f"Rows left out: {len(left_out):,}, such as {left_out[0]}")
    if not prompts:
        raise UsageError("--data has no row that makes a prompt. Check the data.")
    return prompts, source.tokenizer.eos_ids if source.tokenizer else ()


async def _measure(
    server: BenchmarkClient, connection: ServerConnection, load: _Load, reporter: Reporter
) -> tuple[dict[str, Any], list[list[int]]]:
    waiting = iter(enumerate(load.prompts))
    replies: dict[int, list[int]] = {}
    latencies: list[float] = []

    async def ask(prompt: Prompt, count: int) -> list[int]:
        return await server.generate(
            connection,
            prompt.input_ids.tolist(),
            max_new_tokens=count,
            temperature=load.temperature,
            stop_ids=load.stop_ids,
        )

    async def client() -> None:
        for number, prompt in waiting:
            sent = time.perf_counter()
            replies[number] = await ask(prompt, prompt.max_new_tokens)
            latencies.append(time.perf_counter() - sent)
            reporter.progress(server.url, len(replies), len(load.prompts), "answers")

    try:
        await ask(load.prompts[0], min(_WARM_UP_TOKENS, load.prompts[0].max_new_tokens))
        earlier_steps = await server.count_steps(connection)
        start = time.perf_counter()
        async with asyncio.TaskGroup() as clients:
            for _ in range(load.concurrency):
                clients.create_task(client())
        seconds = time.perf_counter() - start
        steps = await server.count_steps(connection) - earlier_steps
    except* (RetryableError, CaptureError) as errors:
        first = errors.exceptions[0]
        if isinstance(first, RetryableError):
            first = CaptureError(f"The server at {server.url} {first}. See its log.")
        raise first from None
    finally:
        await connection.close()
    answers = [replies[number] for number in range(len(replies))]
    tokens = sum(map(len, answers))
    return {
        "url": server.url,
        "draft": server.draft,
        "requests": len(answers),
        "output_tokens": tokens,
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "latency_seconds": {
            "mean": float(np.mean(latencies)),
            **{f"p{n}": float(np.percentile(latencies, n)) for n in (50, 90, 99)},
        },
        **_acceptance(steps, server.depth),
    }, answers


def _acceptance(steps_accepting: Counter[int], depth: int) -> dict[str, Any]:
    steps = steps_accepting.total()
    accepted = sum(drafts * count for drafts, count in steps_accepting.items())
    by_position = [
        sum(count for drafts, count in steps_accepting.items() if drafts > position) / steps
        for position in range(max(depth, *steps_accepting) if steps else 0)
    ]
    return {
        "accept_length": 1 + accepted / steps if steps else None,
        "verify_steps": steps,
        "acceptance_by_position": by_position,
    }
