"""The servers of a capture: proving each before it is used, sharing the work, and trying again."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from speccache import CaptureError, PreflightError, Reporter
from speccache_sglang.connection import Connection, Fault, Unavailable
from speccache_sglang.inspection import Facts, misfits, read_facts, too_short
from speccache_sglang.launch import Needs
from speccache_sglang.prefill import BadValues, Link, OtherLogits
from speccache_sglang.spool import NoFiles, Spool

Result = TypeVar("Result")

_FIRST_PAUSE_SECONDS = 1.0
_REST_SECONDS = 30.0
# Less than any server takes to start, so that none is replaced unseen between two requests.
_TRUST_SECONDS = 5.0


@dataclasses.dataclass(eq=False)
class _Server:
    connection: Connection
    #: Its inspection, which all requests wait for. None when it is due again.
    link: asyncio.Task[Link] | None = None
    in_flight: int = 0
    #: After a failure it gets work only from then on, unless no other is well.
    rests_until: float = 0
    #: A hash of the settings that passed its inspection, and when it last showed them.
    settings: int = 0
    seen_at: float = 0


class Pool:
    def __init__(
        self,
        urls: Sequence[str],
        needs: Needs,
        try_out: Callable[[Link], Awaitable[object]],
        reporter: Reporter,
    ) -> None:
        self._needs, self._options = needs, needs.options
        self._try_out = try_out
        self._reporter = reporter
        self._servers = [_Server(Connection(url, needs.options.timeout)) for url in urls]
        self._slots = asyncio.Semaphore(needs.options.concurrency * len(urls))
        self._spools: dict[Path, Spool] = {}
        #: By URL, why its states travel as JSON, if they do.
        self.json_causes: dict[str, str] = {}

    async def connect(self, number: int, retries: int) -> Link:
        """Prove one server, and raise Fault if it gives no proper answer."""
        for attempt in range(retries):
            try:
                return await self._link(self._servers[number])
            except Fault:
                await _pause(attempt)
        return await self._link(self._servers[number])

    async def call(
        self, work: Callable[[Link], Awaitable[Result]], name: str, length: int
    ) -> Result:
        """Do the work of one sample on some server. Only BadValues, or a final error, escapes."""
        failed: _Server | None = None
        had_bad_values = False
        async with self._slots:
            for attempt in range(self._options.retries + 1):
                server = self._choose(failed)
                try:
                    return await self._attempt(server, work, name, length)
                except BadValues:
                    if had_bad_values or attempt == self._options.retries:
                        raise
                    had_bad_values, failed = True, server
                except Fault as fault:
                    failed, cause = server, str(fault)
                    is_down = isinstance(fault, Unavailable)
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
        for spool in self._spools.values():
            spool.close()

    def _choose(self, failed: _Server | None) -> _Server:
        now = time.monotonic()
        server = min(self._servers, key=lambda s: (s.rests_until > now, s is failed, s.in_flight))
        if server.rests_until:
            # One request finds out whether it is back.
            server.rests_until = now + _REST_SECONDS
        return server

    async def _attempt(
        self, server: _Server, work: Callable[[Link], Awaitable[Result]], name: str, length: int
    ) -> Result:
        url = server.connection.url
        server.in_flight += 1
        try:
            link = await self._link(server)
            if length > link.facts.longest_prompt:
                raise CaptureError(
                    f"The server at {url} cannot take sample {name!r}. "
                    f"{too_short(link.facts.longest_prompt, length)}"
                )
            result = await work(link)
        except Unavailable as fault:
            if not server.rests_until:
                self._reporter.warn(f"The server at {url} {fault}.")
            server.rests_until = time.monotonic() + _REST_SECONDS
            if server.link is not None and server.link.done():
                server.link = None
            raise
        except OSError as error:
            raise Fault(f"gave files that cannot be read here ({error})") from None
        finally:
            server.in_flight -= 1
        server.rests_until = 0
        return result

    async def _link(self, server: _Server) -> Link:
        task = server.link
        if task is None:
            task = server.link = asyncio.create_task(self._inspect(server))
        elif task.done() and time.monotonic() - server.seen_at >= _TRUST_SECONDS:
            task = server.link = asyncio.create_task(self._confirm(server, task))
        try:
            return await asyncio.shield(task)
        except Fault:
            if server.link is task:
                server.link = None
            raise

    async def _confirm(self, server: _Server, inspection: asyncio.Task[Link]) -> Link:
        """A server that restarts while none of our requests is in flight fails none of them."""
        link = inspection.result()
        if _settings_hash(await server.connection.info("/server_info")) != server.settings:
            return await self._inspect(server)
        server.seen_at = time.monotonic()
        return link

    async def _inspect(self, server: _Server) -> Link:
        connection = server.connection
        info, model = await connection.info("/server_info"), await connection.info("/model_info")
        server.settings, server.seen_at = _settings_hash(info), time.monotonic()
        try:
            faults = await asyncio.to_thread(lambda: list(misfits(self._needs, info, model)))
            if not faults:
                facts = read_facts(info, model)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Fault(
                f"describes itself in an unknown way ({connection.quote(repr(error))})"
            ) from None
        if faults:
            raise _unfit(connection, *faults)
        try:
            return await self._choose_transport(connection, facts)
        except OtherLogits as fault:
            raise _unfit(
                connection, f"It {fault}. Start it with --model-path {self._needs.model_path}."
            ) from None
        except BadValues as fault:
            raise _unfit(
                connection,
                f"It gives {fault} for a few plain tokens. Check its weights and --dtype.",
            ) from None

    async def _choose_transport(self, connection: Connection, facts: Facts) -> Link:
        transport, cause = self._options.transport, "its hook has no spool"
        if transport == "json":
            cause = "transport=json asks for it"
        elif facts.spool is not None:
            try:
                if facts.spool not in self._spools:
                    self._spools[facts.spool] = Spool(facts.spool)
                link = Link(connection, facts, self._spools[facts.spool])
                await self._try_out(link)
                self.json_causes.pop(connection.url, None)
                return link
            except (NoFiles, OSError) as error:
                cause = (
                    f"its hook's spool {facts.spool} is no folder that both it and this process "
                    f"can write ({error if isinstance(error, OSError) else 'no file came'})"
                )
        if transport == "files":
            raise _unfit(
                connection,
                f"States cannot travel as files: {cause}. Name a shared folder in --engine-option "
                "spool=FOLDER and start it anew, or leave out transport=files.",
            )
        if facts.lacks_for_json:
            raise _unfit(
                connection,
                f"States must travel as JSON, since {cause}. Its replies would then lack rows: "
                f"start it with {facts.lacks_for_json}.",
            )
        self.json_causes[connection.url] = cause
        link = Link(connection, facts, None)
        await self._try_out(link)
        return link


def _settings_hash(info: Mapping[str, Any]) -> int:
    return hash(repr({name: value for name, value in info.items() if name != "internal_states"}))


async def _pause(attempt: int) -> None:
    await asyncio.sleep(min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 10), _REST_SECONDS))


def _unfit(connection: Connection, *faults: str) -> PreflightError:
    listed = "".join(f"\n- {fault}" for fault in faults)
    return PreflightError(f"The server at {connection.url} does not fit this capture.{listed}")
