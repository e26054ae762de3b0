"""What every producer that captures from an inference server shares. It knows no engine.

An engine states its `ServerRequirements`, and subclasses `ServerProducer` with an `Inspector` and
an `AnswerGenerator`. A `ServerPool` then checks each server, balances the load and retries, and a
`RequestPipeline` runs the requests with backpressure. For `speccache benchmark`, the engine also
implements a `BenchmarkClient`.
"""

from speccache_server.connection import (
    BadValuesError,
    RefusedError,
    RetryableError,
    ServerApi,
    ServerConnection,
    UnavailableError,
    WrongApiError,
    is_loopback,
)
from speccache_server.generation import AnswerGenerator
from speccache_server.measuring import BenchmarkClient, compare_servers
from speccache_server.pipeline import RequestPipeline
from speccache_server.pool import Inspector, ServerOptions, ServerPool
from speccache_server.producer import ServerProducer
from speccache_server.requirements import (
    ServerRequirements,
    mismatch_error,
    model_mismatch,
    shell_command,
)
from speccache_server.spool import SpoolFolder, SpoolFolders
from speccache_server.verification import (
    Candidates,
    LogitsMismatchError,
    require_same_logits,
    require_valid_states,
    verified_routes,
)

__all__ = [
    "AnswerGenerator",
    "BadValuesError",
    "BenchmarkClient",
    "Candidates",
    "Inspector",
    "LogitsMismatchError",
    "RefusedError",
    "RequestPipeline",
    "RetryableError",
    "ServerApi",
    "ServerConnection",
    "ServerOptions",
    "ServerPool",
    "ServerProducer",
    "ServerRequirements",
    "SpoolFolder",
    "SpoolFolders",
    "UnavailableError",
    "WrongApiError",
    "compare_servers",
    "is_loopback",
    "mismatch_error",
    "model_mismatch",
    "require_same_logits",
    "require_valid_states",
    "shell_command",
    "verified_routes",
]
