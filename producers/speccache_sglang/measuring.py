"""Timing a server's answers, and adding up what its draft achieved."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from speccache import CaptureError, CaptureSettings, Prompt, Reporter, UsageError
from speccache.plugin import parse_option_value
from speccache_forward import StoredTarget
from speccache_prompts import make_source
from speccache_sglang.connection import Connection, Fault, parse_urls
from speccache_sglang.inspection import model_misfit
from speccache_sglang.replies import Reply

_WARM_UP_TOKENS = 8
_REPLY_BYTES_PER_TOKEN = 1024


@dataclass(frozen=True)
class _Server:
    url: str
    model: dict[str, Any]
    #: The speculative algorithm, if any.
    draft: str | None
    #: The most drafted tokens that a verify step can accept.
    depth: int
    #: The most tokens of a prompt and its answer.
    longest: int


@dataclass(frozen=True)
class _Load:
    prompts: Sequence[Prompt]
    sampling: dict[str, Any]
    concurrency: int
    timeout: float


def compare_servers(
    given: dict[str, Any], concurrency: int, timeout: float, reporter: Reporter
) -> dict[str, Any]:
    """Return the report. Its top level is that of the last server: the one with a draft, if any."""
    urls = parse_urls(given["url"])
    if len(urls) > 2:
        raise UsageError("Give --url once, or twice to compare two servers.")
    servers = [asyncio.run(_describe(url, timeout)) for url in urls]
    servers.sort(key=lambda server: server.draft is not None)
    prompts, stop_ids = _read_prompts(given, servers, reporter)
    sampling = {"temperature": given["temperature"], "stop_token_ids": list(stop_ids)}
    load = _Load(prompts, sampling, concurrency, timeout)
    reports, answers = zip(
        *(asyncio.run(_measure(s, load, reporter)) for s in servers), strict=True
    )
    comparison: dict[str, Any] = dict.fromkeys(("baseline", "speedup", "equal_answers"))
    if len(servers) == 2:
        comparison["baseline"] = servers[0].url
        comparison["speedup"] = reports[1]["tokens_per_second"] / reports[0]["tokens_per_second"]
        if given["temperature"] == 0:
            comparison["equal_answers"] = sum(a == b for a, b in zip(*answers, strict=True))
    return {**reports[-1], "concurrency": concurrency, **comparison, "servers": reports}


async def _describe(url: str, timeout: float) -> _Server:
    connection = Connection(url, timeout)
    try:
        info, model = await connection.info("/server_info"), await connection.info("/model_info")
        draft = info.get("speculative_algorithm")
        depth = (info.get("speculative_num_draft_tokens") or 1) - 1
        if "EAGLE" in str(draft):
            depth = min(depth, info["speculative_num_steps"])
        model["model_path"] = str(model["model_path"])
        return _Server(url, model, draft, depth, int(info["max_req_input_len"]) - 1)
    except Fault as fault:
        raise CaptureError(f"The server at {url} {fault}. Start it, or check --url.") from None
    except (KeyError, TypeError, ValueError):
        raise connection.stranger("/server_info") from None
    finally:
        await connection.close()


def _read_prompts(
    given: dict[str, Any], servers: Sequence[_Server], reporter: Reporter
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
            "model": given["model"] or servers[0].model["model_path"],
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
        # A path that cannot be read here is taken at the user's word.
        if fault := model_misfit(target, server.model, server.model["model_path"]):
            raise UsageError(f"The server at {server.url} does not fit. {fault} Serve that model.")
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
    server: _Server, load: _Load, reporter: Reporter
) -> tuple[dict[str, Any], list[list[int]]]:
    connection = Connection(server.url, load.timeout)
    waiting = iter(enumerate(load.prompts))
    replies: dict[int, Reply] = {}
    latencies: list[float] = []

    async def ask(prompt: Prompt, count: int) -> Reply:
        request = {
            "rid": secrets.token_hex(16),
            "input_ids": prompt.input_ids.tolist(),
            "sampling_params": load.sampling | {"max_new_tokens": count},
            # What an earlier run left in the prefix cache must not speed this one up.
            "extra_key": secrets.token_hex(8),
        }
        body = await connection.generate(request, (count + 1024) * _REPLY_BYTES_PER_TOKEN)
        return Reply.parse(body, request, connection)

    async def client() -> None:
        for number, prompt in waiting:
            sent = time.perf_counter()
            replies[number] = await ask(prompt, prompt.max_new_tokens)
            latencies.append(time.perf_counter() - sent)
            reporter.progress(server.url, len(replies), len(load.prompts), "answers")

    try:
        await ask(load.prompts[0], min(_WARM_UP_TOKENS, load.prompts[0].max_new_tokens))
        start = time.perf_counter()
        async with asyncio.TaskGroup() as clients:
            for _ in range(load.concurrency):
                clients.create_task(client())
        seconds = time.perf_counter() - start
        acceptance = _acceptance(list(replies.values()), server.depth)
    except* (Fault, CaptureError) as errors:
        first = errors.exceptions[0]
        if isinstance(first, Fault):
            first = CaptureError(f"The server at {server.url} {first}. See its log.")
        raise first from None
    finally:
        await connection.close()
    answers = [replies[number].output_ids for number in range(len(replies))]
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
        **acceptance,
    }, answers


def _acceptance(replies: Sequence[Reply], depth: int) -> dict[str, Any]:
    """SGLang's own spec_accept_length also counts the token of the prefill, and so flatters."""
    steps_accepting: Counter[int] = Counter()
    for meta in (reply.meta_info for reply in replies):
        counts = dict(enumerate(meta.spec_correct_drafts_histogram))
        totals = sum(counts.values()), sum(drafts * steps for drafts, steps in counts.items())
        if totals != (meta.spec_verify_ct, meta.spec_num_correct_drafts):
            raise Fault("gave speculative counters that contradict each other")
        steps_accepting.update(counts)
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
