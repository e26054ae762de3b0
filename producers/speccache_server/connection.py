"""HTTP requests to one server. Only this module reads the API key."""

import asyncio
import functools
import ipaddress
import json
import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import pydantic

from speccache import CaptureError, UsageError

Parsed = TypeVar("Parsed", bound=pydantic.BaseModel)

_CONNECT_SECONDS = 10
_INFO_SECONDS = 60
_INFO_BYTES = 16 << 20
_MAX_QUOTED = 300


class RetryableError(Exception):
    """One attempt failed, and another may succeed. The message continues "The server at URL"."""


class UnavailableError(RetryableError):
    """The server is down or overloaded. Another server may be running at its URL next time."""


class BadValuesError(RetryableError):
    """Values that no cache may hold. If they recur, the message is the sample's reject reason."""


class WrongApiError(CaptureError):
    """The server does not answer as this engine does."""


class RefusedError(CaptureError):
    """The server has refused a request, and would do so again."""

    #: Its own words.
    reply = ""


@dataclass(frozen=True, kw_only=True)
class ServerApi:
    """What connections and their messages need to know about an engine."""

    name: str
    version: str
    #: The environment variable that holds the API key.
    key_variable: str
    example_url: str
    #: Paths that users paste after a server's address, and that are dropped.
    url_suffixes: tuple[str, ...] = ()

    def parse_urls(self, urls: Sequence[str]) -> list[str]:
        """Return each server's base URL."""
        suffixes = "|".join(map(re.escape, self.url_suffixes))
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
                    f"--url takes a server's bare address, such as {self.example_url}. "
                    f"An API key goes into the environment variable {self.key_variable}."
                )
            parsed.append(re.sub(rf"/*({suffixes})?/*$", "", parts.geturl()))
        if len(set(parsed)) < len(parsed):
            raise UsageError("--url names one server twice. Give each once.")
        return parsed


class ServerConnection:
    def __init__(self, url: str, api: ServerApi, timeout: float, *, send_key: bool = True) -> None:
        self.url = url
        self._api = api
        self._timeout = timeout
        self._key = os.environ.get(api.key_variable, "").strip() if send_key else ""
        if not re.fullmatch(r"[ -~]*", self._key):
            raise UsageError(
                f"{api.key_variable} holds a character that HTTP cannot carry. Set it anew."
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

    async def get(self, route: str) -> dict[str, Any]:
        """Return the JSON object at one of the routes that describe the server."""
        text = await self.get_text(route)
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise self.wrong_api_error(route) from None

    async def get_text(self, route: str) -> str:
        body = await self._request("GET", route, None, _INFO_BYTES, _INFO_SECONDS)
        return body.decode(errors="replace")

    async def post(self, route: str, request: dict[str, Any], max_bytes: int) -> bytearray:
        return await self._request("POST", route, request, max_bytes, self._timeout)

    def parse(self, model: type[Parsed], body: bytes | bytearray) -> Parsed:
        try:
            return model.model_validate_json(body)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "its JSON"
            raise RetryableError(
                f"gave a malformed reply ({self.quote(where)}: {first['msg']})"
            ) from None

    async def close(self) -> None:
        await self._client.aclose()

    def quote(self, text: object) -> str:
        """Shorten text from the server for a message, and hide the API key, which it may echo."""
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
                        raise RetryableError(
                            f"sent over {max_bytes:,} bytes, more than such a reply takes"
                        )
        except TimeoutError:
            raise UnavailableError(f"gave no reply within {seconds:g} s") from None
        except httpx.RequestError as error:
            cause = self.quote(error) or type(error).__name__
            raise UnavailableError(f"cannot be reached ({cause})") from None
        if (status := response.status_code) == 200:
            return body
        text = self.quote(body.decode(errors="replace"))
        if status >= 500 or status in (408, 429):
            raise UnavailableError(f"answered {status} ({text})")
        if status in (401, 403):
            raise CaptureError(
                f"The server at {self.url} answered {status}. Put the key that its --api-key "
                f"names into the environment variable {self._api.key_variable}."
            )
        if method == "GET":
            raise self.wrong_api_error(route)
        refusal = RefusedError(f"The server at {self.url} refused a request with {status}: {text}.")
        refusal.reply = text
        raise refusal

    def wrong_api_error(self, route: str) -> WrongApiError:
        return WrongApiError(
            f"{self.url} does not answer {route} as {self._api.name} {self._api.version} does. "
            "Give the address of the server itself, not of a router, and upgrade an older "
            f"{self._api.name}."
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
