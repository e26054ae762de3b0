"""Waits for a capture's files, and notices when the capture has ended or died."""

import itertools
import json
import logging
import math
import re
import shlex
import time
from collections.abc import Callable
from typing import Any

from speccache.errors import DamagedFileError, IncompleteCacheError
from speccache.following.files import read_window_state
from speccache.format import paths
from speccache.format.following import WindowState
from speccache.format.limits import MAX_DOCUMENT_BYTES
from speccache.storage import Store

DEFAULT_TIMEOUT = 1800.0
#: Polls begin this often, and slow down while nothing changes.
FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.01, 1.0
_CHECK_SECONDS = 2.0
_SILENT_SECONDS = 60.0
_RECENT_RUNS = 16
_RANK_ZERO = re.compile(r"speccache-.*-rank0-.*\.json")
_log = logging.getLogger("speccache")


def slower(pause: float) -> float:
    return min(1.25 * pause, LAST_POLL_SECONDS)


class CaptureWatch:
    """Any change of the capture's run record or of the window's state is a sign of life."""

    def __init__(self, store: Store, timeout: float | None) -> None:
        self._store = store
        self._timeout = math.inf if timeout is None else timeout
        #: Set once the plan is known, if it has a window.
        self.window_of: str | None = None

    def window_state(self) -> WindowState | None:
        return read_window_state(self._store, self.window_of) if self.window_of else None

    def wait(
        self,
        is_done: Callable[[], bool],
        awaited: Callable[[], str],
        sleep: Callable[[float], object] = time.sleep,
        on_alive: Callable[[WindowState], None] = lambda state: None,
        is_absent: Callable[[], bool] = lambda: True,
    ) -> None:
        """Poll until `is_done`. Warn once the capture seems gone, and give up at the timeout.

        Where `is_done` lags behind the folder, `is_absent` looks there before a warning.
        """
        pause, seen, silent, has_warned = FIRST_POLL_SECONDS, None, 0.0, False
        checked, longest = time.monotonic(), min(_CHECK_SECONDS, self._timeout / 4)
        interval = longest / 4
        while not is_done():
            sleep(pause)
            pause = min(slower(pause), max(interval, FIRST_POLL_SECONDS))
            if (now := time.monotonic()) - checked < interval:
                continue
            # A long gap means that this process was suspended, and perhaps the capture too.
            silent, checked = silent + min(now - checked, 2 * _CHECK_SECONDS), now
            interval = min(1.5 * interval, longest)
            record, state = last_run(self._store), self.window_state()
            if seen is not None and (record, state) != seen:
                silent, has_warned = 0.0, False
                if state is not None and not is_done():
                    on_alive(state)
            seen = (record, state)
            is_gone = record.get("state") != "running" or silent > _SILENT_SECONDS
            if silent >= self._timeout and not is_done():
                raise IncompleteCacheError(
                    f"Gave up waiting for {awaited()}. {self._explain(record, silent)} To wait "
                    "longer, raise follow_timeout."
                )
            if is_gone and not has_warned and not is_done() and is_absent():
                _log.warning("Waiting for %s. %s", awaited(), self._explain(record, silent))
                has_warned = True

    def how_to_restart(self, more_flags: str = "") -> str:
        return _how_to_restart(last_run(self._store), more_flags)

    def _explain(self, record: dict[str, Any], silent: float) -> str:
        name = self._store.name
        if not record:
            return (
                f"No capture has started in {name}. Start one with this --out, or check the path."
            )
        if record.get("state") == "done":
            cause = "has ended"
        elif record.get("state") == "failed":
            cause = f"has stopped ({str(record.get('error')).rstrip('.')})"
        else:
            cause = f"has shown no sign of life for {silent:.0f} s, and has probably died"
        return f"The capture into {name} {cause}. {_how_to_restart(record)}"


def last_run(store: Store) -> dict[str, Any]:
    """Return the newest record of a rank 0, but for those that were refused at their start."""
    names = sorted(filter(_RANK_ZERO.fullmatch, store.names(paths.RUNS)))[-_RECENT_RUNS:]
    # A name gives only the second at which the run began.
    seconds = itertools.groupby(reversed(names), lambda name: name.partition("-rank0-")[0])
    refused = []
    for _, same_second in seconds:
        records = [_read_record(store, name) for name in same_second]
        for record in sorted(records, key=lambda one: str(one.get("started")), reverse=True):
            if "plan" in record or record.get("state") != "failed":
                return record
            refused.append(record)
    return refused[0] if refused else {}


def _read_record(store: Store, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(store.read(f"{paths.RUNS}/{name}", MAX_DOCUMENT_BYTES)))
    except (DamagedFileError, ValueError, TypeError, RecursionError):
        # At a URL that is a record which was replaced during the read.
        return {"state": "running"}


def _how_to_restart(record: dict[str, Any], more_flags: str = "") -> str:
    if not isinstance(command := record.get("command"), str):
        return f"Run its command again{' with ' + more_flags if more_flags else ''}."
    ranks = record.get("world_size")
    launch = f", launched on {ranks} ranks as before," if ranks != 1 else ""
    if "=..." in command:
        launch += " with your own values in place of `...`,"
    folder = shlex.quote(str(record.get("working_folder", ".")))
    return f"This command{launch} restarts it: cd {folder} && {command} {more_flags}".rstrip()
