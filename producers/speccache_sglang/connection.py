"""HTTP to one SGLang server. The API key is known to this file alone."""

import asyncio
import functools
import ipaddress
import json
import os
import re
import ssl
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import httpx

from speccache import CaptureError, UsageError

KEY_VARIABLE = "SGLANG_API_KEY"
_CONNECT_SECONDS = 10
_INFO_SECONDS = 60
_INFO_BYTES = 16 << 20
_MAX_QUOTED = 300


class Fault(Exception):
    """What went wrong with one attempt. Another may succeed."""


class Unavailable(Fault):
    """The server itself is in trouble, and what answers next at its URL may be another."""


def parse_urls(urls: Sequence[str]) -> list[str]:
    parsed = []
    for url in urls:
        try:
            parts = urlsplit(url.strip())
            is_plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            httpx.URL(url.strip())
        except (ValueError, httpx.InvalidURL):
            is_plain = False
        # The URL is not quoted, since it may hold a secret.
        if not is_plain or re.search(r"[@?#\s]", url.strip()):
            raise UsageError(
                "--url takes a server's bare address, such as http://127.0.0.1:30000. "
                f"An API key goes into the environment variable {KEY_VARIABLE}."
            )
        parsed.append(re.sub(r"/*(/v1|/generate)?/*$", "", parts.geturl()))
    if len(set(parsed)) < len(parsed):
        raise UsageError("--url names one server twice. Give each once.")
    return parsed


class Connection:
    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self._timeout = timeout
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[ -~]*", self._key):
            raise UsageError(
                f"{KEY_VARIABLE} holds a character that HTTP cannot carry. Set it anew."
            )
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # The server closes idle connections, and a request on such a one would fail.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            verify=_certificates()
            if url.startswith("https")
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            # A proxy named in the environment cannot reach this machine's own ports.
            trust_env=not is_loopback(url),
        )

    async def info(self, route: str) -> dict[str, Any]:
        body = await self._request("GET", route, None, _INFO_BYTES, _INFO_SECONDS)
        try:
            return dict(json.loads(body))
        except (ValueError, TypeError):
            raise self.stranger(route) from None

    async def generate(self, request: dict[str, Any], max_bytes: int) -> bytearray:
        return await self._request("POST", "/generate", request, max_bytes, self._timeout)

    async def close(self) -> None:
        await self._client.aclose()

    def quote(self, text: object) -> str:
        """Return what the server said, short, and without the key, which it may echo."""
        plain = str(text).replace(self._key, "***") if self._key else str(text)
        return " ".join(plain.split())[:_MAX_QUOTED]

    async def _request(
        self, method: str, route: str, request: Any, max_bytes: int, seconds: float
    ) -> bytearray:
        body = bytearray()
        try:
            async with (
                asyncio.timeout(seconds),
                self._client.stream(method, self.url + route, json=request) as response,
            ):
                async for piece in response.aiter_bytes():
                    body += piece
                    if len(body) > max_bytes:
                        raise Fault(f"sent over {max_bytes:,} bytes, more than such a reply takes")
        except TimeoutError:
            raise Unavailable(f"gave no reply within {seconds:g} s") from None
        except httpx.RequestError as error:
            cause = self.quote(error) or type(error).__name__
            raise Unavailable(f"cannot be reached ({cause})") from None
        if (status := response.status_code) == 200:
            return body
        said = self.quote(body.decode(errors="replace"))
        if status >= 500 or status in (408, 429):
            raise Unavailable(f"answered {status} ({said})")
        if status in (401, 403):
            raise CaptureError(
                f"The server at {self.url} answered {status}. Put the key that its --api-key "
                f"names into the environment variable {KEY_VARIABLE}."
            )
        if method == "GET":
            raise self.stranger(route)
        raise CaptureError(f"The server at {self.url} refused a request with {status}: {said}.")

    def stranger(self, route: str) -> CaptureError:
        return CaptureError(
            f"{self.url} does not answer {route} as SGLang 1.0 does. Give the address of the "
            "server itself, not of a router, and upgrade an older SGLang."
        )


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
