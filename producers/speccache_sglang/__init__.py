"""The producer that captures from an SGLang server, and that server's benchmark."""

# Nothing is imported here, so that the server can import the hook with only torch beside it.
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from speccache import CaptureSettings
    from speccache.plugin import Producer


def make_producer(settings: "CaptureSettings") -> "Producer":
    from speccache.plugin import require_extra

    require_extra("sglang", "--engine sglang")
    from speccache_sglang.producer import SGLangProducer

    return SGLangProducer(settings)


__all__: list[str] = []
