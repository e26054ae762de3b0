"""Real inference servers on loopback, each in the environment that its `make` target builds."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import httpx

from tests.support.caches import REPOSITORY

_START_SECONDS = 900


class ServerProcess:
    """Starts at once. `url` waits until it is ready, so several can start side by side."""

    #: A subclass names its engine, the log's line once it serves, and a route that then answers.
    engine = ready_line = ready_route = None

    def __init__(self, command, log, *, port=None, **environment):
        self.command, self.log = command, Path(log)
        built = os.environ.get(f"SPECCACHE_TEST_{self.engine.upper()}")
        programs = Path(built or REPOSITORY / "build" / self.engine) / "bin"
        assert (programs / "python").exists(), (
            f"{programs} has no Python: run `make test-{self.engine}`."
        )
        self._environment = os.environ | environment
        self._environment |= {"PATH": f"{programs}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
        self._environment.pop("PYTHONPATH", None)
        # Without kept bytecode, each of a server's processes compiles the engine anew.
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = port or probe.getsockname()[1]
        with self.log.open("wb") as output:
            self._process = subprocess.Popen(
                f"{command} --host 127.0.0.1 --port {self.port}",
                shell=True,
                cwd=self.log.parent,
                env=self._environment | {"TMPDIR": str(self.log.parent)} | environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._ready = False

    @property
    def url(self):
        url, deadline = f"http://127.0.0.1:{self.port}", time.monotonic() + _START_SECONDS
        while not self._ready:
            assert self._process.poll() is None, self.log.read_text()[-8000:]
            assert time.monotonic() < deadline, self.log.read_text()[-8000:]
            self._ready = self.ready_line in self.log.read_text()
            time.sleep(0.2)
        status = httpx.get(url + self.ready_route, trust_env=False, timeout=60).status_code
        assert status in (200, 401)
        return url

    def kill(self):
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
