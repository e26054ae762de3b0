"""Chooses the engine to benchmark, without sending one engine's API key to the other."""

import asyncio
import dataclasses
from typing import Any

import speccache_sglang
import speccache_vllm
from speccache import CaptureError, UsageError
from speccache_server import RetryableError, ServerConnection, WrongApiError, compare_servers

_ENGINES = {
    "sglang": speccache_sglang.benchmark_engine(),
    "vllm": speccache_vllm.benchmark_engine(),
}
_APIS = [api for api, _ in _ENGINES.values()]
_EITHER = dataclasses.replace(
    _APIS[0],
    key_variable=" or ".join(api.key_variable for api in _APIS),
    url_suffixes=tuple(suffix for api in _APIS for suffix in api.url_suffixes),
)


def compare(engine: str | None, settings: dict[str, Any], **options: Any) -> dict[str, Any]:
    if engine is not None:
        if engine not in _ENGINES:
            raise UsageError(f"--engine takes {' or '.join(_ENGINES)}, not {engine!r}.")
        return compare_servers(*_ENGINES[engine], settings, **options)
    settings = settings | {"url": _EITHER.parse_urls(settings["url"])}
    found = {url: asyncio.run(_detect(url)) for url in settings["url"]}
    first, *others = found.values()
    if any(other != first for other in others):
        listed = ", and ".join(f"{url} seems to be {name}" for url, name in found.items())
        raise CaptureError(f"{listed}. Two servers must run the same engine.")
    try:
        return compare_servers(*_ENGINES[first], settings, **options)
    except WrongApiError:
        names = " nor as ".join(f"{api.name} {api.version}" for api in _APIS)
        raise CaptureError(
            f"--url answers neither as {names} does. Give the address of the server itself, not "
            "of a router, and upgrade an older one."
        ) from None


async def _detect(url: str) -> str:
    """vLLM answers /version without a key. SGLang lacks that route, or asks for its key."""
    connection = ServerConnection(url, _EITHER, timeout=0, send_key=False)
    try:
        return "vllm" if "version" in await connection.get("/version") else "sglang"
    except CaptureError:
        return "sglang"
    except RetryableError as error:
        raise CaptureError(f"The server at {url} {error}. Start it, or check --url.") from None
    finally:
        await connection.close()
