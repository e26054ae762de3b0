"""Real vLLM servers on loopback, in the environment that `make test-vllm` builds."""

import json
import shlex

from tests.support.caches import REPOSITORY
from tests.support.servers import ServerProcess

LAUNCHER = REPOSITORY / "producers" / "speccache_vllm" / "server" / "launch_cpu.py"


class Server(ServerProcess):
    engine, ready_line, ready_route = "vllm", "Application startup complete", "/health"

    def __init__(self, command, log, **more):
        # vLLM's sockets lie in a folder, and the path of a socket may have only 107 characters.
        super().__init__(command, log, VLLM_RPC_BASE_PATH=".", OMP_NUM_THREADS="1", **more)


def serve(model, log, *flags, speculative=None):
    """A float32 server that captures nothing. `speculative` is its --speculative-config."""
    if speculative is not None:
        flags = ("--speculative-config", json.dumps(speculative, default=str), *flags)
    words = ["python", LAUNCHER, model, "--dtype", "float32", *flags]
    return Server(shlex.join(map(str, words)), log)
