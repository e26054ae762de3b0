"""Runs a command that `speccache export` prints, with the engine's CPU launcher."""

import shlex

from tests.sglang import servers as sglang
from tests.vllm import servers as vllm

_PROGRAMS = {"vllm serve ": vllm, "python -m sglang.launch_server ": sglang}


def serve_on_cpu(command, log):
    (program,) = filter(command.startswith, _PROGRAMS)
    engine = _PROGRAMS[program]
    launcher = shlex.join(["python", str(engine.LAUNCHER)])
    return engine.Server(f"{launcher} {command.removeprefix(program)}", log)
