"""Ways to see a command through: whole, resumed after a full disk, or on two ranks after a kill."""

import errno
import itertools
import math
import multiprocessing
import os
import signal
from unittest import mock

import fsspec
from typer.testing import CliRunner

from speccache.cli import make_app
from speccache.storage import StagedFile
from tests.support.commands import run
from tests.support.ranks import _SLOW_IMPORTS


def whole(arguments, files):
    run(*arguments)


def interrupted(arguments, files):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    with _stopping_after(files, fail):
        result = CliRunner().invoke(
            make_app(arguments[0]), list(map(str, arguments)), catch_exceptions=False
        )
    assert result.exit_code == 0 or "No space left" in result.stderr, result.output
    run(*arguments)


def killed(arguments, files):
    assert _start(arguments, 1, files) in ([0], [-signal.SIGKILL])
    # An export runs in one process.
    assert set(_start(arguments, 1 if "--to" in arguments else 2, math.inf)) == {0}


LAUNCHES = {launch.__name__: launch for launch in (whole, interrupted, killed)}


def _stopping_after(files, stop):
    """Call `stop` as the command begins any file of its result but the first few."""
    begin, counter = StagedFile.__init__, itertools.count()

    def begin_or_stop(staged, folder, path, *more, **options):
        if not path.startswith(("runs/", "prepared/")) and next(counter) >= files:
            stop()
        begin(staged, folder, path, *more, **options)

    return mock.patch.object(StagedFile, "__init__", begin_or_stop)


def _start(arguments, world_size, files):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_SLOW_IMPORTS, __name__, "numba", "speccache.converting.run"])
    environments = [
        os.environ | {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
        for rank in range(world_size)
    ]
    ranks = [context.Process(target=_rank, args=(arguments, e, files)) for e in environments]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(300)
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()
            process.join()


def _rank(arguments, environment, files):
    # The fork server may be older than the test's S3 server, and have the user's own settings.
    os.environ.clear()
    os.environ.update(environment)
    fsspec.config.conf.clear()
    with _stopping_after(files, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        run(*arguments)
