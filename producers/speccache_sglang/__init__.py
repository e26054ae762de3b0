"""The producer that captures from an SGLang server, and that server's benchmark."""

# Nothing is imported here, so that the server can import the hook with only torch beside it.
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speccache import CaptureSettings
    from speccache.plugin import Producer


def make_producer(settings: "CaptureSettings") -> "Producer":
    from speccache.plugin import require_extra

    require_extra("sglang", "--engine sglang")
    from speccache_sglang.producer import SGLangProducer

    return SGLangProducer(settings)


def benchmark_engine() -> tuple[Any, Any]:
    """Return the first two arguments of `speccache_server.compare_servers`."""
    from speccache_sglang.benchmark_client import describe
    from speccache_sglang.launch import API

    return API, describe


__all__ = ["benchmark_engine"]
