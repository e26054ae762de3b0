"""Real SGLang servers on loopback, in the environment that `make test-sglang` builds."""

import shlex

from tests.support.caches import REPOSITORY
from tests.support.servers import ServerProcess

LAUNCHER = REPOSITORY / "producers" / "speccache_sglang" / "server" / "launch_cpu.py"


class Server(ServerProcess):
    engine, ready_line, ready_route = "sglang", "ready to roll", "/ready"


def serve(model, log, *flags, draft=None):
    """A float32 server that captures nothing. A draft is served as a chain of three tokens."""
    if draft is not None:
        flags = (
            "--speculative-algorithm",
            "EAGLE3",
            "--speculative-draft-model-path",
            draft,
            *flags,
        )
    words = ["python", LAUNCHER, "--model-path", model, "--dtype", "float32", *flags]
    return Server(shlex.join(map(str, words)), log)
