"""Checks an SGLang server's settings and a probe request, and chooses files or JSON for it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from speccache_server import (
    BadValuesError,
    LogitsMismatchError,
    RetryableError,
    ServerConnection,
    SpoolFolders,
    mismatch_error,
)
from speccache_sglang.compatibility import ServerInfo, mismatches, read_server_info, too_short
from speccache_sglang.launch import Requirements
from speccache_sglang.prefill import CheckedServer
from speccache_sglang.spool_files import NoFilesError


class SGLangInspector:
    def __init__(
        self,
        needs: Requirements,
        probe: Callable[[CheckedServer], Awaitable[object]],
        json_causes: dict[str, str],
    ) -> None:
        self._needs, self._options = needs, needs.options
        self._probe = probe
        self._spools = SpoolFolders()
        self._json_causes = json_causes

    async def read_settings(self, connection: ServerConnection) -> Mapping[str, Any]:
        info = await connection.get("/server_info")
        # That entry changes with the load.
        return {name: value for name, value in info.items() if name != "internal_states"}

    async def inspect(
        self, connection: ServerConnection, settings: Mapping[str, Any]
    ) -> CheckedServer:
        model = await connection.get("/model_info")
        try:
            problems = await asyncio.to_thread(
                lambda: list(mismatches(self._needs, settings, model))
            )
            if not problems:
                info = read_server_info(settings, model)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise RetryableError(
                f"describes itself in an unknown way ({connection.quote(repr(error))})"
            ) from None
        if problems:
            raise mismatch_error(connection, *problems)
        try:
            return await self._choose_transport(connection, info)
        except LogitsMismatchError as error:
            raise mismatch_error(
                connection, f"It {error}. Start it with --model-path {self._needs.model_path}."
            ) from None
        except BadValuesError as error:
            raise mismatch_error(
                connection,
                f"It gives {error} for a few plain tokens. Check its weights and --dtype.",
            ) from None

    def length_problem(self, server: CheckedServer, length: int) -> str | None:
        longest = server.info.longest_prompt
        return too_short(longest, length) if length > longest else None

    def close(self) -> None:
        self._spools.close()

    async def _choose_transport(
        self, connection: ServerConnection, info: ServerInfo
    ) -> CheckedServer:
        transport, cause = self._options.transport, "its hook has no spool"
        if transport == "json":
            cause = "transport=json asks for it"
        elif info.spool is not None:
            try:
                server = CheckedServer(connection, info, self._spools[info.spool])
                await self._probe(server)
                self._json_causes.pop(connection.url, None)
                return server
            except (NoFilesError, OSError) as error:
                cause = (
                    f"its hook's spool {info.spool} is no folder that both it and this process "
                    f"can write ({error if isinstance(error, OSError) else 'no file came'})"
                )
        if transport == "files":
            raise mismatch_error(
                connection,
                f"States cannot travel as files: {cause}. Name a shared folder in --engine-option "
                "spool=FOLDER and start it anew, or leave out transport=files.",
            )
        if info.lacks_for_json:
            raise mismatch_error(
                connection,
                f"States must travel as JSON, since {cause}. Its replies would then lack rows: "
                f"start it with {info.lacks_for_json}.",
            )
        self._json_causes[connection.url] = cause
        server = CheckedServer(connection, info, None)
        await self._probe(server)
        return server
