"""The producer that captures from a vLLM server, and that server's benchmark."""

from typing import TYPE_CHECKING, Any

from speccache.plugin import require_extra

# `speccache --help` imports this package, and must not wait for torch.
if TYPE_CHECKING:
    from speccache import CaptureSettings
    from speccache.plugin import Producer


def make_producer(settings: "CaptureSettings") -> "Producer":
    require_extra("vllm", "--engine vllm")
    from speccache_vllm.producer import VllmProducer

    return VllmProducer(settings)


def benchmark_engine() -> tuple[Any, Any]:
    """Return the first two arguments of `speccache_server.compare_servers`."""
    from speccache_vllm.benchmark_client import describe
    from speccache_vllm.protocol import API

    return API, describe


__all__ = ["benchmark_engine"]
