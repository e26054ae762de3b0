"""The servers of a capture: checks each before it is used, balances the load, and retries."""

import asyncio
import dataclasses
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from speccache import CaptureError, PreflightError, Reporter
from speccache_server.connection import (
    BadValuesError,
    RetryableError,
    ServerApi,
    ServerConnection,
    UnavailableError,
)

#: An engine's own object for a server that has passed its inspection.
Checked = TypeVar("Checked")
Result = TypeVar("Result")

_FIRST_PAUSE_SECONDS = 1.0
_COOLDOWN_SECONDS = 30.0
# Less than any server takes to start, so that none is replaced unseen between two requests.
_TRUST_SECONDS = 5.0


def _default_spool() -> str:
    memory = Path("/dev/shm")
    parent = memory if memory.is_dir() else Path(tempfile.gettempdir())
    return str(parent / f"speccache-{os.getuid()}")


class ServerOptions(BaseModel):
    """The engine options that all servers share. An engine adds its own in a subclass."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    #: Requests in flight for each URL.
    concurrency: int = Field(default=64, gt=0, le=4096)
    #: Bounds the hidden states that are requested and not yet written, in the spool and in memory.
    buffer_mb: PositiveFloat = 4096
    timeout: PositiveFloat = 600
    retries: NonNegativeInt = 5
    #: The folder that the server's printed command names for its files.
    spool: str = Field(default_factory=_default_spool, min_length=1)
    store_head: bool = True

    #: The server's own path of the model, where that differs from --model.
    server_model: str | None = None
    kv_cache_dtype: str | None = None
    allow_untested_version: bool = False

    # These two only shape the server's command.
    tp_size: PositiveInt = 1
    cpu: bool = False


class Inspector(Protocol[Checked]):
    """An engine's checks that a server fits the capture."""

    async def read_settings(self, connection: ServerConnection) -> Mapping[str, Any]:
        """Return what tells one start of the server from another. It is read every few seconds."""

    async def inspect(self, connection: ServerConnection, settings: Mapping[str, Any]) -> Checked:
        """Raise PreflightError if the server does not fit.

        This runs before the first request, after an outage, and whenever the settings change.
        """

    def length_problem(self, server: Checked, length: int) -> str | None:
        """Return the cause and the remedy if the server cannot take so many tokens."""


@dataclasses.dataclass(eq=False)
class _ServerState(Generic[Checked]):
    connection: ServerConnection
    #: All requests wait for it. None when it is due again.
    inspection: asyncio.Task[Checked] | None = None
    in_flight: int = 0
    #: After an outage it gets no work until this time, unless all the others are down too.
    cooldown_end: float = 0
    #: A hash of the settings that it last showed, and when it did.
    settings_hash: int = 0
    seen_at: float = 0


class ServerPool(Generic[Checked]):
    def __init__(
        self,
        urls: Sequence[str],
        api: ServerApi,
        inspector: Inspector[Checked],
        options: ServerOptions,
        reporter: Reporter,
    ) -> None:
        self._inspector, self._options, self._reporter = inspector, options, reporter
        self._servers = [
            _ServerState[Checked](ServerConnection(url, api, options.timeout)) for url in urls
        ]
        self._slots = asyncio.Semaphore(options.concurrency * len(urls))

    async def connect(self, command: str, *, dry_run: bool = False) -> dict[str, Checked]:
        """Inspect every server, and return them by URL. A dry run skips those that are down.

        Errors quote `command` as the way to start a server that fits.
        """
        start = f"This command starts a server that fits:\n{command}"
        retries = 0 if dry_run else min(self._options.retries, 2)
        checked = {}
        for server in self._servers:
            url = server.connection.url
            try:
                checked[url] = await self._connect(server, retries)
            except PreflightError as error:
                if dry_run:
                    raise
                raise PreflightError(f"{error}\n{start}") from None
            except RetryableError as error:
                if not (dry_run and isinstance(error, UnavailableError)):
                    raise CaptureError(f"The server at {url} {error}. {start}") from None
                self._reporter.note(f"The server at {url} {error}, so it was not checked.")
        return checked

    async def call(
        self, work: Callable[[Checked], Awaitable[Result]], name: str, length: int
    ) -> Result:
        """Run `work` on some server, for the sample with this name and length in tokens.

        A RetryableError is retried, and at last becomes a CaptureError. A BadValuesError is retried
        once, and then passed on so that the caller can reject the sample.
        """
        failed: _ServerState[Checked] | None = None
        had_bad_values = False
        async with self._slots:
            for attempt in range(self._options.retries + 1):
                server = self._choose(failed)
                try:
                    return await self._attempt(server, work, name, length)
                except BadValuesError:
                    if had_bad_values or attempt == self._options.retries:
                        raise
                    had_bad_values, failed = True, server
                except RetryableError as error:
                    failed, cause = server, str(error)
                    is_down = isinstance(error, UnavailableError)
                    if attempt < self._options.retries:
                        await _pause(attempt)
        assert failed is not None
        remedy = "Nothing of that reply was stored. See the server's log, and start it anew."
        if is_down:
            remedy = "If it has died, start it again; if it is slow, raise --engine-option timeout."
        raise CaptureError(
            f"The server at {failed.connection.url} {cause}, at attempt {attempt + 1} for sample "
            f"{name!r}. {remedy}"
        )

    async def close(self) -> None:
        for server in self._servers:
            await server.connection.close()

    async def _connect(self, server: _ServerState[Checked], retries: int) -> Checked:
        for attempt in range(retries):
            try:
                return await self._checked(server)
            except RetryableError:
                await _pause(attempt)
        return await self._checked(server)

    def _choose(self, failed: _ServerState[Checked] | None) -> _ServerState[Checked]:
        now = time.monotonic()
        server = min(self._servers, key=lambda s: (s.cooldown_end > now, s is failed, s.in_flight))
        if server.cooldown_end:
            # One request finds out whether it is back.
            server.cooldown_end = now + _COOLDOWN_SECONDS
        return server

    async def _attempt(
        self,
        server: _ServerState[Checked],
        work: Callable[[Checked], Awaitable[Result]],
        name: str,
        length: int,
    ) -> Result:
        url = server.connection.url
        server.in_flight += 1
        try:
            checked = await self._checked(server)
            if problem := self._inspector.length_problem(checked, length):
                raise CaptureError(f"The server at {url} cannot take sample {name!r}. {problem}")
            result = await work(checked)
        except UnavailableError as error:
            if not server.cooldown_end:
                self._reporter.warn(f"The server at {url} {error}.")
            server.cooldown_end = time.monotonic() + _COOLDOWN_SECONDS
            if server.inspection is not None and server.inspection.done():
                server.inspection = None
            raise
        except OSError as error:
            raise RetryableError(f"gave files that cannot be read here ({error})") from None
        finally:
            server.in_flight -= 1
        server.cooldown_end = 0
        return result

    async def _checked(self, server: _ServerState[Checked]) -> Checked:
        task = server.inspection
        if task is None:
            task = server.inspection = asyncio.create_task(self._inspect(server, None))
        elif (
            task.done()
            and not task.exception()
            and time.monotonic() - server.seen_at >= _TRUST_SECONDS
        ):
            task = server.inspection = asyncio.create_task(self._inspect(server, task.result()))
        try:
            return await asyncio.shield(task)
        except RetryableError:
            if server.inspection is task:
                server.inspection = None
            raise

    async def _inspect(self, server: _ServerState[Checked], earlier: Checked | None) -> Checked:
        """Keep the earlier result if the server still has the same settings.

        They are read again because a restart between two of our requests fails none of them.
        """
        settings = await self._inspector.read_settings(server.connection)
        known, server.settings_hash = server.settings_hash, hash(repr(settings))
        server.seen_at = time.monotonic()
        if earlier is not None and server.settings_hash == known:
            return earlier
        return await self._inspector.inspect(server.connection, settings)


async def _pause(attempt: int) -> None:
    await asyncio.sleep(min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 10), _COOLDOWN_SECONDS))
