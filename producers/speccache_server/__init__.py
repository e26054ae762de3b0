"""What every producer that captures from an inference server shares. It knows no engine.

An engine states a `ServerApi` and implements an `Inspector`. A `ServerPool` then checks each
server, balances the load and retries, and a `RequestPipeline` runs the requests with backpressure.
For `speccache benchmark`, the engine also implements a `BenchmarkClient`.
"""

from speccache_server.connection import (
    BadValuesError,
    RetryableError,
    ServerApi,
    ServerConnection,
    is_loopback,
)
from speccache_server.measuring import BenchmarkClient, compare_servers
from speccache_server.pipeline import RequestPipeline
from speccache_server.pool import Inspector, ServerOptions, ServerPool
from speccache_server.spool import SpoolFolder

__all__ = [
    "BadValuesError",
    "BenchmarkClient",
    "Inspector",
    "RequestPipeline",
    "RetryableError",
    "ServerApi",
    "ServerConnection",
    "ServerOptions",
    "ServerPool",
    "SpoolFolder",
    "compare_servers",
    "is_loopback",
]
