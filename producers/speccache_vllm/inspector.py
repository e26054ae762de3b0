"""Checks a vLLM server's description, and then a probe request."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import pydantic

from speccache_server import (
    BadValuesError,
    LogitsMismatchError,
    ServerConnection,
    SpoolFolders,
    mismatch_error,
)
from speccache_vllm.compatibility import mismatches, too_short
from speccache_vllm.launch import Requirements
from speccache_vllm.prefill import CheckedServer, NotSavedError
from speccache_vllm.protocol import PROTOCOL, Description, complete


class VllmInspector:
    def __init__(
        self, needs: Requirements, probe: Callable[[CheckedServer], Awaitable[object]]
    ) -> None:
        self._needs, self._probe = needs, probe
        self._spools = SpoolFolders()

    async def read_settings(self, connection: ServerConnection) -> Mapping[str, Any]:
        """Only the version has a route. Every reply carries a hash of all the rest."""
        return await connection.get("/version")

    async def inspect(
        self, connection: ServerConnection, settings: Mapping[str, Any]
    ) -> CheckedServer:
        described = (await complete(connection, [0], connector={"describe": True})).connector
        try:
            description = Description.model_validate(described.description)
        except pydantic.ValidationError:
            description = None
        if description is None or described.protocol != PROTOCOL:
            raise mismatch_error(
                connection,
                "It lacks this version's connector, so nothing tells its layers and weights. "
                "Start it with the --speculative-config and --kv-transfer-config that the dry "
                "run prints.",
            )
        if problems := list(mismatches(self._needs, description)):
            raise mismatch_error(connection, *problems)
        try:
            spool = self._spools[description.spool]
            server = CheckedServer(connection, description, described.digest, spool)
            await self._probe(server)
            return server
        except (NotSavedError, OSError) as error:
            cause = error if isinstance(error, OSError) else f"the server {error}"
            problem = (
                f"Its spool {description.spool} is no folder that both it and this process can "
                f"write ({cause}). Run both on one machine and as one user, or name a shared "
                "folder in --engine-option spool=FOLDER and start it anew."
            )
        except LogitsMismatchError as error:
            problem = f"It {error}, so its states are not this model's. Use --engine transformers."
        except BadValuesError as error:
            problem = f"It gives {error} for a few plain tokens. Check its weights and --dtype."
        raise mismatch_error(connection, problem)

    def length_problem(self, server: CheckedServer, length: int) -> str | None:
        return too_short(server.description, length)

    def close(self) -> None:
        self._spools.close()
