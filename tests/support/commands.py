"""Running the command line, in this process or in others."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import psutil
from typer.testing import CliRunner

from speccache.cli import make_app
from tests.support.caches import REPOSITORY

# Ends a script while a gloo thread waits for the GIL to free a collective's tensors, as happens by
# chance on a busy machine. Unless the thread gets its turn first, the process aborts.
LATE_GLOO_THREAD = """
import sys, time, torch
surviving = torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1)
sys.setswitchinterval(1)
surviving.allgather([[torch.empty(2**22)]], [torch.ones(2**22)])
end = time.monotonic() + 0.3
while time.monotonic() < end:
    pass
"""


def run(*arguments, code=0):
    words = [str(argument) for argument in arguments]
    result = CliRunner().invoke(make_app(*words[:1]), words, catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert "Traceback" not in result.output
    return result


def run_json(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)


@contextlib.contextmanager
def python(*arguments, **environment):
    """Start Python, and end it and its children on the way out."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=REPOSITORY,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
        process.communicate()


def finish(process, code=0):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == code, stderr
    return stdout, stderr


def run_python(*arguments, code=0, **environment):
    with python(*arguments, **environment) as process:
        return finish(process, code)


def torchrun(ranks, *arguments, code=0):
    return run_python(*torchrun_arguments(ranks), *arguments, code=code)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_arguments(ranks):
    port = free_port()
    launch = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port]
    return ["-m", "torch.distributed.run", *launch]
